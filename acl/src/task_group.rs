//! Changing the kernels of a captured graph.
//!
//! CANN also lets a replay start first, and wait at each group for its update. Here every update is
//! queued before the replay, so a replay never waits for the host, and no error can stall it.

use std::{
    fmt,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
};

use parking_lot::{Mutex, MutexGuard};

use crate::event::EventKind;
use crate::{
    CaptureId, Error, Event, Graph, Operand, Result, SharedBuffer, Stream,
    hccl_threads::lock,
    internal::{RawHandle, prelude::*},
    memory::Allocation,
    stream::{Core, KeepAlive, LockedQueue},
};

/// Names the kernels in a graph that [`Graph::update`] can replace. It comes from
/// [`Stream::task_group`].
#[derive(Clone)]
#[doc(alias = "aclrtTaskGrp")]
pub struct TaskGroup(Weak<Group>);

/// Its graph keeps it.
struct Group {
    handle: RawHandle,
    workspace: Arc<Workspace>,
}

/// The workspace for updates of the groups that one stream has in a graph, which run one after
/// another. An update cannot give its workspace back to the pool, since it runs at each replay.
type Workspace = Mutex<Option<SharedBuffer<u8>>>;

/// What a stream knows of task groups.
#[derive(Default)]
pub(crate) struct StreamGroups {
    /// That of the group that it is capturing or updating.
    open: Option<Arc<Workspace>>,
    /// During an update, what its kernels use.
    kept: Option<Vec<KeepAlive>>,
    /// That of the last group that it has captured.
    last: Option<(CaptureId, Weak<Workspace>)>,
}

impl StreamGroups {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    #[inline]
    pub(crate) fn keep(&mut self, operands: &[Operand<'_>]) {
        if let Some(kept) = &mut self.kept {
            kept.extend(operands.iter().map(|operand| operand.to_keep_alive()));
        }
    }
}

/// The work that a stream had up to an epoch.
struct Position {
    stream: Arc<Core>,
    epoch: u64,
}

impl Position {
    fn of(queue: &LockedQueue<'_>) -> Self {
        Self {
            stream: queue.core().clone(),
            epoch: queue.epoch(),
        }
    }

    /// Whether the work has run, or has failed and never will.
    fn is_over(&self) -> bool {
        self.stream.has_confirmed(self.epoch) || self.stream.check_epoch(self.epoch).is_err()
    }

    /// An event behind the work, unless that is over.
    fn event(&self) -> Result<Option<Event>> {
        if self.is_over() {
            return Ok(None);
        }
        let recorded = self.stream.with_queue(|queue| {
            queue.require_uncaptured("wait for a graph's last replay or update on")?;
            queue.record(EventKind::Ordering)
        });
        match recorded {
            Err(_) if self.stream.has_confirmed(self.epoch) => Ok(None),
            recorded => recorded.map(Some),
        }
    }

    /// Orders the later work of `stream` behind it.
    fn precede(&self, stream: &Stream) -> Result<()> {
        if Arc::ptr_eq(&self.stream, &stream.core) {
            return Ok(());
        }
        self.event()?
            .map_or(Ok(()), |event| stream.wait_event(&event))
    }
}

/// A graph's task groups.
pub(crate) struct Groups {
    groups: Vec<Arc<Group>>,
    /// Held while an update or a replay is queued.
    updates: Mutex<Updates>,
}

pub(crate) struct Updates {
    /// For each group.
    last: Vec<LastUpdate>,
    /// The last replay on each stream.
    replays: Vec<Position>,
}

#[derive(Default)]
struct LastUpdate {
    /// `None` if there was none, or it is known to have run.
    end: Option<Position>,
    /// Earlier ones that may still run, even if this one is aborted.
    earlier: Vec<Position>,
    is_incomplete: bool,
    /// What the group's kernels now use. Each replay keeps it too.
    kept: Option<Arc<Vec<KeepAlive>>>,
    pieces_to_prepare: Vec<Arc<Allocation>>,
}

impl Groups {
    /// Those among what a capture has kept.
    pub(crate) fn among(kept: &[KeepAlive]) -> Self {
        let as_group = |keep: &KeepAlive| keep.clone().downcast().ok();
        let groups: Vec<_> = kept.iter().filter_map(as_group).collect();
        let updates = Updates {
            last: groups.iter().map(|_| LastUpdate::default()).collect(),
            replays: Vec::new(),
        };
        Self {
            groups,
            updates: Mutex::new(updates),
        }
    }

