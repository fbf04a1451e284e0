//! What differs between chips and between releases.

mod cores;
mod release;
mod symbols;

use std::ops::RangeInclusive;

use cann_sys::{HcclDataType, HcclReduceOp};

pub(crate) use cores::Cores;
pub(crate) use release::Release;

use crate::engine::{Call, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chip {
    /// The first-generation 910.
    A1,
    A2,
    A3,
    P310,
    A950,
    /// A future chip. It has the types of the 950, and none of its special cases.
    Unknown,
}

impl Chip {
    pub(crate) fn parse(soc: &str) -> Result<Self, String> {
        let is_word = |model: &str| {
            !model.is_empty() && model.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match soc.strip_prefix("Ascend").unwrap_or_default() {
            "910" | "910A" | "910B" | "910ProA" | "910ProB" | "910PremiumA" => Ok(Self::A1),
            model if model.starts_with("910B") => Ok(Self::A2),
            model if model.starts_with("910_93") => Ok(Self::A3),
            model if model.starts_with("310P") => Ok(Self::P310),
            model if model.starts_with("950") => Ok(Self::A950),
            // A name close to a known one is more likely a typing mistake than a new chip.
            model if is_word(model) && !["910", "310"].iter().any(|old| model.starts_with(old)) => {
                Ok(Self::Unknown)
            }
            _ => Err(
                "name a chip, such as Ascend910B3, Ascend910_9391, Ascend310P3 or Ascend950".into(),
            ),
        }
    }

    /// How many streams a device has, the default one included.
    pub(crate) fn streams(self) -> u32 {
        match self {
            Self::A1 => 2048,
            Self::P310 => 1024,
            Self::A2 | Self::A3 | Self::A950 | Self::Unknown => 1984,
        }
    }

    /// How many recordings of events can be queued on a device.
    pub(crate) fn event_ids(self) -> u32 {
        match self {
            Self::A1 | Self::P310 => 1023,
            _ => 65_536,
        }
    }

    /// The code with which the device gives up a wait for a peer.
    pub(crate) fn peer_timeout_code(self) -> i32 {
        match self {
            Self::A2 | Self::A3 => cann_sys::ACL_ERROR_RT_FFTS_PLUS_TIMEOUT,
            _ => cann_sys::ACL_ERROR_RT_TASK_TIMEOUT,
        }
    }

    /// Whether the manual gives it `aclrtStreamAbort`.
    pub(crate) fn aborts_streams(self) -> bool {
        !matches!(self, Self::A1 | Self::P310)
    }

    /// The bytes of memory that the mock gives a device.
    pub(crate) fn memory(self) -> usize {
        64 << 30
    }

    /// Whether HCCL has this call, of this type and with this operation.
    #[inline]
    pub(crate) fn takes(self, call: &Call) -> bool {
        use HcclDataType as T;
        let kind = call.kind;
        let data_type = call.data_type;
        let is = |types: &[T]| types.contains(&data_type);
        let bf16 = T::HCCL_DATA_TYPE_BFP16;
        let int64 = T::HCCL_DATA_TYPE_INT64;
        let int16 = T::HCCL_DATA_TYPE_INT16;
        let sum = call.op == HcclReduceOp::HCCL_REDUCE_SUM;
        let prod = call.op == HcclReduceOp::HCCL_REDUCE_PROD;
        let moves = data_type.0 <= bf16.0;
        if !kind.reduces() {
            let gathers = matches!(
                kind,
                Kind::AllGather | Kind::AllGatherV | Kind::AlltoAll | Kind::AlltoAllV
            );
            return match self {
                Self::P310 => moves && gathers && data_type != bf16,
                Self::A950 | Self::Unknown => data_type != T::HCCL_DATA_TYPE_INT128,
                _ => moves,
            };
        }
        let usual = data_type.0 <= int64.0 || data_type == bf16;
        let has_op = call.op.0 <= HcclReduceOp::HCCL_REDUCE_MIN.0 && !(prod && is(&[int16, bf16]));
        has_op
            && match (self, kind) {
                (Self::P310, Kind::Reduce) => false,
                (Self::P310, Kind::ReduceScatterV) => {
                    sum && is(&[int16, T::HCCL_DATA_TYPE_FP16, T::HCCL_DATA_TYPE_FP32])
                }
                (Self::P310, _) => usual && !is(&[int64, bf16]) && (sum || data_type != int16),
                (Self::A950 | Self::Unknown, Kind::ReduceScatterV) => usual,
                (Self::A950 | Self::Unknown, _) => {
                    usual || is(&[T::HCCL_DATA_TYPE_UINT64, T::HCCL_DATA_TYPE_FP64])
                }
                (Self::A3, Kind::ReduceScatterV) => usual && !prod,
                (_, Kind::ReduceScatterV) => usual && !prod && data_type != int64,
                _ => usual,
            }
    }

    /// Whether the call can span the servers that the ranks are on.
    #[inline]
    pub(crate) fn spans(self, kind: Kind, topology: &Topology) -> bool {
        self != Self::A3
            || !matches!(kind, Kind::AllGatherV | Kind::ReduceScatterV)
            || topology.is_one_server()
    }

    /// The seconds that an execution timeout can be, and the step to which they are rounded down.
    pub(crate) fn execution_timeouts(self) -> (RangeInclusive<u64>, u64) {
        match self {
            Self::A1 | Self::P310 => (1..=17340, 68),
            _ => (0..=i32::MAX as u64, 1),
        }
    }

    /// What `aclrtMalloc` takes for a request of `bytes`.
    pub(crate) fn padded(self, bytes: usize) -> Option<usize> {
        let guard = if self == Self::A950 { 0 } else { 32 };
        bytes.checked_next_multiple_of(32)?.checked_add(guard)
    }
}

/// Where a communicator's ranks are.
pub(crate) struct Topology {
    /// By rank, a number that names its server.
    pub(crate) servers: Vec<u32>,
    /// By rank, if a rank table names them.
    pub(crate) super_pods: Vec<String>,
}

impl Topology {
    pub(crate) fn one_server(size: u32) -> Self {
        Self {
            servers: vec![0; size as usize],
            super_pods: Vec::new(),
        }
    }

    pub(crate) fn is_one_server(&self) -> bool {
        self.servers.iter().all(|&server| server == self.servers[0])
    }

    /// The ranks on the server of `rank`, in ascending order.
    pub(crate) fn beside(&self, rank: u32) -> Vec<u32> {
        let is_beside = |&other: &u32| self.servers[other as usize] == self.servers[rank as usize];
        (0..self.servers.len() as u32).filter(is_beside).collect()
    }
}
