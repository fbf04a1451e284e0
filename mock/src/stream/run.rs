//! Running a stream's tasks, on its worker or on a thread that waits for them.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use cann_sys::ACL_ERROR_RT_AICPU_EXCEPTION;

use super::{Stream, Task, stall::Board, task::Runner};
use crate::{
    error::{Fail, Result},
    settings::settings,
};

/// A task that waits looks this often for an abort, a lost peer or a deadlock, plus two ticks.
const SLICE: Duration = Duration::from_millis(20);
const MAX_TICK_MS: u32 = 64;

/// A timeout that starts when it is first looked at, so that a quick wait never reads the clock.
struct Deadline {
    timeout: Option<Duration>,
    start: Option<Instant>,
}

impl Deadline {
    fn after(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            start: None,
        }
    }

    /// `None` once it has passed.
    fn left(&mut self) -> Option<Duration> {
        let Some(timeout) = self.timeout else {
            return Some(Duration::from_secs(3600));
        };
        let spent = self.start.get_or_insert_with(Instant::now).elapsed();
        timeout.checked_sub(spent).filter(|left| !left.is_zero())
    }
}

/// What others can learn of a task that takes a while.
pub(super) struct Slow {
    /// A copy, as of its last sleep.
    pub(super) task: Task,
    next_look: Instant,
    board: Option<Board>,
}

impl Stream {
    pub(super) fn serve(self: &Arc<Self>) {
        self.context.select();
        while self.queue.doze(|| self.tick()) {
            self.drain(u64::MAX, Runner::Worker, &mut Deadline::after(None));
        }
    }

    fn tick(&self) -> Duration {
        Duration::from_millis(self.tick.load(Relaxed).into())
    }

    /// Blocks until the task at `target` is over. Returns `false` at the timeout.
    #[inline]
    pub(super) fn run_until(self: &Arc<Self>, target: u64, timeout: Option<Duration>) -> bool {
        self.kick_others();
        let mut deadline = Deadline::after(timeout);
        loop {
            self.drain(target, Runner::Synchronize, &mut deadline);
            if self.queue.completed() >= target {
                return true;
            }
            let Some(left) = deadline.left() else {
                self.queue.kick();
                return false;
            };
            self.queue.sleep(target, left);
        }
    }

    /// Helps the stream along towards `target`, without blocking.
    pub(super) fn run_brief_tasks(self: &Arc<Self>, target: u64) {
        let mut no_time = Deadline::after(Some(Duration::ZERO));
        self.drain(target, Runner::Query, &mut no_time);
        if self.queue.completed() < target {
            self.kick_others();
            self.queue.kick();
        }
    }

    /// Whether the worker is in a kernel or a host function, which nothing can interrupt.
    pub(super) fn runs_user_code(&self) -> bool {
        let slow = self.slow.lock();
        slow.as_ref()
            .is_some_and(|slow| slow.task.runner() == Runner::Worker)
    }

    /// Runs tasks until `target`, the deadline, or one that is for another thread.
    #[inline]
    fn drain(self: &Arc<Self>, target: u64, runner: Runner, deadline: &mut Deadline) {
        while let Some(mut task) = self.queue.take(target, |task| runner <= task.runner()) {
            let position = self.queue.completed() + 1;
            let traced = crate::trace::Running::begin(self.id, position);
            let mut outcome = self.run(&mut task, position, runner, deadline);
            if let Err(cause) = &outcome
                && settings().as_hardware
                && let Some(hang) = task.unnoticed(cause)
            {
                task = hang;
                outcome = self.run(&mut task, position, runner, deadline);
            }
            if let Some(traced) = traced {
                traced.end(self.device(), &outcome);
            }
            match outcome {
                Ok(true) => {}
                Ok(false) => return self.queue.put_back(task),
                Err(cause) => self.fail(cause, &task, position),
            }
            // What the task holds is released before anyone learns that it is over.
            if self.is_slow.load(Relaxed) {
                self.is_slow.store(false, Relaxed);
                let slow = self.slow.lock().take();
                drop(slow);
            }
            drop(task);
            self.queue.finish();
            if position >= target || (runner == Runner::Synchronize && deadline.left().is_none()) {
                return;
            }
        }
    }

    /// Returns whether the task is over.
    #[inline]
    fn run(
        &self,
        task: &mut Task,
        position: u64,
        runner: Runner,
        deadline: &mut Deadline,
    ) -> Result<bool> {
        if self.give_up(task, position) {
            return Ok(true);
        }
        match task {
            // The ticks of many workers on few CPUs would slow the ranks down.
            Task::Comm(op) => self.tick.store(op.crowding().min(MAX_TICK_MS), Relaxed),
            Task::Job(job) if job.may_block() => drop(self.note(task)),
            _ => {}
        }
        if task.poll()? || (runner != Runner::Query && task.spin()?) {
            return Ok(true);
        }
        self.run_slowly(task, position, deadline)
    }

    #[inline(never)]
    fn run_slowly(&self, task: &mut Task, position: u64, deadline: &mut Deadline) -> Result<bool> {
        while let Some(left) = deadline.left() {
            let until_look = self.note(task).saturating_duration_since(Instant::now());
            if until_look.is_zero() {
                self.look(task)?;
            } else if task.sleep(left.min(until_look))? || self.give_up(task, position) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Leaves a copy of the task for [`explain`](Self::explain). Returns when to look at it next.
    fn note(&self, task: &Task) -> Instant {
        self.is_slow.store(true, Relaxed);
        let mut slow = self.slow.lock();
        let fresh = || Slow {
            task: task.clone(),
            next_look: self.next_look(),
            board: None,
        };
        let slow = slow.get_or_insert_with(fresh);
        slow.task.clone_from(task);
        slow.next_look
    }

    fn next_look(&self) -> Instant {
        Instant::now() + SLICE + 2 * self.tick()
    }

    /// Says that the stream is stuck, and fails the task if it can never end.
    fn look(&self, task: &mut Task) -> Result {
        let board = self.slow.lock().as_mut().and_then(|slow| slow.board.take());
        let mut board = board
            .map_or_else(|| Board::new(&task.whereabouts(self)), Ok)
            .ok();
        if let Some(stall) = board.as_ref().map(|board| board.stall) {
            *self.stall.lock() = Some(stall);
            task.held_up(stall, self.id);
            self.queue.inspect(|tasks| {
                tasks
                    .iter()
                    .for_each(|queued| queued.held_up(stall, self.id))
            });
        }
        let waits_for = task.watch()?;
        let deadlock = board.as_mut().and_then(|board| board.search(&waits_for));
        if let Some(slow) = self.slow.lock().as_mut() {
            (slow.board, slow.next_look) = (board, self.next_look());
        }
        match (deadlock, task) {
            (Some(cycle), Task::Comm(op)) => {
                Err(op.fail(Fail::new(ACL_ERROR_RT_AICPU_EXCEPTION, cycle)))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn give_up(&self, task: &mut Task, position: u64) -> bool {
        let cancelled = self.is_cancelled(position);
        if cancelled {
            task.cancel(&self.cancellation());
        }
        cancelled
    }
}
