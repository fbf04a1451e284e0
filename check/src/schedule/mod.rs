//! The model of a schedule, and the forms in which it is stored.

mod collective;
mod dump;
mod fields;
mod json;
mod parse;
mod print;
mod task;
mod values;

use std::io::Read;

pub(crate) use collective::Block;
pub use collective::{Collective, CollectiveOp};
pub use print::DumpFormat;
pub(crate) use task::Movement;
pub use task::{Shadow, Signal, Task, Transfer};
pub use values::{Buffer, BufferSizes, DataType, Link, Notify, ReduceOp, Reduction, Slice};

use crate::error::{Error, Result, bail};
use crate::memory;
use crate::report::Site;

const MAX_RANKS: u32 = 1 << 16;
/// Over all ranks.
const MAX_QUEUES: usize = 1 << 18;
const MAX_TASKS: usize = 1 << 24;
/// Gaps in the input beyond this many are not listed.
const MAX_GAPS: usize = 10;

/// The position of a task in its schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TaskId {
    pub rank: u32,
    pub queue: u32,
    pub index: u32,
}

#[derive(Clone, Debug, Default)]
struct Queue {
    tasks: Vec<Task>,
    /// The lines of the tasks that were read from a dump, which come first.
    lines: Vec<u32>,
}

#[derive(Clone, Debug, Default)]
struct Rank {
    queues: Vec<Queue>,
    buffers: BufferSizes,
}

/// The tasks of one collective call: for each rank, queues that run in parallel.
///
/// Queue 0 is a rank's main queue. It starts the others with [`Task::LocalPostTo`] and waits for
/// them with [`Task::LocalWaitFrom`]. A schedule holds up to 65,536 ranks, 262,144 queues and
/// 16,777,216 tasks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Schedule {
    /// A name for reports. A dump takes the name of the gtest case that printed it.
    pub name: Option<String>,
    /// What the schedule should compute. Without it the result is not checked.
    pub collective: Option<Collective>,
    buffers: BufferSizes,
    ranks: Vec<Rank>,
    queue_count: usize,
    task_count: usize,
    /// What the dump that it was read from is known to lack.
    gaps: Vec<String>,
}

impl Schedule {
    fn empty() -> Self {
        Self {
            name: None,
            collective: None,
            buffers: BufferSizes::default(),
            ranks: Vec::new(),
            queue_count: 0,
            task_count: 0,
            gaps: Vec::new(),
        }
    }

    /// A schedule of `ranks` idle ranks.
    ///
    /// # Errors
    /// If `ranks` is 0 or past the limit.
    pub fn new(ranks: u32) -> Result<Self> {
        let Some(last) = ranks.checked_sub(1) else {
            bail!("a schedule needs at least one rank");
        };
        let mut schedule = Self::empty();
        schedule.grow_to(last)?;
        Ok(schedule)
    }

    /// Reads a JSON schedule, or every task dump in a log, in either format. The input may be
    /// compressed with gzip. The list is never empty.
    ///
    /// # Errors
    /// If the input cannot be read, holds no schedule, or has a malformed line, which is named.
    pub fn read(input: impl Read) -> Result<Vec<Self>> {
        crate::input::with_text(input, |text| {
            if text.trim_start().starts_with('{') {
                Ok(vec![json::read(text)?])
            } else {
                dump::read(text)
            }
        })
    }

    /// Adds `task` to the end of a queue, which is created if it does not exist.
    ///
    /// # Errors
    /// If the rank or the task's peer is not in the schedule, or a limit is passed.
    pub fn push(&mut self, rank: u32, queue: u32, task: Task) -> Result<()> {
        task.validate()?;
        self.has_rank(rank.max(task.peer().unwrap_or(0)))?;
        self.append(rank, queue, task, None)
    }

    /// Sets buffer sizes on every rank. Buffers that `sizes` does not list keep theirs.
    pub fn set_buffers(&mut self, sizes: &BufferSizes) {
        self.buffers.extend(sizes);
        let with_own = self
            .ranks
            .iter_mut()
            .filter(|rank| !rank.buffers.is_empty());
        with_own.for_each(|rank| rank.buffers.extend(sizes));
    }

    /// Sets buffer sizes on one rank.
    ///
    /// # Errors
    /// If the rank is not in the schedule.
    pub fn set_rank_buffers(&mut self, rank: u32, sizes: &BufferSizes) -> Result<()> {
        self.has_rank(rank)?;
        self.ranks[rank as usize].buffers.extend(sizes);
        Ok(())
    }

    /// The size of a rank's buffer, if it is known.
    pub fn buffer_size(&self, rank: u32, buffer: Buffer) -> Option<u64> {
        let own = self.ranks.get(rank as usize)?.buffers.get(buffer);
        own.or(self.buffers.get(buffer))
    }

