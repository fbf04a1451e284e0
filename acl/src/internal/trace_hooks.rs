//! What our crates tell the mock's trace, which cannot see order that passes through the host.
//!
//! Real CANN has none of these calls. There a hook tests one pointer, and formats nothing.

use std::{
    cell::Cell,
    ffi::{CString, c_char},
    fmt::Display,
    ptr,
};

use cann_sys::Api;

use crate::{
    Device, Event, Runtime,
    internal::{RawHandle, prelude::*},
};

type Hook = unsafe extern "C" fn(*const c_char);

/// The modes of `hcclMockTraceMute`.
const MUTED: u32 = 1;
const INTERNAL: u32 = 2;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(0) };
}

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

/// Leaves the queries and waits in `f` out of the trace. It suits those that only look for a
/// failure, and those that order only the pool's reuse of memory.
pub fn muted<R>(f: impl FnOnce() -> R) -> R {
    with_mode(MUTED, f)
}

/// Marks the waits, signals and awaits in `f` as ours. The program does not learn of them, so they
/// order only the frees that we make, and hide none of its races.
pub fn internal<R>(f: impl FnOnce() -> R) -> R {
    with_mode(INTERNAL, f)
}

fn with_mode<R>(mode: u32, f: impl FnOnce() -> R) -> R {
    struct Restore(unsafe extern "C" fn(u32), u32);

    impl Drop for Restore {
        fn drop(&mut self) {
            MODE.set(self.1);
            // SAFETY: the call takes a number.
            unsafe { self.0(self.1) };
        }
    }

    let Some(set_mode) = Runtime::loaded().and_then(|it| it.api().hcclMockTraceMute) else {
        return f();
    };
    let _restore = Restore(set_mode, MODE.replace(mode));
    // SAFETY: the call takes a number.
    unsafe { set_mode(mode) };
    f()
}

/// Says that a wait for `event` has succeeded. If one of our threads had found the event complete
/// before, the wait made no vendor call, and the trace would not show it.
#[inline]
pub(crate) fn waited(event: &Event) {
    declare_complete(event, false);
}

/// As [`waited`], for a query.
#[inline]
pub(crate) fn queried(event: &Event) {
    declare_complete(event, true);
}

#[inline]
fn declare_complete(event: &Event, is_query: bool) {
    if let Some(hook) = event.device().api().hcclMockTraceWaited {
        // SAFETY: the call uses the handle only as a number.
        unsafe { hook(event.as_raw(), is_query.into()) };
    }
}

/// Says that `event` is complete, which only we have learnt.
pub(crate) fn waited_internally(device: Device, event: RawHandle) {
    if let Some(hook) = device.api().hcclMockTraceWaited {
        // SAFETY: the call uses the handle only as a number.
        internal(|| unsafe { hook(event.raw(), 0) });
    }
}

/// Says that `bytes` at `address` are a new buffer, cut from a larger allocation.
#[inline]
pub(crate) fn allocated(device: Device, address: usize, bytes: usize) {
    if let Some(hook) = device.api().hcclMockTraceAlloc {
        // SAFETY: the call uses the address only as a number.
        unsafe { hook(device.c_id(), ptr::without_provenance(address), bytes) };
    }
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
