//! Keeping memory from reuse while something that the mock cannot interrupt may still write it.
//!
//! Hardware kills a kernel and disconnects a peer. The mock can stop neither a closure nor another
//! process's `memcpy`, so memory that is freed while they run is not reused until they end.

use parking_lot::Mutex;

use super::{Span, heap};
use crate::error::Result;

type Condition = Box<dyn Fn() -> bool + Send>;

/// Guards that wait for a stopped process, each with a test of whether it is still needed.
static KEPT: Mutex<Vec<(Vec<ReuseGuard>, Condition)>> = Mutex::new(Vec::new());

/// While it lives, its allocation can be freed, but its memory is not given out again.
pub(crate) struct ReuseGuard(Option<u64>);

impl Span {
    /// Fails if the allocation was freed.
    pub(crate) fn reuse_guard(&self) -> Result<ReuseGuard> {
        if self.bytes == 0 {
            return Ok(ReuseGuard(None));
        }
        let start = heap()?.reuse_guard(self.offset, self.allocation);
        start
            .map(|start| ReuseGuard(Some(start)))
            .ok_or_else(|| self.freed())
    }
}

impl Drop for ReuseGuard {
    fn drop(&mut self) {
        if let (Some(start), Ok(heap)) = (self.0, heap()) {
            heap.remove_guard(start);
        }
    }
}

/// Keeps `guards` until an allocation finds that `is_needed` no longer holds.
pub(crate) fn keep_while(guards: Vec<ReuseGuard>, is_needed: impl Fn() -> bool + Send + 'static) {
    KEPT.lock().push((guards, Box::new(is_needed)));
}

pub(super) fn drop_unneeded() {
    KEPT.lock().retain(|(_, is_needed)| is_needed());
}
