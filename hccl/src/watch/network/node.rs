//! The thread that watches for one rank: it compares the rank's calls with its peers' claims, and
//! passes notices on.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::{Arc, mpsc::Receiver},
    time::Duration,
};

use acl::internal::Deadline;
use hccl_records::{Entry, FindingKind, Record, find_certain};

use super::{
    Event, Shared,
    gather::Rounds,
    messages::{Message, Notice, NoticeKey},
    overlay::{Input, Overlay},
};
use crate::{
    Device,
    watch::{REPEATS, TICK, Watched, excerpt, verdict},
};

/// How long a rank that leaves tries to get its goodbye out to a peer that does not read.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// For how many ticks a rank that has found a difference waits for the peer's more exact account.
const PATIENCE: u32 = 2;
/// Far more than are ever on their way at once, so none is passed on twice.
const MAX_KNOWN_NOTICES: usize = 1 << 16;
/// The most groups that a goodbye lists.
const MAX_MADE: usize = 64;

pub(super) struct Node {
    pub(super) rank: usize,
    pub(super) job: u64,
    pub(super) device: Device,
    pub(super) overlay: Overlay,
    pub(super) shared: Arc<Shared>,
    pub(super) rounds: Rounds,
    /// By group and rank, the last record from each peer in a group of this rank's.
    pub(super) heard: HashMap<(u64, usize), Record>,
    /// The latest notices, for a peer that connects later.
    pub(super) notices: VecDeque<Notice>,
    /// What has been passed on, and the same with the oldest first.
    known_notices: HashSet<NoticeKey>,
    notice_order: VecDeque<NoticeKey>,
    /// The ids of the groups that this rank has made, up to one more than [`MAX_MADE`].
    made: Vec<u64>,
    /// The notices of other ranks' leaving that wait for the next tick, each with the peers that
    /// are known to have it. At the end of a job, most then need not be passed on at all.
    delayed: Vec<(Notice, Vec<usize>)>,
    groups: Vec<OwnGroup>,
}

struct OwnGroup {
    watched: Watched,
    /// That of its record at the last tick.
    version: Option<u64>,
    /// For how many more ticks its claims are sent.
    repeats: u32,
    /// Whether a peer's record has come since the last comparison.
    has_news: bool,
    /// In how many comparisons a peer's calls have differed.
    differences: u32,
}

impl OwnGroup {
    /// Whether this rank's calls differ from those of `peer`, whatever the other ranks' are.
    fn differs_from(&self, peer: &Record) -> bool {
        let own = self.watched.member.record().map(excerpt::settled);
        let findings = find_certain(&Vec::from_iter(own.into_iter().chain([peer.clone()])));
        findings.iter().any(|it| it.kind == FindingKind::Mismatch)
    }
}

impl Node {
    pub(super) fn new(
        rank: usize,
        job: u64,
        device: Device,
        overlay: Overlay,
        shared: Arc<Shared>,
    ) -> Self {
        Self {
            rank,
            job,
            device,
            rounds: Rounds::new(overlay.size()),
            overlay,
            shared,
            heard: HashMap::new(),
            notices: VecDeque::new(),
            known_notices: HashSet::new(),
            notice_order: VecDeque::new(),
            made: Vec::new(),
            delayed: Vec::new(),
            groups: Vec::new(),
        }
    }

    /// Runs until the rank has left its last group, or the process exits.
    pub(super) fn run(mut self, events: &Receiver<Event>) {
        let mut tick = Deadline::after(TICK);
        while events.try_iter().all(|event| self.on_event(event)) {
            if tick.passed() {
                tick = Deadline::after(TICK);
                self.send_delayed();
                (0..self.groups.len()).for_each(|index| self.on_tick(index));
            }
            self.advance_round();
            let is_idle = self.is_idle();
            let timeout = if is_idle {
                Duration::MAX
            } else {
                tick.remaining()
            };
            for input in self.overlay.wait(timeout) {
                self.on_input(input);
            }
            if is_idle {
                tick = Deadline::after(TICK);
            }
            if self.overlay.is_connected() {
                self.shared.set_connected();
            }
        }
        let made = (self.made.len() <= MAX_MADE).then(|| self.made.clone());
        self.announce(self.rank, Notice::Goodbye(self.rank, made));
        self.overlay.flush(Deadline::after(GOODBYE_TIMEOUT));
    }

    fn send_delayed(&mut self) {
        for (notice, informed) in std::mem::take(&mut self.delayed) {
            self.overlay
                .queue_where(|peer| !informed.contains(&peer), &Message::Notice(notice));
        }
        self.overlay.send_queued();
    }

    /// Whether a tick would have nothing to do.
    fn is_idle(&self) -> bool {
        let is_idle = |group: &OwnGroup| {
            group.repeats == 0 && !group.has_news && group.version == group.watched.member.version()
        };
        self.groups.iter().all(is_idle) && self.delayed.is_empty() && !self.rounds.is_running()
    }

