//! Closing and dropping, in any order.

use std::{any::Any, mem, sync::mpsc, thread, time::Duration};

use hccl::{
    Device, ErrorKind, Result, SharedBuffer,
    link::{Link, Region},
};
use test_support::assert_fails;

use crate::fixture::*;

#[test]
fn closing_delivers_what_was_queued() -> Result<()> {
    let ([a, b], near, far) = pair(64)?;
    mem::forget(near.put(&a.memory, &near.remote_region("kv")?, whole(64))?);
    near.notify(b"done")?;
    near.close()?;
    assert_eq!(b.read(), pattern(0, 64));
    assert_eq!(far.notification(TIMEOUT)?, b"done");
    assert_fails(
        far.notification(TIMEOUT),
        ErrorKind::Disconnected,
        &["closed the link"],
    );
    let late = far.put(&b.memory, &far.remote_region("kv")?, whole(64));
    assert_fails(late, ErrorKind::Disconnected, &["closed the link"]);
    far.close()
}

#[test]
fn closing_waits_for_the_peers_transfer() -> Result<()> {
    let ([a, b], near, far) = pair(64)?;
    let gate = gate(&near)?;
    let transfer = near.get(
        &mut a.memory.view_mut(),
        &near.remote_region("kv")?,
        whole(64),
    )?;
    let closing = thread::spawn(move || (drop(b), far.close()).1);
    while near.check().is_ok() {
        thread::sleep(Duration::from_millis(1));
    }
    assert!(!closing.is_finished());
    drop(gate);
    closing.join().unwrap()?;
    transfer.wait()?;
    assert_eq!(a.read(), pattern(1, 64));
    Ok(())
}

#[test]
fn closing_gives_up_on_a_peer_whose_transfer_is_stuck() -> Result<()> {
    let a = End::new(0, 64)?;
    let b = End::new(1, 64)?;
    let short_timeout = b.builder().with_peer_timeout(Duration::from_secs(1));
    let (near, far) = link(&a.builder(), &short_timeout)?;
    let _gate = gate(&near)?;
    let transfer = near.get(
        &mut a.memory.view_mut(),
        &near.remote_region("kv")?,
        whole(64),
    )?;
    assert!(far.close().is_err());
    assert_fails(transfer.wait(), ErrorKind::Disconnected, &["undefined"]);
    Ok(())
}

#[test]
fn a_stream_that_waited_for_a_good_transfer_is_not_harmed_when_the_peer_leaves() -> Result<()> {
    let ([a, _b], near, far) = pair(64)?;
    let transfer = near.get(
        &mut a.memory.view_mut(),
        &near.remote_region("kv")?,
        whole(64),
    )?;
    a.stream.wait_event(&transfer.record()?)?;
    far.close()?;
    assert_fails(
        near.notification(TIMEOUT),
        ErrorKind::Disconnected,
        &["closed"],
    );
    assert_eq!(a.read(), pattern(1, 64));
    transfer.wait()
}

/// Memory that says when it is freed.
fn watched(device: Device) -> Result<(SharedBuffer<u8>, mpsc::Receiver<()>)> {
    let memory = device.alloc_aligned::<u8>(64)?;
    let (alive, freed) = mpsc::channel();
    device
        .new_stream()?
        .upload_into(&pattern(0, 64), &mut memory.view_mut())?;
    // SAFETY: the owner holds the 64 bytes at that address.
    let buffer =
        unsafe { hccl::DeviceBuffer::from_raw(device, memory.as_raw(), 64, (memory, alive)) };
    Ok((buffer?.into_shared(), freed))
}

#[test]
fn every_drop_order_moves_the_data_and_frees_the_memory() -> Result<()> {
    let device = Device::new(0)?;
    let b = End::new(1, 64)?;
    for mut order in 0..24 {
        b.write(&[0; 64])?;
        let (memory, freed) = watched(device)?;
        let region = Region::register("kv", &memory)?;
        let (near, far) = link(&Link::builder(device).with_region(&region), &b.builder())?;
        let transfer = near.put(&memory, &near.remote_region("kv")?, whole(64))?;
        let mut things: Vec<Box<dyn Any>> = vec![
            Box::new((memory, region)),
            Box::new(near),
            Box::new(far),
            Box::new(transfer),
        ];
        while let left @ 1.. = things.len() {
            drop(things.remove(order % left));
            order /= left;
        }
        assert_eq!(b.read(), pattern(0, 64));
        assert_eq!(
            freed.recv_timeout(TIMEOUT),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
    }
    Ok(())
}

#[test]
fn a_panic_drops_a_link_without_waiting() -> Result<()> {
    let (_ends, near, far) = pair(8)?;
    let _gate = gate(&near)?;
    let panicking = thread::spawn(move || {
        let _link = near;
        std::panic::resume_unwind(Box::new("the application failed"));
    });
    assert!(panicking.join().is_err());
    assert_fails(far.notification(TIMEOUT), ErrorKind::Disconnected, &[]);
    Ok(())
}
