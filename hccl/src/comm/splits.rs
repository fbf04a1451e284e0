//! How the uneven collectives divide their buffers.

use std::{mem, sync::Arc};

use super::issue::checked_count;
use crate::{Error, Result};
use acl::internal::prelude::*;

/// Each rank's part of a buffer, as a count and an offset in elements. A part may be empty.
///
/// It is cheap to clone, and a stream keeps it for as long as HCCL may read it.
///
/// ```
/// let splits = hccl::Splits::new([2, 0, 3])?;
/// assert_eq!(splits.part(2), Some(2..5));
/// assert_eq!(splits.extent(), 5);
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Splits(pub(super) Arc<Parts>);

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Parts {
    pub(super) counts: Vec<u64>,
    /// None is past `extent`: HCCL may copy a buffer up to its last part, even an empty one.
    pub(super) offsets: Vec<u64>,
    /// The offsets as they were given, if that is not `offsets`.
    given: Option<Vec<u64>>,
    /// If the parts leave gaps or overlap, their offsets when they are laid end to end in rank order.
    pub(super) packed: Option<Vec<u64>>,
    /// The sum of the counts, and a hash of them by which ranks are compared.
    pub(super) total: usize,
    pub(super) digest: u64,
    extent: usize,
    /// Two ranks whose parts overlap.
    pub(super) overlap: Option<(usize, usize)>,
}

impl Splits {
    /// Parts of these lengths, one after the other in rank order.
    pub fn new(counts: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut end = 0usize;
        Self::from_ranges(counts.into_iter().map(|count| {
            let start = end;
            end = end.saturating_add(count);
            start..end
        }))
    }

    /// Parts at these places, in rank order. They may leave gaps, and overlap in a buffer that is
    /// only read.
    pub fn from_ranges(parts: impl IntoIterator<Item = std::ops::Range<usize>>) -> Result<Self> {
        let mut counts = Vec::new();
        let mut offsets = Vec::new();
        let mut filled = Vec::new();
        for (rank, part) in parts.into_iter().enumerate() {
            let Some(count) = part.end.checked_sub(part.start) else {
                let message = format!("rank {rank}'s part {part:?} ends before it starts");
                return Err(Error::invalid(message));
            };
            counts.push(checked_count(count)?);
            offsets.push(part.start as u64);
            filled.extend((count > 0).then_some((part.start, part.end, rank)));
        }
        filled.sort_unstable();
        let clash = filled.windows(2).find(|pair| pair[1].0 < pair[0].1);
        let extent = filled.iter().map(|&(_, end, _)| end).max().unwrap_or(0);
        let is_past = |&offset: &u64| offset > extent as u64;
        let given = offsets.iter().any(is_past).then(|| offsets.clone());
        for offset in &mut offsets {
            *offset = (extent as u64).min(*offset);
        }
        let total = counts.iter().sum::<u64>() as usize;
        let next = |end: &mut u64, count: &u64| Some(mem::replace(end, *end + count));
        Ok(Self(Arc::new(Parts {
            total,
            packed: (total < extent || clash.is_some())
                .then(|| counts.iter().scan(0, next).collect()),
            digest: digest_of(&counts),
            counts,
            offsets,
            given,
            extent,
            overlap: clash.map(|pair| (pair[0].2, pair[1].2)),
        })))
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.counts.len()
    }

    /// The place of one rank's part, if there is such a rank.
    pub fn part(&self, rank: usize) -> Option<std::ops::Range<usize>> {
        let offset = self.0.given.as_ref().unwrap_or(&self.0.offsets).get(rank)?;
        let count = self.0.counts[rank];
        Some(*offset as usize..(offset + count) as usize)
    }

    /// The length of the shortest buffer that holds every part.
    pub fn extent(&self) -> usize {
        self.0.extent
    }

    /// Two ranks whose parts overlap.
    pub(crate) fn overlap(&self) -> Option<(usize, usize)> {
        self.0.overlap
    }
}

/// How many elements each rank sends to each rank. All ranks need the same matrix.
///
/// It is cheap to clone, and a stream keeps it for as long as HCCL may read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CountMatrix {
    size: usize,
    pub(super) counts: Arc<Vec<u64>>,
    /// `counts`, without the part of each rank that exchanges nothing else. On the AI CPU, CANN 9.0
    /// can fail such a rank.
    pub(super) for_hccl: Arc<Vec<u64>>,
    /// The least and the most that any rank sends or receives, by which HCCL chooses its algorithm.
    pub(super) least_total: usize,
    pub(super) greatest_total: usize,
    /// A hash of the counts, by which ranks are compared.
    pub(super) digest: u64,
}

impl CountMatrix {
    /// A matrix for `size` ranks, row by row: a row for each sender, a column for each receiver.
    pub fn new(size: usize, counts: impl IntoIterator<Item = usize>) -> Result<Self> {
        let counts = counts
            .into_iter()
            .map(checked_count)
            .collect::<Result<Vec<_>>>()?;
        if size.checked_mul(size) != Some(counts.len()) {
            return Err(Error::invalid(format!(
                "a matrix for {size} ranks needs {size} x {size} counts, not {}",
                counts.len()
            )));
        }
        let counts = Arc::new(counts);
        let mut matrix = Self {
            size,
            digest: digest_of(&counts),
            for_hccl: counts.clone(),
            counts,
            least_total: 0,
            greatest_total: 0,
        };
        let mut least = usize::MAX;
        for rank in 0..size {
            let diagonal = rank * (size + 1);
            let own = matrix.counts[diagonal] as usize;
            let mut totals = [matrix.sent_by(rank), matrix.received_by(rank)];
            if size > 1 && own > 0 && totals == [own; 2] {
                Arc::make_mut(&mut matrix.for_hccl)[diagonal] = 0;
                totals = [0; 2];
            }
            least = totals.into_iter().fold(least, usize::min);
            matrix.greatest_total = totals.into_iter().fold(matrix.greatest_total, usize::max);
        }
        matrix.least_total = least.min(matrix.greatest_total);
        Ok(matrix)
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// How many elements `rank` sends in all, or 0 if there is no such rank.
    pub fn sent_by(&self, rank: usize) -> usize {
        let mut rows = self.counts.chunks(self.size.max(1));
        rows.nth(rank).into_iter().flatten().sum::<u64>() as usize
    }

    /// How many elements `rank` receives in all, or 0 if there is no such rank.
    pub fn received_by(&self, rank: usize) -> usize {
        let rows = self.counts.chunks(self.size.max(1));
        rows.filter_map(|row| row.get(rank)).sum::<u64>() as usize
    }
}

fn digest_of(counts: &[u64]) -> u64 {
    crate::internal::digest(bytemuck::cast_slice::<_, u8>(counts))
}
