//! The checker against the brute-force reference: no miss and no false alarm.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use hccl_check::FindingKind::{Deadlock, MemoryConflict, Semantics, UnmatchedPost};
use hccl_check::{
    Buffer, Collective, DataType, Link, Notify, Options, ReduceOp, Reduction, Report, Schedule,
    Signal, Site, Slice, Task, Transfer,
};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::algorithms::{Queues, SUM, assemble, halving_doubling, mesh, ring};
use crate::kinds;
use crate::reference::{self, Id};

fn id(site: &Site) -> Id {
    (site.rank.unwrap(), site.queue.unwrap(), site.index)
}

fn tasks(queues: &Queues) -> impl Iterator<Item = (Id, &Task)> {
    (0..).zip(queues).flat_map(|(rank, queues)| {
        (0..).zip(queues).flat_map(move |(queue, tasks)| {
            (0..)
                .zip(tasks)
                .map(move |(index, task)| ((rank, queue, index), task))
        })
    })
}

fn queue_of(queues: &mut Queues, (rank, queue, _): Id) -> &mut Vec<Task> {
    &mut queues[rank as usize][queue as usize]
}

fn races(report: &Report) -> BTreeSet<(Id, Id)> {
    let conflicts = report
        .findings
        .iter()
        .filter(|it| it.kind == MemoryConflict);
    let pair = |witness: &[Site]| Some((id(&witness[0]), id(witness.get(1)?)));
    conflicts
        .filter_map(|it| pair(&it.witness))
        .map(|(a, b)| (a.min(b), a.max(b)))
        .collect()
}

/// How many schedules had each verdict.
type VerdictCounts = BTreeMap<&'static str, usize>;

/// Whether unordered queues may compete for a signal.
#[derive(Clone, Copy, PartialEq)]
enum Signals {
    Private,
    Shared,
}

fn compare(
    queues: &Queues,
    collective: Option<&Collective>,
    strict_reduce: bool,
    signals: Signals,
) -> &'static str {
    let mut schedule = assemble(queues);
    schedule.collective = collective.cloned();
    let mut options = Options::default();
    options.strict_reduce = strict_reduce;
    let report = schedule.check(&options).unwrap();
    let reference_result = reference::explore(queues, strict_reduce);
    let context = || format!("{reference_result:?}\n{report}\n{}", schedule.to_json());
    let has = |kind| kinds(&report).contains(&kind);

    assert_eq!(has(Deadlock), reference_result.deadlock, "{}", context());
    assert_eq!(
        has(UnmatchedPost),
        reference::has_unmatched_post(queues),
        "{}",
        context()
    );
    let found = races(&report);
    assert!(
        found.is_subset(&reference_result.races),
        "false alarm: {}",
        context()
    );
    // The checker may name a later task of the same queue instead of one of the two.
    let stands_for =
        |later: Id, task: Id| (later.0, later.1) == (task.0, task.1) && later.2 >= task.2;
    let expected = match signals {
        Signals::Private => &reference_result.races,
        Signals::Shared => &reference_result.together,
    };
    for &(a, b) in expected {
        let mut both_ways = found.iter().flat_map(|&(x, y)| [(x, y), (y, x)]);
        let shown =
            both_ways.any(|(x, y)| x == a && stands_for(y, b) || x == b && stands_for(y, a));
        assert!(shown, "missed {a:?} and {b:?}: {}", context());
    }
    let self_overlapping = tasks(queues)
        .filter_map(|(id, task)| reference::effect(id.0, task))
        .any(|it| it.overlaps_itself());
    assert_eq!(
        has(MemoryConflict),
        self_overlapping || !found.is_empty(),
        "{}",
        context()
    );
    if reference_result.deadlock {
        return "deadlock";
    }
    if has(MemoryConflict) {
        return "race";
    }
    let correct = collective.is_none_or(|collective| reference::computes(queues, collective));
    assert_eq!(has(Semantics), !correct, "{}", context());
    if correct { "sound" } else { "wrong result" }
}

/// The schedule without its `k`th post and `k`th wait of a key, for each key and `k`.
fn without_a_pair(queues: &Queues) -> Vec<Queues> {
    let mut signals = BTreeMap::<_, [Vec<Id>; 2]>::new();
    for (id, task) in tasks(queues) {
        if let Some((key, up)) = reference::semaphore(id.0, task) {
            signals.entry(key).or_default()[usize::from(up)].push(id);
        }
    }
    let pairs = signals
        .values()
        .flat_map(|[waits, posts]| waits.iter().zip(posts));
    let without = |(&a, &b): (&Id, &Id)| {
        let mut queues = queues.clone();
        for id in [a.max(b), a.min(b)] {
            queue_of(&mut queues, id).remove(id.2 as usize);
        }
        queues
    };
    pairs.map(without).collect()
}

