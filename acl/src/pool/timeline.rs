//! What the pool knows of a stream's progress.

use std::sync::{
    Arc, Weak,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Release},
    },
};

use crate::{CaptureId, stream::Core};

/// The work of one stream: what it runs itself, or what it adds to one capture.
pub(crate) struct Timeline {
    pub(super) stream: Weak<Core>,
    pub(super) capture: Option<CaptureId>,
    /// The last epoch whose memory anyone may have.
    released: AtomicU64,
}

impl Timeline {
    #[inline]
    pub(super) fn is_of(&self, stream: &Arc<Core>) -> bool {
        self.stream.as_ptr() == Arc::as_ptr(stream)
    }

    #[inline]
    pub(super) fn has_released(&self, epoch: u64) -> bool {
        self.released.load(Acquire) >= epoch
    }
}

/// Releases all of a timeline when it is dropped. A stream keeps it as it would keep a buffer, so
/// after a failure it lasts until neither the device nor a peer can touch the memory.
pub(crate) struct TimelineGuard(Arc<Timeline>);

impl TimelineGuard {
    pub(crate) fn new(stream: Weak<Core>, capture: Option<CaptureId>) -> Self {
        Self(Arc::new(Timeline {
            stream,
            capture,
            released: AtomicU64::new(0),
        }))
    }

    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.0
    }

    /// `epoch` is confirmed, and no earlier than at the last call.
    #[inline]
    pub(crate) fn release(&self, epoch: u64) {
        self.0.released.store(epoch, Release);
    }
}

impl Drop for TimelineGuard {
    fn drop(&mut self) {
        self.release(u64::MAX);
    }
}

/// The work that last used some memory. Epoch 0 stands for none.
#[derive(Clone)]
pub(super) struct LastUse {
    pub(super) timeline: Arc<Timeline>,
    pub(super) epoch: u64,
}

impl LastUse {
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.timeline.has_released(self.epoch)
    }

    /// Whether all later work of `timeline` comes after it.
    pub(super) fn precedes(&self, timeline: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.timeline, timeline) || self.is_over()
    }

    /// One that stands for both, unless they are pending on two timelines.
    pub(super) fn join(&self, other: &Self) -> Option<Self> {
        let later = if Arc::ptr_eq(&self.timeline, &other.timeline) {
            std::cmp::max_by_key(self, other, |it| it.epoch)
        } else if self.is_over() {
            other
        } else if other.is_over() {
            self
        } else {
            return None;
        };
        Some(later.clone())
    }
}
