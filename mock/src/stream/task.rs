//! What a stream runs.

use std::{
    any::Any,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Stall, Stream,
    event::Event,
    value::{Value, ValueWait},
};
use crate::{
    engine::{Op, StoreMode},
    error::{Fail, Result, cold},
    memory::{ReuseGuard, Span},
    settings::as_hardware,
};

/// A query runs a task itself only if that moves at most this many bytes.
const SMALL_TASK_BYTES: usize = 64 << 10;
/// From this size, a copy or a fill holds a reuse guard on its destination.
const GUARDED_BYTES: usize = 16 << 20;
/// How often a task polls when nothing would wake it.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Work that runs to its end without waiting for a peer. A graph runs it once per replay.
pub(crate) trait Job: Any + Send + Sync {
    /// What it is, for messages: `kernel "add"`.
    fn name(&self) -> String;

    /// This process's memory that it uses. The stream checks that it is still allocated.
    fn spans(&self) -> &[Span];

    /// Whether it may block, as the user's code may. Then only the stream's worker runs it.
    fn may_block(&self) -> bool;

    fn run(&self) -> Result;

    /// Runs in place of `run` if the job is discarded.
    fn cancel(&self) {}

    /// If hardware would not notice `_cause`, the task that hangs in this job's place.
    fn hang_on_hardware(&self, _cause: &Fail) -> Option<Task> {
        None
    }
}

/// A position on a stream.
#[derive(Clone)]
pub(crate) struct StreamPoint {
    pub(crate) stream: Arc<Stream>,
    pub(crate) position: u64,
}

impl StreamPoint {
    pub(crate) fn is_reached(&self) -> bool {
        self.stream.queue.completed() >= self.position
    }

    /// Whether a stream that waits for the event here goes on. If the event was discarded, the
    /// device never signals it.
    fn is_signalled(&self) -> Result<bool> {
        let is_reached = self.is_reached();
        if !self.stream.is_discarded(self.position) {
            return Ok(is_reached);
        }
        if as_hardware() {
            return Ok(false);
        }
        let subject = format_args!("an event of {} will never be set", self.stream);
        Err(self.stream.cancellation().about(subject))
    }

    /// Sleeps until it is reached, or briefly if it already is.
    fn sleep(&self, timeout: Duration) {
        if self.is_reached() {
            std::thread::sleep(timeout.min(POLL_INTERVAL));
        } else {
            self.stream.queue.sleep(self.position, timeout);
        }
    }

    /// The stall that must end before it is reached.
    fn stalls(&self) -> Vec<Stall> {
        let stall = *self.stream.stall.lock();
        stall.filter(|_| !self.is_reached()).into_iter().collect()
    }
}

// An explicit tag is quicker to read than one that is packed into a field.
#[derive(Clone)]
#[repr(u8)]
pub(crate) enum Task {
    Copy {
        to: Span,
        from: Span,
    },
    Fill {
        to: Span,
        byte: u8,
    },
    /// Marks an event's recording of this number as done, and notes the time.
    Record(Arc<Event>, u64),
    Wait(StreamPoint),
    /// Waits for an event's recording of this number, which was not yet enqueued.
    Await(Arc<Event>, u64),
    WriteValue(Value),
    WaitValue(Box<ValueWait>),
    /// Waits for a peer that will never come, until the device gives up with this code.
    Hang(Option<Instant>, i32),
    /// Delays the stream. The end time is set when the task starts.
    Delay(Duration, Option<Instant>),
    Job(Arc<dyn Job>),
    /// A collective, a send, a receive or a batch.
    Comm(Op),
}

/// The threads that run tasks. Each may block for less time than the one before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Runner {
    Worker,
    Synchronize,
    Query,
}

impl Task {
    /// Its job, if that is a `J`.
    pub(super) fn job<J: Job>(&self) -> Option<&J> {
        let Self::Job(job) = self else {
            return None;
        };
        let job: &dyn Any = &**job;
        job.downcast_ref()
    }

    /// Whether only the stream's worker may run it.
    #[inline]
    pub(super) fn may_block(&self) -> bool {
        matches!(self, Self::Job(job) if job.may_block())
    }

    /// Whether `runner` may run it.
    #[inline(always)]
    pub(super) fn suits(&self, runner: Runner) -> bool {
        match (runner, self) {
            (Runner::Worker, _) => true,
            (Runner::Synchronize, _) => !self.may_block(),
            (Runner::Query, Self::Job(_)) => false,
            (Runner::Query, Self::Copy { to, .. } | Self::Fill { to, .. }) => {
                to.bytes <= SMALL_TASK_BYTES
            }
            (Runner::Query, Self::Comm(op)) => op.bytes() <= SMALL_TASK_BYTES,
            (Runner::Query, _) => true,
        }
    }

