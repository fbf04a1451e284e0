//! How many cores LCCL launches.

use cann_sys::LcalType;

use super::{LcclCommunicator, MIB, PARALLEL, flag::*};
use crate::{platform::Release, settings::settings};

const KIB: u64 = 1 << 10;

/// The arguments of `GetBlockNum`.
#[derive(Clone, Copy)]
pub(super) struct KernelLaunch {
    pub(super) kind: LcalType,
    pub(super) ranks: u32,
    pub(super) bytes: u64,
    pub(super) local_ranks: u32,
    pub(super) flags: u32,
}

impl KernelLaunch {
    /// The vector cores that the kernel takes.
    #[inline]
    pub(super) fn cores(self) -> u32 {
        // No product below can then overflow, whatever C passes.
        let n = self.ranks.min(1 << 24);
        let s = self.bytes;
        let has = |flag| self.flags & flag != 0;
        let a3 = has(A3);
        let even = n.is_multiple_of(2);
        let doubled_if = |large: bool| if large { 2 * n } else { n };
        let base = doubled_if(n == 2 || s >= 2 * MIB);
        match self.kind {
            LcalType::LCAL_TYPE_ALL_REDUCE => match () {
                _ if has(PCIE) => 2 * n,
                _ if has(QUANTIZED) => doubled_if(s > 512 * KIB),
                _ if has(ASCEND_910B2C) && n > 8 && s < 2 * MIB => n,
                _ if has(ASCEND_910B2C) && n > 8 => 3 * (n / 2) + 2,
                _ if has(DETERMINISTIC) && a3 => {
                    let fits = n <= 16 && s <= 32 * MIB && (has(OVER_40_CORES) || 3 * n <= 40);
                    if !even || n == 2 || fits { 3 * n } else { 34 }
                }
                _ if has(DETERMINISTIC) && s < MIB => 2 * n,
                _ if has(DETERMINISTIC) => 3 * n,
                _ if *PARALLEL => n,
                _ if a3 && s > 32 * MIB && !even => 3 * n,
                _ if a3 && s > 32 * MIB && n != 2 => 34,
                _ => base,
            },
            LcalType::LCAL_TYPE_REDUCE_SCATTER => match n {
                4 | 8 if a3 && s > 256 * KIB && s <= 4 * MIB => 36,
                9.. if a3 && even && s <= MIB => n,
                9.. if a3 && even => 34,
                _ => base,
            },
            LcalType::LCAL_TYPE_ALL_GATHER => match n {
                16 if has(ASCEND_910B2C) => 10,
                _ if has(PCIE) => 2 * n,
                _ if *PARALLEL => n,
                3.. if a3 && even && (s > 32 * MIB || n > 8) => 32,
                _ => base,
            },
            LcalType::LCAL_TYPE_BROADCAST => n,
            LcalType::LCAL_TYPE_ALL2ALL => match n {
                ..=8 if a3 && s > MIB && s.is_multiple_of(64 * u64::from(n)) => 32,
                17.. if a3 => 32,
                _ => 2 * n,
            },
            LcalType::LCAL_TYPE_LOCAL_REDUCE => (s / (190 * KIB) + 1).min(8) as u32,
            LcalType::LCAL_TYPE_SEND | LcalType::LCAL_TYPE_RECV => {
                self.local_ranks.saturating_mul(if s > MIB { 2 } else { 1 })
            }
            LcalType::LCAL_TYPE_ALL2ALL_V_C | LcalType::LCAL_TYPE_BANDWIDTH => 32,
            LcalType::LCAL_TYPE_GATHER => 4,
            _ => 16,
        }
    }
}

/// Whether the configured chip has 48 vector cores, and not 40.
pub(super) fn has_over_40_cores() -> bool {
    let models = ["910B1", "910B2", "910_938", "910_939"];
    models.iter().any(|model| settings().soc.contains(model))
}

impl LcclCommunicator {
    /// `GetBlockNum`: 0 for a kernel that cannot be launched.
    #[inline]
    pub(super) fn blocks(&self, launch: KernelLaunch) -> u32 {
        let cores = launch.cores();
        let limit = if self.has(OVER_40_CORES) { 48 } else { 40 };
        if cores > limit && settings().release >= Release::V8_5 {
            0
        } else if !self.auto_magic {
            cores
        } else if cores.is_multiple_of(2) {
            cores / 2
        } else {
            0
        }
    }
}
