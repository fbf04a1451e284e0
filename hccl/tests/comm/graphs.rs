//! Collectives within graphs.

use std::sync::{Arc, Barrier};

use hccl::{Comm, ReduceOp::Sum, Result, SendRecv, Splits, Stream};
use test_support::assert_invalid;

use crate::triangle;

#[test]
fn a_graph_replays_after_its_buffers_splits_and_communicator_are_dropped() -> Result<()> {
    let results = hccl::spawn(2, |comm| {
        let stream = comm.device().new_stream()?;
        let rank = comm.rank();
        let mut input = stream.zeros::<i32>(2)?;
        let mut output = stream.zeros::<i32>(3)?;
        let graph = {
            let mut sum = stream.zeros::<i32>(2)?;
            let mut swapped = stream.zeros::<i32>(rank + 1)?;
            stream.capture(|stream| {
                comm.all_reduce(stream, &input, &mut sum, Sum)?;
                let part = sum.slice(rank..)?;
                let swap = [
                    SendRecv::send(&part, 1 - rank),
                    SendRecv::recv(&mut swapped, 1 - rank),
                ];
                comm.send_recv(stream, &swap)?;
                comm.all_gather_v(stream, &swapped, &mut output, &Splits::new([1, 2])?)
            })?
        };
        drop(comm);
        let litter = stream.upload(&[-1i32; 2])?;
        let mut outputs = Vec::new();
        for step in 1..=3 {
            stream.upload_into(&[step, 10 * step], &mut input)?;
            graph.replay(&stream)?;
            outputs.push(stream.download(&output)?);
        }
        assert_eq!(stream.download(&litter)?, [-1; 2]);
        Ok(outputs)
    })?;
    assert_eq!(results, [[[20, 2, 20], [40, 4, 40], [60, 6, 60]]; 2]);
    Ok(())
}

#[test]
fn replays_and_plain_calls_share_a_communicator_across_streams() -> Result<()> {
    let results = hccl::spawn(3, |comm| {
        let first = comm.device().new_stream()?;
        let second = comm.device().new_stream()?;
        let mut x = first.upload(&[1i64; 2000])?;
        let graph = first.capture(|stream| comm.all_reduce_in_place(stream, &mut x, Sum))?;
        for _ in 0..5 {
            graph.replay(&first)?;
            comm.all_reduce_in_place(&second, &mut x, Sum)?;
        }
        Ok((second.download(&x)?[1999], triangle(&comm, &first)?))
    })?;
    assert_eq!(results, [(3i64.pow(10), 6); 3]);
    Ok(())
}

#[test]
fn a_collective_in_a_task_group_is_refused_and_poisons_nothing() -> Result<()> {
    let sums = hccl::spawn(2, |comm| {
        let stream = comm.device().new_stream()?;
        let mut x = stream.upload(&[1])?;
        let mut sum = |it: &hccl::Stream| comm.all_reduce_in_place(it, &mut x, Sum);
        let graph = stream.capture(|stream| stream.task_group(&mut sum).map(drop));
        test_support::assert_invalid(graph, "only kernels");
        sum(&stream)?;
        stream.download(&x)
    })?;
    assert_eq!(sums, [[2], [2]]);
    Ok(())
}

#[test]
fn each_stage_of_a_chain_captures_its_own_batches_again_and_again() -> Result<()> {
    let results = hccl::spawn(4, |comm| {
        let stream = comm.device().new_stream()?;
        let rank = comm.rank();
        let mut results = Vec::new();
        for first in [7, 70] {
            let mut x = stream.upload(&[rank as i32 + first])?;
            let mut all = stream.zeros::<i32>(4)?;
            let graph = stream.capture(|stream| {
                if rank > 0 {
                    comm.send_recv(stream, &[SendRecv::recv(&mut x, rank - 1)])?;
                }
                if rank < 3 {
                    comm.send_recv(stream, &[SendRecv::send(&x, rank + 1)])?;
                }
                comm.all_gather(stream, &x, &mut all)
            })?;
            graph.replay(&stream)?;
            results.push(stream.download(&all)?);
        }
        Ok(results)
    })?;
    assert_eq!(results, [[[7; 4], [70; 4]]; 4]);
    Ok(())
}

