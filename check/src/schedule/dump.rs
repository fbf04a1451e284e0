//! Finds the task dumps in a log.

use super::parse::Cursor;
use super::{MAX_QUEUES, Schedule, Task};
use crate::error::{Error, Result, bail};

const NOT_ALONE: &str = "a dump's lines must stand alone; remove the timestamps or other text \
                         around them, and end each with a line feed";

/// A line that belongs to a dump.
enum DumpLine<'a> {
    Rank(u32),
    Queue {
        queue: u32,
        /// How many tasks a newer dump announces.
        tasks: Option<usize>,
    },
    Task {
        rank: u32,
        queue: u32,
        /// Only classic dumps number their tasks.
        index: Option<usize>,
        text: &'a str,
    },
}

/// Classifies a line by how it starts. Returns `None` for a line that is not part of a dump.
fn classify(line: &str) -> Result<Option<DumpLine<'_>>> {
    let mut cursor = Cursor(line);
    // The vendor's errors carry tags such as `[rankId:3]`, which are not tasks.
    let tag_only = || {
        line.split(']')
            .next()
            .is_some_and(|tag| !tag.contains(',') && tag != line)
    };
    let classic = cursor.eat("[rankId:");
    if classic && !tag_only() || !classic && cursor.eat("rankIdx:") {
        let rank = cursor.number()?;
        cursor.expect(&[",", if classic { "queueId:" } else { "threadIdx:" }])?;
        let queue = cursor.number()?;
        cursor.expect(&[","])?;
        let mut index = None;
        if classic {
            cursor.expect(&["index:"])?;
            index = Some(cursor.number()?);
            cursor.expect(&["]"])?;
        }
        return Ok(Some(DumpLine::Task {
            rank,
            queue,
            index,
            text: cursor.0,
        }));
    }
    let header = if cursor.eat("rank id is") || cursor.eat("rankId is :") {
        DumpLine::Rank(cursor.number()?)
    } else if cursor.eat("stream/queue id is") {
        let queue = cursor.number()?;
        DumpLine::Queue { queue, tasks: None }
    } else if cursor.eat("threadIdx :") {
        let queue = cursor.number()?;
        cursor.expect(&[",", "taskNum", ":"])?;
        let tasks = Some(cursor.number()?);
        DumpLine::Queue { queue, tasks }
    } else {
        return Ok(None);
    };
    Ok(cursor.at_end().then_some(header))
}

/// `line` without the colour codes at its ends, which a log taken from a terminal has.
fn uncoloured(mut line: &str) -> &str {
    fn after_code(text: &str) -> Option<&str> {
        let parameter = |c: char| c.is_ascii_digit() || c == ';';
        text.trim_start_matches(parameter).strip_prefix('m')
    }
    while let Some(rest) = line.strip_prefix("\x1b[").and_then(after_code) {
        line = rest;
    }
    while let Some((rest, _)) = line
        .rsplit_once("\x1b[")
        .filter(|(_, code)| after_code(code) == Some(""))
    {
        line = rest;
    }
    line
}

#[derive(Default)]
struct Reader {
    schedules: Vec<Schedule>,
    /// The name of the current gtest case. The next dump takes it.
    test: Option<String>,
    /// The indentation of the current rank's header.
    indent: usize,
    /// The line of the current queue's header, and the number of tasks that it announced.
    announced: Option<(usize, usize)>,
    /// The index that the current queue's next task should have.
    next_index: usize,
    /// A line that holds a task of that index among other text.
    skipped_task: Option<usize>,
    /// Ranks and queues of all dumps so far.
    ranks_and_queues: usize,
}

impl Reader {
    /// The current dump, rank and queue.
    fn current(&mut self) -> Result<(&mut Schedule, u32, Option<u32>)> {
        let Some(schedule) = self.schedules.last_mut() else {
            bail!(
                "no `rank id is 0` line comes before this one; was it cut off, or does it share \
                 its line with other text?"
            );
        };
        let rank = schedule.ranks() - 1;
        let queue = schedule.queues(rank).checked_sub(1);
        Ok((schedule, rank, queue))
    }

    /// Looks at a line that is taken for other output, in case it is a damaged line of a dump.
    fn skip(&mut self, text: &str, number: usize) -> Result<()> {
        if text.contains("stream/queue id is") || text.contains(", taskNum :") {
            bail!("{NOT_ALONE}");
        }
        // The vendor's errors quote tasks too, but only those that have been printed.
        let next = self.next_index;
        if let Ok((_, rank, Some(queue))) = self.current()
            && text.contains("Id:")
            && let Some((before, task)) =
                text.split_once(&format!("queueId:{queue}, index:{next}]"))
            && (!before.contains("rankId:") || before.ends_with(&format!("rankId:{rank}, ")))
            && task.trim_start().starts_with(char::is_uppercase)
            && !task.parse().is_ok_and(|task: Task| task.is_derived())
        {
            self.skipped_task.get_or_insert(number);
        }
        if let Some((_, name)) = text.split_once("[ RUN      ]") {
            self.test = Some(uncoloured(name.trim()).trim().to_owned());
        }
        Ok(())
    }

    /// Fails if the task that was due stood in a line that was skipped.
    fn require_none_skipped(&mut self) -> Result<()> {
        match self.skipped_task {
            Some(number) => Err(Error::new(NOT_ALONE).at(number)),
            None => Ok(()),
        }
    }

