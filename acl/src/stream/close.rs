//! Ending a stream, also one whose work is stuck.

use std::{
    mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{Core, Keep, Mark, Signal, Stream, ledger::Ledger};
use crate::{Error, ErrorKind, Result, device::log_failure, endpoint::Endpoint, graph::GraphCore};

/// An abort does not stop the AI CPU from expanding a collective that it has begun. The vendor's
/// HIXL pauses this long before it frees anything.
const ABORT_PAUSE: Duration = Duration::from_millis(100);

impl Core {
    /// Aborts the stream unless it is foreign or closed.
    pub(crate) fn abort_if_ours(&self, cause: &Error) -> Result<()> {
        if self.foreign {
            return Ok(());
        }
        let open = self.open.read();
        if !*open {
            return Ok(());
        }
        // SAFETY: the stream is open, and closing it needs the lock that is held here.
        unsafe { self.abort(cause) }
    }

    /// # Safety
    /// The stream must be open.
    unsafe fn abort(&self, cause: &Error) -> Result<()> {
        // First, so that no waiter takes the emptied queue for a finished one.
        self.fail(cause.clone());
        let (api, raw) = (self.device.api(), self.handle.raw());
        // SAFETY: the caller vouches for the handle.
        (self.device).with_context(|| unsafe { call!(api, aclrtStreamAbort(raw)) })?;
        *self.aborted.lock() = Some(Instant::now());
        Ok(())
    }

    /// Gives aborted work the time to stop. Its queue looks empty before it has.
    fn settle(&self) {
        let aborted = *self.aborted.lock();
        if let Some(aborted) = aborted {
            thread::sleep(ABORT_PAUSE.saturating_sub(aborted.elapsed()));
        }
    }
}

impl Stream {
    /// Discards the work that has not run, and ends the waits for it on other threads.
    ///
    /// The stream fails for good, and the communicators that had work on it are poisoned. This does
    /// not end a call that blocks on the host, such as a first collective that is still connecting.
    #[doc(alias = "aclrtStreamAbort")]
    pub fn abort(&self) -> Result<()> {
        let cause = Error::new(ErrorKind::Poisoned, "the stream was aborted");
        // SAFETY: the stream is open while `self` lives.
        let aborted = unsafe { self.core.abort(&cause) };
        let _ = self.core.locked(ABORT_PAUSE, |ledger| {
            ledger
                .iter_mut()
                .for_each(|ledger| end(ledger).poison(&cause));
            Ok(())
        });
        aborted
    }

    /// Waits for queued work and destroys the stream, as dropping does, but returns a failure.
    ///
    /// There is no wait during a panic, or for a poisoned communicator. Work that has not finished
    /// is aborted. If it cannot be, as on a foreign stream, the memory that it uses is leaked.
    #[doc(alias = "aclrtDestroyStream")]
    pub fn close(mut self) -> Result<()> {
        self.shut()
    }

    fn shut(&mut self) -> Result<()> {
        if !*self.core.open.read() {
            return Ok(());
        }
        let drained = self.drain();
        *self.core.open.write() = false;
        let ledger = self.core.locked(Duration::MAX, |ledger| Ok(ledger.take()));
        let Some(mut ledger) = ledger? else {
            return drained;
        };
        let (api, raw) = (self.device().api(), self.as_raw());
        let Err(cause) = drained else {
            if self.core.foreign {
                return Ok(());
            }
            // SAFETY: the stream is ours and idle, and nobody can reach it now that it is closed.
            return (self.device()).with_context(|| unsafe { call!(api, aclrtDestroyStream(raw)) });
        };
        let mark = end(&mut ledger);
        mark.poison(&cause);
        match self.device().with_context(|| self.stop(&cause)) {
            Ok(()) => bequeath(&ledger, &mark),
            Err(error) => {
                tracing::error!("leaking a stream and the memory that its work uses: {error}");
                mem::forget((ledger, self.owner.take()));
            }
        }
        Err(cause)
    }

    fn drain(&self) -> Result<()> {
        let core = &self.core;
        // The rest of a foreign stream's work is its owner's concern, and so is a capture.
        let unused = |ledger: &mut Option<Ledger>| {
            Ok(ledger
                .as_ref()
                .is_some_and(|ledger| ledger.kept().next().is_none()))
        };
        if core.foreign && core.locked(core.timeout(), unused)? {
            return Ok(());
        }
        if thread::panicking() && !self.query()? {
            return Err(Error::new(ErrorKind::Poisoned, "its thread panicked"));
        }
        self.synchronize()
    }

    /// Makes sure that a closed stream runs nothing more, and destroys it if it is ours.
    fn stop(&self, cause: &Error) -> Result<()> {
        let core = &self.core;
        core.fail(cause.clone());
        // SAFETY: the handle is valid until the last line, or for as long as `self.owner` lives.
        unsafe {
            let idle = self.device().capture_of(core.handle)?.is_none()
                && matches!(self.is_set(), Ok(true));
            match (idle, core.foreign) {
                (true, _) => {}
                (false, true) => return Err(cause.clone()),
                (false, false) => core.abort(cause)?,
            }
            core.settle();
            match core.foreign {
                true => Ok(()),
                false => call!(self.device().api(), aclrtDestroyStreamForce(self.as_raw())),
            }
        }
    }
}

fn end(ledger: &mut Ledger) -> Mark {
    let (epoch, watches) = ledger.close_epoch();
    Mark { epoch, watches }
}

/// Peers may still reach the memory of work that failed, until its communicators are destroyed.
fn bequeath(ledger: &Ledger, mark: &Mark) {
    fn collect<'a>(keeps: impl Iterator<Item = &'a Keep>, estate: &mut Vec<Keep>) {
        for keep in keeps {
            // A communicator must not come to hold itself.
            match keep.downcast_ref::<GraphCore>() {
                Some(graph) => collect(graph.kept(), estate),
                None if keep.is::<Endpoint>() => {}
                None => estate.push(keep.clone()),
            }
        }
    }
    let mut estate = Vec::new();
    collect(ledger.kept(), &mut estate);
    let estate: Keep = Arc::new(estate);
    mark.endpoints()
        .for_each(|heir| heir.inherit(estate.clone()));
}

impl Drop for Stream {
    fn drop(&mut self) {
        match self.shut() {
            // Whoever met the cause has been told.
            Err(error) if error.kind() == ErrorKind::Poisoned => {
                tracing::debug!("dropping a stream: {error}");
            }
            outcome => log_failure("dropping a stream", outcome),
        }
    }
}
