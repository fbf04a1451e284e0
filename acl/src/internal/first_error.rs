//! Remembering why something has failed.

use std::sync::OnceLock;

use crate::{Error, Result};

/// The first failure of something. Later ones are usually its effects, so they are dropped.
#[derive(Debug, Default)]
pub struct FirstError(OnceLock<Error>);

impl FirstError {
    /// Records `error` unless another came first, and returns the one that counts.
    pub fn set(&self, error: &Error) -> &Error {
        self.0.get_or_init(|| error.clone())
    }

    /// The failure, if there has been one.
    #[inline]
    pub fn get(&self) -> Option<&Error> {
        self.0.get()
    }

    /// Fails with the recorded error, if there is one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.get().cloned().map_or(Ok(()), Err)
    }
}
