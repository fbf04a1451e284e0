//! The f16 reductions for NEON. For the other types, the portable code already compiles to it.

use std::{
    arch::{aarch64::*, asm},
    mem::transmute,
};

use cann_sys::{HcclDataType, HcclReduceOp};
use half::f16;

use super::{Combine, portable::*};

#[inline(always)]
fn widen(halves: [f16; 4]) -> [f32; 4] {
    let wide: float32x4_t;
    // SAFETY: every aarch64 CPU has the instruction, and a vector has the layout of its lanes.
    unsafe {
        let narrow = transmute::<[f16; 4], uint16x4_t>(halves);
        asm!(
            "fcvtl {0:v}.4s, {1:v}.4h",
            out(vreg) wide,
            in(vreg) narrow,
            options(pure, nomem, nostack),
        );
        transmute::<float32x4_t, [f32; 4]>(wide)
    }
}

#[inline(always)]
fn round(singles: [f32; 4]) -> [f16; 4] {
    let narrow: uint16x4_t;
    // SAFETY: as in `widen`.
    unsafe {
        let wide = transmute::<[f32; 4], float32x4_t>(singles);
        asm!(
            "fcvtn {0:v}.4h, {1:v}.4s",
            out(vreg) narrow,
            in(vreg) wide,
            options(pure, nomem, nostack),
        );
        transmute::<uint16x4_t, [f16; 4]>(narrow)
    }
}

unsafe fn f16_kernel<const OP: u32>(to: *mut u8, a: *const u8, b: *const u8, count: usize) {
    let step = |a, b| round(zip(widen(a), widen(b), combine_quietly::<OP>));
    // SAFETY: the contract is the same.
    unsafe { in_steps::<f16, OP, 4>(to, a, b, count, step) }
}

pub(super) fn kernels(data_type: HcclDataType, op: HcclReduceOp) -> Option<Combine> {
    match data_type {
        HcclDataType::HCCL_DATA_TYPE_FP16 => for_op!(op, f16_kernel),
        _ => None,
    }
}
