//! Commit, wait and query, and a task's place in the order.

use std::sync::Arc;

use super::{Handle, Pipeline, queue::CoreGuard, require_device, task::Task};
use crate::{Completion, Error, Event, Result, Stream};
use acl::internal::prelude::*;
use acl::internal::trace_hooks;

/// How many of a task's turns a call is for.
#[derive(Clone, Copy)]
pub(super) enum Turns {
    Next,
    Rest,
}

impl Turns {
    /// How many turns are committed, or waited for, after the call. `so_far` is that count before
    /// it, and `verb` names the action in the error.
    fn end(self, task: &Task, so_far: usize, verb: &str) -> Result<usize> {
        match self {
            _ if so_far == task.turns => Err(Error::invalid(format!(
                "all {so_far} turn(s) of {task} have been {verb}; `restart` it to run it again"
            ))),
            Self::Next => Ok(so_far + 1),
            Self::Rest => Ok(task.turns),
        }
    }
}

impl<C> Pipeline<C> {
    /// Releases the task's next turn, to run behind the work on `stream` so far.
    ///
    /// It does not wait for that work. Like any collective, the first of a kind may block on
    /// hardware until the peers make it too.
    ///
    /// # Errors
    /// - `InvalidInput`: all turns are committed already, the task is another pipeline's, or the
    ///   stream is another device's. The pipeline stays usable.
    /// - `Poisoned`: the pipeline or its communicator has failed.
    /// - The error of a collective that could not be queued. It ends the pipeline.
    #[doc(alias = "Commit")]
    pub fn commit<K>(&self, stream: &Stream, handle: &Handle<K>) -> Result<()> {
        let core = &self.core;
        core.method("commit", || core.commit(stream, &handle.task, Turns::Next))
    }

    /// Commits all remaining turns at once. Straight after preparing, this is the kernel's
    /// `commit = true`.
    pub fn commit_all<K>(&self, stream: &Stream, handle: &Handle<K>) -> Result<()> {
        let core = &self.core;
        core.method("commit_all", || {
            core.commit(stream, &handle.task, Turns::Rest)
        })
    }

    /// Makes later work on `stream` wait for the task's next turn. It does not block.
    ///
    /// Each wait, of any form, takes one turn. One for a turn that is uncommitted or held back
    /// fails, and takes none.
    ///
    /// # Errors
    /// - `InvalidInput`: the turn is uncommitted or held back by an earlier task, or all turns have
    ///   been waited for.
    /// - `NotReady`: it is held back by another pipeline; see [`order_after`](Self::order_after).
    /// - `Poisoned`: the pipeline or its communicator has failed.
    #[doc(alias = "Wait")]
    pub fn wait<K>(&self, stream: &Stream, handle: &Handle<K>) -> Result<()> {
        let core = &self.core;
        core.method("wait", || core.wait_on(stream, &handle.task, Turns::Next))?;
        Ok(())
    }

    /// Like [`wait`](Self::wait), for all remaining turns.
    pub fn wait_all<K>(&self, stream: &Stream, handle: &Handle<K>) -> Result<()> {
        let core = &self.core;
        core.method("wait_all", || {
            core.wait_on(stream, &handle.task, Turns::Rest)
        })?;
        Ok(())
    }

    /// Blocks until the task's next turn has run, up to the pipeline's deadline.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait). Also `Timeout` at the deadline, or the error of the turn
    /// itself.
    pub fn wait_blocking<K>(&self, handle: &Handle<K>) -> Result<()> {
        let core = &self.core;
        core.method("wait_blocking", || core.block_on(&handle.task))?;
        Ok(())
    }

    /// The task's next turn, as a future. The turn counts as waited for from this call on.
    ///
    /// If the future is dropped before it has given its outcome or its event, as in a `select!`,
    /// the turn no longer counts, and the next wait is for it again.
    pub fn wait_async<K>(&self, handle: &Handle<K>) -> Result<Completion> {
        let core = &self.core;
        let task = &handle.task;
        let (turn, done) = core.method("wait_async", || core.take_event(task))?;
        Ok(done.into_future().on_cancel(task.clone(), task.token(turn)))
    }

