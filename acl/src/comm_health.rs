//! Whether a communicator can still be used.

use std::sync::Arc;

use crate::{
    Device, Error, Result,
    context::Context,
    internal::{CancelToken, FirstError, prelude::*},
};

/// The part of a communicator that streams poison. It does not keep the vendor's object alive.
pub(crate) struct CommHealth {
    pub(crate) device: Device,
    pub(crate) rank: usize,
    /// The context that the communicator is tied to, if it is.
    pub(crate) context: Option<Arc<Context>>,
    is_one_sided: bool,
    cancel: Option<CancelToken>,
    cause: FirstError,
}

impl CommHealth {
    pub(crate) fn new(
        device: Device,
        rank: usize,
        context: Option<Arc<Context>>,
        is_one_sided: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            device,
            rank,
            context,
            is_one_sided,
            cancel: CancelToken::current(),
            cause: FirstError::default(),
        })
    }

    /// The first cause counts.
    pub(crate) fn poison(&self, cause: &Error) {
        self.cause.set(cause);
    }

    /// Notes that work of its own will never run, so that its ranks no longer agree.
    pub(crate) fn lose_work(&self, cause: &Error) {
        if !self.is_one_sided {
            self.poison(cause);
        }
    }

    /// Its own failure, or its context's.
    #[inline]
    pub(crate) fn cause(&self) -> Option<&Error> {
        self.cause
            .get()
            .or_else(|| self.context.as_ref()?.failure())
    }

    #[inline]
    pub(crate) fn is_poisoned(&self) -> bool {
        self.cause().is_some() || self.cancel.as_ref().is_some_and(CancelToken::is_cancelled)
    }

    /// Fails if it is poisoned, or the `spawn` that made it has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match (self.cause(), &self.cancel) {
            (Some(cause), _) => Err(self.tag_error(cause.report("the communicator"))),
            (None, Some(token)) => token.check(),
            (None, None) => Ok(()),
        }
    }

    #[cold]
    pub(crate) fn tag_error(&self, error: Error) -> Error {
        self.device.tag_error(error.on_rank(self.rank))
    }
}
