//! Work behind the event of a stream that fails or is aborted neither runs nor succeeds.

use std::{sync::mpsc, thread};

use hccl::{
    Comm, Device, ErrorKind,
    ReduceOp::Sum,
    Result, SharedBuffer, Stream,
    link::{Link, Region},
    pipeline::{Pipeline, Tiles},
};
use test_support::assert_fails;

use crate::{
    fixture::*,
    link_fixture::{self, whole},
};

#[test]
fn streams_behind_lost_work_fail_and_never_run() {
    in_both_modes(|| {
        for loss in LOSSES {
            let device = Device::new(0)?;
            let [first, second, third] = [(); 3].map(|()| device.new_stream().unwrap());
            let x = first.upload(&STALE)?.into_shared();
            let mut y = first.upload(&[0; 4])?;
            let pending_loss = PendingLoss::new(&first, loss)?;
            produce(&first, &x)?;
            second.wait_event(&first.record()?)?;
            third.wait_event(&second.record()?)?;
            third.copy(&x, &mut y)?;
            pending_loss.trigger(&first)?;
            assert_lost(third.download(&y), loss);
            assert_lost(second.synchronize(), loss);
            drop((first, second, third));
            assert_eq!(device.new_stream()?.download(&y)?, [0; 4]);
        }
        Ok(())
    });
}

#[test]
fn streams_that_have_each_waited_for_the_other_report_the_loss() {
    in_both_modes(|| {
        for loss in LOSSES {
            let streams = [(); 2].map(|()| Device::new(0).unwrap().new_stream().unwrap());
            let pending_loss = PendingLoss::new(&streams[0], loss)?;
            for turn in 0..4 {
                streams[1 - turn % 2].wait_event(&streams[turn % 2].record()?)?;
            }
            pending_loss.trigger(&streams[0])?;
            thread::sleep(SHORT_TIMEOUT);
            assert_lost(streams[0].synchronize(), loss);
            assert_lost(streams[1].synchronize(), loss);
        }
        Ok(())
    });
}

#[test]
fn a_wait_that_is_queued_after_the_loss_fails_too() {
    in_both_modes(|| {
        for loss in LOSSES {
            let device = Device::new(0)?;
            let producer = device.new_stream()?;
            let older = device.new_stream()?;
            let pending_loss = PendingLoss::new(&producer, loss)?;
            let event = producer.record()?;
            pending_loss.trigger(&producer)?;
            assert_lost(
                older.wait_event(&event).and_then(|()| older.synchronize()),
                loss,
            );
            assert_lost(device.new_stream()?.wait_event(&event), loss);
        }
        Ok(())
    });
}

#[test]
fn decode_gets_neither_data_nor_done_from_a_prefill_that_failed() {
    in_both_modes(|| {
        for loss in LOSSES {
            let decode = Device::new(0)?;
            let prefill = Device::new(1)?;
            let theirs = decode.alloc_aligned::<i32>(4)?;
            let ours = prefill.alloc_aligned::<i32>(4)?;
            let stream = prefill.new_stream()?;
            stream.upload_into(&STALE, &mut ours.view_mut())?;
            let (near, far) = link_fixture::link(
                &Link::builder(prefill).with_region(&Region::register("kv", &ours)?),
                &Link::builder(decode).with_region(&Region::register("kv", &theirs)?),
            )?;
            near.notify(b"starting")?;
            let pending_loss = PendingLoss::new(&stream, loss)?;
            produce(&stream, &ours)?;
            near.wait_event(&stream.record()?)?;
            let transfer = near.put(&ours, &near.remote_region("kv")?, whole(16))?;
            near.notify(b"done")?;
            pending_loss.trigger(&stream)?;

            // Prefill waits for nothing meanwhile, so its link must find the failure by itself.
            assert_eq!(far.notification(TIMEOUT)?, b"starting");
            let heard = far.notification(TIMEOUT);
            assert_fails(heard, ErrorKind::Disconnected, &[]);
            assert_lost(transfer.wait(), loss);
            assert_lost(near.close(), loss);
            assert_ne!(decode.new_stream()?.download(&theirs)?, STALE);
        }
        Ok(())
    });
}

