//! The device memory that a rank allocates when it starts, so that no operation has to.

use acl::internal::prelude::*;
use hccl::{Device, Element, Result, Runtime, SharedBuffer, internal::RankInfo};

use crate::{clearing, rules, workarounds};

/// A communicator's work runs serially, so all its operations can use the same memory.
pub(crate) struct Scratch {
    /// The buffers of a barrier's all-gather: one element to send, then one for each rank. With
    /// 8 bytes a rank, it needs no workaround on older releases.
    pub(crate) barrier: SharedBuffer<i64>,
    /// For [`workarounds`]. It starts as zeros.
    pub(crate) workspace: SharedBuffer<u8>,
    /// For [`clearing`]. It is no operand, so the communicator's handle keeps it too.
    pub(crate) zeros: SharedBuffer<u8>,
}

impl Scratch {
    pub(crate) fn new(info: RankInfo) -> Result<Self> {
        let RankInfo { device, size, .. } = info;
        let has_old_kernels = rules::has_old_kernels(Runtime::get()?);
        Ok(Self {
            barrier: zeros(device, size + 1)?,
            workspace: zeros(device, workarounds::workspace_len(size, has_old_kernels))?,
            zeros: zeros(device, clearing::zeros_len(size))?,
        })
    }
}

fn zeros<T: Element>(device: Device, len: usize) -> Result<SharedBuffer<T>> {
    let buffer = device.alloc(len)?.into_shared();
    let api = device.api();
    let bytes = buffer.byte_len();
    // SAFETY: the buffer is new, and holds `bytes`.
    let clear = || unsafe { acl::call!(api, aclrtMemset(buffer.as_raw(), bytes, 0, bytes)) };
    device.with_context(clear)?;
    Ok(buffer)
}
