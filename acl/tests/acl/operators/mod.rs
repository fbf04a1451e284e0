//! Operators, their stand-ins, and updates of graphs.

mod launches;
mod reference;
mod stand_ins;
mod tensors;
mod updates;

use acl::{
    DataType, Error, Result, Runtime,
    operator::{Scalar, Tensor, TensorMut},
};

acl::operators! {
    // SAFETY: these are the signatures in cann/opapi.h, and no tensor holds indices.
    unsafe extern "aclnn" {
        fn matmul(a: Tensor, b: Tensor, out: TensorMut, cube_math_type: i8) = "aclnnMatmul";
        fn add(a: Tensor, b: Tensor, alpha: Scalar, out: TensorMut) = "aclnnAdd";
        fn cast(input: Tensor, to: DataType, out: TensorMut) = "aclnnCast";
        fn copy(to: TensorMut, from: Tensor) = "aclnnInplaceCopy";
        fn zero(target: TensorMut) = "aclnnInplaceZero";
    }
}

const MIB: usize = 1 << 20;

/// The descriptors and executors that exist in the process.
fn descriptors() -> Result<u64> {
    let count_them = Runtime::get()?.api().hcclMockCountDescriptors.unwrap();
    let mut count = u64::MAX;
    // SAFETY: `count` is valid for a write.
    Error::check_acl("hcclMockCountDescriptors", unsafe {
        count_them(&mut count)
    })?;
    Ok(count)
}
