//! Sums, products, quotients and comparisons, element by element.

use cann_sys::*;

use super::{
    descriptors::{scalar, tensor},
    element::{Number, Scalar, Type},
    executor::Plan,
    has_950_rules, invalid,
    promotion::{self, Rounding},
    tensor::{Tensor, broadcast},
};
use crate::{entry::Bind, error::Result};

type Input = *const aclTensor;
type Output = *mut aclTensor;

#[derive(Clone, Copy)]
enum Operation {
    /// With the factor of the second operand.
    Add(Scalar),
    Multiply,
    Divide(Rounding),
    Greater,
}

enum Operand {
    Tensor(Tensor),
    Scalar(Scalar),
}

/// The arguments of any of these operators.
struct Operands {
    first: Tensor,
    other: Operand,
    out: Tensor,
}

pub(super) fn install(api: &mut Api) {
    use Operation::*;
    const DIVIDE: Operation = Divide(Rounding::None);

    api.aclnnAddGetWorkspaceSize(|a, b, alpha, out: Output, bytes, executor| {
        let plan = tensors(a, b, out)?.plan("aclnnAdd", add(alpha)?);
        plan?.finish(bytes, executor)
    });
    api.aclnnAddsGetWorkspaceSize(|a, b, alpha, out: Output, bytes, executor| {
        let plan = with_scalar(a, b, out)?.plan("aclnnAdds", add(alpha)?);
        plan?.finish(bytes, executor)
    });
    api.aclnnInplaceAddGetWorkspaceSize(|a, b, alpha, bytes, executor| {
        let plan = tensors(a, b, a)?.plan("aclnnInplaceAdd", add(alpha)?);
        plan?.finish(bytes, executor)
    });
    api.aclnnInplaceAddsGetWorkspaceSize(|a, b, alpha, bytes, executor| {
        let plan = with_scalar(a, b, a)?.plan("aclnnInplaceAdds", add(alpha)?);
        plan?.finish(bytes, executor)
    });

    api.aclnnMulGetWorkspaceSize(|a, b, out: Output, bytes, executor| {
        let plan = tensors(a, b, out)?.plan("aclnnMul", Multiply);
        plan?.finish(bytes, executor)
    });
    api.aclnnMulsGetWorkspaceSize(|a, b, out: Output, bytes, executor| {
        let plan = with_scalar(a, b, out)?.plan("aclnnMuls", Multiply);
        plan?.finish(bytes, executor)
    });
    api.aclnnInplaceMulGetWorkspaceSize(|a: Output, b, bytes, executor| {
        let plan = tensors(a, b, a)?.plan("aclnnInplaceMul", Multiply);
        plan?.finish(bytes, executor)
    });
    api.aclnnInplaceMulsGetWorkspaceSize(|a: Output, b, bytes, executor| {
        let plan = with_scalar(a, b, a)?.plan("aclnnInplaceMuls", Multiply);
        plan?.finish(bytes, executor)
    });

    api.aclnnDivGetWorkspaceSize(|a, b, out: Output, bytes, executor| {
        let plan = tensors(a, b, out)?.plan("aclnnDiv", DIVIDE);
        plan?.finish(bytes, executor)
    });
    api.aclnnDivsGetWorkspaceSize(|a, b, out: Output, bytes, executor| {
        let plan = with_scalar(a, b, out)?.plan("aclnnDivs", DIVIDE);
        plan?.finish(bytes, executor)
    });
    api.aclnnInplaceDivGetWorkspaceSize(|a: Output, b, bytes, executor| {
        let plan = tensors(a, b, a)?.plan("aclnnInplaceDiv", DIVIDE);
        plan?.finish(bytes, executor)
    });
    api.aclnnInplaceDivsGetWorkspaceSize(|a: Output, b, bytes, executor| {
        let plan = with_scalar(a, b, a)?.plan("aclnnInplaceDivs", DIVIDE);
        plan?.finish(bytes, executor)
    });
    api.aclnnInplaceDivModGetWorkspaceSize(|a: Output, b, mode, bytes, executor| {
        let plan = tensors(a, b, a)?.plan("aclnnInplaceDivMod", divide(mode)?);
        plan?.finish(bytes, executor)
    });
    api.aclnnInplaceDivModsGetWorkspaceSize(|a: Output, b, mode, bytes, executor| {
        let plan = with_scalar(a, b, a)?.plan("aclnnInplaceDivMods", divide(mode)?);
        plan?.finish(bytes, executor)
    });

    api.aclnnGtTensorGetWorkspaceSize(|a, b, out: Output, bytes, executor| {
        let plan = tensors(a, b, out)?.plan("aclnnGtTensor", Greater);
        plan?.finish(bytes, executor)
    });
}

fn add(alpha: *const aclScalar) -> Result<Operation> {
    scalar("alpha", alpha).map(Operation::Add)
}

fn divide(mode: i32) -> Result<Operation> {
    Ok(Operation::Divide(match mode {
        0 => Rounding::None,
        1 => Rounding::TowardsZero,
        2 => Rounding::Down,
        _ => return Err(invalid(format!("mode is {mode}; use 0, 1 or 2"))),
    }))
}

