//! Streams: ordered queues of tasks that run asynchronously.
//!
//! Every task enters through [`Stream::submit`], and every host wait through [`Stream::wait`].

pub(crate) mod capture;
pub(crate) mod event;
mod failure;
mod kernel;
mod queue;
mod recent;
mod run;
mod stall;
mod task;
mod task_group;
mod value;
mod wait;

use std::{
    cell::{Cell, RefCell},
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::*},
    },
    thread::{self, JoinHandle},
};

use cann_sys::*;
pub(crate) use kernel::{Body, Kernel, KernelAccess, Launch};
use parking_lot::Mutex;
pub(crate) use recent::StreamRef;
pub(crate) use stall::{SharedStall, Stall, WaitNode};
pub(crate) use task::{Job, StreamPoint, Task};
pub(crate) use value::Value;

use self::{
    capture::Capture,
    failure::{ABORT_TIMEOUT, Failures},
    queue::Queue,
    run::SlowTask,
    task_group::Updates,
};
use crate::{
    context::Context,
    error::{Fail, Result, cold},
    faults::{self, Faults},
    handle::Handles,
    health::ContextHealth,
    os,
    settings::{MAX_DEVICES, as_hardware, settings},
};

/// What [`Queue`] is built on. The loom model supplies its own.
mod sync {
    pub(super) use std::sync::atomic::AtomicU64;

    pub(super) use parking_lot::{Condvar, Mutex, MutexGuard};
}

pub(crate) static STREAMS: Handles<Stream> = Handles::new(2);
/// How many streams each device has, apart from default ones.
static COUNTS: [AtomicU32; MAX_DEVICES as usize] = [const { AtomicU32::new(0) }; _];

/// The runtime reads the reports of failed tasks each time that it has enqueued this many tasks.
const TASKS_PER_REPORT_READ: u64 = 64;

pub(crate) struct Stream {
    /// Unique in the process.
    pub(crate) id: u32,
    pub(crate) context: Context,
    pub(crate) is_default: bool,
    is_destroyed: AtomicBool,
    pub(crate) health: Arc<ContextHealth>,
    queue: Queue<Task>,
    worker: Mutex<Option<JoinHandle<()>>>,
    /// The length of the worker's tick, in milliseconds.
    tick: AtomicU32,
    /// The next task to end, if it has taken a while.
    slow: Mutex<Option<SlowTask>>,
    is_slow: AtomicBool,
    /// The last time that the stream was stuck.
    stall: Mutex<Option<Stall>>,
    /// The faults under which it was made, and its number among their streams.
    faults: Option<(Arc<Faults>, u64)>,
    failures: Failures,
    capture: Mutex<Option<Arc<Capture>>>,
    capturing: AtomicBool,
    updates: Updates,
}

thread_local! {
    /// The streams that this thread has enqueued on since it last waited.
    static USED_STREAMS: RefCell<Vec<Weak<Stream>>> = const { RefCell::new(Vec::new()) };
    /// The id of the only stream in that list, or else 0.
    static ONLY_USED_STREAM: Cell<u32> = const { Cell::new(0) };
}

impl Stream {
    pub(crate) fn create(context: Context, is_default: bool) -> Result<aclrtStream> {
        static LAST_ID: AtomicU32 = AtomicU32::new(0);
        let health = context.health()?;
        if !is_default {
            Self::reserve(context.device)?;
        }
        let stream = Arc::new(Self {
            id: LAST_ID.fetch_add(1, Relaxed) + 1,
            context,
            is_default,
            is_destroyed: AtomicBool::new(false),
            health,
            queue: Queue::new(),
            worker: Mutex::new(None),
            tick: AtomicU32::new(1),
            slow: Mutex::new(None),
            is_slow: AtomicBool::new(false),
            stall: Mutex::new(None),
            faults: faults::current().map(|faults| {
                let number = faults.number_stream(context.device);
                (faults, number)
            }),
            failures: Failures::new(),
            capture: Mutex::new(None),
            capturing: AtomicBool::new(false),
            updates: Updates::default(),
        });
        let handle = STREAMS.insert(stream.clone());
        let handle = handle.ok_or_else(|| exhausted(context.device))?;
        let served = stream.clone();
        let worker = thread::Builder::new()
            .name("mock-stream".into())
            .spawn(move || served.run_worker());
        let worker = worker.map_err(|error| {
            Self::destroy(handle, true);
            Fail::os("start a stream's thread", error)
        })?;
        *stream.worker.lock() = Some(worker);
        Ok(handle)
    }

