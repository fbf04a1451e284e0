//! Running a stream's tasks, on its worker or on a thread that waits for them.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use cann_sys::ACL_ERROR_RT_AICPU_EXCEPTION;

use super::{Stream, Task, stall::WaitNode, task::Runner};
use crate::{
    error::{Fail, Result, cold},
    settings::as_hardware,
    trace,
};

/// A waiting task checks this often, plus two ticks, for an abort, a lost peer or a deadlock.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const MAX_TICK_MS: u32 = 64;
const SMALL_TASKS_PER_CLOCK_READ: u64 = 32;

/// A timeout that starts when it is first checked, so that a quick wait never reads the clock.
struct LazyDeadline {
    timeout: Option<Duration>,
    start: Option<Instant>,
}

impl LazyDeadline {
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

/// The state of a slow task, which other threads read for diagnostics.
pub(super) struct SlowTask {
    /// A copy of the task from just before its last sleep.
    pub(super) task: Task,
    next_check: Instant,
    node: Option<WaitNode>,
}

impl Stream {
    pub(super) fn run_worker(self: &Arc<Self>) {
        self.context.select();
        while self.queue.wait_for_work(|| self.tick()) {
            self.drain(u64::MAX, Runner::Worker, &mut LazyDeadline::after(None));
        }
    }

    fn tick(&self) -> Duration {
        Duration::from_millis(self.tick.load(Relaxed).into())
    }

    /// Blocks until the task at `target` is over. Returns `false` at the timeout.
    #[inline]
    pub(super) fn run_until(self: &Arc<Self>, target: u64, timeout: Option<Duration>) -> bool {
        self.start_other_streams();
        let mut deadline = LazyDeadline::after(timeout);
        loop {
            self.drain(target, Runner::Synchronize, &mut deadline);
            if self.queue.completed() >= target {
                return true;
            }
            let Some(left) = deadline.left() else {
                self.queue.request_run();
                return false;
            };
            self.queue.sleep(target, left);
        }
    }

    /// Runs small tasks up to `target`, without blocking.
    pub(super) fn run_small_tasks(self: &Arc<Self>, target: u64) {
        let mut no_time = LazyDeadline::after(Some(Duration::ZERO));
        self.drain(target, Runner::Query, &mut no_time);
        if self.queue.completed() < target {
            self.start_other_streams();
            self.queue.request_run();
        }
    }

    /// Whether the worker is in a kernel or a host function, which nothing can interrupt.
    pub(super) fn runs_user_code(&self) -> bool {
        let slow = self.slow.lock();
        slow.as_ref().is_some_and(|slow| slow.task.may_block())
    }

    /// Runs tasks until `target`, the deadline, or one that is for another thread.
    #[inline]
    fn drain(self: &Arc<Self>, target: u64, runner: Runner, deadline: &mut LazyDeadline) {
        loop {
            let position;
            let reads_clock;
            // What the task holds is released before anyone learns that it is over.
            {
                let mut taken = self.queue.take(target, |task| task.suits(runner));
                let Some(task) = &mut taken else {
                    return;
                };
                position = self.queue.completed() + 1;
                let outcome = if trace::is_on() || as_hardware() {
                    self.run_traced_or_as_hardware(task, position, runner, deadline)
                } else {
                    self.run(task, position, runner, deadline)
                };
                match outcome {
                    Ok(true) => {}
                    Ok(false) => return taken.into_iter().for_each(|it| self.queue.put_back(it)),
                    Err(cause) => self.fail(cause, task, position),
                }
                if self.is_slow.load(Relaxed) {
                    self.forget_slow_task();
                }
                // Reading the clock takes as long as a small task does.
                reads_clock = runner == Runner::Synchronize
                    && position < target
                    && (deadline.start.is_some()
                        || !task.suits(Runner::Query)
                        || position.is_multiple_of(SMALL_TASKS_PER_CLOCK_READ));
            }
            self.queue.finish();
            if position >= target || (reads_clock && deadline.left().is_none()) {
                return;
            }
        }
    }