    /// How many of the task's turns have run. It does not block, and takes no wait.
    #[doc(alias = "Query")]
    pub fn query<K>(&self, handle: &Handle<K>) -> Result<usize> {
        self.core.method("query", || {
            self.core.require_own(&handle.task)?;
            let mut state = handle.task.state();
            while let Some(done) = state.done(state.finished)
                && done.query()?
            {
                state.finished += 1;
            }
            Ok(state.finished)
        })
    }

    /// Prepares a task again, last in the order, with the plan and events that it has. It allocates
    /// nothing, so a decode loop calls it at every step.
    ///
    /// All of the task's turns must have been waited for.
    pub fn restart<K>(&self, handle: &Handle<K>) -> Result<()> {
        self.core.method("restart", || {
            self.core.require_own(&handle.task)?;
            self.core.restart(&handle.task)
        })
    }

    /// Makes the tasks that are prepared from now on start after all turns of `predecessor`, a task
    /// of another pipeline on this device.
    ///
    /// Those need not be committed yet. This pipeline's turns are held back until they are, and the
    /// last of those commits queues them, on whichever thread it is made.
    #[doc(alias = "InterHcclGroupSync")]
    pub fn order_after<K>(&self, predecessor: &Handle<K>) -> Result<()> {
        self.core.method("order_after", || {
            let predecessor = &predecessor.task;
            if self.core.owns(predecessor) {
                return Err(Error::invalid(format!(
                    "{predecessor} is this pipeline's own, and later tasks follow it anyway; \
                     pass a task of another pipeline"
                )));
            }
            require_device("the task", predecessor.device, self.device())?;
            self.core.add_dependency(predecessor)
        })
    }
}

impl CoreGuard {
    pub(super) fn require_own(&self, task: &Task) -> Result<()> {
        if self.owns(task) {
            Ok(())
        } else {
            Err(Error::invalid(format!(
                "{task} is another pipeline's; use the one that prepared it"
            )))
        }
    }

    pub(super) fn require_stream(&self, stream: &Stream) -> Result<()> {
        require_device("the stream", stream.device(), self.comm.device())
    }

    pub(super) fn commit(&self, stream: &Stream, task: &Arc<Task>, turns: Turns) -> Result<()> {
        self.require_own(task)?;
        self.require_stream(stream)?;
        let mut state = task.state();
        let end = turns.end(task, state.committed, "committed")?;
        state.commit(stream, end)?;
        drop(state);
        self.flush()
    }

    /// Gives the last turn that it waited for.
    pub(super) fn wait_on(&self, stream: &Stream, task: &Task, turns: Turns) -> Result<usize> {
        self.require_stream(stream)?;
        let (turn, ()) = self.take_turns(task, turns, |done| stream.wait_event(done))?;
        Ok(turn)
    }

    /// Gives the turn that it waited for.
    pub(super) fn block_on(&self, task: &Task) -> Result<usize> {
        let (turn, done) = self.take_event(task)?;
        done.synchronize().map(|()| turn)
    }

    fn take_event(&self, task: &Task) -> Result<(usize, Event)> {
        // The query refuses an event that the host cannot wait for, before the turn is taken.
        self.take_turns(task, Turns::Next, |done| {
            trace_hooks::internal(|| done.query()).map(|_| done.clone())
        })
    }

    /// Counts `turns` as waited for, if `wait` succeeds on the event behind the last of them.
    fn take_turns<R>(
        &self,
        task: &Task,
        turns: Turns,
        wait: impl FnOnce(&Event) -> Result<R>,
    ) -> Result<(usize, R)> {
        self.require_own(task)?;
        let mut state = task.state();
        let turn = turns.end(task, state.waited, "waited for")? - 1;
        if turn >= state.committed {
            return Err(Error::invalid(format!(
                "turn {turn} of {task} is not committed, so the wait would never end; commit it \
                 first"
            )));
        }
        if state.done(turn).is_none() {
            drop(state);
            // Another thread may be just about to queue it.
            self.flush()?;
            let blocker = self.blocker();
            state = task.state();
            if let (None, Some(blocker)) = (state.done(turn), blocker) {
                let message = format!("turn {turn} of {task} is held back: {blocker}");
                return Err(Error::new(blocker.kind(), message));
            }
        }
        let restarted = || Error::invalid(format!("another thread restarted {task} meanwhile"));
        let outcome = wait(state.done(turn).ok_or_else(restarted)?)?;
        state.count_as_waited(turn);
        Ok((turn, outcome))
    }
}