    /// The signs that lines are missing from the dump that it was read from. Each becomes a
    /// finding, but is lost if the schedule is printed.
    pub fn gaps(&self) -> &[String] {
        &self.gaps
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// The number of queues of `rank`, empty ones included.
    pub fn queues(&self, rank: u32) -> u32 {
        self.ranks
            .get(rank as usize)
            .map_or(0, |rank| rank.queues.len() as u32)
    }

    /// The tasks of a queue. One that does not exist has none.
    pub fn tasks(&self, rank: u32, queue: u32) -> &[Task] {
        let rank = self.ranks.get(rank as usize);
        let queue = rank.and_then(|rank| rank.queues.get(queue as usize));
        queue.map_or(&[], |queue| &queue.tasks)
    }

    /// The number of tasks on all ranks.
    pub fn task_count(&self) -> usize {
        self.task_count
    }

    /// Every rank and queue, in order.
    pub(crate) fn all_queues(&self) -> impl Iterator<Item = (u32, u32)> {
        (0..self.ranks()).flat_map(|rank| (0..self.queues(rank)).map(move |queue| (rank, queue)))
    }

    pub(crate) fn queue_tasks(
        &self,
        rank: u32,
        queue: u32,
    ) -> impl Iterator<Item = (TaskId, &Task)> {
        let tasks = (0..).zip(self.tasks(rank, queue));
        tasks.map(move |(index, task)| (TaskId { rank, queue, index }, task))
    }

    pub(crate) fn all_tasks(&self) -> impl Iterator<Item = (TaskId, &Task)> {
        self.all_queues()
            .flat_map(|(rank, queue)| self.queue_tasks(rank, queue))
    }

    pub(crate) fn task(&self, id: TaskId) -> &Task {
        &self.tasks(id.rank, id.queue)[id.index as usize]
    }

    fn line(&self, id: TaskId) -> Option<usize> {
        let queue = &self.ranks[id.rank as usize].queues[id.queue as usize];
        queue
            .lines
            .get(id.index as usize)
            .map(|&line| line as usize)
    }

    pub(crate) fn site(&self, id: TaskId) -> Site {
        Site {
            lane: format!("rank {} queue {}", id.rank, id.queue),
            rank: Some(id.rank),
            queue: Some(id.queue),
            index: id.index,
            line: self.line(id),
            task: self.task(id).summary(),
        }
    }

    /// An error about the task `id`.
    pub(crate) fn error_at(&self, id: TaskId, cause: impl std::fmt::Display) -> Error {
        let TaskId { rank, queue, index } = id;
        Error::new(format!("rank {rank} queue {queue} task {index}: {cause}")).at(self.line(id))
    }

    fn has_rank(&self, rank: u32) -> Result<()> {
        if rank < self.ranks() {
            Ok(())
        } else {
            bail!("there is no rank {rank}: the last is {}", self.ranks() - 1)
        }
    }

    fn grow_to(&mut self, last_rank: u32) -> Result<()> {
        if last_rank >= MAX_RANKS {
            bail!("rank {last_rank} is past the limit of {MAX_RANKS} ranks");
        }
        self.ranks
            .resize_with(last_rank as usize + 1, Rank::default);
        Ok(())
    }

    fn queue_mut(&mut self, rank: u32, queue: u32) -> Result<&mut Queue> {
        let queues = &mut self.ranks[rank as usize].queues;
        let new = (queue as usize + 1).saturating_sub(queues.len());
        if self.queue_count + new > MAX_QUEUES {
            bail!("queue {queue} of rank {rank} is past the limit of {MAX_QUEUES} queues in all");
        }
        self.queue_count += new;
        queues.resize_with(queues.len() + new, Queue::default);
        Ok(&mut queues[queue as usize])
    }

    fn append(&mut self, rank: u32, queue: u32, task: Task, line: Option<usize>) -> Result<()> {
        if self.task_count == MAX_TASKS {
            bail!("the schedule is past the limit of {MAX_TASKS} tasks");
        }
        if (self.task_count + 1).is_multiple_of(memory::INTERVAL) {
            memory::require_margin(0)?;
        }
        let queue = self.queue_mut(rank, queue)?;
        let reserved = queue.tasks.try_reserve(1);
        reserved.map_err(|_| memory::exhausted())?;
        queue.tasks.push(task);
        queue.lines.extend(line.map(|line| line as u32));
        self.task_count += 1;
        Ok(())
    }

    fn add_gap(&mut self, text: String) {
        if self.gaps.len() < MAX_GAPS {
            self.gaps.push(text);
        }
    }

    fn validate_peers(&self) -> Result<()> {
        self.all_tasks().try_for_each(|(id, task)| {
            self.has_rank(task.peer().unwrap_or(0))
                .map_err(|error| self.error_at(id, format!("{error}; is the file cut short?")))
        })
    }
}

/// Schedules are equal if they have the same tasks in the same queues.
impl PartialEq for Schedule {
    fn eq(&self, other: &Self) -> bool {
        self.ranks() == other.ranks() && self.all_tasks().eq(other.all_tasks())
    }
}