    fn lock(&self, stream: &Stream, what: &str) -> Result<MutexGuard<'_, Updates>> {
        // Within an update on this stream, the lock would never come.
        stream
            .core
            .with_queue(|queue| queue.require_uncaptured(what))?;
        lock(&self.updates, stream.timeout(), "this graph")
    }

    /// Orders `stream` behind the updates, if the graph has groups.
    pub(crate) fn begin_replay(&self, stream: &Stream) -> Result<Option<MutexGuard<'_, Updates>>> {
        if self.groups.is_empty() {
            return Ok(None);
        }
        let mut updates = self.lock(stream, "replay a graph on")?;
        for update in &mut updates.last {
            update
                .end
                .take_if(|end| end.stream.has_confirmed(end.epoch));
            if let Some(end) = &update.end {
                end.precede(stream)?;
                update.is_incomplete |= end.stream.check_epoch(end.epoch).is_err();
            }
            if update.is_incomplete {
                return Err(Error::invalid(
                    "the last update of one of the graph's task groups failed, so its kernels may \
                     be partly replaced; update it again, or capture the graph anew",
                ));
            }
            for piece in &update.pieces_to_prepare {
                stream.prepare_memory(piece)?;
            }
        }
        Ok(Some(updates))
    }
}

impl Updates {
    /// Notes that a replay joins `queue`.
    pub(crate) fn commit_replay(&mut self, queue: &mut LockedQueue<'_>) {
        for kept in self.last.iter().filter_map(|update| update.kept.as_ref()) {
            queue.keep(kept);
        }
        let is_other = |replay: &Position| !Arc::ptr_eq(&replay.stream, queue.core());
        self.replays
            .retain(|replay| is_other(replay) && !replay.is_over());
        self.replays.push(Position::of(queue));
    }
}

