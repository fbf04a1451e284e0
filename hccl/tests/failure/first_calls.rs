//! A first call connects to its peers, and on hardware blocks until they make theirs.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use hccl::{Comm, Config, Device, ErrorKind, ReduceOp, Result, SendRecv, Stream};
use test_support::{
    assert_fails, assert_mentions,
    process::{in_both_modes, is_hardware},
};

const SHORT: Duration = Duration::from_millis(600);
/// Far below HCCL's 120 s, and the 30 s that the tests have by default.
const SOON: Duration = Duration::from_secs(15);
/// One rank must be refused within this time, while on hardware its peer may wait it out.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(3);

fn pair(config: &Config) -> Result<[Comm; 2]> {
    let comms = Comm::from_devices(&Device::all()?[..2], config)?;
    Ok(comms.try_into().unwrap())
}

fn short_stream(comm: &Comm) -> Result<Stream> {
    let stream = comm.device().new_stream()?;
    stream.set_timeout(SHORT);
    Ok(stream)
}

fn queue_sum(comm: &Comm, stream: &Stream, len: usize) -> Result<()> {
    comm.all_reduce_in_place(stream, &mut stream.zeros::<i32>(len)?, ReduceOp::Sum)
}

fn assert_sums(comm: &Comm) -> Result<()> {
    let stream = comm.device().new_stream()?;
    let mut x = stream.upload(&[comm.rank() as i32 + 1])?;
    comm.all_reduce_in_place(&stream, &mut x, ReduceOp::Sum)?;
    assert_eq!(stream.download(&x)?, [3]);
    Ok(())
}

fn on_threads<T: Sync, R: Send>(ranks: &[T], body: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(ranks.iter().map(|rank| scope.spawn(|| body(rank))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    })
}

/// On hardware the call itself fails. The default mode lets it return, and fails the wait.
#[track_caller]
fn assert_times_out(queued: Result<()>, stream: &Stream, phrase: &str) {
    assert_eq!(queued.is_err(), is_hardware(), "{queued:?}");
    let outcome = queued.and_then(|()| stream.synchronize());
    assert_fails(outcome, ErrorKind::Timeout, phrase);
}

#[test]
fn a_first_call_keeps_the_streams_deadline_and_a_new_group_works_at_once() {
    in_both_modes(|| {
        let start = Instant::now();
        let [comm, absent] = pair(&Config::new())?;
        let stream = short_stream(&comm)?;
        let queued = queue_sum(&comm, &stream, 1);
        assert_times_out(queued, &stream, "`Stream::set_timeout`");
        assert_fails(comm.check(), ErrorKind::Poisoned, "the communicator");
        drop((stream, comm, absent));
        hccl::spawn(2, |comm| assert_sums(&comm))?;
        assert!(start.elapsed() < SOON);
        Ok(())
    });
}

#[test]
fn a_first_call_keeps_the_configs_deadline() {
    in_both_modes(|| {
        let [comm, _absent] = pair(&Config::new().with_timeout(Duration::from_secs(2)))?;
        let stream = comm.device().new_stream()?;
        let start = Instant::now();
        let outcome = queue_sum(&comm, &stream, 1).and_then(|()| comm.close());
        assert_fails(outcome, ErrorKind::Timeout, "`Config::with_timeout`");
        assert!(start.elapsed() < SOON);
        Ok(())
    });
}

#[test]
fn another_algorithm_or_peer_connects_again_and_a_repeated_call_does_not() {
    type Call = fn(&Comm, &Stream) -> Result<()>;
    let calls: [Call; 4] = [
        |comm, stream| queue_sum(comm, stream, 1 << 20),
        |comm, stream| comm.broadcast(stream, &mut stream.zeros::<i32>(1)?, 0),
        |comm, stream| comm.send(stream, &stream.zeros::<i32>(1)?, 1),
        |comm, stream| comm.send_recv(stream, &[SendRecv::send(&stream.zeros::<i32>(1)?, 1)]),
    ];
    in_both_modes(|| {
        for call in calls {
            let comms = pair(&Config::new())?;
            on_threads(&comms, |comm| assert_sums(comm).unwrap());
            let stream = short_stream(&comms[0])?;
            queue_sum(&comms[0], &stream, 1)?;
            assert_times_out(call(&comms[0], &stream), &stream, "`Stream::set_timeout`");
        }
        Ok(())
    });
}

