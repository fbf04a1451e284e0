//! Keeping prepare order: the tasks that are not yet on the stream, and what holds them back.
//!
//! A queue is locked before a task. Nobody holds two queues or two tasks.

use std::{
    collections::VecDeque,
    ops::Deref,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use acl::internal::{prelude::*, quietly};
use smallvec::SmallVec;

use super::{
    builder::Settings,
    task::{State, Task},
};
use crate::{Comm, Error, ErrorKind, Event, Result, Stream, net::lock};

/// A pipeline, as the pipelines that it follows can reach it.
pub(super) struct Core {
    pub(super) stream: Stream,
    pub(super) comm: Comm,
    pub(super) settings: Settings,
    /// Whether a batch has gone to one of the builder's queues.
    pub(super) used_queues: AtomicBool,
    prepared: AtomicUsize,
    failure: OnceLock<Error>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    gates: u64,
}

enum Entry {
    Task(Arc<Task>),
    /// A wait for `leader`, of another pipeline. It has no `end` until all of that is queued.
    Gate {
        id: u64,
        leader: Arc<Task>,
        end: Option<Event>,
    },
}

/// What other pipelines must be told about their gates, once this one's queue is unlocked.
type News = SmallVec<[(Weak<Core>, u64, Result<Event>); 4]>;

impl Core {
    /// Runs the body of the method `name`, and adds the place to its errors.
    pub(super) fn method<R>(
        &self,
        name: &'static str,
        body: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let outcome = self.check().and_then(|()| body());
        outcome.map_err(|error| self.comm.state().tag_error(error.in_call(name)))
    }

    fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(cause) => Err(cause.poisons("the pipeline")),
            None => self.comm.state().check(),
        }
    }

    /// Puts a new task last in the order.
    pub(super) fn prepare(self: &Arc<Self>, name: &'static str, state: State) -> Result<Arc<Task>> {
        let task = Arc::new(Task {
            pipeline: Arc::downgrade(self),
            device: self.comm.device(),
            name,
            number: self.prepared.fetch_add(1, Ordering::Relaxed),
            turns: state.len(),
            state: Mutex::new(state),
        });
        self.advance(|queue| queue.entries.push_back(Entry::Task(task.clone())))?;
        Ok(task)
    }

    /// Puts a task that has run last in the order again.
    pub(super) fn restart(&self, task: &Arc<Task>) -> Result<()> {
        let mut queue = lock(&self.queue);
        task.state().restart(task)?;
        queue.entries.push_back(Entry::Task(task.clone()));
        Ok(())
    }

    /// Makes later tasks wait for `leader`, of another pipeline.
    pub(super) fn follow(self: &Arc<Self>, leader: &Arc<Task>) -> Result<()> {
        let theirs = leader.pipeline.upgrade();
        let mut outcome = Ok(());
        self.advance(|queue| {
            let id = queue.gates;
            let mut state = leader.state();
            let end = state.end().cloned();
            if end.is_none() {
                // A pipeline is marked as failed before it tells its tasks' followers.
                if theirs
                    .as_ref()
                    .is_none_or(|core| core.failure.get().is_some())
                {
                    outcome = Err(Error::invalid(format!(
                        "{leader} will never finish, since its pipeline has ended; follow a task \
                         of a live one"
                    )));
                    return;
                }
                state.followers.push((Arc::downgrade(self), id));
            }
            let leader = leader.clone();
            queue.gates += 1;
            queue.entries.push_back(Entry::Gate { id, leader, end });
        })?;
        outcome
    }

    /// Queues whatever nothing holds back any more.
    pub(super) fn flush(&self) -> Result<()> {
        self.advance(|_| {})
    }

    fn advance(&self, change: impl FnOnce(&mut Queue)) -> Result<()> {
        let mut news = News::new();
        let mut queue = lock(&self.queue);
        change(&mut queue);
        let outcome = self
            .check()
            .and_then(|()| self.drain(&mut queue.entries, &mut news));
        drop(queue);
        for (follower, gate, end) in news {
            quietly(|| tell(&follower, gate, end));
        }
        outcome.inspect_err(|cause| self.fail(cause))
    }

    fn drain(&self, entries: &mut VecDeque<Entry>, news: &mut News) -> Result<()> {
        while let Some(entry) = entries.front() {
            match entry {
                Entry::Gate { end: None, .. } => break,
                Entry::Gate { end: Some(end), .. } => self.stream.wait_event(end)?,
                Entry::Task(task) => {
                    let mut state = task.state();
                    state.queue(&self.comm, &self.stream)?;
                    let Some(end) = state.end().cloned() else {
                        break;
                    };
                    let followers = state.followers.drain(..);
                    news.extend(followers.map(|(core, gate)| (core, gate, Ok(end.clone()))));
                }
            }
            entries.pop_front();
        }
        Ok(())
    }

    /// Ends the pipeline, and those that follow a task which it will now never queue.
    fn fail(&self, cause: &Error) {
        let cause = self.failure.get_or_init(|| cause.clone());
        let entries = std::mem::take(&mut lock(&self.queue).entries);
        let mut ranks_agree = false;
        for entry in entries {
            let Entry::Task(task) = entry else { continue };
            let (begun, followers) = {
                let mut state = task.state();
                ranks_agree |= state.refused_by_all;
                (state.committed > 0, std::mem::take(&mut state.followers))
            };
            if begun && !ranks_agree {
                self.comm.state().poison(cause);
            }
            for (follower, gate) in followers {
                let cause = cause.poisons("a pipeline that this one follows");
                tell(&follower, gate, Err(cause));
            }
        }
    }

    /// Why the queue stands still, if a task is in it.
    pub(super) fn obstacle(&self) -> Option<Error> {
        let queue = lock(&self.queue);
        queue
            .entries
            .iter()
            .find(|entry| matches!(entry, Entry::Task(_)))?;
        Some(match queue.entries.front()? {
            Entry::Task(task) => Error::invalid(format!(
                "only {} of the {} turns of {task} are committed; commit the rest first",
                task.state().committed,
                task.turns
            )),
            Entry::Gate { leader, .. } => Error::new(
                ErrorKind::NotReady,
                format!(
                    "the pipeline follows {leader} of another, which has turns that are \
                     uncommitted or held back; commit those first"
                ),
            ),
        })
    }

    pub(super) fn require_all_queued(&self) -> Result<()> {
        self.obstacle().map_or(Ok(()), Err)
    }
}

