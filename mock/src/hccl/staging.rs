//! The two staging buffers that HCCL allocates at a communicator's first call.
//!
//! Only hardware mode counts them, so that in the default mode parallel tests do not take each
//! other's device memory.

use std::ptr;

use cann_sys::HcclResult;
use once_cell::sync::OnceCell;

use crate::{engine::Comm, error::Result, memory::heap, settings::as_hardware};

/// Their address, once they exist.
#[derive(Default)]
pub(super) struct StagingBuffers(OnceCell<usize>);

impl StagingBuffers {
    #[inline]
    pub(super) fn require(&self, comm: &Comm) -> Result {
        let Some(options) = comm.options.connect else {
            return Ok(());
        };
        if !as_hardware() || comm.size == 1 {
            return Ok(());
        }
        let bytes = (2 * options.buffer_mb as usize) << 20;
        let allocate = || {
            let address = heap().and_then(|it| it.reserve_unfilled(comm.options.device, bytes));
            address.map(|address| address.addr())
        };
        let allocated = self.0.get_or_try_init(allocate).map(drop);
        allocated.map_err(|fail| fail.into_hccl(HcclResult::HCCL_E_OOM))
    }
}

impl Drop for StagingBuffers {
    fn drop(&mut self) {
        if let Some(&address) = self.0.get() {
            let _ = heap().and_then(|it| it.free(ptr::without_provenance_mut(address), false));
        }
    }
}
