//! Operations that LCCL gets wrong as one call, and that the crate builds from several. `library`
//! shows that the mock fails each single call. Every output here lies between guard elements.

use std::fmt::Debug;

use hccl::{
    DeviceBuffer, Element,
    ReduceOp::{Max, Sum},
    Result, Stream, ViewMut, f16,
};
use lccl::Lccl;

use crate::{
    chips::{RELEASE_8_1, SIXTEEN},
    fixture::*,
};

/// Odd, so that the data does not start at an aligned address.
const GUARD_LEN: usize = 3;
const PARALLEL: (&str, &str) = ("LCCL_PARALLEL", "1");

/// Device memory with guard elements before and after it.
struct Guarded<T: Element> {
    all: DeviceBuffer<T>,
    guard: T,
}

impl<T: Element + PartialEq + Debug> Guarded<T> {
    /// All of it starts as `guard`. Give each rank another, or a peer's guard could replace it
    /// unseen.
    fn new(stream: &Stream, len: usize, guard: T) -> Result<Self> {
        let mut all = stream.device().alloc(len + 2 * GUARD_LEN)?;
        stream.fill(&mut all, guard)?;
        Ok(Self { all, guard })
    }

    fn data(&mut self) -> ViewMut<'_, T> {
        let end = self.all.len() - GUARD_LEN;
        self.all.slice_mut(GUARD_LEN..end).unwrap()
    }

    fn assert_holds(&self, stream: &Stream, expected: &[T]) -> Result<()> {
        let all = stream.download(&self.all)?;
        let (before, rest) = all.split_at(GUARD_LEN);
        let (data, after) = rest.split_at(expected.len());
        assert_eq!([before, after], [[self.guard; GUARD_LEN]; 2]);
        if data != expected {
            let index = data.iter().zip(expected).position(|(a, b)| a != b).unwrap();
            panic!(
                "element {index} is {:?}, not {:?}",
                data[index], expected[index]
            );
        }
        Ok(())
    }
}

/// `len` values that repeat after a prime number of elements, so that a piece at a wrong offset
/// shows.
fn periodic<T: Copy>(len: usize, value: impl Fn(usize) -> T) -> Vec<T> {
    const PERIOD: usize = 251;
    let mut values = Vec::from_iter((0..PERIOD).map(value)).repeat(len.div_ceil(PERIOD));
    values.truncate(len);
    values
}

fn rank_bytes(rank: usize, len: usize) -> Vec<u8> {
    periodic(len, |index| (index * 7 + rank * 31) as u8)
}

#[test]
fn all_reduce_above_32_mib_on_3_5_and_7_a3_ranks() {
    for (size, extra) in [(3, 100_003), (5, 1), (7, 7)] {
        let len = 32 * MIB / 4 + extra;
        let sum = periodic(len, |index| (index * size * (size + 1) / 2) as i32);
        ranks(size, |lccl, stream| {
            let x = stream.upload(&periodic(len, |index| (index * (lccl.rank() + 1)) as i32))?;
            let mut y = Guarded::new(stream, len, -1)?;
            lccl.all_reduce(stream, &x, &mut y.data(), Sum)?;
            y.assert_holds(stream, &sum)
        });
    }
}

fn check_broadcast(lccl: &Lccl, stream: &Stream, len: usize, root: usize) -> Result<()> {
    let mut buffer = Guarded::new(stream, len, 200 + lccl.rank() as u8)?;
    stream.upload_into(&rank_bytes(lccl.rank(), len), &mut buffer.data())?;
    lccl.broadcast(stream, &mut buffer.data(), root)?;
    buffer.assert_holds(stream, &rank_bytes(root, len))
}

#[test]
fn a_broadcast_of_any_length_stays_within_its_buffer() {
    for size in [1, 2, 3, 8] {
        ranks(size, |lccl, stream| {
            for len in [1, 2, 3, 33, 194_561] {
                check_broadcast(lccl, stream, len, len % size)?;
            }
            Ok(())
        });
    }
    let _pcie = hccl::testing::inject_faults("pcie").unwrap();
    ranks(2, |lccl, stream| check_broadcast(lccl, stream, 5, 1));
}

