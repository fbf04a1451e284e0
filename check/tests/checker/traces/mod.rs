//! Traces written by hand, as the manual describes the format.

mod agreement;
mod files;
mod hazards;
mod ranks;

use hccl_check::{FindingKind, Options, Report, Trace};
use serde_json::{Value, json};

/// Each rank's buffers: 64 bytes each, the first written and the second not.
const X: u64 = 0x1000;
const Y: u64 = 0x2000;

/// A job whose ranks each have the buffers above and one communicator.
#[derive(Clone)]
struct Script {
    files: Vec<String>,
    ranks: u32,
    time: u64,
}

impl Script {
    /// A process for each rank.
    fn new(ranks: u32) -> Self {
        let header = |pid| {
            json!({
                "format": "hccl-mock-trace", "version": 1, "pid": pid, "program": "job", "t": 0,
            })
        };
        let files = (0..ranks).map(|pid| format!("{}\n", header(pid))).collect();
        let mut script = Self {
            files,
            ranks,
            time: 0,
        };
        for rank in 0..ranks {
            script.add(rank, "join", json!({"member": [7, rank, ranks]}));
            for address in [X, Y] {
                script.add(
                    rank,
                    "alloc",
                    json!({"span": [address, 64], "memory": "device"}),
                );
            }
            script.add(rank, "copy", json!({"writes": [[X, 64]]}));
        }
        script
    }

    /// Adds a record, and returns its line.
    fn add(&mut self, rank: u32, kind: &str, fields: Value) -> usize {
        self.time += 10;
        let mut record =
            json!({"t": self.time, "thread": 1, "device": rank, "kind": kind, "call": kind});
        for (name, value) in fields.as_object().unwrap() {
            record[name] = value.clone();
        }
        let file = &mut self.files[rank as usize];
        *file += &format!("{record}\n");
        file.lines().count()
    }

    /// Queues work on a stream that `reads` or `writes` all of a buffer.
    fn work(&mut self, rank: u32, stream: u32, how: &str, address: u64) -> usize {
        self.add(
            rank,
            "work",
            json!({"stream": stream, how: [[address, 64]]}),
        )
    }

    fn sync(&mut self, rank: u32, stream: u32) {
        self.add(rank, "sync", json!({"stream": stream}));
    }

    fn order(&mut self, rank: u32, first: u32, then: u32) {
        self.add(rank, "record", json!({"stream": first, "event": 9}));
        self.add(rank, "wait", json!({"stream": then, "event": 9}));
    }

    fn with_peers(&mut self, rank: u32, stream: u32, peers: Value) -> usize {
        let member = [7, rank, self.ranks];
        self.add(
            rank,
            "work",
            json!({"stream": stream, "member": member, "peers": peers}),
        )
    }

    fn barrier(&mut self, rank: u32, stream: u32) -> usize {
        self.with_peers(rank, stream, json!({"collective": {"terms": "barrier"}}))
    }

    fn messages(&mut self, rank: u32, sends: &[u32], recvs: &[u32]) -> usize {
        let [sends, recvs] = [sends, recvs].map(|peers| {
            peers
                .iter()
                .map(|peer| json!([peer, "4 fp32"]))
                .collect::<Value>()
        });
        self.with_peers(
            rank,
            1,
            json!({"messages": {"sends": sends, "recvs": recvs}}),
        )
    }

    fn put_to(&mut self, rank: u32, peer: u32, writes: Value) -> usize {
        self.with_peers(rank, 1, json!({"remote": {"peer": peer, "writes": writes}}))
    }

    fn trace(&self) -> hccl_check::Result<Trace> {
        let mut trace = Trace::default();
        for (rank, file) in self.files.iter().enumerate() {
            trace.add(&format!("{rank}.jsonl"), file.as_bytes())?;
        }
        Ok(trace)
    }

    fn check(&self) -> Report {
        let mut options = Options::default();
        options.timeline = true;
        self.trace().unwrap().check(&options).unwrap()
    }

    /// The kinds of findings after `more`.
    fn then(&self, more: impl FnOnce(&mut Script)) -> Vec<FindingKind> {
        let mut script = self.clone();
        more(&mut script);
        crate::kinds(&script.check())
    }
}
