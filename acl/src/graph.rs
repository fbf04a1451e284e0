//! Capturing a stream's work as a graph, and replaying it.

use std::{
    ffi::c_void,
    fmt,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use cann_sys::{aclmdlRICaptureMode, aclmdlRICaptureStatus};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{
    Device, Error, ErrorKind, Result, Stream,
    context::Context,
    device::{Handle, log_failure},
    endpoint::Endpoint,
    stream::{Keep, Share},
    threads::held_too_long,
};

/// Names a capture that another library began. See [`Stream::capture_id`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CaptureId(Handle);

/// What the captures on a device use, until their graphs take it over.
#[derive(Default)]
pub(crate) struct Captures {
    kept: Mutex<FxHashMap<CaptureId, FxHashMap<usize, Keep>>>,
    /// Shared during a call on a captured stream, and exclusive while a capture ends.
    ending: RwLock<()>,
    /// The chip has refused the query once, so it is not asked again.
    unsupported: AtomicBool,
}

impl Captures {
    #[cold]
    pub(crate) fn keep(&self, capture: CaptureId, item: &(impl Share + ?Sized)) {
        let mut kept = self.kept.lock();
        let entry = kept.entry(capture).or_default().entry(item.key());
        entry.or_insert_with(|| item.share());
    }

    /// Keeps our captures from ending.
    #[cold]
    pub(crate) fn prolong(&self) -> RwLockReadGuard<'_, ()> {
        self.ending.read_recursive()
    }

    fn take(&self, capture: CaptureId) -> Vec<Keep> {
        let kept = self.kept.lock().remove(&capture);
        kept.unwrap_or_default().into_values().collect()
    }
}

