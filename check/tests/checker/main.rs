//! Tests of the checker through its public interface.

mod agreement;
mod algorithms;
mod faults;
mod formats;
mod reference;
mod results;
mod traces;

use hccl_check::{FindingKind, Options, Report, Schedule};

fn check(schedule: &Schedule) -> Report {
    schedule.check(&Options::default()).unwrap()
}

fn kinds(report: &Report) -> Vec<FindingKind> {
    report.findings.iter().map(|finding| finding.kind).collect()
}
