//! One rank's end of the messaging between a group of ranks.

use std::{fmt, sync::Arc, time::Duration};

use acl::Element;

use super::{
    Channel, ChannelEvent, Config, Envelope, Failed, Message, Payload, Pool, Rejected, Request,
    engine::{Engine, Running},
    payload::{Held, restore},
    poller::Poller,
    state::{State, Topic},
    transport::{Id, Route, Transport},
};
use crate::{Error, ErrorKind, Result, net::Deadline};

/// One rank's end of the messaging between a group of ranks.
///
/// Clones share it, and any number of threads and tasks may use it at once. It stays connected
/// while a clone, request, message or channel is alive. When the last is dropped, unfinished
/// requests get up to [the peer timeout](Config::with_peer_timeout) to finish.
///
/// The loss of a peer fails its requests and later calls with [`ErrorKind::Disconnected`]. The
/// other peers go on.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<Shared>);

pub(super) struct Shared {
    engine: Running,
    rank: usize,
    size: usize,
}

impl Endpoint {
    /// `limits` holds each rank's largest message.
    pub(super) fn start(
        transport: impl Transport + 'static,
        poller: Arc<Poller>,
        rank: usize,
        limits: &[usize],
        config: &Config,
    ) -> Result<Self> {
        let state = State::new(Box::new(transport), rank, limits, config);
        let engine = Running::start(state, poller, config.peer_timeout)?;
        let size = limits.len();
        Ok(Self(Arc::new(Shared { engine, rank, size })))
    }

    /// This end's rank.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Fails if `peer` is lost, with the reason. It does not block.
    pub fn check(&self, peer: usize) -> Result<()> {
        let checked = self.engine().with(|state| state.check_peer(peer));
        checked.map_err(|error| self.context("check", error))
    }

    /// Starts to send `buffer`. The request finishes when the peer has received or discarded it.
    ///
    /// It never blocks. While [too much](Config::with_max_pending) is unfinished towards this peer
    /// on this tag, it fails with [`ErrorKind::NotReady`].
    #[doc(alias = "HcclIsend")]
    pub fn isend<B: Payload>(
        &self,
        buffer: B,
        peer: usize,
        tag: u32,
    ) -> Result<Request<B>, Rejected<B>> {
        let route = Route::new(peer, tag);
        match self
            .engine()
            .with(|state| state.send(route, Box::new(buffer)))
        {
            Ok(id) => Ok(Request::new(self, id)),
            Err((error, held)) => Err(self.rejected("isend", error, restore(held))),
        }
    }

    /// Sends `buffer`, and blocks until the peer has received it. So two ranks that both `send`
    /// first time out: one must use [`isend`](Self::isend).
    ///
    /// If the buffer is missing after a timeout, the message is still on its way.
    pub fn send<B: Payload>(
        &self,
        buffer: B,
        peer: usize,
        tag: u32,
        timeout: Duration,
    ) -> Result<B, Failed<B>> {
        let (route, deadline) = (Route::new(peer, tag), Deadline::after(timeout));
        let mut sending = Sending(Some(Box::new(buffer)), None);
        let id = self
            .engine()
            .block(timeout, |state| sending.attempt(state, route));
        sending.request(self, id)?.wait(deadline.remaining())
    }

    /// [`send`](Self::send) on any executor. If it is cancelled, the message may still arrive.
    pub async fn send_async<B: Payload>(
        &self,
        buffer: B,
        peer: usize,
        tag: u32,
        timeout: Duration,
    ) -> Result<B, Failed<B>> {
        let (route, deadline) = (Route::new(peer, tag), Deadline::after(timeout));
        let mut sending = Sending(Some(Box::new(buffer)), None);
        let attempt = |state: &mut _| sending.attempt(state, route);
        let id = self
            .engine()
            .suspend(Topic::Room(route), timeout, attempt)
            .await;
        sending
            .request(self, id)?
            .wait_async(deadline.remaining())
            .await
    }

    /// Takes the oldest message from `peer` with `tag`, if there is one. It does not block.
    #[doc(alias = "HcclImprobe")]
    pub fn try_probe(&self, peer: usize, tag: u32) -> Result<Option<Message>> {
        let route = Route::new(peer, tag);
        let found = self.engine().block(Duration::ZERO, take(route, |_| Ok(())));
        (found.map(|found| self.probed("try_probe", route, Some(found), Duration::ZERO)))
            .transpose()
    }

