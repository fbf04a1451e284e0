//! The limits of LCCL's kernels, as read from their source. The library checks few of them.

use cann_sys::HcclDataType;
use hccl::{Chip, DataType, Error, ErrorKind, ReduceOp, Result, Runtime};
use hccl_records::Operation;

use crate::{Topology, topology::MAX_RANKS};
use acl::internal::prelude::*;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
/// What one call can use of the staging buffer, whatever `Config::with_buffer_mb` says.
pub(crate) const STAGING_BYTES: usize = 100 * MIB;
/// Most kernels keep the ranks' addresses in an array of this length.
pub(crate) const MAX_KERNEL_RANKS: usize = 8;
/// From this many bytes on, all-reduce runs its pipelined kernels.
pub(crate) const LARGE_ALL_REDUCE: usize = 2 * MIB;
/// The strided kernel copies one rank's part of a row through the core's local memory in one step,
/// so that part must stay below this. ATB counts each element as at least four bytes.
const BURST_BYTES: usize = 90 * KIB;
/// Above this many bytes, Atlas A3 runs all-reduce kernels that work on pairs of ranks.
pub(crate) const PAIRED_ALL_REDUCE: usize = 32 * MIB;
/// Above this many bytes a rank, 4 or 8 Atlas A3 ranks run a reduce-scatter on a ring.
pub(crate) const RING_SCATTER: usize = 256 * KIB;
/// The cores among which the all-gather of more than 8 Atlas A3 ranks divides a rank's bytes.
const RING_GATHER_CORES: usize = 8;
/// How much of one rank's part the all-to-all of up to 8 Atlas A3 ranks moves in a step.
const ALL_TO_ALL_SLICE: usize = 25 * MIB;
/// The reduce-scatter of more than 8 ranks adds up to 2.5 Mi to its count, in an `int`.
const MAX_SCATTER_COUNT: usize = (1 << 31) - 4 * MIB;

fn unsupported<T>(why: impl std::fmt::Display) -> Result<T> {
    let message = format!("{why}; use HCCL, whose `Comm` takes the same calls");
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// Refuses a group that LCCL would start, but has no kernels for.
pub(crate) fn check_group(runtime: &Runtime, size: usize) -> Result<()> {
    let soc = runtime.soc_name().unwrap_or("this chip");
    let (fits, sizes) = match runtime.chip() {
        Some(Chip::A3) => (
            size <= 16 && size.is_multiple_of(2),
            "1 to 8, 10, 12, 14 or 16",
        ),
        Some(Chip::A2) if soc == "Ascend910B2C" => (size == 16, "1 to 8, or 16"),
        Some(Chip::A2) => (false, "1 to 8"),
        Some(chip) => {
            return unsupported(format!(
                "LCCL is unsupported on {chip}: it has kernels for Atlas A2 and A3, not for {soc}"
            ));
        }
        // On a chip that this version does not know, LCCL decides. But it must not see more than
        // its maximum, because its destructor indexes an array by rank even after a refusal.
        None => (size <= MAX_RANKS, "1 to 128"),
    };
    if size <= MAX_KERNEL_RANKS || fits {
        Ok(())
    } else {
        unsupported(format!("LCCL takes {sizes} ranks on {soc}, not {size}"))
    }
}

/// Whether LCCL may lack the fixes of ATB 8.5. ATB does not tell its version, so this goes by the
/// CANN release that it is installed with.
pub(crate) fn has_old_kernels(runtime: &Runtime) -> bool {
    let mut numbers = runtime.release().unwrap_or_default().split('.');
    let mut next = || numbers.next()?.parse::<u32>().ok();
    match (next(), next()) {
        (Some(major), Some(minor)) => (major, minor) < (8, 5),
        _ => true,
    }
}

/// The rules of one group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub(crate) topology: Topology,
    /// Whether calls may be captured.
    pub(crate) graphs: bool,
    /// Whether `LCCL_PARALLEL` is on.
    pub(crate) parallel: bool,
    /// See [`has_old_kernels`].
    pub(crate) has_old_kernels: bool,
}

/// The kernel that serves a plain all-to-all.
pub(crate) enum AllToAllKernel {
    Plain,
    /// The plain call with one element more in its count. That selects another kernel, which
    /// leaves the remainder alone.
    PlainWithRemainder,
    /// The strided kernel, with the whole buffer as one row.
    Strided,
}

/// The C type of a reduction, if LCCL has a kernel for it.
#[inline]
pub(crate) fn reduction_type(data_type: DataType, op: ReduceOp) -> Result<HcclDataType> {
    use DataType::{Bf16, F16, F32, I8, I16, I32};
    if !matches!(op, ReduceOp::Sum | ReduceOp::Max | ReduceOp::Min) {
        return unsupported(format!("LCCL reduces by sum, max and min, not by {op}"));
    }
    match data_type {
        I8 | I16 | I32 | F16 | Bf16 | F32 => Ok(data_type.to_c()),
        _ => unsupported(format!(
            "LCCL reduces i8, i16, i32, f16, bf16 and f32, not {data_type}"
        )),
    }
}

