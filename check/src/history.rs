//! Who last touched each byte of a buffer, and so which accesses are unordered.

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
    /// The caller's number for the step.
    pub step: u32,
    pub epoch: Epoch,
    pub mode: Mode,
    /// Never empty.
    pub range: Range<u64>,
}

/// The latest accesses of one mode by one lane. If a step is unordered with an older access of
/// the lane, it is also unordered with the one that replaced it, so no racing step goes unseen.
struct Track {
    mode: Mode,
    newest: Epoch,
    /// Tick and step.
    bytes: RangeMap<u64, (u32, u32)>,
}

/// The accesses to one buffer. They must arrive in an order that happens-before allows.
#[derive(Default)]
pub(crate) struct History {
    tracks: Vec<Track>,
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
        let open = self
            .tracks
            .iter()
            .filter(move |track| track.mode.conflicts_with(mode) && !clock.has_seen(track.newest));
        open.flat_map(move |track| {
            let lane = track.newest.lane;
            let seen = clock.get(lane);
            let pieces = track.bytes.overlapping(range);
            pieces
                .filter(move |(_, (tick, _))| *tick > seen)
                .map(move |(piece, &(tick, step))| Access {
                    step,
                    epoch: Epoch { lane, tick },
                    mode: track.mode,
                    range: overlap(piece, range),
                })
        })
    }

    pub fn record(&mut self, access: &Access) {
        let mine =
            |track: &Track| track.newest.lane == access.epoch.lane && track.mode == access.mode;
        let found = self.tracks.iter().rposition(mine).unwrap_or_else(|| {
            self.tracks.push(Track {
                mode: access.mode,
                newest: access.epoch,
                bytes: RangeMap::new(),
            });
            self.tracks.len() - 1
        });
        let track = &mut self.tracks[found];
        track.newest = access.epoch;
        let mark = (access.epoch.tick, access.step);
        track.bytes.insert(access.range.clone(), mark);
    }
}

/// The bytes that both ranges hold. It is empty if they are apart.
pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}
