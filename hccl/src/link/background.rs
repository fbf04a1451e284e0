//! The async forms of connecting, accepting and closing. CANN's calls for those block, so each runs
//! on a thread of its own.

use std::{net::ToSocketAddrs, time::Duration};

use acl::internal::{
    CancelToken, Deadline, ThreadState,
    prelude::*,
    spawn_named,
    trace_hooks::{awaited, signal},
};
use futures_channel::oneshot::{self, Receiver, Sender};

use super::{Link, LinkBuilder, Listener, trace::MessageId};
use crate::{Error, Result, Secret};

/// The outcome of a call on another thread.
struct Pending<T, F: Fn(T)> {
    outcome: Receiver<Result<T>>,
    /// It ends the call. A link fails with the token that it was made under, so this is cancelled
    /// only if the outcome has not been taken.
    cancel: Option<CancelToken>,
    discard: F,
}

impl<T, F: Fn(T)> Drop for Pending<T, F> {
    fn drop(&mut self) {
        self.outcome.close();
        if let Ok(Some(Ok(unwanted))) = self.outcome.try_recv() {
            (self.discard)(unwanted);
        } else if let Some(cancel) = &self.cancel {
            cancel.cancel(&Error::intended("its future was dropped"));
        }
    }
}

/// Starts `call` at once. Its argument tells whether the future has been dropped, which also
/// cancels `cancel`. `discard` then gets the call's value.
fn start<T: Send + 'static>(
    cancel: Option<CancelToken>,
    call: impl FnOnce(&Sender<Result<T>>) -> Result<T> + Send + 'static,
    discard: impl Fn(T) + Clone + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    let mut state = ThreadState::current();
    if let Some(cancel) = &cancel {
        state = state.with_cancel_token(cancel.clone());
    }
    let (report, outcome) = oneshot::channel();
    let mut pending = Pending {
        outcome,
        cancel,
        discard: discard.clone(),
    };
    // The token orders the two threads in the mock's trace.
    let started = MessageId::new().and_then(|token| {
        signal(token);
        let run = move || {
            awaited(token);
            let outcome = state.adopt().and_then(|()| call(&report));
            signal(token);
            if let Err(Ok(unwanted)) = report.send(outcome) {
                discard(unwanted);
            }
        };
        spawn_named("hccl-call", run).map(|_| token)
    });
    async move {
        let pending = &mut pending;
        let token = started?;
        let outcome = (&mut pending.outcome).await;
        pending.cancel = None;
        awaited(token);
        outcome.unwrap_or_else(|_| Err(Error::other("its thread panicked")))
    }
}

fn connect_in_background(
    connect: impl FnOnce() -> Result<Link> + Send + 'static,
) -> impl Future<Output = Result<Link>> + Send + 'static {
    // A spawned rank keeps its own token, so that its links fail with its group.
    let cancel = CancelToken::current().is_none().then(CancelToken::default);
    start(cancel, |_| connect(), |link| drop(link.close_async()))
}

impl LinkBuilder {
    /// Like [`connect`](Self::connect), on any executor. It starts at once, and gives up if the
    /// future is dropped.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect).
    pub fn connect_async<A: ToSocketAddrs + Send + 'static>(
        &self,
        address: A,
        secret: &Secret,
    ) -> impl Future<Output = Result<Link>> + Send + use<A> {
        let builder = self.clone();
        let secret = secret.clone();
        connect_in_background(move || builder.connect(address, &secret))
    }

    /// Like [`connect_async`](Self::connect_async), for [`connect_hixl`](Self::connect_hixl).
    ///
    /// # Errors
    /// As for `connect_hixl`.
    pub fn connect_hixl_async<A: ToSocketAddrs + Send + 'static>(
        &self,
        address: A,
        secret: &Secret,
    ) -> impl Future<Output = Result<Link>> + Send + use<A> {
        let builder = self.clone();
        let secret = secret.clone();
        connect_in_background(move || builder.connect_hixl(address, &secret))
    }
}

impl Listener {
    /// Like [`accept`](Self::accept), on any executor. It starts at once. Dropping the future loses
    /// no link: a later call gives it.
    ///
    /// # Errors
    /// As for [`accept`](Self::accept).
    pub fn accept_async(
        &self,
        timeout: Duration,
    ) -> impl Future<Output = Result<Link>> + Send + use<> {
        let deadline = Deadline::after(timeout);
        let listener = self.share();
        let accept = move |report: &Sender<_>| {
            let accepted = listener.accept_by(deadline, || !report.is_canceled());
            accepted.map_err(|error| error.in_call("accept"))
        };
        start(None, accept, self.put_back())
    }
}

impl Link {
    /// Like [`close`](Self::close), on any executor. It starts at once, and goes on if the future is
    /// dropped. Dropping a link blocks as `close` does, so an async server should call this.
    ///
    /// # Errors
    /// As for [`close`](Self::close).
    pub fn close_async(self) -> impl Future<Output = Result<()>> + Send + use<> {
        start(None, |_| self.close(), drop)
    }
}
