//! Events, stand-in kernels, failed work and aborts.

use std::{thread, time::Duration};

use acl::{Device, Error, ErrorKind::*, Operand, Result, testing};
use test_support::assert_fails;

use crate::{hold, stream};

#[test]
fn an_event_orders_two_streams() -> Result<()> {
    let first = stream()?;
    let second = stream()?;
    let mut x = first.upload(&[0u8])?;
    let mut y = first.upload(&[0u8])?;
    let gate = hold(&first)?;
    first.fill(&mut x, 4)?;
    let mut event = first.record()?;
    second.wait_event(&event)?;
    second.copy(&x, &mut y)?;
    // A wait that is already queued still waits for the event's earlier record.
    stream()?.record_into(&mut event)?;
    event.synchronize()?;
    assert!(!second.query()?);
    drop(gate);
    assert_eq!(second.download(&y)?, [4]);
    assert_fails(
        Device::new(1)?.new_stream()?.wait_event(&event),
        InvalidInput,
        "of device 0",
    );
    Ok(())
}

#[test]
fn timed_events_span_the_work_between_them() -> Result<()> {
    let stream = stream()?;
    let nap = Duration::from_millis(10);
    let start = stream.record_timed()?;
    testing::kernel(&stream, "nap", &[], move |_| {
        thread::sleep(nap);
        Ok(())
    })?;
    let end = stream.record_timed()?;
    assert!(end.elapsed_since(&start)? >= nap);
    assert_fails(start.elapsed_since(&end), InvalidInput, "later");
    assert_fails(
        stream.record()?.elapsed_since(&start),
        InvalidInput,
        "record_timed",
    );
    Ok(())
}

#[test]
fn a_failed_kernel_fails_its_stream_for_good() -> Result<()> {
    let stream = stream()?;
    let gate = hold(&stream)?;
    testing::kernel(&stream, "gelu", &[], |_| Err(Error::other("overflow")))?;
    let event = stream.record()?;
    drop(gate);
    for error in [
        event.synchronize(),
        stream.synchronize(),
        stream.record().map(drop),
        stream.close(),
    ] {
        let text = error.unwrap_err().to_string();
        assert!(text.contains("overflow") && text.contains("gelu"), "{text}");
    }
    Ok(())
}

#[test]
fn a_kernel_is_held_to_what_it_declared() -> Result<()> {
    let stream = stream()?;
    let x = stream.zeros::<f32>(2)?;
    testing::kernel(&stream, "probe", &[Operand::input(&x)], |memory| {
        assert_fails(memory.write(0, &[1f32; 2]), InvalidInput, "not declared");
        assert_fails(memory.read::<i32>(0), InvalidInput, "holds f32");
        assert_fails(memory.read::<f32>(1), InvalidInput, "no buffer");
        Ok(())
    })?;
    stream.synchronize()
}

#[test]
fn a_stream_cannot_be_used_within_its_own_enqueue() -> Result<()> {
    let stream = stream()?;
    assert_fails(
        stream.enqueue(&[], |_| stream.record()),
        InvalidInput,
        "its own `enqueue`",
    );
    stream.synchronize()
}

#[test]
fn an_abort_ends_a_wait_on_another_thread() -> Result<()> {
    let held = stream()?;
    let stuck = stream()?;
    let mut x = stuck.upload(&[1u8])?;
    let gate = hold(&held)?;
    stuck.wait_event(&held.record()?)?;
    stuck.fill(&mut x, 2)?;
    thread::scope(|scope| {
        let waiter = scope.spawn(|| stuck.synchronize());
        thread::sleep(Duration::from_millis(20));
        stuck.abort().unwrap();
        assert_fails(waiter.join().unwrap(), Poisoned, "aborted");
    });
    drop((gate, stuck));
    assert_eq!(held.download(&x)?, [1]);
    Ok(())
}
