//! The reductions in plain Rust, shaped so that the compiler vectorises them.

use cann_sys::{HcclDataType, HcclReduceOp};
use half::f16;

use super::Combine;

/// The values of `HcclReduceOp`.
pub(super) const SUM: u32 = 0;
pub(super) const PROD: u32 = 1;
pub(super) const MAX: u32 = 2;
pub(super) const MIN: u32 = 3;

pub(super) trait Number: Copy {
    fn combine<const OP: u32>(self, other: Self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn combine<const OP: u32>(self, other: Self) -> Self {
                match OP {
                    SUM => self.wrapping_add(other),
                    PROD => self.wrapping_mul(other),
                    MAX => self.max(other),
                    _ => self.min(other),
                }
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u64);

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn combine<const OP: u32>(self, other: Self) -> Self {
                match OP {
                    SUM => self + other,
                    PROD => self * other,
                    MAX if (self >= other) | self.is_nan() => self,
                    MIN if (self <= other) | self.is_nan() => self,
                    _ => other,
                }
            }
        }
    )*};
}
floats!(f32, f64);

/// As [`Number::combine`], with one NaN for all: CPUs differ in which payload they keep.
#[inline(always)]
pub(super) fn combine_quietly<const OP: u32>(a: f32, b: f32) -> f32 {
    let result = a.combine::<OP>(b);
    if result.is_nan() {
        f32::from_bits(0x7fc0_0000)
    } else {
        result
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Bf16(u16);

/// Combines the bf16 values in the high halves, and leaves the rounded result there.
#[inline(always)]
fn combine_high<const OP: u32>(a: u32, b: u32) -> u32 {
    let bits = combine_quietly::<OP>(f32::from_bits(a), f32::from_bits(b)).to_bits();
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}

impl Number for Bf16 {
    #[inline(always)]
    fn combine<const OP: u32>(self, other: Self) -> Self {
        Self((combine_high::<OP>(u32::from(self.0) << 16, u32::from(other.0) << 16) >> 16) as u16)
    }
}

/// Two bf16 values. They widen by a shift and a mask, with no shuffle between lanes.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Bf16Pair(u32);

impl Number for Bf16Pair {
    #[inline(always)]
    fn combine<const OP: u32>(self, other: Self) -> Self {
        const HIGH: u32 = 0xffff_0000;
        let low = combine_high::<OP>(self.0 << 16, other.0 << 16);
        Self(combine_high::<OP>(self.0 & HIGH, other.0 & HIGH) & HIGH | low >> 16)
    }
}

impl Number for f16 {
    #[inline(always)]
    fn combine<const OP: u32>(self, other: Self) -> Self {
        Self::from_f32_const(combine_quietly::<OP>(
            self.to_f32_const(),
            other.to_f32_const(),
        ))
    }
}

/// A [`Combine`] in steps of `LANES` elements. Each step reads before it writes.
#[inline(always)]
pub(super) unsafe fn in_steps<T: Number, const OP: u32, const LANES: usize>(
    to: *mut u8,
    a: *const u8,
    b: *const u8,
    count: usize,
    step: impl Fn([T; LANES], [T; LANES]) -> [T; LANES],
) {
    let to = to.cast::<T>();
    let a = a.cast::<T>();
    let b = b.cast::<T>();
    let mut at = 0;
    // SAFETY: the caller vouches for `count` elements, and any bits are a valid `T`.
    unsafe {
        while at + LANES <= count {
            let [x, y] = [a.add(at).cast::<[T; LANES]>(), b.add(at).cast()];
            to.add(at)
                .cast::<[T; LANES]>()
                .write_unaligned(step(x.read_unaligned(), y.read_unaligned()));
            at += LANES;
            // A step is already a vector. This keeps the compiler from vectorising across steps
            // as well, with gathers that are ten times slower.
            std::arch::asm!("", options(nomem, nostack, preserves_flags));
        }
        while at < count {
            let result = a
                .add(at)
                .read_unaligned()
                .combine::<OP>(b.add(at).read_unaligned());
            to.add(at).write_unaligned(result);
            at += 1;
        }
    }
}

#[inline(always)]
pub(super) fn zip<T: Copy, const LANES: usize>(
    mut a: [T; LANES],
    b: [T; LANES],
    f: impl Fn(T, T) -> T,
) -> [T; LANES] {
    let mut lane = 0;
    while lane < LANES {
        a[lane] = f(a[lane], b[lane]);
        lane += 1;
    }
    a
}

/// A [`Combine`].
#[inline(always)]
pub(super) unsafe fn plain<T: Number, const OP: u32>(
    to: *mut u8,
    a: *const u8,
    b: *const u8,
    count: usize,
) {
    // SAFETY: the contract is the same.
    unsafe { in_steps::<T, OP, 16>(to, a, b, count, |a, b| zip(a, b, T::combine::<OP>)) }
}

/// A [`Combine`] for bf16.
#[inline(always)]
pub(super) unsafe fn portable_bf16<const OP: u32>(
    to: *mut u8,
    a: *const u8,
    b: *const u8,
    count: usize,
) {
    let paired = count / 2 * 4;
    // SAFETY: the pairs and the odd element make up the caller's `count`.
    unsafe {
        plain::<Bf16Pair, OP>(to, a, b, count / 2);
        plain::<Bf16, OP>(to.add(paired), a.add(paired), b.add(paired), count % 2);
    }
}

/// Picks `$kernel::<$types, OP>` for a run-time `$op`.
macro_rules! for_op {
    ($op:expr, $kernel:ident $(, $type:ty)?) => {
        match $op.0 {
            SUM => Some($kernel::<$($type,)? SUM> as Combine),
            PROD => Some($kernel::<$($type,)? PROD> as Combine),
            MAX => Some($kernel::<$($type,)? MAX> as Combine),
            MIN => Some($kernel::<$($type,)? MIN> as Combine),
            _ => None,
        }
    };
}
pub(super) use for_op;

pub(super) fn kernels(data_type: HcclDataType, op: HcclReduceOp) -> Option<Combine> {
    match data_type {
        HcclDataType::HCCL_DATA_TYPE_INT8 => for_op!(op, plain, i8),
        HcclDataType::HCCL_DATA_TYPE_INT16 => for_op!(op, plain, i16),
        HcclDataType::HCCL_DATA_TYPE_INT32 => for_op!(op, plain, i32),
        HcclDataType::HCCL_DATA_TYPE_INT64 => for_op!(op, plain, i64),
        HcclDataType::HCCL_DATA_TYPE_UINT64 => for_op!(op, plain, u64),
        HcclDataType::HCCL_DATA_TYPE_FP16 => for_op!(op, plain, f16),
        HcclDataType::HCCL_DATA_TYPE_BFP16 => for_op!(op, portable_bf16),
        HcclDataType::HCCL_DATA_TYPE_FP32 => for_op!(op, plain, f32),
        HcclDataType::HCCL_DATA_TYPE_FP64 => for_op!(op, plain, f64),
        _ => None,
    }
}
