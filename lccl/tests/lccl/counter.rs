//! LCCL's count of its calls. With LCCL's own numbers, each program here goes wrong.

use std::ptr;

use hccl::{ErrorKind::Unsupported, ReduceOp::Sum, Result, Stream, f16};
use lccl::{Kernel, Lccl};
use test_support::assert_fails;

use crate::{fixture::*, library::api, numbers::*};

const SIZE: usize = 4;

/// The same communicator, as if another library had made it.
pub fn foreign(lccl: &Lccl) -> Result<Lccl> {
    // SAFETY: each caller drops the result first, and makes one call at a time on one stream.
    unsafe { Lccl::from_raw(lccl.device(), lccl.as_raw(), ()) }
}

pub fn with_graphs() -> Result<(Lccl, Stream)> {
    let lccl = Lccl::from_env_with(&config().with_graphs(true))?;
    let stream = stream_of(&lccl);
    Ok((lccl, stream))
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
        let (lccl, stream) = with_graphs()?;
        lengths_then_reduce_scatter(&lccl, &stream)
    });
}

#[test]
fn nor_are_they_on_a_foreign_communicator_with_graphs() {
    processes(SIZE, &[], |_| {
        let (lccl, stream) = with_graphs()?;
        replace_device_count(&lccl, 0)?;
        tokens_then_all_reduce(&foreign(&lccl)?, &stream)
    });
}

#[test]
fn nor_are_they_on_a_foreign_communicator() {
    for program in [lengths_then_reduce_scatter, tokens_then_all_reduce] {
        ranks(SIZE, |lccl, stream| {
            set_host_count(lccl, 1);
            program(&foreign(lccl)?, stream)
        });
    }
}

#[test]
fn nor_are_small_f16_with_graphs() {
    processes(SIZE, &[], |_| {
        let (lccl, stream) = with_graphs()?;
        lccl.barrier(&stream)?;
        stream.synchronize()?;
        let count = replace_device_count(&lccl, 0)?;
        replace_device_count(&lccl, count)?;
        // These are 0 and 0.0002.
        let halves = [count + 3, count >> 16].map(|bits| f16::from_bits(bits as u16));
        let x = stream.upload(&halves.repeat(256))?;
        lccl.all_gather(&stream, &x, &mut stream.zeros(SIZE * 512)?)?;
        lccl.barrier(&stream)?;
        assert_scatters(&lccl, &stream)?;
        // Two more calls clear the integers of the reduce-scatter.
        assert_eq!(replace_device_count(&lccl, 0)?, count + 5);
        Ok(())
    });
}

/// A broadcast leaves its number shifted by 20 bits, and an all-to-all compares upper halves.
#[test]
fn nor_is_the_flag_of_another_kernel() {
    ranks(SIZE, |lccl, stream| {
        let start = host_count(lccl);
        let upper_half = start >> 12 & 0xff_ffff;
        set_host_count(lccl, start + upper_half + (upper_half >> 12) - 2);
        lccl.broadcast(stream, &mut stream.zeros::<i32>(1)?, 0)?;
        lccl.barrier(stream)?;
        let x = stream.upload(&[lccl.rank() as i32 + 1; SIZE])?;
        let mut y = stream.zeros(SIZE)?;
        lccl.all_to_all(stream, &x, &mut y)?;
        assert_eq!(stream.download(&y)?, [1, 2, 3, 4]);
        Ok(())
    });
}

#[test]
fn ranks_may_wrap_a_communicator_between_different_calls_of_its_owner() {
    ranks(SIZE, |lccl, stream| {
        set_host_count(lccl, 1);
        let early = (lccl.rank() == 0).then(|| foreign(lccl));
        call_in_c(lccl, stream, (Kernel::AllGather, 1024), 3 << 32)?;
        skip_in_c(lccl, stream)?;
        let wrapped = early.unwrap_or_else(|| foreign(lccl))?;
        assert_scatters(&wrapped, stream)?;
        // The owner's calls go on from the safe number.
        call_in_c(lccl, stream, (Kernel::AllGather, 1024), 6 << 32)?;
        skip_in_c(lccl, stream)?;
        call_in_c(lccl, stream, (Kernel::ReduceScatter, 264 << 10), 0)?;
        assert_scatters(&wrapped, stream)
    });
}