    #[inline(never)]
    fn run_traced_or_as_hardware(
        &self,
        task: &mut Task,
        position: u64,
        runner: Runner,
        deadline: &mut LazyDeadline,
    ) -> Result<bool> {
        let traced = trace::Running::begin(self.id, position);
        let mut outcome = self.run(task, position, runner, deadline);
        if let Err(cause) = &outcome
            && as_hardware()
            && let Some(hang) = task.hang_on_hardware(cause)
        {
            *task = hang;
            outcome = self.run(task, position, runner, deadline);
        }
        if let Some(traced) = traced {
            traced.end(self.device(), &outcome);
        }
        outcome
    }

    #[cold]
    fn forget_slow_task(&self) {
        self.is_slow.store(false, Relaxed);
        let slow = self.slow.lock().take();
        drop(slow);
    }

    /// Returns whether the task is over.
    #[inline(always)]
    fn run(
        &self,
        task: &mut Task,
        position: u64,
        runner: Runner,
        deadline: &mut LazyDeadline,
    ) -> Result<bool> {
        if self.cancel_if_requested(task, position) {
            return Ok(true);
        }
        match task {
            // The ticks of many workers on few CPUs would slow the ranks down.
            Task::Comm(op) => self
                .tick
                .store(op.ranks_per_cpu().min(MAX_TICK_MS), Relaxed),
            Task::Job(job) if job.may_block() => drop(self.record_slow_task(task)),
            _ => {}
        }
        if task.poll()? || (runner != Runner::Query && task.spin()?) {
            return Ok(true);
        }
        self.run_slowly(task, position, deadline)
    }

    #[inline(never)]
    fn run_slowly(
        &self,
        task: &mut Task,
        position: u64,
        deadline: &mut LazyDeadline,
    ) -> Result<bool> {
        while let Some(left) = deadline.left() {
            let until_check = self
                .record_slow_task(task)
                .saturating_duration_since(Instant::now());
            if until_check.is_zero() {
                self.check_stall(task)?;
            } else if task.sleep(left.min(until_check))? || self.cancel_if_requested(task, position)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Stores a copy of the task for [`explain`](Self::explain). Returns when to check it next.
    #[inline(never)]
    fn record_slow_task(&self, task: &Task) -> Instant {
        self.is_slow.store(true, Relaxed);
        let mut slow = self.slow.lock();
        let fresh = || SlowTask {
            task: task.clone(),
            next_check: self.next_check(),
            node: None,
        };
        let slow = slow.get_or_insert_with(fresh);
        slow.task.clone_from(task);
        slow.next_check
    }

    fn next_check(&self) -> Instant {
        Instant::now() + STALL_CHECK_INTERVAL + 2 * self.tick()
    }

    /// Publishes that the stream is stuck, and fails the task if it can never end.
    fn check_stall(&self, task: &mut Task) -> Result {
        let node = self.slow.lock().as_mut().and_then(|slow| slow.node.take());
        let mut node = node
            .map_or_else(|| WaitNode::new(&task.describe_stall(self)), Ok)
            .ok();
        if let Some(stall) = node.as_ref().map(|node| node.stall) {
            *self.stall.lock() = Some(stall);
            task.publish_stall(stall, self.id);
            self.queue.inspect(|tasks| {
                tasks
                    .iter()
                    .for_each(|queued| queued.publish_stall(stall, self.id))
            });
        }
        let waits_for = task.check_progress()?;
        let deadlock = node.as_mut().and_then(|node| node.search(&waits_for));
        if let Some(slow) = self.slow.lock().as_mut() {
            slow.node = node;
            slow.next_check = self.next_check();
        }
        match (deadlock, task) {
            (Some(cycle), Task::Comm(op)) => {
                Err(op.fail(Fail::new(ACL_ERROR_RT_AICPU_EXCEPTION, cycle)))
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn cancel_if_requested(&self, task: &mut Task, position: u64) -> bool {
        let cancelled = self.is_cancelled(position);
        if cancelled {
            cold(|| task.cancel(&self.cancellation()));
        }
        cancelled
    }
}
