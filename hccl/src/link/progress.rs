//! What a request's handles and the link's scheduler share: its outcome, and whether it has drained.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, Waker},
    time::Duration,
};

use acl::internal::{Deadline, prelude::*, trace_hooks, wake};
use parking_lot::{Condvar, Mutex};

use super::trace::MessageId;
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(super) struct Progress {
    pub(super) deadline: Deadline,
    /// Whether the events that it waits for are complete.
    pub(super) has_started: AtomicBool,
    /// Tells the mock's trace that its work precedes what the program does once it knows.
    token: MessageId,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) outcome: Option<Result<()>>,
    /// Whether its data has landed, so that it can no longer be cancelled.
    has_landed: bool,
    pub(super) is_drained: bool,
    pub(super) needs_fence: bool,
    wakers: Vec<Waker>,
}

impl Progress {
    pub(super) fn new(timeout: Duration) -> Result<Self> {
        Ok(Self {
            deadline: Deadline::after(timeout),
            has_started: AtomicBool::new(false),
            token: MessageId::new()?,
            state: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    pub(super) fn read<R>(&self, read: impl FnOnce(&State) -> R) -> R {
        read(&self.state.lock())
    }

    /// Blocks until `read` gives a value, or the deadline passes.
    pub(super) fn wait<R>(&self, deadline: Deadline, read: fn(&State) -> Option<R>) -> Option<R> {
        let mut state = self.state.lock();
        let is_pending = |state: &mut State| read(state).is_none();
        self.changed
            .wait_while_for(&mut state, is_pending, deadline.remaining());
        read(&state)
    }

    pub(super) fn poll<R>(&self, context: &Context<'_>, read: fn(&State) -> Option<R>) -> Poll<R> {
        let mut state = self.state.lock();
        if let Some(value) = read(&state) {
            return Poll::Ready(value);
        }
        if !state.wakers.iter().any(|it| it.will_wake(context.waker())) {
            state.wakers.push(context.waker().clone());
        }
        Poll::Pending
    }

    /// Call it when the program learns that the request has drained.
    pub(super) fn trace_drained(&self) {
        trace_hooks::awaited(self.token);
    }

    /// `change` says whether it has changed anything, and so does this.
    fn update(&self, change: impl FnOnce(&mut State) -> bool) -> bool {
        let mut state = self.state.lock();
        if !change(&mut state) {
            return false;
        }
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        self.changed.notify_all();
        wakers.into_iter().for_each(wake);
        true
    }

    /// Gives it an error as its outcome, unless it is too late for that.
    pub(super) fn fail(&self, error: impl FnOnce() -> Error) -> bool {
        self.update(|state| {
            let is_open = state.outcome.is_none() && !state.has_landed;
            if is_open {
                state.outcome = Some(Err(error().in_call("request")));
            }
            is_open
        })
    }

    pub(super) fn cancel(&self, why: &str) -> bool {
        self.fail(|| Error::new(ErrorKind::Cancelled, why).with_hint(UNTIL_DRAINED))
    }

    pub(super) fn expire_if_due(&self) {
        let timed_out = || {
            let what = if self.has_started.load(Relaxed) {
                "its data had not landed"
            } else {
                "the work that it waits for had not finished"
            };
            let message = format!("{what} after {:?}", self.deadline.timeout());
            let error = Error::new(ErrorKind::Timeout, message).with_hint(UNTIL_DRAINED);
            error.with_timeout_setting(Some("`RequestBuilder::with_timeout`, or else the link's"))
        };
        if self.deadline.passed() {
            self.fail(timed_out);
        }
    }

    /// Notes that its data has landed, so that nothing can fail it. Returns false if it has failed.
    pub(super) fn land(&self) -> bool {
        let mut state = self.state.lock();
        state.has_landed = state.outcome.is_none();
        state.has_landed
    }

    /// Ends a request whose work is over. Unless it has failed, its data has landed, and its
    /// outcome is that of `announce`.
    pub(super) fn finish(&self, announce: impl FnOnce() -> Result<()>) {
        let outcome = self.land().then(announce);
        trace_hooks::internal(|| trace_hooks::signal(self.token));
        self.update(|state| {
            state.outcome = state.outcome.take().or(outcome);
            state.is_drained = true;
            state.needs_fence = false;
            true
        });
    }

    pub(super) fn require_fence(&self) {
        self.state.lock().needs_fence = true;
    }
}

pub(super) const UNTIL_DRAINED: &str =
    "its destination is undefined, and its memory is in use until `Request::drained`";
