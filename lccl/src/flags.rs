//! Where in a half of the staging buffer an operation's kernel has its flags and its data, as read
//! from the kernels' source.
//!
//! There are two families. One compares at least 54 bits of a flag with the number of its call, and
//! starts its data at 64 bytes for each core. The other compares 32 bits, and starts its data at
//! 2 MiB. So no data lies in the first 64 bytes for each rank.

use std::ops::Range;

use hccl_records::Operation;

use crate::rules::{
    KIB, LARGE_ALL_REDUCE, MAX_KERNEL_RANKS, MIB, PAIRED_ALL_REDUCE, RING_SCATTER, Rules,
    STAGING_BYTES,
};

/// Flags are this many bytes apart.
pub(crate) const FLAG_STEP: usize = 32;
/// The bytes at the start of a half that hold all flags, but for those behind a call's data.
pub(crate) const FLAG_BYTES: usize = 4 * KIB;
/// Where the kernels that compare 32 bits start their data.
const FAR_DATA: usize = 2 * MIB;
/// The other kernels start theirs within this many bytes.
const NEAR_DATA: usize = 32 * KIB;
/// The size of a half, whatever `Config::with_buffer_mb` says.
pub(crate) const HALF_BYTES: usize = FAR_DATA + STAGING_BYTES;

/// An operation of a group, with as much as selects its kernel.
#[derive(Clone, Copy)]
pub(crate) struct Footprint<'a> {
    pub(crate) rules: &'a Rules,
    pub(crate) operation: Operation,
    /// Its count, times the size of an element.
    pub(crate) bytes: usize,
}

impl Footprint<'_> {
    /// Whether its kernel compares 32 bits of a flag.
    pub(crate) fn compares_32_bits(self) -> bool {
        let Self { rules, bytes, .. } = self;
        let topology = rules.topology;
        let size = topology.size();
        let has_ring = size > 2 && size.is_multiple_of(2);
        let is_huge = bytes > PAIRED_ALL_REDUCE;
        let all_reduce_on_ring = |is_huge| match topology.is_deterministic() {
            true => has_ring && (is_huge || 3 * size > 40 && !topology.has_over_40_cores()),
            false => has_ring && is_huge && !rules.parallel,
        };
        match self.operation {
            Operation::AllReduceQuantized => true,
            _ if !topology.is_a3() => false,
            Operation::AllToAll => true,
            Operation::AllReduce => all_reduce_on_ring(is_huge),
            Operation::ReduceScatter => {
                let is_ring = matches!(size, 4 | 8) && bytes > RING_SCATTER && bytes <= 4 * MIB;
                is_ring || size > MAX_KERNEL_RANKS
            }
            Operation::AllGather | Operation::Barrier if !rules.has_all_gather_kernel(bytes) => {
                all_reduce_on_ring(false)
            }
            Operation::AllGather | Operation::Barrier => {
                has_ring && !rules.parallel && (is_huge || size > MAX_KERNEL_RANKS)
            }
            _ => false,
        }
    }

    /// Whether its kernel compares 32 bits of a flag that may lie on data. The kernels for small
    /// calls have at most two flags for each rank, which lie before all data.
    pub(crate) fn compares_32_bits_of_data(self) -> bool {
        let is_wide = self.rules.topology.size() > MAX_KERNEL_RANKS;
        let has_few_flags = match self.operation {
            Operation::AllReduceQuantized => self.bytes <= 512 * KIB,
            Operation::AllToAll => is_wide || self.bytes <= MIB,
            Operation::ReduceScatter => is_wide && self.bytes <= MIB,
            _ => false,
        };
        !has_few_flags && self.compares_32_bits()
    }

    /// The bytes of data behind which the cores of one rank may have flags, to wait for each other.
    fn data_before_flags(self) -> Option<usize> {
        let is_small = self.bytes < LARGE_ALL_REDUCE;
        match self.operation {
            _ if self.compares_32_bits() || end_of_flags(self.rules) <= FLAG_BYTES => None,
            Operation::AllReduce if is_small || self.rules.parallel => Some(self.bytes),
            Operation::ReduceScatter if is_small => Some(self.rules.topology.size() * self.bytes),
            _ => None,
        }
    }

    /// Where its kernel may have flags that lie on data and hold the plain number, which with graphs
    /// is an ordinary integer.
    pub(crate) fn plain_flags_on_data(self) -> Option<Range<usize>> {
        let topology = self.rules.topology;
        let data = match self.operation {
            Operation::AllReduce if topology.is_pcie() => 0,
            Operation::AllToAllStrided if topology.is_a3() && self.bytes > MIB => 0,
            _ => self.data_before_flags()?,
        };
        Some(0..data + FLAG_BYTES)
    }

    /// Whether its kernel may have flags between those of a kernel that compares 32 bits. Such a
    /// kernel fills the gaps from its cores' local memory, which any earlier kernel may have written.
    pub(crate) fn has_flags_in_gaps(self) -> bool {
        let is_in_gap = |data: usize| data < FLAG_BYTES && !data.is_multiple_of(FLAG_STEP);
        self.rules.topology.is_a3() && self.data_before_flags().is_some_and(is_in_gap)
    }

    /// Where its kernel may leave data on the flags of another.
    pub(crate) fn data_on_flags(self) -> Option<Range<usize>> {
        let end = end_of_flags(self.rules);
        let range = if self.compares_32_bits() {
            FAR_DATA..end
        } else if self.bytes >= LARGE_ALL_REDUCE {
            0..end
        } else {
            // At most a part for each rank, and as much for results.
            0..end.min(NEAR_DATA + 2 * self.rules.topology.size() * self.bytes)
        };
        (!range.is_empty()).then_some(range)
    }
}

/// The end of the group's flags that may lie on data, without those at 100 MiB. It is 0 if there are
/// none.
fn end_of_flags(rules: &Rules) -> usize {
    let (size, a3) = (rules.topology.size(), rules.topology.is_a3());
    // The most data that a small all-reduce or reduce-scatter has before its flags.
    let data = match size {
        9.. if !a3 => return 0,
        _ if rules.parallel => STAGING_BYTES,
        2 => 0,
        4 | 8 | 9.. if a3 => LARGE_ALL_REDUCE,
        _ => size * LARGE_ALL_REDUCE,
    };
    data + FLAG_BYTES
}
