//! Injected faults.

use std::sync::Arc;

use cann_sys::Library;

use crate::error::Result;

pub(crate) struct Faults;

impl Faults {
    pub(crate) fn parse(_: &str) -> Result<Arc<Self>, String> {
        Err("this build injects no faults".into())
    }
}

#[inline]
pub(crate) fn strike(_: Library, _: &'static str) -> Result {
    Ok(())
}
