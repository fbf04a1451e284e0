//! When the memory of requests that failed with their link is safe again.
//!
//! Discarding a stream's work does not recall what a network port has been given, and a peer may be
//! reading for us. So the memory is safe once this end's work has stopped, and the peer has said
//! goodbye, closed its socket or died. Without that, only deregistering makes it so.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use parking_lot::Mutex;

use super::{progress::Progress, registry::Registration};

/// A request that had work in flight when its link failed. It has its error already.
pub(super) struct LostRequest {
    pub(super) progress: Arc<Progress>,
    /// The local regions that it uses.
    pub(super) regions: Vec<Arc<Registration>>,
}

impl LostRequest {
    fn settle(self, has_stopped: bool) {
        // Each region holds a share, and whoever gives up the last one drains the request.
        let waiting = Arc::new(self.progress);
        let release = |share| {
            if let Some::<Arc<Progress>>(progress) = Arc::into_inner(share) {
                progress.finish(|| Ok(()));
            }
        };
        if !has_stopped {
            waiting.require_fence();
            for region in &self.regions {
                let share = waiting.clone();
                region.when_deregistered(Box::new(move || release(share)));
            }
        }
        release(waiting);
    }
}

#[derive(Default)]
pub(super) struct Ending {
    /// How many reasons there are to learn whether the peer has stopped, should the link fail.
    interest: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Once the link has ended: whether the transfers of both ends are known to have stopped.
    has_stopped: Option<bool>,
    lost: Vec<LostRequest>,
}

impl Ending {
    /// Call it before a request's work is queued or handed to the peer, and before an abort.
    pub(super) fn add_interest(&self) {
        self.interest.fetch_add(1, SeqCst);
    }

    /// Call it when that work is known to be over.
    pub(super) fn remove_interest(&self) {
        self.interest.fetch_sub(1, SeqCst);
    }

    pub(super) fn has_interest(&self) -> bool {
        self.interest.load(SeqCst) > 0
    }

    pub(super) fn add(&self, request: LostRequest) {
        let mut state = self.state.lock();
        let Some(has_stopped) = state.has_stopped else {
            return state.lost.push(request);
        };
        drop(state);
        request.settle(has_stopped);
    }

    /// The link has ended.
    pub(super) fn settle(&self, has_stopped: bool) {
        let mut state = self.state.lock();
        state.has_stopped = Some(has_stopped);
        let lost = std::mem::take(&mut state.lost);
        drop(state);
        lost.into_iter().for_each(|it| it.settle(has_stopped));
    }
}
