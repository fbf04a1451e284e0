//! Streams: queues of work that a device runs in order.

mod abandoned_call;
mod close;
mod copy;
mod core;
mod failure;
mod fill;
mod in_flight;
mod last_uses;
mod operand;
mod options;
mod peer;
mod pieces;
mod progress;
mod queue;
mod reclaim;
mod relay;
mod release;
mod transfer;
mod transfer_async;
mod wait;
mod workspace;

use std::{ffi::c_void, fmt, ptr, sync::Arc, time::Duration};

use cann_sys::ACL_STOP_ON_FAILURE;

pub(crate) use self::core::Core;
use self::core::Origin;
use crate::{
    CaptureId, Device, Error, Result,
    context::Context,
    internal::{RawHandle, prelude::*},
};
pub(crate) use fill::Seeds;
pub(crate) use last_uses::{AsKeepAlive, KeepAlive};
pub use operand::{Operand, OperandExt};
pub use options::StreamOptions;
pub(crate) use peer::Peers;
pub use pieces::Rows;
pub(crate) use queue::LockedQueue;
pub(crate) use reclaim::Streams;
pub(crate) use release::{Release, Releaser};
pub(crate) use wait::Waitable;

/// What [`progress`] is built on. The loom model supplies its own.
mod sync {
    pub(super) use std::sync::atomic::AtomicU64;

    pub(super) use parking_lot::Mutex;
}

/// A queue of work that a device runs in order, while the host goes on.
///
/// A call borrows its buffers only while it enqueues. The stream then keeps their memory until it
/// learns that the work has run: from [`synchronize`](Self::synchronize), [`query`](Self::query),
/// a later [`Event`](crate::Event) that is seen to be complete, or an allocation that runs short.
///
/// Work on two streams is unordered, unless one [waits](Self::wait_event) for the other's event.
///
/// A failed task or an abort ends the stream, and every stream that waits for the lost work: none
/// of their later work runs, and every call fails. On hardware, a failed task also ends the
/// device's other streams, but for those of links. A new stream works again, and memory is kept.
pub struct Stream {
    pub(crate) core: Arc<Core>,
    /// Keeps a foreign stream alive.
    owner: Option<Box<dyn Send + Sync>>,
    is_closed: bool,
}

impl Device {
    /// Makes a stream.
    ///
    /// It sets CANN's stop mode, in which nothing runs behind a failed task. That mode holds for
    /// every stream of the context, other libraries' too.
    #[doc(alias = "aclrtCreateStream", alias = "aclrtSetStreamFailureMode")]
    pub fn new_stream(self) -> Result<Stream> {
        Stream::create(Context::for_compute(self)?, Origin::Ours)
    }

    /// Like [`new_stream`](Self::new_stream), with options.
    #[doc(alias = "aclrtCreateStreamWithConfig")]
    pub fn new_stream_with(self, options: &StreamOptions) -> Result<Stream> {
        Stream::create_with(Context::for_compute(self)?, Origin::Ours, options)
    }
}

impl Stream {
    fn create(context: Arc<Context>, origin: Origin) -> Result<Self> {
        Self::create_with(context, origin, &StreamOptions::new())
    }

    fn create_with(context: Arc<Context>, origin: Origin, options: &StreamOptions) -> Result<Self> {
        let api = context.device().api();
        let mut raw = ptr::null_mut();
        let create = || {
            // SAFETY: `raw` is valid for a write.
            context.enter(|| unsafe {
                match options.flags() {
                    0 => call!(api, aclrtCreateStream(&mut raw)),
                    flags => call!(api, aclrtCreateStreamWithConfig(&mut raw, 0, flags)),
                }
            })
        };
        context.device().with_reclaim(create)?;
        Self::adopt(Core::new(context, RawHandle::new(raw), origin), None)
    }

    fn adopt(core: Arc<Core>, owner: Option<Box<dyn Send + Sync>>) -> Result<Self> {
        let stream = Self {
            core,
            owner,
            is_closed: false,
        };
        let api = stream.device().api();
        let raw = stream.raw();
        let mode = ACL_STOP_ON_FAILURE.into();
        // SAFETY: the stream is open while `stream` lives.
        let set_mode = || unsafe { call!(api, aclrtSetStreamFailureMode(raw, mode)) };
        stream.core.context.enter(set_mode)?;
        // A failure of the context that was found just now has missed this stream.
        if let Some(cause) = stream.core.context.failure() {
            stream.core.fail(cause);
        }
        Ok(stream)
    }

