//! What a check found. It prints as text, JSON or HTML.

mod html;
mod json;
mod text;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use serde::Serialize;

pub(crate) use html::{Arrow, Mark, Row, Shape, Timeline};
pub(crate) use text::{counted, printable};

/// Findings of one kind beyond this many are counted but not listed.
const MAX_LISTED: usize = 10_000;

named! {
    /// What kind of fault a finding is.
    pub enum FindingKind as "kind of finding" {
        /// A side queue is not started or not joined, or a loop's brackets do not match.
        QueueShape = "queue-shape",
        /// A slice runs past the end of its buffer.
        OutOfBounds = "out-of-bounds",
        /// A destination is smaller than its source.
        SizeMismatch = "size-mismatch",
        /// A wait can never end.
        Deadlock = "deadlock",
        /// A signal is never taken, so it would release a wait of the next collective.
        UnmatchedPost = "unmatched-post",
        /// Two unordered steps use the same bytes and one changes them, or a task's source
        /// overlaps its destination.
        MemoryConflict = "memory-conflict",
        /// The result is not that of the collective.
        Semantics = "semantics",
        /// The host copies or fills memory without waiting for work that uses it.
        EarlyCopy = "early-copy",
        /// Memory is freed before the work that uses it is sure to be over.
        EarlyFree = "early-free",
        /// Device memory is read, but was never written.
        UnwrittenRead = "unwritten-read",
        /// Ranks disagree on a collective, or a send and its receive on the data.
        CallMismatch = "call-mismatch",
        /// Tasks or calls are missing from the input, so it may hide any other fault.
        Incomplete = "incomplete",
        /// A rank's process has died.
        DeadRank = "dead-rank",
        /// A call waits for a rank that has not made its own.
        MissingRank = "missing-rank",
        /// A rank has failed, and the calls on record do not show why.
        Failure = "failure",
    }
}

/// A task or call that a finding points to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Site {
    /// Its queue, stream or thread, in words.
    pub lane: String,
    /// Its rank, where it has one.
    pub rank: Option<u32>,
    /// The number of its queue or stream.
    pub queue: Option<u32>,
    /// Its position in the lane, from 0.
    pub index: u32,
    /// Its line in the file, from 1.
    pub line: Option<usize>,
    /// What it does.
    pub task: String,
}

/// The memory that a finding is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Bytes {
    /// The rank that owns the buffer, where one does.
    pub rank: Option<u32>,
    /// The buffer's name.
    pub buffer: String,
    /// Offsets in the buffer.
    #[serde(flatten)]
    pub range: Range<u64>,
}

/// One fault, with its witness.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of fault.
    pub kind: FindingKind,
    /// What is wrong, in a sentence.
    pub message: String,
    /// The steps that show it: the waits of a cycle, the two unordered tasks, and so on.
    pub witness: Vec<Site>,
    /// The memory concerned, if any is.
    pub bytes: Option<Bytes>,
}

/// Gathers findings, up to the limit for each kind.
#[derive(Clone, Default)]
pub(crate) struct Findings {
    listed: BTreeMap<FindingKind, Vec<Finding>>,
    omitted: usize,
}

impl Findings {
    /// Adds a finding. `describe` gives its message, witness and bytes, if there is room for it.
    pub fn add(
        &mut self,
        kind: FindingKind,
        describe: impl FnOnce() -> (String, Vec<Site>, Option<Bytes>),
    ) {
        let listed = self.listed.entry(kind).or_default();
        if listed.len() == MAX_LISTED {
            self.omitted += 1;
            return;
        }
        let (message, witness, bytes) = describe();
        listed.push(Finding {
            kind,
            message,
            witness,
            bytes,
        });
    }

    /// Adds a finding for each message that says what the input lacks.
    pub fn add_gaps(&mut self, gaps: &[String]) {
        for gap in gaps {
            self.add(FindingKind::Incomplete, || (gap.clone(), Vec::new(), None));
        }
    }

    pub fn append(&mut self, other: Findings) {
        self.omitted += other.omitted;
        for it in other.listed.into_values().flatten() {
            self.add(it.kind, || (it.message, it.witness, it.bytes));
        }
    }

    /// Adds the findings of another execution order, except those whose key is in `known`.
    pub fn merge(&mut self, mut other: Findings, known: &mut HashSet<Vec<String>>) {
        let mut is_new = |finding: &Finding| {
            // Two orders can show the same race with its two tasks swapped.
            let mut key = match finding.kind {
                FindingKind::MemoryConflict => {
                    finding.witness.iter().map(Site::to_string).collect()
                }
                _ => vec![finding.message.clone()],
            };
            key.sort();
            known.insert(key)
        };
        other
            .listed
            .values_mut()
            .for_each(|listed| listed.retain(&mut is_new));
        other.omitted = other.omitted.saturating_sub(self.omitted);
        self.append(other);
    }

    pub fn count(&self) -> usize {
        self.listed.values().map(Vec::len).sum::<usize>() + self.omitted
    }

    pub fn into_report(self, subject: String, notes: Vec<String>) -> Report {
        Report {
            subject,
            findings: self.listed.into_values().flatten().collect(),
            omitted: self.omitted,
            notes,
            timeline: None,
        }
    }
}

/// The outcome of a check. It prints as text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// What was checked, in a line.
    pub subject: String,
    /// The faults, by kind. Up to 10,000 of each kind are listed.
    pub findings: Vec<Finding>,
    /// How many more were found than are listed.
    pub omitted: usize,
    /// What was not checked, and what had to be assumed.
    pub notes: Vec<String>,
    pub(crate) timeline: Option<Timeline>,
}

impl Report {
    /// Whether nothing was found.
    pub fn is_sound(&self) -> bool {
        self.findings.is_empty()
    }
}