    /// Counts one more stream against a device's limit.
    pub(crate) fn reserve(device: u32) -> Result {
        let raise = |count| (count + 1 < settings().chip.streams()).then_some(count + 1);
        let raised = COUNTS[device as usize].fetch_update(Relaxed, Relaxed, raise);
        raised.map(drop).map_err(|_| exhausted(device))
    }

    pub(crate) fn unreserve(device: u32) {
        COUNTS[device as usize].fetch_sub(1, Relaxed);
    }

    /// How many more streams a device can have.
    pub(crate) fn available(device: u32) -> u32 {
        settings().chip.streams() - 1 - COUNTS[device as usize].load(Relaxed)
    }

    /// Lets the queued work finish or, with `force`, discards it.
    pub(crate) fn destroy(handle: aclrtStream, force: bool) {
        let Some(stream) = STREAMS.remove(handle) else {
            return;
        };
        stream.is_destroyed.store(true, Relaxed);
        capture::abandon(&stream);
        if force {
            stream.abort(ACL_ERROR_RT_STREAM_ABORT);
        }
        stream.queue.close();
        if !stream.is_default {
            Self::unreserve(stream.device());
        }
        let worker = stream.worker.lock().take();
        let worker = worker.filter(|worker| worker.thread().id() != thread::current().id());
        if let Some(worker) = worker
            && stream.run_until(stream.queue.issued(), force.then_some(ABORT_TIMEOUT))
        {
            let _ = worker.join();
        }
    }

    /// The stream behind a handle. Null is the current context's default stream.
    #[inline(always)]
    pub(crate) fn get(handle: aclrtStream) -> Result<StreamRef> {
        recent::find(handle).map_or_else(|| Self::look_up(handle), Ok)
    }

    #[cold]
    fn look_up(handle: aclrtStream) -> Result<StreamRef> {
        if handle.is_null() {
            return Self::get(Context::current()?.default_stream()?);
        }
        let stream = STREAMS.get(handle).ok_or_else(|| {
            let message = format!("{handle:p} is not a stream, or it was destroyed");
            Fail::new(ACL_ERROR_RT_STREAM_CONTEXT, message)
        })?;
        Ok(recent::remember(handle, stream))
    }

    /// As [`get`](Self::get), for a call that needs the stream's context to be current.
    #[inline(always)]
    pub(crate) fn current(handle: aclrtStream) -> Result<StreamRef> {
        let context = Context::selected()?;
        let stream = Self::get(handle)?;
        if stream.context != context {
            return Err(in_other_context(&stream, context));
        }
        Ok(stream)
    }

    /// The logical id.
    #[inline]
    pub(crate) fn device(&self) -> u32 {
        self.context.device
    }

    /// How many tasks it has been given.
    pub(crate) fn issued(&self) -> u64 {
        self.queue.issued()
    }

    /// Enqueues a task or, during a capture, adds it to the graph.
    #[inline(never)]
    pub(crate) fn submit(self: &Arc<Self>, task: Task) -> Result {
        match self.capture() {
            Some(capture) => capture.add(self, task),
            None => self.enqueue(task).map(drop),
        }
    }

