//! What this process has used.

use std::fs;

/// The most resident memory so far.
pub fn peak_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let rest = status.split("VmHWM:").nth(1).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}
