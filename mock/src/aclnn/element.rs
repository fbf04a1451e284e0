//! Element types as values, so that one copy of each operator serves them all.

use cann_sys::aclDataType;
use half::{bf16, f16};

use super::{has_950_rules, invalid};
use crate::{error::Result, platform::Chip, settings::settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Type {
    Bool,
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    /// An 8-bit float. The mock moves these, and does not compute with them.
    Float8(aclDataType),
}

/// The value of an element of any type.
#[derive(Clone, Copy)]
pub(super) enum Number {
    Integer(i128),
    Float(f64),
}

/// The value of an `aclScalar`.
#[derive(Clone, Copy)]
pub(super) struct Scalar {
    pub(super) data_type: Type,
    pub(super) value: Number,
}

impl Number {
    pub(super) fn float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub(super) fn integer(self) -> i128 {
        match self {
            Self::Integer(value) => value,
            Self::Float(value) => value as i128,
        }
    }
}

impl Type {
    pub(super) fn from_c(data_type: aclDataType) -> Result<Self> {
        Ok(match data_type {
            aclDataType::ACL_BOOL => Self::Bool,
            aclDataType::ACL_UINT8 => Self::U8,
            aclDataType::ACL_UINT16 => Self::U16,
            aclDataType::ACL_UINT32 => Self::U32,
            aclDataType::ACL_UINT64 => Self::U64,
            aclDataType::ACL_INT8 => Self::I8,
            aclDataType::ACL_INT16 => Self::I16,
            aclDataType::ACL_INT32 => Self::I32,
            aclDataType::ACL_INT64 => Self::I64,
            aclDataType::ACL_FLOAT16 => Self::F16,
            aclDataType::ACL_BF16 => Self::Bf16,
            aclDataType::ACL_FLOAT => Self::F32,
            aclDataType::ACL_DOUBLE => Self::F64,
            aclDataType(34..=37) => Self::Float8(data_type),
            aclDataType(other) => return Err(invalid(format!("the mock has no type {other}"))),
        })
    }

    pub(super) fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::Float8(_) => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    pub(super) fn is_float(self) -> bool {
        matches!(
            self,
            Self::F16 | Self::Bf16 | Self::F32 | Self::F64 | Self::Float8(_)
        )
    }

    /// Whether it is one of the ten types that nearly every operator takes.
    pub(super) fn is_usual(self) -> bool {
        !matches!(self, Self::U16 | Self::U32 | Self::U64 | Self::Float8(_))
    }

    pub(super) fn is_float8(self) -> bool {
        matches!(self, Self::Float8(_))
    }

    /// Refuses it for the argument `name` unless the operator `takes` it and the chip has it.
    pub(super) fn require(self, name: &str, takes: bool) -> Result {
        let chip = settings().chip;
        let is_on_chip = match self {
            Self::Bf16 => !matches!(chip, Chip::A1 | Chip::P310),
            Self::Float8(_) => has_950_rules(),
            _ => true,
        };
        if takes && is_on_chip {
            return Ok(());
        }
        Err(invalid(format!(
            "{name} is of type {self:?}, which this operator or chip lacks"
        )))
    }

    /// The type in which an operator combines the two.
    pub(super) fn promote(self, other: Self) -> Self {
        let rank = |it: Self| (it.is_float(), it.size(), it != Self::Bool);
        match (self, other) {
            (Self::U8, Self::I8) | (Self::I8, Self::U8) => Self::I16,
            (Self::F16, Self::Bf16) | (Self::Bf16, Self::F16) => Self::F32,
            _ if rank(self) >= rank(other) => self,
            _ => other,
        }
    }

    /// Refuses a result of this type, unless an operator converts it to `out` without being asked.
    pub(super) fn require_converts_to(self, out: Self) -> Result {
        let converts = match out {
            Self::Bool => self == Self::Bool,
            _ => out.is_float() || !self.is_float(),
        };
        if converts {
            return Ok(());
        }
        Err(invalid(format!(
            "out is of type {out:?}, and the result of {self:?}"
        )))
    }

    /// The value of an element whose bytes are the low ones of `bits`.
    fn decode(self, bits: u64) -> Number {
        let unused = 64 - 8 * self.size();
        match self {
            Self::F16 => Number::Float(f16::from_bits(bits as u16).into()),
            Self::Bf16 => Number::Float(bf16::from_bits(bits as u16).into()),
            Self::F32 => Number::Float(f32::from_bits(bits as u32).into()),
            Self::F64 => Number::Float(f64::from_bits(bits)),
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => {
                Number::Integer(((bits << unused).cast_signed() >> unused).into())
            }
            _ => Number::Integer((bits << unused >> unused).into()),
        }
    }

    /// Floats round to the nearest, and integers are cut towards zero and wrap.
    fn encode(self, value: Number) -> u64 {
        match self {
            Self::Bool => (value.float() != 0.0).into(),
            Self::F16 => f16::from_f32(value.float() as f32).to_bits().into(),
            Self::Bf16 => bf16::from_f32(value.float() as f32).to_bits().into(),
            Self::F32 => (value.float() as f32).to_bits().into(),
            Self::F64 => value.float().to_bits(),
            _ => value.integer() as u64,
        }
    }

    /// The nearest value of this type.
    pub(super) fn round(self, value: Number) -> Number {
        self.decode(self.encode(value))
    }

    /// The values of packed elements.
    pub(super) fn unpack(self, bytes: &[u8]) -> impl Iterator<Item = Number> {
        bytes.chunks_exact(self.size()).map(move |element| {
            let mut bits = [0; 8];
            bits[..element.len()].copy_from_slice(element);
            self.decode(u64::from_le_bytes(bits))
        })
    }

    pub(super) fn pack(self, values: impl IntoIterator<Item = Number>) -> Vec<u8> {
        let values = values.into_iter();
        let size = self.size();
        let mut bytes = Vec::with_capacity(values.size_hint().0 * size);
        for value in values {
            bytes.extend_from_slice(&self.encode(value).to_le_bytes()[..size]);
        }
        bytes
    }
}
