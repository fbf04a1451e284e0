//! Writes into peers' windows, portable and one-sided.

use std::sync::{Barrier, OnceLock};

use hccl::{
    Comm, ErrorKind, Result, Secret, Splits, Stream,
    link::Link,
    pipeline::{Builder, Pipeline, Windows, Write},
    testing,
};
use test_support::{assert_fails, assert_invalid};

use crate::{
    fixture::{TIMEOUT, produce, ranks, shared},
    progress::sum,
};

/// A link between this rank and `peer`, of which the lower listens.
fn link(comm: &Comm, s: &Stream, windows: &Windows, peer: usize) -> Result<Link> {
    let builder = windows.expose(Link::builder(comm.device()))?;
    let secret = Secret::new("the ranks of this test")?;
    if comm.rank() < peer {
        let listener = builder.listen("127.0.0.1:0", &secret)?;
        comm.send(s, &s.upload(&[listener.local_addr().port()])?, peer)?;
        s.synchronize()?;
        return listener.accept(TIMEOUT);
    }
    let mut port = s.zeros::<u16>(1)?;
    comm.recv(s, &mut port, peer)?;
    builder.connect(("127.0.0.1", s.download(&port)?[0]), &secret)
}

fn windowed(comm: &Comm, s: &Stream, byte_len: usize, linked: bool) -> Result<Builder> {
    let windows = Windows::new(s, byte_len)?;
    let mut builder = Pipeline::builder().with_windows(windows.clone());
    for peer in (0..comm.size()).filter(|&peer| linked && peer != comm.rank()) {
        builder = builder.with_link(peer, link(comm, s, &windows, peer)?);
    }
    Ok(builder)
}

fn batches_land_at_every_step(linked: bool) {
    let _jitter = testing::inject_faults("jitter seed=1").unwrap();
    ranks(3, |comm, s| {
        let pipeline = windowed(&comm, s, 8, linked)?.build(comm)?;
        let rank = pipeline.rank();
        let windows = pipeline.windows()?;
        let fill = |step: u8| {
            let first = 100 * step + 10 * rank as u8;
            produce(
                s,
                windows.outbound().view_mut(),
                (first..first + 8).collect(),
            )
        };
        let writes = match rank {
            0 => vec![
                Write::new(1..3, 1, 6),
                Write::new(4..5, 1, 0),
                Write::new(1..2, 0, 7),
                Write::new(0..0, 2, 0),
                Write::new(1..4, 2, 2),
            ],
            1 => vec![Write::new(0..2, 2, 0)],
            _ => vec![],
        };
        fill(0)?;
        let batch = pipeline.batch_write(s, 0, &writes)?;
        let landed = pipeline.barrier(s)?;
        let read = pipeline.barrier(s)?;
        for step in 0..3 {
            pipeline.wait(s, &batch)?;
            pipeline.wait(s, &landed)?;
            let expected = [
                [0, 0, 0, 0, 0, 0, 0, 1],
                [4, 0, 0, 0, 0, 0, 1, 2],
                [10, 11, 1, 2, 3, 0, 0, 0],
            ];
            let expected = expected[rank].map(|x| if x > 0 { x + 100 * step } else { 0 });
            assert_eq!(s.download(windows.inbound())?, expected);
            pipeline.wait(s, &read)?;
            if step < 2 {
                // Nobody writes before all have read.
                pipeline.restart(&read)?;
                pipeline.restart(&batch)?;
                pipeline.restart(&landed)?;
                pipeline.commit(s, &read)?;
                fill(step + 1)?;
                pipeline.commit(s, &batch)?;
                pipeline.commit(s, &landed)?;
            }
        }
        pipeline.finalize().map(drop)
    });
}

#[test]
fn a_portable_batch_lands_at_every_step() {
    batches_land_at_every_step(false);
}

#[test]
fn a_one_sided_batch_lands_at_every_step() {
    batches_land_at_every_step(true);
}

#[test]
fn a_one_sided_batch_needs_no_call_by_its_target() {
    let written = Barrier::new(2);
    ranks(2, |comm, s| {
        let pipeline = windowed(&comm, s, 4, true)?.build(comm)?;
        let windows = pipeline.windows()?;
        if pipeline.rank() == 0 {
            produce(s, windows.outbound().view_mut(), vec![1, 2, 3, 4])?;
            pipeline.wait_blocking(&pipeline.batch_write(s, 0, &[Write::new(2..4, 1, 1)])?)?;
        }
        written.wait();
        let expected = [[0; 4], [0, 3, 4, 0]][pipeline.rank()];
        assert_eq!(s.download(windows.inbound())?, expected);
        pipeline.finalize().map(drop)
    });
}

#[test]
fn a_put_that_fails_is_reported() {
    let done = Barrier::new(2);
    let outcome = OnceLock::new();
    ranks(2, |comm, s| {
        let windows = Windows::new(s, 4)?;
        let peer = 1 - comm.rank();
        let link = {
            let _fault = testing::inject_faults("break-link rank=0 peer=1")?;
            link(&comm, s, &windows, peer)?
        };
        let builder = Pipeline::builder().with_windows(windows);
        let pipeline = builder.with_link(peer, link).build(comm)?;
        done.wait();
        if pipeline.rank() == 0 {
            let batch = pipeline.batch_write(s, 0, &[Write::new(0..4, 1, 0)]);
            outcome.get_or_init(|| batch.and_then(|_| pipeline.finalize().map(drop)));
        }
        done.wait();
        Ok(())
    });
    let error = outcome.into_inner().unwrap().unwrap_err();
    assert!(error.to_string().contains("injected"), "{error}");
}

