//! Running a stream's tasks, on its worker or on a thread that waits for them.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed},
    time::{Duration, Instant},
};

use super::{Stream, Task, task::Runner};
use crate::error::Result;

/// A task that waits looks this often for an abort, a dead peer or a deadlock.
const SLICE: Duration = Duration::from_millis(20);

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

impl Stream {
    pub(super) fn serve(&self) {
        self.context.select();
        while self
            .queue
            .doze(|| Duration::from_millis(self.tick.load(Relaxed).into()))
        {
            self.drain(u64::MAX, Runner::Worker, &mut Deadline::after(None));
        }
    }

    /// Blocks until the task at `target` is over. Returns `false` at the timeout.
    #[inline]
    pub(crate) fn wait(&self, target: u64, timeout: Option<Duration>) -> bool {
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

    /// Whether the task at `target` is over. It helps the stream along, but does not block.
    pub(crate) fn query(&self, target: u64) -> bool {
        self.drain(
            target,
            Runner::Query,
            &mut Deadline::after(Some(Duration::ZERO)),
        );
        let reached = self.queue.completed() >= target;
        if !reached {
            self.kick_others();
            self.queue.kick();
        }
        reached
    }

    /// Runs tasks until `target`, the deadline, or one that is for another thread.
    #[inline]
    fn drain(&self, target: u64, runner: Runner, deadline: &mut Deadline) {
        while let Some(mut task) = self.queue.take(target, |task| runner <= task.runner()) {
            let position = self.queue.completed() + 1;
            let mut noted = false;
            let outcome = self.run(&mut task, position, deadline, &mut noted);
            match outcome {
                Ok(true) => {}
                Ok(false) => return self.queue.put_back(task),
                Err(cause) => self.fail(cause),
            }
            if noted || position <= self.cancel_through.load(Relaxed) || runner == Runner::Worker {
                let copy = self.slow_task.lock().take();
                drop(copy);
            }
            // What the task holds is released before anyone learns that it is over.
            drop(task);
            self.queue.finish();
            if position >= target || (runner == Runner::Synchronize && deadline.left().is_none()) {
                return;
            }
        }
    }

    /// Returns whether the task is over. Sets `noted` if it left a copy in `slow_task`.
    #[inline]
    fn run(
        &self,
        task: &mut Task,
        position: u64,
        deadline: &mut Deadline,
        noted: &mut bool,
    ) -> Result<bool> {
        if self.give_up(task, position) {
            return Ok(true);
        }
        if task.runner() != Runner::Query {
            self.note(task, position, noted);
        }
        if task.poll()? {
            return Ok(true);
        }
        while let Some(left) = deadline.left() {
            self.note(task, position, noted);
            if task.sleep(left.min(SLICE))? || self.give_up(task, position) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn note(&self, task: &Task, position: u64, noted: &mut bool) {
        let before = self.slow_task.lock().replace((position, task.clone()));
        drop(before);
        *noted = true;
    }

    #[inline]
    fn give_up(&self, task: &mut Task, position: u64) -> bool {
        let cancelled = position <= self.cancel_through.load(Acquire);
        if cancelled {
            task.cancel(&self.cancellation());
        }
        cancelled
    }
}