    /// Blocks until there is a message from `peer` with `tag`, and takes the oldest.
    pub fn probe(&self, peer: usize, tag: u32, timeout: Duration) -> Result<Message> {
        let route = Route::new(peer, tag);
        let found = self.engine().block(timeout, take(route, |_| Ok(())));
        self.probed("probe", route, found, timeout)
    }

    /// [`probe`](Self::probe) on any executor. Cancelling it loses nothing.
    pub async fn probe_async(&self, peer: usize, tag: u32, timeout: Duration) -> Result<Message> {
        let route = Route::new(peer, tag);
        let found =
            (self.engine()).suspend(Topic::Arrival(route), timeout, take(route, |_| Ok(())));
        self.probed("probe", route, found.await, timeout)
    }

    /// Blocks until there is a message from `peer` with `tag`, and receives the oldest.
    ///
    /// A message of another type, or in device memory, is an error and stays where it is. The
    /// timeout covers the wait for a message, so it loses nothing; one that has begun to arrive is
    /// waited for as long as its sender lives.
    pub fn recv<T: Element>(&self, peer: usize, tag: u32, timeout: Duration) -> Result<Vec<T>> {
        let route = Route::new(peer, tag);
        let found = self
            .engine()
            .block(timeout, take(route, is_vec_of::<T>(route)));
        Ok(self.fetch(route, found, timeout)?.wait(Duration::MAX)?)
    }

    /// [`recv`](Self::recv) if there is a message. It waits only for that message's bytes.
    pub fn try_recv<T: Element>(&self, peer: usize, tag: u32) -> Result<Option<Vec<T>>> {
        let (route, now) = (Route::new(peer, tag), Duration::ZERO);
        let found = self.engine().block(now, take(route, is_vec_of::<T>(route)));
        let finish = |found| Ok(self.fetch(route, Some(found), now)?.wait(Duration::MAX)?);
        found.map(finish).transpose()
    }

    /// [`recv`](Self::recv) on any executor.
    ///
    /// Cancelling it loses a message that has begun to arrive. Where that matters, use
    /// [`probe_async`](Self::probe_async) and keep the request.
    pub async fn recv_async<T: Element>(
        &self,
        peer: usize,
        tag: u32,
        timeout: Duration,
    ) -> Result<Vec<T>> {
        let route = Route::new(peer, tag);
        let attempt = take(route, is_vec_of::<T>(route));
        let found = self
            .engine()
            .suspend(Topic::Arrival(route), timeout, attempt)
            .await;
        Ok(self
            .fetch(route, found, timeout)?
            .wait_async(Duration::MAX)
            .await?)
    }

    /// Allocates `blocks` blocks of `block_len` elements of host memory, and registers them once.
    ///
    /// libhccd would otherwise register each buffer for each transfer. Over TCP a pool only saves
    /// allocations.
    #[doc(alias = "HcclRegisterMemory", alias = "HcclRegisterBuffer")]
    pub fn pool<T: Element>(&self, blocks: usize, block_len: usize) -> Result<Pool<T>> {
        let register = |address, size| self.engine().with(|state| state.register(address, size));
        Pool::new(blocks, block_len, register).map_err(|error| self.context("pool", error))
    }

    /// Opens the channel `name` to `peer`, with at most `credits` sends unfinished at a time.
    ///
    /// It does not block. Messages wait until the peer opens the same name, which is apart from all
    /// tags.
    #[doc(alias = "HcclAllocTag")]
    pub fn channel<B: Payload, U>(
        &self,
        peer: usize,
        name: &str,
        credits: usize,
    ) -> Result<Channel<B, U>> {
        Channel::open(self, peer, name, credits)
    }

    /// The oldest event of any of this endpoint's channels, if there is one. It does not block.
    pub fn try_next_event(&self) -> Result<Option<ChannelEvent>> {
        let event = self.engine().block(Duration::ZERO, next_event);
        (event.transpose()).map_err(|error| self.context("next_event", error))
    }

    /// Blocks until one of this endpoint's channels has an event.
    pub fn next_event(&self, timeout: Duration) -> Result<ChannelEvent> {
        self.event_in(self.engine().block(timeout, next_event), timeout)
    }

    /// [`next_event`](Self::next_event) on any executor. Cancelling it loses nothing.
    pub async fn next_event_async(&self, timeout: Duration) -> Result<ChannelEvent> {
        let event = self.engine().suspend(Topic::Event, timeout, next_event);
        self.event_in(event.await, timeout)
    }

