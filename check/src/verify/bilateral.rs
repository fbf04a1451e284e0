//! The bilateral view: each transfer also appears on the rank whose memory it touches.

use std::collections::{HashMap, HashSet};

use super::graph::Graph;
use super::run::Run;
use crate::Options;
use crate::error::{Result, bail};
use crate::schedule::{Schedule, Shadow, Task, TaskId, Transfer};

/// A transfer by `rank`, as its target sees it.
fn mirrored(task: &Task, rank: u32) -> Option<Task> {
    let ends = task.transfer()?;
    let seen = Transfer::new(rank, ends.link, ends.remote, ends.local);
    Some(match *task {
        Task::Read(_) => Task::BeingRead(seen),
        Task::ReadReduce(_, reduction) => Task::BeingReadReduce(seen, reduction),
        Task::WriteReduce(_, reduction) => Task::BeingWrittenReduce(seen, reduction),
        _ => Task::BeingWritten(seen),
    })
}

/// For each transfer, the target's post that it starts after, and its wait that it ends before.
fn enclosing_signals(graph: &Graph, run: &Run) -> [HashMap<u32, u32>; 2] {
    let mut starts = HashMap::new();
    let mut ends = HashMap::new();
    for chain in &graph.chains {
        // For each peer, the wait since the last transfer, and the transfer since the last post.
        let mut waited = HashMap::new();
        let mut moved = HashMap::new();
        for step in chain.clone() {
            match graph.task(step) {
                Some(Task::Wait(signal)) => {
                    waited.insert(signal.peer, run.partner(step));
                }
                Some(Task::Post(signal)) => {
                    ends.extend(moved.remove(&signal.peer).zip(run.partner(step)))
                }
                Some(task) => {
                    if let Some(&Transfer { peer, .. }) = task.transfer() {
                        starts.extend(waited.remove(&peer).flatten().map(|post| (step, post)));
                        moved.insert(peer, step);
                    }
                }
                None => {}
            }
        }
    }
    [starts, ends]
}

/// What the view has before a task, instead of it, and after it.
struct Slot {
    before: Vec<Task>,
    replacement: Vec<Task>,
    after: Vec<Task>,
}

struct View<'a> {
    original: &'a Schedule,
    slots: HashMap<TaskId, Slot>,
    /// Each rank's shadow queues, by the peer that they stand for.
    shadows: Vec<Vec<(u32, Vec<Task>)>>,
    /// By rank, peer and whether it is outgoing: the index of a queue in `shadows`.
    positions: HashMap<(u32, u32, bool), usize>,
}

