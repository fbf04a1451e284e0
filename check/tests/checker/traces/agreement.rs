//! Random programs, against a reference that keeps the whole set of accesses that each stream,
//! event and token is ordered after.

use std::collections::{BTreeSet, HashMap};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{Script, X};

/// What can be ordered after an access. Stream 0 is the host.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Observer {
    Stream(u32, u32),
    Event(u32, u32),
    Token(u32),
    /// A library that waits for itself on a rank.
    Library(u32),
    /// The end of a rank's last collective.
    Communicator(u32),
}

#[derive(Default)]
struct Reference {
    seen: HashMap<Observer, BTreeSet<usize>>,
    /// Owner, byte and whether it is written.
    accesses: Vec<(u32, u64, bool)>,
    /// By rank, the number that stands for its last collective in the sets of `seen`.
    last_collective: HashMap<u32, usize>,
    /// Earlier and later access.
    races: BTreeSet<(usize, usize)>,
}

impl Reference {
    fn propagate(&mut self, from: Observer, to: Observer) {
        let seen = self.seen.entry(from).or_default().clone();
        self.seen.entry(to).or_default().extend(seen);
    }

    /// A library that has waited for a rank's last collective leaves out the event behind it.
    fn begin_collective(&mut self, rank: u32, stream: Observer) {
        let seen = self.seen.entry(Observer::Library(rank)).or_default();
        let last = self.last_collective.get(&rank);
        if last.is_some_and(|last| seen.contains(last)) {
            self.propagate(Observer::Communicator(rank), stream);
        }
    }

    fn end_collective(&mut self, rank: u32, stream: Observer) {
        self.last_collective.insert(rank, self.accesses.len());
        self.access(stream, rank, u64::MAX, false);
        self.seen.remove(&Observer::Communicator(rank));
        self.propagate(stream, Observer::Communicator(rank));
    }

    fn access(&mut self, by: Observer, owner: u32, byte: u64, writes: bool) {
        let seen = self.seen.entry(by).or_default();
        let number = self.accesses.len();
        for (earlier, other) in self.accesses.iter().enumerate() {
            if (other.0, other.1) == (owner, byte)
                && (writes || other.2)
                && !seen.contains(&earlier)
            {
                self.races.insert((earlier, number));
            }
        }
        seen.insert(number);
        self.accesses.push((owner, byte, writes));
    }
}

/// A kind, a rank, a stream, an event or token, a byte, and whether it is written.
type RandomOp = (u8, u32, u32, u32, u64, bool);

fn random_ops() -> impl Strategy<Value = Vec<RandomOp>> {
    let op = (0..17u8, 0..2u32, 1..3u32, 0..2u32, 0..2u64, any::<bool>());
    prop::collection::vec(op, 0..60)
}

fn build_trace(ops: &[RandomOp]) -> (Script, Reference) {
    let mut script = Script::new(2);
    let mut reference = Reference::default();
    for (rank, kind) in [(0, "signal"), (1, "signal"), (0, "await"), (1, "await")] {
        script.add(rank, kind, json!({"token": "start"}));
    }
    for &(kind, rank, id, token_id, byte, writes) in ops {
        let host = Observer::Stream(rank, 0);
        let stream = Observer::Stream(rank, id);
        let event = Observer::Event(rank, token_id);
        let token = Observer::Token(token_id);
        // Each access has its number as its call's name, so that no two findings are merged.
        let call = reference.accesses.len().to_string();
        let how = if writes { "writes" } else { "reads" };
        let span = [[X + byte, 1]];
        if kind < 8 {
            reference.propagate(host, stream);
        }
        match kind {
            0 | 1 => {
                script.add(rank, "work", json!({"call": call, "stream": id, how: span}));
                reference.access(stream, rank, byte, writes);
            }
            2 => {
                let peers = json!({"remote": {"peer": 1 - rank, how: span}});
                script.add(
                    rank,
                    "work",
                    json!({"call": call, "stream": id, "member": [7, rank, 2], "peers": peers}),
                );
                reference.access(stream, 1 - rank, byte, writes);
            }
            3 | 4 => {
                script.add(rank, "record", json!({"stream": id, "event": token_id}));
                reference.seen.remove(&event);
                reference.propagate(stream, event);
            }
            5 | 6 => {
                script.add(rank, "wait", json!({"stream": id, "event": token_id}));
                reference.propagate(event, stream);
            }
            7 => {
                let other = Observer::Stream(1 - rank, token_id + 1);
                script.barrier(rank, id);
                script.barrier(1 - rank, token_id + 1);
                reference.propagate(Observer::Stream(1 - rank, 0), other);
                reference.begin_collective(rank, stream);
                reference.begin_collective(1 - rank, other);
                reference.propagate(other, stream);
                reference.propagate(stream, other);
                reference.end_collective(rank, stream);
                reference.end_collective(1 - rank, other);
            }
            8 => {
                script.add(rank, "copy", json!({"call": call, how: span}));
                reference.access(host, rank, byte, writes);
            }
            9 | 10 => {
                script.sync(rank, id);
                reference.propagate(stream, host);
            }
            11 => {
                script.add(rank, "sync", json!({"event": token_id}));
                reference.propagate(event, host);
            }
            12 => {
                script.add(rank, "signal", json!({"token": token_id.to_string()}));
                reference.propagate(host, token);
            }
            13 => {
                script.add(rank, "sync", json!({"stream": id, "internal": true}));
                reference.propagate(stream, Observer::Library(rank));
            }
            14 => {
                let fields = json!({"token": token_id.to_string(), "internal": true});
                script.add(rank, "signal", fields);
                reference.propagate(Observer::Library(rank), token);
            }
            15 => {
                let fields = json!({"stream": id, "call": "aclrtStreamQuery"});
                script.add(rank, "sync", fields);
                reference.propagate(stream, host);
            }
            _ => {
                script.add(rank, "await", json!({"token": token_id.to_string()}));
                reference.propagate(token, host);
            }
        }
    }
    (script, reference)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 250,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_race_is_missed_or_invented(ops in random_ops()) {
        let (script, reference) = build_trace(&ops);
        let report = script.check();
        let found: BTreeSet<(usize, usize)> = report.findings.iter().map(|finding| {
            let [a, b]: [usize; 2] = [0, 1].map(|it| finding.witness[it].task.parse().unwrap());
            (a.min(b), a.max(b))
        }).collect();
        prop_assert!(found.is_subset(&reference.races), "{report}");
        prop_assert!(report.notes.is_empty(), "{report}");
        // The checker may name a later access of the same stream instead of one of the two.
        for &(a, b) in &reference.races {
            let covers = |x: usize, y: usize| x == b && y >= a || x == a && y >= b;
            let shown = |&(x, y): &(usize, usize)| covers(x, y) || covers(y, x);
            prop_assert!(found.iter().any(shown), "missed {a} and {b}: {report}");
        }
    }
}
