//! Capturing a stream's work as a graph, and replaying it.

use std::{
    ffi::c_void,
    fmt,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::Arc,
};

use cann_sys::aclmdlRICaptureMode;
use smallvec::SmallVec;

use crate::{
    CaptureId, Device, Error, ErrorKind, GraphPool, Result, Stream,
    capture::CapturedCall,
    comm_state::CommState,
    context::Context,
    internal::{RawHandle, log_failure, prelude::*},
    memory::Allocation,
    pool::CaptureMemory,
    stream::KeepAlive,
    task_group::Groups,
};

/// Work that was captured once, and can be queued again by one call.
///
/// It keeps the buffers and communicators that the work uses, and each replay keeps the graph, so
/// any of them can be dropped at any time.
pub struct Graph(pub(crate) Arc<GraphCore>);

pub(crate) struct GraphCore {
    device: Device,
    pub(crate) context: Arc<Context>,
    model: RawHandle,
    /// In order of address, which is the order in which they are locked.
    comms: Vec<Arc<CommState>>,
    calls: Vec<CapturedCall>,
    kept: Vec<KeepAlive>,
    pub(crate) memory: Arc<CaptureMemory>,
    pieces_to_prepare: Vec<Arc<Allocation>>,
    pub(crate) groups: Groups,
}

impl GraphCore {
    pub(crate) fn kept(&self) -> std::slice::Iter<'_, KeepAlive> {
        self.kept.iter()
    }
}

impl Drop for GraphCore {
    fn drop(&mut self) {
        let api = self.device.api();
        let model = self.model.raw();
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
    /// What [`alloc`](Self::alloc) gives meanwhile comes from a pool of the graph's own. Each
    /// replay may overwrite it, so allocate the graph's inputs before the capture.
    ///
    /// # Errors
    /// The error of `work`, the stream's failure, or CANN's error for a capture that it cannot end.
    /// A wait or a query within `work` gives `InvalidInput`.
    ///
    /// # Examples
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
        self.capture_in(&GraphPool::new(self.device()), work)
    }