impl View<'_> {
    /// The number and the tasks of a shadow queue.
    fn shadow(&mut self, rank: u32, peer: u32, outgoing: bool) -> (u32, &mut Vec<Task>) {
        let queues = &mut self.shadows[rank as usize];
        let position = *self
            .positions
            .entry((rank, peer, outgoing))
            .or_insert(queues.len());
        let number = self.original.queues(rank).max(1) + position as u32;
        if position == queues.len() {
            queues.push((
                peer,
                vec![Task::LocalWaitFromShadow(Shadow::new(peer, number, 0))],
            ));
        }
        (number, &mut queues[position].1)
    }

    fn slot(&mut self, id: TaskId) -> &mut Slot {
        let unchanged = || Slot {
            before: Vec::new(),
            replacement: vec![self.original.task(id).clone()],
            after: Vec::new(),
        };
        self.slots.entry(id).or_insert_with(unchanged)
    }

    /// Makes the shadow queue wait until the task `id` has been issued.
    fn fork(&mut self, id: TaskId, peer: u32, outgoing: bool) {
        let (number, tasks) = self.shadow(id.rank, peer, outgoing);
        tasks.push(Task::LocalWaitFromShadow(Shadow::new(
            peer, number, id.queue,
        )));
        self.slot(id)
            .after
            .push(Task::LocalPostToShadow(Shadow::new(peer, id.queue, number)));
    }

    /// Makes the task `id` wait for what the shadow queue holds so far.
    fn join(&mut self, id: TaskId, peer: u32, outgoing: bool) {
        let (number, tasks) = self.shadow(id.rank, peer, outgoing);
        tasks.push(Task::LocalPostToShadow(Shadow::new(peer, number, id.queue)));
        self.slot(id)
            .before
            .push(Task::LocalWaitFromShadow(Shadow::new(
                peer, id.queue, number,
            )));
    }

    fn finish(mut self) -> Result<Schedule> {
        let original = self.original;
        let mut view = Schedule::new(original.ranks())?;
        view.name.clone_from(&original.name);
        for (rank, shadows) in (0..).zip(self.shadows) {
            for (number, (peer, tasks)) in (original.queues(rank).max(1)..).zip(shadows) {
                view.push(
                    rank,
                    0,
                    Task::LocalPostToShadow(Shadow::new(peer, 0, number)),
                )?;
                tasks
                    .into_iter()
                    .try_for_each(|task| view.push(rank, number, task))?;
            }
        }
        for (id, task) in original.all_tasks() {
            let tasks = self.slots.remove(&id).map_or_else(
                || vec![task.clone()],
                |slot| [slot.before, slot.replacement, slot.after].concat(),
            );
            tasks
                .into_iter()
                .try_for_each(|task| view.push(id.rank, id.queue, task))?;
        }
        Ok(view)
    }
}

impl Schedule {
    /// The schedule as HCCL's checker rewrites it, so that each rank can be read alone.
    ///
    /// A rank gets a shadow queue for each peer that touches its memory, with a `Being` task for
    /// each such transfer. Shadow signals place that task after the post that lets the transfer
    /// start and before the wait that learns of its end. A rank's own RDMA transfers, and the RDMA
    /// posts behind them, move to a second shadow queue for that peer, which rejoins at the next
    /// wait on it.
    ///
    /// The view is for reading. [`check`](Self::check) needs none, and takes the original.
    ///
    /// # Errors
    /// If the schedule deadlocks, or already holds derived or opaque tasks.
    pub fn bilateral(&self) -> Result<Schedule> {
        self.require_known_effects()?;
        let super::Analysis { graph, run, .. } =
            super::Analysis::new(self, None, &Options::default())?;
        if !run.finished() {
            bail!("the schedule deadlocks, so it has no bilateral view; check it to see where");
        }
        let [starts, ends] = enclosing_signals(&graph, &run);
        let mut view = View {
            original: self,
            slots: HashMap::new(),
            shadows: vec![Vec::new(); self.ranks() as usize],
            positions: HashMap::new(),
        };
        // The chains and peers with RDMA work that has not been rejoined.
        let mut unjoined = HashSet::new();
        for &number in &run.order {
            let step = graph.step(number);
            let Some(task) = graph.task(number) else {
                continue;
            };
            let id = step.id;
            let Some(peer) = task.peer() else {
                continue;
            };
            if let Some(being) = mirrored(task, id.rank) {
                if let Some(&post) = starts.get(&number) {
                    view.fork(graph.step(post).id, id.rank, false);
                }
                view.shadow(peer, id.rank, false).1.push(being);
                if let Some(&wait) = ends.get(&number) {
                    view.join(graph.step(wait).id, id.rank, false);
                }
            }
            let route = (step.chain, peer);
            if task.rdma_peer().is_some()
                && (task.transfer().is_some() || unjoined.contains(&route))
            {
                unjoined.insert(route);
                view.slot(id).replacement.clear();
                view.fork(id, peer, true);
                view.shadow(id.rank, peer, true).1.push(task.clone());
            } else if matches!(task, Task::Wait(_)) && unjoined.remove(&route) {
                view.join(id, peer, true);
            }
        }
        view.finish()
    }
}
