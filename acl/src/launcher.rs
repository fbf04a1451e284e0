//! Making the vendor call that queues a communicator's work: on the calling thread or, if it may
//! block while it connects, on one that the caller can give up on.

use std::{
    cell::Cell,
    ffi::c_void,
    slice,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    Error, ErrorKind, Operand, Result,
    comm_state::CommState,
    internal::{Deadline, RawHandle, prelude::*, run_detached, trace_hooks::Caller},
    member,
    recorder::Call,
    stream::{Core, LockedQueue},
    unseen::quietly,
};

/// Connecting takes time even when all ranks are there, so a shorter deadline counts as this.
const MIN_CONNECT_TIME: Duration = Duration::from_millis(500);
/// How long a connecting call keeps the device's other calls waiting. HCCL wants one call at a time
/// on a device. But the peer of this call may itself be waiting for one of those others.
const MAX_LOCK_TIME: Duration = Duration::from_secs(1);

/// Makes one vendor call, on a stream whose queue is locked and keeps the operands.
#[expect(
    missing_debug_implementations,
    reason = "it lives only within one call"
)]
pub struct Launcher<'a, 'q> {
    pub(crate) comm: &'a Arc<CommState>,
    pub(crate) queue: &'a mut LockedQueue<'q>,
    pub(crate) operands: &'a [Operand<'a>],
    /// Whether the calling thread may make its device's HCCL calls itself.
    pub(crate) is_on_device_thread: bool,
    pub(crate) progress: &'a mut LaunchProgress,
}

/// How far a launch has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LaunchProgress {
    NotCalled,
    Called,
    Abandoned,
}

/// What a connecting call's thread and its caller share.
#[derive(PartialEq, Eq)]
enum Detached {
    Running,
    Returned,
    Abandoned,
}

impl Launcher<'_, '_> {
    /// Whether the call will be captured into a graph.
    #[inline]
    pub fn is_captured(&self) -> bool {
        self.queue.is_captured()
    }

    /// Makes a call that returns at once, and records it as `calls`. It gets the `aclrtStream`.
    #[inline]
    pub fn call(
        self,
        calls: impl IntoIterator<Item = Call>,
        call: impl FnOnce(*mut c_void) -> Result<()> + Send,
    ) -> Result<()> {
        let core = self.queue.core();
        let stream = RawHandle::new(self.queue.raw());
        let call = || {
            *self.progress = LaunchProgress::Called;
            call(stream.raw())
        };
        let timeout = self.comm.timeout();
        core.device
            .exclusively(&core.context, self.is_on_device_thread, timeout, call)?;
        self.queue.record_calls(&self.comm.health, calls);
        Ok(())
    }

    /// Makes a call that may block until the peers make theirs.
    ///
    /// The wait ends at the stream's deadline or at `configured`, the communicator's, whichever is
    /// set and shorter. It also ends when the stream or the communicator fails. The stream then
    /// fails for good, since the call may still queue its work. `explain` adds to the error.
    #[cold]
    pub fn call_connecting(
        self,
        what: &'static str,
        calls: &[Call],
        configured: Option<Duration>,
        explain: impl FnOnce(Error) -> Error,
        call: impl FnOnce(*mut c_void) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let core = self.queue.core().clone();
        // HCCL allocates as it connects, and a call that has run out of memory cannot be repeated.
        core.device.trim_pool();
        let (timeout, setting) = connect_timeout(&core, configured);
        let deadline = Deadline::after(timeout.max(MIN_CONNECT_TIME));
        let check = || core.check().and_then(|()| self.comm.check());
        let lock = core.device.lock_calls(deadline, check);
        let lock = Cell::new(Some(
            lock.map_err(|error| error.with_timeout_setting(setting))?,
        ));
        let unlock_time = Instant::now() + MAX_LOCK_TIME.min(timeout / 4);
        let poll = || {
            if Instant::now() >= unlock_time {
                drop(lock.take());
            }
            check()
        };

        let state = Arc::new(Mutex::new(Detached::Running));
        let run = {
            let core = core.clone();
            let state = state.clone();
            let caller = Caller::current(core.device);
            let stream = RawHandle::new(self.queue.raw());
            move || {
                let call = || core.context.enter(|| call(stream.raw()));
                let outcome = quietly(|| caller.act_for(call));
                let before = std::mem::replace(&mut *state.lock(), Detached::Returned);
                if before == Detached::Abandoned {
                    quietly(|| core.end_abandoned_call());
                }
                Ok(outcome)
            }
        };
        *self.progress = LaunchProgress::Called;
        let health = &self.comm.health;
        // A captured call runs only when it is replayed, so it has no place in the sequence yet.
        if !self.is_captured() {
            health.recorder.set_connecting(calls, &core.clock);
            health.wake_watcher();
        }
        let waited = run_detached(what, deadline, poll, run);
        drop(lock);
        let explain = |error: Error| match error.kind() {
            ErrorKind::Timeout => explain(member::explain(error, slice::from_ref(health))),
            _ => explain(error),
        };
        let error = match waited {
            Ok(Ok(())) => {
                self.queue.record_calls(health, calls.iter().copied());
                health.recorder.set_connecting(&[], &core.clock);
                return Ok(());
            }
            Ok(Err(error)) => {
                if error.is_refusal() {
                    health.recorder.set_connecting(&[], &core.clock);
                }
                return Err(explain(
                    error.with_timeout_setting(Some("HCCL_CONNECT_TIMEOUT")),
                ));
            }
            Err(error) => explain(error.with_timeout_setting(setting)),
        };
        let cause = self.comm.tag_error(error);
        // A thread that could not start has dropped its share, and will never call.
        let has_thread = Arc::strong_count(&state) > 1;
        let mut state = state.lock();
        if *state == Detached::Running && has_thread {
            *state = Detached::Abandoned;
            *self.progress = LaunchProgress::Abandoned;
            self.queue.keep_in_stream(self.operands, self.comm);
            core.abandon_call(&cause);
        } else {
            // The call may have returned just as the wait ended, and left its work in the stream.
            core.fail(&cause);
        }
        Err(cause)
    }
}

/// The timeout of a connecting call, and the setting that it comes from.
fn connect_timeout(core: &Core, configured: Option<Duration>) -> (Duration, Option<&'static str>) {
    match configured {
        Some(timeout) if core.own_timeout().is_none_or(|own| timeout < own) => {
            (timeout, Some("`Config::with_timeout`"))
        }
        _ => (core.timeout(), core.timeout_setting(core.timeout())),
    }
}
