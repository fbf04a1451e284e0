//! Which releases, chips and devices can have links.

use std::sync::OnceLock;

use acl::{Chip, Device, Feature, Runtime};

use crate::{Error, ErrorKind, Result};

/// Fails if this release or chip has no one-sided transfer.
pub(super) fn require_one_sided(device: Device) -> Result<()> {
    let runtime = Runtime::get()?;
    let why = if runtime.supports(Feature::OneSided) {
        return Ok(());
    } else if device.chip() == Some(Chip::Ascend950) {
        "Ascend 950, where HCCL cannot bind memory to a link; use `Comm::send` and `recv`".into()
    } else {
        let release = runtime.release().unwrap_or("of unknown release");
        format!("CANN {release}, which lacks its calls; use CANN 8.5 or later")
    };
    let message = format!("one-sided transfer is unsupported on {why}");
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// Whether HCCL keeps one set of regions and sockets for the whole process, as 8.5 does. From 9.0
/// on it keeps one for each device.
pub(super) fn is_per_process() -> bool {
    let release = Runtime::get().ok().and_then(Runtime::release);
    release.is_some_and(|release| release.starts_with("8."))
}

/// Records that `device` has links. On 8.5 it fails if another device has ever had one: HCCL would
/// open the new link's sockets on that first device, and time out.
pub(super) fn claim_device(device: Device) -> Result<()> {
    static FIRST: OnceLock<Device> = OnceLock::new();
    let first = *FIRST.get_or_init(|| device);
    if first == device || !is_per_process() {
        return Ok(());
    }
    let message = format!(
        "links of two devices in one process are unsupported on CANN 8.5, and this process has \
         used device {}; give device {} a process of its own, or use CANN 9.0 or later",
        first.logical_id(),
        device.logical_id()
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}
