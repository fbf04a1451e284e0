//! Copying and reducing between buffers that are already mapped.

#[cfg(target_arch = "x86_64")]
use std::arch::asm;
use std::{mem::MaybeUninit, ptr};

use crate::reduce::Combine;

/// Work goes in blocks that stay in the first-level cache.
const BLOCK: usize = 8192;
/// In blocks this short, the CPU fetches all the inputs of a reduction from memory at once.
const STREAMING_BLOCK: usize = 1024;
/// Work on this many bytes, over all ranks, would push its own output out of the cache.
const UNCACHED_BYTES: usize = 32 << 20;

#[repr(align(64))]
struct Block(MaybeUninit<[u8; BLOCK]>);

/// Buffers, and the byte of each at which a range starts.
pub(super) type Ranges<'a> = (&'a [*mut u8], usize);

/// How an operation writes its output.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreMode {
    Cached,
    /// Past the cache, which saves reading each line before it is overwritten.
    Streaming,
}

impl StoreMode {
    /// For an operation that reads and writes `bytes` in all.
    #[inline]
    pub(crate) fn for_total(bytes: usize) -> Self {
        if cfg!(target_arch = "x86_64") && bytes >= UNCACHED_BYTES {
            Self::Streaming
        } else {
            Self::Cached
        }
    }

    /// # Safety
    /// Both ranges must be mapped.
    #[inline]
    pub(crate) unsafe fn copy(self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the contract is the same.
        unsafe { self.copy_unordered(from, to, bytes) };
        self.fence();
    }

    /// As [`copy`](Self::copy), but [`fence`](Self::fence) must follow.
    #[inline]
    unsafe fn copy_unordered(self, from: *const u8, to: *mut u8, bytes: usize) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming && from.addr().abs_diff(to.addr()) >= bytes {
            // SAFETY: the caller vouches for the ranges, and they are apart.
            return unsafe { copy_non_temporal(from, to, bytes) };
        }
        if from != to {
            // SAFETY: the caller vouches for the ranges, which may overlap.
            unsafe { ptr::copy(from, to, bytes) };
        }
    }

    /// Orders streaming stores before the store that tells other ranks of them.
    #[inline]
    fn fence(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming {
            // SAFETY: every x86-64 CPU has the instruction.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }

    /// Copies one range to several, reading it once.
    ///
    /// # Safety
    /// All ranges must be mapped.
    pub(super) unsafe fn copy_to_all(
        self,
        from: *const u8,
        (outputs, to): Ranges<'_>,
        bytes: usize,
    ) {
        let block = if outputs.len() > 1 {
            2 * BLOCK
        } else {
            bytes.max(1)
        };
        for at in (0..bytes).step_by(block) {
            for output in outputs {
                // SAFETY: the block lies within the caller's ranges.
                unsafe {
                    self.copy_unordered(from.add(at), output.add(to + at), block.min(bytes - at))
                };
            }
        }
        self.fence();
    }

    /// Sets each output to the inputs, combined in their order. An output may be one of the inputs.
    ///
    /// # Safety
    /// All ranges must be mapped, and `combine` must be for elements of `element` bytes.
    #[inline(never)]
    pub(super) unsafe fn reduce(
        self,
        combine: Combine,
        element: usize,
        (inputs, from): Ranges<'_>,
        (outputs, to): Ranges<'_>,
        bytes: usize,
    ) {
        let [first, middle @ .., last] = inputs else {
            // SAFETY: the caller vouches for the ranges.
            return unsafe { self.copy_to_all(inputs[0].add(from), (outputs, to), bytes) };
        };
        let mut block = Block(MaybeUninit::uninit());
        let partial = block.0.as_mut_ptr().cast::<u8>();
        let (step, direct) = match self {
            Self::Cached => (BLOCK, 1),
            Self::Streaming => (STREAMING_BLOCK, 0),
        };
        for at in (0..bytes).step_by(step) {
            let length = step.min(bytes - at);
            let count = length >> element.trailing_zeros();
            // SAFETY: the block lies within the caller's ranges, and `partial` is written before it
            // is read.
            unsafe {
                let mut so_far = first.add(from + at);
                for input in middle {
                    combine(partial, so_far, input.add(from + at), count);
                    so_far = partial;
                }
                let result = if direct == 1 {
                    outputs[0].add(to + at)
                } else {
                    partial
                };
                combine(result, so_far, last.add(from + at), count);
                for output in &outputs[direct..] {
                    self.copy_unordered(result, output.add(to + at), length);
                }
            }
        }
        self.fence();
    }
}

/// Starts to take a range from other CPUs' caches. It is only a hint, and never faults.
#[inline]
pub(super) fn prefetch_to_write(start: *const u8, bytes: usize) {
    for line in (0..bytes.div_ceil(64)).map(|line| start.wrapping_add(64 * line)) {
        // SAFETY: a prefetch takes any address, and changes no register and no memory.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}

/// Copies with non-temporal stores.
///
/// # Safety
/// Both ranges must be mapped and apart, and a store fence must follow.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_non_temporal(from: *const u8, to: *mut u8, bytes: usize) {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx")]
    unsafe fn lines(from: *const __m256i, to: *mut __m256i, count: usize) {
        for line in 0..count {
            // SAFETY: the caller vouches for `count` lines, and `to` is aligned.
            unsafe {
                _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(2 * line + 128).cast());
                let [low, high] = [
                    _mm256_loadu_si256(from.add(2 * line)),
                    _mm256_loadu_si256(from.add(2 * line + 1)),
                ];
                _mm256_stream_si256(to.add(2 * line), low);
                _mm256_stream_si256(to.add(2 * line + 1), high);
            }
        }
    }

    let head = if is_x86_feature_detected!("avx") {
        to.align_offset(64).min(bytes)
    } else {
        bytes
    };
    let count = (bytes - head) / 64;
    let tail = head + 64 * count;
    // SAFETY: the three parts make up the caller's ranges, and there are lines only with AVX.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        if count > 0 {
            lines(from.add(head).cast(), to.add(head).cast(), count);
        }
        to.add(tail)
            .copy_from_nonoverlapping(from.add(tail), bytes - tail);
    }
}

