//! The operators that give every element one value.

use cann_sys::*;

use super::{
    descriptors::{scalar, tensor},
    element::{Number, Type},
    executor::Plan,
    invalid, movement,
    tensor::Tensor,
};
use crate::{entry::Bind, error::Result};

pub(super) fn install(api: &mut Api) {
    api.aclnnInplaceZeroGetWorkspaceSize(|target: *mut aclTensor, bytes, executor| {
        let target = tensor("selfRef", target)?;
        let e8m0 = Type::Float8(aclDataType::ACL_FLOAT8_E8M0);
        let lacks = [Type::U32, Type::U64, e8m0].contains(&target.data_type);
        target.data_type.require("selfRef", !lacks)?;
        fill("aclnnInplaceZero", target, Number::Integer(0)).finish(bytes, executor)
    });
    api.aclnnInplaceOneGetWorkspaceSize(|target, bytes, executor| {
        fill("aclnnInplaceOne", usual(target)?, Number::Integer(1)).finish(bytes, executor)
    });
    api.aclnnInplaceFillScalarGetWorkspaceSize(|target: *mut aclTensor, value, bytes, executor| {
        let value = scalar("value", value)?.value;
        fill("aclnnInplaceFillScalar", usual(target)?, value).finish(bytes, executor)
    });
    api.aclnnInplaceFillTensorGetWorkspaceSize(|target: *mut aclTensor, value, bytes, executor| {
        fill_from(usual(target)?, tensor("value", value)?)?.finish(bytes, executor)
    });
}

fn usual(target: *const aclTensor) -> Result<Tensor> {
    let target = tensor("selfRef", target)?;
    target.require("selfRef", Type::is_usual)?;
    Ok(target)
}

fn fill(call: &'static str, target: Tensor, value: Number) -> Plan {
    let element = target.data_type.pack([value]);
    let len = target.len();
    Plan {
        call,
        variant: "",
        inputs: Vec::new(),
        output: target,
        compute: Box::new(move |_| element.repeat(len)),
    }
}

fn fill_from(target: Tensor, value: Tensor) -> Result<Plan> {
    value.require("value", Type::is_usual)?;
    if !matches!(value.shape[..], [] | [1]) {
        let message = format!("value has the shape {:?}; pass one element", value.shape);
        return Err(invalid(message));
    }
    let convert = movement::conversion(value.data_type, target.data_type)?;
    let len = target.len();
    Ok(Plan {
        call: "aclnnInplaceFillTensor",
        variant: "",
        inputs: vec![value],
        output: target,
        compute: Box::new(move |inputs| convert(inputs).repeat(len)),
    })
}