    /// Returns whether to go on.
    fn on_event(&mut self, event: Event) -> bool {
        match event {
            Event::Add(watched) => {
                if self.made.len() <= MAX_MADE {
                    self.made.push(watched.group.id);
                }
                self.groups.push(OwnGroup {
                    watched,
                    version: None,
                    repeats: 0,
                    has_news: true,
                    differences: 0,
                });
                // What has happened before this rank has made the group holds for it too.
                Vec::from(self.notices.clone())
                    .iter()
                    .for_each(|it| self.apply(it));
            }
            Event::Ask => self.rounds.is_wanted = true,
            Event::Failed => verdict::dump_closed(self.heard.values()),
            Event::Close(record) => {
                self.close(*record);
                return !self.groups.is_empty();
            }
            Event::Exit => {
                for member in Vec::from_iter(self.groups.iter().map(|it| it.watched.member.clone()))
                {
                    let Some(mut record) = member.record() else {
                        continue;
                    };
                    record.is_closed = true;
                    // The program may have waited for that work through the stream's own library.
                    if member.has_used_foreign_stream() && record.failure.is_none() {
                        record
                            .entries
                            .iter_mut()
                            .for_each(|it| it.is_finished = true);
                    }
                    self.close(record);
                }
                return false;
            }
        }
        true
    }

    fn close(&mut self, record: Record) {
        self.groups.retain(|it| !it.watched.is_of(&record));
        self.heard.retain(|&(group, _), _| group != record.group);
        self.send_claims(&Record {
            is_closed: false,
            ..record.clone()
        });
        self.announce(self.rank, Notice::Closed(excerpt::last_record(record)));
    }

    fn on_input(&mut self, input: Input) {
        match input {
            Input::Linked(peer) => {
                let record = self
                    .groups
                    .first()
                    .and_then(|it| it.watched.member.record());
                let hello = Message::Hello(record.map(excerpt::settled).map(excerpt::last_record));
                self.overlay.send_where(|it| it == peer, &hello);
                for notice in &self.notices {
                    self.overlay.send(peer, &Message::Notice(notice.clone()));
                }
            }
            Input::Died(rank) => {
                let heard = self
                    .heard
                    .values()
                    .filter(|it| it.job_rank(it.rank) == rank);
                let records = heard.cloned().map(excerpt::last_record).collect();
                self.announce(self.rank, Notice::Died(rank, records));
            }
            Input::Message(from, message) => self.on_message(from, *message),
        }
    }

    fn on_message(&mut self, from: usize, message: Message) {
        match message {
            Message::Hello(record) => record.into_iter().for_each(|it| self.hear(it)),
            Message::Claim { to, .. } if to != self.rank => self.overlay.route(to, &message),
            Message::Claim {
                record, is_whole, ..
            } => {
                let index = self
                    .groups
                    .iter()
                    .position(|it| it.watched.group.id == record.group);
                let exact =
                    index.filter(|&index| is_whole && self.groups[index].differs_from(&record));
                self.hear(record);
                if let Some(index) = exact {
                    self.groups[index].differences = PATIENCE;
                    self.compare_group(index);
                }
            }
            Message::Notice(notice) => self.announce(from, notice),
            Message::Query(round) => self.on_query(from, round),
            Message::Answer {
                round,
                from,
                records,
            } => self.on_answer(round, from, records),
            Message::Verdict(round, findings) => self.on_verdict(from, round, findings),
        }
    }

    /// Keeps a peer's record, if this rank is in its group or may yet make it.
    fn hear(&mut self, record: Record) {
        let Some(own) = (0..record.size).find(|&rank| record.job_rank(rank) == self.rank) else {
            return;
        };
        let has_left = |rank| {
            self.known_notices
                .contains(&NoticeKey::Closed(record.group, rank))
        };
        // A claim can take a longer way than the notice that follows it.
        if own == record.rank || has_left(own) || (has_left(record.rank) && !record.is_closed) {
            return;
        }
        for group in &mut self.groups {
            group.has_news |= group.watched.group.id == record.group;
        }
        let key = (record.group, record.rank);
        let mut record = record;
        // The last claim of a rank that has left may not have been compared yet.
        if let Some(claim) = self.heard.remove(&key).filter(|_| record.is_closed) {
            let is_other = |old: &_| !record.entries.iter().any(|new| is_same_call(old, new));
            let is_settled = |old: &Entry| old.is_finished && is_other(old);
            let earlier = Vec::from_iter(claim.entries.into_iter().filter(is_settled));
            record.entries.splice(..0, earlier);
        }
        self.heard.insert(key, record);
    }

    fn on_tick(&mut self, index: usize) {
        let group = &mut self.groups[index];
        let version = group.watched.member.version();
        if std::mem::replace(&mut group.version, version) != version {
            group.repeats = REPEATS;
        } else {
            group.watched.member.wake_on_call();
        }
        let has_changed = group.repeats > 0;
        group.repeats = group.repeats.saturating_sub(1);
        if (has_changed || group.has_news)
            && let Some(own) = self.compare_group(index)
            && has_changed
        {
            self.send_claims(&own);
        }
    }

