//! Memory lasts as long as the work on it, and no longer.

use std::{mem, sync::Arc, thread, time::Duration};

use acl::{Device, DeviceBuffer, ErrorKind::*, Result, Stream};
use test_support::assert_fails;

use crate::{hold, stream};

/// A buffer, and a count that is above 1 for as long as anything keeps its memory.
pub fn watched(stream: &Stream, values: &[i32]) -> Result<(DeviceBuffer<i32>, Arc<()>)> {
    let memory = stream.upload(values)?;
    let count = Arc::new(());
    let device = stream.device();
    let address = memory.as_raw();
    // SAFETY: the owner holds the allocation.
    let buffer =
        unsafe { DeviceBuffer::from_raw(device, address, values.len(), (memory, count.clone())) }?;
    Ok((buffer, count))
}

pub fn is_kept(count: &Arc<()>) -> bool {
    Arc::strong_count(count) > 1
}

#[test]
fn a_dropped_buffer_is_kept_until_its_work_is_seen_to_finish() -> Result<()> {
    let stream = stream()?;
    let (early, early_count) = watched(&stream, &[1])?;
    let (late, late_count) = watched(&stream, &[2])?;
    let mut y = stream.zeros::<i32>(2)?;
    let gate = hold(&stream)?;
    stream.copy(&early, &mut y.slice_mut(..1)?)?;
    let event = stream.record()?;
    stream.copy(&late, &mut y.slice_mut(1..)?)?;
    drop((early, late));

    assert_fails(
        stream.synchronize_timeout(Duration::from_millis(5)),
        Timeout,
        "5ms",
    );
    assert!(!event.query()? && is_kept(&early_count));
    drop(gate);
    event.synchronize()?;
    assert!(!is_kept(&early_count) && is_kept(&late_count));
    assert_eq!(stream.download(&y)?, [1, 2]);
    assert!(!is_kept(&late_count));
    Ok(())
}

#[test]
fn waiting_for_a_later_stream_frees_the_earlier_one_too() -> Result<()> {
    let first = stream()?;
    let second = stream()?;
    let (x, count) = watched(&first, &[9])?;
    let mut y = first.zeros::<i32>(1)?;
    first.copy(&x, &mut y)?;
    drop(x);
    second.wait_event(&first.record()?)?;
    assert_eq!(second.download(&y)?, [9]);
    assert!(!is_kept(&count));
    Ok(())
}

#[test]
fn a_forgotten_stream_leaks_its_memory() -> Result<()> {
    let stream = stream()?;
    let (mut x, count) = watched(&stream, &[1])?;
    stream.fill_bytes(&mut x, 0)?;
    mem::forget((stream.completion()?, stream));
    drop(x);
    assert!(is_kept(&count));
    Ok(())
}

#[test]
fn allocation_reclaims_what_only_finished_work_holds() -> Result<()> {
    // No other test uses this device.
    let stream = Device::new(6)?.new_stream()?;
    let most = stream.device().memory_info()?.free / 5 * 3;
    let mut one = stream.zeros::<u8>(1)?;
    let mut seen = Vec::new();
    for round in 0..3 {
        let mut large = stream.device().alloc::<u8>(most)?;
        stream.fill(&mut large.slice_mut(..1)?, round)?;
        stream.copy(&large.slice(..1)?, &mut one)?;
        seen.push(stream.device().memory_info()?.free < most);
    }
    assert_eq!((seen, stream.download(&one)?), (vec![true; 3], vec![2]));
    Ok(())
}

/// A copy outlives the borrow of its host buffer, so a write must wait for the copy.
#[test]
fn a_write_to_pinned_memory_waits_for_its_copy() -> Result<()> {
    let stream = stream()?;
    let mut source = stream.device().alloc_pinned(3)?;
    let mut x = stream.zeros::<i32>(3)?;
    source.as_mut_slice()?.fill(1);
    let gate = hold(&stream)?;
    stream.copy(&source, &mut x)?;

    stream.set_timeout(Duration::from_millis(5));
    assert_fails(source.as_mut_slice(), Timeout, "5ms");
    stream.set_timeout(Duration::from_secs(60));
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(20));
        drop(gate);
    });
    source.as_mut_slice()?.fill(2);
    stream.copy(&x, &mut source)?;
    assert_eq!(source.as_slice()?, [1; 3]);
    Ok(())
}
