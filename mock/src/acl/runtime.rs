//! Start-up, versions and messages.

use std::{
    ffi::{CString, c_char},
    sync::LazyLock,
};

use cann_sys::*;
use parking_lot::Mutex;

use crate::{
    context::Context,
    entry::{Bind, In, Out, c_text},
    error::{self, Fail, Result},
    last_error, log,
    settings::settings,
};

pub(super) fn install(api: &mut Api) {
    api.aclInit(init);
    api.aclFinalize(finalize);
    api.aclFinalizeReference(finalize_reference);
    api.aclrtGetRunMode(|mode: Out<_>| mode.put(aclrtRunMode::ACL_HOST));
    api.aclrtGetVersion(api_level);
    api.aclsysGetCANNVersion(package_version);
    api.aclsysGetVersionStr(version_text);
    api.aclsysGetVersionNum(version_number);
    api.aclrtGetSocName = Some(soc_name);
    install_messages(api);
}

/// The calls that work without settings.
pub(crate) fn install_messages(api: &mut Api) {
    api.aclGetRecentErrMsg = Some(recent_message);
    api.aclrtGetLastError = Some(take_last_error);
    api.aclrtPeekAtLastError = Some(peek_at_last_error);
    api.hcclMockVersion = Some(mock_version);
}

/// The number of `aclInit` calls not yet undone, and whether the runtime has been finalized.
static INITS: Mutex<(u64, bool)> = Mutex::new((0, false));

fn init(_config: *const c_char) -> Result {
    let mut inits = INITS.lock();
    *inits = (inits.0 + 1, false);
    match inits.0 {
        1 => Ok(()),
        _ => Err(Fail::new(
            ACL_ERROR_REPEAT_INITIALIZE,
            "ACL is already initialized",
        )),
    }
}

fn finalize() -> Result {
    match std::mem::replace(&mut *INITS.lock(), (0, true)) {
        (_, true) => Err(Fail::new(
            ACL_ERROR_REPEAT_FINALIZE,
            "ACL is already finalized",
        )),
        _ => Ok(()),
    }
}

fn finalize_reference(count: *mut u64) -> Result {
    let mut inits = INITS.lock();
    let left = inits.0.checked_sub(1);
    let left =
        left.ok_or_else(|| Fail::new(ACL_ERROR_REPEAT_FINALIZE, "ACL is not initialized"))?;
    *inits = (left, left == 0);
    <Out<u64> as crate::entry::Arg<_>>::from_c(count).map_or(Ok(()), |count| count.put(left))
}

fn api_level(major: Out<i32>, minor: Out<i32>, patch: Out<i32>) -> Result {
    major.put(1)?;
    minor.put(settings().release.api_level())?;
    patch.put(0)
}

fn package_version(package: aclCANNPackageName, version: Out<aclCANNPackageVersion>) -> Result {
    let driver = aclCANNPackageName::ACL_PKG_NAME_DRIVER;
    if package.0 > driver.0 {
        let message = format!("name is {}; use 0 to {}", package.0, driver.0);
        return Err(Fail::new(ACL_ERROR_INVALID_PARAM, message));
    }
    let parts = settings().release.numbers().map(|part| part.to_string());
    version.put(aclCANNPackageVersion {
        version: c_text(&parts.join(".")),
        majorVersion: c_text(&parts[0]),
        minorVersion: c_text(&parts[1]),
        releaseVersion: c_text(&parts[2]),
        patchVersion: c_text("0"),
        reserved: c_text(""),
    })
}

fn version_text(_package: In<c_char>, text: Out<c_char>) -> Result {
    let [major, minor, patch] = settings().release.numbers();
    let version = format!("{major}.{minor}.{patch}");
    let field = c_text::<{ ACL_PKG_VERSION_MAX_SIZE as usize }>(&version);
    // SAFETY: the caller's buffer holds ACL_PKG_VERSION_MAX_SIZE bytes.
    unsafe { text.as_ptr().copy_from(field.as_ptr(), version.len() + 1) };
    Ok(())
}

fn version_number(_package: In<c_char>, number: Out<i32>) -> Result {
    let [major, minor, patch] = settings().release.numbers();
    number.put(major * 10_000_000 + minor * 100_000 + patch * 1000)
}

extern "C" fn recent_message() -> *const c_char {
    // CANN also asks the thread's device for a message.
    if let Err(fail) = Context::selected() {
        log::error("aclGetRecentErrMsg", fail.message());
    }
    error::take_recent()
}

extern "C" fn peek_at_last_error(level: aclrtLastErrLevel) -> aclError {
    match level {
        aclrtLastErrLevel::ACL_RT_THREAD_LEVEL => last_error::peek(),
        _ => ACL_ERROR_INVALID_PARAM,
    }
}

extern "C" fn take_last_error(level: aclrtLastErrLevel) -> aclError {
    match level {
        aclrtLastErrLevel::ACL_RT_THREAD_LEVEL => last_error::take(),
        _ => ACL_ERROR_INVALID_PARAM,
    }
}

extern "C" fn soc_name() -> *const c_char {
    static NAME: LazyLock<CString> =
        LazyLock::new(|| CString::new(&*settings().soc).unwrap_or_default());
    NAME.as_ptr()
}

extern "C" fn mock_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