impl Stream {
    /// During a [`capture`](Self::capture), marks what `work` queues as a group that
    /// [`Graph::update`] can replace. That is how captured attention gets new sequence lengths.
    ///
    /// A group holds only kernels and operators: no copy, event or collective. No other stream of
    /// the capture may be given work meanwhile.
    ///
    /// # Errors
    /// - `InvalidInput`: the stream is not being captured, or `work` breaks these rules.
    /// - `Unsupported`: the chip or its driver cannot update graphs.
    /// - The error of `work`.
    #[doc(
        alias = "aclmdlRICaptureTaskGrpBegin",
        alias = "aclmdlRICaptureTaskGrpEnd"
    )]
    pub fn task_group(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<TaskGroup> {
        let api = self.device().api();
        let _alone = self.core.lock(self.timeout())?;
        let workspace = self.core.with_queue(|queue| {
            queue.require_no_group("begin a task group on")?;
            let Some(capture) = queue.capture() else {
                let message = "a task group is part of a graph; make it within `Stream::capture`";
                return Err(Error::invalid(message).in_call("task_group"));
            };
            // SAFETY: the locked queue holds the stream open, with its device selected.
            unsafe { call!(api, aclmdlRICaptureTaskGrpBegin(queue.raw())) }?;
            let groups = queue.groups();
            let last = groups.last.take().filter(|(last, _)| *last == capture);
            let workspace = last.and_then(|(_, it)| it.upgrade()).unwrap_or_default();
            groups.last = Some((capture, Arc::downgrade(&workspace)));
            groups.open = Some(workspace.clone());
            Ok(workspace)
        })?;
        self.run_and_close(work, |queue| {
            let mut handle = ptr::null_mut();
            // SAFETY: the locked queue holds the stream open, and `handle` is valid for a write.
            unsafe { call!(api, aclmdlRICaptureTaskGrpEnd(queue.raw(), &mut handle)) }?;
            let group = Arc::new(Group {
                handle: RawHandle::new(handle),
                workspace,
            });
            queue.keep(&group);
            Ok(TaskGroup(Arc::downgrade(&group)))
        })
    }

    /// Runs `work` in the open group, and then `close`, even if it panics or the stream has failed.
    fn run_and_close<R>(
        &self,
        work: impl FnOnce(&Self) -> Result<()>,
        close: impl FnOnce(&mut LockedQueue<'_>) -> Result<R>,
    ) -> Result<R> {
        let worked = panic::catch_unwind(AssertUnwindSafe(|| work(self)));
        let core = &self.core;
        let closed = core.context.enter(|| {
            core.with_queue_here(self.timeout(), |queue| {
                queue.groups().open = None;
                close(queue)
            })
        });
        core.is_updating.store(false, SeqCst);
        worked.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        closed
    }

    /// Whether the calling thread is updating a group on it. It waits for another thread's update.
    #[inline]
    pub(crate) fn is_in_update(&self) -> Result<bool> {
        Ok(self.core.is_updating.load(SeqCst) && self.is_still_updating()?)
    }

    #[cold]
    fn is_still_updating(&self) -> Result<bool> {
        let _alone = self.core.lock(self.timeout())?;
        Ok(self.core.is_updating.load(SeqCst))
    }

    /// At least `bytes` for the next operator.
    pub(crate) fn workspace(&self, bytes: usize) -> Result<SharedBuffer<u8>> {
        let shared = if self.is_in_update()? {
            self.core
                .with_queue(|queue| Ok(queue.groups().open.clone()))?
        } else {
            None
        };
        let Some(shared) = shared else {
            return self.alloc(bytes).map(Into::into);
        };
        let old = shared.lock().clone();
        let bytes = match old {
            Some(old) if old.len() >= bytes => return Ok(old),
            // Sequences grow at each step, and the workspace should not.
            Some(old) => bytes.max(old.len().saturating_add(old.len() / 2)),
            None => bytes,
        };
        let new = self.alloc(bytes)?.into_shared();
        let old = shared.lock().replace(new.clone());
        drop(old);
        Ok(new)
    }
}

impl Graph {
    /// Replaces the kernels of `group` by those that `work` queues on `stream`, for all later
    /// replays. They do not run now.
    ///
    /// `work` must launch the same operators as the group did. Their host values and tensors may
    /// differ, as far as the operators then choose the same number and types of kernels. The graph
    /// keeps the new tensors until the group's next update, and one workspace for all groups that
    /// were captured on the same stream.
    ///
    /// This first blocks until the graph's earlier replays have run, up to their streams' deadline.
    ///
    /// ```
    /// # use acl::operator::{Scalar, Tensor, TensorMut};
    /// # acl::operators! {
    /// #     unsafe extern "aclnn" {
    /// #         fn add(a: Tensor, b: Tensor, alpha: Scalar, out: TensorMut) = "aclnnAdd";
    /// #     }
    /// # }
    /// # let stream = acl::Device::new(0)?.new_stream()?;
    /// let x = stream.upload(&[1f32, 2.0])?;
    /// let mut y = stream.zeros::<f32>(2)?;
    /// let mut scale = |stream: &acl::Stream, alpha: f32| {
    ///     let x = Tensor::new(&x, &[2])?;
    ///     add(stream, x, x, alpha.into(), TensorMut::new(&mut y, &[2])?)
    /// };
    /// let mut groups = Vec::new();
    /// let graph = stream.capture(|stream| {
    ///     groups.push(stream.task_group(|stream| scale(stream, 2.0))?);
    ///     Ok(())
    /// })?;
    /// graph.update(&stream, &groups[0], |stream| scale(stream, 9.0))?;
    /// graph.replay(&stream)?;
    /// assert_eq!(stream.download(&y)?, [10.0, 20.0]);
    /// # Ok::<(), acl::Error>(())
    /// ```
    ///
    /// # Errors
    /// - `InvalidInput`: the group is another graph's, the stream is another device's or is being
    ///   captured, or `work` queues something else than kernels.
    /// - `Vendor`: the kernels do not match the group's.
    /// - The error of `work`, or of an earlier replay.
    ///
    /// A failure stalls nothing, and leaves the stream usable. The group may be partly replaced, so
    /// replays are refused until an update of it has succeeded.
    #[doc(
        alias = "aclmdlRICaptureTaskUpdateBegin",
        alias = "aclmdlRICaptureTaskUpdateEnd"
    )]
    pub fn update(
        &self,
        stream: &Stream,
        group: &TaskGroup,
        work: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        let graph = &self.0;
        let tag = |error: Error| stream.device().tag_error(error.in_call("update"));
        let groups = &graph.groups.groups;
        let is_it = |own: &Arc<Group>| Arc::as_ptr(own) == group.0.as_ptr();
        let Some(index) = groups.iter().position(is_it) else {
            return Err(tag(Error::invalid("the task group is not of this graph")));
        };
        if let Some(cause) = graph.context.failure() {
            return Err(tag(cause.report("the graph")));
        }
        if !Arc::ptr_eq(&graph.context, &stream.core.context) {
            let message = "the stream is not of the graph's device and context; use one that is";
            return Err(tag(Error::invalid(message)));
        }
        let mut updates = graph
            .groups
            .lock(stream, "update a graph on")
            .map_err(tag)?;
        let Updates { last, replays } = &mut *updates;
        let last = &mut last[index];
        last.is_incomplete = true;
        for replay in &*replays {
            replay
                .event()?
                .map_or(Ok(()), |event| event.synchronize())?;
        }
        replays.clear();
        last.earlier.extend(last.end.take());
        last.earlier.retain(|end| !end.is_over());
        last.earlier
            .iter()
            .try_for_each(|end| end.precede(stream))?;

        let kept = rewrite(self, stream, &groups[index], &mut last.end, work)?;
        last.earlier
            .retain(|end| !Arc::ptr_eq(&end.stream, &stream.core));
        last.pieces_to_prepare = graph.memory.pieces_to_prepare(&kept);
        if last
            .pieces_to_prepare
            .iter()
            .any(|piece| graph.memory.may_overwrite(piece))
        {
            return Err(tag(Error::invalid(
                "a tensor was allocated in a later capture of this graph's pool, so this graph may \
                 overwrite it before the group runs; copy it to a buffer from outside the pool",
            )));
        }
        last.is_incomplete = false;
        let old = last.kept.replace(Arc::new(kept));
        // A kept value's destructor may do anything.
        drop(updates);
        drop(old);
        Ok(())
    }
}

