//! Finding, signalling and reaping everything below this process.

use std::{
    collections::HashMap,
    fmt::Display,
    fs::{self, File},
    io, iter, thread,
    time::{Duration, Instant},
};

use hccl::{Error, Result};
use procfs::{
    FromRead,
    process::{Stat, Status},
};
use rustix::io::Errno;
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

/// A file descriptor that is kept free for reading `/proc`. Drop it once the children have started.
///
/// Starting them may use up all the others, and then they must still be found and killed.
#[must_use]
pub(super) struct SpareDescriptor {
    _file: File,
}

/// Makes descendants stay descendants, even if their parent dies or they start a new session.
pub(super) fn become_subreaper() -> Result<SpareDescriptor> {
    system::set_child_subreaper(Some(system::getpid()))
        .map_err(|errno| errors::io("becoming the reaper of the job's processes", errno.into()))?;
    let _file = File::open("/proc").map_err(|error| errors::starting("the job", error))?;
    Ok(SpareDescriptor { _file })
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

pub(super) fn signal_descendants(signal: Signal) -> Result<()> {
    for pid in descendants()? {
        // It may have ended since it was listed.
        let _ = system::kill_process(pid, signal);
    }
    Ok(())
}

/// Kills and reaps, again and again, since a process may fork just before it dies.
pub(super) fn kill_descendants() -> Result<()> {
    let start = Instant::now();
    loop {
        reap().for_each(drop);
        if !has_children() {
            return Ok(());
        }
        if start.elapsed() > KILL_TIMEOUT {
            let pids = descendants()?.into_iter();
            let left: Vec<_> = pids.map(Pid::as_raw_nonzero).collect();
            let message = format!("could not kill the processes {left:?}");
            return Err(Error::other(message));
        }
        // A shortage of descriptors or memory may pass. If it does not, the timeout reports it.
        let _ = signal_descendants(Signal::KILL);
        thread::sleep(Duration::from_millis(5));
    }
}

fn descendants() -> Result<Vec<Pid>> {
    list_descendants().map_err(|error| errors::io("finding the job's processes in /proc", error))
}

/// It has one file open at a time, so that a [`SpareDescriptor`] is enough.
fn list_descendants() -> io::Result<Vec<Pid>> {
    let mut pids = Vec::new();
    for entry in fs::read_dir("/proc")? {
        pids.extend(entry?.file_name().to_string_lossy().parse::<i32>());
    }
    let mut children = HashMap::<i32, Vec<i32>>::new();
    for pid in pids {
        if let Some(stat) = unless_gone(read::<Stat>(pid, "stat"))? {
            children.entry(stat.ppid).or_default().push(pid);
        }
    }
    let own = own_status()?;
    let mut found = children.remove(&own.tgid).unwrap_or_default();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    // After `unshare --pid`, `/proc` may still number processes as an outer namespace does.
    let depth = own.nspid.map_or(0, |ids| ids.len().saturating_sub(1));
    if depth > 0 {
        for outer in std::mem::take(&mut found) {
            let status = unless_gone(read::<Status>(outer, "status"))?;
            found.extend(status.and_then(|status| status.nspid?.get(depth).copied()));
        }
    }
    Ok(found.into_iter().filter_map(Pid::from_raw).collect())
}

pub(super) fn own_status() -> io::Result<Status> {
    read("self", "status")
}

fn read<T: FromRead>(process: impl Display, file: &str) -> io::Result<T> {
    let bytes = fs::read(format!("/proc/{process}/{file}"))?;
    // A process's name need not be UTF-8.
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).map_err(io::Error::other)
}

/// Leaves out a process that ended while `/proc` was read, or that belongs to another user.
fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) => match Errno::from_io_error(&error) {
            // With no number, the file could not be parsed, as happens while a process is reaped.
            None | Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(None),
            Some(_) => Err(error),
        },
    }
}
