//! Finding, signalling and reaping everything below this process.

use std::{
    collections::HashMap,
    iter, thread,
    time::{Duration, Instant},
};

use hccl::Result;
use rustix::process::{self as system, Pid, Signal, WaitOptions, WaitStatus};

use crate::errors;

/// The signals that ask a job to end.
pub(super) const FORWARDED: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// A process that is stuck in a driver cannot be killed until it comes back.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn forwarded(signal: i32) -> Option<Signal> {
    FORWARDED.into_iter().find(|known| known.as_raw() == signal)
}

/// The code that a shell reports for a process that exited, or was killed.
pub(super) fn exit_code(code: Option<i32>, signal: Option<i32>) -> u8 {
    code.unwrap_or(128 + signal.unwrap_or(0)) as u8
}

/// Makes descendants stay descendants, even if their parent dies or they start a new session.
pub(super) fn become_subreaper() -> Result<()> {
    system::set_child_subreaper(Some(system::getpid()))
        .map_err(|errno| errors::io("becoming the reaper of the job's processes", errno.into()))
}

/// The children that have ended since the last call.
pub(super) fn reap() -> impl Iterator<Item = (Pid, WaitStatus)> {
    iter::from_fn(|| system::wait(WaitOptions::NOHANG).ok()?)
}

pub(super) fn signal_descendants(signal: Signal) {
    for pid in descendants() {
        // It may have ended since it was listed.
        let _ = system::kill_process(pid, signal);
    }
}

/// Kills and reaps, again and again, since a process may fork just before it dies.
pub(super) fn kill_descendants() {
    let start = Instant::now();
    loop {
        reap().for_each(drop);
        // This fails once there is no child left, and so no descendant.
        if system::wait(WaitOptions::NOHANG).is_err() {
            return;
        }
        if start.elapsed() > KILL_TIMEOUT {
            let left: Vec<_> = descendants().into_iter().map(Pid::as_raw_nonzero).collect();
            return tracing::error!("could not kill the processes {left:?}");
        }
        signal_descendants(Signal::KILL);
        thread::sleep(Duration::from_millis(5));
    }
}

fn descendants() -> Vec<Pid> {
    let mut children = HashMap::<Pid, Vec<Pid>>::new();
    for (pid, parent) in processes_and_parents() {
        children.entry(parent).or_default().push(pid);
    }
    let mut found = children.remove(&system::getpid()).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// Every process with its parent. One that ends while `/proc` is read is left out.
fn processes_and_parents() -> impl Iterator<Item = (Pid, Pid)> {
    let processes = procfs::process::all_processes().into_iter().flatten();
    processes.filter_map(|process| {
        let stat = process.ok()?.stat().ok()?;
        Some((Pid::from_raw(stat.pid)?, Pid::from_raw(stat.ppid)?))
    })
}