    /// Takes in a stream that another library made. It is never destroyed here, and aborted only by
    /// [`abort`](Self::abort). Keep the result rather than make one per call: dropping it waits.
    ///
    /// Work joins the stream at once. A framework with a queue on the host, such as torch_npu, must
    /// have emptied that queue first, or its earlier work runs later than ours. Reading
    /// torch's `Stream.npu_stream` empties it.
    ///
    /// It is put in stop mode, as in [`Device::new_stream`]. An abort by its owner goes unnoticed.
    ///
    /// # Safety
    /// `raw` must be an `aclrtStream` of `device`'s default context, the one that `aclrtSetDevice`
    /// selects, or of the one that [`Device::with_context`] selects. It must stay valid for as long
    /// as `owner` lives. Nobody may begin or end a capture on it during a call that uses the
    /// result.
    pub unsafe fn from_raw(
        device: Device,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        if raw.is_null() {
            return Err(Error::invalid(
                "HCCL does not take the null stream; pass one from aclrtCreateStream or \
                 aclrtCtxGetCurrentDefaultStream",
            ));
        }
        let context = Context::for_compute(device)?;
        let is_replacement = !context.is_default();
        let core = Core::new(context, RawHandle::new(raw), Origin::Foreign);
        let stream = Self::adopt(core, Some(Box::new(owner)));
        if !is_replacement {
            return stream;
        }
        let stream = stream.and_then(|stream| stream.probe().map(|()| stream));
        stream.map_err(|error| {
            let default = device.default_context().ok();
            let cause = default.and_then(|context| context.failure());
            device.tag_error(cause.unwrap_or(&error).poisons_with(
                "the device's default context has failed, and only a reset revives its streams; \
                 make another within `Device::with_context`, or restart the process",
            ))
        })
    }

    /// The `aclrtStream`, which is valid while `self` lives.
    ///
    /// Other code could begin a capture with it. So after this or [`enqueue`](Self::enqueue), each
    /// call on the stream also asks CANN whether it is being captured.
    pub fn as_raw(&self) -> *mut c_void {
        self.core.expose();
        self.raw()
    }

    /// The handle, for our own calls.
    #[inline]
    pub(crate) fn raw(&self) -> *mut c_void {
        self.core.handle.raw()
    }

    /// The device that runs the work.
    #[inline]
    pub fn device(&self) -> Device {
        self.core.device
    }

    /// The deadline of every wait for this stream, its events and its futures.
    pub fn timeout(&self) -> Duration {
        self.core.timeout()
    }

    /// Sets that deadline, in place of [`Runtime::timeout`](crate::Runtime::timeout).
    pub fn set_timeout(&self, timeout: Duration) {
        self.core
            .set_timeout(timeout, Some("`Stream::set_timeout`"));
    }

