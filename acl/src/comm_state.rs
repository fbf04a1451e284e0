//! A communicator as streams see it: work on it runs serially, it outlives that work, and a
//! failure poisons it. `docs/streams.md` has the order of its locks.

use std::{
    ffi::c_void,
    fmt, mem,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    CaptureId, Device, Error, ErrorKind, Event, Operand, Result, Stream,
    comm_health::CommHealth,
    context::Context,
    event::EventKind,
    hccl_threads::lock,
    internal::{CancelToken, ThreadState, log_failure, prelude::*},
    launcher::{LaunchProgress, Launcher},
    member::{Member, Watcher},
    recorder::{Call, Counters, Group},
    stream::{Core, KeepAlive, LockedQueue},
    unseen::quietly,
};

/// The vendor's object behind a [`CommState`].
pub trait VendorComm: Send + Sync + 'static {
    /// The context in which all its work must run, if there is one. It fails with that.
    fn context(&self) -> Option<Arc<Context>> {
        None
    }

    /// Whether its work needs no call of a peer's. What was queued before lost work then still
    /// finishes, so the loss does not poison it.
    fn is_one_sided(&self) -> bool {
        false
    }

    /// Reports a failure of queued work, without blocking. The device is selected.
    fn async_error(&self) -> Result<()>;

    /// Called once, when no queued work and no graph uses the object. It must keep its own
    /// deadline.
    fn destroy(&mut self) -> Result<()>;
}

/// What one rank's communicator, LCCL group or link shares with streams and graphs.
pub struct CommState {
    pub(crate) health: Arc<CommHealth>,
    timeout: Duration,
    /// Held while the communicator moves to another stream, and while it is drained. It guards the
    /// event that both record behind the last work.
    switching: Mutex<Option<Event>>,
    /// The stream of the last work. It is written under `switching`, and has a lock of its own so
    /// that an abort waits for no stuck call.
    last_stream: Mutex<Option<Arc<Core>>>,
    /// The address of that stream while it may take the fast path, or 0. It changes only under that
    /// stream's lock, and is read again there, so `Relaxed` is enough. `last_stream` keeps the
    /// address from being reused.
    fast_stream: AtomicUsize,
    /// The epoch of the last work, written under its stream's lock.
    last_epoch: AtomicU64,
    vendor: Option<Box<dyn VendorComm>>,
    /// The memory of failed work, which peers may reach until the vendor's object is destroyed.
    failed_memory: Mutex<Vec<KeepAlive>>,
}

/// The right to queue a communicator's next work on a stream that has been ordered behind its last.
pub(crate) struct StreamSwitch<'a> {
    comm: &'a Arc<CommState>,
    _switching: MutexGuard<'a, Option<Event>>,
}

impl StreamSwitch<'_> {
    /// Makes the work that joins `queue` the communicator's last.
    pub(crate) fn commit(&mut self, queue: &mut LockedQueue<'_>) -> Result<()> {
        let comm = self.comm;
        comm.attach(queue)?;
        if !queue.is_captured() {
            let previous = comm.last_stream.lock().replace(queue.core().clone());
            drop(previous);
            let address = Arc::as_ptr(queue.core()).addr();
            comm.fast_stream.store(address, Relaxed);
        }
        // An abort poisons first, and looks for work second. So it finds this work, or this fails.
        comm.check()
    }
}

impl CommState {
    /// `timeout` bounds the waits for locks, and the wait in [`drain`](Self::drain).
    pub fn new(
        device: Device,
        rank: usize,
        timeout: Duration,
        group: Group,
        vendor: impl VendorComm,
    ) -> Arc<Self> {
        Arc::new(Self {
            health: CommHealth::new(device, rank, group, vendor.context(), vendor.is_one_sided()),
            timeout,
            switching: Mutex::default(),
            last_stream: Mutex::default(),
            fast_stream: AtomicUsize::new(0),
            last_epoch: AtomicU64::new(0),
            vendor: Some(Box::new(vendor)),
            failed_memory: Mutex::default(),
        })
    }

