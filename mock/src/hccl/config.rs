//! A communicator's options, from its `HcclCommConfig` and from the environment.

use std::{ffi::c_char, mem::offset_of, ops::RangeInclusive, time::Duration};

use cann_sys::*;

use super::invalid;
use crate::{
    engine::Identity,
    error::Result,
    settings::{settings, variable},
};

const UNSET: u32 = 0xffff_ffff;

fn number(name: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
    let parse = |text: String| {
        text.parse()
            .ok()
            .filter(|number| range.contains(number))
            .ok_or_else(|| {
                invalid(format!(
                    "{name}={text}: set it to a whole number from {} to {}",
                    range.start(),
                    range.end()
                ))
            })
    };
    variable(name).map(parse).transpose()
}

/// How long an init waits for the other ranks.
pub(crate) fn connect_timeout() -> Result<Duration> {
    let seconds = number("HCCL_CONNECT_TIMEOUT", 120..=7200)?.unwrap_or(120);
    Ok(settings().timeout.unwrap_or(Duration::from_secs(seconds)))
}

/// Copies as much as the caller's header says there is, and leaves later fields unset.
pub(crate) fn read(config: *const HcclCommConfig) -> Result<HcclCommConfig> {
    let mut whole = HcclCommConfig::portable(u32::MAX);
    if config.is_null() {
        return Ok(whole);
    }
    // SAFETY: every release's config starts with this header.
    let (size, magic) = unsafe {
        (
            config.cast::<u64>().read(),
            config.cast::<u32>().add(2).read(),
        )
    };
    if magic != HCCL_COMM_CONFIG_MAGIC_WORD
        || size < offset_of!(HcclCommConfig, hcclBufferSize) as u64
    {
        return Err(invalid("the config was not prepared by HcclCommConfigInit"));
    }
    let bytes = size_of::<HcclCommConfig>().min(size as usize);
    // SAFETY: the caller's struct has `size` bytes, and any bytes are valid in ours.
    unsafe {
        (&raw mut whole)
            .cast::<u8>()
            .copy_from(config.cast(), bytes)
    };
    Ok(whole)
}

fn text(name: &str, field: &[c_char]) -> Result<String> {
    let bytes: Vec<_> = field
        .iter()
        .map(|byte| byte.to_ne_bytes()[0])
        .take_while(|&byte| byte != 0)
        .collect();
    if bytes.len() == field.len() {
        return Err(invalid(format!(
            "{name} has no NUL within its {} bytes",
            field.len()
        )));
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Checks the options. `config` may be null. Unless it names the communicator, `name` does.
pub(crate) fn identity(
    config: *const HcclCommConfig,
    name: String,
    device: u32,
) -> Result<Identity> {
    let config = read(config)?;
    for (field, value, valid, expected) in [
        (
            "hcclBufferSize",
            config.hcclBufferSize,
            config.hcclBufferSize >= 1,
            "at least 1",
        ),
        (
            "hcclDeterministic",
            config.hcclDeterministic,
            config.hcclDeterministic <= 2,
            "0 to 2",
        ),
        (
            "hcclOpExpansionMode",
            config.hcclOpExpansionMode,
            config.hcclOpExpansionMode <= 4,
            "0 to 4",
        ),
        (
            "hcclRdmaServiceLevel",
            config.hcclRdmaServiceLevel,
            config.hcclRdmaServiceLevel <= 7,
            "0 to 7",
        ),
        (
            "hcclRdmaTrafficClass",
            config.hcclRdmaTrafficClass,
            config.hcclRdmaTrafficClass <= 255 && config.hcclRdmaTrafficClass.is_multiple_of(4),
            "a multiple of 4 up to 255",
        ),
    ] {
        if !valid && value != UNSET {
            return Err(invalid(format!(
                "{field} is {value}, but must be {expected}"
            )));
        }
    }
    number("HCCL_BUFFSIZE", 1..=u32::MAX.into())?;
    let inherited = number("HCCL_EXEC_TIMEOUT", 0..=i32::MAX as u64)?.unwrap_or(1836);
    let timeout = match u64::try_from(config.hcclExecTimeOut) {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => Duration::from_secs(inherited),
    };
    let given = text("hcclCommName", &config.hcclCommName)?;
    Ok(Identity {
        name: if given.is_empty() { name } else { given },
        device,
        stops_stream: false,
        timeout: settings()
            .timeout
            .or((!timeout.is_zero()).then_some(timeout)),
    })
}
