//! The hardware as LCCL sees it, and how many cores its kernels take there.

use std::ptr;

use cann_sys::LcalType;
use hccl::{Error, ErrorKind, Result};

use crate::{Lccl, raw::RawComm};
use acl::internal::prelude::*;

// The bits of LCCL's `extraFlag`.
const ASCEND_910B2C: u32 = 1 << 1;
const A3: u32 = 1 << 2;
const DETERMINISTIC: u32 = 1 << 3;
const QUANTIZED: u32 = 1 << 4;
const PCIE: u32 = 1 << 9;
const OVER_40_CORES: u32 = 1 << 16;

/// The length of LCCL's arrays of ranks.
pub(crate) const MAX_RANKS: usize = 128;

/// The chips, links and options by which LCCL chooses its kernels. Get [a group's](Lccl::topology),
/// or build one to pass to [`Lccl::block_count`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Topology {
    size: usize,
    local_size: usize,
    flags: u32,
}

impl Topology {
    /// `size` Atlas A2 chips of 40 vector cores, linked by HCCS in one host.
    pub fn new(size: usize) -> Self {
        Self {
            size,
            local_size: size,
            flags: 0,
        }
    }

    /// The number of ranks in each host.
    #[must_use]
    pub fn with_local_size(mut self, size: usize) -> Self {
        self.local_size = size;
        self
    }

    /// Whether the chips are Atlas A3.
    #[must_use]
    pub fn with_a3(self, on: bool) -> Self {
        self.with(A3, on)
    }

    /// Whether the chips are Ascend 910B2C, of which a host has 16.
    #[must_use]
    pub fn with_910b2c(self, on: bool) -> Self {
        self.with(ASCEND_910B2C, on)
    }

    /// Whether each chip has more than 40 vector cores.
    #[must_use]
    pub fn with_over_40_cores(self, on: bool) -> Self {
        self.with(OVER_40_CORES, on)
    }

    /// Whether the chips are linked by PCIe.
    #[must_use]
    pub fn with_pcie(self, on: bool) -> Self {
        self.with(PCIE, on)
    }

    /// Whether all-reduce sums in a fixed order, as `LCCL_DETERMINISTIC=1` makes it.
    #[must_use]
    pub fn with_deterministic(self, on: bool) -> Self {
        self.with(DETERMINISTIC, on)
    }

    /// Whether the chips are linked by PCIe.
    pub fn is_pcie(&self) -> bool {
        self.flags & PCIE != 0
    }