/// The task with one of its fields wrong.
fn mutations(task: &Task) -> Vec<Task> {
    let moved = |slice: Slice| {
        [
            Slice::new(slice.buffer, slice.offset + 2, slice.size),
            Slice::new(slice.buffer, slice.offset, slice.size - 1),
        ]
    };
    let mutated = |t: Transfer| {
        let locals = moved(t.local).map(|local| Transfer::new(t.peer, t.link, local, t.remote));
        let remotes = moved(t.remote).map(|remote| Transfer::new(t.peer, t.link, t.local, remote));
        let other = if t.link == Link::Sdma {
            Link::Rdma
        } else {
            Link::Sdma
        };
        locals
            .into_iter()
            .chain(remotes)
            .chain([Transfer::new(t.peer, other, t.local, t.remote)])
    };
    let wrong = [
        Reduction::new(DataType::F16, SUM.op),
        Reduction::new(SUM.dtype, ReduceOp::Max),
    ];
    match *task {
        Task::LocalCopy { src, dst } => moved(src).map(|src| Task::LocalCopy { src, dst }).into(),
        Task::Read(t) => mutated(t)
            .map(Task::Read)
            .chain([Task::ReadReduce(t, SUM)])
            .collect(),
        Task::Write(t) => mutated(t).map(Task::Write).chain([Task::Read(t)]).collect(),
        Task::ReadReduce(t, _) => mutated(t)
            .map(|t| Task::ReadReduce(t, SUM))
            .chain(wrong.map(|how| Task::ReadReduce(t, how)))
            .collect(),
        Task::WriteReduce(t, _) => mutated(t)
            .map(|t| Task::WriteReduce(t, SUM))
            .chain(wrong.map(|how| Task::WriteReduce(t, how)))
            .collect(),
        _ => Vec::new(),
    }
}

/// Injects each fault in turn: a signal pair or a task removed, and a task repeated, swapped with
/// the one before, or mutated.
fn inject_every_fault((queues, collective): (Queues, Collective)) {
    assert_eq!(
        compare(&queues, Some(&collective), false, Signals::Private),
        "sound"
    );
    let mut variants = without_a_pair(&queues);
    // The algorithms are symmetric, so one rank stands for all.
    for (id, task) in tasks(&queues).filter(|(id, _)| id.0 == 1) {
        let index = id.2 as usize;
        let mut edit = |change: &dyn Fn(&mut Vec<Task>)| {
            variants.push(queues.clone());
            change(queue_of(variants.last_mut().unwrap(), id));
        };
        edit(&|tasks| drop(tasks.remove(index)));
        edit(&|tasks| tasks.insert(index, task.clone()));
        edit(&|tasks| tasks.swap(index, index.saturating_sub(1)));
        for wrong in mutations(task) {
            edit(&|tasks| tasks[index] = wrong.clone());
        }
    }
    let mut counts = VerdictCounts::new();
    for variant in &variants {
        *counts
            .entry(compare(variant, Some(&collective), false, Signals::Private))
            .or_default() += 1;
    }
    println!("{counts:?}");
    assert_eq!(counts.len(), 4, "some verdict never came up: {counts:?}");
}

#[test]
fn ring_with_one_fault() {
    inject_every_fault(ring(3, 2, Link::Sdma));
}

#[test]
fn rdma_ring_with_one_fault() {
    inject_every_fault(ring(3, 2, Link::Rdma));
}

#[test]
fn mesh_with_one_fault() {
    inject_every_fault(mesh(3, 1));
    inject_every_fault(mesh(2, 3));
}

#[test]
fn halving_doubling_with_one_fault() {
    inject_every_fault(halving_doubling(4, 1));
}

/// A kind, two queues, a link, two slices, and how far back a wait is moved.
type RandomOp = (u8, [(u32, u32); 2], bool, [(bool, u64, u64); 2], usize);

fn random_ops() -> impl Strategy<Value = Vec<RandomOp>> {
    let queues = prop::array::uniform2((0..3u32, 0..2u32));
    let slices = prop::array::uniform2((any::<bool>(), 0..5u64, 0..4u64));
    prop::collection::vec((0..22u8, queues, any::<bool>(), slices, 0..40usize), 4..26)
}

