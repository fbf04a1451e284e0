//! Describing a request, and handing it to the link's scheduler.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use acl::{AnyView, AnyViewMut, Event, internal::prelude::*};

use super::{
    Extent, Link, PagedCache, RemoteCache, RemoteRegion, Request,
    delegation::DelegatedPush,
    handle::bytes_of,
    job::Job,
    plan::Direction,
    progress::Progress,
    steps::Steps,
    tiles::{BlockLists, Tile},
};
use crate::{Error, Result};

/// The options of one [`Request`], from [`Link::request`].
///
/// The calls that start it do not block, and check their arguments as those of [`Link`] do. They
/// also fail with `NotReady` while the link has 16,384 unfinished requests.
#[derive(Clone, Debug)]
#[must_use]
pub struct RequestBuilder<'a> {
    link: &'a Link,
    timeout: Duration,
    events: Vec<Event>,
    tokens: Option<Range<usize>>,
    notification: Option<Vec<u8>>,
}

impl Link {
    /// Starts to describe a transfer that shares this link with others, and is independent of them.
    ///
    /// Requests have no order. They take turns, a batch at a time, so that none waits for the whole
    /// of another. [`wait_event`](Self::wait_event) and [`notify`](Self::notify) know nothing of
    /// them: use [`after`](RequestBuilder::after) and
    /// [`with_notification`](RequestBuilder::with_notification).
    pub fn request(&self) -> RequestBuilder<'_> {
        RequestBuilder {
            link: self,
            timeout: self.queue().state().timeout(),
            events: Vec::new(),
            tokens: None,
            notification: None,
        }
    }
}

impl RequestBuilder<'_> {
    /// Sets its deadline, in place of the link's. It runs from the call that starts it, and ends
    /// this request alone.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes it wait for `event`, of the link's device, as well. It holds up nothing meanwhile, and
    /// if the work before the event fails, only this request does.
    pub fn after(mut self, event: &Event) -> Self {
        self.events.push(event.clone());
        self
    }

    /// Moves only these tokens of a push or a pull, counted from the start of both block lists.
    /// The lists may then be longer than they need be.
    pub fn with_tokens(mut self, tokens: Range<usize>) -> Self {
        self.tokens = Some(tokens);
        self
    }

    /// Sends the peer `bytes`, as [`Link::notify`] does, if and when the request succeeds.
    pub fn with_notification(mut self, bytes: &[u8]) -> Self {
        self.notification = Some(bytes.into());
        self
    }

    /// Starts it as a [`Link::push`].
    ///
    /// Only the receiver can rearrange blocks into some of the heads of its cache. Where that saves
    /// many descriptors, the peer's link is asked to read the blocks, unless it speaks HIXL.
    ///
    /// # Errors
    /// As for [`Link::push`].
    pub fn push<B: Copy + TryInto<usize> + fmt::Display>(
        self,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Request> {
        self.move_blocks(Direction::Put, local, local_blocks, remote, remote_blocks)
            .map_err(|error| self.link.fail_call("push", error))
    }

    /// Starts it as a [`Link::pull`].
    ///
    /// # Errors
    /// As for [`Link::push`].
    pub fn pull<B: Copy + TryInto<usize> + fmt::Display>(
        self,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Request> {
        self.move_blocks(Direction::Get, local, local_blocks, remote, remote_blocks)
            .map_err(|error| self.link.fail_call("pull", error))
    }

    /// Starts it as a [`Link::put`].
    ///
    /// # Errors
    /// As for [`Link::put`].
    pub fn put(
        self,
        local: &(impl AnyView + ?Sized),
        remote: &RemoteRegion,
        extents: impl IntoIterator<Item = Extent>,
    ) -> Result<Request> {
        self.move_bytes(Direction::Put, bytes_of(local), remote, extents.into_iter())
            .map_err(|error| self.link.fail_call("put", error))
    }

    /// Starts it as a [`Link::get`].
    ///
    /// # Errors
    /// As for [`Link::put`].
    pub fn get(
        self,
        local: &mut (impl AnyViewMut + ?Sized),
        remote: &RemoteRegion,
        extents: impl IntoIterator<Item = Extent>,
    ) -> Result<Request> {
        self.move_bytes(Direction::Get, bytes_of(local), remote, extents.into_iter())
            .map_err(|error| self.link.fail_call("get", error))
    }

    fn move_blocks<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        direction: Direction,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Request> {
        self.link.require_own(remote.link, remote.name())?;
        let memory = self.link.memory();
        let local = &local.layers;
        let remote = &remote.layers;
        let tokens = self.tokens.clone();
        let lists = BlockLists::new((local, local_blocks), (remote, remote_blocks), tokens)?;
        let plan = memory.plan(direction, local, remote, &lists)?;
        let is_delegated = direction == Direction::Put && DelegatedPush::is_better(memory, &plan);
        let push = is_delegated.then(|| DelegatedPush::new(local, remote, lists));
        let push = push.transpose()?;
        // SAFETY: the plan is from this link's memory.
        self.start(push, |progress| unsafe {
            Job::of_plan(progress, memory, direction, plan)
        })
    }

    fn move_bytes(
        &self,
        direction: Direction,
        ours: Range<usize>,
        remote: &RemoteRegion,
        extents: impl Iterator<Item = Extent>,
    ) -> Result<Request> {
        if self.tokens.is_some() {
            return Err(Error::invalid("`with_tokens` is for a push or a pull"));
        }
        let mut plan = Vec::new();
        self.link
            .plan_bytes(&mut plan, direction, &ours, remote, extents)?;
        let steps = Steps::new(plan.into_iter().map(Tile::whole), 0);
        let regions = self.link.memory().registrations([&ours].into_iter());
        // SAFETY: the extents lie in regions of this link, and use no staging.
        self.start(None, |progress| unsafe {
            Job::new(progress, direction, steps, regions)
        })
    }

    fn start(
        &self,
        push: Option<DelegatedPush>,
        job: impl FnOnce(Arc<Progress>) -> Job,
    ) -> Result<Request> {
        let device = self.link.device();
        if let Some(event) = self.events.iter().find(|it| it.device() != device) {
            return Err(Error::invalid(format!(
                "the event is of device {}, and the link of device {}; wait for it on the host",
                event.device().logical_id(),
                device.logical_id()
            )));
        }
        let control = self.link.control();
        let notification = self.notification.as_ref();
        let notification = notification.map(|bytes| control.outbox().prepare(bytes));
        let notification = notification.transpose()?;
        self.link.queue().check()?;
        let progress = Arc::new(Progress::new(self.timeout)?);
        let mut job = job(progress.clone());
        job.events.clone_from(&self.events);
        job.notification = notification;
        job.push = push;
        control.commands().submit(job)?;
        Ok(Request::new(progress, control.commands().clone()))
    }
}
