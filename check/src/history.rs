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
pub(crate) struct Access {
    /// The step that makes the access, in the caller's numbering.
    pub step: u32,
    pub epoch: Epoch,
    pub mode: Mode,
    /// Never empty.
    pub range: Range<u64>,
}

/// The latest access to each byte, by one chain in one mode. Older ones can be dropped: a step that
/// races with an older access also races with the one that replaced it.
struct ChainAccesses {
    mode: Mode,
    newest: Epoch,
    /// For each byte, the tick and the step of its latest access.
    bytes: RangeMap<u64, (u32, u32)>,
}

/// The accesses to one buffer. They must arrive in an order that happens-before allows.
#[derive(Default)]
pub(crate) struct History {
    by_chain: Vec<ChainAccesses>,
}

impl History {
    /// The accesses to `range` that conflict with `mode` and that `clock` has not seen, each cut
    /// to `range`.
    pub fn unordered(
        &self,
        range: &Range<u64>,
        mode: Mode,
        clock: &Clock,
    ) -> impl Iterator<Item = Access> {
        let unseen = self.by_chain.iter().filter(move |accesses| {
            accesses.mode.conflicts_with(mode) && !clock.has_seen(accesses.newest)
        });
        unseen.flat_map(move |accesses| {
            let chain = accesses.newest.chain;
            let seen = clock.get(chain);
            let pieces = accesses.bytes.overlapping(range);
            pieces
                .filter(move |(_, (tick, _))| *tick > seen)
                .map(move |(piece, &(tick, step))| Access {
                    step,
                    epoch: Epoch { chain, tick },
                    mode: accesses.mode,
                    range: overlap(piece, range),
                })
        })
    }

    pub fn record(&mut self, access: &Access) {
        let same_chain_and_mode = |accesses: &ChainAccesses| {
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
        let tick_and_step = (access.epoch.tick, access.step);
        accesses.bytes.insert(access.range.clone(), tick_and_step);
    }
}

/// The bytes that both ranges hold. It is empty if they are apart.
pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}
