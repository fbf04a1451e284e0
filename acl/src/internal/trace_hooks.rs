//! What our crates tell the mock's trace, which cannot see order that passes through the host.
//!
//! Real CANN has none of these calls. There a hook tests one pointer, and formats nothing.

use std::{
    ffi::{CString, c_char},
    fmt::Display,
};

use cann_sys::Api;

use crate::{Device, Runtime, internal::prelude::*};

type Hook = unsafe extern "C" fn(*const c_char);

/// Whether the hooks can have an effect. Ask before you spend time on making a token.
#[inline]
pub fn is_enabled() -> bool {
    Runtime::loaded().is_some_and(|runtime| runtime.api().hcclMockTraceSignal.is_some())
}

/// Says that all which this thread has waited for precedes a later [`awaited`] of `token`.
#[inline]
pub fn signal(token: impl Display) {
    declare(token, |api| api.hcclMockTraceSignal);
}

/// The other half of [`signal`], in any thread or process.
#[inline]
pub fn awaited(token: impl Display) {
    declare(token, |api| api.hcclMockTraceAwait);
}

#[inline]
fn declare(token: impl Display, hook: fn(&Api) -> Option<Hook>) {
    if let Some(hook) = Runtime::loaded().and_then(|runtime| hook(runtime.api()))
        && let Ok(token) = CString::new(token.to_string().replace('\0', "\\0"))
    {
        // SAFETY: the call takes a C string, and copies it.
        unsafe { hook(token.as_ptr()) };
    }
}

/// Leaves the vendor queries in `f` out of the trace. They would count as waits of the program, and
/// so hide its races.
pub fn muted<R>(device: Device, f: impl FnOnce() -> R) -> R {
    let Some(mute) = device.api().hcclMockTraceMute else {
        return f();
    };
    // SAFETY: the call takes a number.
    unsafe { mute(1) };
    let result = f();
    // SAFETY: as above.
    unsafe { mute(0) };
    result
}

/// A thread for which another makes a vendor call. The mock then counts the call as this thread's.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    api: &'static Api,
    number: u64,
}

impl Caller {
    pub(crate) fn current(device: Device) -> Self {
        let api = device.api();
        let mut number = 0;
        if let Some(get) = api.hcclMockGetCaller {
            // SAFETY: `number` is valid for a write.
            unsafe { get(&mut number) };
        }
        Self { api, number }
    }

    pub(crate) fn act_for<R>(self, f: impl FnOnce() -> R) -> R {
        let Some(act_for) = self.api.hcclMockActFor else {
            return f();
        };
        // SAFETY: the call takes a number.
        unsafe { act_for(self.number) };
        let result = f();
        // SAFETY: as above.
        unsafe { act_for(0) };
        result
    }
}
