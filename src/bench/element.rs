//! Element types and reductions, as the host works them out.

use clap::ValueEnum;
use hccl::{DataType, ReduceOp, bf16, f16};

use super::names::Named;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Reduction {
    Sum,
    #[value(alias = "product")]
    Prod,
    Max,
    Min,
}

impl Named for Reduction {
    const WHAT: &str = "reduction";
}

impl Reduction {
    pub fn apply(self, a: u64, b: u64) -> u64 {
        match self {
            Self::Sum => a + b,
            Self::Prod => a * b,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
        }
    }
}

impl From<Reduction> for ReduceOp {
    fn from(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Sum => Self::Sum,
            Reduction::Prod => Self::Prod,
            Reduction::Max => Self::Max,
            Reduction::Min => Self::Min,
        }
    }
}

/// A bound up to which the type holds every whole number. No chip reduces the types that have none.
pub fn exact_up_to(element: DataType) -> Option<u64> {
    use DataType::*;
    match element {
        I8 | U8 => Some(127),
        Bf16 => Some(256),
        F16 => Some(2048),
        I16 | U16 => Some(32_767),
        I32 | U32 | I64 | U64 | F32 | F64 => Some(1 << 24),
        _ => None,
    }
}

/// Appends `value`, which is within [`exact_up_to`].
pub fn encode(element: DataType, value: u64, bytes: &mut Vec<u8>) {
    match element {
        DataType::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
        DataType::Bf16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
        DataType::F32 => bytes.extend((value as f32).to_le_bytes()),
        DataType::F64 => bytes.extend((value as f64).to_le_bytes()),
        _ => bytes.extend(&value.to_le_bytes()[..element.size()]),
    }
}
