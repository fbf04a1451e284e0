//! A ring of pinned buffers, so that the host fills one while the device copies another.

use std::fmt;

use crate::{Device, Element, Error, PinnedBuffer, Result, internal::prelude::*};

/// Pinned slots that are used in turn. Taking one waits only for the work on that slot.
///
/// ```
/// # let stream = acl::Device::new(0)?.new_stream()?;
/// let mut ring = stream.device().alloc_staging_ring::<i32>(2, 4)?;
/// let mut tokens = stream.zeros::<i32>(4)?;
/// for step in 0..5 {
///     let slot = ring.acquire()?;
///     slot.as_mut_slice()?.fill(step);
///     stream.copy(slot, &mut tokens)?;
/// }
/// assert_eq!(stream.download(&tokens)?, [4; 4]);
/// # Ok::<(), acl::Error>(())
/// ```
pub struct StagingRing<T> {
    /// It is not empty.
    slots: Vec<PinnedBuffer<T>>,
    next: usize,
}

impl Device {
    /// Allocates a ring of `slots` pinned buffers, each of `len` zeros.
    ///
    /// # Errors
    /// Fails if `slots` is 0, or host memory has run out.
    pub fn alloc_staging_ring<T: Element>(
        self,
        slots: usize,
        len: usize,
    ) -> Result<StagingRing<T>> {
        if slots == 0 {
            let error = Error::invalid("a ring needs at least 1 slot");
            return Err(self.tag_error(error.in_call("alloc_staging_ring")));
        }
        let slots = (0..slots).map(|_| self.alloc_pinned(len));
        Ok(StagingRing {
            slots: slots.collect::<Result<_>>()?,
            next: 0,
        })
    }
}

impl<T: Element> StagingRing<T> {
    /// Waits for the work on the next slot, by its stream's deadline, and lends the slot. It holds
    /// what was last written or copied to it.
    ///
    /// # Errors
    /// As [`PinnedBuffer::as_slice`]. The ring then stays at this slot, so after failed work
    /// allocate another ring.
    pub fn acquire(&mut self) -> Result<&mut PinnedBuffer<T>> {
        self.slots[self.next].as_slice()?;
        Ok(self.advance())
    }

    /// Lends the next slot if its work has finished. It does not block.
    ///
    /// # Errors
    /// As [`acquire`](Self::acquire), but it never times out.
    pub fn try_acquire(&mut self) -> Result<Option<&mut PinnedBuffer<T>>> {
        let is_ready = self.slots[self.next].is_ready()?;
        Ok(is_ready.then(|| self.advance()))
    }

    /// Like [`acquire`](Self::acquire), without blocking the executor. If it is cancelled, the
    /// ring stays at this slot.
    ///
    /// # Errors
    /// As [`acquire`](Self::acquire).
    pub async fn acquire_async(&mut self) -> Result<&mut PinnedBuffer<T>> {
        self.slots[self.next].ready().await?;
        Ok(self.advance())
    }

    /// The index in [`slots`](Self::slots) of the slot that is lent next.
    pub fn next_index(&self) -> usize {
        self.next
    }

    /// All slots, to read one out of turn.
    pub fn slots(&self) -> &[PinnedBuffer<T>] {
        &self.slots
    }

    /// All slots, to write one out of turn.
    pub fn slots_mut(&mut self) -> &mut [PinnedBuffer<T>] {
        &mut self.slots
    }

    fn advance(&mut self) -> &mut PinnedBuffer<T> {
        let index = self.next;
        self.next = (index + 1) % self.slots.len();
        &mut self.slots[index]
    }
}

impl<T: Element> fmt::Debug for StagingRing<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StagingRing")
            .field("slots", &self.slots)
            .field("next", &self.next)
            .finish()
    }
}
