//! A link's work in order, and what is known to have succeeded.
//!
//! CANN reports a failed task only to a synchronize of its stream, never to an event. So that one
//! transfer can be confirmed while later ones still run, those go to another of the link's streams,
//! its lanes. The endpoint keeps the lanes in order, as the link's single fence signal requires.
//! Work is numbered, and each lane holds a consecutive run of what is unconfirmed.

use std::{
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use acl::{Event, Stream, call, internal::Endpoint};
use cann_sys::{HcclDataType, HcclOneSideOpDesc};
use parking_lot::{Mutex, MutexGuard};

use super::{
    Extent,
    plan::Direction,
    raw::{Handle, RawComm},
};
use crate::{Error, ErrorKind, Result, net::Deadline};

/// The most descriptors that one call takes.
const BATCH: usize = 256;
/// Beyond this many unfinished transfers that are watched, the latest complete together.
const LANES: usize = 8;
/// An abort does not stop the AI CPU from expanding a batch. HIXL pauses this long before teardown.
const ABORT_PAUSE: Duration = Duration::from_millis(100);
/// How long a failure waits for a call in progress, before it takes that for unfinished work.
const GLANCE: Duration = Duration::from_millis(10);

pub(super) struct Lane {
    pub(super) stream: Stream,
    /// The number of its latest work.
    last: AtomicU64,
}

/// Stands for all work up to a number. While it lives, later work avoids its lane.
#[derive(Clone)]
pub(super) struct Ticket {
    pub(super) lane: Arc<Lane>,
    number: u64,
}

/// The end of the queue.
struct Tail {
    lane: usize,
    number: u64,
    batch: Batch,
}

struct Batch(Vec<HcclOneSideOpDesc>);

// SAFETY: the pointers are addresses for the vendor's calls, and are never dereferenced here.
unsafe impl Send for Batch {}

pub(super) struct Queue {
    lanes: [OnceLock<Arc<Lane>>; LANES],
    endpoint: Arc<Endpoint>,
    comm: Handle,
    tail: Mutex<Tail>,
    confirmed: AtomicU64,
    /// Why no more work is taken.
    ended: OnceLock<Error>,
    /// When unfinished work was discarded.
    aborted: OnceLock<Instant>,
    on_failure: Box<dyn Fn(&Error) + Send + Sync>,
}

impl Queue {
    pub(super) fn new(
        device: acl::Device,
        comm: RawComm,
        rank: usize,
        timeout: Duration,
        on_failure: impl Fn(&Error) + Send + Sync + 'static,
    ) -> Result<Self> {
        let queue = Self {
            lanes: Default::default(),
            comm: comm.handle(),
            endpoint: Endpoint::new(device, rank, timeout, comm),
            tail: Mutex::new(Tail {
                lane: 0,
                number: 0,
                batch: Batch(Vec::with_capacity(BATCH)),
            }),
            confirmed: AtomicU64::new(0),
            ended: OnceLock::new(),
            aborted: OnceLock::new(),
            on_failure: Box::new(on_failure),
        };
        queue.lane(0)?;
        Ok(queue)
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The communicator, which is live as long as `self`.
    pub(super) fn comm(&self) -> Handle {
        self.comm
    }

    pub(super) fn check(&self) -> Result<()> {
        (self.ended.get()).map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Queues `extents`, whose offsets are addresses.
    ///
    /// # Safety
    /// Each must lie in one bound region at this end, and in one of the peer's.
    pub(super) unsafe fn submit(
        &self,
        direction: Direction,
        extents: impl Iterator<Item = Extent>,
    ) -> Result<Ticket> {
        let (api, comm) = (self.endpoint.device().api(), self.comm);
        let peer = 1 - self.endpoint.rank() as u32;
        let mut descriptors = extents.map(|extent| HcclOneSideOpDesc {
            localAddr: ptr::with_exposed_provenance_mut(extent.local),
            remoteAddr: ptr::without_provenance_mut(extent.remote),
            count: extent.len as u64,
            dataType: HcclDataType::HCCL_DATA_TYPE_UINT8,
        });
        let launch = |batch: &mut Batch, stream| {
            let (comm, first, len) = (comm.raw(), batch.0.as_mut_ptr(), batch.0.len() as u32);
            // SAFETY: the caller vouches for the ranges. The stream keeps the endpoint, and so the
            // communicator and its regions. The vendor is done with the batch when it returns.
            unsafe {
                match direction {
                    Direction::Put => call!(api, HcclBatchPut(comm, peer, first, len, stream)),
                    Direction::Get => call!(api, HcclBatchGet(comm, peer, first, len, stream)),
                }
            }
        };
        self.append(|stream, batch| {
            loop {
                batch.0.clear();
                batch.0.extend(descriptors.by_ref().take(BATCH));
                if batch.0.is_empty() {
                    return Ok(());
                }
                // Even a refusal may leave part of the transfer queued.
                (self.endpoint.enqueue(stream, &[], |raw| launch(batch, raw)))
                    .map_err(|error| match error.kind() {
                        ErrorKind::InvalidInput => error.with_kind(ErrorKind::Vendor),
                        _ => error,
                    })
                    .map_err(|error| spoiled(self.fail(error)))?;
            }
        })
    }

    /// Makes later work wait for `event`.
    pub(super) fn wait_event(&self, event: &Event) -> Result<()> {
        let wait = |stream: &Stream, _: &mut Batch| {
            stream.wait_event(event)?;
            // This makes the wait the endpoint's last work, which other lanes follow.
            self.endpoint.enqueue(stream, &[], |_| Ok(()))
        };
        self.append(wait).map(drop)
    }

    fn append(&self, work: impl FnOnce(&Stream, &mut Batch) -> Result<()>) -> Result<Ticket> {
        let mut tail = self.tail()?;
        self.check()?;
        tail.lane = self.choose_lane(&tail)?;
        let lane = self.lane(tail.lane)?;
        work(&lane.stream, &mut tail.batch)?;
        tail.number += 1;
        lane.last.store(tail.number, SeqCst);
        self.ticket(&tail)
    }

    fn choose_lane(&self, tail: &Tail) -> Result<usize> {
        let is_free = |lane: &Arc<Lane>| self.has_confirmed(lane.last.load(SeqCst));
        let current = self.lane(tail.lane)?;
        if Arc::strong_count(current) == 1 || is_free(current) {
            return Ok(tail.lane);
        }
        if let Some(oldest) = self.oldest() {
            self.confirm_if_idle(oldest)?;
        }
        let free = (self.lanes.iter()).position(|lane| lane.get().is_none_or(is_free));
        // A device that is out of streams only makes transfers complete together.
        Ok((free.filter(|&lane| self.lane(lane).is_ok())).unwrap_or(tail.lane))
    }

    /// Makes the lane if it is new, for which the caller holds the tail.
    fn lane(&self, index: usize) -> Result<&Arc<Lane>> {
        if let Some(lane) = self.lanes[index].get() {
            return Ok(lane);
        }
        let stream = self.endpoint.device().new_stream()?;
        stream.set_timeout(self.endpoint.timeout());
        let last = AtomicU64::new(0);
        Ok(self.lanes[index].get_or_init(|| Arc::new(Lane { stream, last })))
    }

    fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter().map_while(|lane| Some(&**lane.get()?))
    }

    fn tail(&self) -> Result<MutexGuard<'_, Tail>> {
        let timeout = self.endpoint.timeout();
        self.tail.try_lock_for(timeout).ok_or_else(|| {
            let message = format!("another thread's call on this link took over {timeout:?}");
            self.fail(Error::new(ErrorKind::Timeout, message))
        })
    }

    fn ticket(&self, tail: &Tail) -> Result<Ticket> {
        Ok(Ticket {
            lane: self.lane(tail.lane)?.clone(),
            number: tail.number,
        })
    }

    /// A ticket for all work so far.
    pub(super) fn so_far(&self) -> Result<Ticket> {
        self.ticket(&*self.tail()?)
    }

    /// Takes no more work, and gives a ticket for what it has.
    pub(super) fn end(&self, cause: Error) -> Result<Ticket> {
        self.ended.get_or_init(|| cause);
        self.so_far()
    }

    fn has_confirmed(&self, number: u64) -> bool {
        self.confirmed.load(SeqCst) >= number
    }

    pub(super) fn is_confirmed(&self, ticket: &Ticket) -> bool {
        self.has_confirmed(ticket.number)
    }

    /// The lane with the earliest work that is unconfirmed.
    fn oldest(&self) -> Option<&Lane> {
        let confirmed = self.confirmed.load(SeqCst);
        let lanes = self.lanes().map(|lane| (lane.last.load(SeqCst), lane));
        let unconfirmed = lanes.filter(|(last, _)| *last > confirmed);
        Some(unconfirmed.min_by_key(|(last, _)| *last)?.1)
    }

    /// Blocks until the ticket's work has succeeded. Anything else fails the link.
    pub(super) fn wait(&self, ticket: &Ticket, deadline: Deadline) -> Result<()> {
        // In this order, a lane that another thread confirms meanwhile is not taken for a later one.
        while let Some(lane) = self.oldest()
            && !self.is_confirmed(ticket)
        {
            self.confirm(lane, deadline.remaining())?;
        }
        Ok(())
    }

    /// Like [`wait`](Self::wait), without blocking.
    pub(super) fn poll(&self, ticket: &Ticket) -> Result<bool> {
        // Holding the tail keeps an idle lane idle.
        if let Some(_tail) = self.tail.try_lock() {
            while let Some(lane) = self.oldest()
                && !self.is_confirmed(ticket)
                && self.confirm_if_idle(lane)?
            {}
        }
        Ok(self.is_confirmed(ticket))
    }

    fn confirm_if_idle(&self, lane: &Lane) -> Result<bool> {
        let idle = lane.stream.query().map_err(|error| self.fail(error))?;
        if idle {
            self.confirm(lane, self.endpoint.timeout())?;
        }
        Ok(idle)
    }

    fn confirm(&self, lane: &Lane, timeout: Duration) -> Result<()> {
        let last = lane.last.load(SeqCst);
        (lane.stream.synchronize_timeout(timeout)).map_err(|error| self.fail(error))?;
        // A failure is reported to one waiter only, and a discarded queue looks like a finished one.
        if self.aborted.get().is_some() {
            return self.check();
        }
        self.confirmed.fetch_max(last, SeqCst);
        Ok(())
    }

    /// Ends the link at once and discards its unfinished work. Returns the first cause.
    #[cold]
    pub(super) fn fail(&self, cause: Error) -> Error {
        let device = self.endpoint.device().logical_id();
        let cause = self.ended.get_or_init(|| cause.on_device(device));
        if self.aborted.set(Instant::now()).is_err() {
            return cause.clone();
        }
        // If all work has succeeded, the streams that waited for it are not to hear of a failure.
        if self.tail.try_lock_for(GLANCE).is_none() || self.oldest().is_some() {
            self.endpoint.poison(cause);
            for error in self.lanes().filter_map(|lane| lane.stream.abort().err()) {
                tracing::warn!("discarding a failed link's work: {error}");
            }
        }
        (self.on_failure)(cause);
        cause.clone()
    }

    /// Gives discarded work the time to come to rest.
    pub(super) fn settle(&self) {
        if let Some(aborted) = self.aborted.get()
            && self.oldest().is_some()
        {
            thread::sleep(ABORT_PAUSE.saturating_sub(aborted.elapsed()));
        }
    }

    /// Destroys the lanes and then the communicator.
    pub(super) fn release(self) -> Result<()> {
        drop(self.lanes);
        self.endpoint.release()
    }
}

/// The error of a transfer that has failed.
#[cold]
pub(super) fn spoiled(error: Error) -> Error {
    error.with_hint("the link has failed, and all of the transfer's destination is undefined")
}
