//! A link's transfers, which run in order on a stream in a context of its own.
//!
//! One failed task ends its whole context. With a context for each link, a dead peer stops neither
//! compute nor another link. An event is recorded after each transfer, so a wait for one transfer
//! does not wait for later ones.

use std::{iter::Peekable, ptr, sync::Arc, time::Duration};

use acl::{
    Event, Stream, call,
    internal::{
        CommState, Deadline, FirstError, Group, RawHandle, log_failure, prelude::*, quietly,
        trace_hooks,
    },
};
use cann_sys::{HcclDataType, HcclOneSideOpDesc};
use parking_lot::{Mutex, MutexGuard};

use super::{
    Extent,
    bridge::Bridges,
    buffers::Buffers,
    builder::TIMEOUT_SETTING,
    ending::Ending,
    monitor::{Monitor, TransferLabel},
    plan::Direction,
    raw::RawComm,
    staging::{Staging, rearrange},
    steps::Step,
    tail::{Batch, CALLS_PER_MARK, Tail},
};
use crate::{Counters, Error, ErrorKind, Result};

pub(super) use super::tail::Position;

/// The most descriptors that one call takes.
pub(super) const MAX_BATCH: usize = 256;
/// How long an abort waits for the queue's lock. If another call holds it for longer, the abort
/// assumes that there is unfinished work.
const LOCK_TIMEOUT: Duration = Duration::from_millis(10);

pub(super) struct Queue {
    stream: Stream,
    bridges: Bridges,
    tail: Mutex<Tail>,
    state: Arc<CommState>,
    comm: RawHandle,
    /// With the buffers of the link's regions, between which and it the operator copies.
    staging: Option<(Staging, Buffers)>,
    /// Why no more work is taken.
    ended: FirstError,
    pub(super) monitor: Monitor,
    pub(super) ending: Ending,
    /// Tells the link's worker of a failure.
    on_failure: Box<dyn Fn(&Error) + Send + Sync>,
}