    fn close_queue(&mut self) -> Result<()> {
        self.require_none_skipped()?;
        let found = std::mem::take(&mut self.next_index);
        if let Some((line, count)) = self.announced.take().filter(|(_, count)| *count != found) {
            let text = format!("line {line} announces {count} tasks, but {found} follow");
            self.current()?.0.add_gap(text);
        }
        Ok(())
    }

    fn count_ranks_and_queues(&mut self, count: u32) -> Result<()> {
        self.ranks_and_queues += count as usize;
        if self.ranks_and_queues > 4 * MAX_QUEUES {
            bail!(
                "the log's dumps have over {} ranks and queues; split it",
                4 * MAX_QUEUES
            )
        } else {
            Ok(())
        }
    }

    fn open_rank(&mut self, rank: u32, number: usize) -> Result<()> {
        self.close_queue()?;
        if rank == 0 || self.schedules.is_empty() {
            self.schedules.push(Schedule {
                name: self.test.take(),
                ..Schedule::empty()
            });
        }
        let last = self.schedules.len() - 1;
        let schedule = &mut self.schedules[last];
        let expected = schedule.ranks();
        if rank < expected {
            bail!(
                "rank {rank} follows rank {}; a dump lists its ranks in order, from 0",
                expected - 1
            );
        }
        schedule.grow_to(rank)?;
        if rank > expected {
            schedule.add_gap(format!(
                "line {number} skips rank {expected}; if that rank is idle, add its header"
            ));
        }
        self.count_ranks_and_queues(rank + 1 - expected)
    }

    fn open_queue(&mut self, queue: u32, number: usize) -> Result<()> {
        self.close_queue()?;
        let (schedule, rank, last) = self.current()?;
        if let Some(last) = last.filter(|last| queue <= *last) {
            bail!("queue {queue} follows queue {last} of rank {rank}; is a rank's header missing?");
        }
        schedule.queue_mut(rank, queue)?;
        let expected = last.map_or(0, |last| last + 1);
        if queue > expected {
            schedule.add_gap(format!(
                "line {number} skips queue {expected} of rank {rank}; if that queue is empty, add \
                 its header"
            ));
        }
        self.count_ranks_and_queues(queue - last.unwrap_or(0))
    }

    fn line(&mut self, raw: &str, number: usize) -> Result<()> {
        let raw = uncoloured(raw);
        let text = raw.trim_start();
        let indent = raw.len() - text.len();
        // A log message goes on over indented lines, and may quote a task there.
        let quoted = indent > self.indent;
        let line = match classify(text) {
            Ok(Some(line)) => line,
            Err(error) if !quoted => return Err(error),
            _ => return self.skip(text, number),
        };
        match line {
            DumpLine::Rank(rank) => {
                self.indent = indent;
                self.open_rank(rank, number)
            }
            DumpLine::Queue { queue, tasks } => {
                self.open_queue(queue, number)?;
                self.announced = tasks.map(|tasks| (number, tasks));
                Ok(())
            }
            DumpLine::Task {
                rank,
                queue,
                index,
                text,
            } => {
                let expected = self.next_index;
                let in_sequence = index.is_none_or(|index| index == expected);
                let open = self.current().map(|(_, rank, queue)| (rank, queue));
                let in_open_queue = open == Ok((rank, Some(queue)));
                if quoted && !(in_open_queue && in_sequence) {
                    return self.skip(raw, number);
                }
                if !in_sequence {
                    self.require_none_skipped()?;
                }
                self.skipped_task = None;
                let schedule = self.current()?.0;
                if !in_open_queue {
                    bail!(
                        "a task of rank {rank} queue {queue} stands under another header; is a \
                         header missing, or are two outputs mixed?"
                    );
                }
                schedule.append(rank, queue, text.parse()?, Some(number))?;
                if let Some(index) = index.filter(|_| !in_sequence) {
                    schedule.add_gap(format!(
                        "line {number} has index {index} where {expected} was due, so lines were \
                         lost or moved; if you edited the dump, number its tasks again"
                    ));
                }
                self.next_index = index.unwrap_or(expected).saturating_add(1);
                Ok(())
            }
        }
    }
}

/// Every dump in `log`, in order. There is at least one.
pub(super) fn read(log: &str) -> Result<Vec<Schedule>> {
    let mut reader = Reader::default();
    for (number, line) in (1..).zip(log.lines()) {
        reader.line(line, number).map_err(|error| {
            let line = error.line().unwrap_or(number);
            error.at(line)
        })?;
    }
    reader.close_queue()?;
    if reader.schedules.is_empty() {
        let header = |line: &str| line.contains("rank id is 0") || line.contains("rankId is : 0");
        return Err(match log.lines().position(header) {
            Some(index) => Error::new(NOT_ALONE).at(index + 1),
            None => Error::new(
                "found neither a task dump (which starts with `rank id is 0` or `rankId is : 0`) \
                 nor a JSON schedule (which starts with `{`)",
            ),
        });
    }
    let unfinished = log.rsplit('\n').next().unwrap_or_default().trim();
    let starts = [
        "[rankId:",
        "rankIdx:",
        "rank id is",
        "rankId is",
        "stream/queue id",
        "threadIdx",
    ];
    if !unfinished.is_empty() && starts.iter().any(|start| start.starts_with(unfinished)) {
        let error = Error::new("the file is cut short in the middle of a dump");
        return Err(error.at(log.lines().count()));
    }
    reader
        .schedules
        .iter()
        .try_for_each(Schedule::validate_peers)?;
    Ok(reader.schedules)
}
