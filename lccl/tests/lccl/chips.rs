//! What differs between chips and releases. Each test runs in a process that the mock is set up
//! for.

use hccl::{ErrorKind::Unsupported, ReduceOp::Sum, f16};
use test_support::assert_fails;

use crate::{
    examples,
    fixture::*,
    properties,
    refusals::{buffers, ranks_then_all_reduce, strided},
};

pub const A2: (&str, &str) = ("HCCL_MOCK_SOC", "Ascend910B3");
pub const B2C: (&str, &str) = ("HCCL_MOCK_SOC", "Ascend910B2C");
pub const SIXTEEN: (&str, &str) = ("HCCL_MOCK_DEVICES", "16");
pub const RELEASE_8_1: [(&str, &str); 2] = [
    ("HCCL_MOCK_RELEASE", "8.1.RC1"),
    ("HCCL_RS_BACKEND", "mock"),
];

#[test]
fn a2_runs_the_plain_all_to_all_as_one_strided_row() {
    with_variables(&[A2], || {
        examples::all_to_all_plain_and_with_strides_8_4_and_2();
        properties::all_to_all();
        ranks_then_all_reduce(2, |lccl, stream| {
            let [x, mut y] = buffers::<f16>(lccl, 2 * 23040, 2 * 23040);
            assert_fails(
                lccl.all_to_all(stream, &x, &mut y),
                Unsupported,
                "writes nothing",
            );
            lccl.all_to_all(stream, &x.slice(2..)?, &mut y.slice_mut(2..)?)?;
            // Only A3 launches 32 cores.
            strided::<f32>(lccl, stream, 17, 8192)
        });
    });
}

#[test]
fn a2_takes_at_most_8_ranks() {
    with_variables(&[A2, SIXTEEN], || {
        assert_fails(
            lccl::spawn(16, Ok),
            Unsupported,
            "1 to 8 ranks on Ascend910B3, not 16; use HCCL",
        );
    });
}

#[test]
fn a_910b2c_takes_16_ranks_for_all_reduce_and_all_gather() {
    with_variables(&[B2C, SIXTEEN], || {
        assert_fails(lccl::spawn(12, Ok), Unsupported, "1 to 8, or 16 ranks");
        ranks_then_all_reduce(16, |lccl, stream| {
            let [mut part, mut all] = buffers::<f32>(lccl, 1, 16);
            lccl.all_gather(stream, &part, &mut all)?;
            assert_fails(
                lccl.reduce_scatter(stream, &all, &mut part, Sum),
                Unsupported,
                "at most 8 ranks",
            );
            assert_fails(
                lccl.quantization(stream, &[f16::ONE], f16::ZERO),
                Unsupported,
                "at most 8 ranks",
            );
            Ok(())
        });
    });
}

#[test]
fn a3_takes_an_even_number_up_to_16_but_not_for_every_call() {
    for size in [9, 18, 129, usize::MAX] {
        assert_fails(
            lccl::spawn(size, Ok),
            Unsupported,
            "1 to 8, 10, 12, 14 or 16 ranks",
        );
    }
    with_variables(&[SIXTEEN], || {
        ranks_then_all_reduce(10, |lccl, stream| {
            let mut x = stream.upload(&[lccl.rank() as u8; 10])?;
            let mut y = stream.zeros(10)?;
            assert_fails(
                lccl.broadcast(stream, &mut x, 0),
                Unsupported,
                "at most 8 ranks, not 10",
            );
            assert_fails(
                strided::<f32>(lccl, stream, 2, 2),
                Unsupported,
                "at most 8 ranks, not 10",
            );
            lccl.all_to_all(stream, &x, &mut y)?;
            assert_eq!(stream.download(&y)?, Vec::from_iter(0..10));
            Ok(())
        });
    });
}

fn assert_has_no_kernels(soc: &str) {
    with_variables(&[("HCCL_MOCK_SOC", soc)], || {
        assert_fails(
            lccl::spawn(2, Ok),
            Unsupported,
            &format!("not for {soc}; use HCCL"),
        );
    });
}

#[test]
fn a_310p_is_pointed_to_hccl() {
    assert_has_no_kernels("Ascend310P3");
}

#[test]
fn a_950_is_pointed_to_hccl() {
    assert_has_no_kernels("Ascend950");
}

#[test]
fn release_8_1_lacks_only_the_buffer_size() {
    processes(2, &RELEASE_8_1, |_| {
        let large = lccl::Lccl::from_env_with(&config().with_buffer_mb(300));
        assert_fails(large, Unsupported, "lacks the call; use a newer ATB");
        assert_works(&lccl::Lccl::from_env()?)
    });
}
