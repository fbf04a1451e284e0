//! The thread that runs a link's requests.
//!
//! HCCL allows a link one stream, and work on it can be neither withdrawn nor overtaken. So a
//! request stays on the host until its events are complete, and is then queued a step at a time, in
//! turn with the others. Only a few steps are ever in flight.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    time::Duration,
};

use acl::internal::{
    Deadline,
    prelude::*,
    trace_hooks::{awaited, internal, signal},
};

use super::{
    announcer::Announcer,
    delegation::{DelegatedPush, Delegation, MAX_DELEGATED},
    job::{Job, link_timeout},
    outbox::Outbox,
    plan::Direction,
    progress::Progress,
    queue::Queue,
    reach::LinkMemory,
    trace::MessageId,
};
use crate::{Error, ErrorKind, Result, bootstrap::WireError};

/// Enough to keep the device busy between two looks of the scheduler.
const MAX_STEPS_IN_FLIGHT: usize = 4;
/// The scheduler looks at each unfinished request in every round.
const MAX_REQUESTS: usize = 16_384;
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

pub(super) enum Command {
    Submit(Box<Job>),
    /// A request has been cancelled.
    Wake,
    FromPeer(Delegation),
    /// Finish the requests, and end.
    Close,
}

/// How many requests are unfinished.
#[derive(Default)]
struct Counts {
    ours: AtomicUsize,
    peers: AtomicUsize,
}

/// The way to a link's scheduler.
#[derive(Clone)]
pub(super) struct Commands {
    sender: Sender<Command>,
    counts: Arc<Counts>,
}

impl Commands {
    pub(super) fn new() -> (Self, Receiver<Command>) {
        let (sender, inbox) = mpsc::channel();
        let counts = Arc::default();
        (Self { sender, counts }, inbox)
    }

    pub(super) fn submit(&self, job: Job) -> Result<()> {
        let add = |count| (count < MAX_REQUESTS).then_some(count + 1);
        if self.counts.ours.fetch_update(SeqCst, SeqCst, add).is_err() {
            let message = format!("the link has {MAX_REQUESTS} unfinished requests; wait for some");
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        let sent = self.sender.send(Command::Submit(Box::new(job)));
        sent.map_err(|_| Error::new(ErrorKind::Poisoned, "the link's scheduler has panicked"))
    }

    /// Fails if the peer breaks the protocol.
    pub(super) fn pass_on(&self, message: Delegation) -> Result<()> {
        if matches!(message, Delegation::Push(..))
            && self.counts.peers.fetch_add(1, SeqCst) >= MAX_DELEGATED
        {
            return Err(Error::invalid("it sent more pushes than there is room for"));
        }
        // If the scheduler has ended, the link's goodbye answers.
        let _ = self.sender.send(Command::FromPeer(message));
        Ok(())
    }

    pub(super) fn wake(&self) {
        let _ = self.sender.send(Command::Wake);
    }

    pub(super) fn close(&self) {
        let _ = self.sender.send(Command::Close);
    }
}

pub(super) struct Scheduler {
    queue: Arc<Queue>,
    memory: Arc<LinkMemory>,
    outbox: Outbox,
    /// It starts with the first notification.
    announcer: Option<Announcer>,
    counts: Arc<Counts>,
    /// In the order of their turns.
    jobs: VecDeque<Job>,
    pushes: u64,
    /// Once the link closes: when the requests that are left are cancelled.
    closing: Option<Deadline>,
}

impl Scheduler {
    pub(super) fn new(
        queue: Arc<Queue>,
        memory: Arc<LinkMemory>,
        outbox: Outbox,
        commands: &Commands,
    ) -> Self {
        Self {
            queue,
            memory,
            outbox,
            announcer: None,
            counts: commands.counts.clone(),
            jobs: VecDeque::new(),
            pushes: 0,
            closing: None,
        }
    }

