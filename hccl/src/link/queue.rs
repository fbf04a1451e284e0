//! A link's work in order, on a stream in a context of its own.
//!
//! One failed task ends its whole context, so a dead peer then stops neither compute nor another
//! link. Each transfer has an event behind it, and is confirmed without waiting for later ones.

use std::{
    collections::VecDeque,
    ptr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use acl::{
    Event, Stream, call,
    internal::{CommState, Deadline, RawHandle, prelude::*, quietly, trace_hooks},
};
use cann_sys::{HcclDataType, HcclOneSideOpDesc};
use parking_lot::{Mutex, MutexGuard};

use super::{Extent, bridge::Bridges, plan::Direction, raw::RawComm};
use crate::{Error, ErrorKind, Result};

/// The most descriptors that one call takes.
const BATCH: usize = 256;
/// The most events that are kept for later transfers.
const SPARE_EVENTS: usize = 64;
/// How long a failure waits for a call in progress, before it takes that for unfinished work.
const LOCK_TIMEOUT: Duration = Duration::from_millis(10);

/// Stands for all of a link's work up to some point.
#[derive(Clone)]
pub(super) struct Ticket {
    pub(super) event: Event,
    /// Later tickets have higher numbers.
    pub(super) number: u64,
}

/// The end of the queue.
struct Tail {
    /// The tickets that are not known to have succeeded, and the last in any case.
    tickets: VecDeque<Ticket>,
    /// Whether work has been queued behind the last ticket.
    has_more: bool,
    spare: Vec<Event>,
    batch: Batch,
}

struct Batch(Vec<HcclOneSideOpDesc>);

// SAFETY: the pointers are addresses for the vendor's calls, and are never dereferenced here.
unsafe impl Send for Batch {}

impl Tail {
    /// A ticket for all work so far. An event that nobody else holds is used again.
    fn ticket(&mut self, stream: &Stream) -> Result<Ticket> {
        let number = match self.tickets.back() {
            Some(last) if !self.has_more => return Ok(last.clone()),
            last => last.map_or(0, |last| last.number + 1),
        };
        let unwatched = self.tickets.pop_back_if(|last| !last.event.is_shared());
        let event = match unwatched
            .map(|last| last.event)
            .or_else(|| self.spare.pop())
        {
            Some(mut event) => stream.record_into(&mut event).map(|()| event)?,
            None => stream.record()?,
        };
        while let Some(old) = self
            .tickets
            .pop_front_if(|old| old.event.is_known_complete())
        {
            if !old.event.is_shared() && self.spare.len() < SPARE_EVENTS {
                self.spare.push(old.event);
            }
        }
        let ticket = Ticket { event, number };
        self.tickets.push_back(ticket.clone());
        self.has_more = false;
        Ok(ticket)
    }
}

pub(super) struct Queue {
    stream: Stream,
    bridges: Bridges,
    tail: Mutex<Tail>,
    state: Arc<CommState>,
    comm: RawHandle,
    /// Why no more work is taken.
    ended: OnceLock<Error>,
    /// Tells the link's worker of a failure.
    on_failure: Box<dyn Fn(&Error) + Send + Sync>,
}

impl Queue {
    pub(super) fn new(
        comm: RawComm,
        rank: usize,
        timeout: Duration,
        on_failure: impl Fn(&Error) + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let device = comm.comm_context().device();
        let stream = Stream::isolated(device)?;
        stream.set_timeout(timeout);
        let regions = comm.regions().to_vec();
        let queue = Arc::new(Self {
            stream,
            bridges: Bridges::default(),
            tail: Mutex::new(Tail {
                tickets: VecDeque::with_capacity(SPARE_EVENTS),
                has_more: false,
                spare: Vec::with_capacity(SPARE_EVENTS),
                batch: Batch(Vec::with_capacity(BATCH)),
            }),
            comm: comm.handle(),
            state: CommState::new(device, rank, timeout, comm),
            ended: OnceLock::new(),
            on_failure: Box::new(on_failure),
        });
        for region in &regions {
            region.registration().attach(queue.comm, &queue);
        }
        Ok(queue)
    }

    pub(super) fn state(&self) -> &CommState {
        &self.state
    }

    /// The communicator, which is live as long as `self`.
    pub(super) fn comm(&self) -> RawHandle {
        self.comm
    }

    /// Fails if the link is known to have ended.
    pub(super) fn check(&self) -> Result<()> {
        match self.ended.get() {
            Some(cause) => Err(cause.clone().seen()),
            None => self.stream.check().map_err(|error| self.end_failed(error)),
        }
    }

    /// Like [`check`](Self::check), and asks the vendor about work that nobody has waited for.
    pub(super) fn probe(&self) -> Result<()> {
        let is_confirmed = |tail: MutexGuard<'_, Tail>| {
            let last = tail.tickets.back();
            !tail.has_more && last.is_none_or(|last| last.event.is_known_complete())
        };
        if self.ended.get().is_none() && !self.tail.try_lock().is_some_and(is_confirmed) {
            let _ = quietly(|| self.stream.probe());
        }
        self.check()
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
        let api = self.state.device().api();
        let comm = self.comm;
        let peer = 1 - self.state.rank() as u32;
        let mut descriptors = extents.map(|extent| HcclOneSideOpDesc {
            localAddr: ptr::with_exposed_provenance_mut(extent.local),
            remoteAddr: ptr::without_provenance_mut(extent.remote),
            count: extent.len as u64,
            dataType: HcclDataType::HCCL_DATA_TYPE_UINT8,
        });
        let launch = |batch: &mut Batch, stream| {
            let comm = comm.raw();
            let first = batch.0.as_mut_ptr();
            let len = batch.0.len() as u32;
            // SAFETY: the caller vouches for the ranges. The stream keeps the `CommState`, and so
            // the communicator and its regions. The vendor is done with the batch when it returns.
            unsafe {
                match direction {
                    Direction::Put => call!(api, HcclBatchPut(comm, peer, first, len, stream)),
                    Direction::Get => call!(api, HcclBatchGet(comm, peer, first, len, stream)),
                }
            }
        };
        let mut tail = self.tail()?;
        self.check()?;
        let queued = loop {
            let Tail {
                batch, has_more, ..
            } = &mut *tail;
            batch.0.clear();
            batch.0.extend(descriptors.by_ref().take(BATCH));
            if batch.0.is_empty() {
                break tail.ticket(&self.stream);
            }
            *has_more = true;
            if let Err(error) = self
                .state
                .enqueue(&self.stream, &[], |raw| launch(batch, raw))
            {
                break Err(error);
            }
        };
        drop(tail);
        // Even a refusal may leave part of the transfer queued.
        queued.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => self.fail_transfer(error.with_kind(ErrorKind::Vendor)),
            _ => self.fail_transfer(error),
        })
    }

    /// Makes later work wait for `event`. If that is known to have failed, so does the link: its
    /// later work would rest on it.
    pub(super) fn wait_event(&self, event: &Event) -> Result<()> {
        let mut tail = self.tail()?;
        self.check()?;
        match self.stream.wait_event(event) {
            Ok(()) => tail.has_more = true,
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
            Err(error) => return Err(self.end_failed(error)),
        }
        Ok(())
    }

    fn tail(&self) -> Result<MutexGuard<'_, Tail>> {
        let timeout = self.state.timeout();
        self.tail.try_lock_for(timeout).ok_or_else(|| {
            let message = format!("another thread's call on this link took over {timeout:?}");
            self.abort(Error::new(ErrorKind::Timeout, message))
        })
    }

    /// A ticket for all work so far. It fails if the link has ended.
    pub(super) fn so_far(&self) -> Result<Ticket> {
        let mut tail = self.tail()?;
        self.check()?;
        let ticket = tail.ticket(&self.stream);
        ticket.map_err(|error| self.end_failed(error))
    }

    /// Takes no more work, and gives a ticket for what it has.
    pub(super) fn end(&self, cause: Error) -> Result<Ticket> {
        let mut tail = self.tail()?;
        self.ended.set(cause).or_else(|_| self.check())?;
        tail.ticket(&self.stream)
    }

    /// An event behind the ticket's work, in the context of the device's other streams.
    pub(super) fn bridge(&self, ticket: &Ticket) -> Result<Event> {
        self.bridges.record(&self.stream, ticket)
    }

    /// Ends the link for a wait that has failed, and gives the error of its transfer.
    #[cold]
    pub(super) fn fail_transfer(&self, error: Error) -> Error {
        let has_failed_work = quietly(|| self.stream.check().is_err());
        let cause = if has_failed_work {
            self.end_failed(error)
        } else {
            self.abort(error)
        };
        cause.with_hint("the link has failed, and all of the transfer's destination is undefined")
    }

    /// Takes no more work, and leaves the rest to the worker. It lets sound transfers land, and
    /// announces them, before it ends the link. Returns the first cause.
    #[cold]
    fn end_failed(&self, cause: Error) -> Error {
        let device = self.state.device().logical_id();
        let cause = cause.on_device(device).seen();
        let first = self.ended.get_or_init(|| cause.clone());
        (self.on_failure)(&cause);
        first.clone().seen()
    }

    /// Ends the link at once, and discards its unfinished work. Returns the first cause.
    #[cold]
    pub(super) fn abort(&self, cause: Error) -> Error {
        let first = self.end_failed(cause);
        if self.is_busy()
            && let Err(error) = self.stream.abort_with(&first)
        {
            tracing::warn!("discarding a failed link's work: {error}");
        }
        first
    }

    fn is_busy(&self) -> bool {
        let Some(tail) = self.tail.try_lock_for(LOCK_TIMEOUT) else {
            return true;
        };
        let is_complete = |last: &Ticket| matches!(quietly(|| last.event.query()), Ok(true));
        tail.has_more || !trace_hooks::internal(|| tail.tickets.back().is_none_or(is_complete))
    }

    /// Waits for the transfers that come before the link's failure.
    pub(super) fn finish_sound_work(&self) {
        let deadline = Deadline::after(self.state.timeout());
        let tickets = self.tail().map(|tail| tail.tickets.clone());
        for ticket in tickets.unwrap_or_default() {
            if ticket
                .event
                .synchronize_timeout(deadline.remaining())
                .is_err()
            {
                return;
            }
        }
    }

    /// Like [`abort`](Self::abort). After success, this end's work touches no more memory.
    pub(super) fn stop(&self, cause: Error) -> Result<()> {
        let first = self.end_failed(cause);
        if self.is_busy() {
            self.stream.stop(&first)?;
        }
        Ok(())
    }

    /// Destroys the streams and then the communicator.
    pub(super) fn release(self) -> Result<()> {
        drop((self.stream, self.bridges, self.tail));
        self.state.release()
    }
}
