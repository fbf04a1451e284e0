//! Errors that hand back what the call was given.

use std::fmt;

use super::{
    Payload,
    payload::{AnyBuffer, downcast},
};
use crate::Error;

/// A call that did nothing, and what it was given. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Rejected<T> {
    /// Why. [`ErrorKind::NotReady`](crate::ErrorKind::NotReady) means that it may work later.
    pub error: Error,
    /// The call's arguments, untouched.
    pub value: T,
}

/// A request that failed or timed out. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why.
    pub error: Error,
    /// The request's buffer; after a failed receive its contents are unspecified.
    ///
    /// It is missing if the request is still running, or if the network card may still touch it.
    /// The endpoint then frees it when that is safe.
    pub buffer: Option<B>,
}

impl<B: Payload> Failed<B> {
    pub(super) fn new(error: Error, buffer: Option<AnyBuffer>) -> Self {
        let buffer = buffer.map(downcast);
        Self { error, buffer }
    }

    pub(super) fn unstarted(Rejected { error, value }: Rejected<B>) -> Self {
        let buffer = Some(value);
        Self { error, buffer }
    }
}

macro_rules! delegate_to_error {
    ($($name:ident),*) => {$(
        impl<T> From<$name<T>> for Error {
            fn from(failure: $name<T>) -> Self {
                failure.error
            }
        }

        impl<T> fmt::Display for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.error, f)
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.error, f)
            }
        }

        impl<T> std::error::Error for $name<T> {}
    )*};
}
delegate_to_error!(Rejected, Failed);
