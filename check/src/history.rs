//! The latest accesses to each byte of a buffer, from which races are found.

use std::ops::Range;

use rangemap::RangeMap;

use crate::clock::{Clock, Epoch};
use crate::schedule::Reduction;

/// What an access does to its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    Write,
    /// Commutes with reductions of the same type and operation.
    Reduce(Reduction),
}

impl Mode {
    pub fn conflicts_with(self, other: Mode) -> bool {
        self == Mode::Write || self != other
    }

    pub fn verb(self) -> &'static str {
        match self {
            Mode::Read => "reads",
            Mode::Write => "writes",
            Mode::Reduce(_) => "reduces into",
        }
    }
}

/// One step's use of a range of a buffer.
#[derive(Clone, Debug)]
pub(crate) struct Access<S = u32> {
    /// The step that makes the access.
    pub step: S,
    pub epoch: Epoch,
    pub mode: Mode,
    /// Never empty.
    pub range: Range<u64>,
}

/// The latest access to each byte, by one chain in one mode. Older ones can be dropped: a step that
/// races with an older access also races with the one that replaced it.
struct ChainAccesses<S> {
    mode: Mode,
    newest: Epoch,
    /// For each byte, the tick and the step of its latest access.
    bytes: RangeMap<u64, (u32, S)>,
}

/// The accesses to one buffer. They must arrive in an order that happens-before allows.
pub(crate) struct History<S = u32> {
    by_chain: Vec<ChainAccesses<S>>,
}

impl<S> Default for History<S> {
    fn default() -> Self {
        Self {
            by_chain: Vec::new(),
        }
    }
}

impl<S: Clone + Eq> History<S> {
    /// The accesses to `range` that conflict with `mode` and that `clock` has not seen, each cut
    /// to `range`.
    pub fn unordered(
        &self,
        range: &Range<u64>,
        mode: Mode,
        clock: &Clock,
    ) -> impl Iterator<Item = Access<S>> {
        let unseen = self.by_chain.iter().filter(move |accesses| {
            accesses.mode.conflicts_with(mode) && !clock.has_seen(accesses.newest)
        });
        unseen.flat_map(move |accesses| {
            let chain = accesses.newest.chain;
            let seen = clock.get(chain);
            let pieces = accesses.bytes.overlapping(range);
            pieces
                .filter(move |(_, (tick, _))| *tick > seen)
                .map(move |(piece, (tick, step))| Access {
                    step: step.clone(),
                    epoch: Epoch { chain, tick: *tick },
                    mode: accesses.mode,
                    range: overlap(piece, range),
                })
        })
    }

    pub fn record(&mut self, access: &Access<S>) {
        let same_chain_and_mode = |accesses: &ChainAccesses<S>| {
            accesses.newest.chain == access.epoch.chain && accesses.mode == access.mode
        };
        let found = self
            .by_chain
            .iter()
            .rposition(same_chain_and_mode)
            .unwrap_or_else(|| {
                self.by_chain.push(ChainAccesses {
                    mode: access.mode,
                    newest: access.epoch,
                    bytes: RangeMap::new(),
                });
                self.by_chain.len() - 1
            });
        let accesses = &mut self.by_chain[found];
        accesses.newest = access.epoch;
        let tick_and_step = (access.epoch.tick, access.step.clone());
        accesses.bytes.insert(access.range.clone(), tick_and_step);
    }

    /// The number of ranges that it holds.
    pub fn len(&self) -> usize {
        self.by_chain.iter().map(|it| it.bytes.len()).sum()
    }

    /// Joins neighbouring ranges of a chain whose accesses have the same `class`, and keeps the
    /// later access for both.
    pub fn merge<C: PartialEq>(&mut self, mut class: impl FnMut(Epoch, &S) -> C) {
        for accesses in &mut self.by_chain {
            let chain = accesses.newest.chain;
            let mut merged: Vec<(Range<u64>, (u32, S))> = Vec::new();
            let mut last_class = None;
            for (range, (tick, step)) in std::mem::take(&mut accesses.bytes) {
                let class = Some(class(Epoch { chain, tick }, &step));
                match merged.last_mut() {
                    Some((last, kept)) if last.end == range.start && last_class == class => {
                        last.end = range.end;
                        if tick > kept.0 {
                            *kept = (tick, step);
                        }
                    }
                    _ => merged.push((range, (tick, step))),
                }
                last_class = class;
            }
            accesses.bytes = merged.into_iter().collect();
        }
    }
}

/// The bytes that both ranges hold. It is empty if they are apart.
pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}
