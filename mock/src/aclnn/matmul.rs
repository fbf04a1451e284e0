//! Matmul, with the shapes of `numpy.matmul`.

use cann_sys::*;

use super::{
    descriptors::tensor,
    element::{Number, Type},
    executor::Plan,
    invalid,
    tensor::{Tensor, broadcast},
};
use crate::{entry::Bind, error::Result, platform::Chip, settings::settings};

const MOST_AXES: usize = 6;

// The values of `cubeMathType`.
const KEEP_TYPE: i8 = 0;
const ALLOW_LOWER_PRECISION: i8 = 1;
const USE_F16: i8 = 2;
const USE_HF32: i8 = 3;

pub(super) fn install(api: &mut Api) {
    api.aclnnMatmulGetWorkspaceSize(|a, b, out: *mut aclTensor, mode, bytes, executor| {
        matmul(
            tensor("self", a)?,
            tensor("mat2", b)?,
            tensor("out", out)?,
            mode,
        )?
        .finish(bytes, executor)
    });
}

/// The type to which the inputs are rounded. HF32 is computed as f32.
fn input_type(common: Type, mode: i8) -> Result<Type> {
    let multiplies_f32 = !matches!(settings().chip, Chip::A1 | Chip::P310);
    match mode {
        KEEP_TYPE | ALLOW_LOWER_PRECISION | USE_F16 | USE_HF32 if common != Type::F32 => Ok(common),
        KEEP_TYPE | ALLOW_LOWER_PRECISION | USE_HF32 if multiplies_f32 => Ok(common),
        ALLOW_LOWER_PRECISION | USE_F16 => Ok(Type::F16),
        _ => Err(invalid(format!(
            "this chip has no cubeMathType {mode} for {common:?}"
        ))),
    }
}

fn matmul(mut a: Tensor, mut b: Tensor, out: Tensor, mode: i8) -> Result<Plan> {
    for (name, tensor) in [("self", &a), ("mat2", &b), ("out", &out)] {
        let takes = matches!(tensor.data_type, Type::F16 | Type::Bf16 | Type::F32);
        tensor.data_type.require(name, takes)?;
        tensor.require_rank(name, MOST_AXES)?;
    }
    let [a_type, b_type, out_type] = [&a, &b, &out].map(|tensor| tensor.data_type);
    let common = a_type.promote(b_type);
    if mode == KEEP_TYPE && common == Type::F32 && out_type != common {
        return Err(invalid(
            "with cubeMathType 0, a product of type F32 needs an out of F32",
        ));
    }
    let rounded = input_type(common, mode)?;
    let mismatch = invalid(format!(
        "the shapes {:?} and {:?} do not multiply",
        a.shape, b.shape
    ));
    // A vector counts as one row or column, which the result lacks.
    let a_is_vector = a.shape.len() == 1;
    let b_is_vector = b.shape.len() == 1;
    if a_is_vector {
        a = a.stretched(&[1, a.shape[0]]);
    }
    if b_is_vector {
        b.shape.push(1);
        b.strides.push(0);
    }
    let (Some((a_batch, &[m, k])), Some((b_batch, &[b_rows, n]))) =
        (a.shape.split_last_chunk(), b.shape.split_last_chunk())
    else {
        return Err(mismatch);
    };
    if k != b_rows {
        return Err(mismatch);
    }
    let batch = broadcast(a_batch, b_batch)?;
    let mut shape = batch.clone();
    shape.extend((!a_is_vector).then_some(m));
    shape.extend((!b_is_vector).then_some(n));
    out.require_shape("out", &shape)?;
    let len = out.len();
    let compute = move |inputs: Vec<Vec<u8>>| {
        let floats = |data_type: Type, elements: &[u8]| -> Vec<f32> {
            let float = |value| rounded.round(value).float() as f32;
            data_type.unpack(elements).map(float).collect()
        };
        let a = floats(a_type, &inputs[0]);
        let b = floats(b_type, &inputs[1]);
        let mut sums = vec![0f32; len];
        for (row, sums) in sums.chunks_mut(n).enumerate() {
            let matrix = b[row / m * k * n..].chunks(n);
            for (factor, b_row) in a[row * k..][..k].iter().zip(matrix) {
                sums.iter_mut()
                    .zip(b_row)
                    .for_each(|(sum, b)| *sum += factor * b);
            }
        }
        let round = |sum: f32| rounded.round(Number::Float(sum.into()));
        out_type.pack(sums.into_iter().map(round))
    };
    let batched = |tensor: &Tensor, matrix: &[usize]| tensor.stretched(&[&batch, matrix].concat());
    Ok(Plan {
        call: "aclnnMatmul",
        variant: "",
        inputs: vec![batched(&a, &[m, k]), batched(&b, &[k, n])],
        output: out,
        compute: Box::new(compute),
    })
}