    /// Makes progress without blocking. Returns whether the task has finished.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<bool> {
        match self {
            Self::Copy { to, from } => {
                from.check_live()?;
                to.check_live()?;
                let _guard = guard_if_large(to)?;
                // SAFETY: both spans are mapped, and are of one length.
                unsafe { StoreMode::for_total(2 * to.bytes).copy(from.host, to.host, to.bytes) };
            }
            Self::Fill { to, byte } => {
                to.check_live()?;
                let _guard = guard_if_large(to)?;
                // SAFETY: the span is mapped.
                unsafe { to.host.write_bytes(*byte, to.bytes) };
            }
            Self::Record(event, recording) => {
                event.finish_recording(*recording, Some(Instant::now()))
            }
            Self::Comm(op) => return op.poll(),
            Self::Wait(point) => return point.is_signalled(),
            Self::WriteValue(value) => value.write()?,
            Self::WaitValue(wait) => return wait.is_over(),
            Self::Hang(Some(end), code) if Instant::now() >= *end => {
                return Err(Fail::new(*code, "a task timed out"));
            }
            Self::Hang(..) => return Ok(false),
            Self::Await(event, recording) => return Ok(event.has_run(*recording)),
            Self::Delay(length, end) => {
                let now = Instant::now();
                return Ok(now >= *end.get_or_insert(now + *length));
            }
            Self::Job(job) => {
                job.spans().iter().try_for_each(|span| span.check_live())?;
                job.run()?;
            }
        }
        Ok(true)
    }

    /// Busy-polls for as long as that is likely to be faster than sleeping.
    #[inline]
    pub(super) fn spin(&mut self) -> Result<bool> {
        match self {
            Self::Comm(op) => op.spin(),
            _ => Ok(false),
        }
    }

    /// Sleeps until notified, for at most `timeout`, and polls.
    pub(super) fn sleep(&mut self, timeout: Duration) -> Result<bool> {
        match self {
            Self::Comm(op) => return op.sleep(timeout),
            Self::Wait(point) if !point.is_signalled()? => point.sleep(timeout),
            Self::WaitValue(wait) if !wait.is_over()? => match wait.writer() {
                Some(writer) => writer.sleep(timeout),
                None => std::thread::sleep(timeout.min(POLL_INTERVAL)),
            },
            Self::Await(..) => std::thread::sleep(timeout.min(POLL_INTERVAL)),
            Self::Hang(..) => std::thread::sleep(timeout),
            Self::Delay(_, Some(end)) => {
                std::thread::sleep(timeout.min(end.saturating_duration_since(Instant::now())));
            }
            _ => {}
        }
        self.poll()
    }

    /// Discards the task, whether or not it has started.
    pub(super) fn cancel(&mut self, cause: &Fail) {
        match self {
            Self::Record(event, recording) => event.finish_recording(*recording, None),
            Self::Comm(op) => op.cancel(cause),
            Self::Job(job) => job.cancel(),
            _ => {}
        }
    }

    /// Releases what was reserved for a task that its stream refused.
    pub(super) fn refuse(&self) {
        if let Self::Record(event, _) = self {
            event.free_id();
        }
    }

    /// If hardware would not notice `cause`, the task that hangs in this one's place.
    pub(super) fn hang_on_hardware(&self, cause: &Fail) -> Option<Self> {
        match self {
            Self::Comm(op) => op.hang_on_hardware(),
            Self::Job(job) => job.hang_on_hardware(cause),
            _ => None,
        }
    }

    /// Tells the task that the stream with this id, on which it is, is stuck.
    pub(super) fn publish_stall(&self, stall: Stall, stream: u32) {
        if let Self::Comm(op) = self {
            op.publish_stall(stall, stream);
        }
    }

    /// Fails if the task can never end. Otherwise returns the stalls that must end before it can.
    pub(super) fn check_progress(&mut self) -> Result<Vec<Stall>> {
        match self {
            Self::Comm(op) => op.check_progress(),
            Self::Wait(point) => Ok(point.stalls()),
            Self::WaitValue(wait) => Ok(wait.writer().map(StreamPoint::stalls).unwrap_or_default()),
            _ => Ok(Vec::new()),
        }
    }

    /// Describes the stream and its task, for one line of a deadlock report.
    pub(super) fn describe_stall(&self, stream: &Stream) -> String {
        match self {
            Self::Comm(op) => format!("rank {} in {op}", op.comm.rank),
            _ => format!("{stream} in {self}"),
        }
    }

    /// What the task waits for, as a clause.
    pub(super) fn explain(&self) -> String {
        match self {
            // The depth is limited, since two streams that wait for each other would recurse for
            // ever.
            Self::Wait(point) if !point.is_reached() => format!(
                "it waits for an event of {}, where {}",
                point.stream,
                point.stream.explain()
            ),
            Self::WaitValue(wait) => match wait.writer() {
                Some(StreamPoint { stream, .. }) => {
                    format!(
                        "it waits for a value from {stream}, where {}",
                        stream.explain()
                    )
                }
                None => "it waits for a value that no queued task writes".into(),
            },
            Self::Comm(op) => op.explain(),
            _ => format!("it is running {self}"),
        }
    }
}

/// A large write may outlast the wait of an abort, after which its memory may be freed.
#[inline]
fn guard_if_large(span: &Span) -> Result<Option<ReuseGuard>> {
    (span.bytes >= GUARDED_BYTES)
        .then(|| cold(|| span.reuse_guard()))
        .transpose()
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Copy { to, .. } => write!(f, "a copy of {} bytes", to.bytes),
            Self::Fill { to, .. } => write!(f, "a fill of {} bytes", to.bytes),
            Self::Record(..) => write!(f, "the recording of an event"),
            Self::Wait(point) => write!(f, "a wait for an event of {}", point.stream),
            Self::Await(..) => write!(f, "a wait for an event that was not yet recorded"),
            Self::WriteValue(_) => write!(f, "a write of a value"),
            Self::WaitValue(_) => write!(f, "a wait for a value"),
            Self::Hang(..) => write!(f, "a wait for a peer"),
            Self::Delay(length, _) => write!(f, "an injected delay of {length:?}"),
            Self::Comm(op) => op.fmt(f),
            Self::Job(job) => f.write_str(&job.name()),
        }
    }
}
