//! Aborts, panics and calls from other threads that come in the middle of an operation.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use acl::{Device, ErrorKind::*, Operand, Result, internal::prelude::*, testing};
use test_support::assert_fails;

use crate::{
    hold,
    lifetimes::{is_kept, watched},
    stream,
};

const LONG: Duration = Duration::from_secs(60);

struct PanicsOnDrop;

impl Drop for PanicsOnDrop {
    fn drop(&mut self) {
        panic!("the value was dropped");
    }
}

#[test]
fn a_stream_that_waits_for_aborted_work_fails_and_keeps_its_memory() -> Result<()> {
    let aborted = stream()?;
    let waiter = stream()?;
    let (x, count) = watched(&aborted, &[7])?;
    let mut host = aborted.device().alloc_pinned(1)?;
    let gate = hold(&aborted)?;
    aborted.copy(&x, &mut host)?;
    drop(x);
    let event = aborted.record()?;
    waiter.wait_event(&event)?;
    aborted.abort()?;
    drop(gate);
    assert_fails(waiter.synchronize(), Poisoned, "aborted");
    assert_fails(host.as_slice(), Poisoned, "aborted");
    assert_fails(event.synchronize(), Poisoned, "aborted");
    assert!(is_kept(&count));
    Ok(())
}

#[test]
fn memory_outlasts_an_abort_by_the_time_that_the_device_takes_to_stop() -> Result<()> {
    let stream = stream()?;
    let (mut x, count) = watched(&stream, &[1])?;
    stream.fill_bytes(&mut x, 0)?;
    drop(x);
    let start = Instant::now();
    stream.abort()?;
    thread::sleep(Duration::from_millis(20));
    drop(stream);
    assert!(start.elapsed() >= Duration::from_millis(100) && !is_kept(&count));
    Ok(())
}

#[test]
fn a_kept_value_that_panics_when_dropped_fails_no_wait() -> Result<()> {
    let stream = stream()?;
    let keep = || stream.enqueue(&[Operand::keep(&Arc::new(PanicsOnDrop))], |_| Ok(()));
    let gate = hold(&stream)?;
    keep()?;
    let completion = stream.completion()?;
    let (done, outcome) = mpsc::channel();
    thread::spawn(move || done.send(pollster::block_on(completion)));
    thread::sleep(Duration::from_millis(20));
    drop(gate);
    outcome.recv_timeout(LONG).expect("the future was woken")?;
    keep()?;
    assert!(catch_unwind(AssertUnwindSafe(|| drop(stream))).is_ok());
    Ok(())
}

#[test]
fn a_kept_value_may_wait_for_its_stream_when_dropped() -> Result<()> {
    struct WaitsOnDrop(Arc<acl::Stream>);

    impl Drop for WaitsOnDrop {
        fn drop(&mut self) {
            self.0.synchronize().unwrap();
        }
    }

    let stream = Arc::new(stream()?);
    stream.set_timeout(10 * LONG);
    let value = Arc::new(WaitsOnDrop(stream.clone()));
    stream.enqueue(&[Operand::keep(&value)], |_| Ok(()))?;
    drop(value);
    let (done, outcome) = mpsc::channel();
    let waiter = stream.clone();
    thread::spawn(move || done.send(waiter.synchronize()));
    outcome.recv_timeout(LONG).expect("the wait has ended")
}

/// Otherwise the call's work would run on the stream, and only the graph would keep its memory.
#[test]
fn a_capture_does_not_end_within_another_threads_call() -> Result<()> {
    let main = stream()?;
    let side = stream()?;
    let mut x = side.upload(&[1])?;
    let (enter, entered) = mpsc::channel();
    let (graph, queued) = thread::scope(|scope| {
        let mut caller = None;
        let graph = main.capture(|main| {
            side.wait_event(&main.record()?)?;
            main.wait_event(&side.record()?)?;
            caller = Some(scope.spawn(|| {
                let output = Operand::output(&mut x);
                side.enqueue(&[output], |raw| {
                    enter.send(()).unwrap();
                    thread::sleep(Duration::from_millis(50));
                    let fill = side.device().api().aclrtMemsetAsync.unwrap();
                    // SAFETY: the address is that of the operand, which holds four bytes.
                    Ok(unsafe { fill(output.as_raw(), 4, 0, 4, raw) })
                })
            }));
            entered.recv_timeout(LONG).map_err(acl::Error::other)
        });
        (graph, caller.unwrap().join().unwrap())
    });
    assert_eq!(queued?, 0);
    assert_fails(graph, InvalidInput, "joined back");
    assert_eq!(side.download(&x)?, [1]);
    Ok(())
}

#[test]
fn a_capture_that_cannot_be_identified_records_nothing() -> Result<()> {
    // No other test uses this device, which remembers the refusal.
    let stream = Device::new(5)?.new_stream()?;
    let mut x = stream.zeros::<u8>(1)?;
    let _faults = testing::inject_faults("fail call=aclmdlRICaptureGetInfo code=207000")?;
    let graph = stream.capture(|stream| stream.fill(&mut x, 1));
    assert_fails(graph, Unsupported, "aclmdlRICaptureGetInfo");
    assert_eq!(stream.download(&x)?, [0]);
    Ok(())
}
