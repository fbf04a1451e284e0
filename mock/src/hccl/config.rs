//! A communicator's options, from its `HcclCommConfig` and from the environment.

use std::{ffi::c_char, mem::offset_of, time::Duration};

use cann_sys::*;

use super::{invalid, unsupported, variables};
use crate::{
    engine::{CommOptions, ConnectOptions},
    error::Result,
    platform::Chip,
    settings::settings,
};

const UNSET: u32 = 0xffff_ffff;

/// How long an init waits for the other ranks.
pub(crate) fn connect_timeout() -> Result<Duration> {
    let seconds = variables::at_init()?.connect_seconds;
    Ok(settings().timeout.unwrap_or(Duration::from_secs(seconds)))
}

/// Where the fields of each version end.
const VERSION_ENDS: [usize; 11] = [
    offset_of!(HcclCommConfig, hcclBufferSize),
    offset_of!(HcclCommConfig, hcclCommName),
    offset_of!(HcclCommConfig, hcclUdi),
    offset_of!(HcclCommConfig, hcclOpExpansionMode),
    offset_of!(HcclCommConfig, hcclRdmaTrafficClass),
    offset_of!(HcclCommConfig, hcclWorldRankID),
    offset_of!(HcclCommConfig, aclGraphZeroCopyEnable),
    offset_of!(HcclCommConfig, aclGraphZeroCopyEnable) + 1,
    offset_of!(HcclCommConfig, hcclBufferName),
    offset_of!(HcclCommConfig, hcclBufferName) + 128,
    size_of::<HcclCommConfig>(),
];

/// The header's size, magic word and version, in that order, take this many bytes.
const HEADER_BYTES: usize = 16;

/// Copies the fields that both the caller's version and the release have. Later ones stay unset.
///
/// So do those beyond the size that the header gives. HCCL only warns of such a config.
pub(crate) fn read(config: *const HcclCommConfig) -> Result<HcclCommConfig> {
    let mut whole = HcclCommConfig::portable(u32::MAX);
    if config.is_null() {
        return Ok(whole);
    }
    let unprepared = || invalid("the config was not prepared by HcclCommConfigInit");
    // SAFETY: every release's config starts with its size.
    let size = unsafe { config.cast::<usize>().read() };
    if size < HEADER_BYTES {
        return Err(unprepared());
    }
    // SAFETY: the size covers the header.
    let [_, _, magic, version] = unsafe { config.cast::<[u32; 4]>().read() };
    if magic != HCCL_COMM_CONFIG_MAGIC_WORD {
        return Err(unprepared());
    }
    let bytes = VERSION_ENDS[version.min(settings().release.config_version()) as usize].min(size);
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

/// The highest level of determinism that the chip takes in a config. The variable has other rules.
fn strictest() -> u32 {
    match settings().chip {
        Chip::A2 | Chip::Unknown => 2,
        // It is always deterministic, and ignores the value.
        Chip::A950 => u32::MAX,
        Chip::A1 | Chip::A3 | Chip::P310 => 1,
    }
}

/// Whether the AI CPU expands operations, given the config's mode.
fn on_ai_cpu(mode: u32) -> Result<bool> {
    const AI_CPU: u32 = 2;
    match mode {
        0 => Ok(variables::at_init()?.on_ai_cpu),
        mode => Ok(mode == AI_CPU),
    }
}

/// The 950 has two more modes, 5 and 6, but not the host's. Other chips ignore what they lack.
fn check_expansion(mode: u32) -> Result {
    match (settings().chip, mode) {
        (Chip::A950, 1 | 7..) => Err(unsupported(format!(
            "{} has no hcclOpExpansionMode {mode}; use 0, or 2 to 6",
            settings().soc
        ))),
        _ => Ok(()),
    }
}

/// Zero means no timeout. A configured value that the chip cannot take is ignored, as HCCL does.
fn execution_timeout(configured: i32) -> Result<Duration> {
    let (range, step) = settings().chip.execution_timeouts();
    let configured = u64::try_from(configured)
        .ok()
        .filter(|seconds| range.contains(seconds));
    let seconds = match configured.unwrap_or(variables::at_init()?.execution_seconds) {
        0 => 0,
        seconds => (seconds / step).max(1) * step,
    };
    Ok(Duration::from_secs(seconds))
}

/// The 950 writes to a sub-communicator's config. A second call with the same config is then
/// refused, because its buffer size is 0.
pub(super) fn overwrite_as_950(config: *mut HcclCommConfig) {
    // SAFETY: the struct starts with its size, which is checked to cover the two fields, and the
    // call takes it as writable.
    unsafe {
        if config.cast::<usize>().read() < offset_of!(HcclCommConfig, hcclCommName) {
            return;
        }
        if (*config).hcclBufferSize == UNSET {
            (*config).hcclBufferSize = 0;
        }
        (*config).hcclDeterministic = 1;
    }
}

/// A value that the config leaves unset comes from the environment.
fn connect_options(config: &HcclCommConfig) -> Result<ConnectOptions> {
    let given = |value: u32| (value != UNSET).then_some(u64::from(value));
    let variables = variables::at_init()?;
    Ok(ConnectOptions {
        timeout: connect_timeout()?,
        buffer_mb: given(config.hcclBufferSize).unwrap_or(variables.buffer_mb),
        determinism: given(config.hcclDeterministic).unwrap_or(variables.determinism),
    })
}

/// Checks the options. `config` may be null. Unless it names the communicator, `name` does.
pub(crate) fn options(
    config: *const HcclCommConfig,
    name: String,
    device: u32,
) -> Result<CommOptions> {
    variables::at_init()?;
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
            config.hcclDeterministic <= strictest(),
            "0 or 1, or 2 on Atlas A2",
        ),
        (
            "aclGraphZeroCopyEnable",
            config.aclGraphZeroCopyEnable.into(),
            config.aclGraphZeroCopyEnable <= 1,
            "0 or 1",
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
    check_expansion(config.hcclOpExpansionMode)?;
    let timeout = execution_timeout(config.hcclExecTimeOut)?;
    let given = text("hcclCommName", &config.hcclCommName)?;
    Ok(CommOptions {
        name: if given.is_empty() { name } else { given },
        device,
        stops_stream: false,
        connect: Some(connect_options(&config)?),
        on_ai_cpu: on_ai_cpu(config.hcclOpExpansionMode)?,
        timeout: settings()
            .timeout
            .or((!timeout.is_zero()).then_some(timeout)),
    })
}