/// Runs `sum` on two ranks, of which the second loses the work that makes its input. `sum` calls
/// its last argument once it has queued everything.
fn assert_no_rank_gets_a_sum(
    sum: impl Fn(Comm, &Stream, &SharedBuffer<i32>, &mut dyn FnMut()) -> Result<Vec<i32>> + Sync,
) -> Result<()> {
    for loss in LOSSES {
        let outcome = hccl::spawn(2, |comm| {
            let rank = comm.rank();
            let compute = comm.device().new_stream()?;
            let x = compute.upload(&STALE)?.into_shared();
            let mut pending_loss = (rank == 1).then(|| PendingLoss::new(&compute, loss).unwrap());
            produce(&compute, &x)?;
            let mut trigger = || {
                if let Some(pending_loss) = pending_loss.take() {
                    pending_loss.trigger(&compute).unwrap();
                }
            };
            let error = sum(comm, &compute, &x, &mut trigger).expect_err("it rests on lost work");
            if rank == 1 { Err(error) } else { Ok(()) }
        });
        assert_lost(outcome, loss);
    }
    Ok(())
}

#[test]
fn a_collective_behind_lost_work_fails_on_every_rank() {
    in_both_modes(|| {
        assert_no_rank_gets_a_sum(|comm, compute, x, trigger| {
            let network = comm.device().new_stream()?;
            network.wait_event(&compute.record()?)?;
            comm.all_reduce_in_place(&network, &mut x.view_mut(), Sum)?;
            trigger();
            network.download(x)
        })
    });
}

#[test]
fn a_pipeline_behind_lost_work_fails_on_every_rank() {
    in_both_modes(|| {
        assert_no_rank_gets_a_sum(|comm, compute, x, trigger| {
            let y = compute.upload(&[0; 4])?.into_shared();
            let pipeline = Pipeline::new(comm)?;
            let sum = pipeline.all_reduce(x, &y, Tiles::new(4), Sum)?;
            pipeline.commit(compute, &sum)?;
            trigger();
            assert!(pipeline.wait_blocking(&sum).is_err());
            assert!(pipeline.query(&sum).is_err());
            pipeline.finalize()?.device().new_stream()?.download(&y)
        })
    });
}

/// The vendor's abort leaves a clean stream, on which the call's work would run.
#[test]
fn an_abort_during_another_threads_call_gives_no_peer_stale_data() {
    in_both_modes(|| {
        let comms = hccl::spawn(2, |comm| crate::fixture::connect(comm, 4))?;
        let peer = comms[0].device().new_stream()?;
        let mut sum = peer.upload(&FRESH)?;
        comms[0].all_reduce_in_place(&peer, &mut sum, Sum)?;

        let comm = &comms[1];
        let stream = comm.device().new_stream()?;
        let x = stream.upload(&STALE)?.into_shared();
        let gate = Gate::new(&stream)?;
        produce(&stream, &x)?;
        let (enter, entered) = mpsc::channel();
        let (resume, resumed) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let stream = &stream;
            let x = &x;
            scope.spawn(move || {
                stream.enqueue(&[], |raw| {
                    enter.send(()).unwrap();
                    let _ = resumed.recv_timeout(TIMEOUT);
                    let all_reduce = api().HcclAllReduce.unwrap();
                    let int32 = cann_sys::HcclDataType::HCCL_DATA_TYPE_INT32;
                    let add = cann_sys::HcclReduceOp::HCCL_REDUCE_SUM;
                    // SAFETY: `x` holds 4 elements, and it and `comm` outlive the stream's work.
                    let status = unsafe {
                        all_reduce(x.as_raw(), x.as_raw(), 4, int32, add, comm.as_raw(), raw)
                    };
                    assert_eq!(status, cann_sys::HcclResult::HCCL_SUCCESS);
                    Ok(())
                })
            });
            entered.recv_timeout(TIMEOUT).unwrap();
            stream.abort().unwrap();
            drop(resume);
        });
        drop(gate);
        assert_lost(stream.synchronize(), Loss::Abort);
        // The work may have run before it was discarded, but then all of it did.
        peer.set_timeout(5 * SHORT_TIMEOUT);
        if let Ok(sum) = peer.download(&sum) {
            assert_eq!(sum, [84; 4]);
        }
        drop(stream);
        Ok(())
    });
}
