//! A connected link.

use std::{fmt, future, mem, net::SocketAddr, ops::Range, sync::Arc, thread, time::Duration};

use acl::{
    AnyView, AnyViewMut, Device, Event, call,
    internal::{Deadline, Group, log_failure, prelude::*, quietly, spawn_named},
};
use hccl_records::Library;
use parking_lot::Mutex;

use super::{
    Extent, LinkBuilder, Path, RemoteCache, RemoteRegion, Transfer,
    builder::Offer,
    catalog::{Catalog, LinkId, MemoryRange, MemoryRanges},
    control::{Control, Message},
    plan::{self, Direction},
    queue::Queue,
    raw::RawComm,
    reach::LinkMemory,
    registry::to_hccl_mem,
};
use crate::{Counters, Error, ErrorKind, Result, net::Transport};

/// A connection to one peer, over which either end reads and writes the other's regions.
///
/// Its work runs in the order of the calls, on a stream and in a context of its own, so that a dead
/// peer stops nothing else. [`wait_event`](Self::wait_event) and [`Transfer::record`] order it
/// against kernels. For transfers that are independent of each other, see [`request`](Self::request).
///
/// A link fails for good when a transfer does, or work that one waits for, or when the peer dies,
/// falls silent or closes it. Every call then gives the cause. Drop it, and connect anew.
pub struct Link {
    /// Both are `None` only while it closes.
    queue: Option<Arc<Queue>>,
    control: Option<Control>,
    id: LinkId,
    peer_rank: Option<usize>,
    peer: Catalog,
    memory: Arc<LinkMemory>,
    /// The list that [`with_plan`](Self::with_plan) lends. Reusing it avoids an allocation.
    plan: Mutex<Vec<Extent>>,
}

/// The results of connecting, from which a link is made.
pub(super) struct Parts {
    pub(super) comm: RawComm,
    pub(super) transport: Box<dyn Transport<Message>>,
    pub(super) id: LinkId,
    /// This end's rank in the link's communicator: 0 or 1.
    pub(super) rank: usize,
    pub(super) path: Path,
    pub(super) peer_rank: Option<usize>,
    pub(super) peer: Catalog,
}

impl Link {
    /// The most bytes that one notification carries.
    pub const MAX_NOTIFICATION: usize = 4096;

    pub(super) fn new(options: &LinkBuilder, offer: &Offer, parts: Parts) -> Result<Self> {
        let name = match parts.peer_rank {
            Some(rank) => format!("{} to rank {rank}", options.name),
            None => format!("{} to {}", options.name, parts.transport.socket().peer()),
        };
        let group = Group::new(Library::Link, parts.id.number(), name, 2);
        let memory = Arc::new(LinkMemory {
            device: options.device,
            path: parts.path,
            local: MemoryRanges::new(offer.regions.iter().map(MemoryRange::of)),
            remote: MemoryRanges::new(parts.peer.regions.values().cloned()),
            registrations: Vec::from_iter(offer.regions.iter().map(|it| it.registration().clone())),
            staging_len: parts.comm.staging().map_or(0, |it| it.buffer.len()),
        });
        let (control, queue) = Control::start(
            options,
            parts.transport,
            parts.comm,
            group,
            parts.rank,
            memory.clone(),
        )?;
        let group = &queue.state().group().name;
        tracing::debug!(group, peer = %control.peer(), path = %parts.path, "linked");
        Ok(Self {
            queue: Some(queue),
            control: Some(control),
            id: parts.id,
            peer_rank: parts.peer_rank,
            memory,
            peer: parts.peer,
            plan: Mutex::default(),
        })
    }

    /// The device at this end.
    pub fn device(&self) -> Device {
        self.queue().state().device()
    }

    /// The way that the data takes.
    pub fn path(&self) -> Path {
        self.memory.path
    }

