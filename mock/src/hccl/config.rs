//! A communicator's options, from its `HcclCommConfig` and from the environment.

use std::{ffi::c_char, mem::offset_of, ops::RangeInclusive, time::Duration};

use cann_sys::*;

use super::{invalid, unsupported};
use crate::{
    engine::{CommOptions, ConnectOptions},
    error::Result,
    platform::Chip,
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

/// Copies the fields that both the caller's version and the release have. Later ones stay unset.
pub(crate) fn read(config: *const HcclCommConfig) -> Result<HcclCommConfig> {
    let mut whole = HcclCommConfig::portable(u32::MAX);
    if config.is_null() {
        return Ok(whole);
    }
    // SAFETY: every release's config starts with this header.
    let (size, [_, _, magic, version]) = unsafe {
        (
            config.cast::<u64>().read(),
            config.cast::<[u32; 4]>().read(),
        )
    };
    if magic != HCCL_COMM_CONFIG_MAGIC_WORD {
        return Err(invalid("the config was not prepared by HcclCommConfigInit"));
    }
    let bytes = VERSION_ENDS[version.min(settings().release.config_version()) as usize];
    if size < bytes as u64 {
        return Err(invalid(format!(
            "the config claims version {version}, but its {size} bytes are too few for that, so \
             HCCL would read garbage; prepare it with HcclCommConfigInit"
        )));
    }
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

/// The highest level of determinism that the chip takes.
fn strictest() -> u32 {
    match settings().chip {
        Chip::A2 | Chip::Unknown => 2,
        // It is always deterministic, and ignores the value.
        Chip::A950 => u32::MAX,
        Chip::A1 | Chip::A3 | Chip::P310 => 1,
    }
}

/// Whether the AI CPU expands operations, given the config's mode.
pub(crate) fn on_ai_cpu(mode: u32) -> bool {
    const AI_CPU: u32 = 2;
    match (mode, variable("HCCL_OP_EXPANSION_MODE")) {
        (0, Some(mode)) => mode == "AI_CPU",
        (0, None) => settings().chip == Chip::A3,
        (mode, _) => mode == AI_CPU,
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

fn check_environment() -> Result {
    number("HCCL_BUFFSIZE", 1..=u32::MAX.into())?;
    number("HCCL_IF_BASE_PORT", 1024..=65520)?;
    number("HCCL_RDMA_SL", 0..=7)?;
    if let Some(class) = number("HCCL_RDMA_TC", 0..=255)?.filter(|class| class % 4 != 0) {
        return Err(invalid(format!(
            "HCCL_RDMA_TC={class}: set it to a multiple of 4"
        )));
    }
    let Some(text) = variable("HCCL_DETERMINISTIC") else {
        return Ok(());
    };
    let mut levels = (0..).zip(["false", "true", "strict"]);
    match levels.find(|(_, word)| text.eq_ignore_ascii_case(word)) {
        Some((level, _)) if level <= strictest() => Ok(()),
        _ => Err(invalid(format!(
            "HCCL_DETERMINISTIC={text}: set it to false or true, or to strict on Atlas A2"
        ))),
    }
}

/// Zero means no timeout. A configured value that the chip cannot take is ignored, as HCCL does.
fn execution_timeout(configured: i32) -> Result<Duration> {
    let (range, step) = settings().chip.execution_timeouts();
    let configured = u64::try_from(configured)
        .ok()
        .filter(|seconds| range.contains(seconds));
    Ok(Duration::from_secs(
        match configured
            .or(number("HCCL_EXEC_TIMEOUT", range)?)
            .unwrap_or(1836)
        {
            0 => 0,
            seconds => (seconds / step).max(1) * step,
        },
    ))
}

/// The 950 writes to a sub-communicator's config. A second call with the same config is then
/// refused, because its buffer size is 0.
pub(super) fn overwrite_as_950(config: *mut HcclCommConfig) {
    // SAFETY: every version of the struct has these two fields, and the call takes it as writable.
    unsafe {
        if (*config).hcclBufferSize == UNSET {
            (*config).hcclBufferSize = 0;
        }
        (*config).hcclDeterministic = 1;
    }
}

/// A value that the config leaves unset comes from the environment.
fn connect_options(config: &HcclCommConfig) -> Result<ConnectOptions> {
    let given = |value: u32| (value != UNSET).then_some(u64::from(value));
    let buffer_mb = number("HCCL_BUFFSIZE", 1..=u32::MAX.into())?;
    let level = variable("HCCL_DETERMINISTIC").map(|text| text.to_lowercase());
    let determinism = match level.as_deref() {
        Some("strict") => 2,
        Some("true") => 1,
        _ => 0,
    };
    Ok(ConnectOptions {
        timeout: connect_timeout()?,
        buffer_mb: given(config.hcclBufferSize).or(buffer_mb).unwrap_or(200),
        determinism: given(config.hcclDeterministic).unwrap_or(determinism),
    })
}

/// Checks the options. `config` may be null. Unless it names the communicator, `name` does.
pub(crate) fn options(
    config: *const HcclCommConfig,
    name: String,
    device: u32,
) -> Result<CommOptions> {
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
    check_environment()?;
    let timeout = execution_timeout(config.hcclExecTimeOut)?;
    let given = text("hcclCommName", &config.hcclCommName)?;
    Ok(CommOptions {
        name: if given.is_empty() { name } else { given },
        device,
        stops_stream: false,
        connect: Some(connect_options(&config)?),
        on_ai_cpu: on_ai_cpu(config.hcclOpExpansionMode),
        timeout: settings()
            .timeout
            .or((!timeout.is_zero()).then_some(timeout)),
    })
}
