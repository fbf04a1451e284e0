//! Prepare order, within a pipeline and between two.

use std::thread;

use hccl::{
    ErrorKind,
    ReduceOp::Sum,
    pipeline::{Pipeline, Tiles},
    testing,
};
use test_support::{assert_fails, assert_invalid};

use crate::{
    fixture::{gaps, hold, ranks, shared, twin},
    progress::sum,
};

#[test]
fn a_task_reads_what_an_earlier_one_wrote_whatever_the_order_of_commits() {
    let seen = ranks(2, |comm, s| {
        let x = shared(s, &[1, 2])?;
        let y = gaps(s, 2)?;
        let z = gaps(s, 4)?;
        let pipeline = Pipeline::new(comm)?;
        let tiles = Tiles::new(1).with_repeat(2);
        let first = pipeline.all_reduce(&x, &y, tiles, Sum)?;
        let second = pipeline.all_gather(&y, &z, tiles)?;
        for is_first in [[true, true, false, false], [false, true, false, true]][pipeline.rank()] {
            if is_first {
                pipeline.commit(s, &first)?
            } else {
                pipeline.commit(s, &second)?
            }
        }
        pipeline.wait_all(s, &second)?;
        s.download(&z)
    });
    assert_eq!(seen, [[2, 4, 2, 4]; 2]);
}

#[test]
fn a_pipeline_follows_all_turns_of_another_groups_task() {
    let _delay = testing::inject_faults("link-delay ms=5").unwrap();
    let seen = ranks(2, |comm, s| {
        let x = shared(s, &[1, 2])?;
        let y = gaps(s, 2)?;
        let z = gaps(s, 2)?;
        let twin = twin(&comm)?;
        // The ranks will commit in different orders, which first calls cannot.
        for comm in [&comm, &twin] {
            comm.all_reduce_in_place(s, &mut s.zeros::<i32>(1)?, Sum)?;
        }
        let b = Pipeline::new(twin)?;
        let a = Pipeline::new(comm)?;
        let predecessor = a.all_reduce(&x, &y, Tiles::new(1).with_repeat(2), Sum)?;
        let before = sum(&b, s, 1)?;
        // Rank 0 asks before the predecessor is committed, and rank 1 after.
        if a.rank() == 1 {
            a.commit_all(s, &predecessor)?;
        }
        b.order_after(&predecessor)?;
        let after = b.all_reduce(&y, &z, Tiles::new(2), Sum)?;
        b.commit(s, &after)?;
        b.commit(s, &before)?;
        b.wait_blocking(&before)?;
        if a.rank() == 0 {
            a.commit(s, &predecessor)?;
            assert_fails(b.wait(s, &after), ErrorKind::NotReady, "follows task 0");
            a.commit(s, &predecessor)?;
            // Nothing but the predecessor's commit has queued it, since a query queues nothing.
            while b.query(&after)? == 0 {
                thread::yield_now();
            }
        }
        b.wait(s, &after)?;
        s.download(&z)
    });
    assert_eq!(seen, [[4, 8]; 2]);
}

#[test]
fn the_predecessor_may_be_committed_on_another_thread_and_restarted() {
    ranks(2, |comm, s| {
        let x = shared(s, &[1])?;
        let y = gaps(s, 1)?;
        let z = gaps(s, 1)?;
        let b = Pipeline::new(twin(&comm)?)?;
        let a = Pipeline::new(comm)?;
        let predecessor = a.all_reduce(&x, &y, Tiles::new(1), Sum)?;
        let before = sum(&b, s, 1)?;
        b.order_after(&predecessor)?;
        let after = b.all_reduce(&y, &z, Tiles::new(1), Sum)?;
        b.commit(s, &after)?;
        let other = s.device().new_stream()?;
        let held = hold(&other)?;
        thread::scope(|scope| {
            scope
                .spawn(|| a.commit(&other, &predecessor))
                .join()
                .unwrap()
        })?;
        a.wait(&other, &predecessor)?;
        a.restart(&predecessor)?;
        b.commit(s, &before)?;
        b.wait_blocking(&before)?;
        assert_eq!(b.query(&after)?, 0);
        drop(held);
        b.wait(s, &after)?;
        assert_eq!(s.download(&z)?, [4]);
        Ok(())
    });
}

#[test]
fn two_pipelines_can_follow_each_other_in_turn() {
    ranks(1, |comm, s| {
        let b = Pipeline::new(twin(&comm)?)?;
        let a = Pipeline::new(comm)?;
        let first = sum(&a, s, 1)?;
        let second = sum(&b, s, 1)?;
        assert_invalid(a.order_after(&first), "this pipeline's own");
        b.order_after(&first)?;
        let third = sum(&b, s, 1)?;
        a.order_after(&third)?;
        let fourth = sum(&a, s, 1)?;
        a.commit(s, &fourth)?;
        b.commit(s, &third)?;
        b.commit(s, &second)?;
        assert_fails(b.wait(s, &third), ErrorKind::NotReady, "follows task 0");
        a.commit(s, &first)?;
        a.wait(s, &fourth)?;
        assert_eq!(s.download(&fourth.output(0)?)?, [1]);
        Ok(())
    });
}

#[test]
fn a_predecessor_that_ends_early_fails_its_dependents() {
    ranks(1, |comm, s| {
        let b = Pipeline::new(twin(&comm)?)?;
        let c = Pipeline::new(twin(&comm)?)?;
        let a = Pipeline::new(comm)?;
        let predecessor = sum(&a, s, 1)?;
        b.order_after(&predecessor)?;
        let after = sum(&b, s, 1)?;
        drop(a);
        assert_fails(b.commit(s, &after), ErrorKind::Poisoned, "this one follows");
        assert_invalid(c.order_after(&predecessor), "will never finish");
        c.finalize().map(drop)
    });
}