    /// Lets unfinished requests finish for up to [the peer timeout](Config::with_peer_timeout), and
    /// disconnects all clones. It does what dropping the last one does.
    ///
    /// It fails if a request had to be given up, or if one that was dropped has failed.
    #[doc(alias = "HcclFinalizeComm")]
    pub fn close(self) -> Result<()> {
        (self.0.engine.linger_and_close()).map_err(|error| self.context("close", error))
    }

    /// Starts to receive what was found into a new `Vec`.
    fn fetch<T: Element>(
        &self,
        route: Route,
        found: Option<Result<Envelope>>,
        timeout: Duration,
    ) -> Result<Request<Vec<T>>> {
        let message = self.probed("recv", route, found, timeout)?;
        let buffer = vec![T::zeroed(); message.len()];
        Ok(message.recv(buffer)?)
    }

    fn probed(
        &self,
        call: &'static str,
        route: Route,
        found: Option<Result<Envelope>>,
        timeout: Duration,
    ) -> Result<Message> {
        let Route { peer, tag } = route;
        match found {
            Some(Ok(envelope)) => Ok(Message::new(self, route, envelope)),
            Some(Err(error)) => Err(self.context(call, error)),
            None => Err(self.timed_out(
                call,
                format!("rank {peer} has sent nothing on {tag}"),
                timeout,
            )),
        }
    }

    fn event_in(
        &self,
        event: Option<Result<ChannelEvent>>,
        timeout: Duration,
    ) -> Result<ChannelEvent> {
        let event = event
            .ok_or_else(|| self.timed_out("next_event", "no armed event has come", timeout))?;
        event.map_err(|error| self.context("next_event", error))
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(super) fn context(&self, call: &'static str, error: Error) -> Error {
        error.in_call(call).on_rank(self.rank())
    }

    pub(super) fn rejected<T>(&self, call: &'static str, error: Error, value: T) -> Rejected<T> {
        let error = self.context(call, error);
        Rejected { error, value }
    }

    pub(super) fn timed_out(
        &self,
        call: &'static str,
        what: impl fmt::Display,
        timeout: Duration,
    ) -> Error {
        let message = format!("after {timeout:.1?}, {what}");
        self.context(call, Error::new(ErrorKind::Timeout, message))
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint(rank {} of {})", self.rank(), self.size())
    }
}

/// Takes a route's oldest message, if `accept` does.
fn take(
    route: Route,
    accept: impl Fn(&Envelope) -> Result<()>,
) -> impl FnMut(&mut State) -> Option<Result<Envelope>> {
    move |state| {
        let oldest = state.peek(route).transpose()?;
        Some(oldest.and_then(|envelope| {
            accept(&envelope)?;
            state.pop(route);
            Ok(envelope)
        }))
    }
}

fn is_vec_of<T: Element>(route: Route) -> impl Fn(&Envelope) -> Result<()> {
    move |envelope| match envelope.data_type() == T::DATA_TYPE && !envelope.is_on_device() {
        true => Ok(()),
        false => {
            let wanted = T::DATA_TYPE;
            Err(envelope.misfit(route, format_args!("{wanted} in host memory was asked for")))
        }
    }
}

fn next_event(state: &mut State) -> Option<Result<ChannelEvent>> {
    state.next_event().transpose()
}

/// The buffer of a send that waits for room, and the last refusal.
struct Sending(Option<Held>, Option<Error>);

impl Sending {
    fn attempt(&mut self, state: &mut State, route: Route) -> Option<Option<Id>> {
        match state.send(route, self.0.take()?) {
            Ok(id) => Some(Some(id)),
            Err((error, buffer)) => {
                let is_final = error.kind() != ErrorKind::NotReady;
                *self = Self(Some(buffer), Some(error));
                is_final.then_some(None)
            }
        }
    }

    fn request<B: Payload>(
        self,
        endpoint: &Endpoint,
        id: Option<Option<Id>>,
    ) -> Result<Request<B>, Failed<B>> {
        let error = match (id, self.1) {
            (Some(Some(id)), _) => return Ok(Request::new(endpoint, id)),
            (None, Some(error)) => error.with_kind(ErrorKind::Timeout),
            (_, error) => error.expect("a send that did not start was refused"),
        };
        Err(Failed::new(endpoint.context("send", error), self.0))
    }
}
