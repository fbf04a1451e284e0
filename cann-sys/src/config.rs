//! An `HcclCommConfig` that every release accepts.

use core::ffi::c_char;
use core::mem::offset_of;

use crate::bindings::*;

/// The size and version of CANN 8.1's struct, which ends before `hcclWorldRankID`.
const OLDEST: (usize, u32) = (offset_of!(HcclCommConfig, hcclWorldRankID), 5);
const NEWEST: (usize, u32) = (size_of::<HcclCommConfig>(), HCCL_COMM_CONFIG_VERSION);

/// The lowest capability of a library that cuts a longer struct down to its own size.
const TAKES_NEWEST: u32 = 10;

impl HcclCommConfig {
    /// A config with every option unset, so that the environment decides, for the library whose
    /// `HcclGetCommConfigCapability` returned `capability`.
    ///
    /// An option takes effect if `capability` is above its [`HcclCommConfigCapability`]. Pass each
    /// call a fresh copy: on Ascend 950, `HcclCreateSubCommConfig` writes to it.
    #[doc(alias = "HcclCommConfigInit")]
    pub fn portable(capability: u32) -> Self {
        let (size, version) = if capability < TAKES_NEWEST {
            OLDEST
        } else {
            NEWEST
        };
        let mut header = [0u8; HCCL_COMM_CONFIG_INFO_BYTES as usize];
        header[..8].copy_from_slice(&(size as u64).to_ne_bytes());
        header[8..12].copy_from_slice(&HCCL_COMM_CONFIG_MAGIC_WORD.to_ne_bytes());
        header[12..16].copy_from_slice(&version.to_ne_bytes());
        Self {
            reserved: header.map(|byte| c_char::from_ne_bytes([byte])),
            hcclBufferSize: HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET,
            hcclDeterministic: HCCL_COMM_DETERMINISTIC_CONFIG_NOT_SET,
            hcclRdmaTrafficClass: HCCL_COMM_TRAFFIC_CLASS_CONFIG_NOT_SET,
            hcclRdmaServiceLevel: HCCL_COMM_SERVICE_LEVEL_CONFIG_NOT_SET,
            hcclExecTimeOut: HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET,
            hcclQos: HCCL_COMM_QOS_CONFIG_NOT_SET,
            hcclSymWinMaxMemSizePerRank: HCCL_DEFAULT_SYMMETRIC_MEMORY_STRIDE.into(),
            ..Self::default()
        }
    }
}
