//! The mock's extras, for tests: stand-ins for kernels and operators, injected faults, and hints
//! for its traces.
//!
//! They work on the built-in mock and on its `.so` files alike.

mod kernel;
mod memory;
mod stand_in;

use std::{ffi::CString, fmt::Display, marker::PhantomData};

use cann_sys::Api;
pub use kernel::kernel;
pub use memory::KernelMemory;
pub(crate) use stand_in::StandIn;
pub use stand_in::{stand_in, stand_in_with_plan};

use crate::{
    Error, ErrorKind, Result, Runtime,
    internal::{ThreadState, log_failure, prelude::*, trace_hooks},
};

fn mock_api(what: &str) -> Result<&'static Api> {
    let api = Runtime::get()?.api();
    api.hcclMockVersion.map(|_| api).ok_or_else(|| {
        let message = format!("{what} need the mock; run the test with HCCL_RS_BACKEND=mock");
        Error::new(ErrorKind::Unsupported, message)
    })
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{text:?} must not hold a NUL")))
}

/// Injects faults until the result is dropped. `spec` is written as `HCCL_MOCK_FAULT` is.
///
/// They apply to the calling thread, the ranks that it spawns, and what those make, so tests that
/// run in parallel do not disturb each other.
pub fn inject_faults(spec: &str) -> Result<Faults> {
    mock_api("injected faults")?;
    Ok(Faults {
        outer: ThreadState::replace_faults(Some(c_string(spec)?))?,
        _thread: PhantomData,
    })
}

/// Ends the faults from [`inject_faults`] when it is dropped.
#[must_use = "the faults end when this is dropped"]
#[derive(Debug)]
pub struct Faults {
    outer: Option<CString>,
    _thread: PhantomData<*const ()>,
}

impl Drop for Faults {
    fn drop(&mut self) {
        let restored = ThreadState::replace_faults(self.outer.take());
        log_failure("ending injected faults", restored.map(drop));
    }
}

/// Tells the mock's trace that all which this thread has waited for precedes a later [`awaited`]
/// of the same `token`, in any process. Call it before you signal over a channel of your own.
///
/// It does nothing on real CANN, or when no trace is recorded.
pub fn signal(token: impl Display) {
    trace_hooks::signal(token);
}

/// The other half of [`signal`]. Call it after your own channel has delivered.
pub fn awaited(token: impl Display) {
    trace_hooks::awaited(token);
}
