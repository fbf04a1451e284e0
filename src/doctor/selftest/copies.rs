//! Copies of rows and blocks, between devices, and through staging memory.

use std::iter::repeat_n;

use hccl::{Device, Result, Rows, StreamOptions};

use super::{
    Case,
    case::{PART, data},
    expect,
};

pub const CASES: &[Case] = &[
    Case::once("copies/rows", rows),
    Case::once("copies/blocks", blocks),
    Case::once("copies/peers", peers),
    Case::once("copies/staging", staging),
];

/// Rows go up, across the device, and down.
fn rows(_: usize) -> Result<()> {
    let stream = Device::new(0)?.new_stream()?;
    let mut host = stream.device().alloc_pinned::<i32>(6)?;
    host.as_mut_slice()?.copy_from_slice(&[1, 2, 3, 4, 5, 6]);
    let mut first = stream.zeros::<i32>(4)?;
    let mut second = stream.zeros::<i32>(7)?;
    let rows = Rows::new(2, 2);
    stream.copy_2d(&host, &mut first, rows.with_source_pitch(3))?;
    stream.copy_2d(&first, &mut second, rows.with_destination_pitch(5))?;
    let down = rows.with_source_pitch(5).with_destination_pitch(3);
    stream.copy_2d(&second, &mut host.slice_mut(1..)?, down)?;
    expect("the rows", host.as_slice()?, [1, 1, 2, 4, 4, 5])
}

fn blocks(_: usize) -> Result<()> {
    let stream = Device::new(0)?.new_stream()?;
    let source = stream.upload(&[1, 2, 3, 4, 5, 6])?;
    let mut cache = stream.zeros::<i32>(8)?;
    stream.copy_blocks(&source, &mut cache, 2, &[(1, 3), (2, 0), (0, 2)])?;
    expect(
        "the cache",
        &stream.download(&cache)?,
        [5, 6, 0, 0, 1, 2, 3, 4],
    )
}

/// Device 0 writes to each device, and reads it back.
fn peers(devices: usize) -> Result<()> {
    let stream = Device::new(0)?.new_stream()?;
    for index in 0..devices {
        let mut there = Device::new(index)?.alloc::<f32>(PART)?;
        let mut back = stream.zeros::<f32>(PART)?;
        stream.copy(&stream.upload(&data(index, PART))?, &mut there)?;
        stream.copy(&there, &mut back)?;
        expect("the copy", &stream.download(&back)?, data(index, PART))?;
    }
    Ok(())
}

/// The fill is long enough to be doubled on the device, and the futures take several chunks.
fn staging(_: usize) -> Result<()> {
    const LEN: usize = 600_001;
    let options = StreamOptions::new().with_fast_launch(true);
    let stream = Device::new(0)?.new_stream_with(&options)?;
    let mut buffer = stream.device().alloc::<i32>(LEN)?;
    pollster::block_on(stream.upload_into_async(&vec![9; LEN], &mut buffer))?;
    stream.fill(&mut buffer.slice_mut(3..LEN - 1)?, 7)?;
    let mut ring = stream.device().alloc_staging_ring::<i32>(2, 1)?;
    for index in 0..3 {
        let slot = ring.acquire()?;
        slot.as_mut_slice()?.fill(index as i32);
        stream.copy(slot, &mut buffer.slice_mut(index..=index)?)?;
    }
    let found = pollster::block_on(stream.download_async(&buffer))?;
    expect(
        "the buffer",
        &found,
        (0..3).chain(repeat_n(7, LEN - 4)).chain([9]),
    )
}
