//! Collectives on torch's tensors, in the order of torch's current stream.

use std::ffi::c_void;

use hccl::{Comm, Device};
use pyo3::prelude::*;

use crate::{Closable, detached, raise, torch};

/// One rank of a group.
#[pyclass(frozen, weakref)]
pub struct Group {
    comm: Closable<Comm>,
    device: Device,
}

#[pymethods]
impl Group {
    /// Makes a communicator of our own for the launcher's job, on the device of the local rank.
    #[staticmethod]
    fn from_env(py: Python) -> PyResult<Py<Self>> {
        Self::of(py, detached(py, Comm::from_env)?)
    }

    /// Borrows the communicator of a `torch.distributed` group, on torch's current device.
    ///
    /// A communicator runs one call at a time, so wait for torch's work in that group before each
    /// call here. Close this before you destroy the group.
    #[staticmethod]
    fn from_torch(py: Python, group: Bound<PyAny>) -> PyResult<Py<Self>> {
        let device = torch::current_device(py)?;
        let npu = py.import("torch")?.call_method1("device", ("npu",))?;
        let backend = group.call_method1("_get_backend", (npu,))?;
        let raw = backend.call_method1("get_hccl_comm", (device.logical_id().0,))?;
        let raw: usize = raw.extract()?;
        // With its queue drained, torch's thread is in no call to HCCL.
        torch::current_stream(py, device)?;
        // SAFETY: the backend keeps its communicator until the program destroys the group.
        let comm = unsafe { Comm::from_raw(device, raw as *mut c_void, backend.unbind()) };
        Self::of(py, comm.map_err(raise)?)
    }

    /// Reduces `tensor` over all ranks, in place. Like an operator of torch's, it only queues that.
    #[pyo3(signature = (tensor, op = "sum"))]
    fn all_reduce(&self, py: Python, tensor: Bound<PyAny>, op: &str) -> PyResult<()> {
        let op = op.parse().map_err(raise)?;
        let mut buffer = torch::buffer(&tensor)?;
        let stream = torch::current_stream(py, self.device)?;
        let reduce = |comm: &Comm| comm.all_reduce_in_place(&stream, &mut buffer, op);
        detached(py, || self.comm.with(reduce))
    }

    /// Waits for the queued work, and ends this rank.
    fn close(&self, py: Python) -> PyResult<()> {
        detached(py, || self.comm.take().map_or(Ok(()), Comm::close))
    }
}

impl Group {
    fn of(py: Python, comm: Comm) -> PyResult<Py<Self>> {
        let device = comm.device();
        let comm = Closable::new(comm);
        torch::closed_at_exit(py, Self { comm, device })
    }
}