impl Device {
    /// The capture that `stream` is part of.
    ///
    /// # Safety
    /// `stream` must be an open stream of this device, which must be selected.
    #[inline]
    pub(crate) unsafe fn capture_of(self, stream: Handle) -> Result<Option<CaptureId>> {
        let unsupported = &self.0.captures.unsupported;
        if self.api().aclmdlRICaptureGetInfo.is_none() || unsupported.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let none = aclmdlRICaptureStatus::ACL_MODEL_RI_CAPTURE_STATUS_NONE;
        let (mut status, mut model) = (none, ptr::null_mut());
        // SAFETY: the caller vouches for the stream, and both outputs are valid for writes.
        match unsafe {
            call!(
                self.api(),
                aclmdlRICaptureGetInfo(stream.raw(), &mut status, &mut model)
            )
        } {
            Ok(()) => Ok((status != none).then(|| CaptureId(Handle::new(model)))),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                unsupported.store(true, Ordering::Relaxed);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Lets go of the buffers and communicators that were used under another library's capture.
    /// Until then they are kept, since the graph may be replayed at any time.
    ///
    /// # Safety
    /// That graph must not be running, and must never be replayed again.
    pub unsafe fn release_capture(self, capture: CaptureId) {
        drop(self.0.captures.take(capture));
    }
}

/// Work that was captured once, and can be queued again by one call.
///
/// It keeps the buffers and communicators that the work uses, and each replay keeps the graph, so
/// any of them can be dropped at any time.
pub struct Graph(Arc<GraphCore>);

pub(crate) struct GraphCore {
    device: Device,
    context: Arc<Context>,
    model: Handle,
    /// In order of address, which is the order in which they are locked.
    endpoints: Vec<Arc<Endpoint>>,
    kept: Vec<Keep>,
}

impl GraphCore {
    pub(crate) fn kept(&self) -> std::slice::Iter<'_, Keep> {
        self.kept.iter()
    }
}

impl Drop for GraphCore {
    fn drop(&mut self) {
        let (api, model) = (self.device.api(), self.model.raw());
        // SAFETY: the graph is ours, and each replay held it until it had run.
        let destroyed = self
            .context
            .enter(|| unsafe { call!(api, aclmdlRIDestroy(model)) });
        log_failure("destroying a graph", destroyed);
    }
}

impl Stream {
    /// Records what `work` queues on this stream as a graph, without running it.
    ///
    /// Only asynchronous calls are allowed meanwhile: no wait, query, upload or download. Another
    /// stream joins by waiting for an event of this one, and must be waited for in turn. A
    /// communicator that moves between the streams is not ordered for you.
    ///
    /// ```
    /// # let stream = acl::Device::new(0)?.new_stream()?;
    /// let (mut x, mut y) = (stream.zeros::<i32>(2)?, stream.zeros::<i32>(2)?);
    /// let graph = stream.capture(|stream| stream.copy(&x, &mut y))?;
    /// stream.upload_into(&[7, 8], &mut x)?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&y)?, [7, 8]);
    /// # Ok::<(), acl::Error>(())
    /// ```
    #[doc(alias = "aclmdlRICaptureBegin", alias = "aclmdlRICaptureEnd")]
    pub fn capture(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<Graph> {
        let (device, api) = (self.device(), self.device().api());
        let capture = self.core.slot(|slot| {
            slot.require_uncaptured("capture")?;
            // Other threads, such as other ranks, may go on allocating and waiting.
            let mode = aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL;
            // SAFETY: the slot holds the stream open, with its device selected.
            unsafe {
                call!(api, aclmdlRICaptureBegin(slot.raw(), mode))?;
                Ok(device.capture_of(Handle::new(slot.raw())))
            }
        })?;
        let capture = capture.and_then(|capture| capture.ok_or_else(unidentified));
        let worked = panic::catch_unwind(AssertUnwindSafe(|| {
            capture.clone().and_then(|_| work(self))
        }));
        let graph = self.end_capture(capture.ok());
        worked.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        graph
    }

    fn end_capture(&self, capture: Option<CaptureId>) -> Result<Graph> {
        let (device, timeout) = (self.device(), self.timeout());
        let (captures, mut model, mut kept) = (&device.0.captures, ptr::null_mut(), Vec::new());
        let end = |_: &mut _| {
            let ending = captures.ending.try_write_for(timeout);
            let _ending = ending.ok_or_else(|| held_too_long("a captured stream", timeout))?;
            // First, since the id of a capture that fails may go to another at once.
            kept.extend(capture.into_iter().flat_map(|id| captures.take(id)));
            // SAFETY: the stream is open while `self` lives, and `model` is valid for a write.
            unsafe { call!(device.api(), aclmdlRICaptureEnd(self.as_raw(), &mut model)) }
        };
        self.core.context.enter(|| self.core.locked(timeout, end))?;
        let endpoint = |keep: &Keep| keep.clone().downcast().ok();
        let mut endpoints: Vec<_> = kept.iter().filter_map(endpoint).collect();
        endpoints.sort_by_key(Arc::as_ptr);
        Ok(Graph(Arc::new(GraphCore {
            device,
            context: self.core.context.clone(),
            model: Handle::new(model),
            endpoints,
            kept,
        })))
    }

    /// The capture that this stream is part of, if any.
    ///
    /// What is used under another library's capture is kept until [`Device::release_capture`].
    #[doc(alias = "aclmdlRICaptureGetInfo")]
    pub fn capture_id(&self) -> Result<Option<CaptureId>> {
        self.core.slot(|slot| Ok(slot.capture()))
    }
}

/// Without its id, a graph would keep nothing of what it uses.
fn unidentified() -> Error {
    let message =
        "this chip or release does not tell which stream is being captured; use no graphs";
    Error::new(ErrorKind::Unsupported, message).in_call("aclmdlRICaptureGetInfo")
}

impl Graph {
    /// Queues the captured work on `stream`, a stream of the same device. It does not block.
    ///
    /// All ranks must replay their graphs of a collective in the same order.
    #[doc(alias = "aclmdlRIExecuteAsync")]
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        let graph = &self.0;
        if stream.device() != graph.device {
            let message = format!("the graph is of device {}", graph.device.logical_id());
            let error = Error::invalid(message).with_hint("replay it on a stream of that device");
            return Err(stream.device().blame(error.in_call("replay")));
        }
        if let Some(cause) = graph.context.failure() {
            return Err(graph
                .device
                .blame(cause.report("the graph").in_call("replay")));
        }
        let turns = graph.endpoints.iter().map(|endpoint| endpoint.turn(stream));
        let mut turns = turns.collect::<Result<SmallVec<[_; 4]>>>()?;
        let mut is_launched = false;
        let replayed = stream.core.slot(|slot| {
            slot.require_uncaptured("replay a graph on")?;
            slot.keep(graph);
            turns.iter_mut().try_for_each(|turn| turn.take(slot))?;
            is_launched = true;
            // SAFETY: the stream keeps the graph, which keeps all that its work uses.
            unsafe {
                call!(
                    graph.device.api(),
                    aclmdlRIExecuteAsync(self.as_raw(), slot.raw())
                )
            }
        });
        replayed.inspect_err(|error| {
            if is_launched && !error.is_refusal() {
                graph
                    .endpoints
                    .iter()
                    .for_each(|endpoint| endpoint.poison(error));
            }
        })
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The `aclmdlRI`, which is valid while `self` lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.model.raw()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("device", &self.device())
            .field("raw", &self.as_raw())
            .finish_non_exhaustive()
    }
}
