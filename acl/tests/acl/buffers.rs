//! Views, casts, copies and fills.

use acl::{DataType, Device, ErrorKind::*, Result, f16};
use test_support::assert_fails;

use crate::stream;

#[test]
fn fills_reach_every_element_and_no_other() -> Result<()> {
    let stream = stream()?;
    for len in [0, 1, 4095, 4096, 4097, 20_001] {
        let mut x = stream.zeros::<f32>(len + 2)?;
        stream.fill(&mut x.slice_mut(1..=len)?, 1.5)?;
        assert_eq!(
            stream.download(&x)?,
            [vec![0.0], vec![1.5; len], vec![0.0]].concat()
        );
    }
    let mut x = stream.device().alloc::<i32>(3)?;
    stream.fill(&mut x, -1)?;
    assert_eq!(stream.download(&x)?, [-1; 3]);
    Ok(())
}

#[test]
fn views_split_and_chunk() -> Result<()> {
    let stream = stream()?;
    let mut x = stream.upload(&[1u8, 2, 3, 4, 5])?;
    let (head, mut tail) = x.split_at_mut(2)?;
    stream.copy(&head, &mut tail.slice_mut(1..)?)?;
    let chunks = x.view().chunks(2)?.map(|chunk| stream.download(&chunk));
    assert_eq!(
        chunks.collect::<Result<Vec<_>>>()?,
        [vec![1, 2], vec![3, 1], vec![2]]
    );
    assert_fails(x.slice(3..6), InvalidInput, "3..6 does not lie within 5");
    assert_fails(x.slice(..=usize::MAX), InvalidInput, "within 5");
    assert_fails(x.split_at_mut(6), InvalidInput, "within 5");
    assert_fails(x.view().chunks(0).map(drop), InvalidInput, "at least one");
    Ok(())
}

#[test]
fn types_change_only_where_the_bytes_allow() -> Result<()> {
    let stream = stream()?;
    let x = stream
        .upload(&[f16::ONE, f16::NEG_ONE, f16::ZERO])?
        .into_dyn();
    assert_eq!(
        (x.data_type(), x.len(), x.byte_len()),
        (DataType::F16, 3, 6)
    );
    assert_eq!(
        stream.download(&x.view().cast::<u16>()?)?,
        [0x3c00, 0xbc00, 0]
    );
    assert_fails(
        x.view().into_typed::<u16>(),
        InvalidInput,
        "holds f16, not u16",
    );
    assert_fails(x.view().cast::<u32>(), InvalidInput, "6 bytes");
    assert_fails(x.slice(1..)?.cast::<u32>(), InvalidInput, "multiples of 4");
    assert_eq!(" BFloat16 ".parse::<DataType>()?, DataType::Bf16);
    assert_fails("quarter".parse::<DataType>(), InvalidInput, "use one of i8");
    Ok(())
}

#[test]
fn copies_check_lengths_devices_and_overlap() -> Result<()> {
    let stream = stream()?;
    let x = stream.zeros::<i32>(3)?;
    let mut y = stream.zeros::<i32>(4)?;
    assert_fails(stream.copy(&x, &mut y), InvalidInput, "must be equal");
    assert_fails(
        stream.upload_into(&[1], &mut y),
        InvalidInput,
        "holds 4 elements, but the slice 1",
    );
    let far = Device::new(1)?.alloc::<i32>(4)?;
    let mut host = stream.device().alloc_pinned::<i32>(4)?;
    assert_fails(stream.copy(&far, &mut host), InvalidInput, "on device 1");
    assert_fails(stream.download(&far), InvalidInput, "its own device");
    let y = y.into_shared();
    assert_fails(
        stream.copy(&y.slice(..2)?, &mut y.slice_mut(1..3)?),
        InvalidInput,
        "overlaps",
    );
    stream.copy(&y.slice(..2)?, &mut y.slice_mut(2..)?)
}

#[test]
fn absurd_sizes_are_errors() -> Result<()> {
    let device = Device::new(0)?;
    assert_fails(
        device.alloc::<f64>(usize::MAX / 4),
        InvalidInput,
        "exceed any memory",
    );
    let total = device.memory_info()?.total;
    assert_fails(
        device.alloc::<u8>(total + 1),
        OutOfMemory,
        "bytes were asked for",
    );
    assert_fails(
        Device::new(1 << 40),
        InvalidInput,
        "no device 1099511627776",
    );
    Ok(())
}

#[test]
fn shared_memory_has_many_owners() -> Result<()> {
    let stream = stream()?;
    let whole = stream.device().alloc_aligned::<u64>(4)?;
    assert_eq!(whole.as_raw().addr() % (2 << 20), 0);
    let host = stream.device().alloc_shared_host::<u64>(4)?;
    host.write(1, &[7, 8])?;
    stream.copy(&host, &mut whole.view_mut())?;
    let middle = whole.share(1..3)?;
    drop(whole);
    assert_eq!(stream.download(&middle)?, [7, 8]);
    assert_eq!(host.to_vec()?, [0, 7, 8, 0]);
    assert_fails(host.write(3, &[1, 2]), InvalidInput, "within 4");
    Ok(())
}
