//! Copies between device memory and slices, as futures.
//!
//! The data passes through two pinned slots, a chunk at a time. The device never sees the slice,
//! so a future can be dropped at any point.

use std::{future, task::Poll};

use crate::{
    AsView, AsViewMut, Element, Result, StagingRing, Stream, View,
    internal::Deadline,
    memory::{Sealed, Span},
};

/// The most that one poll copies on the executor's thread.
const CHUNK_BYTES: usize = 1 << 20;

impl Stream {
    /// Like [`upload_into`](Self::upload_into), without blocking the executor.
    ///
    /// It queues nothing until it is polled. If it is cancelled, a first part of `data` may still
    /// arrive, in stream order. Each call pins up to 2 MiB, so for a small copy at every step use a
    /// [`StagingRing`].
    ///
    /// # Errors
    /// Fails if the lengths differ, under capture, if the work or anything before it fails, or if
    /// the whole call exceeds the stream's deadline.
    pub async fn upload_into_async<T: Element>(
        &self,
        data: &[T],
        destination: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        let deadline = Deadline::after(self.timeout());
        let mut ring =
            self.staging_for::<T>("upload_into_async", destination.span(), data.len())?;
        let chunk = chunk_len::<T>();
        let parts = destination.as_view_mut().into_chunks(chunk)?;
        for (index, (data, mut part)) in data.chunks(chunk).zip(parts).enumerate() {
            if index > 0 {
                yield_now().await;
            }
            let slot = &mut ring.slots_mut()[index % 2];
            slot.ready_by(Some(deadline)).await?;
            slot.as_mut_slice()?[..data.len()].copy_from_slice(data);
            self.copy(&slot.slice(..data.len())?, &mut part)?;
        }
        self.synchronize_by(deadline).await
    }

    /// Like [`download`](Self::download), without blocking the executor. It is safe to cancel.
    ///
    /// It queues nothing until it is polled, and reads 1 MiB at a time, each in stream order.
    ///
    /// ```
    /// # let stream = acl::Device::new(0)?.new_stream()?;
    /// # pollster::block_on(async {
    /// let mut x = stream.zeros::<u32>(3)?;
    /// stream.upload_into_async(&[1, 2, 3], &mut x).await?;
    /// assert_eq!(stream.download_async(&x).await?, [1, 2, 3]);
    /// # Ok::<(), acl::Error>(()) })?;
    /// # Ok::<(), acl::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`upload_into_async`](Self::upload_into_async).
    pub async fn download_async<T: Element>(
        &self,
        source: &(impl AsView<T> + ?Sized),
    ) -> Result<Vec<T>> {
        let source = source.as_view();
        let mut data = Vec::with_capacity(source.len());
        let append = |_, chunk: &[T]| data.extend_from_slice(chunk);
        self.download_chunks(source, source.len(), append).await?;
        Ok(data)
    }

    /// Like [`download_async`](Self::download_async), over `data` of the same length. If it is
    /// cancelled, a first part of `data` may have been written.
    ///
    /// # Errors
    /// As [`upload_into_async`](Self::upload_into_async).
    pub async fn download_into_async<T: Element>(
        &self,
        source: &(impl AsView<T> + ?Sized),
        data: &mut [T],
    ) -> Result<()> {
        let len = data.len();
        let write = |start, chunk: &[T]| data[start..start + chunk.len()].copy_from_slice(chunk);
        self.download_chunks(source.as_view(), len, write).await
    }

    /// Gives `take` each chunk in order, with the index of its first element.
    async fn download_chunks<T: Element>(
        &self,
        source: View<'_, T>,
        len: usize,
        mut take: impl FnMut(usize, &[T]),
    ) -> Result<()> {
        let deadline = Deadline::after(self.timeout());
        let mut ring = self.staging_for::<T>("download_async", source.span(), len)?;
        if len == 0 {
            return self.synchronize_by(deadline).await;
        }
        let chunk = chunk_len::<T>();
        let count = len.div_ceil(chunk);
        let range = |index: usize| index * chunk..len.min((index + 1) * chunk);
        let queue = |ring: &mut StagingRing<T>, index: usize| {
            let part = source.slice(range(index))?;
            let slot = &mut ring.slots_mut()[index % 2];
            self.copy(&part, &mut slot.slice_mut(..part.len())?)
        };
        queue(&mut ring, 0)?;
        for index in 0..count {
            if index > 0 {
                yield_now().await;
            }
            if index + 1 < count {
                queue(&mut ring, index + 1)?;
            }
            let slot = &ring.slots()[index % 2];
            slot.ready_by(Some(deadline)).await?;
            take(index * chunk, &slot.as_slice()?[..range(index).len()]);
        }
        Ok(())
    }

    async fn synchronize_by(&self, deadline: Deadline) -> Result<()> {
        let completion = self.record_for_host()?.into_future();
        completion.with_deadline(deadline).await
    }

    /// Checks a copy of `len` elements, and allocates its slots: two, unless it is one chunk.
    fn staging_for<T: Element>(
        &self,
        call: &'static str,
        buffer: Span<'_>,
        len: usize,
    ) -> Result<StagingRing<T>> {
        self.check_host_copy(call, buffer, len)?;
        self.core
            .with_queue(|queue| queue.require_uncaptured("upload or download on"))?;
        let chunk = chunk_len::<T>();
        let slots = if len > chunk { 2 } else { 1 };
        self.device().alloc_staging_ring(slots, len.min(chunk))
    }
}

fn chunk_len<T>() -> usize {
    CHUNK_BYTES / size_of::<T>()
}

/// Lets the executor run other tasks, even if the device is always ahead of the host.
async fn yield_now() {
    let mut has_yielded = false;
    future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
