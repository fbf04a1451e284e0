//! The ACL runtime's C functions.

mod device;
mod event;
mod graph;
mod kernel;
mod memory;
mod options;
mod peer;
mod rows;
mod runtime;
mod stream;
mod visible;

use std::time::Duration;

use cann_sys::Api;

use crate::error::{Fail, Result};

pub(crate) use runtime::install_messages;
pub(crate) use visible::visible_devices;

pub(crate) fn install(api: &mut Api) {
    device::install(api);
    event::install(api);
    graph::install(api);
    kernel::install(api);
    memory::install(api);
    options::install(api);
    peer::install(api);
    rows::install(api);
    runtime::install(api);
    stream::install(api);
}

/// The timeout of a synchronize. `None` is for ever.
#[inline]
fn timeout(milliseconds: i32) -> Result<Option<Duration>> {
    match milliseconds {
        -1 => Ok(None),
        1.. => Ok(Some(Duration::from_millis(milliseconds as u64))),
        _ => Err(Fail::invalid(format!(
            "the timeout is {milliseconds}; pass milliseconds, or -1 for none"
        ))),
    }
}
