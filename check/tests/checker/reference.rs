//! A brute-force reference. It has no clocks and no pairing: it runs a machine of queues, counting
//! semaphores and network adapters through every order, and replays the data byte by byte.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use hccl_check::{Buffer, Collective, CollectiveOp, Link, Notify, Reduction, Slice, Task};

use crate::algorithms::Queues;

/// Rank, queue and index.
pub type Id = (u32, u32, u32);

/// Sender, receiver, and topic; with link and notify unless it is local.
pub type Key = (u32, u32, u64, Option<(Link, Notify)>);

/// The task's semaphore, and whether it is raised.
pub fn semaphore(rank: u32, task: &Task) -> Option<(Key, bool)> {
    match task {
        Task::LocalPostTo { topic } => Some(((rank, rank, *topic, None), true)),
        Task::LocalWaitFrom { topic } => Some(((rank, rank, *topic, None), false)),
        Task::Post(s) => Some(((rank, s.peer, s.topic, Some((s.link, s.notify))), true)),
        Task::Wait(s) => Some(((s.peer, rank, s.topic, Some((s.link, s.notify))), false)),
        _ => None,
    }
}

#[derive(Clone, Copy)]
pub struct Effect {
    src: (u32, Slice),
    dst: (u32, Slice),
    reduction: Option<Reduction>,
}

pub fn effect(rank: u32, task: &Task) -> Option<Effect> {
    let (src, mut dst, reduction) = match *task {
        Task::LocalCopy { src, dst } => ((rank, src), (rank, dst), None),
        Task::LocalReduce {
            src,
            dst,
            reduction,
        } => ((rank, src), (rank, dst), Some(reduction)),
        Task::Read(t) => ((t.peer, t.remote), (rank, t.local), None),
        Task::ReadReduce(t, how) => ((t.peer, t.remote), (rank, t.local), Some(how)),
        Task::Write(t) => ((rank, t.local), (t.peer, t.remote), None),
        Task::WriteReduce(t, how) => ((rank, t.local), (t.peer, t.remote), Some(how)),
        _ => return None,
    };
    dst.1.size = src.1.size;
    Some(Effect {
        src,
        dst,
        reduction,
    })
}

fn overlap((r, a): (u32, Slice), (s, b): (u32, Slice)) -> bool {
    (r, a.buffer) == (s, b.buffer)
        && a.offset.max(b.offset) < (a.offset + a.size).min(b.offset + b.size)
}

impl Effect {
    pub fn overlaps_itself(&self) -> bool {
        overlap(self.src, self.dst)
    }

    fn conflicts_with(&self, other: &Effect, strict_reduce: bool) -> bool {
        let commute =
            !strict_reduce && self.reduction.is_some() && self.reduction == other.reduction;
        overlap(self.src, other.dst)
            || overlap(self.dst, other.src)
            || overlap(self.dst, other.dst) && !commute
    }
}

fn adapter_peer(task: &Task) -> Option<u32> {
    match task {
        Task::Post(s) if s.link == Link::Rdma => Some(s.peer),
        Task::Read(t) | Task::Write(t) | Task::ReadReduce(t, _) | Task::WriteReduce(t, _)
            if t.link == Link::Rdma =>
        {
            Some(t.peer)
        }
        _ => None,
    }
}

/// Tasks are numbered through all queues.
#[derive(Clone, PartialEq, Eq, Hash)]
struct State {
    /// The next task of each queue.
    next: Vec<usize>,
    /// What each adapter has been handed and not yet done.
    adapters: Vec<VecDeque<usize>>,
    counts: Vec<u32>,
    done: Vec<bool>,
}

struct Op {
    id: Id,
    effect: Option<Effect>,
    semaphore: Option<(usize, bool)>,
    adapter: Option<usize>,
    /// Whether another queue competes for its semaphore or its adapter.
    contested: bool,
}

#[derive(Clone, Copy)]
enum Move {
    Queue(usize),
    Adapter(usize),
}

struct Machine {
    ops: Vec<Op>,
    ends: Vec<usize>,
}

fn number<T: PartialEq>(known: &mut Vec<T>, item: T) -> usize {
    known.iter().position(|it| *it == item).unwrap_or_else(|| {
        known.push(item);
        known.len() - 1
    })
}

