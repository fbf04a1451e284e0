//! The things that queued work uses, each with the epoch of its last use.

use std::{
    any::Any,
    cmp::Reverse,
    collections::{BinaryHeap, hash_map::Entry},
    sync::Arc,
};

use rustc_hash::FxHashMap;

/// Up to this many things are quicker to scan than to hash.
const FEW: usize = 8;

/// A share in something that queued work uses.
pub(crate) type KeepAlive = Arc<dyn Any + Send + Sync>;

/// An `Arc` of any type. Its address identifies it, so it is cloned only at its first use.
pub(crate) trait AsKeepAlive: Sync {
    fn address(&self) -> usize;
    fn to_keep_alive(&self) -> KeepAlive;
    fn as_any(&self) -> &dyn Any;
}

impl<T: Any + Send + Sync> AsKeepAlive for Arc<T> {
    #[inline]
    fn address(&self) -> usize {
        Arc::as_ptr(self).addr()
    }

    #[inline]
    fn to_keep_alive(&self) -> KeepAlive {
        self.clone()
    }

    fn as_any(&self) -> &dyn Any {
        &**self
    }
}

/// A thing, and the epoch of its last use.
pub(super) struct Use {
    /// It is slow to get from an `Arc<dyn Any>`.
    address: usize,
    epoch: u64,
    keep: KeepAlive,
}

/// Each thing is in `few` or in `rest`, once.
#[derive(Default)]
pub(super) struct LastUses {
    few: Vec<Use>,
    rest: FxHashMap<usize, Use>,
    /// Each key of `rest` once, by the epoch in which to look at it again. That may be earlier than
    /// its last use, so a repeated use need not touch the heap.
    due: BinaryHeap<Reverse<(u64, usize)>>,
    /// The keys of `rest` that are not yet in `due`. They are sorted in only if some of the things
    /// retire before the others.
    new: Vec<usize>,
    /// The latest epoch of any use.
    latest: u64,
}

impl LastUses {
    /// Returns whether the thing is new here. `epoch` never falls from one call to the next.
    #[inline(always)]
    pub(super) fn note_use(&mut self, item: &(impl AsKeepAlive + ?Sized), epoch: u64) -> bool {
        let address = item.address();
        self.latest = epoch;
        if let Some(known) = self.few.iter_mut().find(|it| it.address == address) {
            known.epoch = epoch;
            return false;
        }
        if self.few.len() < FEW && self.rest.is_empty() {
            self.few.push(Use::of(item, epoch));
            return true;
        }
        self.note_other_use(item, epoch)
    }

    #[inline(never)]
    fn note_other_use(&mut self, item: &(impl AsKeepAlive + ?Sized), epoch: u64) -> bool {
        match self.rest.entry(item.address()) {
            Entry::Occupied(entry) => {
                entry.into_mut().epoch = epoch;
                false
            }
            Entry::Vacant(entry) => {
                self.new.push(*entry.key());
                entry.insert(Use::of(item, epoch));
                true
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &KeepAlive> {
        self.few.iter().chain(self.rest.values()).map(|it| &it.keep)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.few.is_empty() && self.rest.is_empty()
    }

    /// Moves to `retired` what no work after `epoch` uses.
    #[inline]
    pub(super) fn retire(&mut self, epoch: u64, retired: &mut Vec<Use>) {
        if self.latest <= epoch && self.rest.is_empty() {
            retired.append(&mut self.few);
        } else {
            self.retire_one_by_one(epoch, retired);
        }
    }

    #[inline(never)]
    fn retire_one_by_one(&mut self, epoch: u64, retired: &mut Vec<Use>) {
        retired.extend(self.few.extract_if(.., |it| it.epoch <= epoch));
        // Emptying the table takes as long as it has room, however little it holds.
        if self.latest <= epoch && self.rest.len() > self.rest.capacity() / 16 {
            retired.extend(self.rest.drain().map(|(_, it)| it));
            self.due.clear();
            self.new.clear();
            return;
        }
        let due = |key| Reverse((self.rest[&key].epoch, key));
        self.due.extend(self.new.drain(..).map(due));
        while let Some(&Reverse((due, key))) = self.due.peek()
            && due <= epoch
        {
            self.due.pop();
            if let Entry::Occupied(entry) = self.rest.entry(key) {
                match entry.get().epoch {
                    used if used > epoch => self.due.push(Reverse((used, key))),
                    _ => retired.push(entry.remove()),
                }
            }
        }
    }
}

impl Use {
    #[inline]
    fn of(item: &(impl AsKeepAlive + ?Sized), epoch: u64) -> Self {
        Self {
            address: item.address(),
            epoch,
            keep: item.to_keep_alive(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// For each epoch: the things that it uses, and by how many epochs the device lags.
    fn steps() -> impl Strategy<Value = Vec<(Vec<usize>, u64)>> {
        let used = prop::collection::vec(0..3 * FEW, 0..12);
        prop::collection::vec((used, 0..4u64), 1..30)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_thing_has_one_share_until_its_last_use_retires(steps in steps()) {
            let things: Vec<_> = (0..3 * FEW).map(Arc::new).collect();
            let mut kept = LastUses::default();
            let mut last_use = [0; 3 * FEW];
            let mut reached = 0;
            for (epoch, (used, lag)) in (1u64..).zip(steps) {
                for thing in used {
                    kept.note_use(&things[thing], epoch);
                    last_use[thing] = epoch;
                }
                reached = epoch.saturating_sub(lag).max(reached);
                kept.retire(reached, &mut Vec::new());
                let shares: Vec<_> = things.iter().map(|it| Arc::strong_count(it) - 1).collect();
                prop_assert_eq!(kept.iter().count(), shares.iter().sum::<usize>());
                prop_assert_eq!(shares, last_use.map(|used| usize::from(used > reached)));
            }
        }
    }
}
