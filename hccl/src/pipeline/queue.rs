//! The tasks that are prepared but not yet on the stream. Every rank must issue collectives in the
//! same order, so a task stays here until all earlier ones are fully committed.
//!
//! Lock order: a queue, then a task. No thread holds the locks of two queues or of two tasks.

use std::{
    collections::VecDeque,
    ops::Deref,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use acl::internal::{FirstError, prelude::*, quietly};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{
    builder::Settings,
    task::{State, Task},
};
use crate::{Comm, Error, ErrorKind, Event, Result, Stream};

/// A pipeline's state. It is shared, so that a commit on another pipeline can queue the tasks that
/// depend on it.
pub(super) struct Core {
    pub(super) stream: Stream,
    pub(super) comm: Comm,
    pub(super) settings: Settings,
    /// Whether a batch has gone to one of the builder's queues.
    pub(super) used_queues: AtomicBool,
    prepared: AtomicUsize,
    failure: FirstError,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    next_dependency: u64,
}

enum Entry {
    Task(Arc<Task>),
    /// A wait for `predecessor`, of another pipeline. `end` is the event after its last turn, and
    /// is `None` until that turn is queued.
    Dependency {
        id: u64,
        predecessor: Arc<Task>,
        end: Option<Event>,
    },
}

/// The dependencies of other pipelines that are now resolved. They are applied after this
/// pipeline's queue is unlocked, to keep the lock order.
type Updates = SmallVec<[(Weak<Core>, u64, Result<Event>); 4]>;

impl Core {
    /// Runs the body of the method `name`, and adds the name, the rank and the device to its
    /// errors.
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
        let mut queue = self.queue.lock();
        task.state().restart(task)?;
        queue.entries.push_back(Entry::Task(task.clone()));
        Ok(())
    }

    /// Makes later tasks wait for `predecessor`, of another pipeline.
    pub(super) fn add_dependency(self: &Arc<Self>, predecessor: &Arc<Task>) -> Result<()> {
        let theirs = predecessor.pipeline.upgrade();
        let mut outcome = Ok(());
        self.advance(|queue| {
            let id = queue.next_dependency;
            let mut state = predecessor.state();
            let end = state.end().cloned();
            if end.is_none() {
                // A pipeline records its failure before it tells its dependents. So either this
                // check sees the failure, or the dependent that is added below is told.
                if theirs
                    .as_ref()
                    .is_none_or(|core| core.failure.get().is_some())
                {
                    outcome = Err(Error::invalid(format!(
                        "{predecessor} will never finish, since its pipeline has ended; follow a \
                         task of a live one"
                    )));
                    return;
                }
                state.dependents.push((Arc::downgrade(self), id));
            }
            let predecessor = predecessor.clone();
            queue.next_dependency += 1;
            queue.entries.push_back(Entry::Dependency {
                id,
                predecessor,
                end,
            });
        })?;
        outcome
    }

    /// Queues whatever nothing holds back any more.
    pub(super) fn flush(&self) -> Result<()> {
        self.advance(|_| {})
    }

    fn advance(&self, change: impl FnOnce(&mut Queue)) -> Result<()> {
        let mut updates = Updates::new();
        let mut queue = self.queue.lock();
        change(&mut queue);
        let outcome = self
            .check()
            .and_then(|()| self.drain(&mut queue.entries, &mut updates));
        drop(queue);
        for (dependent, dependency, end) in updates {
            quietly(|| resolve_dependency(&dependent, dependency, end));
        }
        outcome.inspect_err(|cause| self.fail(cause))
    }

    fn drain(&self, entries: &mut VecDeque<Entry>, updates: &mut Updates) -> Result<()> {
        while let Some(entry) = entries.front() {
            match entry {
                Entry::Dependency { end: None, .. } => break,
                Entry::Dependency { end: Some(end), .. } => self.stream.wait_event(end)?,
                Entry::Task(task) => {
                    let mut state = task.state();
                    state.queue(&self.comm, &self.stream)?;
                    let Some(end) = state.end().cloned() else {
                        break;
                    };
                    let dependents = state.dependents.drain(..);
                    updates.extend(
                        dependents.map(|(core, dependency)| (core, dependency, Ok(end.clone()))),
                    );
                }
            }
            entries.pop_front();
        }
        Ok(())
    }

    /// Ends the pipeline, and those that follow a task which it will now never queue.
    fn fail(&self, cause: &Error) {
        let cause = self.failure.set(cause);
        let entries = std::mem::take(&mut self.queue.lock().entries);
        let mut ranks_agree = false;
        for entry in entries {
            let Entry::Task(task) = entry else { continue };
            let mut state = task.state();
            ranks_agree |= state.refused_by_all;
            let has_begun = state.committed > 0;
            let dependents = std::mem::take(&mut state.dependents);
            drop(state);
            // A peer may have queued the turns that this rank now never will.
            if has_begun && !ranks_agree {
                self.comm.state().poison(cause);
            }
            for (dependent, dependency) in dependents {
                let cause = cause.poisons("a pipeline that this one follows");
                resolve_dependency(&dependent, dependency, Err(cause));
            }
        }
    }

    /// What holds back the tasks in the queue, if there are any.
    pub(super) fn blocker(&self) -> Option<Error> {
        let queue = self.queue.lock();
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
            Entry::Dependency { predecessor, .. } => Error::new(
                ErrorKind::NotReady,
                format!(
                    "the pipeline follows {predecessor} of another, which has turns that are \
                     uncommitted or held back; commit those first"
                ),
            ),
        })
    }

    pub(super) fn require_all_queued(&self) -> Result<()> {
        self.blocker().map_or(Ok(()), Err)
    }
}

/// Gives a dependency the event to wait for, or fails its pipeline. An error is left for that
/// pipeline's next call to report.
fn resolve_dependency(dependent: &Weak<Core>, dependency: u64, outcome: Result<Event>) {
    let Some(core) = dependent.upgrade() else {
        return;
    };
    match outcome {
        Err(cause) => core.fail(&cause),
        Ok(event) => drop(core.advance(|queue| {
            for entry in &mut queue.entries {
                if let Entry::Dependency { id, end, .. } = entry
                    && *id == dependency
                {
                    *end = Some(event.clone());
                }
            }
        })),
    }
}

/// The user's reference to a [`Core`]. Dropping it ends the pipeline, even while another pipeline
/// holds a reference.
pub(super) struct CoreGuard(Arc<Core>);

impl CoreGuard {
    pub(super) fn new(comm: Comm, stream: Stream, settings: Settings) -> Self {
        Self(Arc::new(Core {
            stream,
            comm,
            settings,
            used_queues: AtomicBool::new(false),
            prepared: AtomicUsize::new(0),
            failure: FirstError::default(),
            queue: Mutex::default(),
        }))
    }

    pub(super) fn owns(&self, task: &Task) -> bool {
        task.pipeline.as_ptr() == Arc::as_ptr(&self.0)
    }
}

impl Deref for CoreGuard {
    type Target = Arc<Core>;

    fn deref(&self) -> &Arc<Core> {
        &self.0
    }
}

impl Drop for CoreGuard {
    fn drop(&mut self) {
        let message = match self.blocker() {
            Some(blocker) => format!("a pipeline ended early: {blocker}"),
            None => "the pipeline has ended".into(),
        };
        self.fail(&Error::intended(message));
    }
}
