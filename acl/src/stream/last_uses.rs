//! The things that queued work uses, each with the epoch of its last use.

use std::{
    any::Any,
    cell::Cell,
    cmp::Reverse,
    collections::{BinaryHeap, hash_map::Entry},
    panic::{self, AssertUnwindSafe},
    sync::Arc,
};

use rustc_hash::FxHashMap;

use crate::{Error, internal::prelude::*};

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

/// Each thing is in `few` or in `rest`, once.
#[derive(Default)]
pub(super) struct LastUses {
    few: [Option<KeepAlive>; FEW],
    /// For each of `few`: its address, which is slow to get from an `Arc<dyn Any>`, and its epoch.
    few_uses: [(usize, u64); FEW],
    /// How many of `few` are taken. They come first.
    few_len: usize,
    rest: FxHashMap<usize, (u64, KeepAlive)>,
    /// Each key of `rest` once, by the epoch in which to look at it again. That may be earlier than
    /// its last use, so a repeated use need not touch the heap.
    due: BinaryHeap<Reverse<(u64, usize)>>,
    /// The keys of `rest` that are not yet in `due`. They are sorted in only if some of the things
    /// retire before the others.
    new: Vec<usize>,
    /// The latest epoch in `rest`.
    latest: u64,
}

impl LastUses {
    /// Returns whether the thing is new here. `epoch` never falls from one call to the next.
    #[inline(always)]
    pub(super) fn note_use(&mut self, item: &(impl AsKeepAlive + ?Sized), epoch: u64) -> bool {
        let address = item.address();
        let len = self.few_len;
        if let Some((_, used)) = self.few_uses[..len].iter_mut().find(|it| it.0 == address) {
            *used = epoch;
            return false;
        }
        if len < FEW && self.rest.is_empty() {
            self.few[len] = Some(item.to_keep_alive());
            self.few_uses[len] = (address, epoch);
            self.few_len = len + 1;
            return true;
        }
        self.note_other_use(item, epoch)
    }

    #[inline(never)]
    fn note_other_use(&mut self, item: &(impl AsKeepAlive + ?Sized), epoch: u64) -> bool {
        self.latest = epoch;
        match self.rest.entry(item.address()) {
            Entry::Occupied(entry) => {
                entry.into_mut().0 = epoch;
                false
            }
            Entry::Vacant(entry) => {
                self.new.push(*entry.key());
                entry.insert((epoch, item.to_keep_alive()));
                true
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &KeepAlive> {
        let rest = self.rest.values().map(|(_, keep)| keep);
        self.few.iter().flatten().chain(rest)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.few_len == 0 && self.rest.is_empty()
    }

    /// Gives up what no work after `epoch` uses.
    #[inline]
    pub(super) fn retire(&mut self, epoch: u64, retired: &mut Retired) {
        for index in (0..self.few_len).rev() {
            if self.few_uses[index].1 <= epoch {
                retired.few[index] = self.few[index].take();
                self.few_len -= 1;
                if index < self.few_len {
                    self.few.swap(index, self.few_len);
                    self.few_uses.swap(index, self.few_len);
                }
            }
        }
        if !self.rest.is_empty() {
            self.retire_rest(epoch, retired.list());
        }
    }

    #[inline(never)]
    fn retire_rest(&mut self, epoch: u64, retired: &mut Vec<KeepAlive>) {
        // Emptying the table takes as long as it has room, however little it holds.
        if self.latest <= epoch && self.rest.len() >= self.rest.capacity() / 16 {
            retired.extend(self.rest.drain().map(|(_, (_, keep))| keep));
            self.due.clear();
            self.new.clear();
            return;
        }
        let due = |key| Reverse((self.rest[&key].0, key));
        self.due.extend(self.new.drain(..).map(due));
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

/// What one retirement frees. It is dropped outside the stream's lock.
#[derive(Default)]
pub(crate) struct Retired {
    few: [Option<KeepAlive>; FEW],
    rest: Option<Vec<KeepAlive>>,
}

thread_local! {
    /// The emptied list of this thread's last retirement, so that the next allocates nothing.
    static SPARE: Cell<Vec<KeepAlive>> = const { Cell::new(Vec::new()) };
}

impl Retired {
    fn list(&mut self) -> &mut Vec<KeepAlive> {
        let spare = || SPARE.try_with(Cell::take).unwrap_or_default();
        self.rest.get_or_insert_with(spare)
    }
}

impl Drop for Retired {
    #[inline]
    fn drop(&mut self) {
        let kept = self.few.iter_mut().filter_map(Option::take);
        kept.for_each(drop_logging_panic);
        if let Some(mut rest) = self.rest.take() {
            rest.drain(..).for_each(drop_logging_panic);
            let _ = SPARE.try_with(|spare| spare.set(rest));
        }
    }
}

/// This may be the thread that releases for a whole device, or a stream that is half closed.
#[inline]
fn drop_logging_panic(keep: KeepAlive) {
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| drop(keep))) {
        log_panic(payload);
    }
}

#[cold]
fn log_panic(payload: Box<dyn Any + Send>) {
    let error = Error::panicked(&*payload);
    tracing::error!(target: "hccl::acl", "dropping a kept value: {error}");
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
                kept.retire(reached, &mut Retired::default());
                let shares: Vec<_> = things.iter().map(|it| Arc::strong_count(it) - 1).collect();
                prop_assert_eq!(kept.iter().count(), shares.iter().sum::<usize>());
                prop_assert_eq!(shares, last_use.map(|used| usize::from(used > reached)));
            }
        }
    }
}