    pub(super) fn run(mut self, inbox: &Receiver<Command>) {
        let mut pause = SHORTEST_PAUSE;
        while !(self.jobs.is_empty() && self.closing.is_some()) {
            let first = if self.jobs.is_empty() {
                Some(inbox.recv().unwrap_or(Command::Close))
            } else {
                inbox.recv_timeout(pause).ok()
            };
            let mut is_active = first.is_some();
            // The peer's answers come before its goodbye. So asking first, and reading them second,
            // fails no push that has been answered.
            let ended = self.queue.check().err();
            for command in first.into_iter().chain(inbox.try_iter().take(MAX_REQUESTS)) {
                self.obey(command);
            }
            is_active |= self.review(ended.as_ref());
            is_active |= self.send();
            pause = if is_active {
                SHORTEST_PAUSE
            } else {
                LONGEST_PAUSE.min(pause * 2)
            };
        }
        self.announcer.into_iter().for_each(Announcer::stop);
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(job) => self.jobs.push_back(*job),
            Command::Wake => {}
            Command::Close => self.closing = Some(Deadline::after(self.queue.state().timeout())),
            Command::FromPeer(Delegation::Push(number, push)) => match self.pull_for_peer(*push) {
                Ok(mut job) => {
                    job.peers_number = Some(number);
                    self.jobs.push_back(job);
                }
                Err(error) => self.answer(number, Some(&error)),
            },
            Command::FromPeer(Delegation::Cancel(number)) => {
                let mut jobs = self.jobs.iter();
                if let Some(job) = jobs.find(|job| job.peers_number == Some(number)) {
                    job.progress.cancel("the peer cancelled it");
                }
            }
            Command::FromPeer(Delegation::Done(number, token, error)) => {
                let is_it =
                    |job: &&mut Job| job.at_peer.as_ref().is_some_and(|it| it.number == number);
                if let Some(job) = self.jobs.iter_mut().find(is_it) {
                    internal(|| awaited(token));
                    job.at_peer = None;
                    self.queue.ending.remove_interest();
                    if let Some(error) = error {
                        job.fail(&error.to_error("the peer could not read the blocks"));
                    }
                }
            }
        }
    }

    fn pull_for_peer(&self, push: DelegatedPush) -> Result<Job> {
        if self.closing.is_some() {
            return Err(Error::new(
                ErrorKind::Disconnected,
                "it is closing the link",
            ));
        }
        awaited(push.token);
        let plan = push.into_pull(&self.memory)?;
        // The peer keeps the deadline, and cancels.
        let progress = Arc::new(Progress::new(Duration::MAX)?);
        // SAFETY: the plan is from this link's memory.
        Ok(unsafe { Job::of_plan(progress, &self.memory, Direction::Get, plan) })
    }

    /// Tells the peer that its push has drained.
    fn answer(&self, number: u64, error: Option<&Error>) {
        self.counts.peers.fetch_sub(1, SeqCst);
        let sent = MessageId::new().and_then(|token| {
            internal(|| signal(token));
            let done = Delegation::Done(number, token, error.map(WireError::new));
            self.outbox.delegate(done)
        });
        if let Err(error) = sent {
            self.queue.abort(error);
        }
    }

    /// Brings each request up to date, and removes those that are over. `ended` is why the link
    /// takes no more work. Returns whether any has made progress.
    fn review(&mut self, ended: Option<&Error>) -> bool {
        let mut is_active = false;
        let is_closed = self.closing.is_some_and(Deadline::passed);
        for _ in 0..self.jobs.len() {
            let Some(mut job) = self.jobs.pop_front() else {
                break;
            };
            is_active |= job.poll(&self.queue);
            match ended {
                Some(cause) if job.at_peer.is_some() => job.lose(cause),
                Some(cause) if job.has_unsent_work() => job.fail(cause),
                _ => {}
            }
            is_active |= self.announce(&mut job);
            if is_closed && !job.is_over() {
                job.progress.cancel("its link was closed");
            }
            if !job.is_over() {
                job.progress.expire_if_due();
            }
            self.cancel_at_peer(&mut job);
            if job.is_lost || job.is_over() {
                self.remove(job);
            } else {
                self.jobs.push_back(job);
            }
        }
        is_active
    }

