//! A vendor call on a stream that is still blocked, although its caller has given up.
//!
//! Such a call may queue its work at any time until it returns. So until then:
//! - the stream has failed, and keeps all that the call uses;
//! - a wait that never ends stands in the stream, so that the late work never runs;
//! - the vendor neither aborts nor destroys the stream.

use std::{mem, sync::Arc, time::Duration};

use cann_sys::ACL_STREAM_WAIT_VALUE_GEQ;
use parking_lot::Mutex;

use super::{Core, Stream, relay};
use crate::{
    Error, Result,
    internal::{log_failure, prelude::*},
    memory::Sealed,
    unseen::quietly,
};

#[derive(Default)]
pub(super) struct AbandonedCall(Mutex<Option<Blocked>>);

struct Blocked {
    /// The stream, if the program has dropped it meanwhile.
    dropped: Option<Stream>,
}

impl AbandonedCall {
    pub(super) fn is_blocked(&self) -> bool {
        self.0.lock().is_some()
    }
}

impl Core {
    /// Call it under the queue's lock, and [`end_abandoned_call`](Self::end_abandoned_call) when
    /// the call returns.
    pub(crate) fn abandon_call(self: &Arc<Self>, cause: &Error) {
        *self.abandoned_call.0.lock() = Some(Blocked { dropped: None });
        self.fail(cause);
    }

    /// Keeps what an abandoned call queues from running, unless the stream is foreign or captured,
    /// or the release has no wait for a value.
    pub(crate) fn block_late_work(self: &Arc<Self>) {
        let api = self.device.api();
        if !self.abandoned_call.is_blocked() || self.is_foreign() || api.aclrtValueWait.is_none() {
            return;
        }
        let block = || {
            self.with_queue_here(Duration::MAX, |queue| {
                if queue.is_captured() || !self.abandoned_call.is_blocked() {
                    return Ok(());
                }
                let zero = relay::new_word(self.device)?;
                queue.keep_memory(zero.span().allocation);
                let at_least = ACL_STREAM_WAIT_VALUE_GEQ;
                // SAFETY: the locked queue holds the stream open, and has just kept the word.
                unsafe { call!(api, aclrtValueWait(zero.as_raw(), 1, at_least, queue.raw())) }
            })
        };
        // In a failed context this fails, and no late work can run either.
        if let Err(error) = quietly(|| self.context.enter(block)) {
            tracing::debug!(
                target: "hccl::acl",
                "blocking a stream behind an abandoned call: {error}"
            );
        }
    }

    /// Discards what the call has queued, and closes the stream if the program has dropped it.
    pub(crate) fn end_abandoned_call(self: &Arc<Self>) {
        let end = |_: &mut _| Ok(self.abandoned_call.0.lock().take());
        let blocked = self.locked(Duration::MAX, end);
        if let Err(cause) = self.check() {
            log_failure("aborting a stream", self.abort_if_ours(&cause));
        }
        drop(blocked);
    }
}

impl Stream {
    /// If an abandoned call is still blocked, leaves the closing to its thread, and fails.
    pub(super) fn leave_to_abandoned_call(&mut self) -> Result<()> {
        let mut call = self.core.abandoned_call.0.lock();
        let Some(blocked) = &mut *call else {
            return Ok(());
        };
        blocked.dropped = Some(Self {
            core: self.core.clone(),
            owner: mem::take(&mut self.owner),
            is_closed: false,
        });
        self.core.check()
    }
}
