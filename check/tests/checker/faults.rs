//! Each kind of finding, with its witness.

use hccl_check::Buffer::{Input, Output, Scratch};
use hccl_check::FindingKind::*;
use hccl_check::Link::{Rdma, Sdma};
use hccl_check::Notify::{Fin, FinAck, Ready};
use hccl_check::{DumpFormat, Options, Report, Schedule, Task, Transfer};

use crate::algorithms::{Queues, SUM, assemble, at, copy, post, wait};
use crate::{check, kinds};

fn report(queues: Queues) -> Report {
    check(&assemble(&queues))
}

fn witness(report: &Report, finding: usize) -> Vec<(u32, u32, u32)> {
    let sites = report.findings[finding].witness.iter();
    sites
        .map(|site| (site.rank.unwrap(), site.queue.unwrap(), site.index))
        .collect()
}

fn fill(start: u32, count: u32) -> Task {
    copy(at(Input, start, count), at(Output, start, count))
}

#[test]
fn a_cycle_lists_its_waits_and_not_those_stuck_behind_it() {
    let mut ranks: Queues = (0..3)
        .map(|r| {
            vec![vec![
                wait((r + 1) % 3, Sdma, Ready),
                post((r + 2) % 3, Sdma, Ready),
            ]]
        })
        .collect();
    ranks[0][0].push(post(3, Sdma, Fin));
    ranks.push(vec![vec![wait(0, Sdma, Fin)]]);
    let report = report(ranks);
    assert_eq!(kinds(&report), [Deadlock]);
    assert_eq!(witness(&report, 0), [(0, 0, 0), (1, 0, 0), (2, 0, 0)]);
    assert!(
        report.findings[0]
            .message
            .contains("rank 0 queue 0 #0 awaits rank 1 queue 0 #1")
    );
}

#[test]
fn every_fault_of_a_schedule_is_reported() {
    let mut schedule = assemble(&vec![
        vec![vec![fill(0, 4), post(1, Sdma, Fin)], vec![fill(2, 4)]],
        vec![vec![
            copy(at(Input, 6, 4), at(Output, 0, 3)),
            wait(0, Rdma, Fin),
        ]],
    ]);
    schedule.set_buffers(&"16,16".parse().unwrap());
    let report = check(&schedule);
    let all = [
        QueueShape,
        QueueShape,
        OutOfBounds,
        SizeMismatch,
        Deadlock,
        UnmatchedPost,
        MemoryConflict,
    ];
    assert_eq!(kinds(&report), all);
    let bytes = |finding: usize| {
        report.findings[finding]
            .bytes
            .clone()
            .map(|it| (it.rank, it.buffer, it.range))
    };
    assert_eq!(bytes(2), Some((Some(1), "INPUT".into(), 12..20)));
    assert_eq!(bytes(6), Some((Some(0), "OUTPUT".into(), 4..8)));
    assert_eq!(
        [witness(&report, 4), witness(&report, 5)],
        [[(1, 0, 1)], [(0, 0, 1)]]
    );
}

#[test]
fn skipped_checks_are_noted() {
    let mut schedule = assemble(&vec![vec![vec![fill(0, 4)]], vec![vec![fill(0, 4)]]]);
    schedule
        .set_rank_buffers(1, &"OUTPUT=7".parse().unwrap())
        .unwrap();
    let report = check(&schedule);
    assert_eq!(witness(&report, 0), [(1, 0, 0)]);
    assert!(report.notes[0].starts_with("bounds were not checked in INPUT, OUTPUT"));
    assert!(report.notes[1].starts_with("the result was not checked"));
}

#[test]
fn order_through_a_third_rank_counts() {
    let write = Task::Write(Transfer::new(2, Sdma, at(Input, 0, 1), at(Input, 0, 1)));
    let report = report(vec![
        vec![vec![write, post(1, Sdma, Fin)]],
        vec![vec![wait(0, Sdma, Fin), post(2, Sdma, Fin)]],
        vec![vec![wait(1, Sdma, Fin), fill(0, 1)]],
    ]);
    assert!(report.is_sound(), "{report}");
}

#[test]
fn an_rdma_source_is_in_use_until_the_peer_acknowledges() {
    let exchange = |link, answer_first: bool| {
        let write = Task::Write(Transfer::new(1, link, at(Output, 0, 1), at(Scratch, 0, 1)));
        let mut receiver = vec![wait(0, link, Fin), post(0, link, FinAck)];
        receiver.rotate_left(answer_first.into());
        let sender = vec![write, post(1, link, Fin), wait(1, link, FinAck), fill(0, 1)];
        kinds(&report(vec![vec![sender], vec![receiver]]))
    };
    assert_eq!(exchange(Rdma, false), []);
    assert_eq!(exchange(Rdma, true), [MemoryConflict]);
    assert_eq!(exchange(Sdma, true), []);
}

