//! Overwriting old data with zeros, where a kernel could take it for a flag.
//!
//! [`counter`](crate::counter) keeps the numbers of calls unlike floats. Integers and bytes can have
//! any value, so they are removed from the places of [`flags`](crate::flags) instead.
//!
//! Each rank clears its own staging buffer, between two small collectives. When the first has
//! finished on a rank, no peer reads that rank's old data any more. The second keeps the peers from
//! the next kernel until it is cleared. Both move only zeros, and have their flags before the part
//! that is cleared. They take one half each, so the halves keep alternating.

use std::{
    ffi::c_void,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use hccl::{DataType, ReduceOp, Result, internal::prelude::*};
use hccl_records::Operation;

use crate::{
    Lccl,
    flags::{FLAG_BYTES, FLAG_STEP, Footprint, HALF_BYTES},
    issue::Target,
    layout,
    rules::{KIB, MAX_KERNEL_RANKS},
};

/// The zeros that one copy can take. A larger range then doubles itself.
const ZEROS: usize = 64 * KIB;
/// The `i32` for each rank in a barrier. With fewer, some cores would set no flag.
const BARRIER_COUNT: usize = 16;

/// The bytes of zeros that a rank of a group of `size` needs. A barrier's output is at their end.
pub(crate) fn zeros_len(size: usize) -> usize {
    ZEROS + size * BARRIER_COUNT * size_of::<i32>()
}

/// When a group clears. It depends only on the operations, so all ranks decide alike.
pub(crate) enum Clearing {
    /// One rank has no peer to wait for.
    Never,
    /// Before a kernel that is at risk, if integers have been left since the last time.
    OnDemand { has_integers: AtomicBool },
    /// After each operation on integers, because graphs replay in an order that is not seen.
    AfterIntegers,
    /// Before each kernel that is at risk, because the owner's calls are not seen.
    Always,
}

impl Clearing {
    pub(crate) fn new(size: usize, graphs: bool, is_foreign: bool) -> Self {
        match size {
            1 => Self::Never,
            _ if is_foreign => Self::Always,
            _ if graphs => Self::AfterIntegers,
            _ => Self::OnDemand {
                has_integers: AtomicBool::new(false),
            },
        }
    }

    /// What to clear before and after the next operation, whose elements are of `data_type`.
    #[inline]
    fn plan(&self, footprint: Footprint<'_>, data_type: DataType) -> [Option<Range<usize>>; 2] {
        let moves_integers = !matches!(data_type, DataType::F16 | DataType::Bf16 | DataType::F32)
            && footprint.operation != Operation::Barrier;
        match self {
            Self::Never => [None, None],
            Self::OnDemand { has_integers } => {
                let is_due = has_integers.load(Relaxed) && footprint.compares_32_bits_of_data();
                if is_due {
                    has_integers.store(false, Relaxed);
                } else if moves_integers && !footprint.compares_32_bits() {
                    has_integers.store(true, Relaxed);
                }
                [is_due.then_some(0..FLAG_BYTES), None]
            }
            Self::AfterIntegers => [
                footprint.has_flags_in_gaps().then_some(0..FLAG_BYTES),
                moves_integers.then(|| footprint.data_on_flags()).flatten(),
            ],
            Self::Always if footprint.compares_32_bits_of_data() => [Some(0..FLAG_BYTES), None],
            Self::Always if footprint.rules.graphs => [footprint.plain_flags_on_data(), None],
            Self::Always => [None, None],
        }
    }
}

impl Lccl {
    /// Runs an operation's `calls`, and clears before or after them if that is needed.
    ///
    /// # Safety
    /// `target` must be of this communicator, which is in no other call. So too for the methods
    /// below.
    #[inline]
    pub(crate) unsafe fn with_clear_flags(
        &self,
        target: Target,
        footprint: Footprint<'_>,
        data_type: DataType,
        calls: impl FnOnce(Target) -> Result<()>,
    ) -> Result<()> {
        let [before, after] = self.clearing.plan(footprint, data_type);
        // SAFETY: the caller vouches for the target, and a footprint lies within a half.
        let clear = |range| unsafe { self.clear(target, range) };
        before.map_or(Ok(()), clear)?;
        calls(target)?;
        after.map_or(Ok(()), clear)
    }

    /// Removes all flags, and takes the count on the host back to its start. From there on, the
    /// numbers of those flags come again.
    #[cold]
    pub(crate) unsafe fn restart_count(&self, target: Target) -> Result<()> {
        // SAFETY: the caller vouches for the target.
        unsafe {
            self.clear(target, 0..HALF_BYTES)?;
            // That leaves the flags of two barriers, whose numbers the next restart has too.
            self.counter.rewind_on_host();
            self.barrier_of_zeros(target)?;
            self.barrier_of_zeros(target)
        }
    }

    /// Clears `range` in both halves, but for the flags of a barrier.
    #[cold]
    unsafe fn clear(&self, target: Target, range: Range<usize>) -> Result<()> {
        let start = range.start.max(self.barrier_flags() * FLAG_STEP);
        let len = range.end - start;
        // SAFETY: the buffer has two halves, and `range` lies within one. The zeros and the buffer
        // live as long as the communicator, which streams and graphs keep.
        unsafe {
            let first = layout::staging_buffer(self.raw, self.rank())?.wrapping_byte_add(start);
            self.barrier_of_zeros(target)?;
            let mut cleared = len.min(ZEROS);
            target.copy(self.scratch.zeros.as_raw(), first, cleared)?;
            while cleared < len {
                let more = cleared.min(len - cleared);
                target.copy(first, first.wrapping_byte_add(cleared), more)?;
                cleared += more;
            }
            target.copy(first, first.wrapping_byte_add(HALF_BYTES), len)?;
            self.barrier_of_zeros(target)
        }
    }

    /// How many flags [`barrier_of_zeros`](Self::barrier_of_zeros) sets, from the start of a half.
    fn barrier_flags(&self) -> usize {
        let topology = self.rules.topology;
        match self.size() {
            2 if !topology.is_pcie() && !self.rules.parallel => 4,
            size if size > MAX_KERNEL_RANKS && !topology.is_a3() => size + 2,
            size => size,
        }
    }

    /// A collective whose flags are the first of a half, where no kernel puts data.
    unsafe fn barrier_of_zeros(&self, target: Target) -> Result<()> {
        let Target { comm, stream, .. } = target;
        let send: *mut c_void = self.scratch.zeros.as_raw();
        let recv = send.wrapping_byte_add(ZEROS);
        let (count, c_type, op) = (BARRIER_COUNT as i64, DataType::I32.to_c(), ReduceOp::Sum);
        // SAFETY: both hold `BARRIER_COUNT` of `i32` for each rank, and live as long as the
        // communicator.
        unsafe {
            if self.size() <= MAX_KERNEL_RANKS {
                lcal!(
                    target.library,
                    LcclAllGather(send, recv, count, c_type, comm, stream)
                )
            } else if self.rules.topology.is_a3() {
                lcal!(
                    target.library,
                    LcclReduceScatter(send, recv, count, c_type, op.to_c(), comm, stream)
                )
            } else {
                target.all_reduce(send, recv, self.size() * BARRIER_COUNT, c_type, op)
            }
        }
    }
}
