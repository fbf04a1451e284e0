//! The variables that an init reads, in HCCL's order, on every chip but Ascend 950.

use std::path::Path;

use super::{DEFAULT_BUFFER_MB, DEFAULT_EXECUTION_SECONDS, Reader, Variables, syntax, without_id};
use crate::{
    error::Result,
    platform::{Chip, Release},
    settings::settings,
};

const ENV: Reader = Reader::EmptyIsValue;
const BOOLEAN: &[&str] = &["false", "true"];
const PATH_MAX: usize = 4096;

pub(super) fn read() -> Result<Variables> {
    let chip = settings().chip;
    let is_older_chip = matches!(chip, Chip::A1 | Chip::P310);
    let connect_seconds = ENV.connect_seconds()?;
    let execution_seconds = execution_seconds()?;
    let forces_roce = ENV.links_within_server()?;
    let uses_whitelist = whitelist()?;
    host_network()?;
    ENV.rdma(if is_older_chip { 24 } else { 20 })?;
    let buffer_mb = ENV.number("HCCL_BUFFSIZE", 1..=u32::MAX.into())?;
    let determinism = ENV.determinism(!is_older_chip)?;
    ENV.number("HCCL_DIAGNOSE_ENABLE", 0..=1)?;
    ENV.word("HCCL_ENTRY_LOG_ENABLE", &["0", "1"])?;
    ENV.word_of_any_case("HCCL_INTER_HCCS_DISABLE", BOOLEAN)?;
    let on_ai_cpu = expansion()?;
    queue_pairs()?;
    ENV.retry_levels()?;
    ENV.check(
        "HCCL_OP_RETRY_PARAMS",
        "MaxCnt:1 to 10, HoldTime:0 to 60000, IntervalTime:0 to 60000, in that order",
        syntax::is_retry_parameters,
    )?;
    ENV.check("HCCL_LOGIC_SUPERPOD_ID", "at most 128 bytes", |id| {
        id.len() <= 128
    })?;
    ENV.word_of_any_case("HCCL_RDMA_PCIE_DIRECT_POST_NOSTRICT", BOOLEAN)?;
    ENV.check(
        "HCCL_RDMA_QP_PORT_CONFIG_PATH",
        "a folder that exists",
        |path| Path::new(path).exists(),
    )?;
    ENV.debug_topics()?;
    if chip != Chip::P310 {
        ENV.port_ranges()?;
    }
    diagnostics()?;
    ENV.algorithms(true)?;
    Ok(Variables {
        connect_seconds,
        buffer_mb: buffer_mb.unwrap_or(DEFAULT_BUFFER_MB),
        determinism,
        execution_seconds,
        on_ai_cpu,
        forces_roce,
        uses_whitelist,
    })
}

fn execution_seconds() -> Result<u64> {
    let (range, step) = settings().chip.execution_timeouts();
    let expected = format!(
        "seconds from {} to {}, with at most 2 decimals",
        range.start(),
        range.end()
    );
    let seconds = ENV.parse("HCCL_EXEC_TIMEOUT", expected, |value| {
        let seconds = syntax::decimal(value, 2).filter(|_| value.len() <= syntax::MAX_DIGITS)?;
        let whole = seconds.ceil() as u64;
        // A chip that counts in steps rounds down.
        let taken = if step > 1 { seconds as u64 } else { whole };
        range.contains(&whole).then_some(taken.max(*range.start()))
    })?;
    Ok(seconds.unwrap_or(DEFAULT_EXECUTION_SECONDS))
}

/// Whether the whitelist is on. Its file is read only for a root info.
fn whitelist() -> Result<bool> {
    let disabled = ENV.parse("HCCL_WHITELIST_DISABLE", "0 or 1", |value| {
        let (number, _) = syntax::leading_integer(value)?;
        (value.len() <= syntax::MAX_DIGITS && matches!(number, 0 | 1)).then_some(number)
    })?;
    let is_on = disabled == Some(0);
    if is_on {
        ENV.check("HCCL_WHITELIST_FILE", "the path of a file", |path| {
            (1..PATH_MAX).contains(&path.len())
        })?;
    }
    Ok(is_on)
}

fn host_network() -> Result {
    ENV.parse(
        "HCCL_IF_IP",
        "an IP address of this host, which may end in %INTERFACE",
        |value| syntax::address(value).map(drop),
    )?;
    ENV.check(
        "HCCL_SOCKET_IFNAME",
        "names such as eth0,enp, after ^ to leave them out or = for whole names",
        |value| !syntax::InterfaceFilter::of(value).names.contains(&""),
    )?;
    ENV.word("HCCL_SOCKET_FAMILY", &["AF_INET", "AF_INET6"])?;
    ENV.number("HCCL_IF_BASE_PORT", 1024..=65520)?;
    Ok(())
}

/// Whether the AI CPU expands operations. A chip ignores a mode that it lacks.
fn expansion() -> Result<bool> {
    let chip = settings().chip;
    let mut modes = vec!["AI_CPU", "AIV", "HOST", "HOST_TS"];
    if settings().release >= Release::V9_0 {
        modes.push("AICPU_CacheDisable");
    } else {
        ENV.word("HCCL_AICPU_CACHE_ENABLE", &["0", "1"])?;
    }
    Ok(match ENV.word("HCCL_OP_EXPANSION_MODE", &modes)? {
        Some("AI_CPU" | "AICPU_CacheDisable") => chip != Chip::A1,
        Some("HOST") => false,
        _ => chip == Chip::A3,
    })
}

fn queue_pairs() -> Result {
    ENV.number("HCCL_RDMA_QPS_PER_CONNECTION", 1..=32)
        .map_err(without_id)?;
    ENV.number("HCCL_MULTI_QP_THRESHOLD", 1..=8192)?;
    Ok(())
}

/// HCCL looks for the items that it knows, and refuses only a bad time.
fn diagnostics() -> Result {
    let expected = "items such as cluster_heartbeat:on, with connection_fault_detection_time 0 or \
                    20 to 7200, and task_monitor_interval 0 to 7200000";
    ENV.check("HCCL_DFS_CONFIG", expected, |value| {
        let text = value.replace(' ', "").to_ascii_lowercase();
        let is_valid = |key: &str, is_in_range: fn(i64) -> bool| {
            let time = text
                .split_once(key)
                .and_then(|(_, rest)| rest.split(',').next());
            time.is_none_or(|time| {
                time.is_empty()
                    || syntax::leading_integer(time).is_some_and(|(time, _)| is_in_range(time))
            })
        };
        let is_detection = |seconds| matches!(seconds, 0 | 20..=7200);
        let is_interval = |milliseconds| matches!(milliseconds, 0..=7_200_000);
        is_valid("connection_fault_detection_time:", is_detection)
            && (settings().release < Release::V9_0
                || is_valid("task_monitor_interval:", is_interval))
    })
}
