//! aclnn operators, and updates of a graph.

use hccl::{
    DataType, DeviceBuffer, Error, ErrorKind, Result, Stream, f16,
    operator::{Scalar, Tensor, TensorMut},
};

use super::{Case, expect};

pub const CASES: &[Case] = &[
    Case::on_ranks("operators/matmul", |_, stream| {
        if_installed(product(stream))
    }),
    Case::on_ranks("operators/strided", |_, stream| {
        if_installed(strided(stream))
    }),
    Case::on_ranks("operators/graph-update", |_, stream| {
        if_installed(update(stream))
    }),
];

hccl::operators! {
    // SAFETY: these are the signatures in cann/opapi.h, and no tensor holds indices.
    unsafe extern "aclnn" {
        fn matmul(a: Tensor, b: Tensor, out: TensorMut, cube_math_type: i8) = "aclnnMatmul";
        fn add(a: Tensor, b: Tensor, alpha: Scalar, out: TensorMut) = "aclnnAdd";
        fn cast(input: Tensor, to: DataType, out: TensorMut) = "aclnnCast";
        fn copy(to: TensorMut, from: Tensor) = "aclnnInplaceCopy";
        fn zero(target: TensorMut) = "aclnnInplaceZero";
    }
}

/// The operator package is optional.
fn if_installed(outcome: Result<()>) -> Result<()> {
    outcome.map_err(|error| match error.kind() {
        ErrorKind::Unavailable => Error::new(ErrorKind::Unsupported, error.to_string()),
        _ => error,
    })
}

/// In f16, which every chip multiplies.
fn product(stream: &Stream) -> Result<()> {
    let x = stream.upload(&[1, 2, 3, 4, 5, 6].map(|it: u8| f16::from(it)))?;
    let mut short = stream.alloc::<f16>(4)?;
    let mut long = stream.alloc::<f32>(4)?;
    let x = Tensor::new(&x, &[2, 3])?;
    matmul(
        stream,
        x,
        x.transpose(0, 1)?,
        TensorMut::new(&mut short, &[2, 2])?,
        0,
    )?;
    let out = TensorMut::new(&mut long, &[4])?;
    cast(stream, Tensor::new(&short, &[4])?, DataType::F32, out)?;
    expect(
        "the product",
        &stream.download(&long)?,
        [14.0, 32.0, 32.0, 77.0],
    )
}

/// The views start at addresses that are not aligned.
fn strided(stream: &Stream) -> Result<()> {
    let x = stream.upload(&[1, 2, 3])?;
    let mut y = stream.upload(&[9; 8])?;
    let mut rest = y.slice_mut(1..)?;
    let rows = TensorMut::strided(&mut rest, &[2, 2], &[3, 1])?;
    copy(stream, rows, Tensor::new(&x.slice(1..)?, &[2])?)?;
    zero(
        stream,
        TensorMut::strided(&mut y.slice_mut(3..)?, &[2], &[3])?,
    )?;
    expect("the rows", &stream.download(&y)?, [9, 2, 3, 0, 2, 3, 0, 9])
}

fn update(stream: &Stream) -> Result<()> {
    let x = stream.upload(&[1f32, 2.0])?;
    let mut y = stream.zeros::<f32>(2)?;
    let scale = |stream: &Stream, alpha: f32, y: &mut DeviceBuffer<f32>| {
        let x = Tensor::new(&x, &[2])?;
        add(stream, x, x, alpha.into(), TensorMut::new(y, &[2])?)
    };
    // The kernel is loaded at first use, which is best done outside a capture.
    scale(stream, 2.0, &mut y)?;
    expect("the sum", &stream.download(&y)?, [3.0, 6.0])?;
    let mut groups = Vec::new();
    let graph = stream.capture(|stream| {
        groups.push(stream.task_group(|stream| scale(stream, 2.0, &mut y))?);
        Ok(())
    })?;
    for alpha in [3.0, 4.0] {
        graph.update(stream, &groups[0], |stream| scale(stream, alpha, &mut y))?;
        graph.replay(stream)?;
        let expected = [1.0 + alpha, 2.0 + 2.0 * alpha];
        expect("the updated sum", &stream.download(&y)?, expected)?;
    }
    Ok(())
}
