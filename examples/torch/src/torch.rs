//! Takes in torch_npu's tensors and streams.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::c_void,
    mem,
    sync::Arc,
};

use hccl::{Device, DeviceBuffer, Dyn, Stream};
use parking_lot::Mutex;
use pyo3::{
    PyClass,
    exceptions::PyValueError,
    prelude::*,
    sync::PyOnceLock,
    types::{PyCFunction, PyDict, PyTuple},
};

use crate::raise;

/// By their handles. Each is kept, because dropping a `Stream` waits for its work.
static STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());

/// torch's `torch.npu`.
fn npu(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("torch_npu")?.getattr("npu")
}

/// The device that `torch.npu.set_device` has selected.
pub fn current_device(py: Python) -> PyResult<Device> {
    Device::new(npu(py)?.call_method0("current_device")?.extract()?).map_err(raise)
}

/// The memory of a contiguous tensor. It stays allocated until our work on it has run.
pub fn buffer(tensor: &Bound<PyAny>) -> PyResult<DeviceBuffer<Dyn>> {
    let py = tensor.py();
    if !tensor.is_instance(&py.import("torch")?.getattr("Tensor")?)? {
        return Err(PyValueError::new_err(format!(
            "{} is no tensor",
            tensor.get_type()
        )));
    }
    let place = tensor.getattr("device")?;
    if place.getattr("type")?.ne("npu")? {
        let message = format!("the tensor is on {place}; call .npu() first");
        return Err(PyValueError::new_err(message));
    }
    // The vendor's own formats, such as NZ, pad and reorder the elements. These are plain:
    // NCHW, ND and NCDHW.
    let format = py
        .import("torch_npu")?
        .call_method1("get_npu_format", (tensor,))?;
    let is_plain = matches!(format.extract()?, 0 | 2 | 30);
    if !is_plain || !tensor.call_method0("is_contiguous")?.is_truthy()? {
        return Err(PyValueError::new_err(
            "the tensor must be contiguous, in the ND format",
        ));
    }
    let data_type = tensor
        .getattr("dtype")?
        .to_string()
        .parse()
        .map_err(raise)?;
    let device = Device::new(place.getattr("index")?.extract()?).map_err(raise)?;
    let address: usize = tensor.call_method0("data_ptr")?.extract()?;
    let bytes = tensor.getattr("nbytes")?.extract()?;
    // The tensor would not do as the owner, since `set_` can give it another storage.
    let owner = tensor.call_method0("untyped_storage")?.unbind();
    // SAFETY: a contiguous tensor has `bytes` at `address`, and torch frees a storage's memory only
    // with the storage, unless the program resizes it.
    let buffer =
        unsafe { DeviceBuffer::<u8>::from_raw(device, address as *mut c_void, bytes, owner) };
    buffer
        .and_then(|bytes| bytes.cast_dyn(data_type))
        .map_err(raise)
}

/// torch's current stream, with all that torch has queued so far on it. Call it before each use.
pub fn current_stream(py: Python, device: Device) -> PyResult<Arc<Stream>> {
    let stream = npu(py)?.call_method1("current_stream", (device.logical_id().0,))?;
    // Reading this drains torch_npu's queue on the host, and does not wait for the device. With a
    // handle from an earlier read, our work could run before the operator that makes its input.
    let raw: usize = stream.getattr("npu_stream")?.extract()?;
    release_streams_at_exit(py)?;
    let owner = stream.unbind();
    crate::detached(py, || match STREAMS.lock().entry(raw) {
        Entry::Occupied(known) => Ok(known.get().clone()),
        Entry::Vacant(place) => {
            // SAFETY: torch_npu makes its streams in the default context, and destroys them only at
            // exit, after we have dropped ours. It captures only when the program tells it to.
            let stream = unsafe { Stream::from_raw(device, raw as *mut c_void, owner) }?;
            Ok(place.insert(Arc::new(stream)).clone())
        }
    })
}

fn release_streams_at_exit(py: Python) -> PyResult<()> {
    static REGISTERED: PyOnceLock<()> = PyOnceLock::new();
    let release = |arguments: &Bound<PyTuple>, _: Option<&Bound<PyDict>>| {
        arguments
            .py()
            .detach(|| drop(mem::take(&mut *STREAMS.lock())));
    };
    let register = || at_exit(PyCFunction::new_closure(py, None, None, release)?.into_any());
    REGISTERED.get_or_try_init(py, register).copied()
}

/// Hands `value` to Python, and has its `close` method called at exit at the latest.
pub fn closed_at_exit<T>(py: Python, value: T) -> PyResult<Py<T>>
where
    T: PyClass + Into<PyClassInitializer<T>>,
{
    let object = Bound::new(py, value)?;
    let weak = py
        .import("weakref")?
        .call_method1("ref", (object.as_any(),))?
        .unbind();
    let close = move |arguments: &Bound<PyTuple>, _: Option<&Bound<PyDict>>| -> PyResult<()> {
        let object = weak.bind(arguments.py()).call0()?;
        if !object.is_none() {
            object.call_method0("close")?;
        }
        Ok(())
    };
    at_exit(PyCFunction::new_closure(py, None, None, close)?.into_any())?;
    Ok(object.unbind())
}

/// At exit torch_npu destroys its streams and communicators, and finalises ACL, before Python drops
/// what is left. It has registered that on import, and later functions run first.
fn at_exit(function: Bound<PyAny>) -> PyResult<()> {
    let py = function.py();
    npu(py)?;
    py.import("atexit")?.call_method1("register", (function,))?;
    Ok(())
}
