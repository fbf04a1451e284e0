//! Failures that users of other collective libraries have met.

use std::{ffi::c_void, mem, ptr, thread, time::Duration};

use hccl::{
    Comm, Config, Device, ErrorKind::*, LogicalId, PhysicalId, ReduceOp::Sum, Result, RootInfo,
    Runtime, Stream,
};
use rustix::process::Signal;
use test_support::{assert_fails, assert_mentions, process, process::TestProcess};

use crate::{
    groups::{table_of, threads},
    triangle,
};

/// What each of two ranks is told when it waits for `work`.
fn errors(work: impl Fn(&Comm, &Stream) -> Result<()> + Sync) -> Vec<hccl::Error> {
    let comms = Comm::from_devices(&Device::all().unwrap()[..2], &Config::new()).unwrap();
    threads(2, |rank| {
        let stream = comms[rank].device().new_stream().unwrap();
        let error = work(&comms[rank], &stream)
            .and_then(|()| stream.synchronize())
            .unwrap_err();
        assert_eq!(error.rank(), Some(rank));
        error
    })
}

fn current_device() -> Option<i32> {
    let mut id = 0;
    // SAFETY: `id` is valid for a write.
    let code = unsafe { Runtime::get().unwrap().api().aclrtGetDevice.unwrap()(&mut id) };
    (code == 0).then_some(id)
}

#[test]
fn a_pool_thread_works_on_the_buffers_device() {
    process::alone(&[], || {
        let stream = Device::new(3)?.new_stream()?;
        let x = stream.upload(&[3u8; 9])?;
        let mut y = stream.zeros::<u8>(9)?;
        let copy = move || {
            assert_eq!(current_device(), None);
            stream.copy(&x, &mut y)?;
            assert_eq!(
                (stream.download(&y)?, current_device()),
                (vec![3; 9], Some(3))
            );
            // A thread's current device is restored after each call.
            Device::new(5)?.new_stream()?.zeros::<u8>(1)?;
            assert_eq!(current_device(), Some(3));
            Ok::<_, hccl::Error>(())
        };
        thread::spawn(copy).join().unwrap()?;
        let untouched = Device::new(0)?.memory_info()?;
        assert_eq!(untouched.free, untouched.total);
        Ok(())
    });
}

/// Joins as rank 1 of 2, says so, and then does nothing.
fn idle_peer() {
    let _comm =
        crate::root_info::join(&process::next_line().unwrap(), 1, 2, &Config::new()).unwrap();
    process::report("joined");
    process::next_line();
}

/// Rank 0 of 2, and its [`idle_peer`].
fn pair_with_idle_peer() -> Result<(Comm, TestProcess)> {
    let mut peer = TestProcess::start("peer", &[]);
    let root = crate::root_info::encode(&RootInfo::new(Device::new(0)?)?);
    peer.send_line(&root);
    let comm = crate::root_info::join(&root, 0, 2, &Config::new())?;
    peer.next_report();
    Ok((comm, peer))
}

fn survives(body: impl FnOnce() -> Result<()>) {
    match process::role().as_deref() {
        Some("peer") => idle_peer(),
        _ => process::alone(&[], body),
    }
}

#[test]
fn a_survivor_is_told_of_a_dead_rank_and_forms_a_new_group() {
    survives(|| {
        let (comm, peer) = pair_with_idle_peer()?;
        let stream = comm.device().new_stream()?;
        peer.signal(Signal::KILL);
        assert_fails(triangle(&comm, &stream), Disconnected, &["rank 1"]);
        let other = comm.device().new_stream()?;
        assert_fails(
            comm.barrier(&other),
            Poisoned,
            &["make a new one", "rank 1"],
        );
        assert_fails(comm.check(), Poisoned, &["rank 1"]);
        (0..2).try_for_each(|_| comm.abort())?;
        drop((comm, stream));

        let (comm, _peer) = pair_with_idle_peer()?;
        assert_eq!(comm.size(), 2);
        assert_eq!(
            hccl::spawn(2, |comm| triangle(&comm, &comm.device().new_stream()?))?,
            [3, 3]
        );
        Ok(())
    });
}

