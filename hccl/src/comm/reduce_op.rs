//! The operators of a reduction.

use std::{fmt, str::FromStr};

use cann_sys::HcclReduceOp;
use hccl_records::Reduction;

use crate::Error;
use acl::internal::prelude::*;

/// How a reduction combines the ranks' elements. HCCL has no average: divide the sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "HcclReduceOp")]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their product.
    Prod,
    /// The greatest.
    Max,
    /// The least.
    Min,
}

impl ReduceOp {
    /// Every operator that this version knows.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min];

    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Prod => "prod",
            Self::Max => "max",
            Self::Min => "min",
        }
    }
}

/// What `lccl` needs of an operator.
pub trait ReduceOpExt {
    /// HCCL's number for it.
    fn to_c(self) -> HcclReduceOp;

    /// The same, for the recorder.
    fn to_record(self) -> Reduction;
}

impl ReduceOpExt for ReduceOp {
    #[inline]
    fn to_record(self) -> Reduction {
        match self {
            Self::Sum => Reduction::Sum,
            Self::Prod => Reduction::Prod,
            Self::Max => Reduction::Max,
            Self::Min => Reduction::Min,
        }
    }

    #[inline]
    fn to_c(self) -> HcclReduceOp {
        match self {
            Self::Sum => HcclReduceOp::HCCL_REDUCE_SUM,
            Self::Prod => HcclReduceOp::HCCL_REDUCE_PROD,
            Self::Max => HcclReduceOp::HCCL_REDUCE_MAX,
            Self::Min => HcclReduceOp::HCCL_REDUCE_MIN,
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for ReduceOp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = |op: &Self| op.name().eq_ignore_ascii_case(text.trim());
        Self::ALL.iter().copied().find(named).ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is no reduction; use sum, prod, max or min"
            ))
        })
    }
}
