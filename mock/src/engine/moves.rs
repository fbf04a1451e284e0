//! Copying and reducing between buffers that are already mapped.

use std::{mem::MaybeUninit, ptr};

use crate::reduce::Combine;

/// Work goes in blocks that stay in the first-level cache.
const BLOCK: usize = 8192;

#[repr(align(64))]
struct Block(MaybeUninit<[u8; BLOCK]>);

/// # Safety
/// Both ranges must be mapped.
#[inline]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    if from != to {
        // SAFETY: the caller vouches for the ranges, which may overlap.
        unsafe { ptr::copy(from, to, bytes) };
    }
}

/// Copies one range to several, reading it once.
///
/// # Safety
/// All ranges must be mapped.
pub(super) unsafe fn spread(from: *const u8, outputs: &[*mut u8], bytes: usize) {
    let block = if outputs.len() > 1 {
        BLOCK
    } else {
        bytes.max(1)
    };
    for at in (0..bytes).step_by(block) {
        for output in outputs {
            // SAFETY: the block lies within the caller's ranges.
            unsafe { copy(from.add(at), output.add(at), block.min(bytes - at)) };
        }
    }
}

/// Sets each output to the inputs, combined in their order. An output may be one of the inputs.
///
/// # Safety
/// All ranges must be mapped, and `combine` must be for elements of `element` bytes.
#[inline]
pub(super) unsafe fn reduce(
    combine: Combine,
    element: usize,
    inputs: &[*mut u8],
    outputs: &[*mut u8],
    bytes: usize,
) {
    let [first, middle @ .., last] = inputs else {
        // SAFETY: the caller vouches for the ranges.
        return unsafe { spread(inputs[0], outputs, bytes) };
    };
    let mut block = Block(MaybeUninit::uninit());
    let partial = block.0.as_mut_ptr().cast::<u8>();
    for at in (0..bytes).step_by(BLOCK) {
        let length = BLOCK.min(bytes - at);
        let count = length >> element.trailing_zeros();
        // SAFETY: the block lies within the caller's ranges, and `partial` is written before it is read.
        unsafe {
            let mut so_far = first.add(at);
            for input in middle {
                combine(partial, so_far, input.add(at), count);
                so_far = partial;
            }
            let result = outputs[0].add(at);
            combine(result, so_far, last.add(at), count);
            outputs[1..]
                .iter()
                .for_each(|output| copy(result, output.add(at), length));
        }
    }
}