#[test]
fn a_foreign_count_on_the_device_is_rewound_before_every_operation() {
    processes(2, &[], |rank| {
        let (lccl, stream) = with_graphs()?;
        let wrapped = foreign(&lccl)?;
        let x = stream.upload(&[rank as i32 + 1])?;
        let mut y = stream.zeros(1)?;
        let graph = stream.capture(|stream| wrapped.all_reduce(stream, &x, &mut y, Sum))?;
        // Each is where the owner's calls have left the count.
        for count in [0x0300_0002, 0x7f00_0015, i32::MAX - 3] {
            replace_device_count(&lccl, count)?;
            assert_works(&wrapped)?;
            assert_eq!(replace_device_count(&lccl, count + 3)? >> 24, 0x0b);
            graph.replay(&stream)?;
            assert_eq!(stream.download(&y)?, [3]);
            skip_in_c(&lccl, &stream)?;
        }
        Ok(())
    });
}

#[test]
fn a_foreign_communicator_of_another_layout_is_refused_and_left_alone() {
    ranks(2, |lccl, _| {
        let comm = lccl.as_raw();
        let (mut on_host, mut on_device) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the communicator is valid, and so are the results.
        unsafe {
            api().LcalGetCommArgsHost.unwrap()(comm, &mut on_host);
            api().LcalGetCommArgsDev.unwrap()(comm, &mut on_device);
        }
        for (field, value) in [
            // Other fields before the count, in its place, and behind it.
            (comm.wrapping_byte_add(8), u64::MAX),
            (comm.wrapping_byte_add(24), 0),
            (comm.wrapping_byte_add(32), 0),
            // The shorter `CommArgs` of ATB 8.2.
            (on_host.wrapping_byte_add(132_520), on_device.addr() as u64),
        ] {
            // SAFETY: the object has these bytes, and is in no call.
            let replace = |value| unsafe { field.cast::<u64>().replace(value) };
            let (count, before) = (host_count(lccl), replace(value));
            let outcome = foreign(lccl);
            replace(before);
            assert_fails(outcome, Unsupported, &["unknown layout", "ATB 8.3 to 9.1"]);
            assert_eq!(host_count(lccl), count);
        }
        assert_works(&foreign(lccl)?)
    });
}

#[test]
fn the_count_returns_to_its_start_and_keeps_alternating() {
    ranks(2, |lccl, _| {
        let start = host_count(lccl);
        set_host_count(lccl, start + (1 << 24) - 2);
        // Four calls clear the flags on the way.
        for next in [(1 << 24) - 1, 1 << 24, 5, 6] {
            assert_works(lccl)?;
            assert_eq!(host_count(lccl) - start, next);
        }
        Ok(())
    });
}

#[test]
fn replays_and_calls_rewind_the_count_on_the_device() {
    processes(2, &[], |rank| {
        let (lccl, stream) = with_graphs()?;
        replace_device_count(&lccl, 0x7f00_000a)?;
        let x = stream.upload(&[rank as f32 + 1.0])?;
        let mut y = stream.zeros(1)?;
        lccl.all_reduce(&stream, &x, &mut y, Sum)?;
        assert_eq!(stream.download(&y)?, [3.0]);
        assert_eq!(replace_device_count(&lccl, i32::MAX)?, 0x0b00_000b);

        let mut z = stream.zeros(1)?;
        let graph = stream.capture(|stream| {
            lccl.all_reduce(stream, &x, &mut y, Sum)?;
            lccl.all_reduce(stream, &y, &mut z, Sum)
        })?;
        // Only the first call of the graph rewinds, so the second goes on from 0x0c00_0000.
        for end in [0x0c00_0001, 0x0b00_0003] {
            graph.replay(&stream)?;
            assert_eq!(stream.download(&z)?, [6.0]);
            assert_eq!(replace_device_count(&lccl, end)?, end);
        }
        Ok(())
    });
}
