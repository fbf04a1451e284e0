//! Accepting links by address.
//!
//! CANN cannot interrupt the set-up of a link, and a caller may freeze in the middle of it. So each
//! runs on a thread of its own, and `accept` waits for it only as long as it was told to.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    time::Duration,
};

use acl::internal::{CancelToken, Deadline, ThreadState, prelude::*, spawn_named};
use parking_lot::Mutex;

use super::{
    Link, LinkBuilder,
    dial::{End, PROTOCOL},
};
use crate::{Error, ErrorKind, Result, Secret, bootstrap::resolve, net};

/// The most links that are being set up, or wait to be accepted.
const MAX_PENDING: usize = 64;
/// How long `accept` waits for one set-up before it also takes the next caller.
const SLOW_SETUP: Duration = Duration::from_millis(500);
/// How long `accept` waits on the socket before it looks for a finished set-up, while some run.
const BUSY_INTERVAL: Duration = Duration::from_millis(5);
/// The same while none runs. Another thread may start one meanwhile.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

/// An address at which peers connect, from [`LinkBuilder::listen`].
///
/// Dropping it leaves the links that it has given out as they are.
#[derive(Debug)]
pub struct Listener {
    socket: Arc<Mutex<net::Listener>>,
    address: SocketAddr,
    end: Arc<End>,
    /// How many set-ups have started whose outcome has not been taken.
    pending: Arc<AtomicUsize>,
    report: Sender<Result<Link>>,
    outcomes: Arc<Mutex<Receiver<Result<Link>>>>,
}

impl LinkBuilder {
    /// Listens on exactly `address`. Port 0 takes a free port.
    ///
    /// Whoever connects can read and write the regions, so they must prove `secret`. To do without
    /// on a closed network, both ends pass [`Secret::waived`].
    ///
    /// # Errors
    /// - `InvalidInput`: an option, a region or the address is wrong.
    /// - `Unavailable`: the port is taken.
    /// - `Unsupported`: this release or chip has no one-sided transfer.
    pub fn listen(&self, address: impl ToSocketAddrs, secret: &Secret) -> Result<Listener> {
        let listen = || {
            let end = End::new(self)?;
            let address = resolve(address)?[0];
            let socket = net::Listener::bind(&address.into(), PROTOCOL, secret)?;
            let (report, outcomes) = mpsc::channel();
            Ok(Listener {
                address: socket.address().as_tcp().unwrap_or(address),
                socket: Arc::new(Mutex::new(socket)),
                end: Arc::new(end),
                pending: Arc::default(),
                report,
                outcomes: Arc::new(Mutex::new(outcomes)),
            })
        };
        listen().map_err(|error: Error| error.in_call("listen"))
    }
}

impl Listener {
    /// The address, with the port that was taken.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits up to `timeout` for a link. One that is still being set up by then goes on, within the
    /// builder's timeout, and a later call gives it.
    ///
    /// Callers with a wrong secret or message, and those that leave halfway, are turned away and
    /// the wait goes on. No error harms the listener or its links. Several threads may accept at
    /// once.
    ///
    /// # Errors
    /// `Timeout` if no link was ready in time, with the reason of the last rejection if there was
    /// one. Any other error is a failure to set up this end, as in [`LinkBuilder::connect`].
    pub fn accept(&self, timeout: Duration) -> Result<Link> {
        self.accept_by(Deadline::after(timeout), || true)
            .map_err(|error| error.in_call("accept"))
    }

    /// Another handle on it, for a thread.
    pub(super) fn share(&self) -> Self {
        Self {
            socket: self.socket.clone(),
            address: self.address,
            end: self.end.clone(),
            pending: self.pending.clone(),
            report: self.report.clone(),
            outcomes: self.outcomes.clone(),
        }
    }

    /// A function that leaves an accepted link to a later call. It does not keep the port.
    pub(super) fn put_back(&self) -> impl Fn(Link) + Clone + Send + use<> {
        let pending = self.pending.clone();
        let report = self.report.clone();
        move |link| {
            pending.fetch_add(1, SeqCst);
            let _ = report.send(Ok(link));
        }
    }

    /// It gives up early once `is_wanted` says no.
    pub(super) fn accept_by(
        &self,
        deadline: Deadline,
        is_wanted: impl Fn() -> bool,
    ) -> Result<Link> {
        let mut last_rejection = None;
        let mut next_caller = Deadline::after(Duration::ZERO);
        loop {
            let mut wait = Duration::ZERO;
            if !next_caller.passed() || self.pending.load(SeqCst) >= MAX_PENDING {
                wait = BUSY_INTERVAL.min(deadline.remaining());
            } else if self.start_next_setup(deadline)? {
                next_caller = Deadline::after(SLOW_SETUP);
            }
            match self.take_outcome(wait) {
                Some(Err(error))
                    if matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Refused) =>
                {
                    tracing::warn!(address = %self.address, %error, "turned a caller away");
                    last_rejection = Some(error);
                    next_caller = Deadline::after(Duration::ZERO);
                }
                Some(outcome) => return outcome,
                None => {}
            }
            CancelToken::check_current()?;
            if deadline.passed() || !is_wanted() {
                return Err(self.timed_out(last_rejection));
            }
        }
    }

    /// Waits briefly for a caller, and starts its set-up. Returns whether one came.
    fn start_next_setup(&self, deadline: Deadline) -> Result<bool> {
        let interval = match self.pending.load(SeqCst) {
            0 => IDLE_INTERVAL,
            _ => BUSY_INTERVAL,
        };
        let deadline = deadline.min(Deadline::after(interval));
        let Some(mut socket) = self.socket.try_lock_for(deadline.remaining()) else {
            return Ok(false);
        };
        let (channel, hello) = match socket.accept(deadline) {
            Err(error) if error.kind() == ErrorKind::Timeout => return Ok(false),
            caller => caller?,
        };
        let end = self.end.clone();
        let report = self.report.clone();
        let thread_state = ThreadState::current();
        let set_up = move || {
            let link = thread_state
                .adopt()
                .and_then(|()| end.answer(channel, hello));
            // `end` holds the regions. Dropping it first lets the user's last drop deregister them.
            drop(end);
            let _ = report.send(link);
        };
        self.pending.fetch_add(1, SeqCst);
        if let Err(error) = spawn_named("hccl-accept", set_up) {
            self.pending.fetch_sub(1, SeqCst);
            return Err(error);
        }
        Ok(true)
    }

    fn take_outcome(&self, wait: Duration) -> Option<Result<Link>> {
        let outcome = self.outcomes.try_lock_for(wait)?.recv_timeout(wait).ok()?;
        self.pending.fetch_sub(1, SeqCst);
        Some(outcome)
    }

    fn timed_out(&self, last_rejection: Option<Error>) -> Error {
        let message = match self.pending.load(SeqCst) {
            0 => format!("nobody connected to {} in time", self.address),
            _ => format!(
                "a caller at {} is still connecting; accept again",
                self.address
            ),
        };
        let socket = self.socket.try_lock_for(BUSY_INTERVAL);
        let refusal = socket.and_then(|socket| socket.last_refusal().cloned());
        let hints = refusal.into_iter().chain(last_rejection);
        hints.fold(Error::new(ErrorKind::Timeout, message), Error::with_hint)
    }
}
