//! Capturing streams' work as a graph, and replaying it.
//!
//! A graph is its tasks in the order in which they were captured. That order respects every event
//! between the captured streams, so a replay runs them all on one stream.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, ThreadId},
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{Launch, Stream, Task, task_group::Groups};
use crate::{
    context::Context,
    error::{Fail, Result, cold},
    handle::Handles,
};

pub(crate) static GRAPHS: Handles<Capture> = Handles::new(4);
/// `ACL_ERROR_STREAM_CAPTURE_CONFLICT`.
const CAPTURE_CONFLICT: i32 = 107_032;
/// The captures under way.
static ACTIVE: Mutex<Vec<Arc<Capture>>> = Mutex::new(Vec::new());

/// A capture and, once it has ended, its graph.
pub(crate) struct Capture {
    context: Context,
    mode: aclmdlRICaptureMode,
    thread: ThreadId,
    state: Mutex<CaptureState>,
}

#[derive(Default)]
struct CaptureState {
    handle: usize,
    tasks: Vec<Task>,
    /// The streams that take part, the first being the one that began. None once it has ended.
    branches: Vec<Branch>,
    /// For each event recorded, a copy of its branch's `seen`.
    recordings: Vec<Vec<usize>>,
    invalidated: Option<String>,
    groups: Groups,
}

struct Branch {
    stream: Arc<Stream>,
    /// A vector clock: how many tasks of each branch precede this one's next task.
    seen: Vec<usize>,
}

impl CaptureState {
    fn began_on(&self, stream: &Stream) -> bool {
        self.branches
            .first()
            .is_some_and(|first| first.stream.id == stream.id)
    }

    fn check(&self) -> Result {
        self.invalidated.as_ref().map_or(Ok(()), |cause| {
            let message = format!("the capture was invalidated: {cause}");
            Err(Fail::new(ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED, message))
        })
    }

    fn branch(&self, stream: &Stream) -> Result<usize> {
        self.check()?;
        let index = self
            .branches
            .iter()
            .position(|branch| branch.stream.id == stream.id);
        index.ok_or_else(|| not_capturing(stream))
    }
}

pub(super) fn not_capturing(stream: &Stream) -> Fail {
    Fail::new(
        ACL_ERROR_RT_STREAM_NOT_CAPTURED,
        format!("{stream} is not capturing"),
    )
}

impl Stream {
    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        self.capturing.load(Relaxed)
    }

    #[inline]
    pub(crate) fn capture(&self) -> Option<Arc<Capture>> {
        self.is_capturing()
            .then(|| cold(|| self.capture.lock().clone()))?
    }

    fn set_capture(&self, capture: Option<Arc<Capture>>) {
        self.capturing.store(capture.is_some(), Relaxed);
        *self.capture.lock() = capture;
    }

    /// `done` is the participle that ends the message "it cannot be ...".
    #[inline]
    pub(crate) fn refuse_if_capturing(&self, done: &str) -> Result {
        if !self.is_capturing() {
            return Ok(());
        }
        cold(|| {
            let message = format!("{self} is capturing, so it cannot be {done}");
            Err(Fail::new(ACL_ERROR_RT_STREAM_CAPTURED, message))
        })
    }
}

/// Refuses a synchronous memory call, with `code`, while a capture in the thread's context forbids
/// it.
pub(crate) fn refuse_synchronous_call(code: i32) -> Result {
    use aclmdlRICaptureMode as Mode;
    let context = Context::current()?;
    let forbids = |capture: &Arc<Capture>| match capture.mode {
        _ if capture.context != context => false,
        Mode::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL => capture.thread == thread::current().id(),
        mode => mode == Mode::ACL_MODEL_RI_CAPTURE_MODE_GLOBAL,
    };
    if ACTIVE.lock().iter().any(forbids) {
        let message = "a synchronous copy or fill would not be part of the graph that is being \
                       captured; enqueue it on pinned memory, or use the relaxed capture mode";
        return Err(Fail::new(code, message));
    }
    Ok(())
}

/// Invalidates the capture of a stream that is destroyed with its context.
pub(super) fn abandon(stream: &Stream) {
    if let Some(capture) = stream.capture() {
        capture.invalidate(&format!("{stream} was destroyed"));
        if capture.state.lock().began_on(stream) {
            capture.close();
            GRAPHS.remove(capture.handle());
        }
    }
}

impl Capture {
    pub(crate) fn begin(stream: &Arc<Stream>, mode: aclmdlRICaptureMode) -> Result {
        if stream.is_capturing() {
            return Err(Fail::new(
                ACL_ERROR_RT_STREAM_CAPTURED,
                format!("{stream} is already capturing"),
            ));
        }
        let branches = vec![Branch {
            stream: stream.clone(),
            seen: vec![0],
        }];
        let capture = Arc::new(Self {
            context: stream.context,
            mode,
            thread: thread::current().id(),
            state: Mutex::new(CaptureState {
                branches,
                ..CaptureState::default()
            }),
        });
        let exhausted = || Fail::new(ACL_ERROR_RT_NO_MODEL_RESOURCE, "too many graphs");
        capture.state.lock().handle = GRAPHS.insert(capture.clone()).ok_or_else(exhausted)?.addr();
        ACTIVE.lock().push(capture.clone());
        stream.set_capture(Some(capture));
        Ok(())
    }

    pub(crate) fn handle(&self) -> aclmdlRI {
        std::ptr::without_provenance_mut(self.state.lock().handle)
    }

    pub(crate) fn is_invalidated(&self) -> bool {
        self.state.lock().invalidated.is_some()
    }