#[test]
fn a_frozen_rank_is_named_at_the_deadline() {
    survives(|| {
        let (comm, peer) = pair_with_idle_peer()?;
        peer.signal(Signal::STOP);
        let stream = comm.device().new_stream()?;
        let other = comm.device().new_stream()?;
        stream.set_timeout(Duration::from_millis(200));
        assert_fails(
            triangle(&comm, &stream),
            Timeout,
            &["rank 1", "AllReduce", "200ms"],
        );
        assert_fails(comm.barrier(&other), Poisoned, &["200ms"]);
        assert_fails(comm.close(), Poisoned, &["200ms"]);
        Ok(())
    });
}

#[test]
fn an_abort_ends_the_wait_for_a_silent_peer() -> Result<()> {
    let comms = Comm::from_devices(&Device::all()?[..2], &Config::new())?;
    let stream = comms[0].device().new_stream()?;
    comms[0].barrier(&stream)?;
    let outcomes = threads(2, |thread| match thread {
        0 => stream.synchronize(),
        _ => comms[0].abort(),
    });
    assert_fails(outcomes[0].clone(), Poisoned, &["aborted"]);
    outcomes[1].clone()
}

#[test]
fn memory_outlives_a_forgotten_send() -> Result<()> {
    let got = hccl::spawn(2, |comm| {
        let stream = comm.device().new_stream()?;
        let mut x = stream.upload(&[comm.rank() as u32 + 7; 50_000])?;
        if comm.rank() == 0 {
            comm.send(&stream, &x, 1)?;
            mem::forget(stream.completion()?);
            drop(x);
            // If the memory had been freed, this allocation would reuse it.
            return stream.download(&stream.upload(&[0; 50_000])?);
        }
        thread::sleep(Duration::from_millis(50));
        comm.recv(&stream, &mut x, 0)?;
        stream.download(&x)
    })?;
    assert_eq!(got[1], [7; 50_000]);
    Ok(())
}

#[test]
fn ranks_that_disagree_on_the_count_both_learn_both_counts() {
    let errors = errors(|comm, stream| {
        let mut x = stream.zeros::<f32>([1024, 1000][comm.rank()])?;
        comm.all_reduce_in_place(stream, &mut x, Sum)
    });
    for error in errors {
        assert_mentions(&error, &["rank 0", "rank 1", "1024", "1000"]);
        assert!(error.code().is_some() && error.vendor_message().is_some());
    }
}

#[test]
fn every_thread_that_waits_for_failed_work_is_told() {
    for _ in 0..20 {
        errors(|comm, stream| {
            comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(comm.rank() + 1)?, Sum)?;
            let outcomes = threads(4, |_| stream.synchronize());
            assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
            let first = |outcome: &Result<()>| outcome.as_ref().is_err_and(|e| e.rank().is_some());
            outcomes.into_iter().find(first).unwrap()
        });
    }
}

#[test]
fn ranks_that_disagree_on_the_type_op_or_root_learn_both_calls() {
    use hccl::{DataType::*, ReduceOp::Max};
    for (second, parts) in [
        ((I32, Sum, 0), ["fp32", "int32"]),
        ((F32, Max, 0), ["sum", "max"]),
        ((F32, Sum, 1), ["root 0", "root 1"]),
    ] {
        let errors = errors(|comm, stream| {
            let (data_type, op, root) = [(F32, Sum, 0), second][comm.rank()];
            comm.reduce_in_place(stream, &mut stream.zeros_dyn(data_type, 8)?, op, root)
        });
        errors
            .iter()
            .for_each(|error| assert_mentions(error, &parts));
    }
}

