//! LCCL's count of its calls. With LCCL's own numbers, each program here goes wrong.

use std::ptr;

use cann_sys::aclrtMemcpyKind;
use hccl::{ErrorKind::Vendor, ReduceOp::Sum, Result, Runtime, Stream};
use lccl::Lccl;
use test_support::assert_fails;

use crate::{fixture::*, library::api};

const SIZE: usize = 4;

/// Sets the number of the next call, which follows six `int`s in `LcalComm`.
fn set_host_count(lccl: &Lccl, count: i64) {
    // SAFETY: the object has that field, and is in no call.
    unsafe { lccl.as_raw().cast::<i64>().add(3).write(count) };
}

fn host_count(lccl: &Lccl) -> i64 {
    // SAFETY: as in `set_host_count`.
    unsafe { lccl.as_raw().cast::<i64>().add(3).read() }
}

/// The same communicator, as if another library had made it and its next call were `count`.
fn foreign(lccl: &Lccl, count: i64) -> Result<Lccl> {
    set_host_count(lccl, count);
    // SAFETY: each caller drops the result first, and makes no other call meanwhile.
    unsafe { Lccl::from_raw(lccl.device(), lccl.as_raw(), ()) }
}

/// Replaces the count of a group of two with graphs, and returns what it was. No work may be
/// queued.
fn replace_device_count(lccl: &Lccl, count: i32) -> Result<i32> {
    let acl = Runtime::get()?.api();
    let mut arguments = ptr::null_mut();
    let mut before = 0;
    let down = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_HOST;
    let up = aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_DEVICE;
    // SAFETY: `CommArgs::magics` starts at that offset, and its second entry is for two ranks.
    lccl.device().with_context(|| unsafe {
        api().LcalGetCommArgsDev.unwrap()(lccl.as_raw(), &mut arguments);
        let entry = arguments.wrapping_byte_add(132_528 + 4);
        let old = (&raw mut before).cast();
        let new = (&raw const count).cast();
        acl::call!(acl, aclrtMemcpy(old, 4, entry, 4, down))?;
        acl::call!(acl, aclrtMemcpy(entry, 4, new, 4, up))
    })?;
    Ok(before)
}

/// A reduce-scatter that is large enough for the ring of Atlas A3.
fn assert_scatters(lccl: &Lccl, stream: &Stream) -> Result<()> {
    const PART: usize = 65_537;
    let mut x = lccl.device().alloc::<i32>(SIZE * PART)?;
    let mut y = stream.zeros(PART)?;
    stream.fill(&mut x, lccl.rank() as i32 + 1)?;
    lccl.reduce_scatter(stream, &x, &mut y, Sum)?;
    assert!(stream.download(&y)? == vec![10; PART]);
    Ok(())
}

/// The third call finds the first one's threes in the upper halves of its flags.
fn lengths_then_reduce_scatter(lccl: &Lccl, stream: &Stream) -> Result<()> {
    let lengths = stream.upload(&[3i32; 256])?;
    lccl.all_gather(stream, &lengths, &mut stream.zeros(SIZE * 256)?)?;
    lccl.barrier(stream)?;
    assert_scatters(lccl, stream)
}

/// The third call has flags behind its data, where the first one has left threes.
fn tokens_then_all_reduce(lccl: &Lccl, stream: &Stream) -> Result<()> {
    lccl.broadcast(stream, &mut stream.upload(&[3i64; 256])?, 0)?;
    lccl.barrier(stream)?;
    let x = stream.upload(&[lccl.rank() as f32; 64])?;
    let mut y = stream.zeros(64)?;
    lccl.all_reduce(stream, &x, &mut y, Sum)?;
    assert_eq!(stream.download(&y)?, [6.0; 64]);
    Ok(())
}

#[test]
fn small_integers_are_not_taken_for_flags() {
    ranks(SIZE, lengths_then_reduce_scatter);
    ranks(SIZE, tokens_then_all_reduce);
}

#[test]
fn nor_are_they_among_processes() {
    processes(SIZE, &[], |_| {
        let lccl = Lccl::from_env_with(&config())?;
        lengths_then_reduce_scatter(&lccl, &stream_of(&lccl))
    });
}

#[test]
fn nor_are_they_with_graphs() {
    processes(SIZE, &[], |_| {
        let lccl = Lccl::from_env_with(&config().with_graphs(true))?;
        lengths_then_reduce_scatter(&lccl, &stream_of(&lccl))
    });
}

#[test]
fn the_mock_fails_them_when_calls_are_numbered_from_1() {
    for program in [lengths_then_reduce_scatter, tokens_then_all_reduce] {
        let outcome = try_ranks(SIZE, |lccl, stream| program(&foreign(lccl, 1)?, stream));
        assert_fails(
            outcome,
            Vendor,
            "it is call 3, and takes that value for a flag",
        );
    }
}

#[test]
fn the_mock_fails_the_call_whose_lower_32_bits_are_zero() {
    let outcome = try_ranks(SIZE, |lccl, stream| {
        assert_scatters(&foreign(lccl, 1 << 32)?, stream)
    });
    assert_fails(outcome, Vendor, "it is call 4294967296");
}

#[test]
fn the_count_returns_to_its_start_and_keeps_alternating() {
    ranks(SIZE, |lccl, stream| {
        let start = host_count(lccl);
        set_host_count(lccl, start + (1 << 24) - 2);
        for next in [(1 << 24) - 1, 1 << 24, 1, 2] {
            assert_scatters(lccl, stream)?;
            assert_eq!(host_count(lccl) - start, next);
        }
        Ok(())
    });
}

#[test]
fn replays_and_calls_rewind_the_count_on_the_device() {
    processes(2, &[], |rank| {
        let lccl = Lccl::from_env_with(&config().with_graphs(true))?;
        let stream = stream_of(&lccl);
        replace_device_count(&lccl, 0x7f00_000a)?;
        assert_works(&lccl)?;
        assert_eq!(replace_device_count(&lccl, i32::MAX)?, 0x0100_000b);

        let x = stream.upload(&[rank as i32 + 1])?;
        let mut y = stream.zeros(1)?;
        let mut z = stream.zeros(1)?;
        let graph = stream.capture(|stream| {
            lccl.all_reduce(stream, &x, &mut y, Sum)?;
            lccl.all_reduce(stream, &y, &mut z, Sum)
        })?;
        // Only the first call of the graph rewinds, so the second goes on from 0x0200_0000.
        for end in [0x0200_0001, 0x0100_0003] {
            graph.replay(&stream)?;
            assert_eq!(stream.download(&z)?, [6]);
            assert_eq!(replace_device_count(&lccl, end)?, end);
        }
        Ok(())
    });
}

#[test]
fn the_mock_fails_a_count_that_overflows_on_the_device() {
    processes(2, &[], |_| {
        let lccl = Lccl::from_env_with(&config().with_graphs(true))?;
        replace_device_count(&lccl, i32::MAX)?;
        let outcome = assert_works(&foreign(&lccl, 1)?);
        assert_fails(outcome, Vendor, "its call counter has overflowed");
        Ok(())
    });
}
