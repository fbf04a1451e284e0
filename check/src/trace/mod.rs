//! Checks what a program did on the mock.
//!
//! The calls of all processes become [`Steps`]: a graph of what has to happen before what. Vector
//! clocks over it find the races, and the part that it cannot reach shows the deadlocks.

mod chrome;
mod dag;
mod deadlocks;
mod hazards;
mod read;
mod record;
mod steps;
mod timeline;

use record::{Action, Header, Record};
use steps::Steps;

use crate::Options;
use crate::error::Result;
use crate::report::{Findings, Report, counted};

#[derive(Clone, Debug)]
struct Process {
    /// The name of its file.
    name: String,
    header: Header,
    records: Vec<Record>,
}

/// The calls that a program made on the mock, as recorded under `HCCL_MOCK_TRACE`.
///
/// ```no_run
/// use hccl_check::{Options, Trace};
///
/// let report = Trace::open("traces")?.check(&Options::default())?;
/// assert!(report.is_sound(), "{report}");
/// # Ok::<(), hccl_check::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Trace {
    processes: Vec<Process>,
    record_count: usize,
    /// Irregularities of the input files, which become notes of the report.
    input_notes: Vec<String>,
}

impl Trace {
    /// Looks for races, early frees, reads of memory never written, ranks that disagree on a call,
    /// and deadlocks. The verdict rests on the program's synchronisation, not on this run's timing.
    ///
    /// # Errors
    /// If the trace, with its graphs replayed, is past the limit of 33,554,432 steps.
    pub fn check(&self, options: &Options) -> Result<Report> {
        let mut findings = Findings::default();
        let steps = Steps::new(self, &mut findings)?;
        let traversal = steps.dag.traverse();
        hazards::check(&steps, &traversal, &mut findings);
        let mut notes = self.input_notes.clone();
        notes.extend(deadlocks::check(&steps, &traversal, &mut findings));
        let is_failure =
            |call: &u32| matches!(steps.calls[*call as usize].record.action, Action::Failure);
        let failure = (0..steps.calls.len() as u32).find(is_failure);
        notes.extend(
            failure.map(|call| format!("the run's first failure was at {}", steps.site(call))),
        );
        let runs = self.runs();
        if runs > 1 {
            notes.push(format!(
                "these processes ran in {runs} separate periods; if some are of an earlier run, empty the folder and record again"
            ));
        }
        let streams = steps.lanes.iter().filter(|lane| lane.stream.is_some());
        let subject = format!(
            "trace of {}, {}, {}",
            counted(self.processes.len(), "process"),
            counted(streams.count(), "stream"),
            counted(steps.calls.len(), "call"),
        );
        let mut report = findings.into_report(subject, notes);
        report.timeline = options
            .timeline
            .then(|| timeline::timeline(&steps, &traversal));
        Ok(report)
    }

    /// The number of periods in which some process was alive.
    fn runs(&self) -> usize {
        let lifetime = |process: &Process| {
            let last = process.records.iter().map(|record| record.t).max();
            process.header.t..last.unwrap_or(0).max(process.header.t).saturating_add(1)
        };
        let lifetimes = self
            .processes
            .iter()
            .map(lifetime)
            .filter(|it| !it.is_empty());
        lifetimes.collect::<rangemap::RangeSet<u64>>().len()
    }
}