#[test]
fn a_skipped_step_is_reported_with_its_sequence_number() {
    let errors = errors(|comm, stream| {
        let mut x = stream.zeros::<f32>(8)?;
        (0..16).try_for_each(|_| comm.all_reduce_in_place(stream, &mut x, Sum))?;
        if comm.rank() == 0 {
            comm.all_reduce_in_place(stream, &mut x, Sum)?;
        }
        comm.reduce_scatter_in_place(stream, &mut x, Sum)
    });
    for error in errors {
        assert_mentions(&error, &["17", "AllReduce", "ReduceScatter"]);
    }
}

#[test]
fn two_ranks_that_both_send_first_get_the_cycle() {
    let errors = errors(|comm, stream| {
        let mut x = stream.zeros::<f32>(8)?;
        let peer = 1 - comm.rank();
        comm.send(stream, &x, peer)?;
        comm.recv(stream, &mut x, peer)
    });
    for error in errors {
        assert_mentions(&error, &["deadlock", "rank 0", "rank 1", "Send"]);
    }
}

#[test]
fn two_communicators_in_opposite_order_get_the_cycle() {
    let errors = errors(|world, stream| {
        let other = world
            .sub_group(&[0, 1], &Config::new().with_name("experts"))?
            .unwrap();
        let order = [[world, &other], [&other, world]][world.rank()];
        order.iter().try_for_each(|comm| comm.barrier(stream))?;
        stream.synchronize()
    });
    for error in errors {
        assert_mentions(&error, &["deadlock", "experts"]);
    }
}

#[test]
fn a_table_names_cards_and_the_process_renumbers_them() {
    let job = format!("cards {}", std::process::id());
    process::alone(
        &[("ASCEND_RT_VISIBLE_DEVICES", "4,7"), ("HCCL_RS_JOB", &job)],
        || {
            let config = Config::new();
            let ranks = threads(2, |rank| {
                let comm = Comm::from_rank_table(&table_of(&[7, 4]), rank, &config).unwrap();
                let sum = triangle(&comm, &comm.device().new_stream().unwrap()).unwrap();
                (
                    comm.device().logical_id(),
                    comm.device().physical_id().unwrap(),
                    sum,
                )
            });
            assert_eq!(
                ranks,
                [
                    (LogicalId(1), PhysicalId(7), 3),
                    (LogicalId(0), PhysicalId(4), 3)
                ]
            );
            let renumbered = Comm::from_rank_table(&table_of(&[0, 1]), 1, &config);
            assert_fails(
                renumbered,
                Unavailable,
                &["card 1", "card 4 as device 0", "card 7 as device 1"],
            );
            Ok(())
        },
    );
}

#[test]
fn another_librarys_acl_is_accepted_and_left_running() {
    process::alone(&[], || {
        let installed = std::env::var("HCCL_RS_BACKEND").is_ok_and(|backend| backend == "real");
        let api = if installed {
            cann_sys::load::cann(None).unwrap().api
        } else {
            hccl_mock::api().unwrap()
        };
        let mut memory: *mut c_void = ptr::null_mut();
        let policy = cann_sys::aclrtMemMallocPolicy::ACL_MEM_MALLOC_HUGE_FIRST;
        // SAFETY: ACL's own order of calls, with valid arguments.
        unsafe {
            assert_eq!(api.aclInit.unwrap()(ptr::null()), 0);
            assert_eq!(api.aclrtSetDevice.unwrap()(1), 0);
            assert_eq!(api.aclrtMalloc.unwrap()(&mut memory, 64, policy), 0);
        }
        assert_eq!(
            hccl::spawn(2, |comm| triangle(&comm, &comm.device().new_stream()?))?,
            [3, 3]
        );
        drop(Device::new(0)?.new_stream()?);
        assert_eq!(current_device(), Some(1));
        // SAFETY: the memory is the 64 bytes from above.
        unsafe {
            assert_eq!(api.aclrtMemset.unwrap()(memory, 64, 0, 64), 0);
            assert_eq!(api.aclrtFree.unwrap()(memory), 0);
            assert_eq!(api.aclFinalize.unwrap()(), 0);
        }
        Ok(())
    });
}
