//! Telling the attempts of a torchrun job apart.
//!
//! No variable numbers the attempts. Each host's agent counts only the failures of its own workers,
//! so after a restart the hosts have different counts, and some have the same count as before. A
//! rank of an earlier attempt is recognised in two other ways:
//!
//! - The rank itself sees that its agent has made the log folder of a later attempt.
//! - Rank 0 compares each count with others of the same agent: within a round, and with the last
//!   round that succeeded.

use std::{
    collections::BTreeMap,
    fmt, fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::variables::Variables;
use crate::{Error, ErrorKind, Result};

/// Covers the resolution of the process's start time and of the file system's times.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(100);

/// One agent's number for an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RestartCount {
    /// The agent's `GROUP_RANK`.
    pub(super) agent: usize,
    pub(super) count: usize,
}

impl RestartCount {
    /// Whether the same agent has counted more restarts in `self` than in `other`.
    pub(super) fn supersedes(self, other: Self) -> bool {
        self.agent == other.agent && self.count > other.count
    }
}

impl fmt::Display for RestartCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { agent, count } = self;
        write!(f, "TORCHELASTIC_RESTART_COUNT={count} on node {agent}")
    }
}

/// The attempt that this process belongs to.
#[derive(Clone, Debug)]
pub(super) struct Attempt {
    pub(super) restarts: RestartCount,
    /// `attempt_N`, which the agent creates anew just before it starts its workers.
    log_folder: Option<PathBuf>,
}

impl Attempt {
    pub(super) fn read(variables: Variables<'_>) -> Result<Self> {
        let number = |name| Ok::<_, Error>(variables.number(&[name])?.map_or(0, |it| it.value));
        let restarts = RestartCount {
            agent: number("GROUP_RANK")?,
            count: number("TORCHELASTIC_RESTART_COUNT")?,
        };
        // The file is `attempt_N/LOCAL_RANK/error.json`.
        let error_file = variables.path("TORCHELASTIC_ERROR_FILE");
        let log_folder = error_file
            .and_then(|file| Some(file.parent()?.parent()?.to_owned()))
            .filter(|folder| folder.ends_with(folder_name(restarts.count)));
        Ok(Self {
            restarts,
            log_folder,
        })
    }

    /// Fails if this process's agent has started a later attempt.
    pub(super) fn check_current(&self) -> Result<()> {
        let Some(folder) = &self.log_folder else {
            return Ok(());
        };
        let next = folder.with_file_name(folder_name(self.restarts.count + 1));
        if next.exists() || is_newer_than_process(folder) == Some(true) {
            return Err(earlier_attempt("its agent has started new workers since"));
        }
        Ok(())
    }
}

/// The error of a process that torchrun has replaced.
pub(super) fn earlier_attempt(evidence: impl fmt::Display) -> Error {
    let message = format!(
        "this process belongs to an earlier attempt of the torchrun job ({evidence}), and must exit"
    );
    Error::new(ErrorKind::Refused, message)
}

fn folder_name(count: usize) -> String {
    format!("attempt_{count}")
}

/// Whether `folder` was created after this process started. `None` if that cannot be known.
fn is_newer_than_process(folder: &Path) -> Option<bool> {
    // Ages are compared only once, so that a later step of the wall clock changes nothing.
    static KNOWN_OLDER: Mutex<BTreeMap<PathBuf, SystemTime>> = Mutex::new(BTreeMap::new());
    let created = fs::metadata(folder).ok()?.created().ok()?;
    let mut known_older = KNOWN_OLDER.lock();
    if let Some(&original) = known_older.get(folder) {
        return Some(created != original);
    }
    // A network file system has its own clock, which a new file shows. The process's age is read
    // first, so that a delay between the two makes the folder look older.
    let process_age = process_age()?;
    let probe = tempfile::tempfile_in(folder).ok()?;
    let now = probe.metadata().ok()?.modified().ok()?;
    if now.duration_since(created).ok()? + CLOCK_TOLERANCE < process_age {
        return Some(true);
    }
    known_older.insert(folder.to_owned(), created);
    Some(false)
}

fn process_age() -> Option<Duration> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // The start time is field 22. Field 2 is the name in parentheses, which may contain spaces.
    let (_, from_field_3) = stat.rsplit_once(')')?;
    let ticks: u64 = from_field_3.split_whitespace().nth(22 - 3)?.parse().ok()?;
    // Sandboxes and emulators that do not know the start time give 0.
    if ticks == 0 {
        return None;
    }
    let started = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    since_boot.checked_sub(started)
}
