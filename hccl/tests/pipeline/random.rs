//! Random tasks and orders of commits, against the index formulas.

use hccl::{
    ReduceOp, Result, SharedBuffer, Splits, Stream,
    pipeline::{Handle, Pipeline, Tiles},
    testing,
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};

use crate::fixture::{GAP, gaps, produce, ranks, shared};

const MOST_RANKS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    AllToAllV,
}

#[derive(Clone, Debug)]
struct Task {
    kind: Kind,
    op: ReduceOp,
    count: usize,
    repeat: usize,
    /// What the stride has above the least.
    slack: usize,
    /// `counts[sender * MOST_RANKS + receiver]`, for the V form.
    counts: Vec<usize>,
    /// Whether the V form's blocks lie in reverse order of rank.
    reversed: bool,
    at_once: bool,
}

fn task() -> impl Strategy<Value = Task> {
    use Kind::*;
    let kinds = select(vec![
        AllReduce,
        AllGather,
        ReduceScatter,
        AllToAll,
        AllToAllV,
    ]);
    let ops = select(vec![ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min]);
    let shape = (1..20usize, 1..5usize, 0..4usize);
    let counts = vec(0..4usize, MOST_RANKS * MOST_RANKS);
    (
        kinds,
        ops,
        shape,
        counts,
        any::<bool>(),
        prop::bool::weighted(0.2),
    )
        .prop_map(
            |(kind, op, (count, repeat, slack), counts, reversed, at_once)| Task {
                kind,
                op,
                count,
                repeat,
                slack,
                counts,
                reversed,
                at_once,
            },
        )
}

/// Element `index` of what `rank` sends in task `number`.
fn datum(number: usize, rank: usize, index: usize) -> i32 {
    ((index * 7 + rank * 13) % 31 * 100_000 + number * 10_000 + rank * 1000 + index) as i32
}

impl Task {
    fn stride(&self) -> usize {
        self.repeat * self.count + self.slack
    }

    fn moved(&self, from: usize, to: usize) -> usize {
        self.counts[from * MOST_RANKS + to]
    }

    /// Where a block of the V form starts.
    fn displacement(&self, size: usize, peer: usize) -> usize {
        let place = if self.reversed { size - 1 - peer } else { peer };
        self.slack + place * (3 * self.repeat + self.slack)
    }

    /// Both buffers are this long, which is more than any formula reaches.
    fn len(&self, size: usize) -> usize {
        size * (self.stride() + 3 * self.repeat) + self.slack + 2
    }

    fn expected(&self, number: usize, size: usize, r: usize) -> Vec<i32> {
        let mut recv = vec![GAP; self.len(size)];
        let c = self.count;
        let stride = self.stride();
        let send = |s, index| datum(number, s, index);
        let reduce = |index| {
            let all = (0..size).map(|s| send(s, index));
            match self.op {
                ReduceOp::Sum => all.sum(),
                ReduceOp::Max => all.max().unwrap(),
                _ => all.min().unwrap(),
            }
        };
        for (t, s) in (0..self.repeat).flat_map(|t| (0..size).map(move |s| (t, s))) {
            let c = if self.kind == Kind::AllToAllV {
                self.moved(s, r)
            } else {
                c
            };
            for at in t * c..(t + 1) * c {
                match self.kind {
                    Kind::AllReduce => recv[at] = reduce(at),
                    Kind::AllGather => recv[s * stride + at] = send(s, at),
                    Kind::ReduceScatter => recv[at] = reduce(r * stride + at),
                    Kind::AllToAll => recv[s * stride + at] = send(s, r * stride + at),
                    Kind::AllToAllV => {
                        recv[self.displacement(size, s) + at] =
                            send(s, self.displacement(size, r) + at);
                    }
                }
            }
        }
        recv
    }

