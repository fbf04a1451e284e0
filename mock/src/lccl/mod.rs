//! LCCL's C functions, and the methods of its class `Lcal::Lccl`, on the engine that HCCL uses.
//!
//! They refuse what LCCL refuses, with its codes, which is little. Where LCCL would return success
//! and then hang or write wrong data, the call succeeds here too, and its stream fails and says
//! why.

mod blocks;
mod calls;
mod class;
mod flags;
mod hazards;
mod init;
mod kernels;
mod object;
mod peer_access;

use std::sync::{Arc, LazyLock, atomic::Ordering::Relaxed};

use cann_sys::{Api, LCAL_ERROR_INTERNAL, LCAL_ERROR_PARA_CHECK_FAIL, LcalCommPtr};

use crate::{
    engine::Comm,
    error::{Fail, Result},
};

const MIB: u64 = 1 << 20;
/// One half of the staging buffer, whatever that buffer's size.
const STAGING: u64 = 100 * MIB;

/// The bits of a communicator's `extraFlag`.
mod flag {
    pub(super) const ASCEND_910B2C: u32 = 2;
    pub(super) const A3: u32 = 4;
    pub(super) const DETERMINISTIC: u32 = 8;
    pub(super) const QUANTIZED: u32 = 16;
    pub(super) const PCIE: u32 = 512;
    pub(super) const OVER_40_CORES: u32 = 65536;
}

pub(crate) fn install(api: &mut Api) {
    calls::install(api);
    class::install(api);
    init::install(api);
}

/// What an `LcalCommPtr` stands for.
struct LcclCommunicator {
    /// `None` if `LcalCommInit` made it.
    joined: Option<Joined>,
    object: Arc<object::LcalComm>,
    /// Whether it counts its calls on the device, and launches cores in pairs.
    auto_magic: bool,
}

struct Joined {
    comm: Arc<Comm>,
    /// The addresses of the staging buffer, and of the device's copy of the arguments.
    memory: [usize; 2],
    staging: Arc<flags::Staging>,
    /// Whether it was made with another `auto_magic` than the process's first.
    has_wrong_kernels: bool,
    /// A peer whose memory this rank's kernels cannot reach.
    unreachable_peer: Option<u32>,
}

impl LcclCommunicator {
    #[inline]
    fn get(handle: LcalCommPtr) -> Result<Arc<Self>> {
        let unknown = || {
            internal(format!(
                "{handle:p} is not a communicator, or it was destroyed"
            ))
        };
        object::get(handle).ok_or_else(unknown)
    }

    /// LCCL counts a call even if it then refuses to launch it.
    #[inline]
    fn next_number(&self) -> i64 {
        self.object.counter.fetch_add(1, Relaxed)
    }

    #[inline]
    fn flags(&self) -> u32 {
        self.object.arguments[4].load(Relaxed)
    }

    #[inline]
    fn has(&self, flag: u32) -> bool {
        self.flags() & flag != 0
    }

    #[inline]
    fn rank(&self) -> u32 {
        self.object.arguments[0].load(Relaxed)
    }

    #[inline]
    fn size(&self) -> u32 {
        self.object.arguments[2].load(Relaxed)
    }
}

fn internal(message: impl Into<String>) -> Fail {
    Fail::new(LCAL_ERROR_INTERNAL, message)
}

fn invalid(message: impl Into<String>) -> Fail {
    Fail::new(LCAL_ERROR_PARA_CHECK_FAIL, message)
}

fn is_on(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| ["1", "true"].contains(&&*value))
}

static PARALLEL: LazyLock<bool> = LazyLock::new(|| is_on("LCCL_PARALLEL"));
