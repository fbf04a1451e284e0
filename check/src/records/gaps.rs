//! What the records of a group lack, and so may hide.

use hccl_records::{Library, Record, name_ranks};

/// A message for each kind of gap. `group` holds the records of one group, in order of rank.
pub(super) fn of_group(group: &[Record]) -> Vec<String> {
    let any = &group[0];
    // A transfer meets no call of the peer's, so the two ends of a link are not compared.
    if any.library == Library::Link {
        return Vec::new();
    }
    let is_absent = |rank: &usize| group.binary_search_by_key(rank, |it| it.rank).is_err();
    let ranks_where = |holds: fn(&Record) -> bool| {
        Vec::from_iter(group.iter().filter(|it| holds(it)).map(|it| it.rank))
    };
    let gaps = [
        (
            Vec::from_iter((0..any.size).filter(is_absent)),
            "left no record; gather the files of all hosts into one folder",
        ),
        (
            ranks_where(|record| record.is_stale),
            "left only what another rank last heard",
        ),
        (
            ranks_where(|record| record.is_incomplete),
            "may have made calls that are not on record, through a raw handle or another library's \
             graph, and so could not be compared",
        ),
        (
            ranks_where(lacks_unfinished_calls),
            "had more unfinished calls than a record holds, so the first of them may be missing",
        ),
    ];
    let gaps = gaps.into_iter().filter(|(ranks, _)| !ranks.is_empty());
    let describe = |(ranks, what): (Vec<_>, _)| {
        format!("{} of {:?} {what}", name_ranks(any, &ranks), any.name)
    };
    gaps.map(describe).collect()
}

/// Whether its oldest entry is unfinished, and older ones have been dropped.
fn lacks_unfinished_calls(record: &Record) -> bool {
    let messages = record.messages.iter().flat_map(|it| [it.sent, it.received]);
    let calls = messages.fold(record.collectives, u64::saturating_add);
    let oldest = record.entries.first();
    !record.is_closed
        && calls > record.entries.len() as u64
        && oldest.is_none_or(|entry| !entry.is_finished)
}