#[test]
fn a_link_must_suit_the_windows_and_the_write() {
    ranks(3, |mut comm, s| {
        let windows = Windows::new(s, 4)?;
        let peer = comm.rank() ^ 1;
        if comm.rank() == 2 {
            return Ok(());
        }
        let link = std::sync::Arc::new(link(&comm, s, &windows, peer)?);
        let linked = |peer, windows| {
            let builder = Pipeline::builder().with_link(peer, link.clone());
            builder.with_windows(windows)
        };
        assert_invalid(linked(3, windows.clone()).build(&mut comm), "no rank 3");
        assert_invalid(
            linked(peer ^ 1, windows.clone()).build(&mut comm),
            "its own window",
        );
        assert_invalid(
            linked(peer, Windows::new(s, 5)?).build(&mut comm),
            "the same size",
        );
        assert_invalid(
            linked(peer, Windows::new(s, 4)?).build(&mut comm),
            "`Windows::expose`",
        );
        let pipeline = linked(peer, windows).build(&mut comm)?;
        let to_unlinked_rank = pipeline.batch_write(s, 0, &[Write::new(0..1, 2, 0)]);
        assert_invalid(to_unlinked_rank, "none to rank 2");
        let captured = s.capture(|s| pipeline.batch_write(s, 0, &[]).map(drop));
        assert_invalid(captured, "cannot be captured");
        drop(pipeline);
        // Neither end closes the link while the other still builds on it.
        link.notify(b"done")?;
        link.notification(TIMEOUT).map(drop)
    });
}

#[test]
fn a_batch_after_a_queue_barrier_overwrites_those_of_all_queues() {
    for linked in [false, true] {
        ranks(2, |comm, s| {
            let pipeline = windowed(&comm, s, 3, linked)?.with_queues(2).build(comm)?;
            let peer = 1 - pipeline.rank();
            let windows = pipeline.windows()?.clone();
            produce(s, windows.outbound().view_mut(), vec![1, 2, 3])?;
            let _ = pipeline.batch_write(s, 0, &[Write::new(0..1, peer, 0)])?;
            let _ = pipeline.batch_write(s, 1, &[Write::new(0..2, peer, 1)])?;
            (0..pipeline.queue_count()).try_for_each(|queue| pipeline.queue_barrier(queue))?;
            assert_invalid(pipeline.queue_barrier(2), "no queue 2");
            let _ = pipeline.batch_write(s, 0, &[Write::new(2..3, peer, 2)])?;
            let _ = pipeline.barrier(s)?;
            pipeline.finalize_async()?.wait()?;
            assert_eq!(s.download(windows.inbound())?, [1, 1, 3]);
            Ok(())
        });
    }
}

#[test]
fn all_to_all_v_write_tells_each_rank_what_it_got() {
    let seen = ranks(3, |comm, s| {
        let pipeline = windowed(&comm, s, 8, false)?.build(comm)?;
        let rank = pipeline.rank();
        let send = shared(s, &[1, 2, 3, 4].map(|x| x + 10 * rank as u8))?;
        let parts = [[0..1, 1..4, 0..0], [2..4, 0..0, 0..2], [3..4, 3..4, 0..3]];
        let splits = Splits::from_ranges(parts[rank].clone())?;
        let earlier = sum(&pipeline, s, 1)?;
        // Rank 0 swaps sizes as it prepares. The others do so at the commit of the earlier task.
        if rank == 0 {
            pipeline.commit(s, &earlier)?;
        }
        let task = pipeline.all_to_all_v_write(&send, &splits, [5, 3, 0][rank])?;
        pipeline.commit(s, &task)?;
        if rank > 0 {
            pipeline.commit(s, &earlier)?;
        }
        assert_invalid(task.output_from(0), "wait for it first");
        pipeline.wait(s, &task)?;
        let from_1 = s.download(&task.output_from(1)?)?;
        assert_eq!(from_1, [&[13, 14][..], &[], &[11, 12]][rank]);
        s.download(pipeline.windows()?.inbound())
    });
    assert_eq!(seen[0], [24, 0, 0, 13, 14, 1, 0, 0]);
    assert_eq!(seen[1], [24, 0, 0, 0, 0, 2, 3, 4]);
    assert_eq!(seen[2], [21, 22, 23, 11, 12, 0, 0, 0]);
}

#[test]
fn ranks_that_clash_all_learn_of_it_and_keep_their_communicator() {
    ranks(3, |mut comm, s| {
        let rank = comm.rank();
        let p = windowed(&comm, s, 8, false)?.build(&mut comm)?;
        let send = shared(s, &[0u8; 2])?;
        let splits = Splits::new([0, 0, 2])?;
        let words =
            "in rank 2's window, the bytes 2..4 from rank 1 overlap the bytes 3..5 from rank 2";
        assert_invalid(p.all_to_all_v_write(&send, &splits, [0, 2, 3][rank]), words);
        assert_fails(p.finalize(), ErrorKind::Poisoned, words);

        let p = windowed(&comm, s, 8, false)?.build(&mut comm)?;
        assert_invalid(
            p.batch_write(s, 0, &[Write::new(0..2, 2, [0, 2, 3][rank])]),
            words,
        );
        drop(p);

        let p = windowed(&comm, s, 8 + rank / 2, false)?.build(&mut comm)?;
        assert_invalid(p.batch_write(s, 0, &[]), "give all ranks the same size");
        drop(p);
        comm.barrier(s)?;
        s.synchronize()
    });
}
