//! Ending a stream, also one whose work is stuck.

use std::{
    mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{Core, Keep, Signal, Stream, ledger::Ledger};
use crate::{
    Error, ErrorKind, Result, device::log_failure, endpoint::Endpoint, graph::GraphCore,
    threads::start_thread, unseen::quietly,
};

/// An abort does not stop the AI CPU from expanding a collective that it has begun. The vendor's
/// HIXL pauses this long before it frees anything.
const ABORT_PAUSE: Duration = Duration::from_millis(100);
/// How long an abort waits for a call that is queueing work, before it leaves the rest to a thread.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

impl Core {
    /// Fails the unfinished work and has the vendor discard it.
    ///
    /// The vendor's abort leaves a clean stream. A collective that was being queued meanwhile would
    /// run on it, and give its peers the inputs that the discarded work should have replaced. So
    /// the abort waits for the end of the queue. Until then the work merely goes on.
    pub(crate) fn abort(self: &Arc<Self>, cause: &Error) -> Result<()> {
        self.fail(cause);
        let discard = |core: &Self, timeout| {
            core.locked(timeout, |ledger| {
                // SAFETY: a stream with a ledger is open, and closing it needs this lock.
                Ok(ledger
                    .as_ref()
                    .map_or(Ok(()), |_| unsafe { core.discard() }))
            })
        };
        discard(self, LOCK_TIMEOUT).unwrap_or_else(|_| {
            let core = self.clone();
            start_thread("hccl-abort".into(), move || {
                log_failure("aborting a stream", discard(&core, Duration::MAX).flatten());
            })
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
        let (api, raw) = (self.device.api(), self.handle.raw());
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
    /// communicators that had work there are poisoned. This does not end a call that blocks on the
    /// host, such as a first collective that is still connecting: the work is then discarded when
    /// that call returns.
    #[doc(alias = "aclrtStreamAbort")]
    pub fn abort(&self) -> Result<()> {
        self.abort_with(&Error::intended("the stream was aborted"))
    }

    /// Like [`abort`](Self::abort), for a cause of the caller's.
    #[doc(hidden)]
    pub fn abort_with(&self, cause: &Error) -> Result<()> {
        self.core.abort(cause)
    }

    /// Discards the work as [`abort`](Self::abort) does, and returns once it touches no memory.
    #[doc(hidden)]
    pub fn stop(&self, cause: &Error) -> Result<()> {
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
        self.shut().map_err(|error| self.device().blame(error))
    }

    fn shut(&mut self) -> Result<()> {
        if mem::replace(&mut self.is_closed, true) {
            return Ok(());
        }
        let drained = self.drain();
        if let Err(cause) = &drained {
            self.core.fail(cause);
        }
        let ledger = self
            .core
            .locked(Duration::MAX, |ledger| Ok(ledger.take()))?;
        let ended = match (drained, ledger) {
            (Err(cause), Some(ledger)) => {
                self.end_failed(ledger, &cause);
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
        let is_unused =
            |ledger: &mut Option<Ledger>| Ok(ledger.as_ref().is_some_and(Ledger::is_empty));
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
        let (api, raw) = (self.device().api(), self.as_raw());
        // SAFETY: the stream is ours and idle, and nobody can reach it now that it is closed.
        self.core
            .context
            .enter(|| unsafe { call!(api, aclrtDestroyStream(raw)) })
    }

    fn end_failed(&mut self, ledger: Ledger, cause: &Error) {
        for relay in &ledger.relays {
            relay.core.fail(cause);
        }
        match quietly(|| {
            self.core
                .context
                .enter(|| self.force_destroy(&ledger, cause))
        }) {
            Ok(()) => hand_to_communicators(&ledger),
            Err(error) => {
                tracing::error!("leaking a stream and the memory that its work uses: {error}");
                mem::forget((ledger, self.core.clone(), self.owner.take()));
            }
        }
    }

    /// Makes sure that a closed stream runs nothing more, and destroys it if it is ours.
    fn force_destroy(&self, ledger: &Ledger, cause: &Error) -> Result<()> {
        let core = &self.core;
        if !self.has_stopped(cause)? {
            if core.is_foreign() {
                return Err(cause.clone());
            }
            // SAFETY: the stream is ours and not yet destroyed, and `shut` has marked its work.
            unsafe { core.discard() }?;
        }
        if !ledger.is_empty() {
            core.pause_after_abort();
        }
        if core.is_foreign() {
            return Ok(());
        }
        // SAFETY: the stream is ours, and nobody can reach it now that it is closed.
        unsafe { call!(core.device.api(), aclrtDestroyStreamForce(self.as_raw())) }
    }

    fn has_stopped(&self, cause: &Error) -> Result<bool> {
        let core = &self.core;
        // SAFETY: the handle is valid until it is destroyed, or for as long as `self.owner` lives.
        if unsafe { core.device.capture_of(core.handle) }?.is_some() {
            return Ok(false);
        }
        // SAFETY: as above.
        Ok(match unsafe { core.as_signal() }.query() {
            Ok(is_idle) => is_idle,
            // A failed context answers so for all its streams, also for those that run on.
            Err(error) => error.code() == cause.code() && core.context.probe().is_ok(),
        })
    }
}

/// Peers may still reach the memory of work that failed, until its communicators are destroyed.
fn hand_to_communicators(ledger: &Ledger) {
    fn collect<'a>(keeps: impl Iterator<Item = &'a Keep>, memory: &mut Vec<Keep>) {
        for keep in keeps {
            // A communicator must not come to hold itself.
            match keep.downcast_ref::<GraphCore>() {
                Some(graph) => collect(graph.kept(), memory),
                None if keep.is::<Endpoint>() => {}
                None => memory.push(keep.clone()),
            }
        }
    }
    let mut memory = Vec::new();
    collect(ledger.kept(), &mut memory);
    let memory: Keep = Arc::new(memory);
    for endpoint in ledger
        .kept()
        .filter_map(|keep| keep.downcast_ref::<Endpoint>())
    {
        endpoint.keep_until_destroyed(memory.clone());
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        match quietly(|| self.shut()) {
            Err(error) if error.is_seen() => tracing::debug!("dropping a stream: {error}"),
            outcome => log_failure("dropping a stream", outcome),
        }
    }
}
