//! The type in which the vendor computes an arithmetic operator. It is not always PyTorch's.

use super::{
    element::{Scalar, Type},
    has_950_rules,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    None,
    TowardsZero,
    Down,
}

fn is_half(data_type: Type) -> bool {
    matches!(data_type, Type::F16 | Type::Bf16)
}

/// On the 950, a scalar changes the type only if it is of a higher kind than the tensor.
fn by_kind(tensor: Type, scalar: Type) -> Type {
    match (tensor, scalar.is_float()) {
        _ if tensor.is_float() => tensor,
        (_, true) => Type::F32,
        (Type::Bool, false) => scalar,
        _ => tensor,
    }
}

/// For the sum or the product of a tensor and `other`. `scalars` are all that the operator takes.
pub(super) fn with_scalar(tensor: Type, other: Type, scalars: &[Scalar], out: Type) -> Type {
    if has_950_rules() {
        let common = by_kind(tensor, other);
        let is_exact = |it: &Scalar| common.round(it.value).float() == it.value.float();
        let widens = is_half(common) && !scalars.iter().all(is_exact);
        return if widens { Type::F32 } else { common };
    }
    if tensor.is_float() {
        tensor
    } else if other == Type::F64 && out == Type::F32 {
        Type::F32
    } else if other.is_float() || tensor == Type::Bool {
        tensor.promote(other)
    } else {
        tensor
    }
}

/// For the product of a tensor and a scalar, which is never rounded to bf16.
pub(super) fn for_scaling(tensor: Type, other: Scalar, out: Type) -> Type {
    match with_scalar(tensor, other.data_type, &[other], out) {
        Type::Bf16 => Type::F32,
        common => common,
    }
}

/// The type in which to divide, given the one that the operands have in `common`.
pub(super) fn for_quotient(common: Type, rounding: Rounding) -> Type {
    match (rounding, common) {
        (_, Type::Bool) | (Rounding::TowardsZero, Type::F64) => Type::F32,
        (Rounding::Down, _) => common,
        (Rounding::TowardsZero, _) if has_950_rules() => common,
        _ if common.is_float() => common,
        _ => Type::F32,
    }
}

/// What a tensor and the scalar that divides it have in common.
pub(super) fn with_divisor(tensor: Type, other: Type, rounding: Rounding) -> Type {
    let keeps_precision = match tensor {
        Type::Bf16 => other.is_float(),
        Type::F16 => other == Type::F32 || (other.is_float() && has_950_rules()),
        _ => false,
    };
    match rounding {
        Rounding::None if keeps_precision => Type::F32,
        Rounding::Down if !has_950_rules() => tensor.promote(other),
        _ => by_kind(tensor, other),
    }
}
