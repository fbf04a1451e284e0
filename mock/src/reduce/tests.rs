use half::{bf16, f16};

use super::*;

/// In f64, where the sum or product of two 16-bit floats needs no second rounding that matters.
fn reference(op: u32, a: f64, b: f64) -> f64 {
    match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        0 => a + b,
        1 => a * b,
        2 if b > a => b,
        3 if b < a => b,
        _ => a,
    }
}

/// Every value meets a near one, a far one and its negation, at an odd count and in place.
fn check(data_type: HcclDataType, widen: fn(u16) -> f64, round: fn(f32) -> u16, nan: u16) {
    let a: Vec<u16> = (1..=u16::MAX).collect();
    let partners: [fn(u16) -> u16; 3] = [
        |x| x.wrapping_add(3),
        |x| x.wrapping_mul(40503),
        |x| x ^ 0x8000,
    ];
    for (op, partner) in (0..4).flat_map(|op| partners.map(|partner| (op, partner))) {
        let b: Vec<u16> = a.iter().map(|&x| partner(x)).collect();
        let exact = a
            .iter()
            .zip(&b)
            .map(|(&a, &b)| reference(op, widen(a), widen(b)));
        let expected: Vec<_> = exact
            .map(|x| if x.is_nan() { nan } else { round(x as f32) })
            .collect();
        let kernels: Vec<_> = kernels(data_type, HcclReduceOp(op)).collect();
        assert!(!kernels.is_empty());
        for (index, kernel) in kernels.into_iter().enumerate() {
            let mut result = a.clone();
            let to = result.as_mut_ptr().cast::<u8>();
            // SAFETY: both vectors hold `a.len()` elements.
            unsafe { kernel(to, to, b.as_ptr().cast(), a.len()) };
            let wrong = result
                .iter()
                .zip(&expected)
                .position(|(got, expected)| got != expected);
            assert_eq!(wrong, None, "kernel {index}, op {op}");
        }
    }
}

#[test]
fn every_f16_kernel_gives_the_same_bits() {
    let widen = |x| f16::from_bits(x).to_f64();
    let round = |x| f16::from_f32(x).to_bits();
    check(HcclDataType::HCCL_DATA_TYPE_FP16, widen, round, 0x7e00);
}

#[test]
fn every_bf16_kernel_gives_the_same_bits() {
    let widen = |x| bf16::from_bits(x).to_f64();
    let round = |x| bf16::from_f32(x).to_bits();
    check(HcclDataType::HCCL_DATA_TYPE_BFP16, widen, round, 0x7fc0);
}
