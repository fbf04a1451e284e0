//! Textbook collectives as schedules.

use hccl_check::Buffer::{Input, Output, Scratch};
use hccl_check::{
    Buffer, Collective, CollectiveOp, DataType, Link, Notify, ReduceOp, Reduction, Schedule,
    Signal, Slice, Task, Transfer,
};

/// The tasks of each queue of each rank.
pub type Queues = Vec<Vec<Vec<Task>>>;

pub const SUM: Reduction = Reduction::new(DataType::I16, ReduceOp::Sum);

pub fn assemble(queues: &Queues) -> Schedule {
    let mut schedule = Schedule::new(queues.len() as u32).unwrap();
    for (rank, queues) in (0..).zip(queues) {
        for (queue, tasks) in (0..).zip(queues) {
            for task in tasks {
                schedule.push(rank, queue, task.clone()).unwrap();
            }
        }
    }
    schedule
}

/// `count` elements of [`SUM`]'s type, from element `start` on.
pub fn at(buffer: Buffer, start: u32, count: u32) -> Slice {
    Slice::new(buffer, 2 * u64::from(start), 2 * u64::from(count))
}

pub fn copy(src: Slice, dst: Slice) -> Task {
    Task::LocalCopy { src, dst }
}

pub fn post(peer: u32, link: Link, notify: Notify) -> Task {
    Task::Post(Signal::new(peer, link, notify))
}

pub fn wait(peer: u32, link: Link, notify: Notify) -> Task {
    Task::Wait(Signal::new(peer, link, notify))
}

/// An all-reduce of `ranks * rounds` elements, pushed around a ring in `rounds` batches.
pub fn ring(ranks: u32, rounds: u32, link: Link) -> (Queues, Collective) {
    let main = |rank: u32| {
        let next = (rank + 1) % ranks;
        let previous = (rank + ranks - 1) % ranks;
        let mut tasks = Vec::new();
        for round in 0..rounds {
            tasks.push(copy(at(Input, round * ranks, ranks), at(Scratch, 0, ranks)));
            for step in 0..2 * (ranks - 1) {
                let chunk = at(Scratch, (rank + 2 * ranks - step) % ranks, 1);
                let ends = Transfer::new(next, link, chunk, chunk);
                tasks.extend([
                    post(previous, link, Notify::Ready),
                    wait(next, link, Notify::Ready),
                    if step < ranks - 1 {
                        Task::WriteReduce(ends, SUM)
                    } else {
                        Task::Write(ends)
                    },
                    post(next, link, Notify::Fin),
                    wait(previous, link, Notify::Fin),
                ]);
            }
            tasks.extend([
                post(previous, link, Notify::FinAck),
                wait(next, link, Notify::FinAck),
                copy(at(Scratch, 0, ranks), at(Output, round * ranks, ranks)),
            ]);
        }
        vec![tasks]
    };
    let count = u64::from(ranks * rounds);
    let collective = Collective::new(CollectiveOp::AllReduce, count, SUM.dtype);
    ((0..ranks).map(main).collect(), collective)
}

/// An all-gather of `rounds` elements, each staged and then pulled by a queue per peer.
pub fn mesh(ranks: u32, rounds: u32) -> (Queues, Collective) {
    let link = Link::Sdma;
    let queues = |rank: u32| {
        let mut queues = vec![Vec::new(); ranks as usize];
        for round in 0..rounds {
            let own = at(Input, round, 1);
            let staged = at(Scratch, 0, 1);
            let slot = |owner: u32| at(Output, owner * rounds + round, 1);
            queues[0].push(copy(own, staged));
            for queue in 1..ranks {
                let peer = (rank + queue) % ranks;
                let topic = 2 * u64::from(queue);
                queues[0].push(Task::LocalPostTo { topic });
                queues[queue as usize].extend([
                    Task::LocalWaitFrom { topic },
                    post(peer, link, Notify::Ready),
                    wait(peer, link, Notify::Ready),
                    Task::Read(Transfer::new(peer, link, slot(peer), staged)),
                    post(peer, link, Notify::Fin),
                    wait(peer, link, Notify::Fin),
                    Task::LocalPostTo { topic: topic + 1 },
                ]);
            }
            queues[0].push(copy(own, slot(rank)));
            let joins = (1..u64::from(ranks)).map(|queue| 2 * queue + 1);
            queues[0].extend(joins.map(|topic| Task::LocalWaitFrom { topic }));
        }
        queues
    };
    let collective = Collective::new(CollectiveOp::AllGather, rounds.into(), SUM.dtype);
    ((0..ranks).map(queues).collect(), collective)
}

/// An all-reduce of `ranks * rounds` elements by recursive halving and doubling. `ranks` is a power
/// of two.
pub fn halving_doubling(ranks: u32, rounds: u32) -> (Queues, Collective) {
    let link = Link::Sdma;
    let main = |rank: u32| {
        let mut tasks = Vec::new();
        for round in 0..rounds {
            tasks.push(copy(at(Input, round * ranks, ranks), at(Scratch, 0, ranks)));
            let widths = (0..ranks.ilog2()).map(|bit| 1 << bit);
            let halving = widths.clone().rev().map(|width| (width, true));
            for (width, reduces) in halving.chain(widths.map(|width| (width, false))) {
                let peer = rank ^ width;
                let owner = if reduces { rank } else { peer };
                let part = at(Scratch, owner / width * width, width);
                let ends = Transfer::new(peer, link, part, part);
                tasks.extend([
                    post(peer, link, Notify::Ready),
                    wait(peer, link, Notify::Ready),
                    if reduces {
                        Task::ReadReduce(ends, SUM)
                    } else {
                        Task::Read(ends)
                    },
                    post(peer, link, Notify::Fin),
                    wait(peer, link, Notify::Fin),
                ]);
            }
            tasks.push(copy(
                at(Scratch, 0, ranks),
                at(Output, round * ranks, ranks),
            ));
        }
        vec![tasks]
    };
    let count = u64::from(ranks * rounds);
    let collective = Collective::new(CollectiveOp::AllReduce, count, SUM.dtype);
    ((0..ranks).map(main).collect(), collective)
}
