//! LCCL's quantized all-reduce: each rank's `i8` are offset, scaled and summed, all in `f16`.

use std::{ops::Range, slice};

use half::f16;

use super::join::digest;
use crate::memory::Span;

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

    fn apply(&self, value: f16, index: usize) -> f16 {
        let scale = self.scale.host.cast::<f16>();
        let offset = self.offset.host.cast::<f16>();
        // SAFETY: the spans stay mapped, and each holds at least one element.
        unsafe {
            let scale = scale.add(index % (self.scale.bytes / 2));
            (value + offset.read_unaligned()) * scale.read_unaligned()
        }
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
    for index in range {
        let term = |input: &*mut u8| {
            // SAFETY: the caller vouches for the range.
            let value = f16::from(unsafe { input.cast::<i8>().add(index).read() });
            scaling.map_or(value, |scaling| scaling.apply(value, index))
        };
        let total = inputs.iter().map(term).reduce(|sum, term| sum + term);
        for output in outputs {
            // SAFETY: as above.
            unsafe { (output.cast::<f16>().add(index)).write_unaligned(total.unwrap_or_default()) };
        }
    }
}