/// The C type of a call that only copies. Unsigned types have no kernel, so any type of the same
/// width is used.
#[inline]
pub(crate) fn copy_type(data_type: DataType) -> HcclDataType {
    use DataType::{Bf16, F16, F32, I8, I16, I32, I64};
    let same_width = match (data_type, data_type.size()) {
        (F16 | Bf16 | F32, _) => data_type,
        (_, 1) => I8,
        (_, 2) => I16,
        (_, 4) => I32,
        _ => I64,
    };
    same_width.to_c()
}

impl Rules {
    #[inline]
    fn size(&self) -> usize {
        self.topology.size()
    }

    /// Applies to every operation. `bytes` is its count times the size of an element.
    #[inline]
    pub(crate) fn check_call_size(&self, bytes: usize) -> Result<()> {
        if self.parallel && self.size() > 1 && bytes >= STAGING_BYTES {
            return unsupported(format!(
                "with LCCL_PARALLEL, a call must stay below 100 MiB, and this has {bytes} bytes"
            ));
        }
        Ok(())
    }

    /// Whether the operation's kernel may compare only the upper half of a flag with the number of
    /// its call, or a shifted number with flags that lie on the data of smaller calls. Small f16,
    /// bytes and pairs of token ids can look like a low number there.
    pub(crate) fn needs_high_number(&self, operation: Operation, bytes: usize) -> bool {
        let a3 = self.topology.is_a3();
        let is_wide = a3 && self.size() > MAX_KERNEL_RANKS;
        let is_large = bytes >= LARGE_ALL_REDUCE;
        match operation {
            Operation::AllReduce => is_large || self.topology.is_deterministic(),
            Operation::ReduceScatter => is_large || is_wide || a3 && bytes > RING_SCATTER,
            Operation::AllGather | Operation::Barrier => is_large || is_wide,
            Operation::AllToAll => a3,
            _ => false,
        }
    }

    /// Refuses an operation that reads every peer's memory, where that is not mapped. Each of 16
    /// Ascend 910B2C maps only the cards of its own board, and one card of the other board.
    #[inline]
    fn check_peers_mapped(&self, what: &str) -> Result<()> {
        if self.size() > MAX_KERNEL_RANKS && !self.topology.is_a3() {
            return unsupported(format!(
                "LCCL's {what} takes at most {MAX_KERNEL_RANKS} ranks on Atlas A2"
            ));
        }
        Ok(())
    }