/// Swaps ranks with `peer` in one batch.
pub fn swap(comm: &Comm, stream: &Stream, peer: usize, is_captured: bool) -> Result<usize> {
    let x = stream.upload(&[comm.rank() as i32])?;
    let mut y = stream.upload(&[-1])?;
    let mut call = |stream: &Stream| {
        comm.send_recv(
            stream,
            &[SendRecv::send(&x, peer), SendRecv::recv(&mut y, peer)],
        )
    };
    if is_captured {
        stream.capture(call)?.replay(stream)?;
    } else {
        call(stream)?;
    }
    Ok(stream.download(&y)?[0] as usize)
}

#[test]
fn a_captured_send_leaves_later_batches_alone() -> Result<()> {
    hccl::spawn(4, |comm| {
        let stream = comm.device().new_stream()?;
        let rank = comm.rank();
        assert_eq!(swap(&comm, &stream, rank ^ 1, false)?, rank ^ 1);
        let mut x = stream.upload(&[rank as i32])?;
        let graph = stream.capture(|stream| match rank {
            0 | 1 => comm.send(stream, &x, rank ^ 2),
            _ => comm.recv(stream, &mut x, rank ^ 2),
        })?;
        graph.replay(&stream)?;
        assert_eq!(stream.download(&x)?, [rank as i32 % 2]);
        assert_eq!(swap(&comm, &stream, rank ^ 2, false)?, rank ^ 2);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_batch_with_a_peer_of_only_captured_batches_is_refused() -> Result<()> {
    hccl::spawn(4, |comm| {
        let stream = comm.device().new_stream()?;
        let rank = comm.rank();
        assert_eq!(swap(&comm, &stream, rank ^ 1, false)?, rank ^ 1);
        assert_eq!(swap(&comm, &stream, rank ^ 2, true)?, rank ^ 2);
        assert_invalid(swap(&comm, &stream, rank ^ 2, false), "before you capture");
        for is_captured in [false, true, false] {
            assert_eq!(swap(&comm, &stream, rank ^ 3, is_captured)?, rank ^ 3);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn one_rank_scatters_in_a_graph() -> Result<()> {
    let results = hccl::spawn(1, |comm| {
        let stream = comm.device().new_stream()?;
        let mut x = stream.upload(&[1, 2])?;
        let mut y = stream.zeros::<i32>(2)?;
        comm.scatter(&stream, &x, &mut y, 0)?;
        let graph = stream.capture(|stream| comm.scatter(stream, &x, &mut y, 0))?;
        stream.upload_into(&[3, 4], &mut x)?;
        graph.replay(&stream)?;
        stream.download(&y)
    })?;
    assert_eq!(results, [[3, 4]]);
    Ok(())
}

#[test]
fn on_a_foreign_communicator_that_batch_reaches_hccl_and_fails() -> Result<()> {
    let all_have_finished = Barrier::new(4);
    let codes = hccl::spawn(4, |theirs| {
        let theirs = Arc::new(theirs);
        // SAFETY: the owner holds the communicator, and is not used meanwhile.
        let comm = unsafe { Comm::from_raw(theirs.device(), theirs.as_raw(), theirs.clone()) }?;
        let stream = comm.device().new_stream()?;
        let rank = comm.rank();
        swap(&comm, &stream, rank ^ 1, false)?;
        swap(&comm, &stream, rank ^ 2, true)?;
        all_have_finished.wait();
        Ok(swap(&comm, &stream, rank ^ 2, false).unwrap_err().code())
    })?;
    assert!(codes.contains(&Some(4)), "{codes:?}");
    Ok(())
}