#[test]
fn reductions_may_overlap_unless_strict_and_an_unawaited_one_is_noted() {
    let add = || {
        vec![vec![Task::WriteReduce(
            Transfer::new(0, Sdma, at(Input, 0, 1), at(Output, 0, 1)),
            SUM,
        )]]
    };
    let schedule = assemble(&vec![vec![vec![fill(1, 1)]], add(), add()]);
    let lenient = check(&schedule);
    assert!(lenient.is_sound());
    assert!(lenient.notes[0].contains("rank 0 can end while its OUTPUT is still in use"));
    let mut options = Options::default();
    options.strict_reduce = true;
    assert_eq!(
        witness(&schedule.check(&options).unwrap(), 0),
        [(1, 0, 0), (2, 0, 0)]
    );
}

#[test]
fn loops_of_one_group_run_in_parallel() {
    let body = |group, index| {
        [
            Task::LoopStart { group, index },
            fill(0, 1),
            Task::LoopEnd { group, index },
        ]
    };
    let around = |second| {
        let tasks = [
            &[fill(0, 1)][..],
            &body(0, 0),
            &body(second, 1),
            &[fill(0, 1)],
        ];
        report(vec![vec![tasks.concat()]])
    };
    assert!(around(1).is_sound());
    assert_eq!(kinds(&around(0)), [MemoryConflict]);
    assert_eq!(witness(&around(0), 0), [(0, 0, 2), (0, 0, 5)]);
    for broken in [&body(0, 0)[..2], &body(0, 0)[1..]] {
        assert_eq!(kinds(&report(vec![vec![broken.to_vec()]])), [QueueShape]);
    }
}

#[test]
fn a_wait_that_either_queue_can_satisfy_orders_neither() {
    let up = |topic| Task::LocalPostTo { topic };
    let down = |topic| Task::LocalWaitFrom { topic };
    let main = vec![up(1), up(2), down(0), fill(0, 1), down(0)];
    let quick = vec![down(1), fill(0, 1), up(0)];
    let slow = vec![down(2), fill(1, 1), fill(2, 1), fill(3, 1), up(0)];
    let report = report(vec![vec![main, quick, slow]]);
    assert_eq!(kinds(&report), [MemoryConflict]);
}

#[test]
fn findings_past_the_limit_are_counted() {
    let report = report(
        [vec![vec![fill(0, 1)]]]
            .into_iter()
            .chain((1..150).map(|_| {
                vec![vec![Task::Write(Transfer::new(
                    0,
                    Sdma,
                    at(Input, 0, 1),
                    at(Output, 0, 1),
                ))]]
            }))
            .collect(),
    );
    assert_eq!(
        (report.findings.len(), report.omitted),
        (10_000, 150 * 149 / 2 - 10_000)
    );
}

fn kinds_of_tasks(schedule: &Schedule, rank: u32, queue: u32) -> String {
    let name = |task: &Task| {
        task.to_string()
            .split('[')
            .next()
            .unwrap()
            .replace("Local", "")
    };
    schedule
        .tasks(rank, queue)
        .iter()
        .map(name)
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn the_bilateral_view_shows_a_transfer_on_both_ranks() {
    let write = Task::Write(Transfer::new(1, Rdma, at(Input, 0, 1), at(Output, 1, 1)));
    let view = assemble(&vec![
        vec![vec![
            wait(1, Rdma, Ready),
            write,
            post(1, Rdma, Fin),
            wait(1, Rdma, FinAck),
        ]],
        vec![vec![
            post(0, Rdma, Ready),
            wait(0, Rdma, Fin),
            post(0, Rdma, FinAck),
        ]],
    ])
    .bilateral()
    .unwrap();
    let queues =
        [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(rank, queue)| kinds_of_tasks(&view, rank, queue));
    let expected = [
        "PostToShadow Wait PostToShadow PostToShadow WaitFromShadow Wait",
        "WaitFromShadow WaitFromShadow Write WaitFromShadow Post PostToShadow",
        "PostToShadow Post PostToShadow WaitFromShadow Wait Post",
        "WaitFromShadow WaitFromShadow BeingWritten PostToShadow",
    ];
    assert_eq!(queues, expected);
    let seen = Transfer::new(0, Rdma, at(Output, 1, 1), at(Input, 0, 1));
    assert_eq!(view.tasks(1, 1)[2], Task::BeingWritten(seen));

    let reread = Schedule::read(view.to_dump(DumpFormat::Classic).as_bytes()).unwrap();
    assert_eq!(reread, [view]);
    let refusal = reread[0].check(&Options::default()).unwrap_err();
    assert!(refusal.to_string().contains("bilateral view"), "{refusal}");
}