    /// For `count` elements of output.
    #[inline]
    pub(crate) fn check_reduce_scatter(&self, count: usize) -> Result<()> {
        self.check_peers_mapped("reduce-scatter")?;
        if self.size() > MAX_KERNEL_RANKS && count > MAX_SCATTER_COUNT {
            return unsupported(format!(
                "on more than {MAX_KERNEL_RANKS} ranks, LCCL's reduce-scatter gives each at most \
                 {MAX_SCATTER_COUNT} elements, not {count}"
            ));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_in_place(&self, bytes: usize) -> Result<()> {
        if self.size() > 1 && (bytes >= LARGE_ALL_REDUCE || self.topology.is_deterministic()) {
            let message = format!(
                "LCCL is known to all-reduce in place only below 2 MiB and without \
                 LCCL_DETERMINISTIC, and this is {bytes} bytes; use `all_reduce` with two buffers"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    /// The old kernel for two Atlas A3 ranks starts to write its output before all of the input has
    /// been sent.
    #[inline]
    pub(crate) fn in_place_needs_copy(&self) -> bool {
        self.has_old_kernels && self.size() == 2 && self.topology.is_a3()
    }

    /// The most bytes for one all-reduce call. In a larger one, the last of an odd number of Atlas
    /// A3 ranks would use the memory of a partner that does not exist. `LCCL_DETERMINISTIC` and
    /// `LCCL_PARALLEL` select other kernels.
    #[inline]
    pub(crate) fn max_all_reduce_bytes(&self) -> usize {
        let has_unpaired_rank = self.size() > 1 && !self.size().is_multiple_of(2);
        let uses_pairs =
            self.topology.is_a3() && !self.topology.is_deterministic() && !self.parallel;
        if has_unpaired_rank && uses_pairs {
            PAIRED_ALL_REDUCE
        } else {
            usize::MAX
        }
    }

    /// Whether LCCL's all-gather works for `send_bytes` from each rank.
    #[inline]
    pub(crate) fn has_all_gather_kernel(&self, send_bytes: usize) -> bool {
        if self.size() <= MAX_KERNEL_RANKS || !self.topology.is_a3() {
            return true;
        }
        // `LCCL_PARALLEL` selects a kernel for 8 ranks. In the old form of the other kernel, a core
        // that gets no bytes waits for ever.
        let has_idle_core = self.has_old_kernels && send_bytes < RING_GATHER_CORES;
        !self.parallel && !has_idle_core
    }

    #[inline]
    pub(crate) fn check_all_gather(&self, recv_bytes: usize) -> Result<()> {
        if self.parallel && self.size() > 1 && recv_bytes > STAGING_BYTES {
            return unsupported(format!(
                "with LCCL_PARALLEL, an all-gather overruns above 100 MiB of output, and this has \
                 {recv_bytes} bytes"
            ));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_broadcast(&self) -> Result<()> {
        match self.size() {
            ..=MAX_KERNEL_RANKS => Ok(()),
            size => unsupported(format!(
                "LCCL broadcasts to at most {MAX_KERNEL_RANKS} ranks, not {size}"
            )),
        }
    }

    /// For `count` elements in all, of `width` bytes each.
    #[inline]
    pub(crate) fn all_to_all_kernel(&self, count: usize, width: usize) -> Result<AllToAllKernel> {
        self.check_even_ranks()?;
        if self.topology.is_a3() && self.all_to_all_races(count * width) {
            return Ok(AllToAllKernel::PlainWithRemainder);
        }
        if self.size() == 1 || self.topology.is_a3() || count == 0 {
            return Ok(AllToAllKernel::Plain);
        }
        // Only with a single row does the strided kernel give the result of the plain one.
        let why =
            "on Atlas A2, LCCL's plain all-to-all writes nothing, so it runs as one strided row";
        self.check_strided(count, count, width)
            .map_err(|error| error.with_hint(why))?;
        Ok(AllToAllKernel::Strided)
    }

    /// The kernel for multiples of 64 bytes a rank sends to one pair of ranks after another,
    /// through two slots in turn. After an odd number of slices, it overwrites the last one before
    /// that has been read. A single slice is waited for.
    #[inline]
    fn all_to_all_races(&self, bytes: usize) -> bool {
        let size = self.size();
        let slices = (bytes / size).div_ceil(ALL_TO_ALL_SLICE);
        let has_kernel = matches!(size, 4 | 6 | 8) && bytes.is_multiple_of(64 * size);
        has_kernel && slices > 1 && !slices.is_multiple_of(2)
    }

    /// For `count` elements in whole rows of `stride`, which the ranks share evenly.
    pub(crate) fn check_strided(&self, count: usize, stride: usize, width: usize) -> Result<()> {
        let size = self.size();
        let bytes = count * width;
        self.check_even_ranks()?;
        if size == 1 {
            return Ok(());
        }
        if size > MAX_KERNEL_RANKS {
            return unsupported(format!(
                "LCCL's strided all-to-all takes at most {MAX_KERNEL_RANKS} ranks, not {size}"
            ));
        }
        let burst = stride / size;
        let limit = BURST_BYTES / width.max(4);
        if burst >= limit {
            return unsupported(format!(
                "LCCL's strided all-to-all takes fewer than {limit} elements of a row for each \
                 rank, not {burst}"
            ));
        }
        if bytes > STAGING_BYTES {
            return unsupported(format!(
                "LCCL's strided all-to-all overruns above 100 MiB, and this has {bytes} bytes"
            ));
        }
        // The cores of each rank share the rows, and the last core must not start past the end.
        // That always holds for two cores a rank, but for these sizes A3 launches 32 in all.
        if self.topology.is_a3() && bytes > MIB && bytes.is_multiple_of(64 * size) {
            let rows = count / stride;
            let cores = 32 / size;
            if cores * size != 32 || rows.div_ceil(cores) * (cores - 1) > rows {
                return unsupported(format!(
                    "above 1 MiB on Atlas A3, LCCL's strided all-to-all overruns unless its 32 \
                     cores can share the rows, and they cannot for {rows} rows on {size} ranks; \
                     send at most 1 MiB at a time, or a multiple of 16 rows on 2, 4 or 8 ranks"
                ));
            }
        }
        Ok(())
    }

    #[inline]
    fn check_even_ranks(&self) -> Result<()> {
        match self.size() {
            size if size == 1 || size.is_multiple_of(2) => Ok(()),
            size => unsupported(format!(
                "LCCL's all-to-all takes one rank or an even number, not {size}"
            )),
        }
    }

    /// Whether the group can quantize at all.
    pub(crate) fn check_quantization(&self) -> Result<()> {
        let why = if self.topology.is_pcie() {
            "over PCIe, LCCL ignores quantization and writes i8"
        } else if self.graphs {
            "LCCL's switch to quantization resets the call counter of a group with graphs"
        } else {
            return self.check_peers_mapped("quantized all-reduce");
        };
        let message = format!("{why}; convert to f16 first, and use `all_reduce`");
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The buffers of such a call would take 20 GiB on each rank.
    #[test]
    fn a_reduce_scatter_whose_count_would_overflow_is_refused() {
        let rules = |size| Rules {
            topology: Topology::new(size).with_a3(true),
            graphs: false,
            parallel: false,
            has_old_kernels: false,
        };
        assert!(rules(8).check_reduce_scatter(1 << 31).is_ok());
        assert!(rules(10).check_reduce_scatter(2044 * MIB).is_ok());
        let refusal = rules(10).check_reduce_scatter(2044 * MIB + 1);
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Unsupported);
    }
}