    /// The peer's end of the control channel, if that is TCP.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.control().peer().as_tcp()
    }

    /// The peer's rank, if the link was made from a rank table.
    pub fn peer_rank(&self) -> Option<usize> {
        self.peer_rank
    }

    /// Its running totals. They count this end's transfers, and none of the peer's.
    pub fn counters(&self) -> Counters {
        self.queue().counters()
    }

    /// Fails if the link has. It does not wait for any transfer.
    pub fn check(&self) -> Result<()> {
        let outcome = self.queue().probe();
        outcome.inspect_err(|_| self.control().trace_end())
    }

    /// The peer's region of this name.
    pub fn remote_region(&self, name: &str) -> Result<RemoteRegion> {
        let range = self.peer.regions.get(name);
        let range =
            range.ok_or_else(|| unknown_name_error("region", name, self.peer.regions.keys()))?;
        Ok(self.remote(name, range))
    }

    /// All of the peer's regions, in order of their names.
    pub fn remote_regions(&self) -> impl Iterator<Item = RemoteRegion> {
        self.peer
            .regions
            .iter()
            .map(|(name, range)| self.remote(name, range))
    }

    /// The peer's cache of this name.
    pub fn remote_cache(&self, name: &str) -> Result<RemoteCache> {
        let layout = self.peer.caches.get(name);
        let layout =
            layout.ok_or_else(|| unknown_name_error("cache", name, self.peer.caches.keys()))?;
        Ok(RemoteCache::new(self.id, name, layout.clone()))
    }

    /// Copies any number of `extents` from `local`, which lies in a region of this link, to
    /// `remote`.
    ///
    /// It queues nothing unless every extent lies within both and no byte is written twice. It
    /// blocks only while the link's stream is full, up to the link's timeout for each batch that it
    /// waits for. The peer is not told: see [`notify`](Self::notify).
    ///
    /// # Errors
    /// - `InvalidInput`: an extent is out of bounds or overlaps another at the destination, `local`
    ///   is in no region of this link, or `remote` is from another link. The link stays usable.
    /// - `Unsupported`: the link's [`Path`] does not reach that host memory. The link stays usable.
    /// - Any other kind: the link has failed, now or earlier.
    #[doc(alias = "HcclBatchPut")]
    pub fn put(
        &self,
        local: &(impl AnyView + ?Sized),
        remote: &RemoteRegion,
        extents: impl IntoIterator<Item = Extent>,
    ) -> Result<Transfer> {
        self.move_bytes(Direction::Put, bytes_of(local), remote, extents.into_iter())
            .map_err(|error| self.fail_call("put", error))
    }

    /// Like [`put`](Self::put) the other way: it copies from `remote` to `local`.
    ///
    /// # Errors
    /// As for [`put`](Self::put).
    #[doc(alias = "HcclBatchGet")]
    pub fn get(
        &self,
        local: &mut (impl AnyViewMut + ?Sized),
        remote: &RemoteRegion,
        extents: impl IntoIterator<Item = Extent>,
    ) -> Result<Transfer> {
        self.move_bytes(Direction::Get, bytes_of(local), remote, extents.into_iter())
            .map_err(|error| self.fail_call("get", error))
    }

    /// Makes later transfers and notifications wait for `event`, of this device: behind the kernel
    /// that fills a layer, say. It does not block.
    ///
    /// If the work before the event fails, the link does, and sends nothing that came later.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.queue()
            .wait_event(event)
            .map_err(|error| self.fail_call("wait_event", error))
    }

    /// Sends the peer `bytes` once all transfers so far have landed, and never if one fails.
    ///
    /// It does not block. Notifications arrive in order. The peer may leave 32 MiB of them unread,
    /// each counted as 64 bytes more than it holds. Beyond that this fails with `NotReady`, which
    /// does the link no harm.
    ///
    /// # Errors
    /// - `InvalidInput`: `bytes` is longer than [`MAX_NOTIFICATION`](Self::MAX_NOTIFICATION).
    /// - `NotReady`: the peer has too much unread.
    /// - Any other kind: the link has failed.
    pub fn notify(&self, bytes: &[u8]) -> Result<()> {
        self.control()
            .notify(self.queue(), bytes)
            .map_err(|error| self.fail_call("notify", error))
    }

    /// Like [`notify`](Self::notify), but at once: it waits for no transfer, event or request, and
    /// may overtake earlier notifications. With a HIXL server, it blocks until that has acknowledged
    /// it, and any notification that was already on its way.
    ///
    /// # Errors
    /// As for [`notify`](Self::notify).
    pub fn notify_now(&self, bytes: &[u8]) -> Result<()> {
        let outbox = self.control().outbox();
        let sent = (outbox.prepare(bytes)).and_then(|it| outbox.send(self.queue(), &it));
        sent.map_err(|error| self.fail_call("notify_now", error))
    }

    /// The peer's next notification, if one has come. Those that came before the link failed are
    /// handed out before the failure.
    pub fn try_notification(&self) -> Result<Option<Vec<u8>>> {
        self.control()
            .recv(Deadline::after(Duration::ZERO))
            .map_err(|lost| self.cause(lost))
    }

    /// Blocks for the peer's next notification. A timeout does the link no harm.
    ///
    /// # Errors
    /// `Timeout` if none came. After the link has ended, its cause: `Disconnected` if the peer
    /// closed it or died.
    pub fn notification(&self, timeout: Duration) -> Result<Vec<u8>> {
        self.notification_or_timeout(self.control().recv(Deadline::after(timeout)), timeout)
    }

    /// Like [`notification`](Self::notification), on any executor. Dropping it loses nothing.
    pub async fn notification_async(&self, timeout: Duration) -> Result<Vec<u8>> {
        let deadline = Deadline::after(timeout);
        let received = future::poll_fn(|context| self.control().poll_recv(context, deadline));
        self.notification_or_timeout(received.await, timeout)
    }

    /// Restores the network port's mapping of `memory`, after an uncorrectable fault in it has been
    /// repaired. It works on a failed link too, for the sake of the device's other and later links.
    #[doc(alias = "HcclRemapRegistedMemory")]
    pub fn remap(&self, memory: &(impl AnyView + ?Sized)) -> Result<()> {
        let bytes = bytes_of(memory);
        let state = self.queue().state();
        let range = self.memory.local_range(&bytes);
        let host = range.map_err(|error| self.fail_call("remap", error))?.host;
        let device = state.device();
        let comm = self.queue().comm();
        device.hccl_call(state.timeout(), || {
            let mut comm = comm.raw();
            let mut mem = to_hccl_mem(&bytes, host);
            // SAFETY: each array holds one element, and the queue keeps the communicator.
            unsafe {
                call!(
                    device.api(),
                    HcclRemapRegistedMemory(&mut comm, &mut mem, 1, 1)
                )
            }
        })
    }

    /// Fails the link at both ends, from any thread that shares it. Its unfinished work is
    /// discarded, and every wait on it ends with `Poisoned`. It does not wait for the peer.
    ///
    /// Closing or dropping it then waits, up to the peer timeout, for the peer to stop as well.
    #[doc(alias = "aclrtStreamAbort")]
    pub fn abort(&self) {
        self.queue().ending.add_interest();
        self.queue().abort(Error::intended("the link was aborted"));
    }

    /// Closes the link, as dropping does, but returns a failure.
    ///
    /// It lets requests, queued transfers and notifications finish, and waits up to the peer
    /// timeout for the peer's. A link that has failed, as it does in a panic, waits for the peer
    /// only if it was aborted or had requests in flight.
    ///
    /// It succeeds only if the peer has said goodbye or has died, and so writes nothing more. A
    /// peer that is frozen or cut off still may: the error then says to call
    /// [`Region::deregister`](super::Region::deregister) before the memory is reused.
    ///
    /// # Errors
    /// The link's failure, if it has failed. `Timeout` if the peer's transfers did not finish in
    /// time.
    #[doc(alias = "HcclCommUnbindMem", alias = "HcclCommDestroy")]
    pub fn close(mut self) -> Result<()> {
        self.shut_down().map_err(Error::seen)
    }

    fn shut_down(&mut self) -> Result<()> {
        let (Some(control), Some(queue)) = (self.control.take(), self.queue.take()) else {
            return Ok(());
        };
        if thread::panicking() {
            queue.abort(Error::new(ErrorKind::Poisoned, "its thread panicked"));
        }
        let is_own_thread = control.is_own_thread();
        let close = move || {
            let closed = control.close();
            closed.and(Arc::into_inner(queue).map_or(Ok(()), Queue::release))
        };
        if !is_own_thread {
            return close();
        }
        // A waker has polled or dropped the task that owns the link.
        spawn_named("hccl-link-close", move || {
            log_failure("closing a link", quietly(close))
        })?;
        let message = "a waker cannot wait for its link to close, so that goes on in the \
                       background; use `close_async`";
        Err(Error::new(ErrorKind::NotReady, message))
    }

    pub(super) fn id(&self) -> LinkId {
        self.id
    }

    pub(super) fn memory(&self) -> &LinkMemory {
        &self.memory
    }

    pub(super) fn queue(&self) -> &Arc<Queue> {
        self.queue.as_ref().expect("the link is open")
    }

    /// Counts the error of the public method `call`, and adds that name to it.
    #[cold]
    pub(super) fn fail_call(&self, call: &'static str, error: Error) -> Error {
        self.queue().monitor.count_failed_call();
        error.in_call(call)
    }

    pub(super) fn control(&self) -> &Control {
        self.control.as_ref().expect("the link is open")
    }

    fn notification_or_timeout(
        &self,
        received: Result<Option<Vec<u8>>>,
        timeout: Duration,
    ) -> Result<Vec<u8>> {
        received.map_err(|lost| self.cause(lost))?.ok_or_else(|| {
            let peer = self.control().peer();
            let message = format!("no notification came from {peer} within {timeout:?}");
            Error::new(ErrorKind::Timeout, message)
        })
    }

    /// Why the link has ended. A failure of the queue comes first, because it also closes the
    /// control channel, and `lost` is then only its effect.
    fn cause(&self, lost: Error) -> Error {
        self.control().trace_end();
        self.queue().check().err().unwrap_or(lost).seen()
    }

    fn remote(&self, name: &str, range: &MemoryRange) -> RemoteRegion {
        RemoteRegion {
            link: self.id,
            name: name.into(),
            range: range.clone(),
        }
    }

    fn move_bytes(
        &self,
        direction: Direction,
        ours: Range<usize>,
        remote: &RemoteRegion,
        extents: impl Iterator<Item = Extent>,
    ) -> Result<Transfer> {
        self.with_plan(|plan| {
            self.plan_bytes(plan, direction, &ours, remote, extents)?;
            // SAFETY: each extent lies in regions of this link.
            unsafe { self.start(direction, plan.iter().copied()) }
        })
    }

    /// Fills `plan` with the merged `extents`, by their addresses. They lie in regions of this link.
    pub(super) fn plan_bytes(
        &self,
        plan: &mut Vec<Extent>,
        direction: Direction,
        ours: &Range<usize>,
        remote: &RemoteRegion,
        extents: impl Iterator<Item = Extent>,
    ) -> Result<()> {
        let theirs = &remote.range.bytes;
        self.require_own(remote.link, remote.name())?;
        self.memory.require_reachable(ours, theirs, remote.name())?;
        plan::collect_checked(plan, extents, ours.len(), (remote.name(), theirs.len()))?;
        plan::merge(plan, direction).map_err(|offset| {
            let end = direction.destination_name();
            Error::invalid(format!(
                "two extents write the {end} byte at offset {offset}"
            ))
        })?;
        for extent in plan {
            extent.local += ours.start;
            extent.remote += theirs.start;
        }
        Ok(())
    }

    /// Lends an empty list. No lock is held meanwhile, because the user's iterator may use the
    /// link.
    pub(super) fn with_plan<R>(&self, f: impl FnOnce(&mut Vec<Extent>) -> R) -> R {
        let mut plan = mem::take(&mut *self.plan.lock());
        plan.clear();
        let outcome = f(&mut plan);
        *self.plan.lock() = plan;
        outcome
    }

    /// # Safety
    /// As for [`Queue::submit`].
    pub(super) unsafe fn start(
        &self,
        direction: Direction,
        extents: impl Iterator<Item = Extent>,
    ) -> Result<Transfer> {
        // SAFETY: the caller vouches for the extents.
        let position = unsafe { self.queue().submit(direction, extents) }?;
        Ok(Transfer::new(self.queue(), position))
    }

    pub(super) fn require_own(&self, link: LinkId, name: &str) -> Result<()> {
        if link == self.id {
            Ok(())
        } else {
            Err(Error::invalid(format!(
                "the remote {name:?} came from another link, and a peer's addresses change when \
                 it restarts; ask this link for it"
            )))
        }
    }
}

pub(super) fn bytes_of(view: &(impl AnyView + ?Sized)) -> Range<usize> {
    let view = view.as_dyn();
    let start = view.as_raw().expose_provenance();
    start..start + view.byte_len()
}

fn unknown_name_error<'a>(
    kind: &str,
    name: &str,
    known: impl Iterator<Item = &'a String>,
) -> Error {
    let known: Vec<_> = known.take(16).collect();
    Error::invalid(format!(
        "the peer has no {kind} {name:?}; among its {kind}s are {known:?}"
    ))
}

impl Drop for Link {
    fn drop(&mut self) {
        match quietly(|| self.shut_down()) {
            Err(error) if error.is_seen() => tracing::debug!("dropping a link: {error}"),
            Err(error) => tracing::warn!("dropping a link: {error}"),
            Ok(()) => {}
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link")
            .field("device", &self.device())
            .field("peer", self.control().peer())
            .field("path", &self.memory.path)
            .field("failure", &quietly(|| self.queue().check().err()))
            .finish_non_exhaustive()
    }
}
