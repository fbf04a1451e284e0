//! The findings that no waiting can change: a dead rank, calls that differ, and a rank that has
//! left.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::{
    Channel, Finding, FindingKind, Record, Site, Source,
    table::{Table, last_call, last_reported_call, name_ranks},
};

/// The most different calls that a mismatch describes.
const MAX_SIDES: usize = 4;

/// Those findings of [`diagnose`](crate::diagnose) that hold even for a job that is still running.
pub fn find_certain(records: &[Record]) -> Vec<Finding> {
    find(&Table::new(records, Source::Files))
}

pub(crate) fn find(table: &Table<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for ranks in table.groups.values() {
        let all = Vec::from_iter(ranks.values().copied());
        findings.extend(deaths(table, &all));
        // The numbers of a rank with unrecorded calls mean nothing.
        let is_complete = |&index: &usize| !table.records[index].is_incomplete;
        let complete = Vec::from_iter(all.into_iter().filter(is_complete));
        match mismatch(table, &complete) {
            Some(finding) => findings.push(finding),
            None => findings.extend(departure(table, &complete)),
        }
    }
    findings
}

fn whole_group(record: &Record) -> Vec<(u64, usize)> {
    Vec::from_iter((0..record.size).map(|rank| (record.group, rank)))
}

fn deaths(table: &Table<'_>, group: &[usize]) -> Option<Finding> {
    let records = || group.iter().map(|&index| &table.records[index]);
    let dead = BTreeSet::from_iter(records().flat_map(|record| &record.dead).copied());
    let any = records().find(|record| !record.dead.is_empty())?;
    let dead = Vec::from_iter(dead);
    let mut text = format!("{} of {:?} died", name_ranks(any, &dead), any.name);
    if let Some(record) = records().find(|record| record.rank == dead[0]) {
        text.push_str(&format!(
            "; {} was process {} on {}, and {}",
            any.name_rank(record.rank),
            record.pid,
            record.host,
            last_reported_call(record)
        ));
    }
    Some(Finding {
        kind: FindingKind::Died,
        text,
        affected: whole_group(any),
        sites: Vec::new(),
    })
}

/// The earliest call on which the ranks of a group differ.
fn mismatch(table: &Table<'_>, group: &[usize]) -> Option<Finding> {
    let entries = || group.iter().flat_map(|&index| table.entries(index));
    let key = |site| {
        let (record, entry) = table.at(site);
        (record.channel_of(entry), entry.sequence)
    };
    let mut digests = HashMap::new();
    // For each channel, the first number at which it differs, and when that call was made.
    let mut differing = BTreeMap::new();
    for (site, entry) in entries() {
        let (channel, sequence) = key(site);
        if *digests.entry((channel, sequence)).or_insert(entry.digest) != entry.digest {
            let found = (sequence, entry.time_ms);
            let first = differing.entry(channel).or_insert(found);
            *first = found.min(*first);
        }
    }
    let (&channel, &(sequence, _)) = differing.iter().min_by_key(|(_, (_, time))| *time)?;
    let sites = entries().map(|(site, _)| site);
    let sites = Vec::from_iter(sites.filter(|&site| key(site) == (channel, sequence)));
    Some(describe_mismatch(table, channel, &sites))
}

/// `sites` are all ranks' calls of one number on `channel`.
fn describe_mismatch(table: &Table<'_>, channel: Channel, sites: &[Site]) -> Finding {
    let mut sides: Vec<(Site, Vec<usize>)> = Vec::new();
    for &site in sites {
        let (record, entry) = table.at(site);
        let is_same = |(other, _): &&mut (Site, _)| table.at(*other).1.digest == entry.digest;
        match sides.iter_mut().find(is_same) {
            Some((_, ranks)) => ranks.push(record.rank),
            None => sides.push((site, vec![record.rank])),
        }
    }
    sides.truncate(MAX_SIDES);
    let (any, first) = table.at(sites[0]);
    let describe = |(site, ranks): &(Site, Vec<usize>)| {
        format!("{} called {}", name_ranks(any, ranks), table.at(*site).1)
    };
    let has_previous = |(site, _): &(Site, _)| {
        let record = &table.records[site.record];
        let on_channel = record
            .entries
            .iter()
            .filter(|it| record.channel_of(it) == channel);
        first.sequence <= 1
            || on_channel
                .into_iter()
                .any(|it| it.sequence == first.sequence - 1)
    };
    let shape = |(site, _): &(Site, _)| {
        let entry = table.at(*site).1;
        let operation = (!entry.is_message()).then_some((entry.operation, entry.peer));
        let is_batched = entry.batch.is_some();
        (
            operation,
            entry.count,
            &entry.data_type,
            entry.reduction,
            is_batched,
        )
    };
    let is_batched_alike =
        |(site, _): &(Site, _)| table.at(*site).1.batch.is_some() == first.batch.is_some();
    let detail = if !sides.iter().all(has_previous) {
        "; they may first have differed in an earlier call, which is no longer on record"
    } else if channel != Channel::Collectives && !sides.iter().all(is_batched_alike) {
        "; `send_recv` and `gather` pair only with their own kind, never with `send` or `recv`"
    } else if sides.iter().all(|side| shape(side) == shape(&sides[0])) {
        "; their splits or strides differ"
    } else {
        ""
    };
    let (what, affected) = match channel {
        Channel::Collectives => ("collective", whole_group(any)),
        Channel::Messages { from, to } => ("message", vec![(any.group, from), (any.group, to)]),
    };
    Finding {
        kind: FindingKind::Mismatch,
        text: format!(
            "the ranks of {:?} differ at {what} #{}: {}{detail}",
            any.name,
            first.sequence,
            Vec::from_iter(sides.iter().map(describe)).join(", but ")
        ),
        affected,
        sites: Vec::from_iter(sides.iter().map(|(site, _)| *site)),
    }
}

/// The first rank that has left without its part of another rank's unfinished call.
fn departure(table: &Table<'_>, group: &[usize]) -> Option<Finding> {
    let is_closed = |&&index: &&usize| table.records[index].is_closed;
    let mut closed = Vec::from_iter(group.iter().filter(is_closed).map(|&it| &table.records[it]));
    closed.sort_by_key(|record| record.time_ms);
    closed.into_iter().find_map(|left| {
        // A call that had not finished when the rank left was discarded.
        let mut done = HashMap::new();
        for entry in left.entries.iter().filter(|entry| !entry.is_finished) {
            let before = entry.sequence.saturating_sub(1);
            done.entry(left.channel_of(entry)).or_insert(before);
        }
        let needs_it = |site: &Site| {
            let (record, entry) = table.at(*site);
            let channel = record.channel_of(entry);
            let done = done.get(&channel).copied();
            !entry.is_finished
                && (!entry.is_message() || entry.peer == Some(left.rank))
                && entry.sequence > done.unwrap_or_else(|| left.calls_on(channel))
        };
        let first_need = |&index: &usize| table.entries(index).map(|(site, _)| site).find(needs_it);
        let open = group.iter().filter(|index| !is_closed(index));
        let sites = Vec::from_iter(open.filter_map(first_need));
        let (record, entry) = table.at(*sites.first()?);
        let rank_of = |site: &Site| (left.group, table.records[site.record].rank);
        Some(Finding {
            kind: FindingKind::Left,
            text: format!(
                "{} has left without doing its part of {}; {}",
                left.name_rank(left.rank),
                record.name_call(entry),
                last_call(left)
            ),
            affected: Vec::from_iter(sites.iter().map(rank_of)),
            sites: sites[..1].to_vec(),
        })
    })
}