    fn send_claims(&mut self, record: &Record) {
        for (peer, claim) in excerpt::claims(record) {
            self.send_claim(record.job_rank(peer), claim, false);
        }
    }

    fn send_claim(&mut self, to: usize, record: Record, is_whole: bool) {
        if to < self.overlay.size() && !self.overlay.is_gone(to) {
            self.overlay.route(
                to,
                &Message::Claim {
                    to,
                    record,
                    is_whole,
                },
            );
        }
    }

    /// Compares the rank's record of a group with what it has heard, and gives that record.
    fn compare_group(&mut self, index: usize) -> Option<Record> {
        let group = &mut self.groups[index];
        group.has_news = false;
        let watched = group.watched.clone();
        let mut records = vec![excerpt::settled(watched.member.record()?)];
        let heard = self
            .heard
            .values()
            .filter(|it| it.group == watched.group.id);
        records.extend(heard.cloned());
        for finding in find_certain(&records) {
            let group = &mut self.groups[index];
            match finding.kind {
                FindingKind::Mismatch if group.differences >= PATIENCE => {
                    self.announce(self.rank, Notice::Mismatch(finding));
                }
                // A claim holds only the last call. With this rank's whole record, the peer can
                // find the first that differs.
                FindingKind::Mismatch => {
                    group.differences += 1;
                    group.has_news = true;
                    let is_first = group.differences == 1;
                    // A site stands for all the ranks of its side, which may be this rank's.
                    for site in finding.sites.iter().filter(|it| is_first && it.record != 0) {
                        let peer = &records[site.record];
                        self.send_claim(peer.job_rank(peer.rank), records[0].clone(), true);
                    }
                }
                _ => verdict::apply(&watched, &finding),
            }
        }
        Some(records.swap_remove(0))
    }

    /// Passes a notice from the rank `from` on, and acts on it, unless it is known.
    fn announce(&mut self, from: usize, notice: Notice) {
        let key = notice.key();
        if self.known_notices.contains(&key) {
            let delayed = self.delayed.iter_mut().find(|(it, _)| it.key() == key);
            return delayed
                .into_iter()
                .for_each(|(_, informed)| informed.push(from));
        }
        self.known_notices.insert(key.clone());
        self.notice_order.push_back(key);
        if self.notice_order.len() > MAX_KNOWN_NOTICES
            && let Some(oldest) = self.notice_order.pop_front()
        {
            self.known_notices.remove(&oldest);
        }
        if from != self.rank && matches!(notice, Notice::Closed(_) | Notice::Goodbye(..)) {
            self.delayed.push((notice.clone(), vec![from]));
        } else {
            // A rank that has left a group before it died fails only its other groups.
            self.send_delayed();
            self.overlay
                .send_where(|peer| peer != from, &Message::Notice(notice.clone()));
        }
        self.apply(&notice);
        if self.notices.len() >= 2 * self.overlay.size() + 64 {
            self.notices.pop_front();
        }
        self.notices.push_back(notice);
    }

    fn apply(&mut self, notice: &Notice) {
        match notice {
            Notice::Closed(record) => self.hear(record.clone()),
            Notice::Goodbye(rank, made) => {
                self.overlay.set_gone(*rank);
                let never_made = |it: &&OwnGroup| {
                    made.as_ref()
                        .is_some_and(|made| !made.contains(&it.watched.group.id))
                };
                let groups = self.groups.iter().filter(never_made);
                let absent = groups.filter_map(|it| it.watched.record_of_absent(*rank));
                Vec::from_iter(absent)
                    .into_iter()
                    .for_each(|it| self.hear(it));
            }
            Notice::Died(rank, records) => {
                self.overlay.set_gone(*rank);
                self.groups
                    .iter()
                    .for_each(|it| self.lose_peer(&it.watched, *rank, records));
            }
            Notice::Mismatch(finding) => {
                self.groups
                    .iter()
                    .for_each(|it| verdict::apply(&it.watched, finding));
            }
        }
    }

    /// Fails a group in which the job's rank `dead` still was.
    fn lose_peer(&self, watched: &Watched, dead: usize, last_heard: &[Record]) {
        let group = &watched.group;
        let has_left = |rank| {
            self.heard
                .get(&(group.id, rank))
                .is_some_and(|it| it.is_closed)
        };
        if let Some(rank) = watched.rank_of(dead).filter(|&rank| !has_left(rank)) {
            let heard = last_heard.iter().chain(self.heard.get(&(group.id, rank)));
            let latest = heard
                .filter(|it| it.group == group.id)
                .max_by_key(|it| it.time_ms);
            verdict::lose_peer(watched, rank, latest);
        }
    }
}

fn is_same_call(a: &Entry, b: &Entry) -> bool {
    (a.stream, a.order) == (b.stream, b.order)
}