fn random_schedule(ranks: u32, ops: &[RandomOp], signals: Signals) -> Queues {
    let mut queues = vec![vec![Vec::new(); 2]; ranks as usize];
    for &(kind, [(rank, queue), (peer, other)], rdma, slices, back) in ops {
        let rank = rank % ranks;
        let peer = peer % ranks;
        let link = if rdma { Link::Rdma } else { Link::Sdma };
        let [src, dst] = slices.map(|(out, offset, size)| {
            Slice::new(
                if out { Buffer::Output } else { Buffer::Input },
                offset,
                size,
            )
        });
        let ends = Transfer::new(peer, link, src, dst);
        let topic = if signals == Signals::Shared {
            9
        } else {
            u64::from(2 * queue + other)
        };
        let signal = |peer| {
            let mut signal = Signal::new(peer, link, Notify::Ready);
            signal.topic = topic;
            signal
        };
        let (task, wait) = match kind {
            0 => (Task::LocalCopy { src, dst }, None),
            1 => (Task::Read(ends), None),
            2 | 3 => (Task::Write(ends), None),
            4 => (Task::ReadReduce(ends, SUM), None),
            5 => (Task::WriteReduce(ends, SUM), None),
            6 => (
                Task::WriteReduce(ends, Reduction::new(SUM.dtype, ReduceOp::Min)),
                None,
            ),
            _ if rank == peer => (
                Task::LocalPostTo { topic },
                Some(Task::LocalWaitFrom { topic }),
            ),
            _ => (Task::Post(signal(peer)), Some(Task::Wait(signal(rank)))),
        };
        queues[rank as usize][queue as usize].push(task);
        if let Some(wait) = wait {
            let tasks = &mut queues[peer as usize][other as usize];
            tasks.insert(tasks.len().saturating_sub(back.saturating_sub(36)), wait);
        }
    }
    queues
}

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    })
}

fn random_schedules(signals: Signals, cases: u32, max_ops: usize) {
    let counts = std::cell::RefCell::new(VerdictCounts::new());
    let agree = |(ranks, mut ops, strict): (u32, Vec<RandomOp>, bool)| {
        ops.truncate(max_ops);
        let verdict = compare(
            &random_schedule(ranks, &ops, signals),
            None,
            strict,
            signals,
        );
        *counts.borrow_mut().entry(verdict).or_default() += 1;
        Ok(())
    };
    runner(cases)
        .run(&(1..4u32, random_ops(), any::<bool>()), agree)
        .unwrap();
    println!("{counts:?}");
    let often = |verdict| counts.borrow()[verdict] > cases as usize / 30;
    assert!(["deadlock", "race", "sound"].into_iter().all(often));
}

#[test]
fn random_schedules_with_a_topic_for_each_pair_of_queues() {
    random_schedules(Signals::Private, 1000, usize::MAX);
}

#[test]
fn random_schedules_whose_queues_compete_for_signals() {
    random_schedules(Signals::Shared, 250, 10);
}

#[test]
#[ignore = "needs the vendor's dumps; .ci/steps/dumps runs it"]
fn vendor_schedules_with_a_signal_pair_removed() {
    // As in `.ci/lib.sh`, a relative path starts at the root of the repository.
    let shared = std::env::var_os("SHARED_DIR").filter(|path| !path.is_empty());
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(shared.unwrap_or("../shared".into()))
        .join("cann/dumps");
    let entries = std::fs::read_dir(&folder).unwrap_or_else(|error| {
        panic!(
            "{}: {error}; set SHARED_DIR to the outside data",
            folder.display()
        )
    });
    let mut counts = VerdictCounts::new();
    for entry in entries {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        if !name.ends_with(".txt") || name.starts_with("edited") {
            continue;
        }
        let schedule = &Schedule::read(std::fs::File::open(&path).unwrap()).unwrap()[0];
        if schedule.task_count() > 90 {
            continue;
        }
        let of_rank = |rank| {
            (0..schedule.queues(rank))
                .map(|queue| schedule.tasks(rank, queue).to_vec())
                .collect()
        };
        for variant in without_a_pair(&(0..schedule.ranks()).map(of_rank).collect()) {
            *counts
                .entry(compare(&variant, None, false, Signals::Shared))
                .or_default() += 1;
        }
    }
    println!("{counts:?}");
    assert!(counts["race"] > 100 && counts["sound"] > 100);
}
