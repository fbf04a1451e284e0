//! Whether a communicator can still be used.

use std::sync::{Arc, OnceLock};

use crate::{Device, Error, Result, context::Context, group::Group};

/// The part of a communicator that streams poison. It does not keep the vendor's object alive.
pub(crate) struct Health {
    pub(crate) device: Device,
    pub(crate) rank: usize,
    /// The context that the communicator is tied to, if it is.
    pub(crate) context: Option<Arc<Context>>,
    is_one_sided: bool,
    group: Option<Group>,
    cause: OnceLock<Error>,
}

impl Health {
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
            group: Group::current(),
            cause: OnceLock::new(),
        })
    }

    /// The first cause counts.
    pub(crate) fn poison(&self, cause: &Error) {
        self.cause.get_or_init(|| cause.clone());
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
        self.cause().is_some() || self.group.as_ref().is_some_and(Group::is_poisoned)
    }

    /// Fails if it is poisoned, or its group of threads is.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match (self.cause(), &self.group) {
            (Some(cause), _) => Err(self.blame(cause.report("the communicator"))),
            (None, Some(group)) => group.check(),
            (None, None) => Ok(()),
        }
    }

    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        self.device.blame(error.on_rank(self.rank))
    }
}
