//! One rank's end of a communicator, as streams see it: work on it runs serially, it outlives
//! that work, and a failure poisons it.

use std::{
    ffi::c_void,
    fmt, mem,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    Device, Error, ErrorKind, Event, Operand, Result, Stream,
    device::log_failure,
    group::Group,
    stream::{Core, Keep, Slot},
    threads::lock,
};

/// The vendor's object behind an [`Endpoint`].
pub trait Resource: Send + Sync + 'static {
    /// Reports a failure of queued work, without blocking. The device is selected.
    fn async_error(&self) -> Result<()>;

    /// Called once, when no queued work and no graph uses the object. It must keep its own deadline.
    fn destroy(&mut self) -> Result<()>;
}

/// One rank's end of a communicator.
pub struct Endpoint {
    device: Device,
    rank: usize,
    timeout: Duration,
    group: Option<Group>,
    cause: OnceLock<Error>,
    /// Held while work is queued, other than in the `lane`.
    order: Mutex<Order>,
    /// The address of the stream of the last work, or 0. It changes only under that stream's lock,
    /// so that lock is enough to queue more work there.
    lane: AtomicUsize,
    /// The epoch of the last work, written under its stream's lock.
    epoch: AtomicU64,
    /// The stream of the last work. A lock of its own, so that an abort waits for no stuck call.
    stream: Mutex<Option<Arc<Core>>>,
    resource: Option<Box<dyn Resource>>,
    /// The memory of failed work, which peers may reach until the resource is destroyed.
    estate: Mutex<Vec<Keep>>,
}

#[derive(Default)]
struct Order {
    /// The stream of the last work.
    last: Option<Arc<Core>>,
    event: Option<Event>,
}

/// The right to queue an endpoint's next work, behind its last.
pub(crate) struct Turn<'a> {
    endpoint: &'a Arc<Endpoint>,
    order: MutexGuard<'a, Order>,
}

impl Turn<'_> {
    pub(crate) fn take(&mut self, slot: &mut Slot<'_>) {
        self.endpoint.join(slot);
        if slot.is_captured() {
            return;
        }
        let core = slot.core();
        if !(self.order.last.as_ref()).is_some_and(|last| Arc::ptr_eq(last, core)) {
            self.order.last = Some(core.clone());
            *self.endpoint.stream.lock() = Some(core.clone());
        }
        self.endpoint.lane.store(Arc::as_ptr(core).addr(), Relaxed);
    }
}

impl Order {
    /// The stream of the last work, unless that work, of `epoch`, has finished.
    fn busy(&self, epoch: u64) -> Option<&Arc<Core>> {
        self.last.as_ref().filter(|core| !core.has_reached(epoch))
    }

    /// An event behind the last work, unless that has finished or its stream is being captured.
    fn record(&mut self, epoch: u64) -> Result<Option<&Event>> {
        let Some(core) = self.busy(epoch).cloned() else {
            return Ok(None);
        };
        let recorded = core.slot(|slot| match &mut self.event {
            _ if slot.is_captured() => Ok(false),
            Some(event) => slot.record_into(event).map(|()| true),
            none => slot
                .record(false)
                .map(|event| none.replace(event).is_none()),
        });
        match recorded {
            // The stream finished, and was dropped, meanwhile.
            Err(_) if core.has_reached(epoch) => Ok(None),
            recorded => Ok(recorded?.then_some(&self.event).and_then(Option::as_ref)),
        }
    }
}

impl Endpoint {
    /// `timeout` bounds the waits for locks, and the wait in [`drain`](Self::drain).
    pub fn new(
        device: Device,
        rank: usize,
        timeout: Duration,
        resource: impl Resource,
    ) -> Arc<Self> {
        Arc::new(Self {
            device,
            rank,
            timeout,
            group: Group::current(),
            cause: OnceLock::new(),
            order: Mutex::default(),
            lane: AtomicUsize::new(0),
            epoch: AtomicU64::new(0),
            stream: Mutex::default(),
            resource: Some(Box::new(resource)),
            estate: Mutex::default(),
        })
    }

    /// The device that it runs on.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The deadline of its own waits.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Adds the rank and the device to `error`.
    #[cold]
    pub fn blame(&self, error: Error) -> Error {
        self.device.blame(error.on_rank(self.rank))
    }

    /// Makes every later call fail. The first cause counts.
    pub fn poison(&self, cause: &Error) {
        self.cause.get_or_init(|| cause.clone());
    }

