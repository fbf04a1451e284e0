//! Checks a schedule.
//!
//! The schedule becomes a graph of chains. One run of it pairs waits with posts, which
//! fixes what happens before what, and shows any deadlock. Vector clocks over that run find the
//! races, and a replay of it finds the result.

mod bilateral;
mod contents;
mod graph;
mod orders;
mod races;
mod result;
mod run;
mod search;
mod signals;
mod tasks;
mod timeline;

use std::ops::Range;

use orders::Analysis;

use crate::Options;
use crate::error::Result;
use crate::report::{Bytes, Findings, Report, Timeline, counted};
use crate::schedule::{Buffer, Schedule, Task};

/// About what the analysis needs, beside the schedule itself.
const BYTES_PER_TASK: usize = 128;

/// A range's name in a message, and its form in a finding.
fn bytes(rank: u32, buffer: Buffer, range: Range<u64>) -> (String, Option<Bytes>) {
    let name = format!("{buffer}[{range:?}] of rank {rank}");
    let bytes = Bytes {
        rank: Some(rank),
        buffer: buffer.to_string(),
        range,
    };
    (name, Some(bytes))
}

impl Schedule {
    fn require_known_effects(&self) -> Result<()> {
        self.all_tasks().try_for_each(|(id, task)| match task {
            Task::Opaque(_) => Err(self.error_at(
                id,
                "the dump omits this AIV or CCU subgraph, so it cannot be judged",
            )),
            _ if task.is_derived() => Err(self.error_at(
                id,
                "this is a bilateral view; give the schedule that it was derived from",
            )),
            _ => Ok(()),
        })
    }

    /// Checks queue shapes, bounds, sizes, pairing, deadlock, memory conflicts and the result, and
    /// reports all that it finds. Bounds need the [buffers' sizes](Self::set_buffers) and the
    /// result needs the [collective](Self::collective); the report's notes say what was left out.
    ///
    /// # Errors
    /// If the collective's arguments do not fit the number of ranks, the schedule holds derived or
    /// opaque tasks, or memory is too short for it.
    pub fn check(&self, options: &Options) -> Result<Report> {
        self.require_known_effects()?;
        let mut subject = self
            .name
            .iter()
            .map(|name| format!("{name}: "))
            .collect::<String>();
        if let Some(collective) = &self.collective {
            collective.layout(self.ranks())?;
            subject += &format!("{collective}; ");
        }
        let queues = counted(self.all_queues().count(), "queue");
        let ranks = counted(self.ranks() as usize, "rank");
        let tasks = counted(self.task_count(), "task");
        subject += &format!("{ranks}, {queues}, {tasks}");

        let mut findings = Findings::default();
        findings.add_gaps(self.gaps());
        crate::memory::require(self.task_count() * BYTES_PER_TASK)?;
        tasks::check_shapes(self, &mut findings);
        let without_size = tasks::check_slices(self, &mut findings);
        let analysis = Analysis::new(self, self.collective.as_ref(), options)?;
        let mut notes = analysis.notes();
        if !without_size.is_empty() {
            let names: Vec<_> = without_size.iter().map(|buffer| buffer.name()).collect();
            notes.push(format!(
                "bounds were not checked in {}: no size was given (--buffers)",
                names.join(", ")
            ));
        }
        let graph = &analysis.graph;
        let run = &analysis.run;
        if self.collective.is_none() {
            notes.push("the result was not checked: no collective was given (--op)".to_owned());
        }
        findings.append(analysis.findings);
        let mut report = findings.into_report(subject, notes);
        if options.timeline {
            Timeline::require_memory(self.task_count())?;
            report.timeline = Some(timeline::timeline(graph, run));
        }
        Ok(report)
    }
}
