//! Checks the records that the ranks of a job wrote.
//!
//! `hccl-records` compares them, as it does in a running job. This module reads the files, says
//! what they lack, and makes a report of both.

mod gaps;
mod read;
mod timeline;

use std::collections::HashSet;

use hccl_records::{FindingKind as Verdict, Record, Source, diagnose};
use timeline::Lanes;

use crate::Options;
use crate::error::Result;
use crate::report::{FindingKind, Findings, Report, Timeline, counted};

/// Records that were taken further apart than this may be of different runs.
const MAX_SPREAD_MS: u64 = 60_000;
/// Causes before their effects.
const ORDER: [FindingKind; 6] = [
    FindingKind::DeadRank,
    FindingKind::CallMismatch,
    FindingKind::Deadlock,
    FindingKind::MissingRank,
    FindingKind::Failure,
    FindingKind::Incomplete,
];

/// The recent calls of a job's ranks, as written under `HCCL_RS_DUMP`.
///
/// ```no_run
/// use hccl_check::{Options, Records};
///
/// println!("{}", Records::open("dumps")?.check(&Options::default())?);
/// # Ok::<(), hccl_check::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Records {
    /// In order of group and rank, with one for each. It is never empty.
    records: Vec<Record>,
    /// The files that could not be read whole.
    gaps: Vec<String>,
    /// Irregularities of the input files, which become notes of the report.
    input_notes: Vec<String>,
}

impl Records {
    /// Looks for dead ranks, calls that differ, calls that wait for each other, and ranks that
    /// never made a call. The report is sound only if every rank has a whole record, and none has
    /// failed.
    ///
    /// # Errors
    /// If memory runs short.
    pub fn check(&self, options: &Options) -> Result<Report> {
        let verdicts = diagnose(&self.records, Source::Files);
        let lanes = Lanes::new(&self.records);
        let mut findings = Findings::default();
        let mut notes = self.input_notes.clone();
        let has_cause = verdicts.iter().any(|it| it.kind != Verdict::Behind);
        for verdict in &verdicts {
            let kind = match verdict.kind {
                Verdict::Died => FindingKind::DeadRank,
                Verdict::Mismatch => FindingKind::CallMismatch,
                Verdict::Cycle => FindingKind::Deadlock,
                Verdict::Behind if has_cause => {
                    notes.push(verdict.text.clone());
                    continue;
                }
                Verdict::Missing | Verdict::Left | Verdict::Behind => FindingKind::MissingRank,
            };
            let witness = verdict.sites.iter().map(|&site| lanes.site(site));
            findings.add(kind, || (verdict.text.clone(), witness.collect(), None));
        }
        let affected = verdicts.iter().flat_map(|verdict| &verdict.affected);
        let explained = HashSet::<u64>::from_iter(affected.map(|&(group, _)| group));
        let unexplained = self
            .records
            .iter()
            .filter(|it| !explained.contains(&it.group));
        for failure in unexplained.filter_map(describe_failure) {
            if verdicts.is_empty() {
                let message = format!("the calls on record do not show why {failure}");
                findings.add(FindingKind::Failure, || (message, Vec::new(), None));
            } else {
                notes.push(failure);
            }
        }
        findings.add_gaps(&self.gaps);
        findings.add_gaps(&Vec::from_iter(self.groups().flat_map(gaps::of_group)));
        notes.extend(self.describe_spread());
        let entries = || self.records.iter().flat_map(|record| &record.entries);
        let unfinished = entries().filter(|entry| !entry.is_finished).count();
        if verdicts.is_empty() && unfinished > 0 {
            notes.push(format!(
                "{} had not been seen to finish, but none waits for a call of a peer",
                counted(unfinished, "call")
            ));
        }
        let calls = entries().count();
        let subject = format!(
            "{} of {}, {}",
            counted(self.records.len(), "record"),
            counted(self.groups().count(), "group"),
            counted(calls, "call"),
        );
        let mut report = findings.into_report(subject, notes);
        let position = |kind| ORDER.iter().position(|&it| it == kind);
        report
            .findings
            .sort_by_key(|finding| position(finding.kind));
        if options.timeline {
            Timeline::require_memory(calls)?;
            report.timeline = Some(lanes.timeline(&verdicts));
        }
        Ok(report)
    }

    fn groups(&self) -> impl Iterator<Item = &[Record]> {
        self.records.chunk_by(|a, b| a.group == b.group)
    }

    fn describe_spread(&self) -> Option<String> {
        let times = || self.records.iter().map(|record| record.time_ms);
        let spread = times().max()? - times().min()?;
        (spread > MAX_SPREAD_MS).then(|| {
            format!(
                "the records were taken up to {} s apart, so a rank may have made more calls since \
                 its own; if some are of an earlier run, remove them",
                spread / 1000
            )
        })
    }
}

fn describe_failure(record: &Record) -> Option<String> {
    let failure = record.failure.as_ref()?;
    let rank = record.name_rank(record.rank);
    Some(format!(
        "{rank} of {:?} failed with [{failure}]",
        record.name
    ))
}
