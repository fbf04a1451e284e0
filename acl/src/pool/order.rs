//! Keeping a piece's new owner behind the work of its earlier ones.
//!
//! The stream that allocated the piece is behind that work anyway. Any other gets a wait, unless
//! the program's own events have ordered it.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Piece, timeline::LastUse};
use crate::event::EventKind;
use crate::{
    CaptureId, Error, ErrorKind, Operand, Result, Stream,
    internal::{Deadline, prelude::*, trace_hooks},
    memory::{Allocation, Kind},
    stream::{Core, LockedQueue},
    unseen::quietly,
};

impl Stream {
    /// [`prepare_memory`](Self::prepare_memory), for each operand.
    #[inline]
    pub(crate) fn prepare_operands(&self, operands: &[Operand<'_>]) -> Result<()> {
        operands
            .iter()
            .filter_map(|operand| operand.allocation_for(self.device()))
            .try_for_each(|allocation| self.prepare_memory(allocation))
    }

    /// Makes it safe for the stream's later work to use `allocation`. This may lock another
    /// stream's queue, so call it with none locked. For memory of another device it may block.
    #[inline]
    pub(crate) fn prepare_memory(&self, allocation: &Allocation) -> Result<()> {
        match &allocation.kind {
            Kind::Pooled(piece) => self
                .prepare_piece(piece)
                .map_err(|error| self.device().tag_error(error)),
            _ => Ok(()),
        }
    }

    #[inline(never)]
    fn prepare_piece(&self, piece: &Piece) -> Result<()> {
        let mut is_overwritten = piece.is_overwritten.iter();
        if is_overwritten.any(|flag| flag.load(Relaxed)) && self.current_capture()?.is_none() {
            return Err(Error::invalid(
                "the buffer was allocated in a capture, and another graph of its pool has had its \
                 memory since; replay its own graph first, and copy its values out before you \
                 replay another",
            ));
        }
        let last_use = &piece.block.last_use;
        if last_use.is_over() {
            return Ok(());
        }
        match (self.current_capture()?, last_use.timeline.capture) {
            (None, None) => self.wait_for_last_use(last_use),
            (Some(capture), Some(own)) if capture == own => self.wait_in_capture(capture, last_use),
            (Some(capture), None) if self.device().capture_memory(capture).is_foreign => {
                Err(Error::invalid(
                    "the buffer's memory may still be in use by earlier work, which another \
                     library's graph would not wait for; synchronize the buffer's stream before \
                     the capture",
                ))
            }
            // Our own graph prepares the piece at each replay. And work that is still being
            // captured does not run.
            _ => Ok(()),
        }
    }

    /// Orders later work behind `last_use`, which is of no capture.
    pub(super) fn wait_for_last_use(&self, last_use: &LastUse) -> Result<()> {
        if last_use.timeline.is_of(&self.core) || last_use.is_over() {
            return Ok(());
        }
        let epoch = last_use.epoch;
        let Some(producer) = last_use.timeline.stream.upgrade() else {
            return last_use.is_over().then_some(()).ok_or_else(used_by_failed);
        };
        // A replay on a captured stream is refused later, and a wait would spoil the capture.
        if self.core.is_ordered_after(&producer, epoch) || self.current_capture()?.is_some() {
            return Ok(());
        }
        let require_uncaptured = |queue: &LockedQueue<'_>| match queue.capture() {
            None => Ok(()),
            Some(_) => Err(Error::invalid(
                "the memory may still be in use by earlier work of a stream that is being \
                 captured; synchronize that stream before the capture",
            )),
        };
        match self.wait_for_stream(&producer, require_uncaptured) {
            Err(_) if last_use.is_over() || producer.has_confirmed(epoch) => Ok(()),
            Err(_) if producer.has_failed() && !self.core.has_failed() => Err(used_by_failed()),
            outcome => outcome,
        }
    }

    fn wait_in_capture(&self, capture: CaptureId, last_use: &LastUse) -> Result<()> {
        if last_use.timeline.is_of(&self.core) {
            return Ok(());
        }
        let producer = last_use.timeline.stream.upgrade();
        let producer = producer.ok_or_else(used_by_failed)?;
        let memory = self.device().capture_memory(capture);
        if memory.has_waited(&self.core, &producer, last_use.epoch) {
            return Ok(());
        }
        self.wait_for_stream(&producer, |_| Ok(()))
    }

    /// Orders later work behind all that `producer` has so far. The trace leaves the wait out,
    /// since the program cannot rely on it.
    #[cold]
    fn wait_for_stream(
        &self,
        producer: &Arc<Core>,
        check: impl FnOnce(&LockedQueue<'_>) -> Result<()>,
    ) -> Result<()> {
        let record = |queue: &mut LockedQueue<'_>| {
            check(queue).and_then(|()| queue.record(EventKind::Ordering))
        };
        let event = quietly(|| producer.with_queue(record))?;
        if producer.device == self.device() {
            event.hide_waits();
            return trace_hooks::muted(|| self.wait_event(&event));
        }
        // No stream can wait for another device's, so the host does.
        let timeout = self.timeout();
        if event.completes_by(Deadline::after(timeout)) {
            return Ok(());
        }
        let message = format!(
            "earlier work on device {} still used the buffer's memory after {timeout:?}; \
             synchronize the buffer's stream first",
            producer.device.logical_id()
        );
        Err(Error::new(ErrorKind::Timeout, message))
    }
}

fn used_by_failed() -> Error {
    Error::new(
        ErrorKind::Poisoned,
        "the pool gave out this memory behind work that has since failed, and may still touch it; \
         drop the failed stream and its communicators first, or allocate anew",
    )
}

#[cfg(all(test, feature = "mock"))]
mod tests {
    use std::{sync::mpsc, time::Duration};

    use crate::{Device, ErrorKind, Operand, Result, memory::Sealed, testing};

    #[test]
    fn the_host_waits_for_the_earlier_owner_of_another_devices_piece() -> Result<()> {
        let home = Device::new(0)?.new_stream()?;
        let other = Device::new(1)?.new_stream()?;
        let (open, gate) = mpsc::channel::<()>();
        let mut old = home.alloc::<u8>(4)?;
        testing::kernel(&home, "gate", &[Operand::output(&mut old)], move |_| {
            let _ = gate.recv_timeout(Duration::from_secs(60));
            Ok(())
        })?;
        drop(old);
        let new = home.alloc::<u8>(4)?;
        let launch = || other.enqueue_own(&[Operand::keep(new.span().allocation)], |_| Ok(()));
        other.set_timeout(Duration::from_millis(20));
        assert_eq!(launch().unwrap_err().kind(), ErrorKind::Timeout);
        other.set_timeout(home.timeout());
        drop(open);
        launch()
    }
}
