//! Access from one device of a process to another's memory.

use std::collections::BTreeSet;

use cann_sys::*;
use parking_lot::Mutex;

use crate::{
    context::{Context, device},
    entry::{Bind, Out},
    error::{Fail, Result},
};

/// Each device that has enabled access, with the peer.
static ENABLED: Mutex<BTreeSet<(u32, u32)>> = Mutex::new(BTreeSet::new());

pub(super) fn install(api: &mut Api) {
    api.aclrtDeviceCanAccessPeer(|can_access: Out<i32>, own, peer| {
        pair(device(own)?, peer)?;
        can_access.put(1)
    });
    api.aclrtDeviceEnablePeerAccess(enable);
    api.aclrtDeviceDisablePeerAccess(|peer| {
        let pair = pair(Context::current()?.device, peer)?;
        ENABLED.lock().remove(&pair);
        Ok(())
    });
}

fn pair(own: u32, peer: i32) -> Result<(u32, u32)> {
    let peer = device(peer)?;
    if own == peer {
        let message = format!("device {own} is not its own peer");
        return Err(Fail::new(ACL_ERROR_INVALID_PARAM, message));
    }
    Ok((own, peer))
}

fn enable(peer: i32, flags: u32) -> Result {
    if flags != 0 {
        let message = format!("the flags are {flags}, but must be 0");
        return Err(Fail::new(ACL_ERROR_FEATURE_UNSUPPORTED, message));
    }
    let pair = pair(Context::current()?.device, peer)?;
    ENABLED.lock().insert(pair);
    Ok(())
}

/// Fails unless each of the two devices has enabled access to the other.
pub(super) fn require_access(a: u32, b: u32) -> Result {
    let enabled = ENABLED.lock();
    match [(a, b), (b, a)].iter().find(|it| !enabled.contains(it)) {
        None => Ok(()),
        Some((own, peer)) => Err(Fail::invalid(format!(
            "device {own} has no access to device {peer}; call aclrtDeviceEnablePeerAccess on both"
        ))),
    }
}
