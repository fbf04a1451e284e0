//! The float reductions for AVX2 with F16C, and for AVX-512.

use std::{arch::x86_64::*, mem::transmute};

use cann_sys::{HcclDataType, HcclReduceOp};
use half::f16;

use super::{Combine, portable::*};

macro_rules! kernel_set {
    (
        $name:ident, [$($feature:tt),*], $lanes:literal,
        $wide:ty, $narrow:ty, $widen:ident, $round:ident
    ) => {
        /// `None` if the CPU lacks the instructions.
        #[inline]
        pub(super) fn $name(data_type: HcclDataType, op: HcclReduceOp) -> Option<Combine> {
            $(#[target_feature(enable = $feature)])*
            unsafe fn single<const OP: u32>(to: *mut u8, a: *const u8, b: *const u8, count: usize) {
                // SAFETY: the contract is the same.
                unsafe { plain::<f32, OP>(to, a, b, count) }
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn bf16_kernel<const OP: u32>(
                to: *mut u8,
                a: *const u8,
                b: *const u8,
                count: usize,
            ) {
                // SAFETY: the contract is the same.
                unsafe { portable_bf16::<OP>(to, a, b, count) }
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn f16_kernel<const OP: u32>(
                to: *mut u8,
                a: *const u8,
                b: *const u8,
                count: usize,
            ) {
                // SAFETY: the contract is the same, and a vector has the layout of its lanes.
                unsafe {
                    let widen = |x| {
                        let narrow = transmute::<[f16; $lanes], $narrow>(x);
                        transmute::<$wide, [f32; $lanes]>($widen(narrow))
                    };
                    in_steps::<f16, OP, $lanes>(to, a, b, count, |a, b| {
                        let result = zip(widen(a), widen(b), combine_quietly::<OP>);
                        let result = transmute::<[f32; $lanes], $wide>(result);
                        let rounded = $round::<_MM_FROUND_TO_NEAREST_INT>(result);
                        transmute::<$narrow, [f16; $lanes]>(rounded)
                    });
                }
            }

            match data_type {
                _ if !($(is_x86_feature_detected!($feature))&&*) => None,
                HcclDataType::HCCL_DATA_TYPE_FP32 => for_op!(op, single),
                HcclDataType::HCCL_DATA_TYPE_BFP16 => for_op!(op, bf16_kernel),
                HcclDataType::HCCL_DATA_TYPE_FP16 => for_op!(op, f16_kernel),
                _ => None,
            }
        }
    };
}

kernel_set!(
    avx2,
    ["avx2", "f16c"],
    8,
    __m256,
    __m128i,
    _mm256_cvtph_ps,
    _mm256_cvtps_ph
);
kernel_set!(
    avx512,
    ["avx512f"],
    16,
    __m512,
    __m256i,
    _mm512_cvtph_ps,
    _mm512_cvtps_ph
);
