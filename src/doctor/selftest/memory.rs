//! Buffers, copies and fills.

use std::iter::repeat_n;

use hccl::{Device, Error, Result};

use super::{
    Case,
    case::{PART, data},
    expect,
};

pub const CASES: &[Case] = &[
    Case::once("memory/round-trip", round_trip),
    Case::once("memory/views-and-fills", views_and_fills),
    Case::once("memory/pinned", pinned),
    Case::once("memory/early-drop", early_drop),
];

/// One thread serves all devices at once.
fn round_trip(devices: usize) -> Result<()> {
    let mut held = Vec::new();
    for index in 0..devices {
        let stream = Device::new(index)?.new_stream()?;
        held.push((stream.upload(&data(index, PART))?, stream));
    }
    for (index, (buffer, stream)) in held.iter().enumerate() {
        expect("the data", &stream.download(buffer)?, data(index, PART))?;
        let memory = stream.device().memory_info()?;
        if memory.total == 0 || memory.free > memory.total {
            return Err(Error::other(format!("device {index} reports {memory:?}")));
        }
    }
    Ok(())
}

fn views_and_fills(_: usize) -> Result<()> {
    let stream = Device::new(0)?.new_stream()?;
    let source = stream.upload(&[1i16, 2, 3, 4, 5])?;
    let mut buffer = stream.zeros::<i16>(10_000)?;
    stream.copy(&source.slice(1..4)?, &mut buffer.slice_mut(1..4)?)?;
    stream.fill(&mut buffer.slice_mut(5..9_999)?, 0x0102)?;
    let wanted = [0, 2, 3, 4, 0]
        .into_iter()
        .chain(repeat_n(0x0102, 9_994))
        .chain([0]);
    expect("the buffer", &stream.download(&buffer)?, wanted)
}

fn pinned(_: usize) -> Result<()> {
    let device = Device::new(0)?;
    let stream = device.new_stream()?;
    let mut there = device.alloc_pinned(PART)?;
    let mut back = device.alloc_pinned::<f32>(PART)?;
    there.as_mut_slice()?.copy_from_slice(&data(1, PART));
    let mut buffer = device.alloc(PART)?;
    stream.copy(&there, &mut buffer)?;
    stream.copy(&buffer, &mut back)?;
    expect("the host's copy", back.as_slice()?, data(1, PART))
}

/// The source of a queued copy is dropped, and memory of its size is taken again.
fn early_drop(_: usize) -> Result<()> {
    let stream = Device::new(0)?.new_stream()?;
    let mut copy = stream.zeros::<f32>(PART)?;
    stream.copy(&stream.upload(&data(2, PART))?, &mut copy)?;
    let _successor = stream.upload(&data(3, PART))?;
    expect("the copy", &stream.download(&copy)?, data(2, PART))
}
