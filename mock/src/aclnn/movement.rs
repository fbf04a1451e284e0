//! The operators that move elements, and at most convert them: Cast, InplaceCopy, Cat and
//! ConstantPadNd.

use cann_sys::*;

use super::{
    descriptors::{integers, scalar, tensor, tensors},
    element::{Scalar, Type},
    executor::{Compute, Plan},
    has_950_rules, invalid,
    tensor::{Tensor, broadcast, for_each_run, packed_strides},
};
use crate::{entry::Bind, error::Result};

pub(super) fn install(api: &mut Api) {
    api.aclnnCastGetWorkspaceSize(|input, to, out: *mut aclTensor, bytes, executor| {
        let input = tensor("self", input)?;
        cast(input, Type::from_c(to)?, tensor("out", out)?)?.finish(bytes, executor)
    });
    api.aclnnInplaceCopyGetWorkspaceSize(|to: *mut aclTensor, from, bytes, executor| {
        copy(tensor("selfRef", to)?, tensor("src", from)?)?.finish(bytes, executor)
    });
    api.aclnnCatGetWorkspaceSize(|parts, dim, out: *mut aclTensor, bytes, executor| {
        cat(tensors("tensors", parts)?, dim, tensor("out", out)?)?.finish(bytes, executor)
    });
    api.aclnnConstantPadNdGetWorkspaceSize(
        |input, widths, value, out: *mut aclTensor, bytes, executor| {
            let input = tensor("self", input)?;
            let widths = integers("pad", widths)?;
            pad(input, &widths, scalar("value", value)?, tensor("out", out)?)?
                .finish(bytes, executor)
        },
    );
}

/// Converts the only input.
pub(super) fn conversion(from: Type, to: Type) -> Result<Compute> {
    if from == to {
        return Ok(Box::new(|mut inputs| inputs.swap_remove(0)));
    }
    if from.is_float8() || to.is_float8() {
        return Err(invalid(
            "the mock converts no 8-bit floats; register a stand-in",
        ));
    }
    Ok(Box::new(move |inputs| to.pack(from.unpack(&inputs[0]))))
}

fn cast(input: Tensor, to: Type, out: Tensor) -> Result<Plan> {
    input.require("self", |_| true)?;
    to.require("dtype", true)?;
    out.require_shape("out", &input.shape)?;
    out.require_type("out", "dtype", to)?;
    Ok(Plan {
        call: "aclnnCast",
        variant: "",
        compute: conversion(input.data_type, to)?,
        inputs: vec![input],
        output: out,
    })
}

fn copy(to: Tensor, from: Tensor) -> Result<Plan> {
    to.require("selfRef", |_| true)?;
    from.require("src", |_| true)?;
    to.require_shape("selfRef", &broadcast(&to.shape, &from.shape)?)?;
    Ok(Plan {
        call: "aclnnInplaceCopy",
        variant: "",
        compute: conversion(from.data_type, to.data_type)?,
        inputs: vec![from.stretched(&to.shape)],
        output: to,
    })
}

/// The place of a smaller tensor within a packed output.
struct Window {
    /// The index of its first element in the output.
    start: usize,
    /// Its own lengths, with the output's strides.
    axes: Vec<(usize, usize)>,
    size: usize,
}

impl Window {
    fn new(out: &Tensor, corner: &[usize], shape: &[usize]) -> Self {
        let strides = packed_strides(&out.shape);
        let steps = corner.iter().zip(&strides);
        Self {
            start: steps.map(|(index, stride)| index * stride).sum(),
            axes: shape.iter().copied().zip(strides).collect(),
            size: out.data_type.size(),
        }
    }

    fn write(&self, mut packed: &[u8], out: &mut [u8]) {
        let axes = self.axes.iter().copied();
        for_each_run(axes, self.size, &mut |offset, bytes| {
            let run;
            (run, packed) = packed.split_at(bytes);
            out[self.start * self.size + offset..][..bytes].copy_from_slice(run);
        });
    }
}

