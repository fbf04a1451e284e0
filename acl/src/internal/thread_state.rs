//! What a thread passes on to the threads that work for it.

use std::{
    cell::RefCell,
    ffi::{CStr, CString},
    ptr,
};

use super::CancelToken;
use crate::{Result, Runtime, unseen::FailureLog};

thread_local! {
    static STATE: RefCell<ThreadState> = RefCell::default();
}

/// A thread's cancel token, its rank's failures, and its injected faults.
#[derive(Clone, Debug, Default)]
pub struct ThreadState {
    pub(super) cancel: Option<CancelToken>,
    pub(super) failure_log: Option<FailureLog>,
    /// The mock keeps these for each thread, so a new thread must be given them again.
    faults: Option<CString>,
}

impl ThreadState {
    /// Gives `None` while the thread exits: a thread-local that holds a stream may be dropped after
    /// ours.
    #[inline]
    pub(super) fn inspect<R>(f: impl FnOnce(&Self) -> R) -> Option<R> {
        STATE.try_with(|state| f(&state.borrow())).ok()
    }

    pub(super) fn update<R>(f: impl FnOnce(&mut Self) -> R) -> Option<R> {
        STATE.try_with(|state| f(&mut state.borrow_mut())).ok()
    }

    /// That of the calling thread.
    pub fn current() -> Self {
        Self::inspect(Self::clone).unwrap_or_default()
    }

    /// The same, with another token.
    #[must_use]
    pub fn with_cancel_token(mut self, token: CancelToken) -> Self {
        self.cancel = Some(token);
        self
    }

    /// That of the rank that the calling thread works for.
    pub(crate) fn failure_log() -> Option<FailureLog> {
        Self::inspect(|state| state.failure_log.clone()).flatten()
    }

    /// Makes it that of the calling thread, which is new.
    pub fn adopt(self) -> Result<()> {
        if self.faults.is_some() {
            tell_mock(self.faults.as_deref())?;
        }
        STATE.set(self);
        Ok(())
    }

    /// Sets the calling thread's injected faults, and returns those that it had.
    pub(crate) fn replace_faults(faults: Option<CString>) -> Result<Option<CString>> {
        tell_mock(faults.as_deref())?;
        Ok(Self::update(|state| std::mem::replace(&mut state.faults, faults)).flatten())
    }
}

fn tell_mock(faults: Option<&CStr>) -> Result<()> {
    let faults = faults.map_or(ptr::null(), CStr::as_ptr);
    // SAFETY: the call takes a C string or null, and copies it.
    unsafe { call!(Runtime::get()?.api(), hcclMockSetFaults(faults)) }
}
