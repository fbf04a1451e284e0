//! One rank's end of the messaging between a group of ranks.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use acl::{Element, internal::prelude::*};

use super::{
    Channel, ChannelEvent, Config, Failed, Message, Payload, Pool, Rejected, Request,
    engine::{Engine, RunningEngine},
    fetch::Incoming,
    payload::downcast,
    poller::Poller,
    sends::WhenFull,
    state::{State, Topic},
    transport::{Route, Transport},
};
use crate::{Counters, Error, ErrorKind, Result};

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
    engine: RunningEngine,
    rank: usize,
    size: usize,
    failed_calls: AtomicU64,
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
        let state = State::new(Box::new(transport), rank, limits, config)?;
        let engine = RunningEngine::start(state, poller, config.peer_timeout)?;
        let size = limits.len();
        Ok(Self(Arc::new(Shared {
            engine,
            rank,
            size,
            failed_calls: AtomicU64::new(0),
        })))
    }

    /// This end's rank.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The running totals of all its clones and channels.
    pub fn counters(&self) -> Counters {
        let mut counters = self.engine().with(|state| state.counters());
        counters.failures += self.0.failed_calls.load(Relaxed);
        counters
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
    ///
    /// # Errors
    /// The buffer comes back with the error.
    /// - `NotReady` while the route is full.
    /// - `InvalidInput` if `peer` is no other rank, the message is above [the
    ///   limit](Config::with_max_message), or device memory lies in no pool.
    /// - `Unsupported` if the transport cannot carry device memory.
    /// - `Unavailable` if 2^20 sends to the peer are unfinished.
    /// - `Disconnected` if the peer is lost, and `Poisoned` after `close`.
    #[doc(alias = "HcclIsend")]
    pub fn isend<B: Payload>(
        &self,
        buffer: B,
        peer: usize,
        tag: u32,
    ) -> Result<Request<B>, Rejected<B>> {
        self.start_send("isend", buffer, Route::new(peer, tag), WhenFull::Refuse)
    }

    /// Sends `buffer`, and blocks until the peer has received it. So two ranks that both `send`
    /// first time out: one must use [`isend`](Self::isend).
    ///
    /// While [too much](Config::with_max_pending) is unfinished, it first waits its turn. If the
    /// buffer is missing after a timeout, the message is still on its way.
    ///
    /// # Errors
    /// `Timeout`, and those of [`isend`](Self::isend) except `NotReady`.
    pub fn send<B: Payload>(
        &self,
        buffer: B,
        peer: usize,
        tag: u32,
        timeout: Duration,
    ) -> Result<B, Failed<B>> {
        let started = self.start_send("send", buffer, Route::new(peer, tag), WhenFull::Wait);
        let mut request = started.map_err(Failed::unstarted)?;
        let outcome = request.wait(timeout);
        outcome.map_err(|failed| request.withdraw(failed))
    }

    /// [`send`](Self::send) on any executor.
    ///
    /// Its first poll fixes the message's position in the order. Cancelling it after that ends only
    /// the wait: the message arrives once and in order, or [`close`](Self::close) fails. So do not
    /// send it again.
    ///
    /// Cancelled sends that wait for room may themselves come to the limits on
    /// [count](Config::with_max_pending) or [bytes](Config::with_max_pending_bytes). The first poll
    /// then fails with [`ErrorKind::NotReady`], and hands the buffer back.
    pub async fn send_async<B: Payload>(
        &self,
        buffer: B,
        peer: usize,
        tag: u32,
        timeout: Duration,
    ) -> Result<B, Failed<B>> {
        let route = Route::new(peer, tag);
        let started = self.start_send("send", buffer, route, WhenFull::WaitCancellably);
        let mut request = started.map_err(Failed::unstarted)?;
        let outcome = request.wait_async(timeout).await;
        outcome.map_err(|failed| request.withdraw(failed))
    }

    /// Takes the oldest message from `peer` with `tag`, if there is one. It does not block.
    #[doc(alias = "HcclImprobe")]
    pub fn try_probe(&self, peer: usize, tag: u32) -> Result<Option<Message>> {
        let route = Route::new(peer, tag);
        let found = self.engine().block(Duration::ZERO, take_probed(route));
        found
            .map(|found| self.probed("try_probe", route, Some(found), Duration::ZERO))
            .transpose()
    }

    /// Blocks until there is a message from `peer` with `tag`, and takes the oldest.
    ///
    /// # Errors
    /// - `Timeout` if no message comes.
    /// - `InvalidInput` if `peer` is no other rank.
    /// - `Disconnected` if the peer is lost, and `Poisoned` after `close`.
    pub fn probe(&self, peer: usize, tag: u32, timeout: Duration) -> Result<Message> {
        let route = Route::new(peer, tag);
        let found = self.engine().block(timeout, take_probed(route));
        self.probed("probe", route, found, timeout)
    }

    /// [`probe`](Self::probe) on any executor. Cancelling it loses nothing.
    pub async fn probe_async(&self, peer: usize, tag: u32, timeout: Duration) -> Result<Message> {
        let route = Route::new(peer, tag);
        let found = self
            .engine()
            .suspend(Topic::Arrival(route), timeout, take_probed(route));
        self.probed("probe", route, found.await, timeout)
    }

    /// Blocks until there is a message from `peer` with `tag`, and receives the oldest.
    ///
    /// A message of another type, or in device memory, is an error and stays where it is.
    ///
    /// The timeout covers the message's bytes too, and loses nothing. A message that has begun to
    /// arrive goes on arriving, and stays the oldest for the next receive or probe. Once all of it
    /// is here its send finishes, and it can be taken even if the sender is then lost.
    ///
    /// # Errors
    /// - `Timeout` if the whole message has not come in time.
    /// - `InvalidInput` if `peer` is no other rank, or the message is not `T` in host memory.
    /// - `OutOfMemory` if the vector cannot be allocated.
    /// - `Disconnected` if the peer is lost, and `Poisoned` after `close`.
    pub fn recv<T: Element>(&self, peer: usize, tag: u32, timeout: Duration) -> Result<Vec<T>> {
        let route = Route::new(peer, tag);
        let found = self.engine().block(timeout, take_whole(route));
        self.received(route, found, timeout)
    }

    /// [`recv`](Self::recv) if all of a message is here. It does not block.
    ///
    /// It asks for the bytes of the oldest message, so one that gives `None` may still have begun
    /// a receive, which a later call ends.
    pub fn try_recv<T: Element>(&self, peer: usize, tag: u32) -> Result<Option<Vec<T>>> {
        let route = Route::new(peer, tag);
        let found = self.engine().block(Duration::ZERO, take_whole(route));
        found
            .transpose()
            .map_err(|error| self.context("recv", error))
    }

    /// [`recv`](Self::recv) on any executor. Cancelling it loses nothing, as with a timeout.
    pub async fn recv_async<T: Element>(
        &self,
        peer: usize,
        tag: u32,
        timeout: Duration,
    ) -> Result<Vec<T>> {
        let route = Route::new(peer, tag);
        let found = self
            .engine()
            .suspend(Topic::Arrival(route), timeout, take_whole(route));
        self.received(route, found.await, timeout)
    }

    /// Allocates `blocks` blocks of `block_len` elements of host memory, and registers them once.
    ///
    /// libhccd would otherwise register each buffer for each transfer. Over TCP a pool only saves
    /// allocations.
    ///
    /// # Errors
    /// `InvalidInput` if the pool would be empty, `OutOfMemory` if it cannot be allocated, and
    /// `Poisoned` after `close`.
    #[doc(alias = "HcclRegisterMemory", alias = "HcclRegisterBuffer")]
    pub fn pool<T: Element>(&self, blocks: usize, block_len: usize) -> Result<Pool<T>> {
        let register = |address, size| {
            // SAFETY: a pool registers its own memory, and drops the registration before it.
            self.engine()
                .with(|state| unsafe { state.register(address, size) })
        };
        Pool::new(blocks, block_len, register).map_err(|error| self.context("pool", error))
    }

    /// Opens the channel `name` to `peer`, with at most `credits` sends unfinished at a time.
    ///
    /// It does not block. Messages wait until the peer opens the same name, which never matches a
    /// tag.
    ///
    /// # Errors
    /// - `InvalidInput` if `peer` is no other rank, or `credits` is 0.
    /// - `Unavailable` if the name is already open towards this peer.
    /// - `Disconnected` if the peer is lost, and `Poisoned` after `close`.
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
        event
            .transpose()
            .map_err(|error| self.context("next_event", error))
    }

    /// Blocks until one of this endpoint's channels has an event.
    ///
    /// # Errors
    /// `Timeout` if no armed event comes, and `Poisoned` after `close`. The loss of a peer is an
    /// event, and no error.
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
    /// # Errors
    /// If a request had to be given up, if one that was dropped has failed, or if a
    /// [`recv`](Self::recv) began a message that no call took.
    #[doc(alias = "HcclFinalizeComm")]
    pub fn close(self) -> Result<()> {
        self.0
            .engine
            .linger_and_close()
            .map_err(|error| self.context("close", error))
    }

    fn start_send<B: Payload>(
        &self,
        call: &'static str,
        buffer: B,
        route: Route,
        when_full: WhenFull,
    ) -> Result<Request<B>, Rejected<B>> {
        let start = |state: &mut State| state.send(route, Box::new(buffer), when_full);
        match self.engine().with(start) {
            Ok(id) => Ok(Request::new(self, id)),
            Err((error, buffer)) => Err(self.rejected(call, error, downcast(buffer))),
        }
    }

    fn received<T>(
        &self,
        route: Route,
        found: Option<Result<Vec<T>>>,
        timeout: Duration,
    ) -> Result<Vec<T>> {
        let Some(found) = found else {
            let what = self.engine().with(|state| {
                let fetch = state.routes.get(&route)?.waiting.front()?.fetch?;
                Some(state.describe(fetch) + "; a later call receives them")
            });
            return Err(self.timed_out(
                "recv",
                what.unwrap_or_else(|| nothing_sent(route)),
                timeout,
            ));
        };
        found.map_err(|error| self.context("recv", error))
    }

    fn probed(
        &self,
        call: &'static str,
        route: Route,
        found: Option<Result<Incoming>>,
        timeout: Duration,
    ) -> Result<Message> {
        match found {
            Some(Ok(incoming)) => Ok(Message::new(self, route, incoming)),
            Some(Err(error)) => Err(self.context(call, error)),
            None => Err(self.timed_out(call, nothing_sent(route), timeout)),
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
        self.0.failed_calls.fetch_add(1, Relaxed);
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

fn take_probed(route: Route) -> impl FnMut(&mut State) -> Option<Result<Incoming>> {
    move |state| state.take_probed(route).transpose()
}

fn take_whole<T: Element>(route: Route) -> impl FnMut(&mut State) -> Option<Result<Vec<T>>> {
    move |state| state.take_whole(route).transpose()
}

fn next_event(state: &mut State) -> Option<Result<ChannelEvent>> {
    state.next_event().transpose()
}

fn nothing_sent(Route { peer, tag }: Route) -> String {
    format!("rank {peer} has sent nothing on {tag}")
}