fn cat(mut parts: Vec<Tensor>, dim: i64, mut out: Tensor) -> Result<Plan> {
    // An empty vector goes with tensors of any shape. With nothing else, nothing is written.
    parts.retain(|part| part.shape != [0]);
    let mut pieces = Vec::new();
    if let Some(first) = parts.first() {
        let takes = |it: Type| it.is_usual() || has_950_rules();
        out.require("out", takes)?;
        if first.shape.is_empty() {
            return Err(invalid("a tensor with no axes cannot be joined"));
        }
        let axis = first.axis(dim)?;
        let types = parts.iter().map(|part| part.data_type);
        let common = types.fold(first.data_type, Type::promote);
        common.require_converts_to(out.data_type)?;
        let mut shape = first.shape.clone();
        let mut corner = vec![0usize; shape.len()];
        for part in &parts {
            part.require("an item of tensors", takes)?;
            shape[axis] = part.shape.get(axis).copied().unwrap_or_default();
            part.require_shape("an item of tensors", &shape)?;
            if part.format != out.format {
                return Err(invalid("the tensors and out must have one format"));
            }
            let conversions = [
                conversion(part.data_type, common)?,
                conversion(common, out.data_type)?,
            ];
            pieces.push((corner.clone(), conversions));
            corner[axis] = corner[axis].saturating_add(shape[axis]);
        }
        shape[axis] = corner[axis];
        out.require_shape("out", &shape)?;
    } else {
        (out.shape, out.strides) = (vec![0], vec![1]);
    }
    let placed = pieces.into_iter().zip(&parts);
    let pieces: Vec<_> = placed
        .map(|((corner, steps), part)| (Window::new(&out, &corner, &part.shape), steps))
        .collect();
    let bytes = out.packed_bytes();
    let compute = move |inputs: Vec<Vec<u8>>| {
        let mut joined = vec![0; bytes];
        for (input, (window, [promote, convert])) in inputs.into_iter().zip(&pieces) {
            window.write(&convert(vec![promote(vec![input])]), &mut joined);
        }
        joined
    };
    Ok(Plan {
        call: "aclnnCat",
        variant: "",
        inputs: parts,
        output: out,
        compute: Box::new(compute),
    })
}

/// `widths` holds what to add before and after each axis, from the last. A negative one cuts.
fn pad(mut input: Tensor, widths: &[i64], value: Scalar, out: Tensor) -> Result<Plan> {
    input.require("self", |_| true)?;
    out.require_type("out", "that of self", input.data_type)?;
    let rank = input.shape.len();
    let (pairs, []) = widths.as_chunks() else {
        return Err(invalid("pad must hold two widths for each axis"));
    };
    if pairs.len() > rank {
        return Err(invalid(format!("pad is for more than {rank} axes")));
    }
    let cuts = widths.iter().any(|&width| width < 0);
    if input.data_type.is_float8() && (cuts || value.value.float() != 0.0) {
        return Err(invalid("8-bit floats can only be padded, and only with 0"));
    }
    let mut shape = input.shape.clone();
    let mut corner = vec![0; rank];
    for (axis, &[before, after]) in (0..rank).rev().zip(pairs) {
        let cut = |width: i64| width.min(0).unsigned_abs() as usize;
        let added = |width: i64| width.max(0) as usize;
        let kept = input.shape[axis].checked_sub(cut(before).saturating_add(cut(after)));
        let kept = kept.ok_or_else(|| invalid(format!("pad cuts more than axis {axis} has")))?;
        let skipped = cut(before).wrapping_mul(input.strides[axis]);
        input.address = input
            .address
            .wrapping_add(skipped.wrapping_mul(input.data_type.size()));
        input.shape[axis] = kept;
        corner[axis] = added(before);
        shape[axis] = kept.saturating_add(added(before) + added(after));
    }
    out.require_shape("out", &shape)?;
    if shape[rank - pairs.len()..].contains(&0) && widths.iter().any(|&width| width > 0) {
        return Err(invalid("pad widens a tensor, and leaves it empty"));
    }
    let window = Window::new(&out, &corner, &input.shape);
    let element = out.data_type.pack([value.value]);
    let len = out.len();
    let compute = move |inputs: Vec<Vec<u8>>| {
        let mut padded = element.repeat(len);
        window.write(&inputs[0], &mut padded);
        padded
    };
    Ok(Plan {
        call: "aclnnConstantPadNd",
        variant: "",
        inputs: vec![input],
        output: out,
        compute: Box::new(compute),
    })
}
