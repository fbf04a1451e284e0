//! What the error says when ranks make different calls, or none.

use hccl::{Comm, Config, ReduceOp, Result, SendRecv, Splits, Stream};
use test_support::assert_mentions;

use crate::fixture::{BRIEF, all_reduce, as_threads_and_processes, warm_stream};

fn assert_all(outcomes: &[String], phrases: &[&str]) {
    for outcome in outcomes {
        phrases
            .iter()
            .for_each(|phrase| assert_mentions(outcome, *phrase));
    }
}

/// Waits for the work, and then, if that succeeded, for the communicator to fail.
fn wait_for_failure(comm: &Comm, stream: &Stream) -> Result<()> {
    stream.synchronize()?;
    for _ in 0..3000 {
        comm.check()?;
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Ok(())
}

fn named(comm: &Comm, name: &str, ranks: &[usize]) -> Result<Option<Comm>> {
    comm.sub_group(ranks, &Config::new().with_name(name))
}

#[test]
fn counts_that_differ_are_named_on_every_rank_with_no_timeout() {
    as_threads_and_processes(
        3,
        |comm, finish| {
            let stream = warm_stream(&comm)?;
            all_reduce(&comm, &stream, 1000)?;
            // The watch has then gone to sleep.
            std::thread::sleep(BRIEF);
            let count = if comm.rank() == 1 { 1000 } else { 1024 };
            // Later calls that agree again must hide nothing.
            let queued = [count, 1024, 1024]
                .iter()
                .try_for_each(|&it| all_reduce(&comm, &stream, it));
            finish(queued.and_then(|()| wait_for_failure(&comm, &stream)));
            Ok(())
        },
        |outcomes| {
            let one = "rank 1 called all_reduce(1000 x f32, sum)";
            let others = "called all_reduce(1024 x f32, sum)";
            assert_all(
                outcomes,
                &["Mismatch: ", "differ at collective #3", one, others],
            );
        },
    );
}

#[test]
fn a_rank_that_skips_a_step_for_a_first_call_is_named() {
    as_threads_and_processes(
        2,
        |comm, finish| {
            let stream = warm_stream(&comm)?;
            let mut buffer = stream.zeros::<f32>(64)?;
            let mut step = || {
                if comm.rank() != 1 {
                    all_reduce(&comm, &stream, 1024)?;
                    stream.synchronize()?;
                }
                comm.reduce_scatter_in_place(&stream, &mut buffer, ReduceOp::Sum)?;
                wait_for_failure(&comm, &stream)
            };
            finish(step());
            Ok(())
        },
        |outcomes| {
            let zero = "rank 0 called all_reduce(1024 x f32, sum)";
            let one = "rank 1 called reduce_scatter(32 x f32, sum)";
            assert_all(outcomes, &["Mismatch: ", "collective #2", zero, one]);
        },
    );
}

#[test]
fn splits_and_messages_that_differ_are_named_and_fail_only_their_group() {
    as_threads_and_processes(
        4,
        |comm, finish| {
            let stream = warm_stream(&comm)?;
            let rank = comm.rank();
            let pair = named(&comm, ["even", "odd"][rank % 2], &[rank % 2, rank % 2 + 2])?.unwrap();
            let mut buffer = stream.zeros::<f32>(8)?;
            let mut call = |len: usize| match rank {
                0 => pair.send(&stream, &buffer.slice(..len)?, 1),
                2 => pair.recv(&stream, &mut buffer.slice_mut(..len)?, 0),
                _ => {
                    let splits = Splits::new([len, 8 - len])?;
                    let own = comm
                        .device()
                        .alloc::<f32>(splits.part(pair.rank()).unwrap().len())?;
                    pair.all_gather_v(&stream, &own, &mut buffer, &splits)
                }
            };
            call(3)?;
            call(5)?;
            stream.synchronize()?;
            let outcome = call(if rank < 2 { 3 } else { 5 });
            let outcome = outcome.and_then(|()| wait_for_failure(&pair, &stream));
            comm.check()?;
            finish(outcome);
            Ok(())
        },
        |outcomes| {
            let send = "rank 0 called send(3 x f32, to rank 1)";
            let recv = "rank 1 (rank 2 of the job) called recv(5 x f32, from rank 0)";
            for rank in [0, 2] {
                assert_all(
                    &outcomes[rank..=rank],
                    &["\"even\" differ at message #3", send, recv],
                );
                assert_all(
                    &outcomes[rank + 1..=rank + 1],
                    &["\"odd\" differ at collective #3", "splits"],
                );
            }
        },
    );
}

#[test]
fn a_timeout_names_the_rank_that_never_made_the_call() {
    as_threads_and_processes(
        3,
        |comm, finish| {
            let stream = warm_stream(&comm)?;
            if comm.rank() == 1 {
                finish(comm.check());
                return Ok(());
            }
            all_reduce(&comm, &stream, 1024)?;
            // A future's deadline is kept by another thread than a blocking wait's.
            finish(match comm.rank() {
                0 => stream.synchronize_timeout(BRIEF),
                _ => pollster::block_on(stream.completion()?.with_timeout(BRIEF)),
            });
            Ok(())
        },
        |outcomes| {
            let waits =
                "collective #2, all_reduce(1024 x f32, sum), of \"world\" waits for rank 1:";
            let last = "still answers, but has not made the call; its last call was collective #1";
            assert_all(&outcomes[..1], &["Timeout: ", waits, last]);
            assert_all(&outcomes[2..], &["Timeout: ", waits, last]);
            assert_eq!(outcomes[1], "ok");
        },
    );
}

#[test]
fn a_first_call_that_times_out_names_the_rank_that_lacks_the_group() {
    as_threads_and_processes(
        2,
        |comm, finish| {
            let stream = warm_stream(&comm)?;
            stream.set_timeout(BRIEF);
            if comm.rank() == 0 {
                finish(Ok(()));
                return Ok(());
            }
            finish(named(&comm, "tp", &[0, 1])?.unwrap().barrier(&stream));
            Ok(())
        },
        |outcomes| {
            let waits = "barrier(), of \"tp\" waits for rank 0: rank 0 has not made this group";
            assert_all(&outcomes[1..], &["Timeout: ", waits]);
        },
    );
}

#[test]
fn sends_that_wait_for_each_other_give_the_cycle() {
    as_threads_and_processes(
        3,
        |comm, finish| {
            let stream = warm_stream(&comm)?;
            let mut buffer = stream.zeros::<u8>(16)?;
            let next = (comm.rank() + 1) % 3;
            let previous = (comm.rank() + 2) % 3;
            if comm.rank() == 0 {
                comm.send(&stream, &buffer, next)?;
            }
            comm.recv(&stream, &mut buffer, previous)?;
            if comm.rank() != 0 {
                comm.send(&stream, &buffer, next)?;
            }
            stream.synchronize()?;
            comm.send(&stream, &buffer, next)?;
            comm.recv(&stream, &mut buffer, previous)?;
            finish(stream.synchronize_timeout(BRIEF));
            Ok(())
        },
        |outcomes| {
            assert_all(outcomes, &["Timeout: ", "deadlock, in this cycle"]);
            for (rank, next) in [(0, 1), (1, 2), (2, 0)] {
                let step = format!("rank {rank} in message #2, send(16 x u8, to rank {next})");
                assert_all(outcomes, &[&step]);
            }
        },
    );
}

#[test]
fn two_groups_in_opposite_orders_give_the_cycle() {
    as_threads_and_processes(
        2,
        |comm, finish| {
            let tp = named(&comm, "tp", &[0, 1])?.unwrap();
            let pp = named(&comm, "pp", &[0, 1])?.unwrap();
            let stream = warm_stream(&tp)?;
            warm_stream(&pp)?;
            for group in if comm.rank() == 0 {
                [&tp, &pp]
            } else {
                [&pp, &tp]
            } {
                all_reduce(group, &stream, 1024)?;
            }
            finish(stream.synchronize_timeout(BRIEF));
            Ok(())
        },
        |outcomes| {
            let zero = "rank 0 in collective #2, all_reduce(1024 x f32, sum), of \"tp\"";
            let one = "rank 1 in collective #2, all_reduce(1024 x f32, sum), of \"pp\"";
            assert_all(
                outcomes,
                &["Timeout: ", "deadlock, in this cycle", zero, one],
            );
        },
    );
}

#[test]
fn a_rank_that_leaves_without_its_part_ends_the_wait() {
    as_threads_and_processes(
        3,
        |comm, finish| {
            let stream = warm_stream(&comm)?;
            if comm.rank() == 0 {
                return Ok(());
            }
            finish(all_reduce(&comm, &stream, 1024).and_then(|()| stream.synchronize()));
            Ok(())
        },
        |outcomes| {
            let left = "rank 0 has left without doing its part of collective #2";
            assert_all(&outcomes[1..], &["Disconnected: ", left]);
            assert_eq!(outcomes[0], "left");
        },
    );
}

#[test]
fn replays_and_batches_are_numbered_like_other_calls() {
    as_threads_and_processes(
        2,
        |comm, finish| {
            let stream = warm_stream(&comm)?;
            let peer = 1 - comm.rank();
            let out = stream.zeros::<u8>(4)?;
            let mut back = stream.zeros::<u8>(4)?;
            let mut sums = stream.zeros::<f32>(1024)?;
            let graph = stream.capture(|stream| {
                comm.send_recv(
                    stream,
                    &[SendRecv::send(&out, peer), SendRecv::recv(&mut back, peer)],
                )?;
                comm.all_reduce_in_place(stream, &mut sums, ReduceOp::Sum)
            })?;
            for _ in 0..3 + comm.rank() {
                graph.replay(&stream)?;
            }
            stream.set_timeout([BRIEF * 40, BRIEF][comm.rank()]);
            finish(stream.synchronize());
            Ok(())
        },
        |outcomes| {
            let last = "has not made the call; its last call was collective #4";
            assert_all(
                &outcomes[1..],
                &["message #4, send(4 x u8, to rank 0, in a batch)", last],
            );
            assert_eq!(outcomes[0], "ok");
        },
    );
}

#[test]
fn a_rank_that_leaves_before_making_a_sub_group_ends_the_wait() {
    as_threads_and_processes(
        2,
        |comm, finish| {
            if comm.rank() == 1 {
                finish(warm_stream(&named(&comm, "tp", &[0, 1])?.unwrap()).map(drop));
            }
            Ok(())
        },
        |outcomes| {
            let left = "rank 0 has left without doing its part of collective #1";
            assert_all(
                &outcomes[1..],
                &["Disconnected: ", left, "no call on \"tp\""],
            );
        },
    );
}
