//! What each rank has recently called, and what a comparison of the ranks says about a hang.
//!
//! `hccl` compares the records of a running job, and `hccl-check` those that it left in files. Both
//! use this crate, so they give the same verdicts. It is no part of the public API of either, and
//! changes without notice. Only the JSON form of a [`Record`] is stable.

#![forbid(unsafe_code)]

mod certain;
mod failed;
mod file;
mod finding;
mod record;
mod table;
#[cfg(test)]
mod tests;
mod waits;

pub use certain::find_certain;
pub use finding::{Finding, FindingKind, Site};
pub use record::{
    Batch, Channel, Entry, FILE_SUFFIX, Library, Messages, Operation, Record, Reduction, VERSION,
};
use table::Table;
pub use table::name_ranks;

/// Where records come from, which tells what it means that a rank has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The ranks of this job were just asked for them. Those of other jobs were not.
    Live {
        /// See [`Record::job`].
        job: u64,
    },
    /// The ranks wrote them, each at a time of its own.
    Files,
}

/// Explains why the unfinished calls in `records` have not finished. Causes come before their
/// effects.
///
/// There must be at most one record for each rank of a group, and each must be
/// [valid](Record::validate).
pub fn diagnose(records: &[Record], source: Source) -> Vec<Finding> {
    let table = Table::new(records, source);
    let mut findings = certain::find(&table);
    let waits = waits::find(&table, &findings);
    findings.extend(waits);
    findings.extend(failed::find(&table, &findings));
    findings.sort_by_key(|finding| finding.kind);
    findings
}
