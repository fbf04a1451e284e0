//! aclnn: descriptors, and a few operators that compute real results.

mod descriptors;
mod element;
mod elementwise;
mod executor;
mod matmul;
mod tensor;

use cann_sys::{ACLNN_ERR_PARAM_INVALID, Api};

use crate::{
    entry::{Bind, Out},
    error::Fail,
};

pub(crate) fn install(api: &mut Api) {
    descriptors::install(api);
    elementwise::install(api);
    executor::install(api);
    matmul::install(api);
    api.hcclMockCountDescriptors(|count: Out<u64>| {
        count.put((descriptors::count() + executor::count()) as u64)
    });
}

/// An argument that an operator refuses.
fn invalid(message: impl Into<String>) -> Fail {
    Fail::new(ACLNN_ERR_PARAM_INVALID, message)
}
