//! aclnn: descriptors, and a few operators that compute real results.

mod arithmetic;
mod descriptors;
mod element;
mod executor;
mod fill;
mod matmul;
mod movement;
mod promotion;
mod sum;
mod tensor;

use cann_sys::{ACLNN_ERR_PARAM_INVALID, Api};

use crate::{
    entry::{Bind, Out},
    error::Fail,
    platform::Chip,
    settings::settings,
};

pub(crate) fn install(api: &mut Api) {
    arithmetic::install(api);
    descriptors::install(api);
    executor::install(api);
    fill::install(api);
    matmul::install(api);
    movement::install(api);
    sum::install(api);
    api.hcclMockCountDescriptors(|count: Out<u64>| {
        count.put((descriptors::count() + executor::count()) as u64)
    });
}

/// An argument that an operator refuses.
fn invalid(message: impl Into<String>) -> Fail {
    Fail::new(ACLNN_ERR_PARAM_INVALID, message)
}

/// Whether operators take the types that they take on the 950, and promote them as they do there.
fn has_950_rules() -> bool {
    matches!(settings().chip, Chip::A950 | Chip::Unknown)
}
