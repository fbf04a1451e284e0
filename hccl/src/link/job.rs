//! One request, as the link's scheduler sees it.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use acl::{
    Event,
    internal::{Deadline, prelude::*, trace_hooks},
};

use super::{
    announcer::Announcement,
    builder::TIMEOUT_SETTING,
    delegation::DelegatedPush,
    ending::LostRequest,
    outbox::Notification,
    plan::Direction,
    progress::{Progress, UNTIL_DRAINED},
    queue::{Position, Queue},
    reach::LinkMemory,
    registry::Registration,
    steps::Steps,
    tiles::BlockPlan,
};
use crate::{Error, ErrorKind};

pub(super) struct Job {
    pub(super) progress: Arc<Progress>,
    /// What it waits for.
    pub(super) events: Vec<Event>,
    /// How many of those are known to be complete.
    complete_events: usize,
    pub(super) notification: Option<Notification>,
    /// Set once its notification has been handed on.
    pub(super) announcement: Option<Announcement>,
    /// The same work as `steps`, if the peer had better do it.
    pub(super) push: Option<DelegatedPush>,
    /// Set while the peer does it.
    pub(super) at_peer: Option<AtPeer>,
    /// If it is a push of the peer's, that end's number for it.
    pub(super) peers_number: Option<u64>,
    direction: Direction,
    steps: Steps,
    /// The position after each of its unfinished steps, and the link's deadline for that step.
    in_flight: VecDeque<(Position, Deadline)>,
    /// Whether the link has failed while some of its work was unfinished.
    pub(super) is_lost: bool,
    regions: Vec<Arc<Registration>>,
}

pub(super) struct AtPeer {
    pub(super) number: u64,
    /// The link's deadline for the answer, once the peer has been told to cancel.
    pub(super) cancelled: Option<Deadline>,
}

impl Job {
    /// # Safety
    /// Each step must be fit for [`Queue::submit_step`] of the link that is given the job.
    pub(super) unsafe fn new(
        progress: Arc<Progress>,
        direction: Direction,
        steps: Steps,
        regions: Vec<Arc<Registration>>,
    ) -> Self {
        Self {
            progress,
            events: Vec::new(),
            complete_events: 0,
            notification: None,
            announcement: None,
            push: None,
            at_peer: None,
            peers_number: None,
            direction,
            steps,
            in_flight: VecDeque::new(),
            is_lost: false,
            regions,
        }
    }

    /// # Safety
    /// `plan` must be from [`LinkMemory::plan`] of `memory`, whose link is given the job.
    pub(super) unsafe fn of_plan(
        progress: Arc<Progress>,
        memory: &LinkMemory,
        direction: Direction,
        plan: BlockPlan,
    ) -> Self {
        let regions = memory.registrations(plan.ranges().map(|[ours, _]| ours));
        // SAFETY: the plan lies in the link's regions, and the steps suit its staging.
        unsafe { Self::new(progress, direction, memory.steps(plan), regions) }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.progress.read(|state| state.outcome.is_some())
    }

    pub(super) fn fail(&self, error: &Error) {
        self.progress
            .fail(|| error.clone().with_hint(UNTIL_DRAINED));
    }

    /// Like [`fail`](Self::fail), for a failure of the link that leaves its work in an unknown
    /// state.
    pub(super) fn lose(&mut self, error: &Error) {
        self.fail(error);
        self.is_lost = true;
    }

    pub(super) fn into_lost(self) -> LostRequest {
        LostRequest {
            progress: self.progress,
            regions: self.regions,
        }
    }

    pub(super) fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    fn has_started(&self) -> bool {
        self.complete_events == self.events.len()
    }

    /// Whether it still waits for an event, or has work that nobody has been given.
    pub(super) fn has_unsent_work(&self) -> bool {
        !(self.has_started() && self.steps.is_empty())
    }

    pub(super) fn can_send(&self) -> bool {
        self.has_started() && !self.steps.is_empty() && !self.has_failed()
    }

    /// Whether it has landed and been announced, or has failed and drained.
    pub(super) fn is_over(&self) -> bool {
        let is_unsent = |it: &Announcement| it.get().is_none();
        let is_unannounced = self.notification.is_some() || self.announcement.iter().any(is_unsent);
        self.is_work_over() && (!is_unannounced || self.has_failed())
    }

    /// Its notification, once that is due.
    pub(super) fn take_notification(&mut self) -> Option<Notification> {
        let is_due = self.is_work_over() && !self.has_failed();
        self.notification.take_if(|_| is_due)
    }

    fn is_work_over(&self) -> bool {
        self.in_flight.is_empty()
            && self.at_peer.is_none()
            && (!self.has_unsent_work() || self.has_failed())
    }

    pub(super) fn hand_to_peer(&mut self, number: u64) {
        self.steps = Steps::new(std::iter::empty(), 0);
        self.at_peer = Some(AtPeer {
            number,
            cancelled: None,
        });
    }

    /// Looks at its events and its steps in flight. Returns whether any has completed.
    pub(super) fn poll(&mut self, queue: &Queue) -> bool {
        let before = (self.complete_events, self.in_flight.len());
        // The program does not learn of these queries, so they must hide none of its races.
        let query = |event: &Event| trace_hooks::internal(|| event.query());
        while let Some(event) = self.events.get(self.complete_events) {
            match query(event).inspect_err(|error| self.fail(error)) {
                Ok(true) => self.complete_events += 1,
                _ => break,
            }
        }
        self.progress.has_started.store(self.has_started(), Relaxed);
        while let Some((position, deadline)) = self.in_flight.front() {
            let error = match query(&position.event) {
                Ok(true) => {
                    self.in_flight.pop_front();
                    queue.ending.remove_interest();
                    continue;
                }
                Ok(false) if !deadline.passed() => break,
                Ok(false) => link_timeout("a batch did not land", *deadline),
                Err(error) => error,
            };
            let cause = queue.fail_wait(position, error);
            self.lose(&cause);
            break;
        }
        before != (self.complete_events, self.in_flight.len())
    }

    /// Queues its next step.
    ///
    /// Its events are complete, and the link's stream must not wait for them. That wait would pass
    /// through their context, where any later kernel's failure would end it, and so the link.
    pub(super) fn send(&mut self, queue: &Queue) {
        if let Err(error) = queue.check() {
            return self.fail(&error);
        }
        let Some(step) = self.steps.next() else {
            return;
        };
        queue.ending.add_interest();
        // SAFETY: the maker of the job vouches for its steps.
        let submit = || unsafe { queue.submit_step(self.direction, &step) };
        // A trace then orders the step after the events that this thread has found complete.
        match trace_hooks::internal(submit) {
            Ok((position, rearranged)) => {
                let deadline = Deadline::after(queue.state().timeout());
                self.in_flight.push_back((position, deadline));
                rearranged.unwrap_or_else(|error| self.fail(&error));
            }
            Err(cause) => self.lose(&cause),
        }
    }
}

/// The error with which the link ends, because `what` happened by its own deadline.
pub(super) fn link_timeout(what: &str, deadline: Deadline) -> Error {
    let message = format!("{what} within {:?}", deadline.timeout());
    Error::new(ErrorKind::Timeout, message).with_timeout_setting(Some(TIMEOUT_SETTING))
}
