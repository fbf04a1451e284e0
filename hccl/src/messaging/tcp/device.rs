//! Device payloads: the receiver reads them from the sender's pool, over a one-sided link.

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use acl::{Device, Feature, Runtime, SharedBuffer, internal::prelude::*};

use crate::{
    Error, ErrorKind, Result,
    link::{Extent, Link, LinkBuilder, RemoteRegion, Transfer},
    messaging::{Envelope, payload::AnyBuffer, transport::Id},
};

const POLL_INTERVALS: Range<Duration> = Duration::from_micros(10)..Duration::from_millis(1);

/// The index of a pool, in order of their names, and a byte offset in it.
pub(super) type PoolOffset = [u64; 2];

/// This end's device and the address ranges of its pools, if it has any.
pub(super) struct Pools(Option<(Device, Vec<Range<usize>>)>);

impl Pools {
    pub(super) fn new(builder: Option<&LinkBuilder>) -> Self {
        Self(builder.map(LinkBuilder::addresses))
    }

    pub(super) fn find(&self, buffer: &SharedBuffer<u8>) -> Result<PoolOffset> {
        let Some((device, pools)) = &self.0 else {
            return Err(if Runtime::get()?.supports(Feature::OneSided) {
                Error::invalid(
                    "device memory travels only between pools, and this endpoint has none; \
                 give them to `Config::with_device_pools` before connecting",
                )
            } else {
                Error::new(
                    ErrorKind::Unsupported,
                    "device memory travels by the one-sided calls, which this CANN lacks; \
                 use 8.5 or later, or download the data and send that",
                )
            });
        };
        let start = buffer.as_raw().addr();
        let holds = |pool: &Range<usize>| pool.start <= start && start + buffer.len() <= pool.end;
        match pools.iter().position(holds) {
            Some(index) if buffer.device() == *device => {
                Ok([index as u64, (start - pools[index].start) as u64])
            }
            _ => Err(Error::invalid(format!(
                "the {} bytes at {start:#x} on device {} lie in none of this endpoint's device \
                 pools; cut the buffer from one with `share`, or copy it there",
                buffer.len(),
                buffer.device().logical_id()
            ))),
        }
    }
}

/// A receive whose bytes are on their way.
pub(super) struct Get {
    pub(super) id: Id,
    pub(super) envelope: Envelope,
    pub(super) buffer: AnyBuffer,
    /// `None` if it could not be queued, and the peer then counts as lost.
    transfer: Option<Transfer>,
    start: Instant,
}

/// The link to one peer, and the receives on it, which end in order.
pub(super) struct Gets {
    link: Link,
    pools: Vec<RemoteRegion>,
    pending: VecDeque<Get>,
}

impl Gets {
    pub(super) fn new(link: Link) -> Self {
        Self {
            pools: link.remote_regions().collect(),
            link,
            pending: VecDeque::new(),
        }
    }

    pub(super) fn start(
        &mut self,
        id: Id,
        envelope: Envelope,
        buffer: AnyBuffer,
        [pool, offset]: PoolOffset,
    ) -> Result<()> {
        let queued = match (self.pools.get(pool as usize), buffer.on_device()) {
            (Some(pool), Some(bytes)) => {
                let extent = Extent::new(0, offset as usize, envelope.byte_len());
                self.link.get(
                    &mut bytes.view_mut(),
                    pool,
                    (!envelope.is_empty()).then_some(extent),
                )
            }
            _ => Err(Error::new(
                ErrorKind::Refused,
                "the peer named a device pool that it does not have",
            )),
        };
        let outcome = queued.as_ref().map(drop).map_err(Error::clone);
        let transfer = queued.ok();
        let start = Instant::now();
        self.pending.push_back(Get {
            id,
            envelope,
            buffer,
            transfer,
            start,
        });
        outcome
    }

    /// The oldest receive, if its transfer has finished.
    pub(super) fn pop_finished(&mut self) -> Result<Option<Get>> {
        let oldest = self.pending.front().and_then(|get| get.transfer.as_ref());
        let is_finished = oldest.map_or(Ok(false), Transfer::query)?;
        Ok(self.pending.pop_front_if(|_| is_finished))
    }

    /// How soon to query again. A device cannot wake a thread, so transfers are polled.
    pub(super) fn poll_interval(&self) -> Option<Duration> {
        let age = self.pending.front()?.start.elapsed();
        Some((age / 4).clamp(POLL_INTERVALS.start, POLL_INTERVALS.end))
    }

    pub(super) fn into_parts(self) -> (Link, impl Iterator<Item = (Id, AnyBuffer)>) {
        (
            self.link,
            self.pending.into_iter().map(|get| (get.id, get.buffer)),
        )
    }
}