    /// Whether all-reduce sums in a fixed order.
    pub fn is_deterministic(&self) -> bool {
        self.flags & DETERMINISTIC != 0
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub(crate) fn is_a3(&self) -> bool {
        self.flags & A3 != 0
    }

    #[inline]
    pub(crate) fn has_over_40_cores(&self) -> bool {
        self.flags & OVER_40_CORES != 0
    }

    fn with(mut self, flag: u32, on: bool) -> Self {
        if on {
            self.flags |= flag;
        } else {
            self.flags &= !flag;
        }
        self
    }

    /// A communicator's rank and topology, as LCCL has them.
    ///
    /// # Safety
    /// The communicator must be valid, and in no other call.
    pub(crate) unsafe fn of(raw: RawComm) -> Result<(usize, Self)> {
        let mut arguments = ptr::null_mut();
        // SAFETY: the caller vouches for the communicator. The result points into it, at a struct
        // that starts with five 32-bit fields.
        let [rank, _local_rank, size, local_size, flags] = unsafe {
            lcal!(
                raw.library,
                LcalGetCommArgsHost(raw.as_ptr(), &mut arguments)
            )?;
            arguments.cast::<[u32; 5]>().read()
        };
        let topology = Self {
            size: size as usize,
            local_size: local_size as usize,
            flags: flags & !QUANTIZED,
        };
        Ok((rank as usize, topology))
    }

    /// Calls `GetBlockNum`, which gives 0 for a kernel that it cannot launch.
    ///
    /// # Safety
    /// The communicator must be valid.
    pub(crate) unsafe fn blocks(self, raw: RawComm, kernel: Kernel, bytes: i64) -> Result<u32> {
        let flags = self
            .with(QUANTIZED, kernel == Kernel::QuantizedAllReduce)
            .flags;
        let size = self.size as u32;
        let local_size = self.local_size as i32;
        let count = symbol!(raw.library, LcclGetBlockNum)?;
        // SAFETY: the caller vouches for the communicator, and the method only reads it.
        unsafe {
            raw.with_object(|this| Ok(count(this, kernel.to_c(), size, bytes, local_size, flags)))
        }
    }
}

/// A kind of kernel that [`Lccl::block_count`] knows. Those after `AllToAll` have a count, but the
/// `Lccl` class launches none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "LcalType")]
pub enum Kernel {
    /// Of [`Lccl::all_reduce`].
    AllReduce,
    /// Of [`Lccl::all_reduce_quantized`].
    QuantizedAllReduce,
    /// Of [`Lccl::reduce_scatter`].
    ReduceScatter,
    /// Of [`Lccl::all_gather`].
    AllGather,
    /// Of [`Lccl::broadcast`].
    Broadcast,
    /// Of [`Lccl::all_to_all`] and [`Lccl::all_to_all_strided`].
    AllToAll,
    /// A reduction within one device.
    LocalReduce,
    /// A send.
    Send,
    /// A receive.
    Recv,
    /// An all-to-all by a matrix of counts.
    AllToAllVc,
    /// A gather.
    Gather,
    /// A bandwidth test.
    Bandwidth,
}

impl Kernel {
    fn to_c(self) -> LcalType {
        match self {
            Self::AllReduce | Self::QuantizedAllReduce => LcalType::LCAL_TYPE_ALL_REDUCE,
            Self::ReduceScatter => LcalType::LCAL_TYPE_REDUCE_SCATTER,
            Self::AllGather => LcalType::LCAL_TYPE_ALL_GATHER,
            Self::Broadcast => LcalType::LCAL_TYPE_BROADCAST,
            Self::AllToAll => LcalType::LCAL_TYPE_ALL2ALL,
            Self::LocalReduce => LcalType::LCAL_TYPE_LOCAL_REDUCE,
            Self::Send => LcalType::LCAL_TYPE_SEND,
            Self::Recv => LcalType::LCAL_TYPE_RECV,
            Self::AllToAllVc => LcalType::LCAL_TYPE_ALL2ALL_V_C,
            Self::Gather => LcalType::LCAL_TYPE_GATHER,
            Self::Bandwidth => LcalType::LCAL_TYPE_BANDWIDTH,
        }
    }
}

impl Lccl {
    /// What LCCL found when the group started.
    #[doc(alias = "LcalGetCommArgsHost")]
    pub fn topology(&self) -> Topology {
        self.rules.topology
    }

    /// The cores that LCCL would launch for `kernel` on `topology`. They busy-wait for the peers,
    /// so other kernels cannot use them meanwhile.
    ///
    /// `bytes` is the size of `send`, or of `recv` for a reduce-scatter. A group with
    /// [graphs](crate::Config::with_graphs) counts pairs of vector cores.
    ///
    /// # Errors
    /// `Unsupported` if LCCL could not launch the kernel from this thread, and `InvalidInput` if
    /// `bytes` or the topology is out of range.
    ///
    /// # Examples
    /// ```
    /// use lccl::Kernel;
    ///
    /// let cores = lccl::spawn(4, |lccl| {
    ///     lccl.block_count(Kernel::AllReduce, 1024, lccl.topology())
    /// })?;
    /// assert_eq!(cores[0], 4);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "GetBlockNum")]
    pub fn block_count(&self, kernel: Kernel, bytes: usize, topology: Topology) -> Result<usize> {
        self.state.method("block_count", || {
            let Topology {
                size, local_size, ..
            } = topology;
            let fits = size <= MAX_RANKS && (1..=size).contains(&local_size);
            // LCCL multiplies the bytes by 8, which must not overflow.
            let most = 1 << 56;
            if !fits || bytes > most {
                return Err(Error::invalid(format!(
                    "{bytes} bytes on {size} ranks, {local_size} to a host, are out of range; \
                     LCCL counts for 1 to {MAX_RANKS} ranks and up to {most} bytes"
                )));
            }
            // SAFETY: the communicator lives as long as `self`.
            let ask = || unsafe { topology.blocks(self.raw, kernel, bytes as i64) };
            match self.device().with_context(ask)? {
                0 => Err(Error::new(
                    ErrorKind::Unsupported,
                    "LCCL cannot launch this kernel: it needs more cores than this thread may use \
                     or, with graphs, an odd number of them; use HCCL",
                )),
                blocks => Ok(blocks as usize),
            }
        })
    }
}