fn tensors(first: Input, other: Input, out: Input) -> Result<Operands> {
    Ok(Operands {
        first: tensor("self", first)?,
        other: Operand::Tensor(tensor("other", other)?),
        out: tensor("out", out)?,
    })
}

fn with_scalar(first: Input, other: *const aclScalar, out: Input) -> Result<Operands> {
    Ok(Operands {
        first: tensor("self", first)?,
        other: Operand::Scalar(scalar("other", other)?),
        out: tensor("out", out)?,
    })
}

impl Operation {
    /// Both operands are already of the type `common`.
    fn apply(self, a: Number, b: Number, common: Type) -> Number {
        let (Number::Integer(a), Number::Integer(b)) = (a, b) else {
            return self.apply_to_floats(a.float(), b.float(), common);
        };
        Number::Integer(match self {
            Self::Add(alpha) => a.wrapping_add(alpha.value.integer().wrapping_mul(b)),
            Self::Multiply => a.wrapping_mul(b),
            // The vendor does not say what a division by zero gives.
            Self::Divide(_) if b == 0 => 0,
            Self::Divide(Rounding::Down) => (a * b.signum()).div_euclid(b.abs()),
            Self::Divide(_) => a / b,
            Self::Greater => (a > b).into(),
        })
    }

    fn apply_to_floats(self, a: f64, b: f64, common: Type) -> Number {
        let quotient = || common.round(Number::Float(a / b)).float();
        Number::Float(match self {
            Self::Add(alpha) => a + alpha.value.float() * b,
            Self::Multiply => a * b,
            Self::Divide(Rounding::None) => a / b,
            Self::Divide(Rounding::TowardsZero) => quotient().trunc(),
            Self::Divide(Rounding::Down) => (a / b).floor(),
            Self::Greater => (a > b).into(),
        })
    }

    /// What else than the types decides which kernels the vendor launches.
    fn variant(self) -> &'static str {
        match self {
            // The multiplication is left out.
            Self::Add(alpha) if alpha.value.float() == 1.0 => " with alpha 1",
            Self::Divide(Rounding::TowardsZero) => " towards zero",
            Self::Divide(Rounding::Down) => " downwards",
            _ => "",
        }
    }
}

impl Operands {
    /// The type in which the operation is computed, and the one that must convert to `out`'s.
    fn types(&self, operation: Operation) -> (Type, Type) {
        let first = self.first.data_type;
        let out = self.out.data_type;
        // Only the 950 refuses to put a quotient of integers, or a scaled tensor, into integers.
        let strict = |common, lenient| (common, if has_950_rules() { common } else { lenient });
        match (&self.other, operation) {
            (Operand::Tensor(other), _) => {
                let common = first.promote(other.data_type);
                match operation {
                    Operation::Divide(how) => strict(promotion::for_quotient(common, how), common),
                    Operation::Greater => (common, Type::Bool),
                    _ => (common, common),
                }
            }
            (&Operand::Scalar(other), Operation::Divide(how)) => {
                let common = promotion::with_divisor(first, other.data_type, how);
                strict(promotion::for_quotient(common, how), first)
            }
            (&Operand::Scalar(other), Operation::Add(alpha)) => {
                let common = promotion::with_scalar(first, other.data_type, &[other, alpha], out);
                (common, common)
            }
            (&Operand::Scalar(other), _) => strict(promotion::for_scaling(first, other, out), out),
        }
    }

    fn plan(self, call: &'static str, operation: Operation) -> Result<Plan> {
        let takes = match operation {
            Operation::Greater => |it: Type| !it.is_float8(),
            _ => Type::is_usual,
        };
        self.first.require("self", takes)?;
        let mut shape = self.first.shape.clone();
        if let Operand::Tensor(other) = &self.other {
            other.require("other", takes)?;
            shape = broadcast(&shape, &other.shape)?;
        }
        self.out.require("out", takes)?;
        let (common, result) = self.types(operation);
        if let Operation::Add(alpha) = operation
            && alpha.data_type.is_float()
            && !common.is_float()
        {
            return Err(invalid(format!(
                "alpha is a float, and the sum is of type {common:?}"
            )));
        }
        result.require_converts_to(self.out.data_type)?;
        self.out.require_shape("out", &shape)?;

        let mut inputs = vec![self.first.stretched(&shape)];
        if let Operand::Tensor(other) = &self.other {
            inputs.push(other.stretched(&shape));
        }
        let first_type = self.first.data_type;
        let out_type = self.out.data_type;
        let compute = move |inputs: Vec<Vec<u8>>| {
            let apply =
                |a, b| common.round(operation.apply(common.round(a), common.round(b), common));
            let first = first_type.unpack(&inputs[0]);
            match &self.other {
                Operand::Scalar(other) => out_type.pack(first.map(|a| apply(a, other.value))),
                Operand::Tensor(other) => {
                    let pairs = first.zip(other.data_type.unpack(&inputs[1]));
                    out_type.pack(pairs.map(|(a, b)| apply(a, b)))
                }
            }
        };
        Ok(Plan {
            call,
            variant: operation.variant(),
            inputs,
            output: self.out,
            compute: Box::new(compute),
        })
    }
}
