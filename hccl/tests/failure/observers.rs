//! Every way of learning of a failure gives it, whichever comes first.

use std::{ffi::c_void, ptr, time::Duration};

use hccl::{
    Comm, Config, Device, DeviceBuffer, Error, ErrorKind, Event, PinnedBuffer,
    ReduceOp::Sum,
    Result, Stream,
    pipeline::{Pipeline, Tiles},
    testing,
};
use pollster::block_on;

use crate::fixture::*;

/// A stream whose work ends with a copy of `output` to `pinned`, and `event`.
struct Work {
    stream: Stream,
    output: DeviceBuffer<i32>,
    pinned: PinnedBuffer<i32>,
    event: Event,
}

type Observer = fn(&Work) -> Result<()>;

const OBSERVERS: [Observer; 9] = [
    |work| work.stream.synchronize(),
    |work| until(|| work.stream.query()),
    |work| block_on(work.stream.completion()?),
    |work| work.stream.download(&work.output).map(drop),
    |work| work.pinned.as_slice().map(drop),
    |work| work.event.synchronize(),
    |work| until(|| work.event.query()),
    |work| block_on((&work.event).into_future()),
    |work| (&work.event).into_future().wait(),
];

impl Work {
    /// Nothing runs until all is queued, so an observer is the first to meet a failure.
    fn new(
        device: Device,
        queue: impl FnOnce(&Stream, &mut DeviceBuffer<i32>) -> Result<()>,
    ) -> Result<Self> {
        let stream = device.new_stream()?;
        let mut output = stream.upload(&STALE)?;
        let mut pinned = device.alloc_pinned(4)?;
        let _gate = Gate::new(&stream)?;
        queue(&stream, &mut output)?;
        stream.copy(&output, &mut pinned)?;
        Ok(Self {
            event: stream.record()?,
            stream,
            output,
            pinned,
        })
    }

    /// Gives the error of the observer `first`, which all the others must then quote.
    fn observe(self, first: usize) -> Error {
        let error = OBSERVERS[first](&self).expect_err("the work has failed");
        assert_ne!(error.kind(), ErrorKind::Poisoned, "{first}: {error}");
        assert!(error.vendor_message().is_some(), "{first}: {error}");
        let mut later = Vec::from(OBSERVERS.map(|observer| observer(&self)));
        later.push(self.stream.close());
        for outcome in later {
            let later = outcome.expect_err("the work has failed");
            assert_eq!(later.kind(), ErrorKind::Poisoned, "{first}: {later}");
            assert_eq!(later.code(), error.code(), "{first}: {later}");
            assert_eq!(later.vendor_message(), error.vendor_message());
        }
        error
    }
}

unsafe extern "C" fn faulty_kernel(_: *mut c_void, _: *const *mut c_void) -> i32 {
    AI_CORE_FAULT
}

/// Queues a kernel that fails, by no call of ours but `enqueue`.
fn launch_raw_fault(stream: &Stream) -> Result<()> {
    let launch = api().hcclMockLaunchKernel.unwrap();
    let name = c"raw".as_ptr();
    let user = ptr::null_mut();
    // SAFETY: the kernel touches no memory, and needs no release.
    let queue = |raw| unsafe { launch(raw, name, ptr::null(), 0, Some(faulty_kernel), None, user) };
    assert_eq!(stream.enqueue(&[], |raw| Ok(queue(raw)))?, 0);
    Ok(())
}

#[test]
fn a_raw_kernel_and_a_stand_in_fail_alike_for_every_observer() {
    in_both_modes(|| {
        // The device logs the first fault and not the second, of which a query alone hears nothing.
        type Launch = fn(&Stream) -> Result<()>;
        let faults: [(Launch, i32); 2] = [
            (launch_raw_fault, AI_CORE_FAULT),
            (|stream| fault(stream, 507035), 507035),
        ];
        for (launch, code) in faults {
            for first in 0..OBSERVERS.len() {
                let work = Work::new(Device::new(0)?, |stream, _| launch(stream))?;
                let error = work.observe(first);
                assert_eq!(
                    (error.kind(), error.code()),
                    (ErrorKind::Vendor, Some(code))
                );
            }
        }
        Ok(())
    });
}

/// On hardware, the query during which the runtime reads a logged fault says "complete".
#[test]
fn the_first_query_long_after_a_fault_fails() {
    in_both_modes(|| {
        let queries = [1, 6, 7];
        let start = |index| Work::new(Device::new(index)?, |stream, _| launch_raw_fault(stream));
        let works = queries.map(start);
        // The runtime looks for logged faults once a second.
        std::thread::sleep(Duration::from_millis(1300));
        for (first, work) in queries.into_iter().zip(works) {
            assert_eq!(work?.observe(first).code(), Some(AI_CORE_FAULT));
        }
        Ok(())
    });
}

