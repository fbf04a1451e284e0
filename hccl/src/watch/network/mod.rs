//! The watch of one rank in a job of processes.
//!
//! | Part | Job |
//! |---|---|
//! | `node` | the rank's thread: claims and notices |
//! | `gather` | the round that explains a timeout |
//! | `overlay`, `link` | the connections, and telling a death from a goodbye |
//! | `messages` | the wire format |
//!
//! This file is what the rank's other threads hold: they send the node events.

mod gather;
mod link;
mod messages;
mod node;
mod overlay;

use std::{
    os::fd::OwnedFd,
    process,
    sync::{
        Arc, Once, Weak,
        mpsc::{self, Sender},
    },
    task::Poll,
    time::{Duration, Instant},
};

use acl::internal::{CommState, prelude::*, spawn_named};
use hccl_records::{Finding, Record};
pub(crate) use messages::PROTOCOL;
use node::Node;
use overlay::Overlay;
use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, PollFd, PollFlags};

use super::{Job, Watched};
use crate::{Error, Result, bootstrap::Contacts};

/// How long the start waits for a first connection, without which a death would go unnoticed.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a rank that leaves waits for its thread, which may be short of CPU, to say goodbye.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(20);

enum Event {
    Add(Watched),
    /// A wait has reached its deadline.
    Ask,
    Failed,
    Close(Box<Record>),
    Exit,
}

pub(super) struct Network {
    events: Sender<Event>,
    notifier: Notifier,
    shared: Arc<Shared>,
    /// A forked child has neither the thread nor the right to speak for the rank.
    pid: u32,
}

/// What the node tells the rank's other threads.
#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    open_groups: usize,
    is_connected: bool,
    has_ended: bool,
    is_asked: bool,
    /// When the last verdict came.
    answered: Option<Instant>,
    findings: Option<Arc<[Finding]>>,
}

impl Shared {
    fn set_connected(&self) {
        self.state.lock().is_connected = true;
        self.changed.notify_all();
    }

    fn set_findings(&self, findings: Option<Arc<[Finding]>>) {
        let mut state = self.state.lock();
        state.is_asked = false;
        state.answered = Some(Instant::now());
        state.findings = findings;
    }

    fn wait_until(&self, timeout: Duration, is_over: impl Fn(&State) -> bool) {
        let goes_on = |state: &mut State| !is_over(state) && !state.has_ended;
        self.changed
            .wait_while_for(&mut self.state.lock(), goes_on, timeout);
    }
}

/// Ends the node's sleep.
#[derive(Clone)]
struct Notifier(Arc<OwnedFd>);

impl Notifier {
    fn new() -> Result<Self> {
        let fd = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let fd = fd.map_err(|errno| Error::io("making an eventfd", errno.into()))?;
        Ok(Self(Arc::new(fd)))
    }

    fn notify(&self) {
        // It fails only if the counter is full, and then a notification is already pending.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    fn clear(&self) {
        // It fails only if the counter is 0 already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }
}

/// Starts the watch of the job whose first group is `first`.
pub(super) fn start(contacts: Contacts, first: &CommState) -> Result<Arc<Network>> {
    let notifier = Notifier::new()?;
    let shared = Arc::<Shared>::default();
    let overlay = Overlay::new(first.rank(), contacts, notifier.clone());
    let job = first.group().job;
    let node = Node::new(first.rank(), job, first.device(), overlay, shared.clone());
    let (events, inbox) = mpsc::channel();
    let ended = shared.clone();
    spawn_named("hccl-watch", move || {
        node.run(&inbox);
        ended.state.lock().has_ended = true;
        ended.changed.notify_all();
    })?;
    let network = Arc::new(Network {
        events,
        notifier,
        shared,
        pid: process::id(),
    });
    say_goodbye_at_exit(&network);
    Ok(network)
}

impl Network {
    fn send(&self, event: Event) {
        // The node has ended only if the rank has left.
        let _ = self.events.send(event);
        self.notifier.notify();
    }

    fn wait_for_goodbye(&self) {
        self.shared.wait_until(LEAVE_TIMEOUT, |_| false);
    }
}

impl Job for Network {
    fn add(&self, watched: Watched) {
        let is_first = watched.group.id == watched.group.job;
        self.shared.state.lock().open_groups += 1;
        self.send(Event::Add(watched));
        if is_first {
            self.shared
                .wait_until(CONNECT_TIMEOUT, |state| state.is_connected);
        }
    }

    fn poll_findings(&self, since: Instant) -> Poll<Option<Arc<[Finding]>>> {
        let mut state = self.shared.state.lock();
        if state.has_ended || state.answered >= Some(since) {
            return Poll::Ready(state.findings.clone());
        }
        if !std::mem::replace(&mut state.is_asked, true) {
            self.send(Event::Ask);
        }
        Poll::Pending
    }

    fn wake(&self) {
        self.notifier.notify();
    }

    fn on_failure(&self) {
        self.send(Event::Failed);
    }

    fn on_close(&self, record: Record) {
        if self.pid != process::id() {
            return;
        }
        self.send(Event::Close(Box::new(record)));
        let mut state = self.shared.state.lock();
        state.open_groups -= 1;
        if state.open_groups == 0 {
            drop(state);
            self.wait_for_goodbye();
        }
    }
}

/// A rank that exits without dropping its communicator has not died.
fn say_goodbye_at_exit(network: &Arc<Network>) {
    static RUNNING: Mutex<Vec<Weak<Network>>> = Mutex::new(Vec::new());
    static REGISTERED: Once = Once::new();

    extern "C" fn at_exit() {
        // A forked child may have inherited the lock in its locked state.
        let Some(running) = RUNNING.try_lock_for(Duration::from_secs(1)) else {
            return;
        };
        let running = running.iter().filter_map(Weak::upgrade);
        let own = Vec::from_iter(running.filter(|network| network.pid == process::id()));
        own.iter().for_each(|network| network.send(Event::Exit));
        own.iter().for_each(|network| network.wait_for_goodbye());
    }

    // SAFETY: the handler takes no arguments, and its code stays mapped while it is registered.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let mut running = RUNNING.lock();
    running.retain(|network| network.strong_count() > 0);
    running.push(Arc::downgrade(network));
}
