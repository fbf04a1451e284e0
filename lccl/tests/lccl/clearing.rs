//! Integers that hold the number of a coming call. Unless they are cleared, its kernel takes them for
//! a flag, which the mock fails.

use hccl::{ReduceOp::*, Result, Stream, f16};
use lccl::{Kernel, Lccl};

use crate::{
    chips::{A2, SIXTEEN},
    counter::{foreign, with_graphs},
    fixture::*,
    numbers::*,
};

const KIB: usize = 1 << 10;

type Check = fn(&Lccl, &Stream) -> Result<()>;

/// 1 + 2 + ... over the ranks.
fn total(lccl: &Lccl) -> f32 {
    (lccl.size() * (lccl.size() + 1) / 2) as f32
}

fn own_floats(lccl: &Lccl, stream: &Stream, len: usize) -> Result<hccl::DeviceBuffer<f32>> {
    let mut x = lccl.device().alloc(len)?;
    stream.fill(&mut x, lccl.rank() as f32 + 1.0)?;
    Ok(x)
}

fn reduces<const LEN: usize>(lccl: &Lccl, stream: &Stream) -> Result<()> {
    let mut y = stream.zeros(LEN)?;
    lccl.all_reduce(stream, &own_floats(lccl, stream, LEN)?, &mut y, Sum)?;
    assert!(stream.download(&y)? == vec![total(lccl); LEN]);
    Ok(())
}

fn scatters<const PART: usize>(lccl: &Lccl, stream: &Stream) -> Result<()> {
    let x = own_floats(lccl, stream, lccl.size() * PART)?;
    let mut y = stream.zeros(PART)?;
    lccl.reduce_scatter(stream, &x, &mut y, Sum)?;
    assert!(stream.download(&y)? == vec![total(lccl); PART]);
    Ok(())
}

fn gathers(lccl: &Lccl, stream: &Stream) -> Result<()> {
    let mut y = stream.zeros(2 * lccl.size())?;
    lccl.all_gather(stream, &own_floats(lccl, stream, 2)?, &mut y)?;
    let expected = (1..=lccl.size()).flat_map(|rank| [rank as f32; 2]);
    assert_eq!(stream.download(&y)?, Vec::from_iter(expected));
    Ok(())
}

/// On two ranks, by the kernel for more than 1 MiB.
fn exchanges(lccl: &Lccl, stream: &Stream) -> Result<()> {
    const PART: usize = MIB / 8 + 16;
    let mut y = stream.zeros(2 * PART)?;
    lccl.all_to_all(stream, &own_floats(lccl, stream, 2 * PART)?, &mut y)?;
    assert!(stream.download(&y)? == [vec![1.0; PART], vec![2.0; PART]].concat());
    Ok(())
}

const RING_SCATTER: Check = scatters::<65_537>;

/// Leaves `word` all over the start of a half.
fn leave(lccl: &Lccl, stream: &Stream, word: i64) -> Result<()> {
    if lccl.size() <= 8 {
        return lccl.broadcast(stream, &mut stream.upload(&[word; 512])?, 0);
    }
    let x = stream.upload(&[word as i32, (word >> 32) as i32].repeat(512))?;
    lccl.all_reduce(stream, &x, &mut stream.zeros(1024)?, Max)
}

/// Runs `check` as the second call after data that holds its number in the upper half of each word.
/// The data of a second round holds the number that `check` has after two more calls.
fn after_its_number(lccl: &Lccl, check: impl Fn(&Lccl, &Stream) -> Result<()>) -> Result<()> {
    let stream = stream_of(lccl);
    for later in [2, 4] {
        leave(lccl, &stream, (host_count(lccl) + later) << 32)?;
        call_in_c(lccl, &stream, (Kernel::ReduceScatter, 8), 0)?;
        check(lccl, &stream)?;
    }
    Ok(())
}

/// How many kernels `work` launches in a group without graphs.
fn kernels(lccl: &Lccl, work: impl FnOnce() -> Result<()>) -> Result<i64> {
    let before = host_count(lccl);
    work()?;
    Ok(host_count(lccl) - before)
}

fn device_count(lccl: &Lccl, stream: &Stream) -> Result<i64> {
    stream.synchronize()?;
    let count = replace_device_count(lccl, 0)?;
    replace_device_count(lccl, count)?;
    Ok(count.into())
}

#[test]
fn kernels_that_compare_32_bits_take_no_integer_for_a_flag() {
    ranks(4, |lccl, _| after_its_number(lccl, RING_SCATTER));
    ranks(2, |lccl, _| after_its_number(lccl, exchanges));
}

#[test]
fn nor_does_a_large_quantized_all_reduce() {
    const LEN: usize = 512 * KIB + 16;
    ranks(2, |lccl, stream| {
        let quantization = lccl.quantization(stream, &[f16::ONE], f16::ZERO)?;
        after_its_number(lccl, |lccl, stream| {
            let (x, mut y) = (stream.upload(&vec![3i8; LEN])?, stream.zeros(LEN)?);
            lccl.all_reduce_quantized(stream, &x, &mut y, &quantization)?;
            assert!(stream.download(&y)? == vec![f16::from_f32(6.0); LEN]);
            Ok(())
        })
    });
}