#[test]
fn an_odd_broadcast_replays_on_new_data() {
    processes(2, &[], |rank| {
        let lccl = Lccl::from_env_with(&config().with_graphs(true))?;
        let stream = stream_of(&lccl);
        let mut buffer = Guarded::new(&stream, 5, 200 + rank as u8)?;
        let graph = stream.capture(|stream| lccl.broadcast(stream, &mut buffer.data(), 1))?;
        for step in 0..3 {
            stream.upload_into(&rank_bytes(2 * step + rank, 5), &mut buffer.data())?;
            graph.replay(&stream)?;
            buffer.assert_holds(&stream, &rank_bytes(2 * step + 1, 5))?;
            // This call uses the same workspace between the replays.
            check_broadcast(&lccl, &stream, 1, 0)?;
        }
        Ok(())
    });
}

fn check_all_gather(size: usize, lengths: &[usize]) {
    ranks(size, |lccl, stream| {
        for &len in lengths {
            let x = stream.upload(&rank_bytes(lccl.rank(), len))?;
            let mut y = Guarded::new(stream, size * len, 200 + lccl.rank() as u8)?;
            lccl.all_gather(stream, &x, &mut y.data())?;
            let all = Vec::from_iter((0..size).map(|rank| rank_bytes(rank, len)));
            y.assert_holds(stream, &all.concat())?;
        }
        // A sum of floats would lose the sign of a zero and the payload of a NaN.
        let bits = [0x8000_0000_u32, 0x7fc0_1234];
        let x = stream.upload(&bits.map(f32::from_bits))?;
        let mut y = stream.zeros::<f32>(2 * size)?;
        lccl.all_gather(stream, &x, &mut y)?;
        assert_eq!(stream.download(&y.cast::<u32>()?)?, bits.repeat(size));
        lccl.barrier(stream)?;
        lccl.quantization(stream, &[f16::ONE], f16::ZERO).map(drop)
    });
}

#[test]
fn all_gather_and_barrier_with_lccl_parallel_on_more_than_8_a3_ranks() {
    with_variables(&[SIXTEEN, PARALLEL], || {
        // The largest output takes two all-reduces, and the last rank's part lies in both.
        check_all_gather(10, &[0, 1, 105_001, 33]);
        check_all_gather(16, &[1, 1001]);
    });
}

#[test]
fn a_parallel_and_deterministic_all_gather_on_10_a3_ranks_replays() {
    let variables = [SIXTEEN, PARALLEL, ("LCCL_DETERMINISTIC", "1")];
    processes(10, &variables, |rank| {
        let lccl = Lccl::from_env_with(&config().with_graphs(true))?;
        let stream = stream_of(&lccl);
        let mut x = stream.zeros::<u8>(1)?;
        let mut y = Guarded::new(&stream, 10, 200 + rank as u8)?;
        let graph = stream.capture(|stream| lccl.all_gather(stream, &x, &mut y.data()))?;
        for first in [1, 50] {
            stream.upload_into(&[first + rank as u8], &mut x)?;
            graph.replay(&stream)?;
            y.assert_holds(&stream, &Vec::from_iter(first..first + 10))?;
        }
        Ok(())
    });
}

/// The buffers take 1.6 GiB, so only the ends of each part are written and compared.
#[test]
fn an_all_to_all_of_three_slices_on_4_a3_ranks() {
    const PART: usize = 50 * MIB + 64;
    let ends = |part: usize| [part * PART, (part + 1) * PART - 1].map(|at| at..at + 1);
    ranks(4, |lccl, stream| {
        let rank = lccl.rank();
        let mut x = lccl.device().alloc::<u8>(4 * PART)?;
        let mut y = lccl.device().alloc::<u8>(4 * PART + 1)?;
        stream.fill(&mut y.slice_mut(4 * PART..)?, 200)?;
        for to in 0..4 {
            for end in ends(to) {
                stream.fill(&mut x.slice_mut(end)?, (10 * rank + to) as u8)?;
            }
        }
        lccl.all_to_all(stream, &x, &mut y.slice_mut(..4 * PART)?)?;
        for from in 0..4 {
            for end in ends(from) {
                assert_eq!(stream.download(&y.slice(end)?)?, [(10 * from + rank) as u8]);
            }
        }
        assert_eq!(stream.download(&y.slice(4 * PART..)?)?, [200]);
        Ok(())
    });
}