    /// Lets work of your own, such as an aclnn kernel, join the stream.
    ///
    /// `launch` runs at once with the device selected, and gets the `aclrtStream`. The stream keeps
    /// `operands` until that work has run, and a graph that captures it keeps them for good.
    ///
    /// # Errors
    /// - `InvalidInput`: an operand is on another device, or an output overlaps another operand.
    ///   `launch` is not called.
    /// - The error of `launch`.
    /// - Any other kind: the stream has failed, now or earlier.
    ///
    /// # Examples
    /// ```
    /// # use std::ffi::c_void;
    /// # unsafe fn launch_gelu(_: *mut c_void, _: *mut c_void, _: *mut c_void) {}
    /// # let stream = acl::Device::new(0)?.new_stream()?;
    /// # use acl as hccl;
    /// use hccl::Operand;
    ///
    /// let (x, mut y) = (stream.zeros::<f32>(64)?, stream.zeros::<f32>(64)?);
    /// let (input, output) = (Operand::input(&x), Operand::output(&mut y));
    /// stream.enqueue(&[input, output], |raw| {
    ///     // SAFETY: the kernel reads and writes 64 elements.
    ///     unsafe { launch_gelu(input.as_raw(), output.as_raw(), raw) };
    ///     Ok(())
    /// })?;
    /// # Ok::<(), acl::Error>(())
    /// ```
    pub fn enqueue<R>(
        &self,
        operands: &[Operand<'_>],
        launch: impl FnOnce(*mut c_void) -> Result<R>,
    ) -> Result<R> {
        self.core.expose();
        self.enqueue_own(operands, launch)
    }

    /// Like [`enqueue`](Self::enqueue), for a `launch` that begins no capture, and passes the handle
    /// to nothing that might.
    #[inline]
    pub(crate) fn enqueue_own<R>(
        &self,
        operands: &[Operand<'_>],
        launch: impl FnOnce(*mut c_void) -> Result<R>,
    ) -> Result<R> {
        self.prepare_unless_updating(operands)?;
        self.core
            .with_queue(|queue| queue.launch(operands, |queue| launch(queue.raw())))
    }

    /// The work of an update runs in the graph's replays, which prepare its memory.
    #[inline]
    fn prepare_unless_updating(&self, operands: &[Operand<'_>]) -> Result<()> {
        if self.is_in_update()? {
            return Ok(());
        }
        self.prepare_operands(operands)
    }

    /// Like [`capture_id`](Self::capture_id), with no lock.
    #[inline]
    pub(crate) fn current_capture(&self) -> Result<Option<CaptureId>> {
        let core = &self.core;
        if !core.may_be_captured() {
            return Ok(None);
        }
        // SAFETY: the stream is open while `self` lives.
        let ask = || unsafe { core.device.capture_of(core.handle) };
        core.context.enter(ask)
    }

    /// Blocks until all work so far has run, and reports the failure of any of it, or of anything
    /// that it waited for.
    ///
    /// A failure or a timeout poisons the communicators that the work involves.
    ///
    /// # Errors
    /// - `Timeout`: the deadline has passed, and the work may yet finish. A task that timed out on
    ///   the device has this kind too, and has failed.
    /// - `InvalidInput`: the stream is being captured.
    /// - Any other kind: the work has failed, or a communicator that it uses is poisoned. The first
    ///   call to meet a failure gets its cause, and later calls get `Poisoned`.
    #[doc(alias = "aclrtSynchronizeStream")]
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_timeout(self.timeout())
    }

    /// Like [`synchronize`](Self::synchronize), with a deadline of its own.
    #[doc(alias = "aclrtSynchronizeStreamWithTimeout")]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        let core = &self.core;
        core.context.enter(|| {
            let epoch = self.close_epoch("wait for", timeout)?;
            // SAFETY: the stream is open while `self` lives.
            let stream = unsafe { core.as_waitable() };
            if let Some(deadline) =
                core.wait_by_blocking(epoch, &stream, timeout, Duration::ZERO)?
            {
                // The stream itself might never be found idle, if another thread goes on using it.
                self.record_for_host()?.wait_by_polling(deadline)?;
            }
            core.finish_releases(timeout);
            Ok(())
        })
    }

    /// Whether all work so far has run. It does not wait for the work.
    ///
    /// # Errors
    /// As for [`synchronize`](Self::synchronize), except that unfinished work gives `Ok(false)`.
    #[doc(alias = "aclrtStreamQuery")]
    pub fn query(&self) -> Result<bool> {
        self.core.context.enter(|| {
            let epoch = self.close_epoch("query", self.timeout())?;
            // SAFETY: the stream is open while `self` lives.
            let stream = unsafe { self.core.as_waitable() };
            self.core.poll(epoch, &stream, Release::Now)
        })
    }

    /// Ends the epoch of all work so far, for the host to `what`.
    #[inline(always)]
    fn close_epoch(&self, what: &str, timeout: Duration) -> Result<u64> {
        self.core.check()?;
        self.core.with_queue_here(timeout, |queue| {
            queue.require_uncaptured(what)?;
            Ok(queue.close_epoch())
        })
    }
}

/// What `hccl` needs of a stream.
pub trait StreamExt: Sized {
    /// Makes a stream in a context of its own, so that it fails alone.
    fn isolated(device: Device) -> Result<Self>;

    /// Like [`Stream::set_timeout`], for a value that the user gave to `setting`, or left at the
    /// default.
    fn set_timeout_from(&self, timeout: Duration, setting: &'static str);

    /// Fails if any of the work is known to have.
    fn check(&self) -> Result<()>;

    /// Like [`check`](Self::check), and asks the vendor too. It confirms nothing.
    fn probe(&self) -> Result<()>;

    /// Like [`Stream::abort`], with the cause that later calls report.
    fn abort_with(&self, cause: &Error) -> Result<()>;

    /// Like [`abort_with`](Self::abort_with), and returns only once the work touches no memory.
    fn stop(&self, cause: &Error) -> Result<()>;
}

impl StreamExt for Stream {
    fn isolated(device: Device) -> Result<Self> {
        Self::create(device.new_context()?, Origin::Ours)
    }

    fn set_timeout_from(&self, timeout: Duration, setting: &'static str) {
        let is_default = timeout == self.device().default_timeout();
        self.core
            .set_timeout(timeout, (!is_default).then_some(setting));
    }

    #[inline]
    fn check(&self) -> Result<()> {
        let checked = self.core.check();
        checked.map_err(|error| self.device().tag_error(error))
    }

    fn probe(&self) -> Result<()> {
        self.core.probe();
        self.check()
    }

    fn abort_with(&self, cause: &Error) -> Result<()> {
        self.core.abort(cause)
    }

    fn stop(&self, cause: &Error) -> Result<()> {
        self.abort_and_pause(cause)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("device", &self.device())
            .field("raw", &self.raw())
            .finish_non_exhaustive()
    }
}
