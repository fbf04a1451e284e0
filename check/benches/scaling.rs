//! Time and peak memory of reading and checking a dump or a trace, at three sizes of each.
//!
//! `cargo bench -p hccl-check --bench scaling`. Each measurement is a fresh process. The sizes take
//! turns, and the median of seven counts.

#[path = "../tests/checker/algorithms.rs"]
mod algorithms;
#[path = "support/usage.rs"]
mod usage;

use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use algorithms::{Queues, assemble, halving_doubling, mesh, ring};
use hccl_check::{Collective, DumpFormat, Link, Options, Schedule, Trace};
use serde_json::json;

const ROUNDS: [u32; 3] = [1, 10, 100];

/// Prints the seconds and the peak KiB that checking `file` takes. A trace has no `collective`.
fn measure(file: &str, collective: Option<Collective>) {
    let start = Instant::now();
    let options = Options::default();
    let report = match collective {
        None => Trace::open(file).unwrap().check(&options),
        Some(_) => {
            let mut schedule = Schedule::read(fs::File::open(file).unwrap())
                .unwrap()
                .remove(0);
            schedule.collective = collective;
            schedule.check(&options)
        }
    };
    assert!(report.unwrap().is_sound());
    let seconds = start.elapsed().as_secs_f64();
    println!("[{seconds}, {}]", usage::peak_kib());
}

/// A file's text, its number of tasks or calls, and its collective.
type Input = (String, usize, Option<Collective>);

fn dump((queues, collective): (Queues, Collective)) -> Input {
    let schedule = assemble(&queues);
    (
        schedule.to_dump(DumpFormat::Classic),
        schedule.task_count(),
        Some(collective),
    )
}

/// Eight ranks that each fill a new buffer, reduce it, read it on a second stream and free it.
fn trace(rounds: u32) -> Input {
    let header =
        json!({"format": "hccl-mock-trace", "version": 1, "pid": 1, "program": "bench", "t": 0});
    let mut lines = vec![header.to_string()];
    for rank in (0..8).cycle().take(800 * rounds as usize) {
        let address = 4096 * (rank + 1);
        let first = 2 * rank;
        let second = 2 * rank + 1;
        let all = [[address, 4096]];
        let peers = json!({"collective": {"terms": "sum"}});
        for mut record in [
            json!({"kind": "alloc", "span": all[0], "memory": "device"}),
            json!({"kind": "copy", "writes": all}),
            json!({
                "kind": "work", "stream": first, "reads": all, "writes": all,
                "member": [1, rank, 8], "peers": peers,
            }),
            json!({"kind": "record", "stream": first, "event": rank}),
            json!({"kind": "wait", "stream": second, "event": rank}),
            json!({"kind": "work", "stream": second, "reads": all}),
            json!({"kind": "sync", "stream": second}),
            json!({"kind": "free", "address": address}),
        ] {
            record["t"] = lines.len().into();
            record["thread"] = rank.into();
            record["device"] = rank.into();
            lines.push(record.to_string());
        }
    }
    (lines.join("\n"), lines.len() - 1, None)
}

fn main() {
    let args: Vec<String> = env::args().collect();
    if let [_, mode, file, collective] = &args[..]
        && mode == "measure"
    {
        return measure(file, serde_json::from_str(collective).unwrap());
    }
    let file = |rounds| format!("{}/scaling-{rounds}.txt", env!("CARGO_TARGET_TMPDIR"));
    println!(
        "{:<28}{:>10}{:>10}{:>10}  growth in time, memory",
        "input", "steps", "ms", "MiB"
    );
    let cases: [(&str, &dyn Fn(u32) -> Input); 4] = [
        ("RDMA ring, 32 ranks", &|rounds| {
            dump(ring(32, rounds, Link::Rdma))
        }),
        ("mesh, 32 ranks", &|rounds| dump(mesh(32, rounds))),
        ("halving-doubling, 128 ranks", &|rounds| {
            dump(halving_doubling(128, rounds))
        }),
        ("trace, 8 ranks", &trace),
    ];
    for (name, build) in cases {
        let mut sizes = ROUNDS.map(|rounds| {
            let (text, steps, collective) = build(rounds);
            fs::write(file(rounds), text).unwrap();
            let mut child = Command::new(env::current_exe().unwrap());
            let collective = serde_json::to_string(&collective).unwrap();
            child.args(["measure", &file(rounds), &collective]);
            (child, steps, Vec::<(f64, f64)>::new())
        });
        for _ in 0..7 {
            for (child, _, samples) in &mut sizes {
                samples.push(serde_json::from_slice(&child.output().unwrap().stdout).unwrap());
            }
        }
        let mut before: Option<(f64, f64)> = None;
        for (_, steps, mut samples) in sizes {
            samples.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (seconds, kib) = samples[samples.len() / 2];
            let ms = seconds * 1e3;
            let mib = kib / 1024.0;
            let growth = before
                .replace((ms, mib))
                .map(|(t, m)| format!("  {:.1}x, {:.1}x", ms / t, mib / m));
            println!(
                "{name:<28}{steps:>10}{ms:>10.1}{mib:>10.1}{}",
                growth.unwrap_or_default()
            );
        }
    }
    for rounds in ROUNDS {
        fs::remove_file(file(rounds)).unwrap();
    }
}
