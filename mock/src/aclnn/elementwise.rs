//! Add, Cast, InplaceCopy and InplaceZero.

use cann_sys::*;

use super::{
    descriptors::{scalar, tensor},
    element::{Number, Type},
    executor::{Compute, Plan},
    invalid,
    tensor::{Tensor, broadcast},
};
use crate::{entry::Bind, error::Result};

const MOST_AXES: usize = 8;

pub(super) fn install(api: &mut Api) {
    api.aclnnAddGetWorkspaceSize(|a, b, alpha, out: *mut aclTensor, bytes, executor| {
        let alpha = scalar("alpha", alpha)?;
        add(
            tensor("self", a)?,
            tensor("other", b)?,
            alpha,
            tensor("out", out)?,
        )?
        .finish(bytes, executor)
    });
    api.aclnnCastGetWorkspaceSize(|input, to, out: *mut aclTensor, bytes, executor| {
        cast(
            tensor("self", input)?,
            Type::from_c(to)?,
            tensor("out", out)?,
        )?
        .finish(bytes, executor)
    });
    api.aclnnInplaceCopyGetWorkspaceSize(|to: *mut aclTensor, from, bytes, executor| {
        copy(tensor("selfRef", to)?, tensor("src", from)?)?.finish(bytes, executor)
    });
    api.aclnnInplaceZeroGetWorkspaceSize(|target: *mut aclTensor, bytes, executor| {
        zero(tensor("selfRef", target)?)?.finish(bytes, executor)
    });
}

fn add(a: Tensor, b: Tensor, (alpha_type, alpha): (Type, Number), out: Tensor) -> Result<Plan> {
    for (name, tensor) in [("self", &a), ("other", &b), ("out", &out)] {
        let data_type = tensor.data_type;
        let lacks = matches!(
            data_type,
            Type::U16 | Type::U32 | Type::U64 | Type::Float8(_)
        );
        data_type.require(name, !lacks)?;
        tensor.require_rank(name, MOST_AXES)?;
    }
    let common = a.data_type.promote(b.data_type);
    if alpha_type.is_float() && !common.is_float() {
        return Err(invalid(format!(
            "alpha is a float, and the sum is of type {common:?}"
        )));
    }
    let [a_type, b_type, out_type] = [&a, &b, &out].map(|tensor| tensor.data_type);
    if !common.converts_to(out_type) {
        return Err(invalid(format!(
            "out is of type {out_type:?}, and the sum of {common:?}"
        )));
    }
    out.require_shape("out", &broadcast(&a.shape, &b.shape)?)?;
    let sum = move |(&a, &b): (&u64, &u64)| {
        let a = common.round(a_type.decode(a));
        let b = common.round(b_type.decode(b));
        let sum = if common.is_float() {
            Number::Float(a.float() + alpha.float() * b.float())
        } else {
            Number::Integer(
                a.integer()
                    .wrapping_add(alpha.integer().wrapping_mul(b.integer())),
            )
        };
        out_type.encode(common.round(sum))
    };
    Ok(Plan {
        call: "aclnnAdd",
        // With an alpha of 1, the vendor leaves out the multiplication.
        variant: if alpha.float() == 1.0 {
            " with alpha 1"
        } else {
            ""
        },
        inputs: vec![a.stretched(&out.shape), b.stretched(&out.shape)],
        output: out,
        compute: Box::new(move |inputs| inputs[0].iter().zip(&inputs[1]).map(sum).collect()),
    })
}

fn convert(from: Type, to: Type) -> Result<Compute> {
    if from == to {
        return Ok(Box::new(|inputs| inputs[0].clone()));
    }
    if matches!(from, Type::Float8(_)) || matches!(to, Type::Float8(_)) {
        return Err(invalid(
            "the mock converts no 8-bit floats; register a stand-in",
        ));
    }
    let convert = move |&bits: &u64| to.encode(from.decode(bits));
    Ok(Box::new(move |inputs| {
        inputs[0].iter().map(convert).collect()
    }))
}

fn cast(input: Tensor, to: Type, out: Tensor) -> Result<Plan> {
    input.data_type.require("self", true)?;
    to.require("dtype", true)?;
    input.require_rank("self", MOST_AXES)?;
    out.require_shape("out", &input.shape)?;
    if out.data_type != to {
        let found = out.data_type;
        return Err(invalid(format!(
            "out is of type {found:?}, and dtype is {to:?}"
        )));
    }
    Ok(Plan {
        call: "aclnnCast",
        variant: "",
        compute: convert(input.data_type, to)?,
        inputs: vec![input],
        output: out,
    })
}

fn copy(to: Tensor, from: Tensor) -> Result<Plan> {
    for (name, tensor) in [("selfRef", &to), ("src", &from)] {
        tensor.data_type.require(name, true)?;
        tensor.require_rank(name, MOST_AXES)?;
    }
    to.require_shape("selfRef", &broadcast(&to.shape, &from.shape)?)?;
    Ok(Plan {
        call: "aclnnInplaceCopy",
        variant: "",
        compute: convert(from.data_type, to.data_type)?,
        inputs: vec![from.stretched(&to.shape)],
        output: to,
    })
}

fn zero(target: Tensor) -> Result<Plan> {
    let lacked = [
        Type::U32,
        Type::U64,
        Type::Float8(aclDataType::ACL_FLOAT8_E8M0),
    ];
    let data_type = target.data_type;
    data_type.require("selfRef", !lacked.contains(&data_type))?;
    let len = target.len();
    Ok(Plan {
        call: "aclnnInplaceZero",
        variant: "",
        inputs: Vec::new(),
        output: target,
        compute: Box::new(move |_| vec![0; len]),
    })
}
