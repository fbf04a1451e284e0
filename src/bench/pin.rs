//! Gives each rank a core. Two unpinned ranks at times share one, and take many times as long.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The CPUs that this thread may use, with one of each core before any second hardware thread.
fn cpus() -> Vec<usize> {
    let Ok(allowed) = sched_getaffinity(None) else {
        return Vec::new();
    };
    let mut cpus: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu))
        .collect();
    cpus.sort_by_cached_key(|&cpu| first_sibling(cpu).is_some_and(|first| first != cpu));
    cpus
}

fn first_sibling(cpu: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    fs::read_to_string(path)
        .ok()?
        .split([',', '-', '\n'])
        .next()?
        .parse()
        .ok()
}

/// Pins this thread, if there is a CPU for every rank.
pub fn pin(rank: usize, ranks: usize) {
    let cpus = cpus();
    if ranks <= cpus.len() {
        let mut only = CpuSet::new();
        only.set(cpus[rank]);
        if let Err(error) = sched_setaffinity(None, &only) {
            tracing::warn!("rank {rank} is not pinned to a CPU: {error}");
        }
    }
}
