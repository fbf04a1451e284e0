//! Who owns an `LcalComm`, and when it is destroyed.
//!
//! The peers' kernels read a rank's staging buffer, and `LcclCommDestroy` frees that buffer without
//! waiting for them. So a communicator is destroyed only after every rank has finished its work.

use std::{
    mem::{self, ManuallyDrop},
    ptr,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use acl::internal::{
    CancelToken, FirstError, ThreadState, VendorComm, log_failure, prelude::*, spawn_named,
};
use hccl::{Device, Result, SharedBuffer, internal::HostGroup};
use parking_lot::Mutex;

use crate::raw::RawComm;

/// How long a drop waits for the other processes. After that, a background thread waits.
const DROP_TIMEOUT: Duration = Duration::from_secs(1);

/// A communicator that we made, even if its init failed. Dropping it destroys it.
pub(crate) struct OwnedComm {
    pub(crate) raw: RawComm,
    pub(crate) device: Device,
    pub(crate) timeout: Duration,
}

impl OwnedComm {
    fn destroy(&mut self) -> Result<()> {
        let null = RawComm::new(self.raw.library, ptr::null_mut());
        let raw = mem::replace(&mut self.raw, null);
        if raw.as_ptr().is_null() {
            return Ok(());
        }
        // SAFETY: no rank uses it any more. `self` now holds null, so it is destroyed only once.
        let destroy = move || unsafe { lcal!(raw.library, LcclCommDestroy(raw.as_ptr())) };
        self.device
            .detached("LcclCommDestroy", self.timeout, destroy)
    }
}

impl Drop for OwnedComm {
    fn drop(&mut self) {
        log_failure("destroying an LCCL communicator", self.destroy());
    }
}

/// The communicators of a group whose ranks are threads. Each rank holds an `Arc` of it, so the
/// last rank to finish destroys them all.
pub(crate) struct ThreadGroup {
    id: i64,
    comms: Mutex<Vec<OwnedComm>>,
    init_error: FirstError,
    /// Ends the other ranks' waits when one rank's init fails.
    cancel_init: CancelToken,
}

impl ThreadGroup {
    /// The group with this id. The first rank that asks creates it.
    pub(crate) fn with_id(id: i64) -> Arc<Self> {
        static GROUPS: Mutex<Vec<(i64, Weak<ThreadGroup>)>> = Mutex::new(Vec::new());
        let mut groups = GROUPS.lock();
        groups.retain(|(_, group)| group.strong_count() > 0);
        let known = groups.iter().find(|&&(other, _)| other == id);
        if let Some(group) = known.and_then(|(_, group)| group.upgrade()) {
            return group;
        }
        let group = Arc::new(Self {
            id,
            comms: Mutex::default(),
            init_error: FirstError::default(),
            cancel_init: CancelToken::default(),
        });
        groups.push((id, Arc::downgrade(&group)));
        group
    }

    /// The name by which LCCL's threads find each other. It must be new for each group, because
    /// LCCL keeps the entries of an old name, and would give them to the new group.
    pub(crate) fn uid(&self) -> String {
        format!("hccl-rs-{:016x}", self.id)
    }

    /// Runs one rank's `init`. If any rank's fails, the waits of all end with that error, where
    /// LCCL would wait ten minutes. It replaces the thread's cancel token, so use a new thread.
    pub(crate) fn run_init<R>(&self, init: impl FnOnce() -> Result<R>) -> Result<R> {
        ThreadState::current()
            .with_cancel_token(self.cancel_init.clone())
            .adopt()?;
        init().map_err(|error| {
            let first = self.init_error.set(&error);
            self.cancel_init.cancel(first);
            first.clone()
        })
    }

    pub(crate) fn add(&self, comm: OwnedComm) {
        self.comms.lock().push(comm);
    }
}

/// The host connections to the other ranks, when those are processes.
pub(crate) type Peers = Arc<Mutex<HostGroup>>;

/// Who destroys a communicator, and when.
pub(crate) enum Ownership {
    /// The ranks are threads, and the last one destroys the communicators of all.
    Thread(Arc<ThreadGroup>),
    /// The ranks are processes. Each destroys its own, after all have finished or died.
    Process(OwnedComm, Peers),
    /// Another library made it, and destroys it.
    Foreign { _owner: Box<dyn Send + Sync> },
}

/// How long a process waits for the others at teardown. A plain drop sets no mode, and waits for
/// [`DROP_TIMEOUT`].
#[derive(Clone, Copy)]
pub(crate) enum CloseMode {
    /// Its work has failed, so it does not wait.
    Failed,
    /// The program called `close`. It waits up to the timeout, and reports the missing ranks.
    Closed,
}

/// The part of an [`Lccl`](crate::Lccl) that streams and graphs keep alive.
pub(crate) struct LcclHandle {
    /// `None` after teardown.
    ownership: Option<Ownership>,
    /// The zeros that its queued work may read. `None` after teardown.
    zeros: Option<SharedBuffer<u8>>,
    pub(crate) close_mode: Arc<OnceLock<CloseMode>>,
}

impl LcclHandle {
    pub(crate) fn new(ownership: Ownership, zeros: SharedBuffer<u8>) -> Self {
        Self {
            ownership: Some(ownership),
            zeros: Some(zeros),
            close_mode: Arc::default(),
        }
    }

    /// Tells the other processes that this rank has finished, and destroys `owned` after they have.
    fn teardown_process(&self, mut owned: OwnedComm, peers: Peers) -> Result<()> {
        peers.lock().leave(owned.timeout);
        let close_mode = self.close_mode.get();
        let drained = peers.lock().wait_for_all(match close_mode {
            None => DROP_TIMEOUT.min(owned.timeout),
            Some(CloseMode::Failed) => Duration::ZERO,
            Some(CloseMode::Closed) => owned.timeout,
        });
        let Err(error) = drained else {
            return owned.destroy();
        };
        // Peers may still read its buffer, so it must leak if the thread cannot start.
        let owned = ManuallyDrop::new(owned);
        spawn_named("lccl-destroy", move || {
            if peers.lock().wait_for_all(Duration::MAX).is_ok() {
                drop(ManuallyDrop::into_inner(owned));
            }
        })?;
        match close_mode {
            Some(CloseMode::Closed) => Err(error.with_hint("close or drop it on every rank")),
            _ => Ok(()),
        }
    }
}

impl VendorComm for LcclHandle {
    /// LCCL has no such query. When a peer fails, its kernels keep waiting and report nothing.
    fn async_error(&self) -> Result<()> {
        Ok(())
    }

    fn destroy(&mut self) -> Result<()> {
        let _span = tracing::info_span!(target: "hccl::lccl", "destroy").entered();
        let _zeros = self.zeros.take();
        match self.ownership.take() {
            Some(Ownership::Thread(group)) => match Arc::into_inner(group) {
                Some(last) => last
                    .comms
                    .lock()
                    .iter_mut()
                    .try_for_each(OwnedComm::destroy),
                None => Ok(()),
            },
            Some(Ownership::Process(owned, peers)) => self.teardown_process(owned, peers),
            Some(Ownership::Foreign { .. }) | None => Ok(()),
        }
    }
}