#[cfg(test)]
mod tests {
    use cann_sys::{HcclDataType, HcclReduceOp};

    use super::*;

    #[test]
    fn a_streaming_copy_is_whole_whether_or_not_it_overlaps() {
        let bytes = 2 * BLOCK + 77;
        for (from, to) in [(1, bytes + 3), (0, 5), (5, 0)] {
            let mut memory: Vec<u8> = (0..2 * bytes + 4).map(|at| (at % 251) as u8).collect();
            let mut expected = memory.clone();
            expected.copy_within(from..from + bytes, to);
            let start = memory.as_mut_ptr();
            // SAFETY: both ranges lie within `memory`.
            unsafe { StoreMode::Streaming.copy(start.add(from), start.add(to), bytes) };
            assert!(memory == expected, "from {from} to {to}");
        }
    }

    #[test]
    fn streaming_stores_give_what_cached_ones_do_at_any_alignment() {
        let add = crate::reduce::kernel(
            HcclDataType::HCCL_DATA_TYPE_INT8,
            HcclReduceOp::HCCL_REDUCE_SUM,
        )
        .unwrap();
        for (start, bytes) in [(0, 0), (1, 5), (3, 64), (17, 2 * BLOCK + 77)] {
            let mut input: Vec<u8> = (0..bytes).map(|index| (index % 83) as u8).collect();
            let mut outputs = [(); 3].map(|()| vec![255; start + bytes + 1]);
            let [copied, first, second] = outputs
                .each_mut()
                .map(|output| output[start..].as_mut_ptr());
            // SAFETY: every range holds `bytes`.
            unsafe {
                StoreMode::Streaming.copy(input.as_ptr(), copied, bytes);
                StoreMode::Streaming.reduce(
                    add,
                    1,
                    (&[input.as_mut_ptr(); 3], 0),
                    (&[first, second], 0),
                    bytes,
                );
            }
            for (output, factor) in outputs.iter().zip([1, 3, 3]) {
                let scaled = input.iter().map(|value| value * factor).collect();
                assert_eq!(*output, [vec![255; start], scaled, vec![255]].concat());
            }
        }
    }
}
