//! Streams: queues of work that a device runs in order.

mod close;
mod core;
mod kept;
mod ledger;
mod mark;
mod operand;
mod reclaim;
mod slot;
mod transfer;

use std::{ffi::c_void, fmt, ptr, sync::Arc, time::Duration};

pub(crate) use self::core::Core;
use crate::{Device, Error, Result, device::Handle};
pub(crate) use kept::{Keep, Share};
pub(crate) use mark::{Mark, Signal};
pub use operand::Operand;
pub(crate) use reclaim::Streams;
pub(crate) use slot::Slot;

/// A queue of work that a device runs in order, while the host goes on.
///
/// A call borrows its buffers only while it enqueues. The stream then keeps their memory until it
/// learns that the work has run: from [`synchronize`](Self::synchronize), [`query`](Self::query),
/// a later [`Event`](crate::Event) that is seen to be complete, or an allocation that runs short.
///
/// Work on two streams is unordered, unless one [waits](Self::wait_event) for the other's event.
///
/// After a task has failed or the stream was aborted, every call fails at once.
pub struct Stream {
    pub(crate) core: Arc<Core>,
    /// Keeps a foreign stream alive.
    owner: Option<Box<dyn Send + Sync>>,
}

impl Device {
    /// Makes a stream.
    #[doc(alias = "aclrtCreateStream")]
    pub fn new_stream(self) -> Result<Stream> {
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is valid for a write.
        self.with_context(|| unsafe { call!(self.api(), aclrtCreateStream(&mut raw)) })?;
        Ok(Stream {
            core: Core::new(self, Handle::new(raw), false),
            owner: None,
        })
    }
}

impl Stream {
    /// Takes in a stream that another library made. It is never destroyed here, and aborted only by
    /// [`abort`](Self::abort). Keep the result rather than make one per call: dropping it waits.
    ///
    /// Work joins the stream at once. A framework with a queue on the host, such as torch_npu, must
    /// have emptied that queue first, or its earlier work runs later than ours.
    ///
    /// # Safety
    /// `raw` must be an `aclrtStream` of `device`'s default context, the one that `aclrtSetDevice`
    /// selects, and stay valid for as long as `owner` lives. Nobody may begin or end a capture on it
    /// during a call that uses the result.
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
        Ok(Self {
            core: Core::new(device, Handle::new(raw), true),
            owner: Some(Box::new(owner)),
        })
    }

    /// The `aclrtStream`, which is valid while `self` lives.
    pub fn as_raw(&self) -> *mut c_void {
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
        self.core.set_timeout(timeout);
    }

    /// Lets work of your own, such as an aclnn kernel, join the stream.
    ///
    /// `launch` runs at once with the device selected, and gets the `aclrtStream`. The stream keeps
    /// `operands` until that work has run, and a graph that captures it keeps them for good. Fails
    /// first if an operand is on another device, or an output overlaps another operand.
    ///
    /// ```
    /// # use std::ffi::c_void;
    /// # unsafe fn launch_gelu(_: *mut c_void, _: *mut c_void, _: *mut c_void) {}
    /// # let stream = acl::Device::new(0)?.new_stream()?;
    /// use acl::Operand;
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
        self.core
            .slot(|slot| slot.launch(operands, |slot| launch(slot.raw())))
    }

    /// Blocks until all work so far has run, and reports the failure of any of it.
    ///
    /// A failure or a timeout poisons the communicators that the work involves.
    #[doc(alias = "aclrtSynchronizeStream")]
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_timeout(self.timeout())
    }

    /// Like [`synchronize`](Self::synchronize), with a deadline of its own.
    #[doc(alias = "aclrtSynchronizeStreamWithTimeout")]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.device().with_context(|| {
            self.core.check()?;
            let mark = self.core.slot_here(timeout, |slot| {
                slot.require_uncaptured("wait for")?;
                Ok(slot.mark())
            })?;
            let (turn, left) = self.core.turn_to_wait(timeout)?;
            mark.wait(&self.core, self, left, turn)
        })
    }

    /// Whether all work so far has run. It does not block.
    #[doc(alias = "aclrtStreamQuery")]
    pub fn query(&self) -> Result<bool> {
        let mark = self.core.slot(|slot| {
            slot.require_uncaptured("query")?;
            Ok(slot.mark())
        })?;
        self.device().with_context(|| mark.query(&self.core, self))
    }
}

/// Both calls need the device selected.
impl Signal for Stream {
    const REPORTS_FAILURES: bool = true;

    #[inline]
    fn block(&self, milliseconds: i32) -> Result<()> {
        let (api, raw) = (self.device().api(), self.as_raw());
        // SAFETY: the stream is open while `self` lives.
        unsafe { call!(api, aclrtSynchronizeStreamWithTimeout(raw, milliseconds)) }
    }

    fn is_set(&self) -> Result<bool> {
        // SAFETY: the stream is open while `self` lives, and callers select the device.
        unsafe { self.core.is_idle() }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("device", &self.device())
            .field("raw", &self.as_raw())
            .finish_non_exhaustive()
    }
}
