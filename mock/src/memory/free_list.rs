//! Which offsets of the heap are free.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::view::{SEGMENTS, segment};

/// The driver cuts pinned memory in multiples of this, whatever the host's page (driver 9.0.0,
/// `devmm_virt_get_page_size_by_heap_type`). HIXL's manual and examples rely on it.
pub(super) const PINNED_UNIT: usize = 4096;

/// Best fit, with neighbours merged within a segment.
pub(super) struct FreeList {
    ends: BTreeMap<u64, u64>,
    by_length: BTreeSet<(u64, u64)>,
}

impl FreeList {
    pub(super) fn new() -> Self {
        let mut list = Self {
            ends: BTreeMap::new(),
            by_length: BTreeSet::new(),
        };
        (0..SEGMENTS).for_each(|index| list.insert(segment(index)));
        list
    }

    /// The start of `bytes` that were free, and lie `within` a range.
    pub(super) fn take(&mut self, bytes: u64, align: u64, within: &Range<u64>) -> Option<u64> {
        let first_in = |start: u64| start.max(within.start).next_multiple_of(align);
        let fits = |&&(length, start): &&(u64, u64)| {
            first_in(start) + bytes <= within.end.min(start + length)
        };
        let &(length, start) = self.by_length.range((bytes, 0)..).find(fits)?;
        let taken = first_in(start);
        self.remove(start..start + length);
        self.insert(start..taken);
        self.insert(taken + bytes..start + length);
        Some(taken)
    }

    /// Like [`take`](Self::take), with an `align` of at least [`PINNED_UNIT`]. The start is never a
    /// multiple of 64 KiB, the page of many Ascend hosts, so that no program comes to rely on that.
    pub(super) fn take_pinned(
        &mut self,
        bytes: u64,
        align: u64,
        within: &Range<u64>,
    ) -> Option<u64> {
        const SHIFT: u64 = PINNED_UNIT as u64;
        let start = self.take(bytes + SHIFT, align, within)?;
        if start.is_multiple_of(64 << 10) {
            self.release(start..start + SHIFT);
            Some(start + SHIFT)
        } else {
            self.release(start + bytes..start + bytes + SHIFT);
            Some(start)
        }
    }

    /// Returns the free range that `range` has become part of.
    pub(super) fn release(&mut self, mut range: Range<u64>) -> Range<u64> {
        // Segments meet at the powers of two.
        if !range.start.is_power_of_two()
            && let Some((&start, &end)) = self.ends.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if !range.end.is_power_of_two()
            && let Some(&end) = self.ends.get(&range.end)
        {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_length
                .insert((range.end - range.start, range.start));
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        self.ends.remove(&range.start);
        self.by_length
            .remove(&(range.end - range.start, range.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_stay_apart_and_merge_back_into_whole_segments() {
        let mut list = FreeList::new();
        let requests = (1..200).map(|i: u64| (i * i * 4096, 64 << (i % 16)));
        let mut taken: Vec<_> = requests
            .map(|(bytes, align)| {
                let start = list.take(bytes, align, &(0..u64::MAX)).unwrap();
                assert_eq!(start % align, 0);
                assert_eq!(start.ilog2(), (start + bytes - 1).ilog2());
                start..start + bytes
            })
            .collect();
        taken.sort_by_key(|range| range.start);
        assert!(taken.is_sorted_by(|a, b| a.end <= b.start));
        taken.sort_by_key(|range| range.start % 1021);
        for range in taken {
            list.release(range);
        }
        assert_eq!(list.ends, FreeList::new().ends);
    }
}
