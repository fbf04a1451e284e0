//! The suspension of communicators that a device abort brings about.

use std::{
    fmt::Display,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use cann_sys::{Api, HcclComm, HcclResult};

use super::{COMMUNICATORS, Communicator};
use crate::{
    entry::Bind,
    error::{Fail, Result, cold},
    onesided::Service,
    settings::as_hardware,
};

pub(super) fn install(api: &mut Api) {
    api.HcclCommResume(resume);
}

fn resume(handle: HcclComm) -> Result {
    match Service::link(handle) {
        Some(link) => link.is_suspended.store(false, Relaxed),
        None => Communicator::get(handle)?
            .comm
            .is_suspended
            .store(false, Relaxed),
    }
    Ok(())
}

/// HCCL suspends every communicator of the process. By default the mock spares other devices,
/// where other tests may be running.
pub(crate) fn suspend(aborted_device: u32) {
    let is_hit = |device| as_hardware() || device == aborted_device;
    for (_, found) in COMMUNICATORS.filter(|found| is_hit(found.comm.options.device)) {
        found.comm.is_suspended.store(true, Relaxed);
    }
    for link in Service::links().filter(|link| is_hit(link.device)) {
        link.is_suspended.store(true, Relaxed);
    }
}

#[inline]
pub(crate) fn require_resumed(is_suspended: &AtomicBool, comm: &dyn Display) -> Result {
    if is_suspended.load(Relaxed) {
        return Err(cold(|| {
            let message = format!("{comm} is suspended; destroy it, or call HcclCommResume");
            Fail::hccl(HcclResult::HCCL_E_SUSPENDING, message)
        }));
    }
    Ok(())
}
