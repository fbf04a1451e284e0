//! `ASCEND_RT_VISIBLE_DEVICES`, read as the runtime reads it.

use cann_sys::ACL_ERROR_RT_NO_DEVICE;

use crate::{
    error::{Fail, Result},
    settings::raw_variable,
};

const NAME: &str = "ASCEND_RT_VISIBLE_DEVICES";
/// The runtime reads no further.
const MAX_BYTES: usize = 128;

/// The ids of the visible ones among `devices`.
pub(crate) fn visible_devices(devices: u32) -> Result<Vec<u32>> {
    let Some(value) = raw_variable(NAME) else {
        return Ok((0..devices).collect());
    };
    // The list ends, with no error, at any other character, at an empty item and at an unknown id.
    let list: String = value
        .chars()
        .take(MAX_BYTES)
        .take_while(|&c| c.is_ascii_digit() || c == ',')
        .collect();
    let ids: Vec<u32> = list
        .split(',')
        .map_while(|id| id.parse().ok().filter(|&id| id < devices))
        .take(devices as usize)
        .collect();
    if ids.is_empty() || !ids.is_sorted_by(|a, b| a < b) {
        let message = format!(
            "EE2002: {NAME}={value:?}: set it to ids below {devices}, in ascending order and each \
             once, or unset it"
        );
        return Err(Fail::new(ACL_ERROR_RT_NO_DEVICE, message));
    }
    Ok(ids)
}
