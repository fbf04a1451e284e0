//! A stream's queue, and the protocol by which its worker and waiting threads share the work.
//!
//! Waking a thread costs far more than a small collective, so enqueueing wakes nobody. A thread
//! that synchronizes runs the tasks itself. The worker wakes periodically: at each tick it runs
//! only what was already queued at the tick before, and after some idle ticks it parks until the
//! next push.

use std::{
    collections::VecDeque,
    sync::atomic::Ordering::{Acquire, Release},
    time::Duration,
};

use super::sync::{AtomicU64, Condvar, Mutex, MutexGuard};

/// Idle ticks before the worker parks. The loom model, a test, takes too long with more than one.
const IDLE_TICKS: u32 = if cfg!(test) { 1 } else { 4 };
/// While another thread stays on one task, ticks grow to at most this many times their length.
const MAX_BACKOFF: u32 = 64;

/// Tasks have positions from 1. At most one is running: a thread has taken it from the queue.
pub(super) struct Queue<T> {
    state: Mutex<QueueState<T>>,
    issued: AtomicU64,
    completed: AtomicU64,
    /// The worker sleeps on this.
    work: Condvar,
    /// Threads that wait for a position sleep on this.
    progress: Condvar,
}

struct QueueState<T> {
    tasks: VecDeque<T>,
    running: bool,
    parked: bool,
    run_requested: bool,
    closed: bool,
    /// The lowest position that a sleeping thread waits for.
    awaited: u64,
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        Self {
            state: Mutex::new(QueueState {
                tasks: VecDeque::new(),
                running: false,
                parked: false,
                run_requested: false,
                closed: false,
                awaited: u64::MAX,
            }),
            issued: AtomicU64::new(0),
            completed: AtomicU64::new(0),
            work: Condvar::default(),
            progress: Condvar::default(),
        }
    }

    #[inline]
    pub(super) fn issued(&self) -> u64 {
        self.issued.load(Acquire)
    }

    #[inline]
    pub(super) fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    /// Adds the task that `make` gives. Returns its position, or the task if the queue is closed.
    #[inline(always)]
    pub(super) fn push(&self, make: impl FnOnce() -> T) -> Result<u64, Box<T>> {
        let mut state = self.state.lock();
        if state.closed {
            return Err(Box::new(make()));
        }
        state.tasks.push_back(make());
        let position = self.issued() + 1;
        self.issued.store(position, Release);
        if std::mem::take(&mut state.parked) {
            drop(state);
            self.work.notify_all();
        }
        Ok(position)
    }

    /// Takes the next task, if none is running, it is not past `target`, and `accepts` it.
    #[inline(always)]
    pub(super) fn take(&self, target: u64, accepts: impl FnOnce(&T) -> bool) -> Option<T> {
        let mut state = self.state.lock();
        if state.running || self.completed() >= target || !accepts(state.tasks.front()?) {
            return None;
        }
        state.running = true;
        state.tasks.pop_front()
    }

    /// Completes the running task.
    #[inline]
    pub(super) fn finish(&self) {
        let mut state = self.state.lock();
        let completed = self.completed() + 1;
        self.completed.store(completed, Release);
        state.running = false;
        if state.awaited != u64::MAX || state.run_requested || state.closed {
            self.wake_after_finish(state, completed);
        }
    }

    #[inline(never)]
    fn wake_after_finish(&self, mut state: MutexGuard<'_, QueueState<T>>, completed: u64) {
        let reached = completed >= state.awaited;
        // The calling thread may stop here, so the worker must run the rest if anyone waits for it.
        let wanted = (state.awaited != u64::MAX && !reached) || state.run_requested || state.closed;
        if reached {
            state.awaited = u64::MAX;
        }
        if wanted {
            self.wake_worker(state);
        } else {
            drop(state);
        }
        if reached {
            self.progress.notify_all();
        }
    }

    /// Puts the running task back, unfinished, and leaves it to the worker.
    pub(super) fn put_back(&self, task: T) {
        let mut state = self.state.lock();
        state.tasks.push_front(task);
        state.running = false;
        self.wake_worker(state);
    }

    /// Has the worker run what is queued without waiting for its tick.
    pub(super) fn request_run(&self) {
        if self.completed() < self.issued() {
            self.wake_worker(self.state.lock());
        }
    }

    /// Unlocks first, or the worker would wake only to wait for the lock.
    fn wake_worker(&self, mut state: MutexGuard<'_, QueueState<T>>) {
        state.run_requested = !state.tasks.is_empty();
        if !state.running && (state.run_requested || state.closed) {
            drop(state);
            self.work.notify_all();
        }
    }

    /// Sleeps while other threads run the queue up to `target`. It may return early.
    pub(super) fn sleep(&self, target: u64, timeout: Duration) {
        let mut state = self.state.lock();
        if self.completed() >= target {
            return;
        }
        state.awaited = state.awaited.min(target);
        self.wake_worker(state);
        // Whoever reaches the lowest awaited position clears it, and then this must not sleep.
        let mut state = self.state.lock();
        if self.completed() < target && state.awaited <= target {
            self.progress.wait_for(&mut state, timeout);
        }
    }

    /// A copy of the next task, unless a task is running.
    pub(super) fn next(&self) -> Option<T>
    where
        T: Clone,
    {
        let state = self.state.lock();
        state.tasks.front().filter(|_| !state.running).cloned()
    }

    /// Calls `visit` with the tasks that have not started.
    pub(super) fn inspect<R>(&self, visit: impl FnOnce(&VecDeque<T>) -> R) -> R {
        visit(&self.state.lock().tasks)
    }

    /// Refuses further tasks. The worker ends when it has run the rest.
    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.work.notify_all();
    }

    /// The worker's wait. Returns `true` when it should run tasks, and `false` when it should end.
    pub(super) fn wait_for_work(&self, tick: impl Fn() -> Duration) -> bool {
        let mut state = self.state.lock();
        let mut seen = self.completed();
        let mut idle = 0;
        let mut backoff = 1;
        loop {
            let issued = self.issued();
            let completed = self.completed();
            let overdue = completed < seen;
            if state.closed && completed == issued {
                return false;
            }
            if !state.running
                && completed < issued
                && (overdue || state.run_requested || state.closed)
            {
                state.run_requested = false;
                return true;
            }
            idle = if issued == seen && !overdue {
                idle + 1
            } else {
                0
            };
            backoff = if overdue {
                (2 * backoff).min(MAX_BACKOFF)
            } else {
                1
            };
            seen = issued;
            if idle > IDLE_TICKS {
                self.park(&mut state);
            } else {
                self.work.wait_for(&mut state, tick() * backoff);
            }
        }
    }

    fn park(&self, state: &mut MutexGuard<'_, QueueState<T>>) {
        state.parked = true;
        self.work.wait_for(state, Duration::MAX);
        state.parked = false;
    }
}
