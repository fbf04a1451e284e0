//! The ranks of a job watch each other, so that an error can name the rank and the call behind it.
//!
//! Each communicator keeps a record of its calls (`acl`'s recorder), and `hccl-records` compares
//! records. This module brings them together:
//!
//! | Part | Job |
//! |---|---|
//! | `threads` | the ranks of one `spawn`, which read each other's records directly |
//! | `network` | one rank of a job of processes, with a side channel to some of the others |
//! | `excerpt` | cuts a record down to what one comparison needs |
//! | `verdict` | turns findings into errors |
//!
//! Only what no waiting can change fails a rank before its deadline: a dead process, calls that
//! differ, and a rank that has left without its part. Silence never does.

mod excerpt;
mod network;
mod threads;
mod verdict;

use std::{
    fmt,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use acl::internal::{CommState, Group, Member, Watcher};
use hccl_records::{Finding, Record, VERSION};
pub(crate) use network::PROTOCOL;

use crate::{Device, Launch, Result, bootstrap::Contacts};

/// How often the records are looked at, while they change. An idle job wakes no thread.
const TICK: Duration = Duration::from_millis(250);
/// For how many ticks a change is looked at again. It covers a first call, which counts only after
/// a while, and a message that was sent before the side channel was up.
const REPEATS: u32 = 7;
/// How long the ranks of a job with a rank table wait for each other's addresses.
const CONTACTS_TIMEOUT: Duration = Duration::from_secs(5);

/// The watch over one job: a group, and the groups that are made from it.
#[derive(Clone)]
pub struct Watch(Arc<dyn Job>);

/// How the records of a job's ranks come together.
trait Job: Send + Sync {
    fn add(&self, watched: Watched);

    /// What a comparison at `since` or later has found. `None` if no other rank can be asked.
    fn poll_findings(&self, since: Instant) -> Poll<Option<Arc<[Finding]>>>;

    /// A rank has made a call, after a time with none.
    fn wake(&self);

    fn on_failure(&self);

    fn on_close(&self, record: Record);
}

/// One rank's end of a group of the job.
#[derive(Clone)]
struct Watched {
    member: Member,
    device: Device,
    group: Group,
    rank: usize,
}

impl Watched {
    fn is_affected_by(&self, finding: &Finding) -> bool {
        finding.affected.contains(&(self.group.id, self.rank))
    }

    /// The number in this group of a rank of the job.
    fn rank_of(&self, in_job: usize) -> Option<usize> {
        match &self.group.job_ranks[..] {
            [] => Some(in_job),
            ranks => ranks.iter().position(|&rank| rank == in_job),
        }
    }

    /// The record that stands for a rank which has left the job without making this group.
    fn record_of_absent(&self, in_job: usize) -> Option<Record> {
        let group = &self.group;
        Some(Record {
            version: VERSION,
            job: group.job,
            group: group.id,
            name: group.name.clone(),
            library: group.library,
            rank: self.rank_of(in_job)?,
            size: group.size,
            job_ranks: group.job_ranks.clone(),
            is_closed: true,
            ..Record::default()
        })
    }

    fn is_of(&self, record: &Record) -> bool {
        (self.group.id, self.rank) == (record.group, record.rank)
    }
}

impl Watch {
    /// For the `size` ranks of a `spawn`, each of which must be [added](Self::add).
    pub fn of_threads(size: usize) -> Option<Self> {
        Self::start(size, || Ok(threads::start()?))
    }

    /// For a group of all ranks of `launch` that has just been made, and is added here. All ranks
    /// must call it.
    pub fn after_launch(launch: &Launch, first: &CommState) -> Option<Self> {
        let contacts = || launch.exchange_contacts(CONTACTS_TIMEOUT);
        Self::start(launch.size(), || Ok(network::start(contacts()?, first)?))
            .inspect(|watch| watch.add(first))
    }

    /// For a group whose ranks have exchanged `contacts`. It is added here.
    pub(crate) fn over_network(contacts: Contacts, first: &CommState) -> Option<Self> {
        Self::start(first.group().size, || Ok(network::start(contacts, first)?))
            .inspect(|watch| watch.add(first))
    }

    /// A watch that cannot start never fails the job.
    fn start(size: usize, start: impl FnOnce() -> Result<Arc<dyn Job>>) -> Option<Self> {
        let log = |error: &_| tracing::warn!("the ranks will not watch each other: {error}");
        (size > 1).then(start)?.inspect_err(log).ok().map(Self)
    }

    /// Watches one more group of the job.
    pub fn add(&self, state: &CommState) {
        let watched = Watched {
            member: state.member(),
            device: state.device(),
            group: state.group().clone(),
            rank: state.rank(),
        };
        self.0.add(watched.clone());
        state.set_watcher(GroupWatcher {
            job: self.0.clone(),
            watched,
        });
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}

struct GroupWatcher {
    job: Arc<dyn Job>,
    watched: Watched,
}

impl Watcher for GroupWatcher {
    fn poll_explanation(&self, since: Instant) -> Poll<Option<String>> {
        let explain =
            |findings: Option<Arc<[_]>>| verdict::explain(&self.watched, findings.as_deref());
        self.job.poll_findings(since).map(explain)
    }

    fn wake(&self) {
        self.job.wake();
    }

    fn on_failure(&self) {
        self.job.on_failure();
    }

    fn on_close(&self, record: Record) {
        self.job.on_close(record);
    }
}
