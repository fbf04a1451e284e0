//! Finds deadlocks, races and wrong results in collective schedules and in traces of programs.
//!
//! A [`Schedule`] is what a collective algorithm asks of the hardware: for each rank, queues of
//! copies, reductions and signals. Build one in Rust, or [read](Schedule::read) it from HCCL's
//! task dumps or from JSON. [`Schedule::check`] orders all tasks by one happens-before analysis,
//! so what it finds does not depend on a lucky run.
//!
//! ```
//! use hccl_check::{Buffer, FindingKind, Link, Options, Schedule, Slice, Task, Transfer};
//!
//! let (input, output) = (Slice::new(Buffer::Input, 0, 64), Slice::new(Buffer::Output, 0, 64));
//! let mut schedule = Schedule::new(2)?;
//! // Rank 0 writes into rank 1's output, and rank 1 reads it without waiting for a signal.
//! schedule.push(0, 0, Task::Write(Transfer::new(1, Link::Sdma, input, output)))?;
//! schedule.push(1, 0, Task::LocalCopy { src: output, dst: input })?;
//!
//! let report = schedule.check(&Options::default())?;
//! assert_eq!(report.findings[0].kind, FindingKind::MemoryConflict);
//! # Ok::<(), hccl_check::Error>(())
//! ```
//!
//! A [`Trace`] is what a program did on hccl-rs's mock. [`Trace::check`] applies the same analysis
//! to its streams, events, host waits and ranks.
//!
//! [`Records`] are the recent calls that the ranks of a job wrote down, on any backend.
//! [`Records::check`] says why that job hung.

#![forbid(unsafe_code)]

#[macro_use]
mod names;

mod clock;
mod error;
mod history;
mod input;
mod memory;
mod records;
mod report;
mod schedule;
mod trace;
mod verify;

pub use error::{Error, Result};
pub use records::Records;
pub use report::{Bytes, Finding, FindingKind, Report, Site};
pub use schedule::{
    Buffer, BufferSizes, Collective, CollectiveOp, DataType, DumpFormat, Link, Notify, ReduceOp,
    Reduction, Schedule, Shadow, Signal, Slice, Task, Transfer,
};
pub use trace::Trace;

/// How to check.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Counts unordered reductions into the same bytes as a conflict. By default they are allowed
    /// when their type and operation agree, because the hardware reduces atomically.
    pub strict_reduce: bool,
    /// Keeps a timeline in the report, for [`Report::to_html`] to draw.
    pub timeline: bool,
}
