//! Staging rings, and uploads and downloads as futures.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::Duration,
};

use acl::{
    ErrorKind::{InvalidInput, Timeout},
    Result,
};
use pollster::block_on;
use test_support::assert_fails;

use crate::{hold, stream};

pub fn poll_once<F: Future + Send>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn a_slot_waits_only_for_its_own_work() -> Result<()> {
    let stream = stream()?;
    let mut ring = stream.device().alloc_staging_ring::<i32>(2, 1)?;
    let mut x = stream.zeros::<i32>(2)?;
    let first = ring.acquire()?;
    first.as_mut_slice()?[0] = 1;
    stream.copy(first, &mut x.slice_mut(..1)?)?;
    let gate = hold(&stream)?;
    let second = ring.try_acquire()?.unwrap();
    second.as_mut_slice()?[0] = 2;
    stream.copy(second, &mut x.slice_mut(1..)?)?;

    block_on(ring.acquire_async())?.as_mut_slice()?[0] = 3;
    assert!(ring.try_acquire()?.is_none());
    assert!(poll_once(pin!(ring.acquire_async())).is_pending());
    stream.set_timeout(Duration::from_millis(5));
    assert_fails(ring.acquire(), Timeout, "5ms");
    assert_fails(block_on(ring.acquire_async()), Timeout, "5ms");
    stream.set_timeout(Duration::from_secs(60));
    assert_eq!(ring.next_index(), 1);
    drop(gate);
    block_on(ring.acquire_async())?.as_mut_slice()?[0] = 4;
    assert_eq!(stream.download(&x)?, [1, 2]);
    let empty = stream.device().alloc_staging_ring::<u8>(0, 1);
    assert_fails(empty, InvalidInput, "at least 1");
    Ok(())
}

#[test]
fn futures_move_any_length() -> Result<()> {
    let stream = stream()?;
    for len in [0, 1, 1 << 17, (1 << 17) + 1, (3 << 17) + 5] {
        let data = Vec::from_iter(1..=len as u64);
        let mut x = stream.zeros::<u64>(len)?;
        block_on(stream.upload_into_async(&data, &mut x))?;
        assert!(stream.download(&x)? == data);
        assert!(block_on(stream.download_async(&x))? == data);
        let mut back = vec![0; len];
        block_on(stream.download_into_async(&x, &mut back))?;
        assert!(back == data);
    }
    Ok(())
}

#[test]
fn futures_block_nothing_and_can_be_cancelled() -> Result<()> {
    let stream = stream()?;
    let mut x = stream.zeros::<i32>(2)?;
    let mut data = [1, 2];
    let gate = hold(&stream)?;
    assert!(poll_once(pin!(stream.upload_into_async(&data, &mut x))).is_pending());
    data = [8, 9];
    assert!(poll_once(pin!(stream.download_into_async(&x, &mut data))).is_pending());
    stream.set_timeout(Duration::from_millis(5));
    assert_fails(block_on(stream.download_async(&x)), Timeout, "5ms");
    stream.set_timeout(Duration::from_secs(60));
    drop(gate);
    assert_eq!(block_on(stream.download_async(&x))?, [1, 2]);
    assert_eq!(data, [8, 9]);
    Ok(())
}

#[test]
fn futures_refuse_a_capture_and_a_wrong_length() -> Result<()> {
    let stream = stream()?;
    let mut x = stream.zeros::<i32>(2)?;
    assert_fails(
        block_on(stream.upload_into_async(&[1], &mut x)),
        InvalidInput,
        "holds 2",
    );
    let captured = stream.capture(|stream| block_on(stream.download_async(&x)).map(drop));
    assert_fails(captured, InvalidInput, "being captured");
    Ok(())
}
