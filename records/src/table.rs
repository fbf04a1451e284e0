//! Records by group and rank, and the words for a rank's state.

use std::collections::BTreeMap;

use crate::{Entry, Library, Record, Site, Source};

/// The most ranks that a finding lists by number.
const MAX_LISTED: usize = 16;
/// The most characters of a rank's own failure that a finding quotes.
const MAX_QUOTED: usize = 600;

pub(crate) struct Table<'a> {
    pub(crate) records: &'a [Record],
    pub(crate) source: Source,
    /// For each group, the index of each rank's record. Links are left out, since a transfer waits
    /// for no call of the peer's.
    pub(crate) groups: BTreeMap<u64, BTreeMap<usize, usize>>,
}

impl<'a> Table<'a> {
    pub(crate) fn new(records: &'a [Record], source: Source) -> Self {
        let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (index, record) in records.iter().enumerate() {
            if record.library != Library::Link {
                let ranks = groups.entry(record.group).or_default();
                ranks.insert(record.rank, index);
            }
        }
        Self {
            records,
            source,
            groups,
        }
    }

    pub(crate) fn index_of(&self, group: u64, rank: usize) -> Option<usize> {
        self.groups.get(&group)?.get(&rank).copied()
    }

    pub(crate) fn at(&self, site: Site) -> (&'a Record, &'a Entry) {
        let record = &self.records[site.record];
        (record, &record.entries[site.entry])
    }

    /// The entries of a record, each with its site.
    pub(crate) fn entries(
        &self,
        record: usize,
    ) -> impl Iterator<Item = (Site, &'a Entry)> + use<'a> {
        let entries = self.records[record].entries.iter().enumerate();
        entries.map(move |(index, entry)| {
            let site = Site {
                record,
                entry: index,
            };
            (site, entry)
        })
    }
}

/// Ranks of `record`'s group, in ascending order: "rank 3" or "ranks 0, 2, 5".
pub fn name_ranks(record: &Record, ranks: &[usize]) -> String {
    if let [rank] = ranks {
        return record.name_rank(*rank);
    }
    let listed = Vec::from_iter(ranks.iter().take(MAX_LISTED).map(usize::to_string));
    match ranks.len().saturating_sub(MAX_LISTED) {
        0 => format!("ranks {}", listed.join(", ")),
        more => format!("ranks {} and {more} more", listed.join(", ")),
    }
}

/// What a rank last did in a group, as a clause.
pub(crate) fn last_call(record: &Record) -> String {
    let text = match record.entries.last() {
        Some(entry) => format!("its last call was {}", record.name_call(entry)),
        None => format!("it had made no call on {:?}", record.name),
    };
    with_circumstances(text, record)
}

/// The same from a rank's last report to a peer. It may have made any number of calls since.
pub(crate) fn last_reported_call(record: &Record) -> String {
    let text = match record.entries.last() {
        Some(entry) => format!(
            "the last call that it reported was {}",
            record.name_call(entry)
        ),
        None => format!("it had not yet reported a call on {:?}", record.name),
    };
    with_circumstances(text, record)
}

fn with_circumstances(mut text: String, record: &Record) -> String {
    if record.is_incomplete {
        text.push_str(", apart from any that it made through a raw handle");
    }
    if let Some(failure) = &record.failure {
        let quoted = String::from_iter(failure.chars().take(MAX_QUOTED));
        let cut = if quoted.len() < failure.len() {
            "..."
        } else {
            ""
        };
        text.push_str(&format!(", and it failed with [{quoted}{cut}]"));
    }
    text
}