    /// Prepares it, and gives a closure for each of its commits.
    fn prepare<'a>(
        &self,
        (pipeline, stream): (&'a Pipeline, &'a Stream),
        send: &SharedBuffer<i32>,
        recv: &SharedBuffer<i32>,
    ) -> Result<(usize, Commit<'a>)> {
        let tiles = Tiles::new(self.count).with_repeat(self.repeat);
        let strided = match self.slack {
            0 => tiles,
            _ => tiles.with_stride(self.stride()),
        };
        let p = pipeline;
        let rank = pipeline.rank();
        let size = pipeline.size();
        let splits = |count: &dyn Fn(usize) -> usize| {
            let start = |peer| self.displacement(size, peer);
            Splits::from_ranges((0..size).map(|peer| start(peer)..start(peer) + count(peer)))
        };
        let how = (pipeline, stream, self.at_once);
        Ok(match self.kind {
            Kind::AllReduce => commits(how, p.all_reduce(send, recv, tiles, self.op)?),
            Kind::AllGather => commits(how, p.all_gather(send, recv, strided)?),
            Kind::ReduceScatter => commits(how, p.reduce_scatter(send, recv, strided, self.op)?),
            Kind::AllToAll => commits(how, p.all_to_all(send, recv, strided)?),
            Kind::AllToAllV => {
                let to = splits(&|peer| self.moved(rank, peer))?;
                let from = splits(&|peer| self.moved(peer, rank))?;
                commits(how, p.all_to_all_v(send, &to, recv, &from, self.repeat)?)
            }
        })
    }
}

type Commit<'a> = Box<dyn Fn() -> Result<()> + 'a>;

fn commits<'a, K: 'a>(
    (pipeline, stream, at_once): (&'a Pipeline, &'a Stream, bool),
    handle: Handle<K>,
) -> (usize, Commit<'a>) {
    if at_once {
        (1, Box::new(move || pipeline.commit_all(stream, &handle)))
    } else {
        (
            handle.turns(),
            Box::new(move || pipeline.commit(stream, &handle)),
        )
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    })]

    #[test]
    fn any_order_of_commits_gives_the_formulas_and_leaves_the_gaps(
        size in 1..=MOST_RANKS,
        step in prop::option::of(any::<Index>()),
        tasks in vec(task(), 1..5),
        // Each rank draws its own order.
        orders in vec(vec(any::<Index>(), 16), MOST_RANKS),
        seed: u16,
    ) {
        let divisors = Vec::from_iter((1..=size).filter(|step| size % step == 0));
        let _jitter = testing::inject_faults(&format!("jitter seed={seed}")).unwrap();
        let got = ranks(size, |comm, stream| {
            let rank = comm.rank();
            let pipeline = match step {
                Some(step) => Pipeline::builder().with_step_size(*step.get(&divisors)),
                None => Pipeline::builder(),
            };
            let pipeline = pipeline.build(comm)?;
            let mut open = Vec::new();
            let mut outputs = Vec::new();
            for (number, task) in tasks.iter().enumerate() {
                let len = task.len(size);
                let send = shared(stream, &vec![0; len])?;
                let recv = gaps(stream, len)?;
                let (left, commit) = task.prepare((&pipeline, stream), &send, &recv)?;
                let input = Vec::from_iter((0..len).map(|index| datum(number, rank, index)));
                open.push((left, commit, Some((send, input))));
                outputs.push(recv);
            }
            for pick in orders[rank].iter().cycle() {
                let index = pick.index(open.len());
                let (left, commit, input) = &mut open[index];
                // The input is written only just before the first commit, by the compute stream.
                if let Some((send, input)) = input.take() {
                    produce(stream, send.view_mut(), input)?;
                }
                commit()?;
                *left -= 1;
                open.retain(|(left, ..)| *left > 0);
                if open.is_empty() {
                    break;
                }
            }
            drop(open);
            pipeline.finalize()?;
            outputs.iter().map(|recv| stream.download(recv)).collect::<Result<Vec<_>>>()
        });
        for (rank, outputs) in got.iter().enumerate() {
            for (number, (task, output)) in tasks.iter().zip(outputs).enumerate() {
                let expected = task.expected(number, size, rank);
                prop_assert_eq!(output, &expected, "task {} on rank {}", number, rank);
            }
        }
    }
}
