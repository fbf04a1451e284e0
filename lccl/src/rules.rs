//! What LCCL's kernels really do, as read from their source. The library itself checks little of
//! it.

use cann_sys::HcclDataType;
use hccl::{Chip, DataType, Error, ErrorKind, ReduceOp, Result, Runtime};

use crate::{Topology, topology::MAX_RANKS};
use acl::internal::prelude::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// One half of the staging buffer. It does not grow with the buffer.
const STAGING: usize = 100 * MIB;
/// The peers that most kernels have room for.
const PEERS: usize = 8;
/// From here on, all-reduce runs its pipelined kernels.
const LARGE_ALL_REDUCE: usize = 2 * MIB;
/// A piece of a strided row passes through the core's own memory whole, and must stay below this.
/// ATB reckons at least four bytes to the element.
const BURST_BYTES: usize = 90 * KIB;
const ONE_RANK_QUANTIZED: usize = 512 * KIB;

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
        // On a chip that this version does not know, LCCL decides. But its destructor indexes by
        // the rank, even after it has refused the group.
        None => (size <= MAX_RANKS, "1 to 128"),
    };
    if size <= PEERS || fits {
        Ok(())
    } else {
        unsupported(format!("LCCL takes {sizes} ranks on {soc}, not {size}"))
    }
}

/// The rules of one group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub(crate) topology: Topology,
    pub(crate) graphs: bool,
    pub(crate) parallel: bool,
}

/// The kernel that serves a plain all-to-all.
pub(crate) enum Exchange {
    Plain,
    /// The strided one, on a single row.
    OneRow,
}

/// The type to give a reduction.
#[inline]
pub(crate) fn reduced_as(data_type: DataType, op: ReduceOp) -> Result<HcclDataType> {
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

/// The type to give a call that only moves elements: one of the same width that has a kernel.
#[inline]
pub(crate) fn moved_as(data_type: DataType) -> HcclDataType {
    use DataType::{Bf16, F16, F32, I8, I16, I32, I64};
    let stand_in = match (data_type, data_type.size()) {
        (F16 | Bf16 | F32, _) => data_type,
        (_, 1) => I8,
        (_, 2) => I16,
        (_, 4) => I32,
        _ => I64,
    };
    stand_in.to_c()
}

impl Rules {
    #[inline]
    fn size(&self) -> usize {
        self.topology.size()
    }

    /// For every call whose count stands for `bytes`.
    #[inline]
    pub(crate) fn any(&self, bytes: usize) -> Result<()> {
        if self.parallel && self.size() > 1 && bytes >= STAGING {
            return unsupported(format!(
                "with LCCL_PARALLEL, a call must stay below 100 MiB, and this has {bytes} bytes"
            ));
        }
        Ok(())
    }

    /// Of 16 Ascend 910B2C, each maps only the eight of its own board and one of the other.
    #[inline]
    pub(crate) fn every_peer_is_mapped(&self, what: &str) -> Result<()> {
        if self.size() > PEERS && !self.topology.is_a3() {
            return unsupported(format!(
                "LCCL's {what} takes at most {PEERS} ranks on Atlas A2"
            ));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn in_place(&self, bytes: usize) -> Result<()> {
        if self.size() > 1 && (bytes >= LARGE_ALL_REDUCE || self.topology.is_deterministic()) {
            let message = format!(
                "LCCL is known to all-reduce in place only below 2 MiB and without \
                 LCCL_DETERMINISTIC, and this is {bytes} bytes; use `all_reduce` with two buffers"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn all_gather(&self, recv_bytes: usize) -> Result<()> {
        if self.parallel && self.size() > 1 && recv_bytes > STAGING {
            return unsupported(format!(
                "with LCCL_PARALLEL, an all-gather overruns above 100 MiB of output, and this has \
                 {recv_bytes} bytes"
            ));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn broadcast(&self) -> Result<()> {
        match self.size() {
            ..=PEERS => Ok(()),
            size => unsupported(format!(
                "LCCL broadcasts to at most {PEERS} ranks, not {size}"
            )),
        }
    }

    /// For `count` elements in all, of `width` bytes each.
    #[inline]
    pub(crate) fn all_to_all(&self, count: usize, width: usize) -> Result<Exchange> {
        self.even()?;
        if self.size() == 1 || self.topology.is_a3() || count == 0 {
            return Ok(Exchange::Plain);
        }
        // With a second row, the strided form would deal the elements out differently.
        let why =
            "on Atlas A2, LCCL's plain all-to-all writes nothing, so it runs as one strided row";
        self.strided(count, count, width)
            .map_err(|error| error.with_hint(why))?;
        Ok(Exchange::OneRow)
    }

    /// For `count` elements in whole rows of `stride`, which the ranks share evenly.
    pub(crate) fn strided(&self, count: usize, stride: usize, width: usize) -> Result<()> {
        let size = self.size();
        let bytes = count * width;
        self.even()?;
        if size == 1 {
            return Ok(());
        }
        if size > PEERS {
            return unsupported(format!(
                "LCCL's strided all-to-all takes at most {PEERS} ranks, not {size}"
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
        if bytes > STAGING {
            return unsupported(format!(
                "LCCL's strided all-to-all overruns above 100 MiB, and this has {bytes} bytes"
            ));
        }
        // Two cores serve each rank, which suits any number of rows, except where A3 launches 32.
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
    fn even(&self) -> Result<()> {
        match self.size() {
            size if size == 1 || size.is_multiple_of(2) => Ok(()),
            size => unsupported(format!(
                "LCCL's all-to-all takes one rank or an even number, not {size}"
            )),
        }
    }

    /// Whether the group can quantize at all.
    pub(crate) fn quantizes(&self) -> Result<()> {
        let why = if self.topology.is_pcie() {
            "over PCIe, LCCL ignores quantization and writes i8"
        } else if self.graphs {
            "LCCL's switch to quantization resets the call counter of a group with graphs"
        } else {
            return self.every_peer_is_mapped("quantized all-reduce");
        };
        let message = format!("{why}; convert to f16 first, and use `all_reduce`");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    pub(crate) fn quantized(&self, count: usize) -> Result<()> {
        let limit = match self.size() {
            1 => ONE_RANK_QUANTIZED,
            _ => return Ok(()),
        };
        if count > limit {
            let message = format!(
                "with one rank, LCCL drops the scale and offset above {limit} elements, and this \
                 has {count}; use several calls"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }
}
