//! The result of each collective, against layouts written out by hand.

use hccl_check::Buffer::{Input, Output, Scratch};
use hccl_check::CollectiveOp::*;
use hccl_check::{
    Collective, CollectiveOp, FindingKind, Link, Options, Schedule, Slice, Task, Transfer,
};

use crate::algorithms::{SUM, assemble, at, copy};
use crate::{check, kinds};

/// A part of the result: the rank that holds it, its offset, its length, the ranks whose inputs it
/// comes from, and its offset in those inputs. Offsets and lengths are in elements.
type Part = (u32, u32, u32, &'static [u32], u32);

fn pulling(parts: &[Part], collective: &Collective) -> Schedule {
    let buffer = if collective.op == Broadcast {
        Input
    } else {
        Output
    };
    let mut schedule = Schedule::new(2).unwrap();
    for &(rank, start, count, sources, from) in parts {
        for (nth, &peer) in sources.iter().enumerate() {
            let ends = Transfer::new(
                peer,
                Link::Sdma,
                at(buffer, start, count),
                at(Input, from, count),
            );
            let task = if nth == 0 {
                Task::Read(ends)
            } else {
                Task::ReadReduce(ends, SUM)
            };
            schedule.push(rank, 0, task).unwrap();
        }
    }
    schedule.collective = Some(collective.clone());
    schedule
}

fn collective(op: CollectiveOp, count: &[u64], send: &[u64], recv: &[u64]) -> Collective {
    let mut it = Collective::new(op, 0, SUM.dtype);
    it.count = count.into();
    it.send_displs = send.into();
    it.recv_displs = recv.into();
    it.root = 1;
    it.peer = 0;
    it
}

#[test]
fn each_collective_accepts_only_its_own_layout() {
    let even = |op| collective(op, &[3], &[], &[]);
    let exchange: &[Part] = &[
        (0, 0, 3, &[0], 0),
        (0, 3, 3, &[1], 0),
        (1, 0, 3, &[0], 3),
        (1, 3, 3, &[1], 3),
    ];
    let cases: [(Collective, &[Part]); 17] = [
        (
            even(AllReduce),
            &[(0, 0, 3, &[0, 1], 0), (1, 0, 3, &[0, 1], 0)],
        ),
        (even(Reduce), &[(1, 0, 3, &[0, 1], 0)]),
        (
            even(ReduceScatter),
            &[(0, 0, 3, &[0, 1], 0), (1, 0, 3, &[0, 1], 3)],
        ),
        (
            even(AllGather),
            &[
                (0, 0, 3, &[0], 0),
                (0, 3, 3, &[1], 0),
                (1, 0, 3, &[0], 0),
                (1, 3, 3, &[1], 0),
            ],
        ),
        (even(Gather), &[(1, 0, 3, &[0], 0), (1, 3, 3, &[1], 0)]),
        (even(Broadcast), &[(0, 0, 3, &[1], 0)]),
        (even(Scatter), &[(0, 0, 3, &[1], 0), (1, 0, 3, &[1], 3)]),
        (even(Send), &[(0, 0, 3, &[1], 0)]),
        (even(AllToAll), exchange),
        (even(AllToAllV), exchange),
        (even(BatchSendRecv), exchange),
        (
            collective(ReduceScatterV, &[2, 5], &[], &[]),
            &[(0, 0, 2, &[0, 1], 0), (1, 0, 5, &[0, 1], 2)],
        ),
        (
            collective(ReduceScatterV, &[2, 5], &[9, 1], &[]),
            &[(0, 0, 2, &[0, 1], 9), (1, 0, 5, &[0, 1], 1)],
        ),
        (
            collective(AllGatherV, &[0, 5], &[], &[]),
            &[(0, 0, 5, &[1], 0), (1, 0, 5, &[1], 0)],
        ),
        (
            collective(AllGatherV, &[2, 5], &[], &[9, 1]),
            &[
                (0, 9, 2, &[0], 0),
                (0, 1, 5, &[1], 0),
                (1, 9, 2, &[0], 0),
                (1, 1, 5, &[1], 0),
            ],
        ),
        (
            collective(AllToAllVC, &[1, 2, 3, 4], &[], &[]),
            &[
                (0, 0, 1, &[0], 0),
                (0, 1, 3, &[1], 0),
                (1, 0, 2, &[0], 1),
                (1, 2, 4, &[1], 3),
            ],
        ),
        (
            collective(
                AllToAllV,
                &[1, 2, 3, 0],
                &[10, 20, 30, 40],
                &[5, 15, 25, 35],
            ),
            &[
                (0, 5, 1, &[0], 10),
                (0, 15, 3, &[1], 30),
                (1, 25, 2, &[0], 20),
            ],
        ),
    ];
    for (collective, parts) in cases {
        let report = check(&pulling(parts, &collective));
        assert!(report.is_sound(), "{report}");
        for (nth, &(rank, start, count, sources, from)) in parts.iter().enumerate() {
            let others: &[u32] = if sources == [0] { &[1] } else { &[0] };
            for wrong in [
                (rank, start + 1, count, sources, from),
                (rank, start, count - 1, sources, from),
                (rank, start, count, others, from),
                (rank, start, count, sources, from + 1),
            ] {
                let mut parts = parts.to_vec();
                parts[nth] = wrong;
                let report = check(&pulling(&parts, &collective));
                assert!(
                    kinds(&report).contains(&FindingKind::Semantics),
                    "{wrong:?}: {report}"
                );
            }
        }
    }
}

fn messages(schedule: &Schedule) -> Vec<String> {
    check(schedule)
        .findings
        .into_iter()
        .map(|it| it.message)
        .collect()
}

#[test]
fn the_witness_names_the_range_and_what_it_lacks() {
    let reduce = collective(Reduce, &[4], &[], &[]);
    let parts: &[Part] = &[
        (1, 0, 1, &[1], 0),
        (1, 1, 1, &[0, 1, 0], 1),
        (1, 2, 1, &[0, 1], 0),
    ];
    let expected = [
        "OUTPUT[0..2] of rank 1 lacks INPUT[0..2] of rank 0",
        "OUTPUT[4..6] of rank 1 holds INPUT[0..2] of ranks 0-1 in place of INPUT[4..6] of ranks 0-1",
        "OUTPUT[6..8] of rank 1 is never written; it lacks INPUT[6..8] of ranks 0-1",
        "a task adds the input of rank 0 a second time, which spoils OUTPUT[2..4] of rank 1",
    ];
    assert_eq!(messages(&pulling(parts, &reduce)), expected);
}

#[test]
fn bytes_between_displaced_blocks_are_left_alone() {
    let gather = collective(AllGatherV, &[0, 2], &[], &[0, 1]);
    let schedule = pulling(&[(0, 1, 2, &[1], 0), (1, 1, 3, &[1], 0)], &gather);
    assert_eq!(
        messages(&schedule),
        ["OUTPUT[6..8] of rank 1 is written, but lies outside every block"]
    );
}

#[test]
fn a_batch_reduces_every_source_and_unused_garbage_is_harmless() {
    let fetch = Transfer::new(0, Link::Sdma, at(Scratch, 0, 1), at(Input, 0, 1));
    let batch = |srcs: Vec<Slice>| {
        let dst = at(Output, 0, 1);
        let tasks = vec![
            copy(at(Scratch, 50, 1), at(Scratch, 60, 1)),
            Task::Read(fetch),
            copy(at(Input, 0, 1), dst),
            Task::LocalBatchReduce {
                srcs,
                dst,
                reduction: SUM,
            },
        ];
        let mut schedule = assemble(&vec![vec![], vec![tasks]]);
        schedule.collective = Some(collective(Reduce, &[1], &[], &[]));
        messages(&schedule).concat()
    };
    assert_eq!(batch(vec![at(Scratch, 0, 1)]), "");
    assert!(
        batch(vec![at(Scratch, 0, 1), at(Scratch, 60, 1)])
            .contains("reads bytes that were never written")
    );
}

#[test]
fn arguments_that_do_not_fit_are_refused() {
    let mut far_root = collective(Scatter, &[1], &[], &[]);
    far_root.root = 2;
    for (collective, cause) in [
        (
            collective(AllToAllV, &[1, 2], &[], &[]),
            "takes 1 count or 4, not 2",
        ),
        (
            collective(AllGatherV, &[1], &[0, 1], &[]),
            "takes 0 send displacements",
        ),
        (
            collective(AllGather, &[u64::MAX], &[], &[]),
            "past the limit",
        ),
        (far_root, "the root is 2"),
    ] {
        let error = pulling(&[], &collective)
            .check(&Options::default())
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
