//! Sends and receives that have started.

use std::{collections::HashMap, fmt, marker::PhantomData, sync::Arc, time::Duration};

use super::{
    Endpoint, Envelope, Failed, Payload, Rejected,
    outcomes::{Outcome, Owner},
    payload::downcast,
    state::{State, Topic},
    transport::Id,
};
use crate::{Error, Result};
use acl::internal::prelude::*;

/// A send or a receive that has started. It owns its buffer, and hands it back at the end.
///
/// It goes on if it is dropped, and the buffer is freed afterwards, with whatever was received into
/// it. So keep it outside a `select!`, and put only [`wait_async`](Self::wait_async) inside.
/// Forgetting it leaks the buffer and the endpoint.
#[doc(alias = "HcclRequest")]
#[must_use = "only a request tells whether its message arrived"]
pub struct Request<B> {
    endpoint: Endpoint,
    /// `None` once the outcome has been given out.
    id: Option<Id>,
    buffer: PhantomData<fn() -> B>,
}

impl<B: Payload> Request<B> {
    pub(super) fn new(endpoint: &Endpoint, id: Id) -> Self {
        Self {
            endpoint: endpoint.clone(),
            id: Some(id),
            buffer: PhantomData,
        }
    }

    /// The outcome, if there is one. It does not block.
    pub fn query(&mut self) -> Option<Result<B, Failed<B>>> {
        let outcome = self
            .endpoint
            .engine()
            .block(Duration::ZERO, attempt(self.id))?;
        Some(self.end(Some(outcome), Duration::ZERO))
    }

    /// Blocks until the request is over. After a timeout it goes on, and can be waited for again.
    ///
    /// # Errors
    /// `Timeout` while the request is still running, `Disconnected` if its peer is lost, and
    /// `InvalidInput` if it has already given its outcome.
    pub fn wait(&mut self, timeout: Duration) -> Result<B, Failed<B>> {
        let outcome = self.endpoint.engine().block(timeout, attempt(self.id));
        self.end(outcome, timeout)
    }

    /// [`wait`](Self::wait) on any executor. Cancelling it loses nothing.
    pub async fn wait_async(&mut self, timeout: Duration) -> Result<B, Failed<B>> {
        let topic = Topic::Finished(self.id.unwrap_or_default());
        let waiting = self
            .endpoint
            .engine()
            .suspend(topic, timeout, attempt(self.id));
        let outcome = waiting.await;
        self.end(outcome, timeout)
    }

    /// Cancels a send that timed out while it waited for room, and adds its buffer to `failed`.
    pub(super) fn withdraw(self, failed: Failed<B>) -> Failed<B> {
        let Some(id) = self.id else {
            return failed;
        };
        let buffer = self.endpoint.engine().with(|state| state.withdraw(id));
        Failed::new(failed.error, buffer)
    }

    fn end(&mut self, outcome: Option<Outcome>, timeout: Duration) -> Result<B, Failed<B>> {
        let Some(outcome) = outcome else {
            let id = self.id.unwrap_or_default();
            let what = self.endpoint.engine().with(|state| state.describe(id));
            let error = self.endpoint.timed_out("wait", what, timeout);
            return Err(Failed::new(error, None));
        };
        self.id = None;
        self.endpoint.typed(outcome)
    }
}

fn attempt(id: Option<Id>) -> impl FnMut(&mut State) -> Option<Outcome> {
    move |state| match id {
        Some(id) => Some(state.collect(id)?.1),
        None => Some(Err((already_collected(), None))),
    }
}

fn already_collected() -> Error {
    Error::invalid("this request has given its outcome already")
}

impl Endpoint {
    pub(super) fn typed<B: Payload>(&self, outcome: Outcome) -> Result<B, Failed<B>> {
        let failed = |(error, buffer): (Error, _)| Failed::new(error.on_rank(self.rank()), buffer);
        outcome.map(downcast).map_err(failed)
    }
}

impl<B> Drop for Request<B> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.endpoint
                .engine()
                .with(|state| state.set_owner(id, Owner::Nobody));
        }
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

/// The end of a request of a [`RequestSet`] or a [`Channel`](super::Channel).
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the request may have failed"]
pub struct Finished<B, U = ()> {
    /// The value that was given with the request.
    pub user: U,
    /// The message's elements. A receive has filled that many, at the start of its buffer.
    pub len: usize,
    /// The buffer, or the failure.
    pub result: Result<B, Failed<B>>,
}

