//! Giving every rank the same result of a small quantized all-reduce.
//!
//! In the kernel for small inputs each rank makes its own sum, in its own order. From three terms
//! on, the ranks' results then differ in their rounding, and so do the tokens that they sample. In
//! the next kernel one rank makes each sum for all. So a small input is copied to the workspace,
//! and reduced there together with whatever follows it.

use std::ffi::c_void;

use hccl::Result;

use crate::issue::Target;

/// Up to this many elements, LCCL runs the kernel for small inputs.
const ONE_SHOT_COUNT: usize = 16 << 10;
/// Padding adds at most one row to that, and a row is no longer than the input.
const MAX_PADDED_COUNT: usize = 2 * ONE_SHOT_COUNT;
/// The input as `i8`, and then the output as `f16`.
pub(crate) const WORKSPACE_BYTES: usize = 3 * MAX_PADDED_COUNT;

/// Whether a call of `count` elements must be padded.
pub(super) fn is_needed(ranks: usize, count: usize) -> bool {
    ranks > 2 && count <= ONE_SHOT_COUNT
}

/// Queues `reduce(send, recv, count)` on a padded copy of `count` elements in rows of `columns`.
///
/// # Safety
/// Until the work has run, `send` must hold `count` of `i8`, `recv` as many of `f16`, and
/// `workspace` [`WORKSPACE_BYTES`]. [`is_needed`] must be true of `count`.
pub(super) unsafe fn reduce_padded(
    target: Target,
    [send, recv, workspace]: [*mut c_void; 3],
    count: usize,
    columns: usize,
    reduce: impl FnOnce(*mut c_void, *mut c_void, usize) -> Result<()>,
) -> Result<()> {
    let padded = (ONE_SHOT_COUNT + 1).next_multiple_of(columns);
    let output = workspace.wrapping_byte_add(MAX_PADDED_COUNT);
    // SAFETY: the caller vouches for the buffers, and `padded` is at most `MAX_PADDED_COUNT`.
    unsafe {
        target.copy(send, workspace, count)?;
        reduce(workspace, output, padded)?;
        target.copy(output, recv, 2 * count)
    }
}