impl Machine {
    fn new(queues: &Queues) -> (Self, State) {
        let mut ops = Vec::new();
        let mut starts = Vec::new();
        let mut ends = Vec::new();
        let mut keys = Vec::new();
        let mut adapters = Vec::new();
        for (rank, queues) in (0..).zip(queues) {
            for (queue, tasks) in (0..).zip(queues) {
                starts.push(ops.len());
                ops.extend((0..).zip(tasks).map(|(index, task)| Op {
                    id: (rank, queue, index),
                    effect: effect(rank, task),
                    semaphore: semaphore(rank, task).map(|(key, up)| (number(&mut keys, key), up)),
                    adapter: adapter_peer(task).map(|peer| number(&mut adapters, (rank, peer))),
                    contested: false,
                }));
                ends.push(ops.len());
            }
        }
        for a in 0..ops.len() {
            let competes = |b: &Op| {
                let waits =
                    matches!(b.semaphore, Some((_, false))) && b.semaphore == ops[a].semaphore;
                b.id.1 != ops[a].id.1
                    && (waits || b.adapter.is_some() && b.adapter == ops[a].adapter)
            };
            ops[a].contested = ops.iter().any(competes);
        }
        let state = State {
            next: starts,
            adapters: vec![VecDeque::new(); adapters.len()],
            counts: vec![0; keys.len()],
            done: vec![false; ops.len()],
        };
        (Self { ops, ends }, state)
    }

    /// The possible moves, each with whether it is a real choice. A move that touches no memory and
    /// is not contested can disable nothing, so it is safe to take it first.
    fn moves(&self, state: &State) -> impl Iterator<Item = (Move, bool)> {
        let queues = (0..self.ends.len())
            .filter(|&q| state.next[q] < self.ends[q])
            .filter_map(|q| {
                let op = &self.ops[state.next[q]];
                let blocked = matches!(op.semaphore, Some((key, false)) if state.counts[key] == 0);
                (!blocked).then_some((
                    Move::Queue(q),
                    op.contested || op.effect.is_some() && op.adapter.is_none(),
                ))
            });
        let adapters = state.adapters.iter().enumerate();
        queues.chain(adapters.filter_map(|(a, handed)| {
            Some((
                Move::Adapter(a),
                self.ops[*handed.front()?].effect.is_some(),
            ))
        }))
    }

    /// Returns the task that took effect, if one did.
    fn make(&self, state: &mut State, step: Move) -> Option<usize> {
        let task = match step {
            Move::Adapter(a) => state.adapters[a].pop_front().unwrap(),
            Move::Queue(q) => {
                let task = state.next[q];
                state.next[q] += 1;
                if let Some(a) = self.ops[task].adapter {
                    state.adapters[a].push_back(task);
                    return None;
                }
                task
            }
        };
        match self.ops[task].semaphore {
            Some((key, true)) => state.counts[key] += 1,
            Some((key, false)) => state.counts[key] -= 1,
            None => {}
        }
        state.done[task] = true;
        Some(task)
    }
}

#[derive(Debug)]
pub struct Verdict {
    pub deadlock: bool,
    /// Pairs of conflicting tasks that can run in either order, the lesser first.
    pub races: BTreeSet<(Id, Id)>,
    /// Those of them that can also run at once. Others take turns by a signal that they share.
    pub together: BTreeSet<(Id, Id)>,
}