    /// Hands on its notification, if that is due, and says whether it was.
    fn announce(&mut self, job: &mut Job) -> bool {
        let Some(notification) = job.take_notification() else {
            return false;
        };
        let start = || Announcer::start(self.queue.clone(), self.outbox.clone());
        match self.announcer.take().map_or_else(start, Ok) {
            Ok(announcer) => {
                job.announcement = Some(announcer.send(job.progress.clone(), notification));
                self.announcer = Some(announcer);
            }
            Err(error) => job.fail(&error),
        }
        true
    }

    /// Passes on the failure of a push that the peer carries out.
    fn cancel_at_peer(&self, job: &mut Job) {
        if job.at_peer.is_none() || job.is_lost || !job.has_failed() {
            return;
        }
        let Some(at_peer) = &mut job.at_peer else {
            return;
        };
        let told = match at_peer.cancelled {
            None => {
                at_peer.cancelled = Some(Deadline::after(self.queue.state().timeout()));
                self.outbox.delegate(Delegation::Cancel(at_peer.number))
            }
            Some(deadline) if deadline.passed() => Err(link_timeout(
                "the peer did not end a cancelled push",
                deadline,
            )),
            Some(_) => Ok(()),
        };
        if let Err(error) = told {
            job.lose(&self.queue.abort(error));
        }
    }

    fn remove(&self, job: Job) {
        if job.peers_number.is_none() {
            self.counts.ours.fetch_sub(1, SeqCst);
        }
        if job.is_lost {
            // The peer learns of its own pushes from the end of the link.
            return self.queue.ending.add(job.into_lost());
        }
        let sent = job.announcement.and_then(|it| it.get().cloned());
        job.progress.finish(|| {
            let sent = sent.unwrap_or(Ok(()));
            sent.map_err(|error| error.with_hint("the request's data has landed"))
        });
        if let Some(number) = job.peers_number {
            let outcome = job.progress.read(|state| state.outcome.clone());
            self.answer(number, outcome.and_then(Result::err).as_ref());
        }
    }

    /// Fills the stream, with a step of each request in turn. Returns whether it sent anything.
    fn send(&mut self) -> bool {
        let mut has_sent = self.send_pushes();
        let in_flight: usize = self.jobs.iter().map(Job::steps_in_flight).sum();
        for _ in in_flight..MAX_STEPS_IN_FLIGHT {
            let is_next = |job: &Job| job.push.is_none() && job.can_send();
            let next = self.jobs.iter().position(is_next);
            let Some(mut job) = next.and_then(|index| self.jobs.remove(index)) else {
                break;
            };
            job.send(&self.queue);
            self.jobs.push_back(job);
            has_sent = true;
        }
        has_sent
    }

    fn send_pushes(&mut self) -> bool {
        let at_peer = self.jobs.iter().filter(|job| job.at_peer.is_some()).count();
        let ready = self
            .jobs
            .iter_mut()
            .filter(|job| job.push.is_some() && job.can_send());
        let mut has_sent = false;
        for job in ready.take(MAX_DELEGATED - at_peer) {
            let Some(push) = job.push.take() else {
                continue;
            };
            has_sent = true;
            self.pushes += 1;
            internal(|| signal(push.token));
            self.queue.ending.add_interest();
            match self
                .outbox
                .delegate(Delegation::Push(self.pushes, Box::new(push)))
            {
                Ok(()) => job.hand_to_peer(self.pushes),
                // The protocol cannot carry it, so this end does the work after all.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    self.queue.ending.remove_interest()
                }
                Err(error) => job.lose(&self.queue.abort(error)),
            }
        }
        has_sent
    }
}
