//! Puts the records of all files in order of time, with few of them in memory.
//!
//! A file is nearly in order. It is read in blocks, and a record that is earlier than all of the
//! block before its own is *late*. The first reading of a file keeps the late records. So in the
//! second, only about two blocks of each file have to be sorted at a time.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;

use super::Process;
use super::parse::Parser;
use super::record::Record;
use crate::error::{Error, Result};
use crate::memory;

const BLOCK_RECORDS: u64 = 1024;

/// Tells the late records of a file from the others.
#[derive(Default)]
pub(super) struct Watermark {
    /// From here on, an earlier record is late.
    time: u64,
    earliest_in_block: Option<u64>,
    pub count: u64,
}

impl Watermark {
    /// Takes the file's next record, and says whether it is late.
    pub fn is_late(&mut self, record: &Record) -> bool {
        let is_late = record.first_time() < self.time;
        let earliest = self.earliest_in_block.unwrap_or(u64::MAX).min(record.t);
        self.earliest_in_block = Some(earliest);
        self.count += 1;
        if self.count.is_multiple_of(BLOCK_RECORDS) {
            self.time = self.time.max(earliest);
            self.earliest_in_block = None;
        }
        is_late
    }
}

/// A record at the time when it takes effect. A wait has another entry for when it begins.
pub(super) struct Entry {
    time: u64,
    pub process: u32,
    pub begins_wait: bool,
    pub record: Record,
}

impl Entry {
    fn key(&self) -> (u64, u32, usize, bool) {
        (self.time, self.process, self.record.line, !self.begins_wait)
    }
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key().cmp(&other.key())
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Entry {}

pub(super) struct Merge<'a> {
    processes: &'a [Process],
    /// By process, from its first block to its last.
    readers: Vec<Option<(Parser<'a>, Watermark)>>,
    /// The processes with more to read, each after the earliest time that is still to come.
    unread: BinaryHeap<Reverse<(u64, u32)>>,
    entries: BinaryHeap<Reverse<Entry>>,
    entries_at_memory_check: usize,
}

impl<'a> Merge<'a> {
    pub fn new(processes: &'a [Process]) -> Self {
        let mut merge = Self {
            processes,
            readers: processes.iter().map(|_| None).collect(),
            unread: BinaryHeap::new(),
            entries: BinaryHeap::new(),
            entries_at_memory_check: 0,
        };
        for (number, process) in (0..).zip(processes) {
            merge.unread.push(Reverse((process.first_call, number)));
            for record in &process.late_records {
                merge.push(number, record.clone());
            }
        }
        merge
    }

    fn push(&mut self, process: u32, record: Record) {
        if record.is_wait() {
            self.entries.push(Reverse(Entry {
                time: record.began,
                process,
                begins_wait: true,
                record: record.clone(),
            }));
        }
        self.entries.push(Reverse(Entry {
            time: record.t,
            process,
            begins_wait: false,
            record,
        }));
    }

    fn read_block(&mut self, number: u32) -> Result<()> {
        let process = &self.processes[number as usize];
        let (mut parser, mut watermark) = match self.readers[number as usize].take() {
            Some(reader) => reader,
            None => (process.source.parser()?.0, Watermark::default()),
        };
        if self.entries.len() > self.entries_at_memory_check + memory::INTERVAL {
            self.entries_at_memory_check = self.entries.len();
            memory::require_margin(self.entries.len())?;
        }
        // A program that still runs may have added records since the first reading.
        for _ in 0..BLOCK_RECORDS.min(process.record_count - watermark.count) {
            let record = parser.next()?;
            let record = record.ok_or_else(|| Error::new("the file shrank during the check"))?;
            if !watermark.is_late(&record) {
                self.push(number, record);
            }
        }
        if watermark.count < process.record_count {
            self.unread.push(Reverse((watermark.time, number)));
            self.readers[number as usize] = Some((parser, watermark));
        }
        Ok(())
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        while let Some(&Reverse((time, number))) = self.unread.peek()
            && self.entries.peek().is_none_or(|next| next.0.time >= time)
        {
            self.unread.pop();
            let name = &self.processes[number as usize].name;
            self.read_block(number)
                .map_err(|error| error.in_file(name))?;
        }
        Ok(self.entries.pop().map(|next| next.0))
    }
}
