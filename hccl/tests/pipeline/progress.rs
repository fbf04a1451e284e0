//! Waits, queries, reuse and the end of a pipeline.

use std::{
    sync::{Arc, Barrier},
    time::Duration,
};

use hccl::{
    Comm, DeviceBuffer, ErrorKind,
    ReduceOp::Sum,
    Result, Stream,
    pipeline::{Handle, Pipeline, Tiles, kind::AllReduce},
    testing,
};
use test_support::{assert_fails, assert_invalid};

use crate::fixture::{consume, gaps, hold, produce, ranks, shared};

/// A sum of `turns` tiles of one element. Tile `t` holds `t + 1` on every rank.
pub fn sum<C>(pipeline: &Pipeline<C>, s: &Stream, turns: usize) -> Result<Handle<AllReduce<i32>>> {
    let send = shared(s, &Vec::from_iter(1..=turns as i32))?;
    let tiles = Tiles::new(1).with_repeat(turns);
    pipeline.all_reduce(&send, &gaps(s, turns)?, tiles, Sum)
}

#[test]
fn kernels_use_the_neighbouring_tiles_while_a_turn_is_in_flight() {
    let checked = Barrier::new(2);
    ranks(2, |comm, s| {
        let pipeline = Pipeline::new(comm)?;
        let task = sum(&pipeline, s, 3)?;
        pipeline.commit(s, &task)?;
        if pipeline.rank() == 0 {
            // Rank 1 withholds turn 1, which so stays in flight.
            pipeline.commit(s, &task)?;
            produce(s, task.input(2)?, vec![100])?;
            pipeline.wait(s, &task)?;
            let first = consume(s, task.output(0)?)?;
            s.synchronize()?;
            assert_eq!((first(), pipeline.query(&task)?), (vec![2], 1));
            assert_invalid(task.input(1), "may be in flight");
            assert_invalid(task.output(1), "may not have arrived");
        }
        checked.wait();
        pipeline.commit_all(s, &task)?;
        pipeline.wait_all(s, &task)?;
        assert_eq!(s.download(&task.output(2)?)?, [103]);
        Ok(())
    });
}

#[test]
fn a_turn_waits_for_the_kernel_before_its_commit_and_query_takes_no_wait() {
    ranks(2, |comm, s| {
        let pipeline = Pipeline::new(comm)?;
        let task = sum(&pipeline, s, 2)?;
        assert_eq!(pipeline.query(&task)?, 0);
        let held = hold(s)?;
        produce(s, task.input(0)?, vec![50])?;
        pipeline.commit(s, &task)?;
        assert_eq!(pipeline.query(&task)?, 0);
        drop(held);
        while pipeline.query(&task)? == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(s.download(&task.output(0)?)?, [100]);
        pipeline.commit(s, &task)?;
        pipeline.wait_blocking(&task)?;
        pipeline.wait_blocking(&task)?;
        assert_eq!(pipeline.query(&task)?, 2);
        Ok(())
    });
}

#[test]
fn a_wait_is_a_future_on_any_executor() {
    ranks(2, |comm, s| {
        let pipeline = Pipeline::new(comm)?;
        let task = sum(&pipeline, s, 2)?;
        let held = hold(s)?;
        pipeline.commit_all(s, &task)?;
        let first = pipeline.wait_async(&task)?;
        let second = pipeline.wait_async(&task)?;
        assert!(!first.query()?);
        drop(held);
        pollster::block_on(first)?;
        let tokio = tokio::runtime::Builder::new_current_thread().build();
        tokio.unwrap().block_on(second)?;
        let other = s.device().new_stream()?;
        assert_eq!(other.download(&task.output(1)?)?, [4]);
        Ok(())
    });
}

