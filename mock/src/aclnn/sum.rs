//! ReduceSum.

use cann_sys::*;

use super::{
    descriptors::{integers, tensor},
    element::{Number, Type},
    executor::Plan,
    invalid,
    tensor::Tensor,
};
use crate::{entry::Bind, error::Result};

pub(super) fn install(api: &mut Api) {
    api.aclnnReduceSumGetWorkspaceSize(
        |input, dims, keeps_axes, data_type, out: *mut aclTensor, bytes, executor| {
            let input = tensor("self", input)?;
            let dims = integers("dims", dims)?;
            let out = tensor("out", out)?;
            out.require_type("out", "dtype", Type::from_c(data_type)?)?;
            sum(input, &dims, keeps_axes, out)?.finish(bytes, executor)
        },
    );
}

/// No `dims` stand for all. Each element is converted to the type of `out` first.
fn sum(input: Tensor, dims: &[i64], keeps_axes: bool, out: Tensor) -> Result<Plan> {
    input.require("self", Type::is_usual)?;
    out.require("out", Type::is_usual)?;
    let mut named = Vec::new();
    for &dim in dims {
        let axis = input.axis(dim)?;
        if named.contains(&axis) {
            return Err(invalid(format!("dims names axis {axis} twice")));
        }
        named.push(axis);
    }
    let is_summed = |axis: &usize| named.is_empty() || named.contains(axis);
    let axes = 0..input.shape.len();
    let kept = axes.clone().filter(|axis| keeps_axes || !is_summed(axis));
    let result_len = |axis| {
        if is_summed(&axis) {
            1
        } else {
            input.shape[axis]
        }
    };
    let shape: Vec<_> = kept.map(result_len).collect();
    out.require_shape("out", &shape)?;

    // With the summed axes last, the terms of each sum are neighbours.
    let mut order: Vec<_> = axes.collect();
    order.sort_by_key(is_summed);
    let reordered = Tensor {
        shape: order.iter().map(|&axis| input.shape[axis]).collect(),
        strides: order.iter().map(|&axis| input.strides[axis]).collect(),
        ..input
    };
    let from = reordered.data_type;
    let to = out.data_type;
    let sums = out.len();
    let terms = reordered.len().checked_div(sums).unwrap_or(0);
    let compute = move |inputs: Vec<Vec<u8>>| {
        let mut values = from.unpack(&inputs[0]).map(|value| to.round(value));
        to.pack((0..sums).map(|_| {
            let terms = values.by_ref().take(terms);
            if to.is_float() {
                Number::Float(terms.fold(0.0, |sum, term| sum + term.float()))
            } else {
                Number::Integer(terms.map(Number::integer).sum())
            }
        }))
    };
    Ok(Plan {
        call: "aclnnReduceSum",
        variant: "",
        inputs: vec![reordered],
        output: out,
        compute: Box::new(compute),
    })
}
