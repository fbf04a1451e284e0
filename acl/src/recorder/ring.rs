//! The most recent entries, which one thread at a time writes and any thread reads, with no lock.

use std::{
    array,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
        fence,
    },
};

/// More than a decode step of the largest models calls on one communicator.
const CAPACITY: u64 = 2048;

/// A ring of entries of `N` words.
pub(super) struct Ring<const N: usize> {
    slots: Box<[[AtomicU64; N]]>,
    /// How many entries have been written. The next may be half written.
    len: AtomicU64,
}

impl<const N: usize> Ring<N> {
    pub(super) fn new() -> Self {
        let empty = |_| array::from_fn(|_| AtomicU64::new(0));
        Self {
            slots: (0..CAPACITY).map(empty).collect(),
            len: AtomicU64::new(0),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> u64 {
        self.len.load(Acquire)
    }

    #[inline]
    fn slot(&self, index: u64) -> &[AtomicU64; N] {
        &self.slots[(index % CAPACITY) as usize]
    }

    /// The caller's lock must keep other writers out.
    #[inline]
    pub(super) fn push(&self, entry: [u64; N]) {
        let len = self.len.load(Relaxed);
        // A reader that sees a word of this entry then also sees `len`, and so drops the old entry.
        fence(Release);
        for (word, value) in self.slot(len).iter().zip(entry) {
            word.store(value, Relaxed);
        }
        self.len.store(len + 1, Release);
    }

    /// The entries that are whole, the oldest first.
    pub(super) fn read(&self) -> Vec<[u64; N]> {
        let end = self.len();
        let start = end.saturating_sub(CAPACITY);
        let read = |index| self.slot(index).each_ref().map(|word| word.load(Relaxed));
        let mut entries = Vec::from_iter((start..end).map(read));
        fence(Acquire);
        let first_whole = (self.len.load(Relaxed) + 1).saturating_sub(CAPACITY);
        entries.drain(..(first_whole.clamp(start, end) - start) as usize);
        entries
    }

    /// How many of the latest entries have a `word` above `value`. That word must never fall.
    pub(super) fn count_above(&self, word: usize, value: u64) -> u64 {
        let end = self.len();
        let mut low = end.saturating_sub(CAPACITY);
        let mut high = end;
        while low < high {
            let middle = low.midpoint(high);
            if self.slot(middle)[word].load(Relaxed) > value {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        end - low
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_only_whole_entries_in_order() {
        let ring = Ring::<3>::new();
        let total = 100 * CAPACITY;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..total).for_each(|number| ring.push([number; 3])));
            while ring.len() < total {
                let entries = ring.read();
                let first = entries.first().map_or(0, |entry| entry[0]);
                let expected = (first..).map(|number| [number; 3]).take(entries.len());
                assert_eq!(entries, Vec::from_iter(expected));
            }
        });
        assert_eq!(ring.read().len() as u64, CAPACITY - 1);
        assert_eq!(ring.count_above(1, total - 8), 7);
    }
}
