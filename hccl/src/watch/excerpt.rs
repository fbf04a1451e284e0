//! Cutting a record down to what one comparison needs.

use std::collections::{BTreeMap, HashSet};

use hccl_records::{Channel, Entry, Record};

/// A first call counts only once it has been connecting for this long. HCCL may still refuse it, or
/// itself report how it differs from a peer's.
const MIN_CONNECTING_MS: u64 = 1200;
/// The entries of all ranks of a group that go into one explanation, roughly.
const ENTRY_BUDGET: usize = 4096;
/// The most unfinished calls that a rank announces as it leaves.
const MAX_UNFINISHED: usize = 16;

/// Without a first call that has only just begun.
pub(super) fn settled(mut record: Record) -> Record {
    let now = record.time_ms;
    let is_new = |entry: &Entry| entry.is_connecting && now < entry.time_ms + MIN_CONNECTING_MS;
    record.entries.retain(|entry| !is_new(entry));
    record
}

/// The entries around the first unfinished one, where a hang begins; the last ones; and the last of
/// each channel, whose digest covers all before it.
pub(super) fn window(mut record: Record) -> Record {
    let width = (ENTRY_BUDGET / record.size).clamp(24, 1024);
    let entries = std::mem::take(&mut record.entries);
    let len = entries.len();
    let first = entries.iter().position(|entry| !entry.is_finished);
    let start = first.unwrap_or(len).saturating_sub(width / 4);
    let mut channels = HashSet::new();
    let is_kept = |(index, entry): &(usize, Entry)| {
        channels.insert(record.channel_of(entry))
            || (start..start + width).contains(index)
            || index + width >= len
    };
    let kept = entries.into_iter().enumerate().rev().filter(is_kept);
    record.entries = kept.map(|(_, entry)| entry).collect();
    record.entries.reverse();
    record
}

/// For each rank of the group that should check this one, the last call on each channel that the
/// two share. Those are the peers of its sends and receives, and its two neighbours in rank order.
///
/// A call's digest covers all earlier calls of its channel, so the last one is enough.
pub(super) fn claims(record: &Record) -> BTreeMap<usize, Record> {
    let Record { rank, size, .. } = *record;
    let neighbours = [(rank + 1) % size, (rank + size - 1) % size];
    let mut entries = BTreeMap::from(neighbours.map(|peer| (peer, Vec::new())));
    let mut channels = HashSet::new();
    for entry in record.entries.iter().rev() {
        let channel = record.channel_of(entry);
        let peers = match entry.peer {
            Some(peer) if channel != Channel::Collectives => [peer; 2],
            _ => neighbours,
        };
        if channels.insert(channel) {
            for peer in HashSet::from(peers) {
                entries.entry(peer).or_default().push(entry.clone());
            }
        }
    }
    entries.remove(&rank);
    let bare = Record {
        entries: Vec::new(),
        messages: Vec::new(),
        ..record.clone()
    };
    let claim = |(peer, mut entries): (usize, Vec<Entry>)| {
        // The peer can then always tell what this rank did last.
        let last = record.entries.last().filter(|last| !entries.contains(last));
        entries.reverse();
        entries.extend(last.cloned());
        let messages = record.messages.iter().filter(|it| it.peer == peer);
        let claim = Record {
            entries,
            messages: messages.copied().collect(),
            ..bare.clone()
        };
        (peer, claim)
    };
    entries.into_iter().map(claim).collect()
}

/// What the others need of a rank that leaves: its counts, its last call, and the first unfinished
/// call of each channel.
pub(super) fn last_record(mut record: Record) -> Record {
    let entries = std::mem::take(&mut record.entries);
    let mut channels = HashSet::new();
    let is_first = |entry: &&Entry| !entry.is_finished && channels.insert(record.channel_of(entry));
    let mut kept = Vec::from_iter(
        entries
            .iter()
            .filter(is_first)
            .take(MAX_UNFINISHED)
            .cloned(),
    );
    kept.extend(entries.last().filter(|last| !kept.contains(last)).cloned());
    record.entries = kept;
    record
}
