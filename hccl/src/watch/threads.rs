//! The watch over the ranks of one `spawn`, which read each other's records directly.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    task::Poll,
    time::{Duration, Instant},
};

use acl::internal::{dump, spawn_named};
use hccl_records::{Finding, FindingKind, Record, Source, diagnose, find_certain};
use parking_lot::{Condvar, Mutex};

use super::{Job, REPEATS, TICK, Watched, excerpt, verdict};
use crate::{Device, Result};

/// One failure is often followed by one on every rank, and all records are written only once.
const DUMP_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Threads {
    ranks: Mutex<Ranks>,
    /// The last comparison, and when it began.
    findings: Mutex<Option<(Instant, Arc<[Finding]>)>>,
    dumped: Mutex<Option<Instant>>,
    wakeup: Arc<Wakeup>,
}

/// What the thread sleeps on. It does not keep the job alive.
#[derive(Default)]
struct Wakeup {
    reason: Mutex<Option<Reason>>,
    changed: Condvar,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    Changed,
    Dropped,
}

impl Wakeup {
    fn wake(&self, reason: Reason) {
        let mut current = self.reason.lock();
        *current = Some(reason).max(*current);
        self.changed.notify_one();
    }

    /// Sleeps for a tick, and before that until a change if `is_idle`. Returns whether to go on.
    fn sleep(&self, is_idle: bool) -> bool {
        let mut reason = self.reason.lock();
        self.changed
            .wait_while(&mut reason, |it| is_idle && it.is_none());
        let goes_on = |it: &mut Option<Reason>| *it != Some(Reason::Dropped);
        self.changed.wait_while_for(&mut reason, goes_on, TICK);
        reason.take() != Some(Reason::Dropped)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.wakeup.wake(Reason::Dropped);
    }
}

#[derive(Clone, Default)]
struct Ranks {
    open: Vec<Watched>,
    /// The last records of the ranks that have left a group which others still have, or may make.
    closed: Vec<Record>,
    /// How often a rank has joined or left.
    changes: u64,
}

pub(super) fn start() -> Result<Arc<Threads>> {
    let wakeup = Arc::<Wakeup>::default();
    let job = Arc::new(Threads {
        ranks: Mutex::default(),
        findings: Mutex::default(),
        dumped: Mutex::default(),
        wakeup: wakeup.clone(),
    });
    let weak = Arc::downgrade(&job);
    spawn_named("hccl-watch", move || watch(&weak, &wakeup))?;
    Ok(job)
}

fn watch(job: &Weak<Threads>, wakeup: &Wakeup) {
    let mut known = (0, 0);
    let mut repeats = 0;
    while wakeup.sleep(repeats == 0)
        && let Some(job) = job.upgrade()
    {
        let version = job.version();
        if std::mem::replace(&mut known, version) != version {
            repeats = REPEATS;
        } else {
            let open = job.ranks.lock().open.clone();
            open.iter().for_each(|it| it.member.wake_on_call());
        }
        if repeats > 0 {
            repeats -= 1;
            job.check();
        }
    }
}

/// Records for the ranks that have left the job without making a sub-group that others have.
fn records_of_absent(open: &[Watched], closed: &[Record]) -> Vec<Record> {
    let known = open.iter().map(|it| (it.group.id, it.rank));
    let mut known =
        HashSet::<_>::from_iter(known.chain(closed.iter().map(|it| (it.group, it.rank))));
    let mut groups = HashSet::new();
    let sub_groups = open
        .iter()
        .filter(|it| it.group.id != it.group.job && groups.insert(it.group.id));
    let gone = Vec::from_iter(
        closed
            .iter()
            .filter(|it| it.group == it.job)
            .map(|it| it.rank),
    );
    let absent =
        sub_groups.flat_map(|it| gone.iter().filter_map(|&rank| it.record_of_absent(rank)));
    absent
        .filter(|it| known.insert((it.group, it.rank)))
        .collect()
}

impl Threads {
    /// It changes when a rank makes a call or leaves.
    fn version(&self) -> (u64, u64) {
        let ranks = self.ranks.lock();
        let open = ranks.open.clone();
        let changes = ranks.changes;
        drop(ranks);
        let versions = open.iter().filter_map(|it| it.member.version());
        (versions.sum(), changes)
    }

    /// Fails the ranks for which waiting cannot help.
    fn check(&self) {
        let Ranks {
            open, mut closed, ..
        } = self.ranks.lock().clone();
        closed.extend(records_of_absent(&open, &closed));
        let compare = |cut: fn(Record) -> Record| {
            let records = open.iter().filter_map(|it| it.member.record());
            let mut records = Vec::from_iter(records.map(excerpt::settled).map(cut));
            records.extend(closed.iter().cloned());
            find_certain(&records)
        };
        let mut findings = compare(excerpt::window);
        // The first call that differs may be outside the windows.
        if findings.iter().any(|it| it.kind == FindingKind::Mismatch) {
            findings = compare(|record| record);
        }
        for finding in &findings {
            open.iter().for_each(|it| verdict::apply(it, finding));
        }
    }

    fn devices(&self) -> Vec<Device> {
        let mut known = HashSet::new();
        let ranks = self.ranks.lock();
        let devices = ranks.open.iter().map(|it| it.device);
        devices.filter(|it| known.insert(it.logical_id())).collect()
    }
}

impl Job for Threads {
    fn add(&self, watched: Watched) {
        let mut ranks = self.ranks.lock();
        ranks.open.push(watched);
        ranks.changes += 1;
        self.wake();
    }

    fn wake(&self) {
        self.wakeup.wake(Reason::Changed);
    }

    fn poll_findings(&self, since: Instant) -> Poll<Option<Arc<[Finding]>>> {
        let mut last = self.findings.lock();
        last.take_if(|(began, _)| *began < since);
        let (_, findings) = last.get_or_insert_with(|| {
            let began = Instant::now();
            let records = self.devices().into_iter().flat_map(verdict::records_on);
            let mut records = Vec::from_iter(records.map(excerpt::window));
            let ranks = self.ranks.lock().clone();
            records.extend(ranks.closed);
            verdict::deduplicate(&mut records);
            let job = ranks.open.first().map_or(0, |it| it.group.job);
            (began, diagnose(&records, Source::Live { job }).into())
        });
        Poll::Ready(Some(findings.clone()))
    }

    fn on_failure(&self) {
        let mut dumped = self.dumped.lock();
        if dumped.is_none_or(|at| at.elapsed() > DUMP_INTERVAL) {
            self.devices().into_iter().for_each(dump::device);
            verdict::dump_closed(&self.ranks.lock().closed);
            *dumped = Some(Instant::now());
        }
    }

    fn on_close(&self, record: Record) {
        let mut ranks = self.ranks.lock();
        ranks.changes += 1;
        ranks.open.retain(|it| !it.is_of(&record));
        let is_same = |other: &Record| other.group == record.group;
        if ranks.closed.iter().filter(|it| is_same(it)).count() + 1 == record.size {
            ranks.closed.retain(|other| !is_same(other));
        } else {
            ranks.closed.push(excerpt::window(record));
        }
        self.wake();
    }
}