#[test]
fn a_decode_loop_reuses_one_plan() {
    let _jitter = testing::inject_faults("jitter seed=3").unwrap();
    ranks(3, |comm, s| {
        let pipeline = Pipeline::new(comm)?;
        let task = sum(&pipeline, s, 2)?;
        let mut seen = Vec::new();
        for step in 0..40 {
            for turn in 0..2 {
                produce(s, task.input(turn)?, vec![2 * step + turn as i32])?;
                pipeline.commit(s, &task)?;
            }
            assert_invalid(pipeline.restart(&task), "only 0 of the 2 turns");
            for turn in 0..2 {
                pipeline.wait(s, &task)?;
                seen.push(consume(s, task.output(turn)?)?);
            }
            pipeline.restart(&task)?;
        }
        s.synchronize()?;
        let seen = Vec::from_iter(seen.into_iter().flat_map(|seen| seen()));
        assert_eq!(seen, Vec::from_iter((0..80).map(|x| 3 * x)));
        Ok(())
    });
}

#[test]
fn a_step_can_be_captured_and_replayed() {
    ranks(2, |comm, s| {
        let send = shared(s, &[0; 2])?;
        let recv = gaps(s, 4)?;
        let pipeline = Pipeline::new(comm)?;
        let task = pipeline.all_gather(&send, &recv, Tiles::new(1).with_repeat(2))?;
        let step = |s: &Stream| {
            pipeline.commit(s, &task)?;
            pipeline.commit(s, &task)?;
            if s.capture_id()?.is_some() {
                assert_invalid(pipeline.wait_blocking(&task), "recorded into a graph");
            }
            pipeline.wait(s, &task)?;
            pipeline.wait(s, &task)?;
            pipeline.restart(&task)
        };
        step(s)?;
        s.synchronize()?;
        let graph = s.capture(step)?;
        for base in [10, 20, 30] {
            let own = base + 2 * pipeline.rank() as i32;
            s.upload_into(&[own, own + 1], &mut send.view_mut())?;
            match base {
                20 => step(s)?,
                _ => graph.replay(s)?,
            }
            assert_eq!(s.download(&recv)?, Vec::from_iter(base..base + 4));
        }
        Ok(())
    });
}

#[test]
fn the_limits_of_63_handles_and_255_turns_do_not_bind() {
    ranks(2, |comm, s| {
        let pipeline = Pipeline::new(comm)?;
        let long = sum(&pipeline, s, 300)?;
        let many = (0..100).map(|_| sum(&pipeline, s, 1));
        let many = many.collect::<Result<Vec<_>>>()?;
        many.iter()
            .rev()
            .try_for_each(|task| pipeline.commit(s, task))?;
        pipeline.commit_all(s, &long)?;
        pipeline.wait(s, &many[99])?;
        assert_eq!(s.download(&many[99].output(0)?)?, [2]);
        assert_eq!(pipeline.query(&long)?, 300);
        assert_eq!(s.download(&long.output(299)?)?, [600]);
        Ok(())
    });
}

#[test]
fn a_task_keeps_its_memory_until_it_has_run_and_no_longer() {
    ranks(1, |comm, s| {
        let memory = Arc::new(s.zeros::<i32>(1)?);
        let pipeline = Pipeline::new(comm)?;
        // SAFETY: the address holds one element for as long as `memory` lives.
        let lent = unsafe {
            DeviceBuffer::<i32>::from_raw(s.device(), memory.as_raw(), 1, memory.clone())
        };
        let task = pipeline.all_reduce_in_place(&lent?.into(), Tiles::new(1), Sum)?;
        let held = hold(s)?;
        pipeline.commit(s, &task)?;
        pipeline.wait(s, &task)?;
        drop(task);
        assert_eq!(Arc::strong_count(&memory), 2);
        drop(held);
        s.synchronize()?;
        assert_eq!(Arc::strong_count(&memory), 1);
        Ok(())
    });
}

fn still_works(comm: &Comm, s: &Stream) -> Result<()> {
    let mut x = s.upload(&[1])?;
    comm.all_reduce_in_place(s, &mut x, Sum)?;
    assert_eq!(s.download(&x)?, [comm.size() as i32]);
    Ok(())
}