impl Queue {
    pub(super) fn new(
        comm: RawComm,
        group: Group,
        rank: usize,
        timeout: Duration,
        on_failure: impl Fn(&Error) + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let device = comm.comm_context().device();
        let stream = Stream::isolated(device)?;
        stream.set_timeout_from(timeout, TIMEOUT_SETTING);
        let regions = comm.regions().to_vec();
        let buffers = || regions.iter().map(|it| it.registration().buffer.clone());
        let staging = comm.staging().cloned();
        let staging = staging.map(|staging| (staging, Buffers::new(buffers().collect())));
        let queue = Arc::new(Self {
            stream,
            bridges: Bridges::default(),
            tail: Mutex::new(Tail::new()),
            comm: comm.handle(),
            staging,
            state: CommState::new(device, rank, timeout, group, comm),
            ended: FirstError::default(),
            monitor: Monitor::default(),
            ending: Ending::default(),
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

    pub(super) fn counters(&self) -> Counters {
        self.monitor.counters(&self.state)
    }

    /// The communicator, which is live as long as `self`.
    pub(super) fn comm(&self) -> RawHandle {
        self.comm
    }

    /// Fails if the link is known to have ended.
    pub(super) fn check(&self) -> Result<()> {
        match self.ended.get() {
            Some(cause) => Err(cause.clone().seen()),
            None => self
                .stream
                .check()
                .map_err(|error| self.record_failure(error)),
        }
    }

    /// Like [`check`](Self::check), and asks the vendor about work that nobody has waited for.
    pub(super) fn probe(&self) -> Result<()> {
        let is_confirmed = |tail: MutexGuard<'_, Tail>| {
            let last = tail.positions.back();
            !tail.has_unrecorded_work && last.is_none_or(|last| last.event.is_known_complete())
        };
        if self.ended.get().is_none() && !self.tail.try_lock().is_some_and(is_confirmed) {
            let _ = quietly(|| self.stream.probe());
        }
        self.check()
    }

    /// Queues `extents`, whose offsets are addresses. It blocks while the stream is full.
    ///
    /// # Safety
    /// Each must lie in one bound region at this end, and in one of the peer's.
    pub(super) unsafe fn submit(
        &self,
        direction: Direction,
        extents: impl Iterator<Item = Extent>,
    ) -> Result<Position> {
        let mut extents = extents.peekable();
        let mut transfer = None;
        loop {
            let mut tail = self.lock_with_room()?;
            // SAFETY: the caller vouches for the extents.
            let queued =
                unsafe { self.queue_batches(&mut tail, direction, &mut extents, &mut transfer) };
            let position = queued.and_then(|()| tail.position(&self.stream));
            drop(tail);
            let position = position.map_err(|error| self.fail_submission(error))?;
            if extents.peek().is_none() {
                return Ok(position);
            }
        }
    }

    /// Blocks while the stream is full. It fails if the link has ended.
    pub(super) fn wait_for_room(&self) -> Result<()> {
        self.lock_with_room().map(drop)
    }

    /// Waits without the lock, so that requests and notifications go on.
    fn lock_with_room(&self) -> Result<MutexGuard<'_, Tail>> {
        loop {
            let tail = self.lock_tail()?;
            self.check()?;
            let Some(position) = tail.blocking_position().cloned() else {
                return Ok(tail);
            };
            drop(tail);
            // The program does not learn of this wait, so it must hide none of its races.
            trace_hooks::internal(|| position.event.synchronize())
                .map_err(|error| self.fail_wait(&position, error))?;
        }
    }

    /// Queues a step, with no other work in between. Beside the position after it, this gives the
    /// outcome of queueing its operators, whose refusal does the link no harm.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), and the step must use no more staging than the link has.
    pub(super) unsafe fn submit_step(
        &self,
        direction: Direction,
        step: &Step,
    ) -> Result<(Position, Result<()>)> {
        let staging = self.staging.as_ref().filter(|_| step.staging_len > 0);
        let copy = |tail: &mut Tail| {
            let Some((staging, regions)) = staging else {
                return Ok(());
            };
            tail.add_calls(step.copies.len());
            rearrange(&self.stream, direction, step, regions, &staging.buffer)
        };
        let start = staging.map_or(0, |(staging, _)| staging.region.bytes().start);
        let extents = step.direct.iter().copied().chain(step.staged_from(start));
        let mut extents = extents.peekable();
        let mut tail = self.lock_tail()?;
        self.check()?;
        let mut queue = || {
            if direction == Direction::Put
                && let refused @ Err(_) = copy(&mut tail)
            {
                return Ok((tail.position(&self.stream)?, refused));
            }
            // SAFETY: the caller vouches for the extents, and the staging is a bound region.
            unsafe { self.queue_batches(&mut tail, direction, &mut extents, &mut None) }?;
            let copied = match direction {
                Direction::Put => Ok(()),
                Direction::Get => copy(&mut tail),
            };
            Ok((tail.position(&self.stream)?, copied))
        };
        let queued = queue();
        drop(tail);
        queued.map_err(|error| self.fail_submission(error))
    }

    /// Ends the link, since even a refusal may leave part of a transfer queued.
    #[cold]
    pub(super) fn fail_submission(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::InvalidInput => self.fail_transfer(error.with_kind(ErrorKind::Vendor)),
            _ => self.fail_transfer(error),
        }
    }