    /// The device that it runs on.
    #[inline]
    pub fn device(&self) -> Device {
        self.health.device
    }

    /// Its rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.health.rank
    }

    /// The context that it is tied to, if it is.
    fn context(&self) -> Option<&Arc<Context>> {
        self.health.context.as_ref()
    }

    /// The deadline of its own waits.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Adds the rank and the device to an error that is on its way to the program.
    #[cold]
    pub fn tag_error(&self, error: Error) -> Error {
        self.health.tag_error(error)
    }

    /// What all its ranks know it by.
    pub fn group(&self) -> &Group {
        &self.health.recorder.group
    }

    /// The handle by which a watcher reads its record, and fails it.
    pub fn member(&self) -> Member {
        Member(Arc::downgrade(&self.health))
    }

    /// Only the first watcher counts.
    pub fn set_watcher(&self, watcher: impl Watcher + 'static) {
        self.health.set_watcher(Box::new(watcher));
    }

    /// Notes that the program has a raw handle, by which it may make calls that are not recorded.
    /// Its calls are then no longer compared with those of other ranks.
    pub fn expose(&self) {
        self.health.recorder.set_incomplete();
    }

    /// Whether `capture` has an operation of this communicator so far.
    pub fn has_call_in(&self, capture: CaptureId) -> bool {
        self.device().0.captures.has_call(capture, &self.health)
    }

    /// Its running totals.
    pub fn counters(&self) -> Counters {
        self.health.recorder.counters()
    }

    /// Runs the body of the public method `name`, and adds the method, the rank and the device to
    /// its errors.
    #[inline]
    pub fn method<R>(&self, name: &'static str, body: impl FnOnce() -> Result<R>) -> Result<R> {
        body().map_err(|error| {
            self.health.recorder.count_failure();
            self.tag_error(error.in_call(name))
        })
    }

    /// Makes every later call fail. The first cause counts.
    pub fn poison(&self, cause: &Error) {
        self.health.poison(cause);
    }

    /// Counts and records a failure as [`poison`](Self::poison) does, but lets queued work finish.
    pub fn note_failure(&self, cause: &Error) {
        self.health.note_failure(cause);
    }

    /// Fails if it is poisoned.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// Fails if its own work has, of which the vendor is asked too. Another rank's failure in
    /// the same `spawn` does not count.
    pub fn async_error(&self) -> Result<()> {
        if self.health.cause().is_none() {
            quietly(|| self.probe());
        }
        match self.health.cause() {
            Some(_) => self.check(),
            None => Ok(()),
        }
    }

    fn probe(&self) {
        if let Some(stream) = self.unfinished_stream() {
            stream.probe();
        }
        if let Some(context) = self.context() {
            let _ = context.probe();
        }
        let ask = || self.vendor.iter().try_for_each(|it| it.async_error());
        let Err(error) = self.device().with_default_context(ask) else {
            return;
        };
        let error = self.tag_error(error);
        match error.kind() {
            ErrorKind::Vendor => self.health.reject_work(&error),
            _ => self.poison(&error),
        }
    }

    /// Lets `launch` queue work behind the communicator's last, under HCCL's rules for threads. It
    /// gets the `aclrtStream`, and is recorded as `call`. A failure poisons the communicator,
    /// unless it was a refusal.
    #[inline]
    pub fn enqueue(
        self: &Arc<Self>,
        stream: &Stream,
        operands: &[Operand<'_>],
        call: Option<Call>,
        launch: impl FnOnce(*mut c_void) -> Result<()> + Send,
    ) -> Result<()> {
        self.enqueue_with(stream, operands, |launcher| launcher.call(call, launch))
    }

    /// Like [`enqueue`](Self::enqueue), for a caller that chooses how the call is made.
    #[inline]
    pub fn enqueue_with(
        self: &Arc<Self>,
        stream: &Stream,
        operands: &[Operand<'_>],
        launch: impl FnOnce(Launcher<'_, '_>) -> Result<()>,
    ) -> Result<()> {
        let prepared = stream.prepare_operands(operands);
        prepared.map_err(|error| self.tag_error(error))?;
        let is_on_device_thread = self.device().claim_thread();
        let mut progress = LaunchProgress::NotCalled;
        let call = |queue: &mut LockedQueue<'_>| {
            queue.require_no_group("communicate on")?;
            launch(Launcher {
                comm: self,
                queue,
                operands,
                is_on_device_thread,
                progress: &mut progress,
            })
        };
        let queued = self.enqueue_behind_last(stream, operands, call);
        queued.map_err(|error| {
            let error = self.tag_error(error);
            if progress != LaunchProgress::NotCalled && !error.is_refusal() {
                self.poison(&error);
            }
            if progress == LaunchProgress::Abandoned {
                stream.core.block_late_work();
            }
            error
        })
    }

    /// On the fast path the last work is on the same stream, whose lock then orders everything.
    /// Other work first switches the communicator to its stream.
    #[inline]
    fn enqueue_behind_last(
        self: &Arc<Self>,
        stream: &Stream,
        operands: &[Operand<'_>],
        call: impl FnOnce(&mut LockedQueue<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_same = || self.fast_stream.load(Relaxed) == Arc::as_ptr(&stream.core).addr();
        let mut call = Some(call);
        let mut is_fast = is_same();
        loop {
            let mut switch = if is_fast {
                self.check()?;
                None
            } else {
                Some(self.switch_to(stream)?)
            };
            stream.core.with_queue(|queue| {
                // Another thread may have moved the communicator meanwhile.
                let Some(call) = call.take_if(|_| !is_fast || is_same()) else {
                    return Ok(());
                };
                queue.launch(operands, |queue| {
                    if let Some(switch) = &mut switch {
                        switch.commit(queue)?;
                    } else if queue.is_captured() || self.last_epoch.load(Relaxed) != queue.epoch()
                    {
                        self.attach(queue)?;
                        // As in `StreamSwitch::commit`.
                        self.check()?;
                    }
                    call(queue)
                })
            })?;
            if call.is_none() {
                return Ok(());
            }
            is_fast = false;
        }
    }

    /// Has the stream keep the communicator, and poison it if the work that joins `queue` fails.
    #[inline]
    fn attach(self: &Arc<Self>, queue: &mut LockedQueue<'_>) -> Result<()> {
        if !queue.is_captured() {
            queue.add_user(&self.health)?;
            self.last_epoch.store(queue.epoch(), Relaxed);
        }
        queue.keep(self);
        Ok(())
    }

    /// Orders `stream` behind the communicator's last work. Under a capture, that is the caller's
    /// duty.
    pub(crate) fn switch_to<'a>(self: &'a Arc<Self>, stream: &Stream) -> Result<StreamSwitch<'a>> {
        self.check()?;
        if stream.device() != self.device() {
            return Err(Error::invalid(format!(
                "the stream is of device {}; use one of the communicator's device",
                stream.device().logical_id()
            )));
        }
        let mut switching = lock(&self.switching, self.timeout, "this communicator")?;
        let last = self.last_stream.lock().clone();
        if let Some(last) = last.filter(|last| !Arc::ptr_eq(last, &stream.core)) {
            last.locked(self.timeout, |_| {
                self.fast_stream.store(0, Relaxed);
                Ok(())
            })?;
            if self.unfinished_stream().is_some()
                && stream.capture_id()?.is_none()
                && let Some(event) = self.record_last(&mut switching)?
            {
                stream.wait_event(event)?;
            }
        }
        Ok(StreamSwitch {
            comm: self,
            _switching: switching,
        })
    }

    /// The stream of the last work, unless that is known to have succeeded.
    fn unfinished_stream(&self) -> Option<Arc<Core>> {
        let stream = self.last_stream.lock().clone()?;
        stream.first_epoch_of(&self.health).map(|_| stream)
    }

    /// An event behind the last work, unless that has finished or its stream is being captured.
    fn record_last<'a>(&self, event: &'a mut Option<Event>) -> Result<Option<&'a Event>> {
        let Some(stream) = self.unfinished_stream() else {
            return Ok(None);
        };
        let record = |queue: &mut LockedQueue<'_>| {
            match event {
                _ if queue.is_captured() => return Ok(false),
                Some(event) => queue.record_into(event)?,
                None => *event = Some(queue.record(EventKind::Ordering)?),
            }
            Ok(true)
        };
        // The failure of the stream's later work is no error here, so the program has not seen it.
        match quietly(|| stream.with_queue(record)) {
            Ok(is_recorded) => Ok(event.as_ref().filter(|_| is_recorded)),
            // The stream finished, and was dropped, meanwhile.
            Err(_) if self.unfinished_stream().is_none() => Ok(None),
            Err(error) => {
                // Nothing can be ordered behind work on a failed stream.
                if stream.has_failed() {
                    self.poison(&error);
                }
                Err(error.seen())
            }
        }
    }

    /// Poisons it, and aborts the stream of its last work unless that has finished or is foreign.
    pub fn abort(&self, cause: &Error) -> Result<()> {
        self.poison(cause);
        self.unfinished_stream()
            .map_or(Ok(()), |stream| stream.abort_if_ours(cause))
    }

    /// Waits for its queued work, unless it is poisoned or the thread is unwinding.
    pub fn drain(&self) -> Result<()> {
        self.check()?;
        if thread::panicking() {
            return Ok(());
        }
        let mut switching = lock(&self.switching, self.timeout, "this communicator")?;
        let wait = |event: &Event| {
            if event.timeout() <= self.timeout {
                return event.synchronize();
            }
            let is_default = self.timeout == self.device().default_timeout();
            let setting = (!is_default).then_some("`Config::with_timeout`");
            let waited = event.synchronize_timeout(self.timeout);
            waited.map_err(|error| error.replace_timeout_setting(setting))
        };
        self.record_last(&mut switching)?.map_or(Ok(()), wait)
    }

    /// Like [`drain`](Self::drain), in a destructor. A failure that the program has not been given
    /// is logged, and fails the rank that the thread works for. Returns whether there was none.
    pub fn drain_on_drop(&self) -> bool {
        let Err(error) = quietly(|| self.drain()) else {
            return true;
        };
        if !error.is_seen() {
            tracing::warn!(target: "hccl::acl", "dropping a communicator: {error}");
            if let Some(log) = ThreadState::failure_log() {
                log.add(&error);
            }
        }
        false
    }

    /// Gives up a share. The last one destroys the vendor's object, and learns how that went.
    pub fn release(self: Arc<Self>) -> Result<()> {
        Arc::into_inner(self).map_or(Ok(()), |mut comm| comm.destroy())
    }

    pub(crate) fn keep_until_destroyed(&self, memory: KeepAlive) {
        self.failed_memory.lock().push(memory);
    }

    fn destroy(&mut self) -> Result<()> {
        let Some(mut vendor) = self.vendor.take() else {
            return Ok(());
        };
        self.health.close();
        // Another rank's failure must not cut this short, or this rank would leak what it holds.
        CancelToken::ignored(|| vendor.destroy()).map_err(|error| {
            mem::forget((vendor, mem::take(self.failed_memory.get_mut())));
            self.tag_error(error)
                .with_hint("the communicator is leaked")
        })
    }
}

impl Drop for CommState {
    fn drop(&mut self) {
        log_failure("destroying a communicator", self.destroy());
    }
}

impl fmt::Debug for CommState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommState")
            .field("device", &self.device())
            .field("rank", &self.rank())
            .field("cause", &self.health.cause())
            .finish_non_exhaustive()
    }
}
