//! Copies and fills.

use std::ffi::c_void;

use cann_sys::aclrtMemcpyKind as Direction;

use crate::{
    AnyViewMut, AsView, AsViewMut, DataType, Device, DeviceBuffer, Dyn, Element, ElementOrDyn,
    Error, Operand, Result, Stream,
    internal::prelude::*,
    memory::{Sealed, Span},
};

/// The elements of a fill that come from the host. Copies on the device double them.
const FILL_SEED: usize = 4096;

impl Device {
    /// Copies at once, without waiting for any stream.
    ///
    /// # Safety
    /// Both addresses must hold `bytes`, where `direction` says.
    pub(crate) unsafe fn copy_now(
        self,
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
        direction: Direction,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges, and `aclrtMemcpy` is done with them on return.
        self.with_default_context(|| unsafe {
            call!(self.api(), aclrtMemcpy(to, bytes, from, bytes, direction))
        })
    }
}

impl Stream {
    /// Queues a copy between device memory and device or pinned memory, of equal lengths.
    ///
    /// # Errors
    /// - `InvalidInput`: the types or lengths differ, the two overlap, neither is device memory, or
    ///   one is on another device. Nothing is queued.
    /// - Any other kind: the stream has failed, now or earlier.
    #[doc(alias = "aclrtMemcpyAsync")]
    pub fn copy<T: ElementOrDyn>(
        &self,
        source: &(impl AsView<T> + ?Sized),
        destination: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        let from = source.span();
        let to = destination.span();
        if from.len() != to.len() || from.data_type() != to.data_type() {
            let message = format!("the source is {from:?}, but the destination is {to:?}");
            let error = Error::invalid(message).with_hint("their types and lengths must be equal");
            return Err(error.in_call("copy"));
        }
        let direction = match (from.is_host(), to.is_host()) {
            (false, false) => Direction::ACL_MEMCPY_DEVICE_TO_DEVICE,
            (true, false) => Direction::ACL_MEMCPY_HOST_TO_DEVICE,
            (false, true) => Direction::ACL_MEMCPY_DEVICE_TO_HOST,
            (true, true) => {
                let message = "a stream cannot copy from host to host; copy the slices instead";
                return Err(Error::invalid(message).in_call("copy"));
            }
        };
        let bytes = from.byte_len();
        let from = from.as_ptr();
        let to = to.as_ptr();
        let operands = [Operand::input(source), Operand::output(destination)];
        // SAFETY: both hold `bytes`, and the stream keeps them.
        self.enqueue(&operands, |_| unsafe {
            self.queue_copy(to, from, bytes, direction)
        })
        .map_err(|error| error.in_call("copy"))
    }

