//! Finding, signalling and reaping everything below this process.

use std::{
    collections::HashMap,
    iter, thread,
    time::{Duration, Instant},
};

use hccl::{Error, Result};
use procfs::process::Process;
use rustix::process::{
    self as system, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus,
};

use crate::errors;

/// A process that is stuck in a driver cannot be killed until it comes back.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// The `hccl-rs` that started this process.
#[derive(Clone, Copy)]
pub(super) struct Parent(i32);

impl Parent {
    /// Asks for a SIGCHLD when the parent dies, and leaves its session.
    ///
    /// In a new session, the terminal's signals arrive only through the parent, and so only once.
    /// The terminal also cannot stop a process of the job for reading or writing.
    pub(super) fn follow(pid: i32) -> Result<Self> {
        system::setsid()
            .and_then(|_| system::set_parent_process_death_signal(Some(Signal::CHILD)))
            .map_err(|errno| errors::io("starting a session for the job", errno.into()))?;
        Ok(Self(pid))
    }

    pub(super) fn is_alive(self) -> bool {
        Pid::as_raw(system::getppid()) == self.0
    }

    pub(super) fn require_alive(self) -> Result<()> {
        if !self.is_alive() {
            return Err(Error::other("the launcher has ended"));
        }
        Ok(())
    }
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

/// Whether this process has a child that runs, or has not been reaped.
pub(super) fn has_children() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    system::waitid(WaitId::All, options).is_ok()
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
        if !has_children() {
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
    let Ok(own) = Process::myself() else {
        return Vec::new();
    };
    let mut children = HashMap::<i32, Vec<i32>>::new();
    // A process that ends while `/proc` is read is left out.
    let processes = procfs::process::all_processes().into_iter().flatten();
    for stat in processes.filter_map(|process| process.ok()?.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat.pid);
    }
    let mut found = children.remove(&own.pid).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    // After `unshare --pid`, `/proc` may still number processes as an outer namespace does.
    let depth = ids_by_namespace(own.pid).map_or(0, |ids| ids.len().saturating_sub(1));
    let in_own_namespace = |pid| match depth {
        0 => Pid::from_raw(pid),
        _ => Pid::from_raw(*ids_by_namespace(pid)?.get(depth)?),
    };
    found.into_iter().filter_map(in_own_namespace).collect()
}

/// A process's id in each of its PID namespaces, starting with that of `/proc`.
fn ids_by_namespace(pid: i32) -> Option<Vec<i32>> {
    Process::new(pid).ok()?.status().ok()?.nspid
}
