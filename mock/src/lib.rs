//! ACL, HCCL and LCCL on the CPU, behind their C ABI.
//!
//! [`api`] fills the same table of C functions that `cann_sys` fills from a real install.
//! `docs/mock-internals.md` explains how it works.

mod acl;
mod aclnn;
mod caller;
mod context;
mod engine;
mod entry;
mod error;
mod exit;
mod faults;
mod handle;
mod hccd;
mod hccl;
mod health;
#[doc(hidden)]
pub mod internal;
mod last_error;
mod lccl;
mod log;
mod memory;
mod onesided;
mod os;
mod platform;
mod reduce;
mod settings;
mod stream;
mod trace;

/// The table of the configured release.
///
/// # Errors
/// If an `HCCL_MOCK_*` variable is invalid. The message names it and the remedy.
pub fn api() -> Result<cann_sys::Api, String> {
    let settings = settings::load()?;
    let mut api = cann_sys::Api::default();
    acl::install(&mut api);
    aclnn::install(&mut api);
    caller::install(&mut api);
    faults::install(&mut api);
    hccd::install(&mut api);
    hccl::install(&mut api);
    lccl::install(&mut api);
    onesided::install(&mut api);
    trace::wrap(&mut api)?;
    if settings.exact_symbols {
        settings.release.omit_absent(&mut api);
    }
    Ok(api)
}
