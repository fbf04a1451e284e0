//! A place at the end of a stream's queue: the one way by which work joins it.

use std::{ffi::c_void, sync::Arc, time::Duration};

use super::{Core, Mark, Operand, Share, ledger::Ledger, operand};
use crate::{CaptureId, Error, ErrorKind, Result, endpoint::Endpoint, memory::Kind};

/// An open stream, locked, with its device selected.
pub(crate) struct Slot<'a> {
    core: &'a Arc<Core>,
    ledger: &'a mut Ledger,
    capture: Option<CaptureId>,
}

impl Core {
    /// Runs `f` at the end of the queue. Fails if the stream has.
    #[inline]
    pub(crate) fn slot<R>(
        self: &Arc<Self>,
        f: impl FnOnce(&mut Slot<'_>) -> Result<R>,
    ) -> Result<R> {
        self.device.with_context(|| {
            self.check()?;
            self.slot_here(self.timeout(), f)
        })
    }

    /// Like [`slot`](Self::slot), also after a failure, for a caller that has selected the device.
    #[inline]
    pub(crate) fn slot_here<R>(
        self: &Arc<Self>,
        timeout: Duration,
        f: impl FnOnce(&mut Slot<'_>) -> Result<R>,
    ) -> Result<R> {
        self.locked(timeout, |ledger| {
            let Some(ledger) = ledger else {
                return Err(Error::new(ErrorKind::Poisoned, "the stream was dropped"));
            };
            // SAFETY: the stream is open, and closing it needs the lock that is held here.
            let ask = || unsafe { self.device.capture_of(self.handle) };
            // A capture is ended through its first stream, which need not be this one.
            let (capture, _prolonged) = match ask()? {
                None => (None, None),
                Some(_) => {
                    let prolonged = self.device.0.captures.prolong();
                    (ask()?, Some(prolonged))
                }
            };
            f(&mut Slot {
                core: self,
                ledger,
                capture,
            })
        })
    }
}

impl Slot<'_> {
    #[inline]
    pub(crate) fn core(&self) -> &Arc<Core> {
        self.core
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut c_void {
        self.core.handle.raw()
    }

    #[inline]
    pub(crate) fn capture(&self) -> Option<CaptureId> {
        self.capture
    }

    #[inline]
    pub(crate) fn is_captured(&self) -> bool {
        self.capture.is_some()
    }

    /// Refuses `what` during a capture, which the vendor's own refusal would spoil.
    #[inline]
    pub(crate) fn require_uncaptured(&self, what: &str) -> Result<()> {
        match self.capture {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!(
                "cannot {what} a stream that is being captured; do it before or after the capture"
            ))),
        }
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.ledger.epoch()
    }

    pub(super) fn ledger(&self) -> &Ledger {
        self.ledger
    }

    /// Keeps `item` until the work queued here has run or, in a capture, as long as the graph.
    #[inline]
    pub(crate) fn keep(&mut self, item: &(impl Share + ?Sized)) {
        match self.capture {
            None => self.ledger.keep(item),
            Some(capture) => self.core.device.0.captures.keep(capture, item),
        }
    }

    /// Keeps `endpoint`, and ties its fate to that of the work queued here.
    #[inline]
    pub(crate) fn involve(&mut self, endpoint: &Arc<Endpoint>) {
        self.keep(endpoint);
        if !self.is_captured() {
            let weak = || Arc::downgrade(endpoint);
            self.ledger.watch(Arc::as_ptr(endpoint), false, weak);
        }
    }

    /// Notes that the work from here on runs after `mark` of `other`.
    pub(crate) fn follow(&mut self, other: &Arc<Core>, mark: &Mark) {
        if self.is_captured() || Arc::ptr_eq(other, self.core) || other.has_reached(mark.epoch) {
            return;
        }
        self.ledger.follow(other, mark.epoch);
        for watch in &mark.watches {
            let weak = || watch.endpoint.clone();
            self.ledger.watch(watch.endpoint.as_ptr(), true, weak);
        }
    }

    /// The point behind all work so far.
    #[inline]
    pub(crate) fn mark(&mut self) -> Mark {
        let (epoch, watches) = self.ledger.close_epoch();
        Mark { epoch, watches }
    }

    /// Checks and keeps `operands`, and lets `launch` queue work on them. They are kept first, since
    /// a launch that fails or panics may have queued some.
    #[inline]
    pub(crate) fn launch<R>(
        &mut self,
        operands: &[Operand<'_>],
        launch: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        operand::check(operands, self.core.device)?;
        let mut pinned = false;
        for operand in operands {
            operand.keep_in(self);
            if let Some(Kind::Pinned(loans)) = operand.kind() {
                loans.lending(self);
                pinned = true;
            }
        }
        let outcome = launch(self);
        if pinned {
            for operand in operands {
                if let Some(Kind::Pinned(loans)) = operand.kind() {
                    loans.lent(self)?;
                }
            }
        }
        outcome
    }
}