impl<B: Payload, U> Finished<B, U> {
    pub(super) fn new(
        endpoint: &Endpoint,
        (envelope, outcome): (Envelope, Outcome),
        user: U,
    ) -> Self {
        let len = envelope.len();
        let result = endpoint.typed(outcome);
        Self { user, len, result }
    }
}

/// Many requests of one endpoint, each with a value of the user's.
///
/// The cost of finding the finished ones does not grow with the number of unfinished ones.
pub struct RequestSet<B, U = ()> {
    endpoint: Endpoint,
    id: Id,
    members: HashMap<Id, U>,
    buffer: PhantomData<fn() -> B>,
}

impl<B: Payload, U> RequestSet<B, U> {
    /// An empty set for the requests of `endpoint`.
    pub fn new(endpoint: &Endpoint) -> Self {
        Self {
            endpoint: endpoint.clone(),
            id: endpoint.engine().with(State::new_id),
            members: HashMap::new(),
            buffer: PhantomData,
        }
    }

    /// Adds a request. It refuses one of another endpoint, or one that has given its outcome.
    pub fn push(
        &mut self,
        mut request: Request<B>,
        user: U,
    ) -> Result<(), Rejected<(Request<B>, U)>> {
        let is_ours = Arc::ptr_eq(&request.endpoint.0, &self.endpoint.0);
        let Some(id) = request.id.take_if(|_| is_ours) else {
            let error = if is_ours {
                already_collected()
            } else {
                Error::invalid("the request is of another endpoint than the set")
            };
            return Err(self.endpoint.rejected("push", error, (request, user)));
        };
        self.members.insert(id, user);
        self.endpoint
            .engine()
            .with(|state| state.set_owner(id, Owner::Set(self.id)));
        Ok(())
    }

    /// The number of requests in the set.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Removes and returns the requests that are over. It does not block.
    #[doc(alias = "HcclTestSome")]
    pub fn test_some(&mut self) -> Vec<Finished<B, U>> {
        let engine = self.endpoint.engine();
        let attempt = |state: &mut _| take(&self.endpoint, self.id, &mut self.members, state);
        engine.block(Duration::ZERO, attempt).unwrap_or_default()
    }

    /// Blocks until at least one request is over, unless the set is empty. A timeout loses nothing.
    ///
    /// # Errors
    /// `Timeout` if none is over in time. A request's own failure is in its [`Finished`].
    pub fn wait_some(&mut self, timeout: Duration) -> Result<Vec<Finished<B, U>>> {
        let engine = self.endpoint.engine();
        let attempt = |state: &mut _| take(&self.endpoint, self.id, &mut self.members, state);
        engine
            .block(timeout, attempt)
            .ok_or_else(|| self.timed_out(timeout))
    }

    /// [`wait_some`](Self::wait_some) on any executor. Cancelling it loses nothing.
    pub async fn wait_some_async(&mut self, timeout: Duration) -> Result<Vec<Finished<B, U>>> {
        let engine = self.endpoint.engine();
        let topic = Topic::Finished(self.id);
        let attempt = |state: &mut _| take(&self.endpoint, self.id, &mut self.members, state);
        engine
            .suspend(topic, timeout, attempt)
            .await
            .ok_or_else(|| self.timed_out(timeout))
    }

    fn timed_out(&self, timeout: Duration) -> Error {
        let oldest = self.members.keys().copied().min().unwrap_or_default();
        let oldest = self.endpoint.engine().with(|state| state.describe(oldest));
        let what = format!("none of {} request(s) has finished: {oldest}", self.len());
        self.endpoint.timed_out("wait_some", what, timeout)
    }
}

fn take<B: Payload, U>(
    endpoint: &Endpoint,
    set: Id,
    members: &mut HashMap<Id, U>,
    state: &mut State,
) -> Option<Vec<Finished<B, U>>> {
    if members.is_empty() {
        return Some(Vec::new());
    }
    let finished = state.sets.remove(&set)?.into_iter();
    let complete = |id| {
        Some(Finished::new(
            endpoint,
            state.collect(id)?,
            members.remove(&id)?,
        ))
    };
    Some(finished.filter_map(complete).collect())
}

impl<B, U> Drop for RequestSet<B, U> {
    fn drop(&mut self) {
        self.endpoint.engine().with(|state| {
            state.sets.remove(&self.id);
            self.members
                .keys()
                .for_each(|&id| state.set_owner(id, Owner::Nobody));
        });
    }
}

impl<B, U> fmt::Debug for RequestSet<B, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.members.len();
        f.debug_struct("RequestSet").field("len", &len).finish()
    }
}