pub fn explore(queues: &Queues, strict_reduce: bool) -> Verdict {
    let (machine, start) = Machine::new(queues);
    let ops = &machine.ops;
    let conflicting = |a: usize| {
        let conflict = |b: &usize| {
            ops[a]
                .effect
                .zip(ops[*b].effect)
                .is_some_and(|(x, y)| x.conflicts_with(&y, strict_reduce))
        };
        (0..ops.len())
            .filter(|&b| b != a)
            .filter(conflict)
            .collect()
    };
    let conflicting: Vec<Vec<usize>> = (0..ops.len()).map(conflicting).collect();
    let mut seen = HashSet::new();
    let mut stack = vec![start];
    let mut deadlock = false;
    let mut precedes = BTreeSet::new();
    let mut together = BTreeSet::new();
    while let Some(mut state) = stack.pop() {
        let free = |state: &State| machine.moves(state).find(|(_, choice)| !choice);
        while let Some((step, _)) = free(&state) {
            machine.make(&mut state, step);
        }
        if !seen.insert(state.clone()) {
            continue;
        }
        deadlock |= machine.moves(&state).next().is_none() && state.next != machine.ends;
        let mut enabled = Vec::new();
        for (step, _) in machine.moves(&state) {
            let mut after = state.clone();
            if let Some(task) = machine.make(&mut after, step) {
                let concurrent = conflicting[task]
                    .iter()
                    .filter(|other| enabled.contains(*other));
                together.extend(
                    concurrent.map(|&other| (ops[other.min(task)].id, ops[other.max(task)].id)),
                );
                enabled.push(task);
                let earlier = conflicting[task].iter().filter(|&&other| state.done[other]);
                precedes.extend(earlier.map(|&other| (ops[other].id, ops[task].id)));
            }
            stack.push(after);
        }
    }
    let races = precedes
        .iter()
        .filter(|(a, b)| a < b && precedes.contains(&(*b, *a)));
    Verdict {
        deadlock,
        races: races.copied().collect(),
        together,
    }
}

/// Whether some semaphore is raised more often than it is lowered.
pub fn has_unmatched_post(queues: &Queues) -> bool {
    let mut balance = BTreeMap::new();
    for (rank, queues) in (0..).zip(queues) {
        for (key, up) in queues
            .iter()
            .flatten()
            .filter_map(|task| semaphore(rank, task))
        {
            *balance.entry(key).or_insert(0) += if up { 1 } else { -1 };
        }
    }
    balance.values().any(|&left| left > 0)
}

/// Whether one run computes `collective`, which is an all-reduce or an all-gather.
pub fn computes(queues: &Queues, collective: &Collective) -> bool {
    // The input bytes that a byte was made of, or `None` if it is undefined.
    type Byte = Option<Vec<(u32, u64)>>;
    type Memory = HashMap<(u32, Buffer, u64), Byte>;
    let load = |memory: &Memory, (rank, slice): (u32, Slice), x: u64| {
        let fresh = (slice.buffer == Buffer::Input).then(|| vec![(rank, slice.offset + x)]);
        memory
            .get(&(rank, slice.buffer, slice.offset + x))
            .cloned()
            .unwrap_or(fresh)
    };
    let (machine, mut state) = Machine::new(queues);
    let mut memory = Memory::new();
    let width = collective.dtype.size();
    let first = |state: &State| machine.moves(state).next();
    while let Some((step, _)) = first(&state) {
        let task = machine.make(&mut state, step);
        let Some(Effect {
            src,
            dst,
            reduction,
        }) = task.and_then(|task| machine.ops[task].effect)
        else {
            continue;
        };
        for x in 0..src.1.size {
            let mut byte = load(&memory, src, x);
            if let Some(how) = reduction {
                let correct = (how.dtype, how.op) == (collective.dtype, collective.reduce)
                    && src.1.size % width == 0;
                byte = byte
                    .zip(load(&memory, dst, x))
                    .map(|(a, b)| [a, b].concat());
                byte = byte.filter(|parts| {
                    correct && parts.iter().all(|(_, from)| from % width == x % width)
                });
            }
            memory.insert((dst.0, dst.1.buffer, dst.1.offset + x), byte);
        }
    }
    let ranks = queues.len() as u32;
    let block = collective.count[0] * width;
    let gathers = collective.op == CollectiveOp::AllGather;
    (0..ranks).all(|rank| {
        (0..if gathers {
            block * u64::from(ranks)
        } else {
            block
        })
            .all(|x| {
                let expected: Vec<_> = if gathers {
                    vec![((x / block) as u32, x % block)]
                } else {
                    (0..ranks).map(|source| (source, x)).collect()
                };
                load(&memory, (rank, Slice::new(Buffer::Output, 0, 0)), x).is_some_and(
                    |mut parts| {
                        parts.sort();
                        parts == expected
                    },
                )
            })
    })
}