fn every_observer_fails_for_a_lost_rank() -> Result<()> {
    let _faults = testing::inject_faults("lose rank=1 nth=2")?;
    let config = Config::new().with_execution_timeout(Duration::from_secs(1));
    let devices = [Device::new(0)?, Device::new(1)?];
    for first in [2, 4, 6] {
        let comms = hccl::spawn_with(&devices, &config, |comm| crate::fixture::connect(comm, 4))?;
        let sum = |comm: &Comm| {
            Work::new(comm.device(), |stream, x| {
                comm.all_reduce_in_place(stream, x, Sum)
            })
        };
        let survivor = sum(&comms[0])?;
        let lost = sum(&comms[1]);
        let error = survivor.observe(first);
        let kind = if is_hardware() {
            ErrorKind::Timeout
        } else {
            ErrorKind::Disconnected
        };
        assert_eq!(error.kind(), kind, "{error}");
        assert_eq!(comms[0].check().unwrap_err().code(), error.code());
        drop(lost);
    }
    Ok(())
}

#[test]
fn a_lost_rank_fails_every_observer() {
    in_both_modes(every_observer_fails_for_a_lost_rank);
}

#[test]
fn a_lost_rank_fails_every_observer_on_a_chip_with_no_async_errors() {
    in_both_modes_with(
        &[("HCCL_MOCK_SOC", "Ascend950")],
        every_observer_fails_for_a_lost_rank,
    );
}

#[test]
fn spawn_fails_for_a_mismatch_that_its_body_was_never_told_of() {
    in_both_modes(|| {
        let outcome = hccl::spawn(2, |comm| {
            let stream = comm.device().new_stream()?;
            let mut x = stream.zeros::<f32>(4 + comm.rank())?;
            comm.all_reduce_in_place(&stream, &mut x, Sum)
        });
        let error = outcome.unwrap_err();
        if is_hardware() {
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        } else {
            assert_eq!(error.code(), Some(507018), "{error}");
        }
        Ok(())
    });
}

#[test]
fn spawn_fails_for_a_fault_unless_its_body_was_told() {
    in_both_modes(|| {
        let untold = hccl::spawn(2, |comm| fault(&comm.device().new_stream()?, AI_CORE_FAULT));
        assert_lost(untold, Loss::Fault);
        let told = hccl::spawn(2, |comm| {
            Ok(suffer_fault(comm.device(), AI_CORE_FAULT)?.code())
        })?;
        assert_eq!(told, [Some(AI_CORE_FAULT); 2]);
        Ok(())
    });
}

#[test]
fn spawn_fails_for_a_fault_on_a_stream_that_its_communicator_has_left() {
    in_both_modes(|| {
        let outcome = hccl::spawn(1, |comm| {
            let first = comm.device().new_stream()?;
            let second = comm.device().new_stream()?;
            comm.barrier(&first)?;
            let _behind_barrier = first.record()?;
            PendingLoss::new(&first, Loss::Fault)?.trigger(&first)?;
            std::thread::sleep(SHORT_TIMEOUT);
            comm.barrier(&second)
        });
        assert_lost(outcome, Loss::Fault);
        Ok(())
    });
}

#[test]
fn a_cancelled_wait_gives_its_turn_back() {
    in_both_modes(|| {
        hccl::spawn(2, |comm| {
            let compute = comm.device().new_stream()?;
            let x = compute.upload(&[1, 2])?.into_shared();
            let y = compute.upload(&[0, 0])?.into_shared();
            let pipeline = Pipeline::new(comm)?;
            let sum = pipeline.all_reduce(&x, &y, Tiles::new(1).with_repeat(2), Sum)?;
            let gate = Gate::new(&compute)?;
            pipeline.commit_all(&compute, &sum)?;
            for _ in 0..3 {
                let mut waits = [pipeline.wait_async(&sum)?, pipeline.wait_async(&sum)?];
                let mut context = std::task::Context::from_waker(std::task::Waker::noop());
                assert!(
                    std::pin::Pin::new(&mut waits[0])
                        .poll(&mut context)
                        .is_pending()
                );
                drop(waits);
                assert!(sum.output(0).is_err());
            }
            drop(gate);
            for (turn, expected) in [2, 4].into_iter().enumerate() {
                block_on(pipeline.wait_async(&sum)?)?;
                assert_eq!(compute.download(&sum.output(turn)?)?, [expected]);
            }
            assert!(pipeline.wait_async(&sum).is_err());
            pipeline.finalize().map(drop)
        })
        .map(drop)
    });
}
