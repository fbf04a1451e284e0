//! Ending a stream, also one whose work is stuck.

use std::{
    mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{Core, KeepAlive, Stream, Waitable, in_flight::InFlight};
use crate::{
    Error, ErrorKind, Result,
    comm_state::CommState,
    graph::GraphCore,
    internal::{log_failure, prelude::*, spawn_named},
    unseen::quietly,
};

/// An abort does not stop the AI CPU from expanding a collective that it has begun. The vendor's
/// HIXL pauses this long before it frees anything.
const ABORT_PAUSE: Duration = Duration::from_millis(100);
/// How long an abort waits for a call that is queueing work, before it leaves the rest to a thread.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

impl Core {
    /// Fails the unfinished work and has the vendor discard it.
    ///
    /// After the vendor's abort the stream is usable again. A collective that was being queued
    /// meanwhile would run on it, and send its peers stale inputs. So the abort first takes the
    /// queue's lock. Until it has that, the work goes on, which does no harm.
    pub(crate) fn abort(self: &Arc<Self>, cause: &Error) -> Result<()> {
        self.fail(cause);
        let discard = |core: &Self, timeout| {
            core.locked(timeout, |in_flight| {
                // An abandoned call aborts the stream when it returns.
                if in_flight.is_none() || core.abandoned_call.is_blocked() {
                    return Ok(Ok(()));
                }
                // SAFETY: a stream that has its `InFlight` is open, and closing it needs this lock.
                Ok(unsafe { core.discard() })
            })
        };
        discard(self, LOCK_TIMEOUT).unwrap_or_else(|_| {
            let core = self.clone();
            let abort_later = move || {
                log_failure("aborting a stream", discard(&core, Duration::MAX).flatten());
            };
            spawn_named("hccl-abort", abort_later).map(drop)
        })
    }

    /// Like [`abort`](Self::abort), unless the stream is foreign.
    pub(crate) fn abort_if_ours(self: &Arc<Self>, cause: &Error) -> Result<()> {
        if self.is_foreign() {
            return Ok(());
        }
        self.abort(cause)
    }

    /// # Safety
    /// The stream must be open, and its work marked as failed.
    unsafe fn discard(&self) -> Result<()> {
        let api = self.device.api();
        let raw = self.handle.raw();
        // SAFETY: the caller vouches for the handle.
        let abort = || unsafe { call!(api, aclrtStreamAbort(raw)) };
        self.context.enter(abort)?;
        *self.aborted.lock() = Some(Instant::now());
        Ok(())
    }

    /// Gives aborted work the time to stop. Its queue looks empty before it has.
    fn pause_after_abort(&self) {
        let aborted = *self.aborted.lock();
        if let Some(aborted) = aborted {
            thread::sleep(ABORT_PAUSE.saturating_sub(aborted.elapsed()));
        }
    }
}

impl Stream {
    /// Discards the work that has not run, and ends the waits for it on other threads.
    ///
    /// The stream fails for good, and so do the streams that wait for the discarded work. The
    /// communicators that had work there are poisoned. A first call that is still connecting on
    /// this stream returns an error. The device discards the work only when HCCL has given up too.
    #[doc(alias = "aclrtStreamAbort")]
    pub fn abort(&self) -> Result<()> {
        self.abort_with(&Error::intended("the stream was aborted"))
    }

    /// Discards the work as [`abort`](Self::abort) does, and returns once it touches no memory.
    pub(super) fn abort_and_pause(&self, cause: &Error) -> Result<()> {
        self.core.fail(cause);
        // SAFETY: the stream is open while `self` lives.
        let discard = |_: &mut _| unsafe { self.core.discard() };
        if self.core.aborted.lock().is_none() {
            self.core.locked(self.timeout(), discard)?;
        }
        self.core.pause_after_abort();
        Ok(())
    }

    /// Waits for queued work and destroys the stream, as dropping does, but returns a failure.
    ///
    /// There is no wait during a panic, or for a poisoned communicator. Work that has not finished
    /// is aborted. If it cannot be, as on a foreign stream, the memory that it uses is leaked.
    #[doc(alias = "aclrtDestroyStream")]
    pub fn close(mut self) -> Result<()> {
        self.close_once()
            .map_err(|error| self.device().tag_error(error))
    }

    fn close_once(&mut self) -> Result<()> {
        if mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        self.leave_to_abandoned_call()?;
        let drained = self.drain();
        if let Err(cause) = &drained {
            self.core.fail(cause);
        }
        let in_flight = self
            .core
            .locked(Duration::MAX, |in_flight| Ok(in_flight.take()))?;
        let ended = match (drained, in_flight) {
            (Err(cause), Some(in_flight)) => {
                self.end_failed(in_flight, &cause);
                Err(cause)
            }
            (drained, _) => drained.and_then(|()| self.destroy()),
        };
        self.core.progress.clear();
        self.core.finish_releases(self.timeout());
        ended
    }

    fn drain(&self) -> Result<()> {
        let core = &self.core;
        // The rest of a foreign stream's work is its owner's concern, and so is a capture.
        let is_unused = |in_flight: &mut Option<InFlight>| {
            Ok(in_flight.as_ref().is_some_and(InFlight::is_empty))
        };
        if core.is_foreign() && core.locked(core.timeout(), is_unused)? && !core.has_pending_waits()
        {
            return Ok(());
        }
        if thread::panicking() && !self.query()? {
            return Err(Error::new(ErrorKind::Poisoned, "its thread panicked"));
        }
        self.synchronize()
    }

    fn destroy(&self) -> Result<()> {
        if self.core.is_foreign() {
            return Ok(());
        }
        let api = self.device().api();
        let raw = self.raw();
        // SAFETY: the stream is ours and idle, and nobody can reach it now that it is closed.
        self.core
            .context
            .enter(|| unsafe { call!(api, aclrtDestroyStream(raw)) })
    }

    fn end_failed(&mut self, in_flight: InFlight, cause: &Error) {
        for relay in &in_flight.relays {
            relay.core.fail(cause);
        }
        match quietly(|| {
            self.core
                .context
                .enter(|| self.force_destroy(&in_flight, cause))
        }) {
            Ok(()) => keep_until_comms_are_destroyed(&in_flight),
            Err(error) => {
                tracing::error!(
                    target: "hccl::acl",
                    "leaking a stream and the memory that its work uses: {error}"
                );
                mem::forget((in_flight, self.core.clone(), self.owner.take()));
            }
        }
    }

    /// Makes sure that a closed stream runs nothing more, and destroys it if it is ours.
    fn force_destroy(&self, in_flight: &InFlight, cause: &Error) -> Result<()> {
        let core = &self.core;
        if !self.has_stopped(cause)? {
            if core.is_foreign() {
                return Err(cause.clone());
            }
            // SAFETY: the stream is ours and not yet destroyed, and `close_once` has marked its
            // work.
            unsafe { core.discard() }?;
        }
        if !in_flight.is_empty() {
            core.pause_after_abort();
        }
        if core.is_foreign() {
            return Ok(());
        }
        // SAFETY: the stream is ours, and nobody can reach it now that it is closed.
        unsafe { call!(core.device.api(), aclrtDestroyStreamForce(self.raw())) }
    }

    fn has_stopped(&self, cause: &Error) -> Result<bool> {
        let core = &self.core;
        // SAFETY: the handle is valid until it is destroyed, or for as long as `self.owner` lives.
        if unsafe { core.device.capture_of(core.handle) }?.is_some() {
            return Ok(false);
        }
        // SAFETY: as above.
        Ok(match unsafe { core.as_waitable() }.query() {
            Ok(is_idle) => is_idle,
            // A failed context gives this error for all its streams, even those that still run.
            Err(error) => error.code() == cause.code() && core.context.probe().is_ok(),
        })
    }
}

/// Peers may still reach the memory of work that failed, until its communicators are destroyed.
fn keep_until_comms_are_destroyed(in_flight: &InFlight) {
    fn collect<'a>(keeps: impl Iterator<Item = &'a KeepAlive>, memory: &mut Vec<KeepAlive>) {
        for keep in keeps {
            // A communicator must not come to hold itself.
            match keep.downcast_ref::<GraphCore>() {
                Some(graph) => collect(graph.kept(), memory),
                None if keep.is::<CommState>() => {}
                None => memory.push(keep.clone()),
            }
        }
    }
    let mut memory = Vec::new();
    collect(in_flight.kept(), &mut memory);
    let memory: KeepAlive = Arc::new(memory);
    for comm in in_flight
        .kept()
        .filter_map(|keep| keep.downcast_ref::<CommState>())
    {
        comm.keep_until_destroyed(memory.clone());
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        match quietly(|| self.close_once()) {
            Err(error) if error.is_seen() => {
                tracing::debug!(target: "hccl::acl", "dropping a stream: {error}")
            }
            outcome => log_failure("dropping a stream", outcome),
        }
    }
}
