//! LCCL's quantized all-reduce: each rank's `i8` are offset, scaled and summed, all in `f16`.

use std::{array, ops::Range, slice};

use half::f16;

use super::join::digest;
use crate::memory::Span;

/// Up to this many elements, each rank makes its own sum and starts with its own input. The ranks'
/// results can then differ in their rounding.
pub(super) const ONE_SHOT_COUNT: usize = 16 << 10;

/// One or more `f16` that repeat along the buffer, and one that is added first.
pub(crate) struct Scaling {
    pub(crate) scale: Span,
    pub(crate) offset: Span,
}

impl Scaling {
    /// What the ranks compare, since each applies its own values to the others' data.
    pub(super) fn digest(&self) -> u64 {
        // SAFETY: a span stays mapped.
        let bytes = |span: &Span| unsafe { slice::from_raw_parts(span.host, span.bytes) };
        digest(
            bytes(&self.scale)
                .iter()
                .chain(bytes(&self.offset))
                .copied(),
        )
    }

    fn offset(&self) -> f16 {
        // SAFETY: the span stays mapped, and holds one element.
        unsafe { self.offset.host.cast::<f16>().read_unaligned() }
    }

    fn scale_at(&self, index: usize) -> f16 {
        let scales = self.scale.host.cast::<f16>();
        // SAFETY: the span stays mapped, and holds at least one element.
        unsafe { scales.add(index % (self.scale.bytes / 2)).read_unaligned() }
    }
}

/// Sets the elements `range` of each output to the sum of the inputs, in their order.
///
/// # Safety
/// The inputs must be mapped for `range` as `i8`, and the outputs as `f16`.
pub(super) unsafe fn sum(
    scaling: Option<&Scaling>,
    inputs: &[*mut u8],
    outputs: &[*mut u8],
    range: Range<usize>,
) {
    // Conversions from f16 take most of the time, so each byte's offset value is converted once.
    let offset = scaling.map_or(f16::ZERO, Scaling::offset);
    let shifted: [f32; 256] = array::from_fn(|byte| (f16::from(byte as i8) + offset).to_f32());
    for index in range {
        let scale = scaling.map_or(1.0, |scaling| scaling.scale_at(index).to_f32());
        let term = |input: &*mut u8| {
            // SAFETY: the caller vouches for the range.
            let byte = unsafe { *input.add(index) };
            f16::from_f32(shifted[byte as usize] * scale)
        };
        let total = inputs.iter().map(term).reduce(|sum, term| sum + term);
        for output in outputs {
            // SAFETY: as above.
            unsafe { (output.cast::<f16>().add(index)).write_unaligned(total.unwrap_or_default()) };
        }
    }
}
