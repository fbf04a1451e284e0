//! What hangs a kernel or corrupts its memory is an error here.

use hccl::{
    DataType, Device, ErrorKind,
    ReduceOp::{Prod, Sum},
    Splits, bf16,
    pipeline::{Pipeline, Tiles, Windows, Write},
};
use test_support::{assert_fails, assert_invalid};

use crate::{
    fixture::{gaps, ranks, shared, twin},
    progress::sum,
};

#[test]
fn a_bad_task_is_refused_and_takes_no_place_in_the_order() {
    ranks(2, |comm, s| {
        let p = Pipeline::new(comm)?;
        let x = gaps(s, 8)?;
        let y = gaps(s, 8)?;
        let empty = gaps(s, 0)?;
        let tiles = |count, repeat| Tiles::new(count).with_repeat(repeat);

        assert_invalid(p.all_reduce(&empty, &y, tiles(1, 1), Sum), "send holds 0");
        assert_invalid(p.all_reduce(&x, &y, tiles(0, 1), Sum), "one element");
        assert_invalid(p.all_to_all(&x, &y, tiles(0, 1)), "one element");
        assert_invalid(p.all_reduce(&x, &y, tiles(1, 0), Sum), "at least 1");
        assert_invalid(p.all_reduce(&x, &y, tiles(3, 3), Sum), "needs 9");
        assert_invalid(
            p.all_gather(&x, &y, tiles(2, 2).with_stride(5)),
            "recv holds 8 elements, but needs 9",
        );
        assert_invalid(
            p.reduce_scatter(&x, &y, tiles(2, 2).with_stride(3), Sum),
            "overlap",
        );
        assert_invalid(
            p.all_reduce(&x, &y, tiles(2, 2).with_stride(4), Sum),
            "no stride",
        );
        assert_invalid(p.all_to_all(&x, &x, tiles(1, 1)), "send and recv overlap");
        assert_invalid(p.all_gather(&x.share(3..)?, &x, tiles(2, 1)), "overlap");

        assert_invalid(p.all_gather(&x, &y, tiles(usize::MAX, 2)), "limit");
        assert_invalid(p.all_gather(&x, &y, tiles(2, usize::MAX)), "limit");
        assert_invalid(
            p.all_gather(&x, &y, tiles(2, 1).with_stride(usize::MAX)),
            "recv holds 8",
        );
        let nothing = Splits::new([0, 0])?;
        assert_invalid(
            p.all_to_all_v(&x, &nothing, &y, &nothing, usize::MAX),
            "limit",
        );

        let halves = shared(s, &[bf16::ONE])?;
        let more = shared(s, &[bf16::ONE])?;
        let product = p.all_reduce(&halves, &more, tiles(1, 1), Prod);
        assert_fails(product, ErrorKind::Unsupported, "prod of bf16");

        let even = Splits::new([2, 2])?;
        let floats = s.zeros_dyn(DataType::F32, 8)?;
        let mixed = p.all_to_all_v(&x.clone().into_dyn(), &even, &floats.into(), &even, 1);
        assert_invalid(mixed, "send holds i32, but recv holds f32");
        assert_invalid(
            p.all_to_all_v(&x, &even, &y, &even, 2),
            "ranks 0 and 1 overlap",
        );
        assert_invalid(p.all_to_all_v(&x, &even, &y, &nothing, 1), "sends itself 2");
        assert_invalid(
            p.all_to_all_v(&x, &Splits::new([2])?, &y, &even, 1),
            "for 1 ranks",
        );

        let task = sum(&p, s, 1)?;
        p.commit(s, &task)?;
        p.wait(s, &task)?;
        assert_eq!(s.download(&task.output(0)?)?, [2]);
        assert_invalid(task.output(1), "no turn 1");
        Ok(())
    });
}

#[test]
fn what_belongs_to_another_device_is_refused() {
    ranks(1, |mut comm, s| {
        let away = Device::new(1)?.new_stream()?;
        let windows = Windows::new(&away, 8)?;
        let builder = Pipeline::builder;
        assert_invalid(builder().with_windows(windows).build(&mut comm), "device 1");
        let stream = away.device().new_stream()?;
        assert_invalid(builder().with_stream(stream).build(&mut comm), "device 1");

        let p = Pipeline::new(comm)?;
        let foreign = p.all_reduce_in_place(&gaps(&away, 1)?, Tiles::new(1), Sum);
        assert_invalid(foreign, "the buffer is of device 1");
        let task = sum(&p, s, 1)?;
        assert_invalid(p.commit(&away, &task), "the stream is of device 1");
        p.commit(s, &task)?;
        assert_invalid(p.wait(&away, &task), "the stream is of device 1");
        p.wait(s, &task)
    });
}

#[test]
fn a_handle_of_another_pipeline_is_refused() {
    ranks(1, |comm, s| {
        let b = Pipeline::new(twin(&comm)?)?;
        let a = Pipeline::new(comm)?;
        let task = sum(&a, s, 1)?;
        assert_invalid(b.query(&task), "another pipeline's");
        assert_invalid(b.commit(s, &task), "another pipeline's");
        assert_invalid(b.wait(s, &task), "another pipeline's");
        assert_invalid(b.restart(&task), "another pipeline's");
        Ok(())
    });
}

