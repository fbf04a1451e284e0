//! The contiguous pieces of a copy, and the checks of their bounds and overlap.

use crate::{Error, Result, internal::prelude::*, memory::Span};

/// The shape of a [2-D copy](crate::Stream::copy_2d), in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    pub(super) count: usize,
    pub(super) len: usize,
    pub(super) source_pitch: usize,
    pub(super) destination_pitch: usize,
}

impl Rows {
    /// `count` rows of `len` elements, with no gaps between them at either end.
    pub fn new(count: usize, len: usize) -> Self {
        Self {
            count,
            len,
            source_pitch: len,
            destination_pitch: len,
        }
    }

    /// Sets the distance from the start of one source row to the start of the next.
    #[must_use]
    pub fn with_source_pitch(mut self, pitch: usize) -> Self {
        self.source_pitch = pitch;
        self
    }

    /// Sets that distance for the destination.
    #[must_use]
    pub fn with_destination_pitch(mut self, pitch: usize) -> Self {
        self.destination_pitch = pitch;
        self
    }
}

/// A run of elements, by its index at each end.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) len: usize,
}

/// What a copy moves. Each piece lies within both ends, and none that is written overlaps another
/// that is read or written. They are in order of destination, and none is empty.
pub(super) enum Pieces {
    Rows(Rows),
    List(Vec<Piece>),
}

impl Pieces {
    /// Rows with no gaps become one.
    pub(super) fn of_rows(rows: Rows, from: Span<'_>, to: Span<'_>) -> Result<Self> {
        let Rows { count, len, .. } = rows;
        if count == 0 || len == 0 {
            return Ok(Self::Rows(Rows::new(0, 0)));
        }
        let ends = [
            ("source", from, rows.source_pitch),
            ("destination", to, rows.destination_pitch),
        ];
        for (name, span, pitch) in ends {
            if pitch < len {
                return Err(Error::invalid(format!(
                    "the {name}'s pitch is {pitch}, but a row has {len} elements; a pitch counts \
                     the elements from the start of a row to the start of the next"
                )));
            }
            let needed = (count - 1) as u128 * pitch as u128 + len as u128;
            if needed > span.len() as u128 {
                return Err(Error::invalid(format!(
                    "the {name} holds {} elements, but {count} rows of {len} at a pitch of \
                     {pitch} need {needed}",
                    span.len()
                )));
            }
        }
        let is_dense = count == 1 || rows == Rows::new(count, len);
        let merged = if is_dense {
            Rows::new(1, count * len)
        } else {
            rows
        };
        Self::Rows(merged).require_disjoint(from, to)
    }

    /// Blocks that are neighbours at both ends become one piece, whatever their order in `pairs`.
    pub(super) fn of_blocks(
        len: usize,
        pairs: &[(usize, usize)],
        from: Span<'_>,
        to: Span<'_>,
    ) -> Result<Self> {
        if len == 0 {
            return Err(Error::invalid("a block needs at least 1 element"));
        }
        for (index, &(source, destination)) in pairs.iter().enumerate() {
            for (name, span, block) in [("source", from, source), ("destination", to, destination)]
            {
                let blocks = span.len() / len;
                if block >= blocks {
                    return Err(Error::invalid(format!(
                        "pair {index} names block {block} of the {name}, which holds {blocks} \
                         blocks of {len} elements"
                    )));
                }
            }
        }
        let mut sorted = pairs.to_vec();
        sorted.sort_unstable_by_key(|&(_, destination)| destination);
        let mut pieces = Vec::<Piece>::new();
        for (source, destination) in sorted {
            let from = source * len;
            let to = destination * len;
            match pieces.last_mut() {
                Some(last) if to < last.to + last.len => {
                    return Err(Error::invalid(format!(
                        "block {destination} of the destination is written twice; list it once"
                    )));
                }
                Some(last) if to == last.to + last.len && from == last.from + last.len => {
                    last.len += len;
                }
                _ => pieces.push(Piece { from, to, len }),
            }
        }
        Self::List(pieces).require_disjoint(from, to)
    }

    pub(super) fn count(&self) -> usize {
        match self {
            Self::Rows(rows) => rows.count,
            Self::List(pieces) => pieces.len(),
        }
    }

    /// `index` is below the [count](Self::count).
    pub(super) fn get(&self, index: usize) -> Piece {
        match self {
            Self::Rows(rows) => Piece {
                from: index * rows.source_pitch,
                to: index * rows.destination_pitch,
                len: rows.len,
            },
            Self::List(pieces) => pieces[index],
        }
    }

    /// The index of the first piece whose destination ends after element `start`, or the count.
    fn first_written_after(&self, start: usize) -> usize {
        match self {
            Self::Rows(rows) => match start.checked_sub(rows.len) {
                Some(past) => rows.count.min(past / rows.destination_pitch + 1),
                None => 0,
            },
            Self::List(pieces) => pieces.partition_point(|piece| piece.to + piece.len <= start),
        }
    }

    /// Refuses an element that is both read and written. The two ends may interleave.
    fn require_disjoint(self, from: Span<'_>, to: Span<'_>) -> Result<Self> {
        // Both ends are aligned to their common element size, so addresses can count elements.
        let size = from.data_type().size();
        let source = from.as_ptr().addr() / size;
        let destination = to.as_ptr().addr() / size;
        if source + from.len() <= destination || destination + to.len() <= source {
            return Ok(self);
        }
        for read in (0..self.count()).map(|index| self.get(index)) {
            let start = source + read.from;
            let index = self.first_written_after(start.saturating_sub(destination));
            if index < self.count() && destination + self.get(index).to < start + read.len {
                let shared = start.max(destination + self.get(index).to);
                return Err(Error::invalid(format!(
                    "the source overlaps the destination: its element {} is also written, as \
                     element {}; use separate memory",
                    shared - source,
                    shared - destination
                )));
            }
        }
        Ok(self)
    }
}
