//! Telling the failures that the program has been given from those that only we have met.
//!
//! An error counts as seen once [`Device::tag_error`] has passed it on outside [`quietly`]. The
//! first call to meet an unseen failure returns it as it is, and `spawn` fails for one that stays
//! unseen.

use std::{cell::Cell, sync::Arc};

use parking_lot::Mutex;

use crate::{
    Error,
    internal::{prelude::*, trace_hooks},
};

thread_local! {
    static QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Runs code whose errors do not reach the program: a destructor, or a thread of ours.
pub fn quietly<R>(f: impl FnOnce() -> R) -> R {
    struct Reset(bool);

    impl Drop for Reset {
        fn drop(&mut self) {
            QUIET.set(self.0);
        }
    }

    let _reset = Reset(QUIET.replace(true));
    f()
}

pub(crate) fn is_quiet() -> bool {
    QUIET.get()
}

/// Runs vendor queries that only look for a failure, and that the program has not asked for.
pub(crate) fn probing<R>(f: impl FnOnce() -> R) -> R {
    trace_hooks::muted(|| quietly(f))
}

/// The failures of one rank's work.
#[derive(Clone, Debug, Default)]
pub(crate) struct FailureLog(Arc<Mutex<Vec<Error>>>);

impl FailureLog {
    pub(crate) fn add(&self, error: &Error) {
        let mut errors = self.0.lock();
        errors.retain(|known| !known.is_seen() && !known.has_same_cause(error));
        errors.push(error.clone());
    }

    pub(crate) fn first_unseen(&self) -> Option<Error> {
        self.0.lock().iter().find(|error| !error.is_seen()).cloned()
    }
}
