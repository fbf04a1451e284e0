//! Time and peak memory of reading and checking a dump, at three sizes of each algorithm.
//!
//! `cargo bench -p hccl-check`. Each measurement is a fresh process, and the median of five counts.

#[path = "../tests/checker/algorithms.rs"]
mod algorithms;

use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use algorithms::{assemble, halving_doubling, mesh, ring};
use hccl_check::{DumpFormat, Link, Options, Schedule};

/// Prints the seconds and the peak KiB that checking `file` takes.
fn measure(file: &str, collective: &str) {
    let start = Instant::now();
    let mut schedule = Schedule::read(fs::File::open(file).unwrap())
        .unwrap()
        .remove(0);
    schedule.collective = serde_json::from_str(collective).unwrap();
    assert!(schedule.check(&Options::default()).unwrap().is_sound());
    let seconds = start.elapsed().as_secs_f64();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status
        .split("VmHWM:")
        .nth(1)
        .and_then(|rest| rest.split_whitespace().next());
    println!("[{seconds}, {}]", peak.unwrap());
}

fn main() {
    let args: Vec<String> = env::args().collect();
    if let [_, mode, file, collective] = &args[..]
        && mode == "measure"
    {
        return measure(file, collective);
    }
    let file = concat!(env!("CARGO_TARGET_TMPDIR"), "/scaling.txt");
    println!(
        "{:<28}{:>10}{:>10}{:>10}  growth in time, memory",
        "schedule", "tasks", "ms", "MiB"
    );
    let cases: [(&str, &dyn Fn(u32) -> _); 3] = [
        ("RDMA ring, 32 ranks", &|rounds| {
            ring(32, rounds, Link::Rdma)
        }),
        ("mesh, 32 ranks", &|rounds| mesh(32, rounds)),
        ("halving-doubling, 128 ranks", &|rounds| {
            halving_doubling(128, rounds)
        }),
    ];
    for (name, build) in cases {
        let mut before: Option<(f64, f64)> = None;
        for rounds in [1, 10, 100] {
            let (queues, collective) = build(rounds);
            let schedule = assemble(&queues);
            fs::write(file, schedule.to_dump(DumpFormat::Classic)).unwrap();
            let mut child = Command::new(env::current_exe().unwrap());
            child.args([
                "measure",
                file,
                &serde_json::to_string(&collective).unwrap(),
            ]);
            let mut samples = [(); 5].map(|()| {
                serde_json::from_slice::<(f64, f64)>(&child.output().unwrap().stdout).unwrap()
            });
            samples.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (ms, mib) = (samples[2].0 * 1e3, samples[2].1 / 1024.0);
            let growth = before
                .replace((ms, mib))
                .map(|(t, m)| format!("  {:.1}x, {:.1}x", ms / t, mib / m));
            println!(
                "{name:<28}{:>10}{ms:>10.1}{mib:>10.1}{}",
                schedule.task_count(),
                growth.unwrap_or_default()
            );
        }
    }
    fs::remove_file(file).unwrap();
}
