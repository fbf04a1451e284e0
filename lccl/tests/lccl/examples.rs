//! Results worked out by hand from the kernels' formulas.

use std::time::Duration;

use hccl::{Collectives, CountMatrix, ReduceOp, Result, f16, testing};
use lccl::Lccl;

use crate::fixture::*;

/// Two ranks hold 0..8 and 10..18. Without a stride, it is the plain form.
pub fn exchange(stride: Option<usize>) -> Vec<Vec<i32>> {
    ranks(2, |lccl, stream| {
        let first = 10 * lccl.rank() as i32;
        let x = stream.upload(&Vec::from_iter(first..first + 8))?;
        let mut y = stream.zeros(8)?;
        match stride {
            None => lccl.all_to_all(stream, &x, &mut y)?,
            Some(stride) => lccl.all_to_all_strided(stream, &x, &mut y, stride)?,
        }
        stream.download(&y)
    })
}

#[test]
pub fn all_to_all_plain_and_with_strides_8_4_and_2() {
    let plain = [[0, 1, 2, 3, 10, 11, 12, 13], [4, 5, 6, 7, 14, 15, 16, 17]];
    assert_eq!(exchange(None), plain);
    assert_eq!(exchange(Some(8)), plain);
    let by_4 = [[0, 1, 4, 5, 10, 11, 14, 15], [2, 3, 6, 7, 12, 13, 16, 17]];
    assert_eq!(exchange(Some(4)), by_4);
    let by_2 = [[0, 2, 4, 6, 10, 12, 14, 16], [1, 3, 5, 7, 11, 13, 15, 17]];
    assert_eq!(exchange(Some(2)), by_2);
}

#[track_caller]
fn assert_quantized(inputs: &[&[i8]], scales: &[f32], offset: f32, sum: &[f32]) {
    let outputs = ranks(inputs.len(), |lccl, stream| {
        let scales = f16s(scales.iter().copied());
        let quantization = lccl.quantization(stream, &scales, f16::from_f32(offset))?;
        let x = stream.upload(inputs[lccl.rank()])?;
        let mut y = stream.zeros(sum.len())?;
        lccl.all_reduce_quantized(stream, &x, &mut y, &quantization)?;
        stream.download(&y)
    });
    assert_eq!(outputs, vec![f16s(sum.iter().copied()); inputs.len()]);
}

#[test]
fn quantized_with_one_scale_and_an_offset() {
    assert_quantized(&[&[1, -2], &[3, 4]], &[0.5], 1.0, &[3.0, 2.0]);
}

#[test]
fn quantized_sums_leave_the_range_of_i8() {
    assert_quantized(&[&[100, -128], &[100, -128]], &[1.0], 0.0, &[200.0, -256.0]);
}

#[test]
fn quantized_with_a_scale_for_each_column() {
    let scales = Vec::from_iter((0..16).map(|column| column as f32 / 4.0));
    let sum = Vec::from_iter((0..32).map(|index| 0.75 * (index % 16) as f32));
    assert_quantized(&[&[1; 32], &[2; 32]], &scales, 0.0, &sum);
}

#[test]
fn every_step_of_a_quantized_sum_rounds_to_f16() {
    // Above 2048, f16 has only the even numbers: 1 + 2048 is 2048 before it is tripled.
    assert_quantized(&[&[1]], &[3.0], 2048.0, &[6144.0]);
    // 127 x 17 = 2159 becomes 2160, and 2160 + 17 = 2177 becomes 2176, and then 2192. In f32 it
    // would be 2159 + 17 + 17 + 17 = 2210.
    assert_quantized(&[&[127], &[1], &[1], &[1]], &[17.0], 0.0, &[2208.0]);
}

/// A server's step, which does not know its library.
fn step(group: &dyn Collectives) -> Result<Vec<Vec<f32>>> {
    let stream = group.device().new_stream()?;
    let rank = group.rank() as f32;
    let mut x = stream.upload(&[rank, 10.0 + rank])?;
    let [mut sum, mut moved] = [stream.zeros(2)?, stream.zeros(2)?];
    let [mut part, mut all] = [stream.zeros(1)?, stream.zeros(2 * group.size())?];
    group.all_reduce(&stream, &x, &mut sum, ReduceOp::Sum)?;
    group.reduce_scatter(&stream, &x, &mut part, ReduceOp::Max)?;
    group.all_gather(&stream, &x, &mut all)?;
    group.all_to_all(&stream, &x, &mut moved)?;
    group.broadcast(&stream, &mut x, 1)?;
    [sum, part, all, moved, x]
        .iter()
        .map(|buffer| stream.download(buffer))
        .collect()
}

#[test]
fn one_program_runs_on_both_libraries() {
    let on_lccl = lccl::spawn(2, |lccl| step(&lccl)).unwrap();
    let wanted: [&[f32]; 5] = [
        &[1.0, 21.0],
        &[11.0],
        &[0.0, 10.0, 1.0, 11.0],
        &[10.0, 11.0],
        &[1.0, 11.0],
    ];
    assert_eq!(on_lccl[1], wanted);
    assert_eq!(on_lccl, hccl::spawn(2, |comm| step(&comm)).unwrap());
}

#[test]
fn uneven_all_to_all_goes_through_hccl() {
    let outputs = hccl::spawn(2, |comm| {
        let lccl = Lccl::from_comm(&comm, &config())?;
        let stream = stream_of(&lccl);
        let counts = CountMatrix::new(2, [1, 2, 0, 3])?;
        let x = stream.upload(&[[1, 2, 3], [4, 5, 6]][lccl.rank()])?;
        let mut y = stream.zeros::<i32>(counts.received_by(lccl.rank()))?;
        lccl.all_to_all_vc(&stream, &x, &mut y, &counts, &comm)?;
        stream.download(&y)
    });
    assert_eq!(outputs.unwrap(), [vec![1], vec![2, 3, 4, 5, 6]]);
}

#[test]
fn the_bandwidth_test_gives_all_ranks_the_time_of_the_slowest() {
    let pause = Duration::from_millis(4);
    let outcomes = ranks(3, |lccl, stream| {
        let mut calls = 0;
        let time = lccl.bandwidth_test(stream, 5, |_| {
            calls += 1;
            std::thread::sleep(pause * u32::from(lccl.rank() == 1));
            Ok(())
        })?;
        Ok((calls, time))
    });
    assert!(
        outcomes[0].0 == 5 && outcomes[0].1 >= 5 * pause,
        "{outcomes:?}"
    );
    assert_eq!(outcomes, [outcomes[0]; 3]);
}

#[test]
fn calls_keep_their_order_across_streams() {
    let _jitter = testing::inject_faults("jitter seed=3 ms=1").unwrap();
    let outputs = ranks(3, |lccl, first| {
        let second = stream_of(lccl);
        let x = first.upload(&[lccl.rank() as i32 + 1])?;
        let mut y = first.zeros(1)?;
        let mut z = second.zeros(1)?;
        lccl.all_reduce(first, &x, &mut y, ReduceOp::Sum)?;
        lccl.all_reduce(&second, &y, &mut z, ReduceOp::Sum)?;
        drop((x, y));
        second.download(&z)
    });
    assert_eq!(outputs, [[18]; 3]);
}
