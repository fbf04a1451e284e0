//! Starting threads, and making blocking calls that the caller can give up on.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::mpsc::{self, RecvTimeoutError},
    task::Waker,
    thread::{self, JoinHandle},
};

use super::{CANCEL_POLL_INTERVAL, CancelToken, Deadline, ThreadState};
use crate::{Error, ErrorKind, Result, internal::prelude::*};

/// Starts a thread. Unlike `thread::spawn`, it does not panic at the system's limit.
pub fn spawn_named<R: Send + 'static>(
    name: impl Into<String>,
    body: impl FnOnce() -> R + Send + 'static,
) -> Result<JoinHandle<R>> {
    let started = thread::Builder::new().name(name.into()).spawn(body);
    started.map_err(|error| Error::io("starting a thread", error))
}

/// Makes the blocking call `what` on a thread of its own.
///
/// CANN cannot interrupt a call. So at the deadline, when the caller's token is cancelled, or when
/// `check` fails, the thread is left running. It drops the result if one comes.
pub fn run_detached<R: Send + 'static>(
    what: &'static str,
    deadline: Deadline,
    check: impl Fn() -> Result<()>,
    call: impl FnOnce() -> Result<R> + Send + 'static,
) -> Result<R> {
    let (sender, receiver) = mpsc::sync_channel(1);
    let state = ThreadState::current();
    let span = tracing::Span::current();
    spawn_named("hccl-call", move || {
        let _span = span.entered();
        let _ = sender.send(state.adopt().and_then(|()| call()));
    })?;
    let error = loop {
        match receiver.recv_timeout(CANCEL_POLL_INTERVAL) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Disconnected) => break Error::other("its thread panicked"),
            Err(RecvTimeoutError::Timeout) if deadline.passed() => {
                let message = format!("did not return within {:?}", deadline.timeout());
                break Error::new(ErrorKind::Timeout, message);
            }
            Err(RecvTimeoutError::Timeout) => {
                CancelToken::check_current()?;
                check()?;
            }
        }
    };
    Err(error.in_call(what))
}

/// Wakes a future. A waker's panic is caught, because other futures depend on the calling thread.
pub fn wake(waker: Waker) {
    let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake()));
}