/// Queues an update of `group`, sets `end` to where it ends, and gives what its kernels use.
fn rewrite(
    graph: &Graph,
    stream: &Stream,
    group: &Group,
    end: &mut Option<Position>,
    work: impl FnOnce(&Stream) -> Result<()>,
) -> Result<Vec<KeepAlive>> {
    let api = stream.device().api();
    // It outlives the lock, since a kept value's destructor may do anything.
    let mut kept = Vec::new();
    let alone = stream.core.lock(stream.timeout())?;
    stream.core.with_queue(|queue| {
        queue.require_uncaptured("update a graph on")?;
        queue.keep(&graph.0);
        // SAFETY: the stream keeps the graph, which owns the group.
        unsafe {
            call!(
                api,
                aclmdlRICaptureTaskUpdateBegin(queue.raw(), group.handle.raw())
            )
        }?;
        queue.groups().open = Some(group.workspace.clone());
        queue.groups().kept = Some(Vec::new());
        stream.core.is_updating.store(true, SeqCst);
        Ok(())
    })?;
    stream.run_and_close(work, |queue| {
        kept = queue.groups().kept.take().unwrap_or_default();
        *end = Some(Position::of(queue));
        // SAFETY: the locked queue holds the stream open, with its device selected.
        let close = || unsafe { call!(api, aclmdlRICaptureTaskUpdateEnd(queue.raw())) };
        // If it stayed open, it would swallow the stream's next kernels. A second end does no harm.
        close().inspect_err(|_| drop(close()))
    })?;
    drop(alone);
    Ok(kept)
}

impl fmt::Debug for TaskGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskGroup").finish_non_exhaustive()
    }
}
