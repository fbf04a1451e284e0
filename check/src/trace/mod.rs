//! Checks what a program did on the mock.
//!
//! The calls of all processes become [`Steps`]: a graph of what has to happen before what. Vector
//! clocks over it find the races, and the part that it cannot reach shows the deadlocks. The graph
//! is walked while it is built, and forgets what it has passed, so a long run needs little memory.

mod chrome;
mod dag;
mod deadlocks;
mod hazards;
mod merge;
mod parse;
mod read;
mod record;
mod steps;
mod timeline;

use read::Source;
use record::{Header, Record};
use steps::Steps;

use crate::Options;
use crate::error::Result;
use crate::report::{Findings, Report, Timeline, counted};

#[derive(Clone, Debug)]
struct Process {
    /// The name of its file.
    name: String,
    header: Header,
    source: Source,
    record_count: u64,
    /// When its first call began.
    first_call: u64,
    /// The last time in its file.
    last_time: u64,
    /// The records that stand far behind their place in time.
    late_records: Vec<Record>,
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
    /// What the input files are known to lack.
    gaps: Vec<String>,
    /// Irregularities of the input files, which become notes of the report.
    input_notes: Vec<String>,
}

impl Trace {
    /// Looks for races, early frees, reads of memory never written, ranks that disagree on a call,
    /// and deadlocks. The verdict rests on the program's synchronisation, not on this run's timing.
    ///
    /// # Errors
    /// If a file can no longer be read, if memory runs short, or if the trace, with its graphs
    /// replayed, is past the limit of 1,073,741,824 calls.
    pub fn check(&self, options: &Options) -> Result<Report> {
        let mut findings = Findings::default();
        findings.add_gaps(&self.gaps);
        let steps = Steps::new(self, options.timeline, &mut findings)?;
        let mut notes = self.input_notes.clone();
        notes.extend(steps.races.report(&steps, &mut findings));
        notes.extend(deadlocks::check(&steps, &mut findings)?);
        let failure = steps.first_failure.as_ref();
        notes.extend(
            failure.map(|call| format!("the run's first failure was at {}", steps.site(call))),
        );
        let runs = self.runs();
        if runs > 1 {
            notes.push(format!(
                "these processes ran in {runs} separate periods; if some are of an earlier run, \
                 empty the folder and record again"
            ));
        }
        let streams = steps.lanes.iter().filter(|lane| lane.stream.is_some());
        let subject = format!(
            "trace of {}, {}, {}",
            counted(self.processes.len(), "process"),
            counted(streams.count(), "stream"),
            counted(steps.call_count, "call"),
        );
        let mut report = findings.into_report(subject, notes);
        if options.timeline {
            Timeline::require_memory(steps.call_count)?;
            report.timeline = Some(timeline::timeline(&steps));
        }
        Ok(report)
    }

    /// The number of periods in which some process was alive.
    fn runs(&self) -> usize {
        let lifetime = |process: &Process| process.header.t..process.last_time.saturating_add(1);
        let lifetimes = self
            .processes
            .iter()
            .map(lifetime)
            .filter(|it| !it.is_empty());
        lifetimes.collect::<rangemap::RangeSet<u64>>().len()
    }
}
