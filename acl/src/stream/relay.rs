//! Making a stream wait for an event of another context.
//!
//! CANN does not support that wait, and skips it once the event's stream has failed. So a relay, a
//! stream in the event's context, waits for the event and then writes a word of device memory, and
//! the stream waits for that word. After a failure the word is never written.

use std::sync::Arc;

use cann_sys::{ACL_STREAM_WAIT_VALUE_GEQ, aclrtMemcpyKind};

use super::{LockedQueue, Stream, core::Origin};
use crate::{
    Device, DeviceBuffer, Event, Result, context::Context, internal::prelude::*, memory::Sealed,
};

/// The last epoch that a relay has passed.
pub(super) fn read(word: &DeviceBuffer<u64>) -> Result<u64> {
    let mut epoch = 0u64;
    let direction = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_HOST;
    let to = (&raw mut epoch).cast();
    // SAFETY: both hold one `u64`.
    unsafe {
        word.device()
            .copy_now(to, word.as_raw(), size_of::<u64>(), direction)
    }?;
    Ok(epoch)
}

/// A word of device memory that holds 0.
pub(super) fn new_word(device: Device) -> Result<DeviceBuffer<u64>> {
    let word = device.alloc::<u64>(1)?;
    let direction = aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_DEVICE;
    let zero = 0u64;
    // SAFETY: both hold one `u64`.
    unsafe {
        device.copy_now(
            word.as_raw(),
            (&raw const zero).cast(),
            size_of::<u64>(),
            direction,
        )
    }?;
    Ok(word)
}

fn new_relay(context: &Arc<Context>) -> Result<Arc<Stream>> {
    let word = new_word(context.device())?;
    Stream::create(context.clone(), Origin::Relay(word)).map(Arc::new)
}

impl LockedQueue<'_> {
    /// Makes later work wait for `event`, which is of `context` and not of this stream's.
    pub(crate) fn wait_through_relay(
        &mut self,
        event: &Event,
        context: &Arc<Context>,
    ) -> Result<()> {
        self.require_uncaptured("queue a wait for a link's event on")?;
        let relay = self.relay_in(context)?;
        let Origin::Relay(word) = &relay.core.origin else {
            unreachable!("`new_relay` made it");
        };
        let api = context.device().api();
        let epoch = relay.core.with_queue(|queue| {
            queue.wait_event(event)?;
            let epoch = queue.close_epoch();
            // SAFETY: the locked queue holds the relay open, and the relay owns the word.
            unsafe { call!(api, aclrtValueWrite(word.as_raw(), epoch, 0, queue.raw())) }?;
            Ok(epoch)
        })?;
        self.follow(&relay.core, epoch, None)?;
        self.keep_memory(word.span().allocation);
        let at_least = ACL_STREAM_WAIT_VALUE_GEQ;
        // SAFETY: the locked queue holds the stream open, and has just kept the word.
        unsafe {
            call!(
                api,
                aclrtValueWait(word.as_raw(), epoch, at_least, self.raw())
            )
        }
    }

    /// Each stream has relays of its own, so that it waits for nothing but its own events.
    fn relay_in(&mut self, context: &Arc<Context>) -> Result<Arc<Stream>> {
        let has_failed = |relay: &Arc<Stream>| relay.core.has_failed();
        while let Some(index) = self.in_flight().relays.iter().position(has_failed) {
            // Closing a failed stream takes a while, so that is left to the next release.
            let failed = self.in_flight_mut().relays.swap_remove(index);
            self.keep(&failed);
        }
        let relays = &mut self.in_flight_mut().relays;
        let is_there = |relay: &&Arc<Stream>| Arc::ptr_eq(&relay.core.context, context);
        if let Some(relay) = relays.iter().find(is_there) {
            return Ok(relay.clone());
        }
        let relay = new_relay(context)?;
        relays.push(relay.clone());
        Ok(relay)
    }
}
