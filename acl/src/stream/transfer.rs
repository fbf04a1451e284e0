//! Blocking copies between device memory and slices.

use std::ffi::c_void;

use cann_sys::aclrtMemcpyKind as Direction;

use crate::{
    AsView, AsViewMut, Device, DeviceBuffer, Element, Error, Result, Stream,
    internal::prelude::*,
    memory::{Sealed, Span},
};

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
    /// [`upload_into_async`](Self::upload_into_async) does not block, nor does a
    /// [`copy`](Self::copy) from pinned memory.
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
        self.check_host_copy(call, buffer, len)?;
        self.synchronize()
    }

    /// Requires `buffer` to be `len` elements on this stream's device.
    pub(super) fn check_host_copy(
        &self,
        call: &'static str,
        buffer: Span<'_>,
        len: usize,
    ) -> Result<()> {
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
            return self.prepare_memory(buffer.allocation);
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