#[test]
fn a_captured_call_connects_every_time() {
    in_both_modes(|| {
        let comms = pair(&Config::new())?;
        on_threads(&comms, |comm| assert_sums(comm).unwrap());
        let stream = short_stream(&comms[0])?;
        let mut x = stream.zeros::<i32>(1)?;
        let sum = |stream: &Stream| comms[0].all_reduce_in_place(stream, &mut x, ReduceOp::Sum);
        let replayed = stream.capture(sum).and_then(|graph| graph.replay(&stream));
        assert_times_out(replayed, &stream, "`Stream::set_timeout`");
        Ok(())
    });
}

#[test]
fn an_abort_ends_a_call_that_is_connecting() {
    in_both_modes(|| {
        let [comm, _absent] = pair(&Config::new())?;
        let stream = comm.device().new_stream()?;
        let start = Instant::now();
        thread::scope(|scope| {
            let call = || queue_sum(&comm, &stream, 1).and_then(|()| stream.synchronize());
            let caller = scope.spawn(call);
            thread::sleep(Duration::from_millis(300));
            comm.abort().unwrap();
            assert_fails(caller.join().unwrap(), ErrorKind::Poisoned, "aborted");
        });
        assert!(start.elapsed() < SOON);
        Ok(())
    });
}

#[test]
fn a_call_that_connects_after_its_deadline_moves_no_data() {
    in_both_modes(|| {
        let [receiver, sender] = pair(&Config::new())?;
        let stream = short_stream(&receiver)?;
        let mut blocks = stream.upload(&[7; 4])?;
        let queued = receiver.recv(&stream, &mut blocks, 1);
        assert_times_out(queued, &stream, "`Stream::set_timeout`");
        drop(stream);

        let late = short_stream(&sender)?;
        let sent = sender.send(&late, &late.upload(&[1; 4])?, 0);
        assert!(sent.and_then(|()| late.synchronize()).is_err());
        assert_eq!(receiver.device().new_stream()?.download(&blocks)?, [7; 4]);
        Ok(())
    });
}

#[test]
fn one_thread_cannot_make_the_first_calls_of_two_ranks_but_can_make_later_ones() {
    let in_turn = |comms: &[Comm; 2], will_time_out: bool| {
        let streams = [short_stream(&comms[0])?, short_stream(&comms[1])?];
        if !will_time_out {
            streams.iter().for_each(|stream| stream.set_timeout(SOON));
        }
        queue_sum(&comms[0], &streams[0], 1)?;
        queue_sum(&comms[1], &streams[1], 1)?;
        streams.iter().try_for_each(Stream::synchronize)
    };
    in_both_modes(|| {
        let error = in_turn(&pair(&Config::new())?, is_hardware()).unwrap_err();
        assert_mentions(&error, "its own thread");
        if !is_hardware() {
            assert_mentions(&error, &["rank 0 in AllReduce", "holds back rank 1"]);
        }
        let comms = pair(&Config::new())?;
        on_threads(&comms, |comm| assert_sums(comm).unwrap());
        in_turn(&comms, false)
    });
}

#[test]
fn ranks_that_each_send_on_one_group_before_they_receive_on_another_cannot_connect() {
    in_both_modes(|| {
        let groups = [pair(&Config::new())?, pair(&Config::new())?];
        let outcomes = on_threads(&[0, 1], |&rank| {
            let outgoing = &groups[rank][rank];
            let incoming = &groups[1 - rank][rank];
            let streams = [short_stream(outgoing)?, short_stream(incoming)?];
            if !is_hardware() {
                streams.iter().for_each(|stream| stream.set_timeout(SOON));
            }
            outgoing.send(&streams[0], &streams[0].zeros::<u8>(1)?, 1 - rank)?;
            incoming.recv(&streams[1], &mut streams[1].zeros::<u8>(1)?, 1 - rank)?;
            streams.iter().try_for_each(Stream::synchronize)
        });
        let errors = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
        assert!(!errors.is_empty());
        assert_mentions(&format!("{errors:?}"), "in the same order");
        Ok(())
    });
}

