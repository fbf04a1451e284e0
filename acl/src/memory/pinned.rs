//! Pinned host memory that the host borrows while no stream uses it.

use std::{
    marker::PhantomData,
    slice,
    sync::{
        Arc,
        atomic::{self, Ordering},
    },
};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Kind, span::OwnedSpan};
use crate::{
    Device, Element, Error, ErrorKind, Event, Result,
    event::EventKind,
    internal::{Deadline, prelude::*},
    stream::LockedQueue,
};

/// From this many events on, a buffer forgets those of streams that have been dropped.
const MANY_EVENTS: usize = 16;

/// Page-locked host memory, which makes [`Stream::copy`](crate::Stream::copy) asynchronous.
///
/// It lends its elements to the host only once the work queued on them has finished.
pub struct PinnedBuffer<T> {
    span: OwnedSpan,
    _type: PhantomData<T>,
}

readable!(PinnedBuffer, OwnedSpan);
writable!(PinnedBuffer, &mut);
castable!(PinnedBuffer);

impl Device {
    /// Allocates `len` zeros of pinned host memory.
    #[doc(alias = "aclrtMallocHost")]
    pub fn alloc_pinned<T: Element>(self, len: usize) -> Result<PinnedBuffer<T>> {
        let kind = Kind::Pinned(PinnedUses::default());
        OwnedSpan::allocate(self, kind, T::DATA_TYPE, len).map(PinnedBuffer::of)
    }
}

impl<T: Element> PinnedBuffer<T> {
    /// Waits for the work queued on this buffer, by its stream's deadline, and lends the elements.
    ///
    /// Fails for good if that work does, since the elements are then undefined. It also fails while
    /// a graph that uses the buffer exists.
    ///
    /// # Errors
    /// - `InvalidInput`: a graph uses the buffer.
    /// - `NotReady`: a call that uses it has not returned, or failed halfway.
    /// - Any other kind: as for [`Stream::synchronize`](crate::Stream::synchronize).
    pub fn as_slice(&self) -> Result<&[T]> {
        self.wait()?;
        // SAFETY: the memory was zeroed, is aligned, and any bits are a `T`. Earlier work on it has
        // finished, and work that writes it can be queued only through `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.as_raw().cast(), self.len()) })
    }

    /// Like [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.wait()?;
        // SAFETY: as in `as_slice`, and no work at all can be queued during this borrow.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_raw().cast(), self.len()) })
    }

    /// Whether the work queued on this buffer has finished, so that a borrow would not wait. It
    /// does not block.
    ///
    /// # Errors
    /// As [`as_slice`](Self::as_slice), but it never times out.
    pub fn is_ready(&self) -> Result<bool> {
        for event in self.events()? {
            if !event.query().map_err(undefined)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits for the work queued on this buffer, without blocking the executor. It is safe to
    /// cancel.
    ///
    /// # Errors
    /// As [`as_slice`](Self::as_slice).
    pub async fn ready(&self) -> Result<()> {
        self.ready_by(None).await
    }

    /// Like [`ready`](Self::ready), with `deadline` in place of the streams' own.
    pub(crate) async fn ready_by(&self, deadline: Option<Deadline>) -> Result<()> {
        let futures = self.events()?.into_iter().map(|event| match deadline {
            Some(deadline) => event.into_future().with_deadline(deadline),
            None => event.into_future(),
        });
        // All are made first, so that their deadlines run from now.
        for future in futures.collect::<SmallVec<[_; 1]>>() {
            future.await.map_err(undefined)?;
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        let events = self.events()?;
        events
            .iter()
            .try_for_each(Event::synchronize)
            .map_err(undefined)
    }

    fn events(&self) -> Result<Events> {
        match &self.span.allocation.kind {
            Kind::Pinned(uses) => uses.events(),
            _ => Ok(Events::new()),
        }
    }
}

fn undefined(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Timeout => error,
        _ => error.with_hint("this pinned buffer's contents are undefined, so allocate another"),
    }
}

type Events = SmallVec<[Event; 1]>;

/// The streams and graphs that use a pinned allocation.
#[derive(Default)]
pub(crate) struct PinnedUses {
    /// For each stream, an event behind its last use. One that is known to be complete stays too,
    /// since a borrow must declare its wait to the trace.
    events: Mutex<Events>,
    /// Uses that have no event behind them yet, or never will because recording it failed.
    untracked: Mutex<usize>,
    /// Every graph that uses the allocation holds a clone.
    graphs: Arc<()>,
}

impl PinnedUses {
    /// Call before work is queued, and [`end_use`](Self::end_use) after.
    pub(crate) fn begin_use(&self, queue: &mut LockedQueue<'_>) {
        if queue.is_captured() {
            queue.keep(&self.graphs);
        } else {
            *self.untracked.lock() += 1;
        }
    }

    pub(crate) fn end_use(&self, queue: &mut LockedQueue<'_>) -> Result<()> {
        if queue.is_captured() {
            return Ok(());
        }
        let mut events = self.events.lock();
        let same = |event: &Event| event.is_on(queue.core());
        match events.iter().position(same) {
            Some(index) => queue.record_into(&mut events[index])?,
            None => {
                if events.len() >= MANY_EVENTS {
                    events.retain(|it| !(it.is_known_complete() && it.stream().is_closed()));
                }
                events.push(queue.record(EventKind::HostOnly)?);
            }
        }
        *self.untracked.lock() -= 1;
        Ok(())
    }

    /// What the host must wait for before it borrows the memory.
    fn events(&self) -> Result<Events> {
        if Arc::strong_count(&self.graphs) > 1 {
            return Err(Error::invalid(
                "a graph uses this pinned buffer, so the host cannot; drop the graph and \
                 synchronize its stream, or use a `SharedHostBuffer`",
            ));
        }
        // The count was read relaxed, and whoever lowered it had seen the last replay finish.
        atomic::fence(Ordering::Acquire);
        if *self.untracked.lock() > 0 {
            return Err(Error::new(
                ErrorKind::NotReady,
                "this pinned buffer is in a call that has not returned, or that failed halfway; \
                 in that case allocate a new one",
            ));
        }
        Ok(self.events.lock().clone())
    }
}
