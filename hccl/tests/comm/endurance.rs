//! Kills at random moments, and long runs. `HCCL_TEST_LONG=1` gives each its full length.

use std::{env, fs, path::Path, thread, time::Duration};

use hccl::{Config, Device, ReduceOp::Sum, Result, RootInfo};
use proptest::{
    prelude::RngExt,
    test_runner::{RngAlgorithm, TestRng},
};
use rustix::process::{Signal, getpid, kill_process};
use test_support::{process, process::TestProcess};

use crate::triangle;

const RANKS: usize = 3;
const PHASES: [&str; 3] = ["init", "collectives", "teardown"];

fn length(short: usize, long: usize) -> usize {
    if env::var_os("HCCL_TEST_LONG").is_some() {
        long
    } else {
        short
    }
}

pub fn entries(folder: impl AsRef<Path>) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// Runs a rank that may kill itself. `role` holds its rank, the phase in which it dies, and the
/// delay in microseconds from the start of that phase.
fn rank_that_may_die(role: &str) -> Result<()> {
    let words: Vec<_> = role.split(' ').collect();
    let rank = words[0].parse().unwrap();
    let delay = words[2].parse().unwrap();
    let enter = |phase: &str| {
        (words[1] == phase).then(|| {
            thread::spawn(move || {
                thread::sleep(Duration::from_micros(delay));
                kill_process(getpid(), Signal::KILL)
            })
        })
    };
    let stream = Device::new(rank)?.new_stream()?;
    match rank {
        0 => process::report(crate::root_info::encode(&RootInfo::new(stream.device())?)),
        _ => process::report("ready"),
    }
    let root = process::next_line().unwrap();
    enter("init");
    // A rank that dies before it joins is noticed only at the deadline.
    let comm = crate::root_info::join(
        &root,
        rank,
        RANKS,
        &Config::new().with_timeout(Duration::from_millis(500)),
    )?;
    enter("collectives");
    for len in [1, 30_000, 500].repeat(4) {
        let mut x = stream.upload(&vec![rank as i32 + 1; len])?;
        comm.all_reduce_in_place(&stream, &mut x, Sum)?;
        assert!(stream.download(&x)?.iter().all(|&sum| sum == 6));
    }
    enter("teardown");
    comm.barrier(&stream)?;
    comm.close()
}

#[test]
fn a_kill_at_any_moment_harms_no_survivor_and_leaves_nothing() {
    if let Some(role) = process::role() {
        return process::report(format!("{:?}", rank_that_may_die(&role)));
    }
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let folder = tempfile::tempdir().unwrap();
    let mut told = 0;
    for round in 0..length(9, 200) {
        let victim = random.random_range(0..RANKS);
        let phase = PHASES[round % PHASES.len()];
        let scale = random.random_range(7..12);
        let delay = random.random_range(0..1u64 << scale);
        let start = |rank| {
            let role = format!(
                "{rank} {} {delay}",
                if rank == victim { phase } else { "never" }
            );
            TestProcess::start(&role, &[("TMPDIR", folder.path().to_str().unwrap())])
        };
        let mut ranks: Vec<_> = (0..RANKS).map(start).collect();
        let root = ranks
            .iter_mut()
            .map(TestProcess::next_report)
            .collect::<Vec<_>>()
            .remove(0);
        ranks.iter_mut().for_each(|rank| rank.send_line(&root));
        let _victim = ranks.remove(victim);
        for mut survivor in ranks {
            let outcome = survivor.next_report();
            let waited_in_vain = outcome.starts_with("Err(Timeout") && outcome.contains("aclrt");
            assert!(
                !waited_in_vain,
                "rank {victim} died {delay} µs into {phase}: {outcome}"
            );
            told += usize::from(outcome.starts_with("Err"));
            survivor.finish();
        }
    }
    assert!(told > 0, "every kill came too late to matter");
    assert_eq!(entries(folder.path()), 0);
    let shared = fs::read_dir("/dev/shm")
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    assert_eq!(
        shared
            .filter(|name| name.to_string_lossy().contains("hccl"))
            .count(),
        0
    );
}

