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
pub(crate) type Keep = Arc<dyn Any + Send + Sync>;

/// An `Arc` that can be told from others without being cloned.
pub(crate) trait Share: Sync {
    fn key(&self) -> usize;
    fn share(&self) -> Keep;
}

impl<T: Any + Send + Sync> Share for Arc<T> {
    #[inline]
    fn key(&self) -> usize {
        Arc::as_ptr(self).addr()
    }

    #[inline]
    fn share(&self) -> Keep {
        self.clone()
    }
}

/// Each thing is in `few` or in `rest`, once.
#[derive(Default)]
pub(super) struct Kept {
    few: Vec<(u64, Keep)>,
    rest: FxHashMap<usize, (u64, Keep)>,
    /// Each key of `rest` once, at or before its last use, so that a repeated use costs nothing.
    due: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Kept {
    /// Returns whether the thing is new here.
    #[inline]
    pub(super) fn stamp(&mut self, item: &(impl Share + ?Sized), epoch: u64) -> bool {
        let key = item.key();
        let is_it = |(_, keep): &&mut (u64, Keep)| Arc::as_ptr(keep).addr() == key;
        match self.few.iter_mut().find(is_it) {
            Some((used, _)) => {
                *used = epoch;
                false
            }
            None => self.stamp_other(item, epoch),
        }
    }

    #[inline(never)]
    fn stamp_other(&mut self, item: &(impl Share + ?Sized), epoch: u64) -> bool {
        if self.few.len() < FEW && !self.rest.contains_key(&item.key()) {
            self.few.push((epoch, item.share()));
            return true;
        }
        match self.rest.entry(item.key()) {
            Entry::Occupied(entry) => {
                entry.into_mut().0 = epoch;
                false
            }
            Entry::Vacant(entry) => {
                self.due.push(Reverse((epoch, *entry.key())));
                entry.insert((epoch, item.share()));
                true
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Keep> {
        (self.few.iter().chain(self.rest.values())).map(|(_, keep)| keep)
    }

    /// Moves to `retired` what no work after `epoch` uses.
    #[inline]
    pub(super) fn retire(&mut self, epoch: u64, retired: &mut Vec<Keep>) {
        for index in (0..self.few.len()).rev() {
            if self.few[index].0 <= epoch {
                retired.push(self.few.swap_remove(index).1);
            }
        }
        while let Some(&Reverse((due, key))) = self.due.peek()
            && due <= epoch
        {
            self.due.pop();
            if let Entry::Occupied(entry) = self.rest.entry(key) {
                match entry.get().0 {
                    used if used > epoch => self.due.push(Reverse((used, key))),
                    _ => retired.push(entry.remove().1),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_thing_has_one_share_until_its_last_use_retires(
            steps in prop::collection::vec((prop::collection::vec(0..3 * FEW, 0..12), 0..4u64), 1..30),
        ) {
            let things: Vec<_> = (0..3 * FEW).map(Arc::new).collect();
            let (mut kept, mut last_use, mut reached) = (Kept::default(), [0; 3 * FEW], 0);
            for (epoch, (used, lag)) in (1u64..).zip(steps) {
                for thing in used {
                    kept.stamp(&things[thing], epoch);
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