    /// # Safety
    /// Both addresses must hold `bytes`, where `direction` says, until the copy has run.
    unsafe fn queue_copy(
        &self,
        to: *mut c_void,
        from: *mut c_void,
        bytes: usize,
        direction: Direction,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let api = self.device().api();
        let raw = self.as_raw();
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            call!(
                api,
                aclrtMemcpyAsync(to, bytes, from, bytes, direction, raw)
            )
        }
    }

    /// Queues setting every element of device memory to `value`.
    ///
    /// A value whose bytes differ takes a small pinned allocation and several copies.
    #[doc(alias = "aclrtMemsetAsync")]
    pub fn fill<T: Element>(
        &self,
        destination: &mut (impl AsViewMut<T> + ?Sized),
        value: T,
    ) -> Result<()> {
        let bytes = bytemuck::bytes_of(&value);
        if bytes.iter().all(|&byte| byte == bytes[0]) {
            return self.fill_bytes(destination, bytes[0]);
        }
        destination.span().require_device("the destination")?;
        let mut destination = destination.as_view_mut();
        let mut filled = destination.len().min(FILL_SEED);
        let mut seed = self.device().alloc_pinned(filled)?;
        seed.as_mut_slice()?.fill(value);
        self.copy(&seed, &mut destination.slice_mut(..filled)?)?;
        while filled < destination.len() {
            let (head, mut tail) = destination.split_at_mut(filled)?;
            let count = filled.min(tail.len());
            self.copy(&head.slice(..count)?, &mut tail.slice_mut(..count)?)?;
            filled += count;
        }
        Ok(())
    }

    /// Queues setting every byte of device memory to `byte`.
    pub fn fill_bytes(&self, destination: &mut (impl AnyViewMut + ?Sized), byte: u8) -> Result<()> {
        let span = destination.span();
        span.require_device("the destination")?;
        let api = self.device().api();
        let to = span.as_ptr();
        let bytes = span.byte_len();
        self.enqueue(&[Operand::output(destination)], |raw| match bytes {
            0 => Ok(()),
            // SAFETY: `to` holds `bytes` on this device, and the stream keeps it.
            _ => unsafe { call!(api, aclrtMemsetAsync(to, bytes, byte.into(), bytes, raw)) },
        })
    }

    /// Allocates `len` elements, and queues setting them to zero.
    ///
    /// # Errors
    /// Those of [`Device::alloc`], or the stream's failure.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.zeros_dyn(T::DATA_TYPE, len)?.into_typed()
    }

    /// Like [`zeros`](Self::zeros), of a type that is chosen at run time.
    pub fn zeros_dyn(&self, data_type: DataType, len: usize) -> Result<DeviceBuffer<Dyn>> {
        let mut buffer = self.device().alloc_dyn(data_type, len)?;
        self.fill_bytes(&mut buffer, 0)?;
        Ok(buffer)
    }

    /// Copies `data` to a new buffer. It blocks for the copy, but not for queued work.
    ///
    /// # Errors
    /// Those of [`Device::alloc`], the stream's failure, or CANN's error for
    /// the copy. `InvalidInput` if the stream is being captured.
    #[doc(alias = "aclrtMemcpy")]
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<DeviceBuffer<T>> {
        self.core
            .with_queue(|queue| queue.require_uncaptured("upload on"))?;
        let buffer = self.device().alloc(data.len())?;
        self.write_now(data, buffer.span())?;
        Ok(buffer)
    }

    /// Waits for queued work, and then copies `data` over device memory of the same length.
    ///
    /// For a copy that does not block, [`copy`](Self::copy) from pinned memory.
    pub fn upload_into<T: Element>(
        &self,
        data: &[T],
        destination: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        let to = destination.span();
        self.await_host_copy("upload_into", to, data.len())?;
        self.write_now(data, to)
    }

    /// Waits for queued work, and then copies device memory to a new vector.
    ///
    /// For a type that is chosen at run time, [`cast`](crate::View::cast) a view to bytes.
    ///
    /// # Errors
    /// `InvalidInput` if `source` is not memory of the stream's device. Otherwise those of
    /// [`synchronize`](Self::synchronize), so the output of failed work is never returned.
    pub fn download<T: Element>(&self, source: &(impl AsView<T> + ?Sized)) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); source.span().len()];
        self.download_into(source, &mut data)?;
        Ok(data)
    }

    /// Waits for queued work, and then copies device memory over `data` of the same length.
    pub fn download_into<T: Element>(
        &self,
        source: &(impl AsView<T> + ?Sized),
        data: &mut [T],
    ) -> Result<()> {
        let from = source.span();
        self.await_host_copy("download", from, data.len())?;
        let to = data.as_mut_ptr().cast();
        let direction = Direction::ACL_MEMCPY_DEVICE_TO_HOST;
        // SAFETY: the lengths were just found equal, and any bits are a `T`.
        unsafe {
            self.device()
                .copy_now(to, from.as_ptr(), from.byte_len(), direction)
        }
    }

    /// A copy with pageable memory has no deadline and no place in the stream, so the wait is here.
    fn await_host_copy(&self, call: &'static str, buffer: Span<'_>, len: usize) -> Result<()> {
        buffer
            .require_device("the buffer")
            .map_err(|error| error.in_call(call))?;
        let problem = if buffer.device() != self.device() {
            format!("the buffer is {buffer:?}; use a stream of its own device")
        } else if buffer.len() != len {
            format!(
                "the buffer holds {} elements, but the slice {len}",
                buffer.len()
            )
        } else {
            self.prepare_memory(buffer.allocation)?;
            return self.synchronize();
        };
        Err(self
            .device()
            .tag_error(Error::invalid(problem).in_call(call)))
    }

    /// `to` is device memory as long as `data`.
    fn write_now<T: Element>(&self, data: &[T], to: Span<'_>) -> Result<()> {
        let from = data.as_ptr().cast();
        let direction = Direction::ACL_MEMCPY_HOST_TO_DEVICE;
        // SAFETY: both callers have made or found the lengths equal.
        unsafe {
            self.device()
                .copy_now(to.as_ptr(), from, size_of_val(data), direction)
        }
    }
}
