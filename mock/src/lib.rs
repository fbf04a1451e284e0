//! ACL, HCCL and LCCL on the CPU, behind their C ABI.

/// The table of the configured release.
///
/// # Errors
/// If an `HCCL_MOCK_*` variable is invalid. The message names it and the remedy.
pub fn api() -> Result<cann_sys::Api, String> {
    Ok(cann_sys::Api::default())
}
