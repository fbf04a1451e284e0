//! A prepared task, and how far it has come.
//!
//! Here a turn is whatever one commit releases: with a step size, that is a step.

use std::{fmt, sync::Weak};

use acl::internal::{OnCancel, prelude::*};
use parking_lot::{Mutex, MutexGuard};

use super::{op::Op, queue::Core};
use crate::{Comm, Device, Error, ErrorKind, Event, Result, Stream};

/// Plans a task's only turn together with the peers, by collectives that block the host.
pub(super) type JointPlanner = Box<dyn FnOnce(&Comm, &Stream) -> Result<Vec<Op>> + Send>;

pub(super) struct Task {
    pub(super) pipeline: Weak<Core>,
    pub(super) device: Device,
    pub(super) name: &'static str,
    /// How many tasks its pipeline had prepared before it.
    pub(super) number: usize,
    pub(super) turns: usize,
    pub(super) state: Mutex<State>,
}

/// A task's progress, in turns. `committed >= queued`, and `queued` is at least `waited` and
/// `finished`.
#[derive(Default)]
pub(super) struct State {
    turns: Vec<Turn>,
    joint_planner: Option<JointPlanner>,
    /// Whether joint planning refused the ranks' arguments. Every rank then stops at the same
    /// point, so the communicator stays usable.
    pub(super) refused_by_all: bool,
    pub(super) committed: usize,
    /// The turns that are on the pipeline's stream.
    pub(super) queued: usize,
    pub(super) waited: usize,
    /// How often the task has been restarted.
    restarts: u64,
    /// The turns that the host has seen finish.
    pub(super) finished: usize,
    /// The other pipelines that wait for the last turn to be queued, each with the id of its
    /// dependency.
    pub(super) dependents: Vec<(Weak<Core>, u64)>,
}

#[derive(Default)]
struct Turn {
    ops: Vec<Op>,
    /// Whether the stream must wait for `ready`. Of the turns that one call commits, only the first
    /// needs it.
    waits_for_ready: bool,
    ready: Option<Event>,
    done: Option<Event>,
    /// Whether the future that waited for it was dropped with no outcome.
    is_cancelled: bool,
}

impl Task {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Names `turn` of the current run, for [`OnCancel`].
    pub(super) fn token(&self, turn: usize) -> u64 {
        self.state().restarts * self.turns as u64 + turn as u64
    }
}

impl OnCancel for Task {
    /// Counts the turn as not waited for, unless a later turn has been waited for since.
    fn cancel(&self, token: u64) {
        let turns = self.turns as u64;
        let mut state = self.state();
        if token / turns != state.restarts {
            return;
        }
        state.turns[(token % turns) as usize].is_cancelled = true;
        while state.waited > 0 && state.turns[state.waited - 1].is_cancelled {
            state.waited -= 1;
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "task {} ({})", self.number, self.name)
    }
}

impl State {
    pub(super) fn new(turns: impl IntoIterator<Item = Result<Vec<Op>>>) -> Result<Self> {
        let turn = |ops| Turn {
            ops,
            ..Turn::default()
        };
        let turns = turns.into_iter().map(|ops| ops.map(turn));
        Ok(Self {
            turns: turns.collect::<Result<_>>()?,
            ..Self::default()
        })
    }

    pub(super) fn planned_jointly(joint_planner: JointPlanner) -> Self {
        Self {
            turns: vec![Turn::default()],
            joint_planner: Some(joint_planner),
            ..Self::default()
        }
    }

    pub(super) fn len(&self) -> usize {
        self.turns.len()
    }

    /// The turns whose results the caller has been given.
    pub(super) fn delivered(&self) -> usize {
        self.waited.max(self.finished)
    }

    /// Counts the turns up to `last` as waited for.
    pub(super) fn count_as_waited(&mut self, last: usize) {
        for turn in self.turns[..=last].iter_mut().skip(self.waited) {
            turn.is_cancelled = false;
        }
        self.waited = self.waited.max(last + 1);
    }

    /// Commits the turns before `end`, behind the work on `stream` so far. There is at least one.
    pub(super) fn commit(&mut self, stream: &Stream, end: usize) -> Result<()> {
        let turns = &mut self.turns[self.committed..end];
        record(stream, &mut turns[0].ready)?;
        for (index, turn) in turns.iter_mut().enumerate() {
            turn.waits_for_ready = index == 0;
        }
        self.committed = end;
        Ok(())
    }

    /// Queues the committed turns. All earlier tasks have been queued, so this is the same place in
    /// the communicator's order on every rank.
    pub(super) fn queue(&mut self, comm: &Comm, stream: &Stream) -> Result<()> {
        if let Some(joint_planner) = self.joint_planner.take() {
            let refusal = |error: &Error| error.kind() == ErrorKind::InvalidInput;
            let ops = joint_planner(comm, stream);
            self.refused_by_all = ops.as_ref().is_err_and(refusal);
            self.turns[0].ops = ops?;
        }
        for turn in &mut self.turns[self.queued..self.committed] {
            if let Some(ready) = turn.ready.as_ref().filter(|_| turn.waits_for_ready) {
                stream.wait_event(ready)?;
            }
            turn.ops
                .iter_mut()
                .try_for_each(|op| op.queue(comm, stream))?;
            record(stream, &mut turn.done)?;
            self.queued += 1;
        }
        Ok(())
    }

    /// The event behind `turn`, if that has been queued.
    pub(super) fn done(&self, turn: usize) -> Option<&Event> {
        self.turns[..self.queued].get(turn)?.done.as_ref()
    }

    /// The event behind all turns, if they have been queued.
    pub(super) fn end(&self) -> Option<&Event> {
        self.done(self.len() - 1)
    }

    pub(super) fn restart(&mut self, task: &Task) -> Result<()> {
        if self.delivered() < self.len() {
            return Err(Error::invalid(format!(
                "only {} of the {} turns of {task} have been waited for, and the rest may still \
                 use its buffers; commit them, and call `wait_all` first",
                self.delivered(),
                self.len()
            )));
        }
        self.committed = 0;
        self.queued = 0;
        self.waited = 0;
        self.finished = 0;
        self.restarts += 1;
        Ok(())
    }
}

/// Records `event` on `stream`. It creates the event the first time, and reuses it later.
pub(super) fn record<'a>(stream: &Stream, event: &'a mut Option<Event>) -> Result<&'a Event> {
    match event {
        Some(event) => stream.record_into(event).map(|()| &*event),
        None => Ok(event.insert(stream.record()?)),
    }
}