/// Opens a gate, or ends its pipeline. That pipeline's own next call reports a failure.
fn tell(follower: &Weak<Core>, gate: u64, outcome: Result<Event>) {
    let Some(core) = follower.upgrade() else {
        return;
    };
    match outcome {
        Err(cause) => core.fail(&cause),
        Ok(event) => drop(core.advance(|queue| {
            for entry in &mut queue.entries {
                if let Entry::Gate { id, end, .. } = entry
                    && *id == gate
                {
                    *end = Some(event.clone());
                }
            }
        })),
    }
}

/// The share in a [`Core`] whose drop ends the pipeline.
pub(super) struct Owner(Arc<Core>);

impl Owner {
    pub(super) fn new(comm: Comm, stream: Stream, settings: Settings) -> Self {
        Self(Arc::new(Core {
            stream,
            comm,
            settings,
            used_queues: AtomicBool::new(false),
            prepared: AtomicUsize::new(0),
            failure: OnceLock::new(),
            queue: Mutex::default(),
        }))
    }

    pub(super) fn owns(&self, task: &Task) -> bool {
        task.pipeline.as_ptr() == Arc::as_ptr(&self.0)
    }
}

impl Deref for Owner {
    type Target = Arc<Core>;

    fn deref(&self) -> &Arc<Core> {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let message = match self.obstacle() {
            Some(obstacle) => format!("a pipeline ended early: {obstacle}"),
            None => "the pipeline has ended".into(),
        };
        self.fail(&Error::intended(message));
    }
}