#[test]
fn iterating_needs_a_step_size_that_divides_the_group() {
    ranks(3, |mut comm, s| {
        for step in [0, 2, 6] {
            let built = Pipeline::builder().with_step_size(step).build(&mut comm);
            assert_invalid(built, "does not divide 3 ranks");
        }
        let p = Pipeline::new(comm)?;
        let splits = Splits::new([1; 3])?;
        let task = p.all_to_all_v(&gaps(s, 3)?, &splits, &gaps(s, 3)?, &splits, 1)?;
        assert_invalid(p.destinations(&task).map(drop), "no step size");
        assert_invalid(p.sources(s, &task).map(drop), "no step size");
        assert_invalid(task.input_for(0, 3), "no rank 3");
        Ok(())
    });
}

#[test]
fn an_extra_commit_and_an_early_or_extra_wait_are_refused() {
    ranks(2, |comm, s| {
        let p = Pipeline::new(comm)?;
        let task = sum(&p, s, 2)?;
        assert_invalid(
            p.wait(s, &task),
            "turn 0 of task 0 (all_reduce) is not committed",
        );
        assert_invalid(p.wait_blocking(&task), "not committed");
        assert_invalid(p.wait_async(&task), "not committed");
        p.commit(s, &task)?;
        assert_invalid(p.wait_all(s, &task), "turn 1");
        p.commit(s, &task)?;
        assert_invalid(p.commit(s, &task), "have been committed");
        p.wait(s, &task)?;
        p.wait(s, &task)?;
        assert_invalid(p.wait(s, &task), "have been waited for");
        assert_eq!(s.download(&task.output(1)?)?, [4]);
        Ok(())
    });
}

#[test]
fn a_wait_behind_an_uncommitted_task_names_it() {
    ranks(2, |comm, s| {
        let p = Pipeline::new(comm)?;
        let first = sum(&p, s, 2)?;
        let second = sum(&p, s, 1)?;
        p.commit(s, &second)?;
        p.commit(s, &first)?;
        let words = "of task 1 (all_reduce) is held back: only 1 of the 2 turns of task 0";
        assert_invalid(p.wait(s, &second), words);
        assert_invalid(p.wait_blocking(&second), words);
        assert_eq!(p.query(&second)?, 0);
        p.commit(s, &first)?;
        p.wait_blocking(&second)
    });
}

#[test]
fn finalizing_with_uncommitted_turns_fails_and_a_half_done_task_poisons() {
    ranks(1, |mut comm, s| {
        let p = Pipeline::new(&mut comm)?;
        let _untouched = sum(&p, s, 2)?;
        assert_invalid(p.finalize_async(), "only 0 of the 2 turns");
        comm.check()?;

        let p = Pipeline::new(&mut comm)?;
        p.commit(s, &sum(&p, s, 2)?)?;
        assert_invalid(p.finalize(), "only 1 of the 2 turns");
        assert_fails(
            comm.barrier(s),
            ErrorKind::Poisoned,
            "a pipeline ended early",
        );
        Ok(())
    });
}

#[test]
fn a_blocking_finalize_after_a_queued_batch_is_refused() {
    ranks(1, |mut comm, s| {
        let windows = Windows::new(s, 4)?;
        s.fill(&mut windows.outbound().view_mut(), 7)?;
        let builder = Pipeline::builder().with_windows(windows.clone());
        let p = builder.with_queues(2).build(&mut comm)?;
        let _batch = p.batch_write(s, 1, &[Write::new(0..2, 0, 1)])?;
        assert_invalid(p.finalize(), "use `finalize_async`");
        assert_eq!(s.download(windows.inbound())?, [0, 7, 7, 0]);
        comm.check()
    });
}

#[test]
fn a_write_outside_the_windows_or_the_group_is_refused() {
    ranks(2, |mut comm, s| {
        let send = shared(s, &[0u8; 8])?;
        let splits = Splits::new([4, 4])?;
        let bare = Pipeline::new(&mut comm)?;
        assert_invalid(bare.batch_write(s, 0, &[]), "no windows");
        assert_invalid(bare.all_to_all_v_write(&send, &splits, 0), "no windows");
        assert_invalid(Windows::new(s, 0), "one byte");
        drop(bare);

        let builder = Pipeline::builder().with_windows(Windows::new(s, 8)?);
        let p = builder.build(comm)?;
        let write = |writes: &[Write]| p.batch_write(s, 0, writes);
        assert_invalid(write(&[Write::new(0..1, 2, 0)]), "no rank 2");
        assert_invalid(
            write(&[Write::new(4..9, 1, 0)]),
            "4..9 do not lie within the out window",
        );
        assert_invalid(
            write(&[Write::new(0..4, 1, 5)]),
            "5..9 do not lie within the in window",
        );
        assert_invalid(write(&[Write::new(0..4, 1, usize::MAX)]), "the in window");
        assert_invalid(
            write(&[Write::new(0..4, 1, 0), Write::new(0..4, 1, 3)]),
            "overlap",
        );
        assert_invalid(p.batch_write(s, 1, &[]), "no queue 1");
        assert_invalid(p.queue_barrier(0), "`with_queues`");
        assert_invalid(p.all_to_all_v_write(&send, &splits, 5), "the in window");
        assert_invalid(
            p.all_to_all_v_write(p.windows()?.inbound(), &splits, 0),
            "overlap",
        );
        p.finalize().map(drop)
    });
}
