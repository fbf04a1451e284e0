//! The variables that an init reads on Ascend 950, in HCCL's order.

use std::{net::IpAddr, path::Path};

use super::{DEFAULT_BUFFER_MB, DEFAULT_EXECUTION_SECONDS, Reader, Variables, syntax};
use crate::{error::Result, hccl::unsupported, platform::Release, settings::settings};

const ENV: Reader = Reader::EmptyIsUnset;

pub(super) fn read() -> Result<Variables> {
    let is_9_1 = settings().release >= Release::V9_1;
    let uses_whitelist = host_network()?;
    let connect_seconds = ENV.connect_seconds()?;
    let execution_seconds = ENV.parse(
        "HCCL_EXEC_TIMEOUT",
        "seconds from 0 to 2147483647, with at most 2 decimals",
        |value| {
            let seconds = syntax::decimal(value, 2)? as u64;
            (seconds <= i32::MAX as u64).then_some(seconds)
        },
    )?;
    ENV.rdma(24)?;
    if is_9_1 {
        ENV.number("HCCL_UBOE_TIMEOUT", 0..=31)?;
        ENV.number("HCCL_UB_TIMEOUT", 0..=31)?;
        ENV.number("HCCL_RDMA_QPS_PER_CONNECTION", 1..=32)?;
        ENV.number("HCCL_MULTI_QP_THRESHOLD", 1..=8192)?;
    }
    ENV.algorithms(false)?;
    let buffer_mb = ENV.number("HCCL_BUFFSIZE", 1..=9_999_999_999)?;
    let mut modes = vec!["AI_CPU", "AIV", "CCU_MS", "CCU_SCHED", "HOST", "HOST_TS"];
    if is_9_1 {
        modes.push("AICPU_TS");
    }
    let mode = ENV.word("HCCL_OP_EXPANSION_MODE", &modes)?;
    ENV.word("HCCL_ENTRY_LOG_ENABLE", &["0", "1"])?;
    diagnostics(is_9_1)?;
    detour()?;
    Ok(Variables {
        connect_seconds,
        buffer_mb: buffer_mb.unwrap_or(DEFAULT_BUFFER_MB),
        determinism: 0,
        execution_seconds: execution_seconds.unwrap_or(DEFAULT_EXECUTION_SECONDS),
        on_ai_cpu: matches!(mode, Some("AI_CPU" | "AICPU_TS")),
        forces_roce: false,
        uses_whitelist,
    })
}

/// Returns whether the whitelist is on.
fn host_network() -> Result<bool> {
    ENV.check("HCCL_IF_IP", "an IP address of this host", |value| {
        value.parse::<IpAddr>().is_ok()
    })?;
    ENV.number("HCCL_IF_BASE_PORT", 1024..=65520)?;
    ENV.check(
        "HCCL_SOCKET_IFNAME",
        "names such as eth0,enp, after ^ to leave them out or = for whole names",
        |value| syntax::InterfaceFilter::of(value).names.first() != Some(&""),
    )?;
    let uses_whitelist = ENV.word("HCCL_WHITELIST_DISABLE", &["0", "1"])? == Some("0");
    if uses_whitelist {
        ENV.check("HCCL_WHITELIST_FILE", "a file that exists", |path| {
            Path::new(path).exists()
        })?;
    }
    ENV.port_ranges()?;
    ENV.word("HCCL_SOCKET_FAMILY", &["AF_INET", "AF_INET6"])?;
    Ok(uses_whitelist)
}

fn diagnostics(is_9_1: bool) -> Result {
    let mut items = vec!["task_exception:on", "task_exception:off"];
    if is_9_1 {
        items.extend([
            "cluster_heartbeat:on",
            "cluster_heartbeat:off",
            "inconsistent_check:on",
            "inconsistent_check:first",
            "inconsistent_check:off",
        ]);
    }
    let expected = format!("some of {}", items.join(","));
    ENV.check("HCCL_DFS_CONFIG", expected, |value| {
        syntax::is_blank_or(value, |text| {
            text.split(',').all(|item| items.contains(&item))
        })
    })
}

/// HCCL reports this one as unsupported, with no error id.
fn detour() -> Result {
    match ENV.get("HCCL_DETOUR").as_deref() {
        None | Some("detour:0" | "detour:1") => Ok(()),
        Some(value) => Err(unsupported(format!(
            "HCCL_DETOUR={value:?}: set it to detour:0 or detour:1"
        ))),
    }
}
