//! What a stream's queued work still needs.
//!
//! Time is counted in epochs. Work is stamped with the current one, and each event or
//! synchronize closes it. Seeing that event complete retires everything up to its epoch.

use std::{
    cell::Cell,
    collections::VecDeque,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Weak},
};

use smallvec::SmallVec;

use super::{Core, Keep, Share, kept::Kept};
use crate::{Error, endpoint::Endpoint};

/// How many communicators a stream watches without allocating.
const WATCHES: usize = 4;

/// A communicator whose failure spoils a stream's work.
#[derive(Clone)]
pub(crate) struct Watch {
    pub(crate) endpoint: Weak<Endpoint>,
    /// Whether it worked on another stream, which this one waits for.
    pub(crate) upstream: bool,
}

pub(crate) type Watches = SmallVec<[Watch; WATCHES]>;

/// What a retirement frees. It is dropped outside the stream's lock.
pub(crate) struct Retired {
    keeps: Vec<Keep>,
    /// Other streams, and the epochs that they are now known to have reached.
    pub(crate) reached: SmallVec<[(Arc<Core>, u64); 4]>,
}

thread_local! {
    /// The emptied list of this thread's last retirement, so that the next allocates nothing.
    static SPARE: Cell<Vec<Keep>> = const { Cell::new(Vec::new()) };
}

impl Retired {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            keeps: SPARE.try_with(Cell::take).unwrap_or_default(),
            reached: SmallVec::new(),
        }
    }
}

impl Drop for Retired {
    #[inline]
    fn drop(&mut self) {
        while let Some(keep) = self.keeps.pop() {
            // This may be the thread that serves all futures, or a stream that is half closed.
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| drop(keep))) {
                tracing::error!("dropping a kept value: {}", Error::panicked(&*payload));
            }
        }
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.keeps)));
    }
}

pub(crate) struct Ledger {
    epoch: u64,
    /// The last epoch that was retired.
    retired: u64,
    kept: Kept,
    /// With the epoch of the last use. A few stay after that is retired, since they tend to return.
    watched: Vec<(u64, Watch)>,
    /// In epoch `.0`, this stream waited for stream `.1` to finish its epoch `.2`.
    followed: VecDeque<(u64, Arc<Core>, u64)>,
}

impl Ledger {
    pub(crate) fn new() -> Self {
        Self {
            epoch: 1,
            retired: 0,
            kept: Kept::default(),
            watched: Vec::new(),
            followed: VecDeque::new(),
        }
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Ends the current epoch. Returns it, and the communicators whose work it may hold.
    #[inline]
    pub(crate) fn close_epoch(&mut self) -> (u64, Watches) {
        self.epoch += 1;
        let mut watches = Watches::new();
        for (used, watch) in &self.watched {
            if *used > self.retired {
                watches.push(watch.clone());
            }
        }
        (self.epoch - 1, watches)
    }

    #[inline]
    pub(crate) fn keep(&mut self, item: &(impl Share + ?Sized)) {
        self.kept.stamp(item, self.epoch);
    }

    #[inline]
    pub(crate) fn watch(
        &mut self,
        address: *const Endpoint,
        upstream: bool,
        weak: impl FnOnce() -> Weak<Endpoint>,
    ) {
        let same = |watch: &Watch| watch.endpoint.as_ptr() == address && watch.upstream == upstream;
        match self.watched.iter_mut().find(|(_, watch)| same(watch)) {
            Some((epoch, _)) => *epoch = self.epoch,
            None => {
                let endpoint = weak();
                self.watched
                    .push((self.epoch, Watch { endpoint, upstream }));
            }
        }
    }

    pub(crate) fn follow(&mut self, other: &Arc<Core>, epoch: u64) {
        let known = |(_, other, epoch): &mut (u64, Arc<Core>, u64)| other.has_reached(*epoch);
        while self.followed.pop_front_if(known).is_some() {}
        self.followed.push_back((self.epoch, other.clone(), epoch));
    }

    pub(crate) fn kept(&self) -> impl Iterator<Item = &Keep> {
        self.kept.iter()
    }

    /// Gives up what no work after `epoch` uses.
    #[inline]
    pub(crate) fn retire(&mut self, epoch: u64, retired: &mut Retired) {
        self.retired = self.retired.max(epoch);
        self.kept.retire(epoch, &mut retired.keeps);
        if self.watched.len() > WATCHES {
            self.watched.retain(|(used, _)| *used > epoch);
        }
        while let Some((_, other, reached)) = self.followed.pop_front_if(|(at, ..)| *at <= epoch) {
            match retired
                .reached
                .iter_mut()
                .find(|(known, _)| Arc::ptr_eq(known, &other))
            {
                Some((_, known)) => *known = reached.max(*known),
                None => retired.reached.push((other, reached)),
            }
        }
    }
}