    pub(super) fn is_open(&self) -> bool {
        !self.state.lock().branches.is_empty()
    }

    fn invalidate(&self, cause: &str) {
        self.state
            .lock()
            .invalidated
            .get_or_insert_with(|| cause.into());
    }

    pub(super) fn add(&self, stream: &Stream, task: Task) -> Result {
        let mut state = self.state.lock();
        let branch = state.branch(stream)?;
        state.groups.add(stream, Some(&task))?;
        state.branches[branch].seen[branch] += 1;
        state.tasks.push(task);
        Ok(())
    }

    pub(super) fn with_groups<R>(&self, f: impl FnOnce(&mut Groups) -> Result<R>) -> Result<R> {
        f(&mut self.state.lock().groups)
    }

    /// Notes the recording of an event, and returns its number for [`join`](Self::join).
    pub(super) fn record(&self, stream: &Stream) -> Result<usize> {
        let mut state = self.state.lock();
        let seen = state.branches[state.branch(stream)?].seen.clone();
        state.groups.add(stream, None)?;
        state.recordings.push(seen);
        Ok(state.recordings.len() - 1)
    }

    /// Makes `stream` wait for a recording, which adds it to the capture.
    pub(super) fn join(self: &Arc<Self>, stream: &Arc<Stream>, recording: usize) -> Result {
        let other = stream.capture();
        if let Some(other) = other.as_ref().filter(|other| !Arc::ptr_eq(other, self)) {
            let message = format!("{stream} waited for an event of another capture");
            [self, other]
                .iter()
                .for_each(|capture| capture.invalidate(&message));
            return Err(Fail::new(CAPTURE_CONFLICT, message));
        }
        let mut state = self.state.lock();
        state.groups.add(stream, None)?;
        if other.is_none() {
            state.check()?;
            let seen = vec![0; state.branches.len() + 1];
            state.branches.push(Branch {
                stream: stream.clone(),
                seen,
            });
            stream.set_capture(Some(self.clone()));
        }
        let branch = state.branch(stream)?;
        let recorded = state.recordings[recording].clone();
        let seen = &mut state.branches[branch].seen;
        seen.resize(seen.len().max(recorded.len()), 0);
        seen.iter_mut()
            .zip(recorded)
            .for_each(|(seen, recorded)| *seen = recorded.max(*seen));
        seen[branch] += 1;
        Ok(())
    }

    pub(crate) fn end(stream: &Stream) -> Result<aclmdlRI> {
        let capture = stream.capture().ok_or_else(|| not_capturing(stream))?;
        if !capture.state.lock().began_on(stream) {
            let message = format!("the capture did not begin on {stream}");
            return Err(Fail::new(ACL_ERROR_RT_STREAM_CAPTURE_UNMATCHED, message));
        }
        if capture.mode != aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_RELAXED
            && capture.thread != thread::current().id()
        {
            let message = "only the thread that began this capture may end it";
            return Err(Fail::new(ACL_ERROR_RT_STREAM_CAPTURE_WRONG_THREAD, message));
        }
        let branches = capture.close();
        let joined = |index: usize| {
            branches[0].seen.get(index).copied().unwrap_or(0) == branches[index].seen[index]
        };
        let mut outcome = capture.state.lock().check();
        outcome = outcome.and(capture.with_groups(|groups| groups.require_closed()));
        if let Some(unjoined) = (1..branches.len()).find(|&index| !joined(index)) {
            let message = format!(
                "{} has captured work that {stream} does not wait for; record an event there and \
                 wait for it",
                branches[unjoined].stream
            );
            outcome = outcome.and(Err(Fail::new(ACL_ERROR_RT_STREAM_UNJOINED, message)));
        }
        if outcome.is_err() {
            GRAPHS.remove(capture.handle());
        }
        outcome.map(|()| capture.handle())
    }

    fn close(self: &Arc<Self>) -> Vec<Branch> {
        ACTIVE.lock().retain(|other| !Arc::ptr_eq(other, self));
        let branches = std::mem::take(&mut self.state.lock().branches);
        branches
            .iter()
            .for_each(|branch| branch.stream.set_capture(None));
        branches
    }

    /// The graph behind a handle, whose capture must have ended.
    pub(crate) fn graph(handle: aclmdlRI) -> Result<Arc<Self>> {
        let graph = GRAPHS.get(handle).ok_or_else(|| {
            if handle.is_null() {
                Fail::new(ACL_ERROR_INVALID_PARAM, "modelRI is null")
            } else {
                Fail::invalid(format!("{handle:p} is not a graph, or it was destroyed"))
            }
        })?;
        if graph.is_open() {
            return Err(Fail::new(
                ACL_ERROR_RT_MODEL_CAPTURED,
                "the graph is still being captured",
            ));
        }
        Ok(graph)
    }

    pub(crate) fn require_context(&self, context: Context) -> Result {
        if context == self.context {
            return Ok(());
        }
        let message = format!(
            "the graph is of another context, on device {}, than this one, on device {}",
            self.context.device, context.device
        );
        Err(Fail::new(ACL_ERROR_RT_MODEL_CONTEXT, message))
    }

    pub(crate) fn replay(&self, stream: &Arc<Stream>) -> Result {
        stream.refuse_if_capturing("given a graph to replay")?;
        self.require_context(stream.context)?;
        let state = self.state.lock();
        state.tasks.iter().try_for_each(|task| {
            let traced = task.job::<Launch>().and_then(|it| it.traced_again(stream));
            stream.submit(traced.unwrap_or_else(|| task.clone()))
        })
    }
}