#[test]
fn before_8_5_a_tiny_all_gather_and_an_all_reduce_in_place() {
    with_variables(&[RELEASE_8_1[0], RELEASE_8_1[1], SIXTEEN], || {
        check_all_gather(10, &[1, 7, 8]);
        ranks(2, |lccl, stream| {
            for len in [0, 5, 2 * MIB / 4 - 1] {
                let own = periodic(len, |index| [index as i32, 100][lccl.rank()]);
                let mut buffer = Guarded::new(stream, len, -1)?;
                stream.upload_into(&own, &mut buffer.data())?;
                lccl.all_reduce_in_place(stream, &mut buffer.data(), Max)?;
                buffer.assert_holds(stream, &periodic(len, |index| index.max(100) as i32))?;
            }
            Ok(())
        });
    });
}

/// The sum is 2192 or 2194, by the order of its terms.
#[test]
fn all_ranks_get_the_same_rounding_of_a_small_quantized_sum() {
    for (columns, len) in [(1, 1), (1, 16_384), (48, 96), (16_384, 16_384)] {
        let sums = ranks(3, |lccl, stream| {
            let scales = vec![f16::from_f32(17.0); columns];
            let quantization = lccl.quantization(stream, &scales, f16::ZERO)?;
            let x = stream.upload(&vec![[127, 1, 1][lccl.rank()]; len])?;
            let mut y = Guarded::new(stream, len, f16::from(lccl.rank() as i8))?;
            lccl.all_reduce_quantized(stream, &x, &mut y.data(), &quantization)?;
            let sums = stream.download(&y.data())?;
            y.assert_holds(stream, &sums)?;
            Ok(sums)
        });
        let is_a_sum = |sum: &f16| [2192.0, 2194.0].contains(&sum.to_f32());
        assert!(sums[0].iter().all(is_a_sum));
        assert!(sums[1] == sums[0] && sums[2] == sums[0]);
    }
}

/// All values are small whole numbers, so every step is exact in f16.
fn check_quantized(size: usize, rows: usize, columns: usize) {
    let len = rows * columns;
    let scale = |column: usize| column % 251 % 5 + 1;
    let input = |rank: usize, index: usize| (index % 251 + rank) % 13;
    let scales = periodic(columns, |column| f16::from_f32(scale(column) as f32));
    let mut sum = Vec::new();
    for row in 0..rows {
        sum.extend(periodic(columns, |column| {
            let shifted = (0..size).map(|rank| input(rank, row * columns + column) + 1);
            f16::from_f32((shifted.sum::<usize>() * scale(column)) as f32)
        }));
    }
    ranks(size, |lccl, stream| {
        let quantization = lccl.quantization(stream, &scales, f16::ONE)?;
        let x = stream.upload(&periodic(len, |index| input(lccl.rank(), index) as i8))?;
        let mut y = Guarded::new(stream, len, f16::NEG_ONE)?;
        lccl.all_reduce_quantized(stream, &x, &mut y.data(), &quantization)?;
        y.assert_holds(stream, &sum)
    });
}

#[test]
fn quantized_rows_that_would_hang_the_kernel() {
    with_variables(&[SIXTEEN], || check_quantized(16, 13, 65_536));
}

#[test]
fn a_quantized_row_that_is_longer_than_a_block() {
    check_quantized(4, 1, 3_276_816);
}

#[test]
fn one_rank_keeps_its_scales_above_512_kib() {
    check_quantized(1, MIB / 2 / 48 + 1, 48);
    check_quantized(1, 2, MIB / 2 + 16);
}