#[test]
fn two_groups_connect_from_two_threads_of_each_rank_in_opposite_orders() {
    in_both_modes(|| {
        let groups = [pair(&Config::new())?, pair(&Config::new())?];
        let start = Barrier::new(4);
        on_threads(&[(0, 0), (0, 1), (1, 0), (1, 1)], |&(group, rank)| {
            start.wait();
            if group != rank {
                thread::sleep(Duration::from_millis(200));
            }
            assert_sums(&groups[group][rank]).unwrap();
        });
        Ok(())
    });
}

#[test]
fn a_batch_that_meets_a_plain_receive_fails_and_says_why() {
    in_both_modes(|| {
        let outcomes = on_threads(&pair(&Config::new())?, |comm| {
            let stream = short_stream(comm)?;
            if !is_hardware() {
                stream.set_timeout(SOON);
            }
            let mut x = stream.zeros::<u8>(4)?;
            match comm.rank() {
                0 => comm.send_recv(&stream, &[SendRecv::send(&x, 1)])?,
                _ => comm.recv(&stream, &mut x, 0)?,
            }
            stream.synchronize()
        });
        let why = if is_hardware() {
            "never with `send` or `recv`"
        } else {
            "a batch meets only a batch"
        };
        for outcome in outcomes {
            assert_mentions(&outcome.unwrap_err(), why);
        }
        Ok(())
    });
}

/// The errors of a first all-reduce in a sub-group whose ranks have these configs.
fn first_call_errors(configs: [Config; 2]) -> Result<String> {
    let outcomes = on_threads(&pair(&Config::new())?, |world| {
        let comm = world.sub_group(&[0, 1], &configs[world.rank()])?.unwrap();
        let stream = comm.device().new_stream()?;
        stream.set_timeout(REFUSAL_TIMEOUT);
        queue_sum(&comm, &stream, 1)?;
        stream.synchronize()
    });
    assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
    Ok(format!("{outcomes:?}"))
}

#[test]
fn ranks_with_different_buffer_sizes_fail_their_first_call() {
    in_both_modes(|| {
        let errors = first_call_errors([32, 64].map(|mb| Config::new().with_buffer_mb(mb)))?;
        assert_mentions(&errors, &["code 4)", "`Config::with_buffer_mb`"]);
        Ok(())
    });
}

#[test]
fn ranks_with_different_names_fail_their_first_call() {
    in_both_modes(|| {
        let root = hccl::RootInfo::new(Device::new(0)?)?;
        let outcomes = on_threads(&[0, 1], |&rank| {
            let config = Config::new().with_name(format!("tp{rank}"));
            let comm = Comm::from_root_info(&root, rank, 2, Device::new(rank)?, &config)?;
            let stream = comm.device().new_stream()?;
            stream.set_timeout(REFUSAL_TIMEOUT);
            queue_sum(&comm, &stream, 1)?;
            stream.synchronize()
        });
        assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
        assert_mentions(&format!("{outcomes:?}"), "the same name");
        Ok(())
    });
}

#[test]
fn on_hardware_the_first_call_allocates_the_buffers() {
    in_both_modes(|| {
        let free = || Ok::<_, hccl::Error>(Device::new(0)?.memory_info()?.free >> 20);
        let comms = pair(&Config::new().with_buffer_mb(300))?;
        let before = free()?;
        on_threads(&comms, |comm| assert_sums(comm).unwrap());
        let taken = before - free()?;
        assert_eq!(taken / 10, if is_hardware() { 60 } else { 0 });
        drop(comms);
        assert!(free()? >= before);
        Ok(())
    });
}
