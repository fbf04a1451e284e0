//! Calls that every rank has made, and that do not finish because one rank has failed.

use std::collections::HashSet;

use crate::{
    Finding, FindingKind, Record, Source,
    table::{Table, last_call},
};

/// A finding for each group that has a failed rank, and no finding among `known`.
///
/// Files are written after a failure, and do not show whose came first. So they give none.
pub(crate) fn find(table: &Table<'_>, known: &[Finding]) -> Vec<Finding> {
    if table.source == Source::Files {
        return Vec::new();
    }
    let affected = known.iter().flat_map(|finding| &finding.affected);
    let explained = HashSet::<u64>::from_iter(affected.map(|&(group, _)| group));
    let unexplained = table
        .groups
        .iter()
        .filter(|(id, _)| !explained.contains(id));
    let findings = unexplained.filter_map(|(_, ranks)| {
        let records = || ranks.values().map(|&index| &table.records[index]);
        let failed = records().find(|record| record.failure.is_some())?;
        let healthy = records().filter(|record| record.failure.is_none());
        let rank_of = |record: &Record| (record.group, record.rank);
        Some(Finding {
            kind: FindingKind::Missing,
            text: format!(
                "{} of {:?} has failed: {}",
                failed.name_rank(failed.rank),
                failed.name,
                last_call(failed)
            ),
            affected: healthy.map(rank_of).collect(),
            sites: Vec::new(),
        })
    });
    findings.collect()
}