#[derive(Debug)]
struct Usage {
    resident_kib: usize,
    device_free: usize,
    threads: usize,
    files: usize,
}

impl Usage {
    fn now() -> Result<Self> {
        let pages = fs::read_to_string("/proc/self/statm").unwrap();
        let pages: usize = pages.split(' ').nth(1).unwrap().parse().unwrap();
        Ok(Self {
            resident_kib: pages * rustix::param::page_size() / 1024,
            device_free: Device::new(0)?.memory_info()?.free,
            threads: entries("/proc/self/task"),
            files: entries("/proc/self/fd"),
        })
    }

    /// Threads that have finished their work take a moment to exit.
    fn is_regained(&self) -> Result<()> {
        let flat = |now: &Self| {
            now.resident_kib <= self.resident_kib + 2048
                && now.device_free >= self.device_free
                && now.threads <= self.threads
                && now.files <= self.files
        };
        for _ in 0..500 {
            if flat(&Self::now()?) {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(10));
        }
        panic!("{self:?} grew to {:?}", Self::now()?)
    }
}

#[test]
fn fresh_buffers_that_wait_only_on_events_leave_usage_flat() {
    process::alone(&[], || {
        let ranks = hccl::spawn(2, |comm| {
            let stream = comm.device().new_stream()?;
            let run = |operations| {
                (0..operations).try_for_each(|_| {
                    let x = stream.zeros::<f32>(256)?;
                    let mut y = comm.device().alloc(256)?;
                    comm.all_reduce(&stream, &x, &mut y, Sum)?;
                    stream.record()?.synchronize()
                })
            };
            run(500)?;
            let before = Usage::now()?;
            run(length(4000, 1_000_000))?;
            if comm.rank() == 0 {
                before.is_regained()?;
            }
            triangle(&comm, &stream)
        });
        ranks.map(drop)
    });
}

/// Sizes change from step to step, and the all-reduce runs on a stream of its own.
#[test]
fn a_decode_loop_on_pooled_buffers_leaves_usage_flat() {
    process::alone(&[], || {
        let ranks = hccl::spawn(2, |comm| {
            let device = comm.device();
            let compute = device.new_stream()?;
            let exchange = device.new_stream()?;
            let mut hidden = compute.alloc::<i32>(16)?;
            compute.fill(&mut hidden, comm.rank() as i32)?;
            let mut step = |step: usize| {
                let mut workspace = compute.alloc::<i32>(16 + step * 7919 % 600_000)?;
                compute.copy(&hidden, &mut workspace.slice_mut(..16)?)?;
                hidden = compute.alloc(16)?;
                compute.copy(&workspace.slice(..16)?, &mut hidden)?;
                exchange.wait_event(&compute.record()?)?;
                comm.all_reduce_in_place(&exchange, &mut hidden, hccl::ReduceOp::Max)?;
                compute.wait_event(&exchange.record()?)?;
                if step % 8 == 7 {
                    compute.synchronize()?;
                }
                Ok::<_, hccl::Error>(())
            };
            (0..400).try_for_each(&mut step)?;
            let before = Usage::now()?;
            let warm = device.pool_stats();
            (0..length(2000, 1_000_000)).try_for_each(&mut step)?;
            let stats = device.pool_stats();
            assert_eq!(stats.vendor_allocations, warm.vendor_allocations);
            assert_eq!([stats.in_use, stats.held], [512, 0]);
            if comm.rank() == 0 {
                before.is_regained()?;
            }
            assert_eq!(compute.download(&hidden)?, [1; 16]);
            triangle(&comm, &compute)
        });
        ranks.map(drop)
    });
}

#[test]
fn making_and_dropping_groups_leaves_usage_flat() {
    process::alone(&[], || {
        let round = |_| {
            let sums = hccl::spawn(3, |world| {
                let all = world.sub_group(&[2, 1, 0], &Config::new())?.unwrap();
                triangle(&all, &world.device().new_stream()?)
            });
            sums.map(|sums| assert_eq!(sums, [6; 3]))
        };
        (0..30).try_for_each(round)?;
        let before = Usage::now()?;
        (0..length(60, 1000)).try_for_each(round)?;
        before.is_regained()
    });
}
