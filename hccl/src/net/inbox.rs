//! Messages that have arrived, for threads and futures to take.

use std::{
    collections::VecDeque,
    mem,
    task::{Context, Poll, Waker},
};

use acl::internal::{Deadline, FirstError, wake};
use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// A queue that can fail. The first failure is final, and is reported only after the messages that
/// arrived before it.
#[derive(Debug)]
pub(crate) struct Inbox<M> {
    state: Mutex<State<M>>,
    /// Set only while `state` is locked, so that a receiver cannot miss the wake-up.
    failure: FirstError,
    changed: Condvar,
}

#[derive(Debug)]
struct State<M> {
    messages: VecDeque<M>,
    wakers: Vec<Waker>,
    /// The earliest deadline among the wakers.
    wake_at: Option<Deadline>,
}

impl<M> Inbox<M> {
    pub(crate) fn new() -> Self {
        Self {
            state: Mutex::new(State {
                messages: VecDeque::new(),
                wakers: Vec::new(),
                wake_at: None,
            }),
            failure: FirstError::default(),
            changed: Condvar::new(),
        }
    }

    pub(crate) fn push(&self, message: M) {
        self.update(|state| state.messages.push_back(message));
    }

    /// Returns the first failure.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.update(|_| self.failure.set(&error).clone())
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.failure.check()
    }

    /// The next message, or `None` if none has come by the deadline.
    pub(crate) fn recv(&self, deadline: Deadline) -> Result<Option<M>> {
        let idle = |state: &mut State<M>| state.messages.is_empty() && self.failure.get().is_none();
        let mut state = self.state.lock();
        self.changed
            .wait_while_for(&mut state, idle, deadline.remaining());
        self.take(&mut state)
    }

    /// Like [`recv`](Self::recv), for a future on any executor. Some thread must call
    /// [`wake_overdue`](Self::wake_overdue) now and then.
    pub(crate) fn poll_recv(
        &self,
        context: &Context<'_>,
        deadline: Deadline,
    ) -> Poll<Result<Option<M>>> {
        let mut state = self.state.lock();
        let outcome = self.take(&mut state);
        if !matches!(outcome, Ok(None)) || deadline.passed() {
            return Poll::Ready(outcome);
        }
        state.wake_at = Some(state.wake_at.map_or(deadline, |at| at.min(deadline)));
        if !state.wakers.iter().any(|it| it.will_wake(context.waker())) {
            state.wakers.push(context.waker().clone());
        }
        Poll::Pending
    }

    /// Wakes the futures, if the deadline of one has passed.
    pub(crate) fn wake_overdue(&self) {
        if self.state.lock().wake_at.is_some_and(Deadline::passed) {
            self.update(|_| ());
        }
    }

    fn take(&self, state: &mut State<M>) -> Result<Option<M>> {
        match state.messages.pop_front() {
            Some(message) => Ok(Some(message)),
            None => self.failure.check().map(|()| None),
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut State<M>) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        let wakers = mem::take(&mut state.wakers);
        state.wake_at = None;
        drop(state);
        self.changed.notify_all();
        wakers.into_iter().for_each(wake);
        outcome
    }
}