    /// Queues up to [`CALLS_PER_MARK`] batches of `extents`. `transfer` is what earlier calls have
    /// queued of them.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn queue_batches(
        &self,
        tail: &mut Tail,
        direction: Direction,
        extents: &mut Peekable<impl Iterator<Item = Extent>>,
        transfer: &mut Option<TransferLabel>,
    ) -> Result<()> {
        let api = self.state.device().api();
        let comm = self.comm;
        let peer = 1 - self.state.rank() as u32;
        let descriptor = |extent: Extent| HcclOneSideOpDesc {
            localAddr: ptr::with_exposed_provenance_mut(extent.local),
            remoteAddr: ptr::without_provenance_mut(extent.remote),
            count: extent.len as u64,
            dataType: HcclDataType::HCCL_DATA_TYPE_UINT8,
        };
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
        let transfer = transfer.get_or_insert(TransferLabel {
            number: tail.last_transfer.map_or(1, |last| last.number + 1),
            direction,
            byte_len: 0,
        });
        for _ in 0..CALLS_PER_MARK {
            if extents.peek().is_none() {
                break;
            }
            tail.add_calls(1);
            let batch = &mut tail.batch;
            batch.0.clear();
            (batch.0).extend(extents.by_ref().take(MAX_BATCH).map(descriptor));
            transfer.byte_len += batch.0.iter().map(|it| it.count as usize).sum::<usize>();
            tail.last_transfer = Some(*transfer);
            // The record is made with the last batch, when all bytes have been counted.
            let record = extents.peek().is_none().then(|| transfer.to_call(peer));
            self.state
                .enqueue(&self.stream, &[], record, |raw| launch(batch, raw))?;
        }
        Ok(())
    }

    /// Makes later work wait for `event`. If the event's work is known to have failed, the link
    /// fails too, because later transfers would send that work's output.
    pub(super) fn wait_event(&self, event: &Event) -> Result<()> {
        let mut tail = self.lock_tail()?;
        self.check()?;
        match self.stream.wait_event(event) {
            Ok(()) => tail.add_calls(1),
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
            Err(error) => return Err(self.record_failure(error)),
        }
        Ok(())
    }

    fn lock_tail(&self) -> Result<MutexGuard<'_, Tail>> {
        let timeout = self.state.timeout();
        self.tail.try_lock_for(timeout).ok_or_else(|| {
            let message = format!("another thread's call on this link took over {timeout:?}");
            self.abort(Error::new(ErrorKind::Timeout, message))
        })
    }

    /// The position after all work so far. It fails if the link has ended.
    /// `use_position` runs under the lock, so the link still takes work meanwhile.
    pub(super) fn with_current_position(
        &self,
        use_position: impl FnOnce(Position) -> Result<()>,
    ) -> Result<()> {
        let mut tail = self.lock_tail()?;
        self.check()?;
        let position = tail.position(&self.stream);
        use_position(position.map_err(|error| self.record_failure(error))?)
    }

    /// Refuses all later work with `cause`, and gives the position after the work so far.
    pub(super) fn stop_accepting(&self, cause: Error) -> Result<Position> {
        let mut tail = self.lock_tail()?;
        if self.ended.get().is_some() {
            self.check()?;
        }
        self.ended.set(&cause);
        tail.position(&self.stream)
    }

    /// An event for `position`, in the context of the device's other streams.
    pub(super) fn bridge(&self, position: &Position) -> Result<Event> {
        self.bridges.record(&self.stream, position)
    }

    /// Ends the link for a wait for `position` that has failed. A timeout then names the transfer,
    /// and says whether the peer still answers.
    #[cold]
    pub(super) fn fail_wait(&self, position: &Position, mut error: Error) -> Error {
        if error.kind() == ErrorKind::Timeout
            && let Some(peer) = self.monitor.describe_peer()
        {
            error = error.with_hint(peer);
        }
        let error = self.fail_transfer(error);
        match position.transfer {
            Some(transfer) if error.kind() == ErrorKind::Timeout => {
                let name = &self.state.group().name;
                error.with_hint(format!("the wait was for {transfer}, on {name:?}"))
            }
            _ => error,
        }
    }

    /// Ends the link for a transfer that has failed, and gives that transfer's error.
    #[cold]
    fn fail_transfer(&self, error: Error) -> Error {
        let has_failed_work = quietly(|| self.stream.check().is_err());
        let cause = if has_failed_work {
            self.record_failure(error)
        } else {
            self.abort(error)
        };
        cause.with_hint("the link has failed, and all of the transfer's destination is undefined")
    }

    /// Refuses all later work, and tells the link's worker. The worker lets the transfers before
    /// the failure land, sends their notifications, and then ends the link. Returns the first
    /// cause.
    #[cold]
    fn record_failure(&self, cause: Error) -> Error {
        let device = self.state.device().logical_id();
        let cause = cause.on_device(device).seen();
        // A link that either end has closed has not failed, whatever follows.
        if self.ended.get().is_none() {
            self.monitor.report_failure(&self.state, &cause);
        }
        let first = self.ended.set(&cause);
        (self.on_failure)(&cause);
        first.clone().seen()
    }

    /// Ends the link at once, and discards its unfinished work. Returns the first cause.
    #[cold]
    pub(super) fn abort(&self, cause: Error) -> Error {
        let first = self.record_failure(cause);
        if self.is_busy() {
            log_failure(
                "discarding a failed link's work",
                self.stream.abort_with(&first),
            );
        }
        first
    }

    /// Whether any work may be unfinished.
    fn is_busy(&self) -> bool {
        let Some(tail) = self.tail.try_lock_for(LOCK_TIMEOUT) else {
            return true;
        };
        let is_complete = |last: &Position| matches!(quietly(|| last.event.query()), Ok(true));
        tail.has_unrecorded_work
            || !trace_hooks::internal(|| tail.positions.back().is_none_or(is_complete))
    }

    /// Waits for the transfers that come before the link's failure.
    pub(super) fn wait_for_transfers_before_failure(&self) {
        let deadline = Deadline::after(self.state.timeout());
        let positions = self.lock_tail().map(|tail| tail.positions.clone());
        for position in positions.unwrap_or_default() {
            if position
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
        let first = self.record_failure(cause);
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