#[test]
fn every_way_of_ending_lets_the_work_finish_and_frees_the_communicator() {
    ranks(2, |mut comm, s| {
        for way in 0..5 {
            let recv = gaps(s, 1)?;
            let pipeline = Pipeline::new(&mut comm)?;
            let task = pipeline.all_reduce(&shared(s, &[21])?, &recv, Tiles::new(1), Sum)?;
            let held = hold(s)?;
            pipeline.commit(s, &task)?;
            drop(task);
            if way < 3 {
                let ending = pipeline.finalize_async()?;
                assert!(!ending.query()?);
                drop(held);
                match way {
                    0 => drop(ending.wait()?),
                    1 => drop(pollster::block_on(ending)?),
                    _ => drop(ending),
                }
            } else {
                drop(held);
                match way {
                    3 => drop(pipeline.finalize()?),
                    _ => drop(pipeline),
                }
            }
            assert_eq!(s.download(&recv)?, [42]);
            still_works(&comm, s)?;
        }
        Ok(())
    });
}

#[test]
fn the_communicator_is_lent_between_tasks() {
    ranks(2, |comm, s| {
        let stream = comm.device().new_stream()?;
        let mut pipeline = Pipeline::builder().with_stream(stream).build(comm)?;
        assert_eq!((pipeline.size(), pipeline.queue_count()), (2, 0));
        let task = sum(&pipeline, s, 2)?;
        pipeline.commit(s, &task)?;
        assert_invalid(pipeline.comm(), "only 1 of the 2 turns of task 0");
        pipeline.commit(s, &task)?;
        still_works(pipeline.comm()?, s)?;
        still_works(&pipeline.finalize()?, s)
    });
}

#[test]
fn a_peer_that_never_commits_costs_one_deadline() {
    let done = Barrier::new(2);
    let outcome = hccl::spawn(2, |comm| {
        let s = comm.device().new_stream()?;
        let builder = Pipeline::builder().with_timeout(Duration::from_millis(100));
        let pipeline = builder.build(comm)?;
        let task = sum(&pipeline, &s, 2)?;
        if pipeline.rank() == 0 {
            pipeline.commit(&s, &task)?;
            assert_fails(pipeline.wait_blocking(&task), ErrorKind::Timeout, "100ms");
            assert_fails(pipeline.commit(&s, &task), ErrorKind::Poisoned, "100ms");
        }
        done.wait();
        Ok(())
    });
    assert!(outcome.is_ok(), "{outcome:?}");
}

#[test]
fn a_call_that_fails_ends_the_pipeline() {
    let _fault = testing::inject_faults("fail call=HcclAllReduce nth=2").unwrap();
    ranks(1, |comm, s| {
        let pipeline = Pipeline::new(comm)?;
        let task = sum(&pipeline, s, 3)?;
        pipeline.commit(s, &task)?;
        pipeline.check()?;
        let error = pipeline.commit(s, &task).unwrap_err();
        assert_fails(pipeline.check(), ErrorKind::Poisoned, "HcclAllReduce");
        assert_eq!(error.call(), Some("HcclAllReduce"));
        assert_fails(
            pipeline.wait(s, &task),
            ErrorKind::Poisoned,
            "HcclAllReduce",
        );
        assert_fails(pipeline.finalize(), ErrorKind::Poisoned, "HcclAllReduce");
        Ok(())
    });
}

#[test]
fn a_turn_that_fails_on_the_device_fails_its_wait() {
    let _fault = testing::inject_faults("break-link rank=0 peer=1").unwrap();
    let formed = Barrier::new(2);
    let outcome = hccl::spawn(2, |comm| {
        formed.wait();
        let s = comm.device().new_stream()?;
        let pipeline = Pipeline::new(comm)?;
        let task = sum(&pipeline, &s, 1)?;
        let waited = pipeline
            .commit(&s, &task)
            .and_then(|()| pipeline.wait_blocking(&task));
        Ok([waited.is_err(), pipeline.finalize().is_err()])
    });
    assert_eq!(outcome.unwrap(), [[true; 2]; 2]);
}
