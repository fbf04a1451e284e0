//! Lays records out for drawing, with a lane for each.

use std::collections::HashMap;

use hccl_records::{Entry, Finding, FindingKind, Operation, Record};

use crate::report::{Arrow, Mark, Row, Shape, Site, Timeline};

pub(super) struct Lanes<'a> {
    records: &'a [Record],
    /// For each record. No two are equal, since the page finds a lane by its name.
    names: Vec<String>,
}

fn mark(record: &Record, entry: &Entry) -> Mark {
    let shape = match entry.operation {
        Operation::Send | Operation::Recv | Operation::Put | Operation::Get => Shape::Transfer,
        _ => Shape::Collective,
    };
    let states = [
        (entry.is_replay, ", replayed"),
        (entry.is_connecting, ", connecting"),
        (!entry.is_finished, ", not seen to finish"),
    ];
    let mut text = record.name_call(entry);
    text.extend(states.iter().filter(|(holds, _)| *holds).map(|(_, it)| *it));
    Mark {
        ran: true,
        ..Mark::new(shape, text)
    }
}

impl<'a> Lanes<'a> {
    pub(super) fn new(records: &'a [Record]) -> Self {
        let mut first_with_name = HashMap::new();
        let name = |record: &'a Record| {
            let Record {
                name, group, rank, ..
            } = record;
            if *first_with_name.entry(name).or_insert(group) == group {
                format!("rank {rank} of {name:?}")
            } else {
                format!("rank {rank} of {name:?} ({group:016x})")
            }
        };
        let names = records.iter().map(name).collect();
        Self { records, names }
    }

    pub(super) fn site(&self, site: hccl_records::Site) -> Site {
        let record = &self.records[site.record];
        let entry = &record.entries[site.entry];
        Site {
            lane: self.names[site.record].clone(),
            rank: Some(record.rank as u32),
            queue: Some(entry.stream),
            index: site.entry as u32,
            line: None,
            task: entry.to_string(),
        }
    }

    /// A rank's calls stand in the order in which it made them, whatever their group. Calls that
    /// meet share a column, where that order allows it.
    pub(super) fn timeline(&self, verdicts: &[Finding]) -> Timeline {
        let mut timeline = Timeline::default();
        let mut calls = Vec::new();
        for (lane, (record, name)) in self.records.iter().zip(&self.names).enumerate() {
            let entries = record.entries.iter();
            timeline.lanes.push(Row {
                name: name.clone(),
                marks: entries.clone().map(|it| mark(record, it)).collect(),
            });
            calls.extend(
                entries
                    .enumerate()
                    .map(|(index, it)| (it.order, lane, index)),
            );
        }
        calls.sort_unstable();
        let mut free_columns = HashMap::new();
        // The column and the position of the first of the calls that meet.
        let mut firsts = HashMap::new();
        for (_, lane, index) in calls {
            let record = &self.records[lane];
            let entry = &record.entries[index];
            let position = (lane as u32, index as u32);
            let free = free_columns
                .entry((record.process, record.device))
                .or_insert(0);
            let key = (record.group, record.channel_of(entry), entry.sequence);
            let (column, first) = *firsts.entry(key).or_insert((*free, position));
            let column = column.max(*free);
            *free = column + 1;
            timeline.lanes[lane].marks[index].column = column;
            match entry.operation {
                _ if first == position => {}
                Operation::Send => timeline.arrows.push(Arrow(position, first)),
                Operation::Recv => timeline.arrows.push(Arrow(first, position)),
                _ => {}
            }
        }
        // Calls that differ may still run, with wrong numbers.
        let stuck = verdicts
            .iter()
            .filter(|it| it.kind != FindingKind::Mismatch);
        for site in stuck.flat_map(|verdict| &verdict.sites) {
            let marks = &mut timeline.lanes[site.record].marks[site.entry..];
            marks.iter_mut().for_each(|mark| mark.ran = false);
        }
        timeline
    }
}
