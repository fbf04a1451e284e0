//! Faults between ranks.

use hccl_check::FindingKind::{CallMismatch, Deadlock, EarlyFree, MemoryConflict};
use serde_json::json;

use super::{Script, X, Y};

#[test]
fn two_puts_to_one_range_need_a_declared_order() {
    let mut script = Script::new(3);
    script.put_to(0, 2, json!([[Y, 32]]));
    let second = |it: &mut Script| _ = it.put_to(1, 2, json!([[Y + 24, 32]]));
    let declare = |it: &mut Script, awaited: &str| {
        it.add(0, "signal", json!({"token": "done"}));
        it.add(1, "await", json!({"token": awaited}));
        second(it);
    };
    assert_eq!(
        script.then(|it| _ = it.put_to(1, 2, json!([[Y + 32, 32]]))),
        []
    );
    assert_eq!(script.then(|it| declare(it, "done")), [MemoryConflict]);
    script.sync(0, 1);
    assert_eq!(script.then(|it| declare(it, "other")), [MemoryConflict]);
    assert_eq!(script.then(|it| declare(it, "done")), []);
    assert_eq!(
        script.then(|it| _ = it.add(2, "free", json!({"address": Y}))),
        [EarlyFree]
    );
    second(&mut script);
    let finding = &script.check().findings[0];
    let bytes = finding.bytes.as_ref().unwrap();
    assert_eq!((bytes.rank, bytes.range.clone()), (Some(2), 24..32));
    assert_eq!(
        [0, 1].map(|it| finding.witness[it].rank),
        [Some(0), Some(1)]
    );
}

#[test]
fn the_items_of_one_put_may_not_overlap() {
    let add = |it: &mut Script| _ = it.put_to(0, 1, json!([[Y, 16], [Y + 8, 16]]));
    assert_eq!(Script::new(2).then(add), [MemoryConflict]);
}

#[test]
fn a_collective_orders_ranks_only_along_its_data() {
    for (root, expected) in [(0, vec![]), (1, vec![MemoryConflict])] {
        let mut script = Script::new(2);
        (0..2).for_each(|rank| _ = script.barrier(rank, 1));
        script.put_to(0, 1, json!([[X, 64]]));
        for rank in 0..2 {
            script.with_peers(
                rank,
                1,
                json!({"collective": {"terms": "broadcast", "from": [root]}}),
            );
        }
        assert_eq!(script.then(|it| _ = it.work(1, 1, "reads", X)), expected);
    }
}

#[test]
fn a_collective_may_read_its_input_before_its_peers_arrive() {
    let mut script = Script::new(2);
    (0..2).for_each(|rank| _ = script.barrier(rank, 1));
    script.put_to(0, 1, json!([[X, 64]]));
    script.barrier(0, 1);
    let peers = json!({"collective": {"terms": "barrier"}});
    let call = json!({"stream": 1, "member": [7, 1, 2], "peers": peers, "reads": [[X, 64]]});
    assert_eq!(
        script.then(|it| _ = it.add(1, "work", call)),
        [MemoryConflict]
    );
}

#[test]
fn a_ring_that_sends_first_deadlocks_and_a_batch_does_not() {
    let mut apart = Script::new(3);
    let mut batched = Script::new(3);
    let mut sends = Vec::new();
    for rank in 0..3 {
        let next = [(rank + 1) % 3];
        let previous = [(rank + 2) % 3];
        sends.push((Some(rank), Some(apart.messages(rank, &next, &[]))));
        apart.messages(rank, &[], &previous);
        batched.messages(rank, &next, &previous);
    }
    assert!(batched.check().is_sound());
    let report = apart.check();
    assert_eq!(crate::kinds(&report), [Deadlock]);
    let cycle = report.findings[0]
        .witness
        .iter()
        .map(|it| (it.rank, it.line));
    assert_eq!(cycle.collect::<Vec<_>>(), sends);
}

#[test]
fn ranks_that_are_killed_while_each_waits_for_the_other_have_deadlocked() {
    let mut script = Script::new(2);
    script.messages(0, &[], &[1]);
    assert_eq!(script.then(|it| _ = it.messages(1, &[], &[0])), [Deadlock]);
    assert_eq!(script.then(|it| _ = it.barrier(1, 1)), [Deadlock]);
}

#[test]
fn a_missing_call_is_a_deadlock_only_if_it_could_not_have_come() {
    let mut script = Script::new(3);
    script.barrier(0, 1);
    script.barrier(2, 1);
    script.work(0, 1, "reads", X);
    let report = script.check();
    assert!(report.is_sound());
    assert!(
        report.notes[0].starts_with("the trace of rank 1 ends while"),
        "{report}"
    );
    assert!(
        report.notes[1].starts_with("not checked: 1 call "),
        "{report}"
    );
    assert_eq!(
        script.then(|it| _ = it.add(0, "failure", json!({}))),
        [Deadlock]
    );
    assert_eq!(
        script.then(|it| _ = it.add(1, "leave", json!({"member": [7, 1, 3]}))),
        [Deadlock]
    );
}

#[test]
fn ranks_agree_on_each_call() {
    let mut script = Script::new(2);
    for terms in ["sum of 4", "sum of 8"] {
        script.barrier(0, 1);
        script.with_peers(1, 1, json!({"collective": {"terms": terms}}));
    }
    script.messages(0, &[1], &[]);
    script.with_peers(
        1,
        1,
        json!({"messages": {"sends": [], "recvs": [[0, "2 fp64"]]}}),
    );
    let report = script.check();
    assert_eq!(crate::kinds(&report), [CallMismatch, CallMismatch]);
    assert!(
        report.findings[0]
            .message
            .ends_with("barrier on its rank 0, but sum of 4 on its rank 1")
    );
    assert_eq!(
        report.findings[1].message,
        "rank 0 sends 4 fp32, but rank 1 receives 2 fp64"
    );
}

#[test]
fn an_own_signal_does_not_carry_the_waits_of_other_threads() {
    for (token, expected) in [("landed", vec![]), ("own:landed", vec![MemoryConflict])] {
        let mut script = Script::new(2);
        (0..2).for_each(|rank| _ = script.barrier(rank, 1));
        script.put_to(0, 1, json!([[Y, 64]]));
        script.work(0, 2, "reads", X);
        script.sync(0, 2);
        script.sync(0, 1);
        script.add(0, "signal", json!({"thread": 2, "token": token}));
        script.add(1, "await", json!({"token": token}));
        script.work(1, 1, "reads", Y);
        assert_eq!(
            script.then(|it| _ = it.put_to(1, 0, json!([[X, 64]]))),
            expected
        );
    }
}
