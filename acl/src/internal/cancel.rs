//! Ending the waits of several threads when one of them fails.

use std::{sync::Arc, time::Duration};

use super::{FirstError, ThreadState};
use crate::{Error, Result, internal::prelude::*};

/// How often a wait that can be cancelled checks its token.
pub const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Shared by threads that fail together, such as the ranks of one `spawn`.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<FirstError>);

impl CancelToken {
    /// The calling thread's token, if it has one.
    #[inline]
    pub fn current() -> Option<Self> {
        ThreadState::inspect(|state| state.cancel.clone()).flatten()
    }

    /// `None` if the calling thread has no token.
    #[inline]
    pub(crate) fn is_current_cancelled() -> Option<bool> {
        ThreadState::inspect(|state| state.cancel.as_ref().map(Self::is_cancelled)).flatten()
    }

    /// Fails if the calling thread's token is cancelled. It clones no `Arc`, for which all ranks
    /// would contend.
    #[inline]
    pub fn check_current() -> Result<()> {
        ThreadState::inspect(|state| state.cancel.as_ref().map_or(Ok(()), Self::check))
            .unwrap_or(Ok(()))
    }

    /// Runs `f`, which must not panic, as if the calling thread had no token.
    pub(crate) fn ignored<R>(f: impl FnOnce() -> R) -> R {
        let token = ThreadState::update(|state| state.cancel.take()).flatten();
        let result = f();
        ThreadState::update(|state| state.cancel = token);
        result
    }

    /// Cancels it. The first cause counts.
    pub fn cancel(&self, cause: &Error) {
        self.0.set(cause);
    }

    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.get().is_some()
    }

    /// Fails if it is cancelled.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.0.get() {
            None => Ok(()),
            Some(cause) => Err(cause.poisons("the group")),
        }
    }
}
