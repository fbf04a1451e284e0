//! Rust beside torch_npu in one process: collectives on torch's tensors and streams, and torch's KV
//! cache over a link. `demo.py` calls it.
//!
//! It has no `mock` feature. It runs on the CANN that torch_npu has loaded, real or mock.

mod group;
mod kv;
mod torch;

use parking_lot::RwLock;
use pyo3::{
    exceptions::{PyRuntimeError, PyTimeoutError, PyValueError},
    prelude::*,
};

#[pymodule]
mod hccl_torch_example {
    #[pymodule_export]
    use super::{
        group::Group,
        kv::{KvCache, Link, Listener},
    };
}

/// Runs a call that may block with the GIL released, so that Python's other threads go on.
fn detached<T: Send>(py: Python, call: impl FnOnce() -> hccl::Result<T> + Send) -> PyResult<T> {
    py.detach(call).map_err(raise)
}

fn raise(error: hccl::Error) -> PyErr {
    match error.kind() {
        hccl::ErrorKind::InvalidInput => PyValueError::new_err(error.to_string()),
        hccl::ErrorKind::Timeout => PyTimeoutError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// A value that Python can close. Use it with the GIL released, since it may wait for its lock.
struct Closable<T>(RwLock<Option<T>>);

impl<T> Closable<T> {
    fn new(value: T) -> Self {
        Self(RwLock::new(Some(value)))
    }

    fn with<R>(&self, call: impl FnOnce(&T) -> hccl::Result<R>) -> hccl::Result<R> {
        let closed = || hccl::Error::other("it has been closed");
        call(self.0.read().as_ref().ok_or_else(closed)?)
    }

    fn take(&self) -> Option<T> {
        self.0.write().take()
    }
}