#[test]
fn nor_does_the_all_gather_of_many_ranks() {
    with_variables(&[SIXTEEN], || {
        ranks(10, |lccl, _| after_its_number(lccl, gathers));
    });
}

#[test]
fn nor_do_they_take_the_data_of_a_foreign_owner() {
    ranks(4, |lccl, stream| {
        let wrapped = foreign(lccl)?;
        for later in [2, 4] {
            let word = (host_count(lccl) + later) << 32;
            call_in_c(lccl, stream, (Kernel::Broadcast, 4 * KIB), word)?;
            skip_in_c(lccl, stream)?;
            RING_SCATTER(&wrapped, stream)?;
        }
        Ok(())
    });
}

#[test]
fn a_group_without_graphs_clears_only_between_integers_and_a_kernel_at_risk() {
    ranks(4, |lccl, stream| {
        let ring = || RING_SCATTER(lccl, stream);
        assert_eq!(kernels(lccl, || gathers(lccl, stream))?, 1);
        assert_eq!(kernels(lccl, || lccl.barrier(stream))?, 1);
        assert_eq!(kernels(lccl, ring)?, 1);
        assert_eq!(kernels(lccl, || leave(lccl, stream, 7))?, 1);
        assert_eq!(kernels(lccl, || reduces::<64>(lccl, stream))?, 1);
        assert_eq!(kernels(lccl, ring)?, 3);
        // The ring puts no data on its own flags.
        let (x, mut y) = (stream.zeros::<i32>(4 * 65_537)?, stream.zeros(65_537)?);
        for _ in 0..2 {
            let scatter = || lccl.reduce_scatter(stream, &x, &mut y, Sum);
            assert_eq!(kernels(lccl, scatter)?, 1);
        }
        Ok(())
    });
}

#[test]
fn with_graphs_no_replay_takes_an_integer_for_a_flag() {
    processes(4, &[], |_| {
        let (lccl, stream) = with_graphs()?;
        let x = own_floats(&lccl, &stream, 64)?;
        let mut y = stream.zeros(64)?;
        let mut ids = stream.zeros::<i64>(512)?;
        // The sum is captured before the group has seen an integer.
        let sum = stream.capture(|stream| lccl.all_reduce(stream, &x, &mut y, Sum))?;
        let broadcast = stream.capture(|stream| lccl.broadcast(stream, &mut ids, 0))?;
        for later in [3, 5] {
            stream.fill(&mut ids, device_count(&lccl, &stream)? + later)?;
            broadcast.replay(&stream)?;
            lccl.barrier(&stream)?;
            let before = device_count(&lccl, &stream)?;
            sum.replay(&stream)?;
            assert_eq!(stream.download(&y)?, [10.0; 64]);
            assert_eq!(device_count(&lccl, &stream)?, before + 1);

            // The ring runs with 0x7d in the top byte of its number.
            let number = (device_count(&lccl, &stream)? + later) & 0xff_ffff | 0x7d00_0000;
            leave(&lccl, &stream, number << 32)?;
            lccl.barrier(&stream)?;
            RING_SCATTER(&lccl, &stream)?;
        }
        Ok(())
    });
}

/// The C call stands for a kernel that leaves its cores' local memory between its flags.
#[test]
fn with_graphs_a_tiny_reduction_takes_nothing_from_between_the_flags_of_others() {
    processes(4, &[], |_| {
        let (lccl, stream) = with_graphs()?;
        for later in [3, 5] {
            let word = device_count(&lccl, &stream)? + later;
            call_in_c(&lccl, &stream, (Kernel::Broadcast, 2 * KIB), word)?;
            lccl.barrier(&stream)?;
            reduces::<2>(&lccl, &stream)?;
        }
        Ok(())
    });
}

#[test]
fn with_graphs_no_kernel_takes_the_integers_of_a_foreign_owner() {
    processes(4, &[A2], |_| {
        let (lccl, stream) = with_graphs()?;
        let wrapped = foreign(&lccl)?;
        for check in [reduces::<64> as Check, scatters::<64>] {
            for later in [3, 5] {
                let word = device_count(&lccl, &stream)? + later;
                call_in_c(&lccl, &stream, (Kernel::Broadcast, 4 * KIB), word)?;
                call_in_c(&lccl, &stream, (Kernel::AllGather, 8), 0)?;
                check(&wrapped, &stream)?;
            }
        }
        Ok(())
    });
}

/// The broadcast's flags are as it left them when its number comes again, 2²⁴ calls later.
#[test]
fn no_flag_outlasts_the_range_of_the_count() {
    with_variables(&[("LCCL_PARALLEL", "1")], || {
        ranks(2, |lccl, stream| {
            let start = host_count(lccl);
            for _ in 0..2 {
                set_host_count(lccl, start + 100);
                let mut x = own_floats(lccl, stream, 1)?;
                lccl.broadcast(stream, &mut x, 1)?;
                assert_eq!(stream.download(&x)?, [2.0]);
                set_host_count(lccl, start + (1 << 24) - 1);
                for _ in 0..2 {
                    gathers(lccl, stream)?;
                }
                // The halves must keep alternating.
                if host_count(lccl) % 2 == 1 {
                    gathers(lccl, stream)?;
                }
            }
            Ok(())
        });
    });
}
