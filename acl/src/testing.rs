//! The mock's extras, for tests: stand-in kernels, injected faults, and hints for its traces.
//!
//! They work on the built-in mock and on its `.so` files alike.

use std::{
    ffi::{CString, c_void},
    fmt::Display,
    marker::PhantomData,
    panic::{self, AssertUnwindSafe},
    ptr, slice,
};

use cann_sys::{Api, hcclMockAccess};
use parking_lot::Mutex;

use crate::{
    DataType, Element, Error, ErrorKind, Operand, Result, Runtime, Stream,
    internal::{ThreadState, log_failure, prelude::*, trace_hooks},
};

fn mock_api(what: &str) -> Result<&'static Api> {
    let api = Runtime::get()?.api();
    api.hcclMockVersion.map(|_| api).ok_or_else(|| {
        let message = format!("{what} need the mock; run the test with HCCL_RS_BACKEND=mock");
        Error::new(ErrorKind::Unsupported, message)
    })
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{text:?} must not hold a NUL")))
}

/// Queues a closure that stands in for a kernel. In a graph, it runs at each replay.
///
/// It reaches `operands` by their index. It must not wait for a stream. If it returns an error or
/// panics, it fails as a real kernel does: with the error's code if that is one of the runtime's,
/// and else with 507015. The error's text becomes the vendor's message.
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
            len: span.len(),
            reads,
            writes,
        })
    };
    let kernel = Box::new(Kernel {
        api,
        shapes: operands.iter().map(&mut shape).collect(),
        accesses: accesses.len(),
        body: Mutex::new(Box::new(body)),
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

#[derive(Debug)]
struct Shape {
    /// Its index among the addresses that the mock passes, unless it is empty.
    access: Option<usize>,
    data_type: DataType,
    len: usize,
    reads: bool,
    writes: bool,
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

/// The operands of a stand-in [`kernel`]. Like all device memory, they are copied, not borrowed.
#[derive(Debug)]
pub struct KernelMemory<'a> {
    shapes: &'a [Option<Shape>],
    addresses: &'a [*mut c_void],
}

impl KernelMemory<'_> {
    /// The elements of an input or in-place operand.
    pub fn read<T: Element>(&self, operand: usize) -> Result<Vec<T>> {
        let (from, len) = self.find::<T>(operand, false)?;
        let mut elements = vec![T::zeroed(); len];
        // SAFETY: the mock maps `len` elements at `from` while the kernel runs.
        unsafe { ptr::copy_nonoverlapping(from, elements.as_mut_ptr(), len) };
        Ok(elements)
    }

    /// Overwrites all elements of an output or in-place operand.
    pub fn write<T: Element>(&mut self, operand: usize, elements: &[T]) -> Result<()> {
        let (to, len) = self.find::<T>(operand, true)?;
        if elements.len() != len {
            let given = elements.len();
            let message = format!("operand {operand} holds {len} elements, but {given} were given");
            return Err(Error::invalid(message));
        }
        // SAFETY: the mock maps `len` elements at `to` while the kernel runs, and no slice is lent.
        unsafe { ptr::copy_nonoverlapping(elements.as_ptr(), to, len) };
        Ok(())
    }

    fn find<T: Element>(&self, operand: usize, writing: bool) -> Result<(*mut T, usize)> {
        let problem = match self.shapes.get(operand).and_then(Option::as_ref) {
            None => "is no buffer".into(),
            Some(shape) if shape.data_type != T::DATA_TYPE => {
                format!("holds {}, not {}", shape.data_type, T::DATA_TYPE)
            }
            Some(shape) if !(if writing { shape.writes } else { shape.reads }) => {
                "was not declared for this use; use `Operand::in_place` to read and write".into()
            }
            Some(shape) => {
                let address = shape.access.map(|access| self.addresses[access].cast());
                return Ok((address.unwrap_or(ptr::dangling_mut()), shape.len));
            }
        };
        Err(Error::invalid(format!("operand {operand} {problem}")))
    }
}

/// Injects faults until the result is dropped. `spec` is written as `HCCL_MOCK_FAULT` is.
///
/// They apply to the calling thread, the ranks that it spawns, and what those make, so tests that
/// run in parallel do not disturb each other.
pub fn inject_faults(spec: &str) -> Result<Faults> {
    mock_api("injected faults")?;
    Ok(Faults {
        outer: ThreadState::replace_faults(Some(c_string(spec)?))?,
        _thread: PhantomData,
    })
}

/// Ends the faults from [`inject_faults`] when it is dropped.
#[must_use = "the faults end when this is dropped"]
#[derive(Debug)]
pub struct Faults {
    outer: Option<CString>,
    _thread: PhantomData<*const ()>,
}

impl Drop for Faults {
    fn drop(&mut self) {
        let restored = ThreadState::replace_faults(self.outer.take());
        log_failure("ending injected faults", restored.map(drop));
    }
}

/// Tells the mock's trace that all which this thread has waited for precedes a later [`awaited`]
/// of the same `token`, in any process. Call it before you signal over a channel of your own.
///
/// It does nothing on real CANN, or when no trace is recorded.
pub fn signal(token: impl Display) {
    trace_hooks::signal(token);
}

/// The other half of [`signal`]. Call it after your own channel has delivered.
pub fn awaited(token: impl Display) {
    trace_hooks::awaited(token);
}
