//! Element types, and reductions that give the same bits on every CPU.
//!
//! Integers wrap. A 16-bit float is widened, combined and rounded to nearest even at each step,
//! and a NaN comes out as the type's quiet NaN. Max and min keep a NaN, and of equals the first.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use cann_sys::{HcclDataType, HcclReduceOp};

/// Sets `count` elements at `to` to those at `a` combined with those at `b`.
///
/// All three must be valid for `count` elements. `to` may equal `a` or `b`.
pub(crate) type Combine = unsafe fn(to: *mut u8, a: *const u8, b: *const u8, count: usize);

/// By the value of `HcclDataType`.
const TYPES: [(&str, usize); 18] = [
    ("int8", 1),
    ("int16", 2),
    ("int32", 4),
    ("fp16", 2),
    ("fp32", 4),
    ("int64", 8),
    ("uint64", 8),
    ("uint8", 1),
    ("uint16", 2),
    ("uint32", 4),
    ("fp64", 8),
    ("bfp16", 2),
    ("int128", 16),
    ("", 0),
    ("hif8", 1),
    ("fp8e4m3", 1),
    ("fp8e5m2", 1),
    ("fp8e8m0", 1),
];

/// The bytes of an element. `None` if the value is no type.
#[inline]
pub(crate) fn size_of_type(data_type: HcclDataType) -> Option<usize> {
    TYPES
        .get(data_type.0 as usize)
        .map(|&(_, size)| size)
        .filter(|&size| size > 0)
}

pub(crate) fn type_name(data_type: HcclDataType) -> String {
    match size_of_type(data_type) {
        Some(_) => TYPES[data_type.0 as usize].0.into(),
        None => format!("type {}", data_type.0),
    }
}

pub(crate) fn op_name(op: HcclReduceOp) -> String {
    let name = ["sum", "prod", "max", "min"].get(op.0 as usize);
    name.map_or_else(|| format!("op {}", op.0), |&name| name.into())
}

/// The fastest kernel that this CPU has. `None` if the type or the operation has none.
#[inline]
pub(crate) fn kernel(data_type: HcclDataType, op: HcclReduceOp) -> Option<Combine> {
    kernels(data_type, op).next()
}

/// Every kernel that this CPU has, the fastest first and the portable one last.
#[inline]
fn kernels(data_type: HcclDataType, op: HcclReduceOp) -> impl Iterator<Item = Combine> {
    let sets: &[fn(HcclDataType, HcclReduceOp) -> Option<Combine>] = &[
        #[cfg(target_arch = "x86_64")]
        x86::avx512,
        #[cfg(target_arch = "x86_64")]
        x86::avx2,
        #[cfg(target_arch = "aarch64")]
        neon::kernels,
        portable::kernels,
    ];
    sets.iter().filter_map(move |set| set(data_type, op))
}