    /// As [`submit`](Self::submit), for the tasks of small calls. They are made in the queue, since
    /// moving them there is a large part of such a call.
    #[inline(always)]
    pub(crate) fn submit_with(self: &Arc<Self>, make: impl FnOnce() -> Task) -> Result {
        let needs_checks = os::is_forked()
            || as_hardware()
            || faults::are_set()
            || self.is_capturing()
            || self.updates.is_open()
            || self.check().is_err();
        if needs_checks {
            return cold(move || self.submit(make()));
        }
        self.append(make).map(drop)
    }

    /// Returns the task's position.
    fn enqueue(self: &Arc<Self>, task: Task) -> Result<u64> {
        os::refuse_if_forked()?;
        self.health.device.read_logged_reports();
        if let Err(cause) = self.check().and_then(|()| self.updates.admit(&task)) {
            task.refuse();
            return Err(cause);
        }
        if faults::are_set() {
            self.inject_jitter();
        }
        let is_urgent = task.may_block();
        let position = self.append(|| task)?;
        if is_urgent {
            self.queue.request_run();
        }
        if position.is_multiple_of(TASKS_PER_REPORT_READ) {
            self.health.device.read_reports();
        }
        Ok(position)
    }

    #[inline(always)]
    fn append(self: &Arc<Self>, make: impl FnOnce() -> Task) -> Result<u64> {
        let position = self.queue.push(
            #[inline(always)]
            || {
                let mut task = make();
                if let Task::Comm(op) = &mut task {
                    op.issue();
                }
                task
            },
        );
        let position = position.map_err(|mut task| self.refuse_closed(&mut task))?;
        if ONLY_USED_STREAM.get() != self.id {
            self.note_use();
        }
        Ok(position)
    }

    #[cold]
    fn inject_jitter(&self) {
        let kept = self.faults.as_ref();
        if let Some(faults) = faults::in_force(kept.map(|(faults, _)| faults))
            && let number = kept.map_or(self.id.into(), |(_, number)| *number)
            && let Some(pause) = faults.jitter(number, self.queue.issued())
        {
            // If the queue is closed, the task itself says so.
            let _ = self.queue.push(|| Task::Delay(pause, None));
        }
    }

    #[cold]
    fn refuse_closed(&self, task: &mut Task) -> Fail {
        let cause = Fail::new(ACL_ERROR_RT_STREAM_CONTEXT, format!("{self} was destroyed"));
        task.cancel(&cause);
        cause
    }

    #[inline(never)]
    fn note_use(self: &Arc<Self>) {
        let _ = USED_STREAMS.try_with(|used| {
            let mut used = used.borrow_mut();
            if !used.iter().any(|other| other.as_ptr() == Arc::as_ptr(self)) {
                used.retain(|other| other.strong_count() > 0);
                used.push(Arc::downgrade(self));
            }
            ONLY_USED_STREAM.set(if used.len() == 1 { self.id } else { 0 });
        });
    }

    /// What this thread is about to wait for may depend on its other streams, so they start now.
    #[inline]
    fn start_other_streams(&self) {
        if ONLY_USED_STREAM.get() != self.id {
            self.start_used_streams();
        }
    }

    #[inline(never)]
    fn start_used_streams(&self) {
        ONLY_USED_STREAM.set(0);
        let _ = USED_STREAMS.try_with(|used| {
            used.borrow_mut().retain(|other| {
                let is_this = other.as_ptr() == std::ptr::from_ref(self);
                if !is_this && let Some(other) = other.upgrade() {
                    other.queue.request_run();
                }
                is_this
            });
        });
    }
}

#[cold]
fn in_other_context(stream: &Stream, context: Context) -> Fail {
    let message = format!(
        "{stream} belongs to another context than this thread's, which is on device {}",
        context.device
    );
    Fail::new(ACL_ERROR_RT_STREAM_CONTEXT, message)
}

fn exhausted(device: u32) -> Fail {
    let most = settings().chip.streams();
    let message = format!("device {device} has all of its {most} streams in use");
    Fail::new(ACL_ERROR_RT_NO_STREAM_RESOURCE, message)
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {} of device {}", self.id, self.device())
    }
}
