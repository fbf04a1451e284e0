//! Random programs, against a reference that keeps the whole set of what each party has seen.

use std::collections::{BTreeSet, HashMap};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{Script, X};

/// Who may know that an access is over. Stream 0 is the host.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Party {
    Stream(u32, u32),
    Event(u32, u32),
    Token(u32),
}

#[derive(Default)]
struct Reference {
    seen: HashMap<Party, BTreeSet<usize>>,
    /// Owner, byte and whether it is written.
    accesses: Vec<(u32, u64, bool)>,
    /// Earlier and later access.
    races: BTreeSet<(usize, usize)>,
}

impl Reference {
    fn tell(&mut self, from: Party, to: Party) {
        let news = self.seen.entry(from).or_default().clone();
        self.seen.entry(to).or_default().extend(news);
    }

    fn access(&mut self, by: Party, owner: u32, byte: u64, writes: bool) {
        let (seen, number) = (self.seen.entry(by).or_default(), self.accesses.len());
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
type Dice = (u8, u32, u32, u32, u64, bool);

fn play(rolls: &[Dice]) -> (Script, Reference) {
    let (mut script, mut truth) = (Script::new(2), Reference::default());
    for (rank, kind) in [(0, "signal"), (1, "signal"), (0, "await"), (1, "await")] {
        script.put(rank, kind, json!({"token": "start"}));
    }
    for &(kind, rank, id, mark, byte, writes) in rolls {
        let (host, stream) = (Party::Stream(rank, 0), Party::Stream(rank, id));
        let (event, token) = (Party::Event(rank, mark), Party::Token(mark));
        // An access is called by its number, so that no two findings are merged.
        let (call, how) = (
            truth.accesses.len().to_string(),
            if writes { "writes" } else { "reads" },
        );
        let span = [[X + byte, 1]];
        if kind < 8 {
            truth.tell(host, stream);
        }
        match kind {
            0 | 1 => {
                script.put(rank, "work", json!({"call": call, "stream": id, how: span}));
                truth.access(stream, rank, byte, writes);
            }
            2 => {
                let peers = json!({"remote": {"peer": 1 - rank, how: span}});
                script.put(
                    rank,
                    "work",
                    json!({"call": call, "stream": id, "member": [7, rank, 2], "peers": peers}),
                );
                truth.access(stream, 1 - rank, byte, writes);
            }
            3 | 4 => {
                script.put(rank, "record", json!({"stream": id, "event": mark}));
                truth.seen.remove(&event);
                truth.tell(stream, event);
            }
            5 | 6 => {
                script.put(rank, "wait", json!({"stream": id, "event": mark}));
                truth.tell(event, stream);
            }
            7 => {
                let other = Party::Stream(1 - rank, mark + 1);
                script.barrier(rank, id);
                script.barrier(1 - rank, mark + 1);
                truth.tell(Party::Stream(1 - rank, 0), other);
                truth.tell(other, stream);
                truth.tell(stream, other);
            }
            8 => {
                script.put(rank, "copy", json!({"call": call, how: span}));
                truth.access(host, rank, byte, writes);
            }
            9 | 10 => {
                script.sync(rank, id);
                truth.tell(stream, host);
            }
            11 => {
                script.put(rank, "sync", json!({"event": mark}));
                truth.tell(event, host);
            }
            12 => {
                script.put(rank, "signal", json!({"token": mark.to_string()}));
                truth.tell(host, token);
            }
            _ => {
                script.put(rank, "await", json!({"token": mark.to_string()}));
                truth.tell(token, host);
            }
        }
    }
    (script, truth)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 250,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_race_is_missed_or_invented(
        rolls in prop::collection::vec((0..14u8, 0..2u32, 1..3u32, 0..2u32, 0..2u64, any::<bool>()), 0..60),
    ) {
        let (script, truth) = play(&rolls);
        let report = script.check();
        let found: BTreeSet<(usize, usize)> = report.findings.iter().map(|finding| {
            let [a, b]: [usize; 2] = [0, 1].map(|it| finding.witness[it].task.parse().unwrap());
            (a.min(b), a.max(b))
        }).collect();
        prop_assert!(found.is_subset(&truth.races), "{report}");
        // A later access of the same stream may stand in for one of the two.
        for &(a, b) in &truth.races {
            let shown = |&(x, y): &(usize, usize)| [(x, y), (y, x)].iter().any(|&(x, y)| x == b && y >= a || x == a && y >= b);
            prop_assert!(found.iter().any(shown), "missed {a} and {b}: {report}");
        }
    }
}
