//! A round in which one rank collects the records of all, and tells all what it has found.
//!
//! The query goes to every rank, and each answers the peer from which it first had it. When several
//! ranks time out at once, the lowest leads, and the others take its verdict.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use acl::internal::dump;
use hccl_records::{Finding, Record, Source, diagnose};

use super::{
    messages::{Message, Notice, RoundId},
    node::Node,
};
use crate::watch::{excerpt, verdict};

/// How long after the last answer a rank of a job of `size` counts as silent. Many ranks may share
/// few CPUs.
fn answer_timeout(size: usize) -> Duration {
    Duration::from_millis(1000 + 10 * size.min(300) as u64)
}

/// The longest that a leader collects, and the longest that the others wait for it, as multiples of
/// [`answer_timeout`].
const LEAD_TIMEOUT: u32 = 3;
const ROUND_TIMEOUT: u32 = 5;

pub(super) struct Rounds {
    current: Option<Round>,
    /// For each rank, the number of its last query and of its last verdict that have come by.
    queries: Vec<u64>,
    verdicts: Vec<u64>,
    /// Whether a wait of this rank needs a verdict.
    pub(super) is_wanted: bool,
}

struct Round {
    id: RoundId,
    began: Instant,
    role: Role,
}

enum Role {
    Leader {
        records: Vec<Record>,
        answered: HashSet<usize>,
        last_answer: Instant,
    },
    /// The query came from this peer.
    Follower(usize),
}

impl Rounds {
    pub(super) fn is_running(&self) -> bool {
        self.current.is_some()
    }

    pub(super) fn new(size: usize) -> Self {
        Self {
            current: None,
            queries: vec![0; size],
            verdicts: vec![0; size],
            is_wanted: false,
        }
    }
}

/// Whether `id` is later than the last of its asker's in `numbers`, which it then becomes.
fn is_new(numbers: &mut [u64], id: RoundId) -> bool {
    let last = &mut numbers[id.asker];
    let is_later = id.number > *last;
    *last = id.number.max(*last);
    is_later
}

impl Node {
    /// Begins a round if one is wanted, and ends one that is over.
    pub(super) fn advance_round(&mut self) {
        let timeout = answer_timeout(self.overlay.size());
        let is_abandoned = |round: &mut Round| {
            matches!(round.role, Role::Follower(_))
                && round.began.elapsed() > timeout * ROUND_TIMEOUT
        };
        self.rounds.current.take_if(is_abandoned);
        if self.rounds.is_wanted && self.rounds.current.is_none() {
            self.lead();
        }
        let is_over = |round: &mut Round| {
            let Role::Leader {
                answered,
                last_answer,
                ..
            } = &round.role
            else {
                return false;
            };
            let is_done = |rank| answered.contains(&rank) || self.overlay.is_gone(rank);
            (0..self.overlay.size()).all(is_done)
                || last_answer.elapsed() > timeout
                || round.began.elapsed() > timeout * LEAD_TIMEOUT
        };
        if let Some(Round {
            id,
            role: Role::Leader { records, .. },
            ..
        }) = self.rounds.current.take_if(is_over)
        {
            let findings = self.compare(records);
            self.on_verdict(self.rank, id, findings);
        }
    }

    fn lead(&mut self) {
        let has_peers = |rank| rank != self.rank && !self.overlay.is_gone(rank);
        if !self.overlay.is_connected() && (0..self.overlay.size()).any(has_peers) {
            self.rounds.is_wanted = false;
            return self.shared.set_findings(None);
        }
        self.rounds.queries[self.rank] += 1;
        let id = RoundId {
            asker: self.rank,
            number: self.rounds.queries[self.rank],
        };
        self.overlay.send_where(|_| true, &Message::Query(id));
        let role = Role::Leader {
            records: self.answer(),
            answered: HashSet::from([self.rank]),
            last_answer: Instant::now(),
        };
        let began = Instant::now();
        self.rounds.current = Some(Round { id, began, role });
    }

    /// This rank's own records, and what it last heard of its neighbours, in case those are silent.
    fn answer(&self) -> Vec<Record> {
        let follows = |it: &Record| it.job_rank((it.rank + 1) % it.size) == self.rank;
        let precedes = |it: &Record| it.job_rank((it.rank + it.size - 1) % it.size) == self.rank;
        let heard = self
            .heard
            .values()
            .filter(|it| !it.is_closed && (follows(it) || precedes(it)));
        let stale = heard.map(|record| Record {
            is_stale: true,
            ..excerpt::last_record(record.clone())
        });
        let own = verdict::records_on(self.device).map(excerpt::window);
        own.chain(stale).collect()
    }

    pub(super) fn on_query(&mut self, from: usize, id: RoundId) {
        let goes_on = |round: &Round| round.id.asker < id.asker;
        if !is_new(&mut self.rounds.queries, id)
            || self.rounds.current.as_ref().is_some_and(goes_on)
        {
            return;
        }
        self.rounds.current = Some(Round {
            id,
            began: Instant::now(),
            role: Role::Follower(from),
        });
        self.overlay
            .send_where(|peer| peer != from, &Message::Query(id));
        // Some rank has timed out, so the records are written before this one fails or leaves.
        dump::device(self.device);
        self.on_answer(id, self.rank, self.answer());
    }

    pub(super) fn on_answer(&mut self, round: RoundId, from: usize, mut records: Vec<Record>) {
        match self
            .rounds
            .current
            .as_mut()
            .filter(|it| it.id == round)
            .map(|it| &mut it.role)
        {
            Some(Role::Leader {
                records: all,
                answered,
                last_answer,
            }) => {
                all.append(&mut records);
                answered.insert(from);
                *last_answer = Instant::now();
            }
            Some(Role::Follower(peer)) => {
                self.overlay.send(
                    *peer,
                    &Message::Answer {
                        round,
                        from,
                        records,
                    },
                );
            }
            None => {}
        }
    }

    fn compare(&self, mut records: Vec<Record>) -> Vec<Finding> {
        let announced = self.notices.iter().filter_map(|notice| match notice {
            Notice::Closed(record) => Some(record),
            _ => None,
        });
        let closed = self.heard.values().filter(|record| record.is_closed);
        records.extend(closed.chain(announced).cloned());
        records.sort_by_key(|record| (record.is_stale, std::cmp::Reverse(record.time_ms)));
        verdict::deduplicate(&mut records);
        diagnose(&records, Source::Live { job: self.job })
    }

    pub(super) fn on_verdict(&mut self, from: usize, id: RoundId, findings: Vec<Finding>) {
        if !is_new(&mut self.rounds.verdicts, id) {
            return;
        }
        self.rounds
            .current
            .take_if(|round| round.id.asker >= id.asker);
        self.rounds.is_wanted = false;
        self.shared.set_findings(Some(findings.as_slice().into()));
        self.overlay
            .send_where(|peer| peer != from, &Message::Verdict(id, findings));
    }
}