    /// Fails if it is poisoned.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match (self.cause.get(), &self.group) {
            (Some(cause), _) => Err(self.blame(cause.poisons("the communicator"))),
            (None, Some(group)) => group.check(),
            (None, None) => Ok(()),
        }
    }

    /// Fails if its own work has, of which the vendor is asked too. A failure elsewhere in its
    /// group does not count.
    pub fn async_error(&self) -> Result<()> {
        if self.cause.get().is_some() {
            return self.check();
        }
        let ask = || {
            self.resource
                .iter()
                .try_for_each(|resource| resource.async_error())
        };
        (self.device.with_context(ask))
            .map_err(|error| self.blame(error))
            .inspect_err(|error| self.poison(error))
    }

    /// Lets `launch` queue work behind the endpoint's last, under HCCL's rules for threads. It gets
    /// the `aclrtStream`. A failure poisons the endpoint, unless it was a refusal.
    #[inline]
    pub fn enqueue(
        self: &Arc<Self>,
        stream: &Stream,
        operands: &[Operand<'_>],
        launch: impl FnOnce(*mut c_void) -> Result<()> + Send,
    ) -> Result<()> {
        let here = self.device.claim_thread();
        let launch = || {
            launch(stream.as_raw()).map_err(|error| {
                let error = self.blame(error);
                if !matches!(
                    error.kind(),
                    ErrorKind::InvalidInput | ErrorKind::Unsupported
                ) {
                    self.poison(&error);
                }
                error
            })
        };
        let mut launch = Some(launch);
        let in_lane = || self.lane.load(Relaxed) == Arc::as_ptr(&stream.core).addr();
        let mut attempt = || {
            let mut turn = match in_lane() {
                true => self.check().map(|()| None)?,
                false => Some(self.turn(stream)?),
            };
            stream.core.slot(|slot| {
                // Another thread may have moved the endpoint to another stream meanwhile.
                let Some(launch) = launch.take_if(|_| turn.is_some() || in_lane()) else {
                    return Ok(false);
                };
                slot.launch(operands, |slot| {
                    match &mut turn {
                        Some(turn) => turn.take(slot),
                        // It has already joined this epoch.
                        None if !slot.is_captured() && self.epoch.load(Relaxed) == slot.epoch() => {
                        }
                        None => self.join(slot),
                    }
                    self.device.exclusively(here, self.timeout, launch)
                })
                .map(|()| true)
            })
        };
        while !attempt().map_err(|error| self.blame(error))? {}
        Ok(())
    }

    /// Makes the work at `slot` its last.
    #[inline]
    fn join(self: &Arc<Self>, slot: &mut Slot<'_>) {
        slot.involve(self);
        if !slot.is_captured() {
            self.epoch.store(slot.epoch(), Relaxed);
        }
    }

    pub(crate) fn turn<'a>(self: &'a Arc<Self>, stream: &Stream) -> Result<Turn<'a>> {
        self.check()?;
        if stream.device() != self.device {
            return Err(Error::invalid(format!(
                "the stream is of device {}; use one of the communicator's device",
                stream.device().logical_id()
            )));
        }
        let mut order = lock(&self.order, self.timeout, "this communicator")?;
        if let Some(core) = &order.last
            && !Arc::ptr_eq(core, &stream.core)
        {
            core.locked(self.timeout, |_| {
                self.lane.store(0, Relaxed);
                Ok(())
            })?;
            Self::change_streams(&mut order, self.epoch.load(Relaxed), stream)?;
        }
        Ok(Turn {
            endpoint: self,
            order,
        })
    }

    #[cold]
    fn change_streams(order: &mut Order, epoch: u64, stream: &Stream) -> Result<()> {
        if order.busy(epoch).is_none() || stream.capture_id()?.is_some() {
            return Ok(());
        }
        order
            .record(epoch)?
            .map_or(Ok(()), |event| stream.wait_event(event))
    }

    /// Poisons it, and aborts the stream of its last work unless that has finished or is foreign.
    pub fn abort(&self, cause: &Error) -> Result<()> {
        self.poison(cause);
        let finished =
            |order: MutexGuard<'_, Order>| order.busy(self.epoch.load(Relaxed)).is_none();
        if self.order.try_lock().is_some_and(finished) {
            return Ok(());
        }
        let stream = self.stream.lock().clone();
        stream.map_or(Ok(()), |core| core.abort_if_ours(cause))
    }

    /// Waits for its queued work, unless it is poisoned or the thread is unwinding.
    pub fn drain(&self) -> Result<()> {
        self.check()?;
        if thread::panicking() {
            return Ok(());
        }
        let mut order = lock(&self.order, self.timeout, "this communicator")?;
        let wait = |event: &Event| event.synchronize_timeout(self.timeout.min(event.timeout()));
        order.record(self.epoch.load(Relaxed))?.map_or(Ok(()), wait)
    }

    /// Gives up a share. The last one destroys the resource, and learns how that went.
    pub fn release(self: Arc<Self>) -> Result<()> {
        Arc::into_inner(self).map_or(Ok(()), |mut endpoint| endpoint.destroy())
    }

    pub(crate) fn inherit(&self, estate: Keep) {
        self.estate.lock().push(estate);
    }

    fn destroy(&mut self) -> Result<()> {
        let Some(mut resource) = self.resource.take() else {
            return Ok(());
        };
        // A failed group must not cut this short, or its ranks would leak what they hold.
        Group::outside(|| resource.destroy()).map_err(|error| {
            mem::forget((resource, mem::take(self.estate.get_mut())));
            self.blame(error).with_hint("the communicator is leaked")
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        log_failure("destroying a communicator", self.destroy());
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("device", &self.device)
            .field("rank", &self.rank)
            .field("cause", &self.cause.get())
            .finish_non_exhaustive()
    }
}