    /// Like [`capture`](Self::capture), with a pool that the graph shares with others.
    ///
    /// # Errors
    /// Also `InvalidInput`, if the pool is of another device, or another capture is using it.
    pub fn capture_in(
        &self,
        pool: &GraphPool,
        work: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Graph> {
        let device = self.device();
        let api = self.device().api();
        let memory = CaptureMemory::begin(pool, device)?;
        let capture = self.core.with_queue(|queue| {
            queue.require_uncaptured("capture")?;
            memory.set_earlier_work(queue.record_if_holding_memory()?);
            // Other threads, such as other ranks, may go on allocating and waiting.
            let mode = aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL;
            // SAFETY: the locked queue holds the stream open, with its device selected.
            let capture = unsafe {
                call!(api, aclmdlRICaptureBegin(queue.raw(), mode))?;
                self.core.set_captured(true);
                device.capture_of(RawHandle::new(queue.raw()))
            };
            if let Ok(Some(capture)) = capture {
                device.0.captures.set_memory(capture, &memory);
            }
            Ok(capture)
        });
        let capture = capture.inspect_err(|_| memory.end())?;
        let capture = capture.and_then(|capture| capture.ok_or_else(unidentified));
        let worked = panic::catch_unwind(AssertUnwindSafe(|| {
            capture.clone().and_then(|_| work(self))
        }));
        let graph = self.end_capture(capture.ok(), &memory);
        memory.end();
        self.core.block_late_work();
        worked.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        graph
    }

    fn end_capture(
        &self,
        capture: Option<CaptureId>,
        memory: &Arc<CaptureMemory>,
    ) -> Result<Graph> {
        let device = self.device();
        let timeout = self.timeout();
        let captures = &device.0.captures;
        let mut model = ptr::null_mut();
        let mut kept = Vec::new();
        let mut calls = Vec::new();
        let end = |_: &mut _| {
            let _ending = captures.lock_for_ending(timeout)?;
            // First, since the id of a capture that fails may go to another at once.
            kept.extend(capture.into_iter().flat_map(|id| captures.take(id)));
            calls.extend(capture.into_iter().flat_map(|id| captures.take_calls(id)));
            // SAFETY: the stream is open while `self` lives, and `model` is valid for a write.
            unsafe { call!(device.api(), aclmdlRICaptureEnd(self.raw(), &mut model)) }
        };
        self.core.context.enter(|| self.core.locked(timeout, end))?;
        let as_comm = |keep: &KeepAlive| keep.clone().downcast().ok();
        let mut comms: Vec<_> = kept.iter().filter_map(as_comm).collect();
        comms.sort_by_key(Arc::as_ptr);
        Ok(Graph(Arc::new(GraphCore {
            device,
            context: self.core.context.clone(),
            model: RawHandle::new(model),
            comms,
            calls,
            pieces_to_prepare: memory.pieces_to_prepare(&kept),
            memory: memory.clone(),
            groups: Groups::among(&kept),
            kept,
        })))
    }

    /// The capture that this stream is part of, if any.
    ///
    /// What is used under another library's capture is kept until [`Device::release_capture`].
    #[doc(alias = "aclmdlRICaptureGetInfo")]
    pub fn capture_id(&self) -> Result<Option<CaptureId>> {
        self.core.with_queue(|queue| Ok(queue.capture()))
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
    /// All ranks must replay their graphs of a collective in the same order. Where the AI CPU
    /// expands collectives, as it does by default on Atlas A3, at most 6 graphs may run at once on
    /// a device. More can block each other until they time out.
    ///
    /// After a failed [`update`](Self::update), it fails until that group has been updated again.
    ///
    /// # Errors
    /// - `InvalidInput`: the stream is of another device, or is being captured.
    /// - Any other kind: the stream, the graph's context or one of its communicators has failed.
    #[doc(alias = "aclmdlRIExecuteAsync")]
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        let graph = &self.0;
        if stream.device() != graph.device {
            let message = format!("the graph is of device {}", graph.device.logical_id());
            let error = Error::invalid(message).with_hint("replay it on a stream of that device");
            return Err(stream.device().tag_error(error.in_call("replay")));
        }
        if let Some(cause) = graph.context.failure() {
            return Err(graph
                .device
                .tag_error(cause.report("the graph").in_call("replay")));
        }
        let updates = graph.groups.begin_replay(stream);
        let updates = updates.map_err(|error| graph.device.tag_error(error.in_call("replay")));
        let mut updates = updates?;
        let replay = graph.memory.begin_replay(stream);
        let mut replay = replay.map_err(|error| graph.device.tag_error(error.in_call("replay")))?;
        for piece in &graph.pieces_to_prepare {
            stream.prepare_memory(piece)?;
        }
        let switches = graph.comms.iter().map(|comm| comm.switch_to(stream));
        let mut switches = switches.collect::<Result<SmallVec<[_; 4]>>>()?;
        let mut is_launched = false;
        let replayed = stream.core.with_queue(|queue| {
            queue.require_uncaptured("replay a graph on")?;
            queue.keep(graph);
            switches
                .iter_mut()
                .try_for_each(|switch| switch.commit(queue))?;
            if let Some(replay) = &mut replay {
                replay.commit(queue);
            }
            if let Some(updates) = &mut updates {
                updates.commit_replay(queue);
            }
            is_launched = true;
            // SAFETY: the stream keeps the graph, which keeps all that its work uses.
            unsafe {
                call!(
                    graph.device.api(),
                    aclmdlRIExecuteAsync(graph.model.raw(), queue.raw())
                )
            }?;
            replay.iter().for_each(|replay| replay.end());
            tracing::trace!(target: "hccl::call", call = "replay", operations = graph.calls.len());
            for (comm, call) in &graph.calls {
                comm.record_call(call, &stream.core.clock, true);
            }
            Ok(())
        });
        replayed.inspect_err(|error| {
            if is_launched && !error.is_refusal() {
                graph.comms.iter().for_each(|comm| comm.poison(error));
            }
        })
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The `aclmdlRI`, which is valid while `self` lives.
    ///
    /// Replays by this handle are not recorded, so this rank's calls on the graph's communicators
    /// are no longer compared with those of its peers.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.comms.iter().for_each(|comm| comm.expose());
        self.0.model.raw()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("device", &self.device())
            .field("raw", &self.0.model.raw())
            .finish_non_exhaustive()
    }
}
