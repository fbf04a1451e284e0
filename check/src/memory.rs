//! Stops a check with an error before it runs out of memory.
//!
//! Rust aborts when an allocation fails, and the kernel kills a process that outgrows its control
//! group. So the loops that make memory grow ask now and then whether there is room for more.

use std::fs;
use std::hint::black_box;
use std::path::Path;

use crate::error::{Error, Result};

/// How many items a loop may add between two calls of [`require_margin`].
pub(crate) const INTERVAL: usize = 1 << 14;
/// Room for that many.
const MARGIN: usize = 32 << 20;
const BYTES_PER_ENTRY: usize = 128;

pub(crate) fn exhausted() -> Error {
    Error::new(
        "there is not enough memory to check it; allow more (see `ulimit -v` and the container's \
         limit), or check a smaller input",
    )
}

/// The number after `key`, in a file with a key and a number on each line.
fn value_of(file: impl AsRef<Path>, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The bytes that the tightest of this process's control groups has left.
fn free_in_control_groups() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let free = |group: &Path| {
        let folder = Path::new("/sys/fs/cgroup").join(group);
        let limit = value_of(folder.join("memory.max"), "")?;
        // Cached files do not count, since the kernel drops them when it needs room.
        Some(limit.saturating_sub(value_of(folder.join("memory.stat"), "anon ")?))
    };
    Path::new(own).ancestors().filter_map(free).min()
}

fn free_on_host() -> Option<u64> {
    let kibibytes = |key| value_of("/proc/meminfo", key);
    Some((kibibytes("MemAvailable:")? + kibibytes("SwapFree:")?) * 1024)
}

/// Fails unless `bytes` more can be allocated and used. Less than the margin is taken for granted.
pub(crate) fn require(bytes: usize) -> Result<()> {
    if bytes < MARGIN / 2 {
        return Ok(());
    }
    let mut probe = Vec::<u8>::new();
    probe.try_reserve_exact(bytes).map_err(|_| exhausted())?;
    // Otherwise the compiler may remove the allocation, and assume that it succeeds.
    black_box(&probe);
    let mut free = [free_on_host(), free_in_control_groups()].into_iter();
    if free.any(|free| free.is_some_and(|free| free < bytes as u64)) {
        return Err(exhausted());
    }
    Ok(())
}

/// Fails unless there is room for [`INTERVAL`] more items, and for tables of `entries` to double.
pub(crate) fn require_margin(entries: usize) -> Result<()> {
    require(MARGIN + entries * BYTES_PER_ENTRY)
}
