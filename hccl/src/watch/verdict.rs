//! Turning findings into errors.

use std::collections::HashSet;

use acl::internal::{Member, dump};
use hccl_records::{Finding, FindingKind, Record, find_certain};

use super::Watched;
use crate::{Device, Error, ErrorKind};

/// The most findings that one error gives.
const MAX_FINDINGS: usize = 3;

/// The text that a timeout of `watched` gets. `findings` is `None` if no other rank could be asked.
pub(super) fn explain(watched: &Watched, findings: Option<&[Finding]>) -> Option<String> {
    let name = &watched.group.name;
    let Some(findings) = findings else {
        return Some(format!(
            "no other rank of {name:?} can be reached on the host's network, to be asked why"
        ));
    };
    let is_own = |finding: &&Finding| watched.is_affected_by(finding);
    let (mut own, mut others): (Vec<_>, Vec<_>) = findings.iter().partition(is_own);
    if own.is_empty() {
        // This rank's answer may have come too late for the comparison.
        let is_of_group = |it: &&Finding| it.affected.iter().any(|rank| rank.0 == watched.group.id);
        (own, others) = findings.iter().partition(is_of_group);
    }
    if own.is_empty() {
        let record = watched.member.record()?;
        let waiting = record.entries.iter().rfind(|entry| !entry.is_finished)?;
        return (!record.is_incomplete).then(|| {
            format!(
                "the peers have made the calls that meet {}, so the delay is on a device or the \
                 network, or in other work on a stream",
                record.name_call(waiting)
            )
        });
    }
    // A rank that only waits behind others is also told what those wait for.
    let is_effect = |finding: &&Finding| finding.kind == FindingKind::Behind;
    let needs_cause = own.iter().all(is_effect);
    let causes = others
        .into_iter()
        .filter(|it| needs_cause && !is_effect(it));
    let chosen = own
        .into_iter()
        .take(MAX_FINDINGS - 1)
        .chain(causes)
        .take(MAX_FINDINGS);
    Some(Vec::from_iter(chosen.map(|finding| finding.text.as_str())).join("; and "))
}

/// Fails `watched` if `finding` shows that its calls differ from a peer's, or wait for a rank that
/// has left.
pub(super) fn apply(watched: &Watched, finding: &Finding) {
    if !watched.is_affected_by(finding) {
        return;
    }
    let Watched {
        member,
        group,
        rank,
        ..
    } = watched;
    let text = &finding.text;
    let is_healthy = member
        .record()
        .is_some_and(|record| record.failure.is_none());
    if is_healthy {
        tracing::warn!(group = group.name, rank, "{text}");
    }
    match finding.kind {
        FindingKind::Mismatch => {
            let message = format!("{text}; make the same calls, in the same order, on all ranks");
            member.fail_work(Error::new(ErrorKind::Mismatch, message));
        }
        FindingKind::Left => member.poison(Error::new(ErrorKind::Disconnected, text)),
        _ => {}
    }
}

/// Fails `watched`, since the process of its peer `dead` has died. `last_heard` is from that rank.
pub(super) fn lose_peer(watched: &Watched, dead: usize, last_heard: Option<&Record>) {
    let Some(mut own) = watched.member.record() else {
        return;
    };
    own.dead = vec![dead];
    own.entries.clear();
    let records = Vec::from_iter([own].into_iter().chain(last_heard.cloned()));
    if let Some(finding) = find_certain(&records).first() {
        let text = &finding.text;
        tracing::warn!(
            group = watched.group.name,
            rank = watched.rank,
            peer = dead,
            "{text}"
        );
        watched
            .member
            .lose_peer(dead, Error::new(ErrorKind::Disconnected, text));
    }
}

/// Writes the last records of the ranks that left while they knew of no failure, and so wrote none.
/// A record with no process stands for a rank that never made the group.
pub(super) fn dump_closed<'a>(records: impl IntoIterator<Item = &'a Record>) {
    let is_unwritten =
        |record: &&Record| record.is_closed && record.failure.is_none() && record.pid != 0;
    records
        .into_iter()
        .filter(is_unwritten)
        .for_each(dump::record);
}

/// The records of all groups of `device`, also those of other jobs, in which its thread may be
/// stuck.
pub(super) fn records_on(device: Device) -> impl Iterator<Item = Record> {
    let members = Member::all_on(device).into_iter();
    members.filter_map(|member| member.record())
}

/// Keeps the first record of each rank of each group.
pub(super) fn deduplicate(records: &mut Vec<Record>) {
    let mut known = HashSet::new();
    records.retain(|record| known.insert((record.group, record.rank)));
}
