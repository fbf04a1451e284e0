//! Closures that stand in for kernels.

use std::{
    ffi::{CString, c_void},
    panic::{self, AssertUnwindSafe},
    slice,
};

use cann_sys::{Api, hcclMockAccess};
use parking_lot::Mutex;

use super::{KernelMemory, c_string, memory::Shape, mock_api};
use crate::{
    Error, Operand, Result, Stream,
    internal::{RawHandle, prelude::*},
};

/// Queues a closure that stands in for a kernel. In a graph, it runs at each replay.
///
/// It reaches `operands` by their index, through [`KernelMemory`]. It must not wait for a stream.
/// If it returns an error or panics, it fails as a real kernel does: with the error's code if that
/// is one of the runtime's, and else with 507015. The error's text becomes the vendor's message.
///
/// ```
/// # use acl as hccl;
/// use hccl::{Device, Operand, testing};
///
/// let stream = Device::new(0)?.new_stream()?;
/// let (x, mut y) = (stream.upload(&[1, 2, 3])?, stream.zeros::<i32>(3)?);
/// let operands = [Operand::input(&x), Operand::output(&mut y)];
/// testing::kernel(&stream, "square", &operands, |memory| {
///     let squares: Vec<_> = memory.read::<i32>(0)?.iter().map(|x| x * x).collect();
///     memory.write(1, &squares)
/// })?;
/// assert_eq!(stream.download(&y)?, [1, 4, 9]);
/// # Ok::<(), acl::Error>(())
/// ```
pub fn kernel(
    stream: &Stream,
    name: &str,
    operands: &[Operand<'_>],
    body: impl FnMut(&mut KernelMemory<'_>) -> Result<()> + Send + 'static,
) -> Result<()> {
    launch(stream, name, operands, false, Box::new(body))
}

/// With `reads_outputs`, the body may also read the operands that are declared as outputs.
pub(super) fn launch(
    stream: &Stream,
    name: &str,
    operands: &[Operand<'_>],
    reads_outputs: bool,
    body: Box<Body>,
) -> Result<()> {
    let api = mock_api("stand-in kernels")?;
    let c_name = c_string(name)?;
    let mut accesses = Vec::new();
    let mut shape = |operand: &Operand<'_>| {
        let (span, reads, writes) = operand.access()?;
        let access = (!span.is_empty()).then(|| {
            accesses.push(hcclMockAccess {
                addr: span.as_ptr(),
                size: span.byte_len() as u64,
                reads: reads.into(),
                writes: writes.into(),
            });
            accesses.len() - 1
        });
        Some(Shape {
            access,
            data_type: span.data_type(),
            address: RawHandle::new(span.as_ptr()),
            len: span.len(),
            reads: reads || reads_outputs,
            writes,
        })
    };
    let kernel = Box::new(Kernel {
        api,
        shapes: operands.iter().map(&mut shape).collect(),
        accesses: accesses.len(),
        body: Mutex::new(body),
    });
    stream.enqueue(operands, |raw| {
        let name = c_name.as_ptr();
        let count = accesses.len() as u32;
        let accesses = accesses.as_ptr();
        let user = Box::into_raw(kernel).cast();
        // SAFETY: the stream keeps the ranges, and the mock passes `user` only to `run`, and last
        // and once to `release`.
        unsafe {
            call!(
                api,
                hcclMockLaunchKernel(raw, name, accesses, count, Some(run), Some(release), user)
            )
        }
    })
}

type Body = dyn FnMut(&mut KernelMemory<'_>) -> Result<()> + Send;

struct Kernel {
    api: &'static Api,
    shapes: Vec<Option<Shape>>,
    accesses: usize,
    body: Mutex<Box<Body>>,
}

unsafe extern "C" fn run(user: *mut c_void, host: *const *mut c_void) -> i32 {
    // SAFETY: `user` is the box from `kernel`, which `release` has not yet freed.
    let kernel = unsafe { &*user.cast::<Kernel>() };
    let addresses = match kernel.accesses {
        0 => &[],
        // SAFETY: the mock passes one address for each access.
        count => unsafe { slice::from_raw_parts(host, count) },
    };
    let mut memory = KernelMemory {
        api: kernel.api,
        shapes: &kernel.shapes,
        addresses,
    };
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| kernel.body.lock()(&mut memory)));
    let Err(error) = outcome.unwrap_or_else(|payload| Err(Error::panicked(&*payload))) else {
        return 0;
    };
    if let Ok(text) = CString::new(error.to_string().replace('\0', "\\0")) {
        // SAFETY: the call takes a C string, and copies it.
        let _ = unsafe { call!(kernel.api, hcclMockDescribeFailure(text.as_ptr())) };
    }
    error.code().unwrap_or(1)
}

unsafe extern "C" fn release(user: *mut c_void) {
    // SAFETY: `user` is the box from `kernel`, and the mock is done with it.
    let kernel = unsafe { Box::from_raw(user.cast::<Kernel>()) };
    let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(kernel)));
}
