//! The life of an `LcalComm`. Peers read a rank's staging buffer, and `LcclCommDestroy` frees it
//! without asking them, so a handle is destroyed only once every rank has drained.

use std::{
    ffi::c_void,
    mem::{self, MaybeUninit},
    sync::{Arc, OnceLock, Weak},
    thread,
    time::Duration,
};

use acl::internal::{CancelToken, RawHandle, ThreadState, VendorComm, prelude::*};
use cann_sys::Api;
use hccl::{Device, Error, Result, Runtime, internal::HostGroup};
use parking_lot::Mutex;

/// How long a process that drops its end waits for the others, before it leaves that to a thread.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct Library {
    pub(crate) lcal: &'static Api,
    pub(crate) acl: &'static Api,
}

impl Library {
    pub(crate) fn get() -> Result<Self> {
        let runtime = Runtime::get()?;
        let unavailable = |error: Error| error.with_hint("HCCL works without it");
        Ok(Self {
            lcal: runtime.lcal_api().map_err(unavailable)?,
            acl: runtime.api(),
        })
    }
}

/// An `LcalComm`, which any thread may pass to LCCL.
#[derive(Clone, Copy)]
pub(crate) struct Raw {
    pub(crate) library: Library,
    handle: RawHandle,
}

impl Raw {
    pub(crate) fn new(library: Library, comm: *mut c_void) -> Self {
        let handle = RawHandle::new(comm);
        Self { library, handle }
    }

    #[inline]
    pub(crate) fn get(self) -> *mut c_void {
        self.handle.raw()
    }

    /// Lends `method` an `Lcal::Lccl`, which lives for one call, as in the vendor's own C API.
    ///
    /// # Safety
    /// The communicator must be valid.
    #[inline]
    pub(crate) unsafe fn with_object<R>(
        self,
        method: impl FnOnce(*const c_void) -> Result<R>,
    ) -> Result<R> {
        // The class has 16 bytes. The rest is room for a release that adds fields.
        let mut object = MaybeUninit::<[u128; 16]>::uninit();
        let this = object.as_mut_ptr().cast();
        // SAFETY: `this` is large and aligned enough, and the caller vouches for the communicator.
        unsafe { symbol!(self.library, LcclConstruct)?(this, self.get()) };
        let outcome = method(this);
        if let Some(destruct) = self.library.lcal.LcclDestruct {
            // SAFETY: the object was constructed, and with a communicator it leaves that alone.
            unsafe { destruct(this) };
        }
        outcome
    }
}

/// A communicator that we made, whole or not. Dropping it destroys it.
pub(crate) struct Owned {
    pub(crate) raw: Raw,
    pub(crate) device: Device,
    pub(crate) timeout: Duration,
}

impl Owned {
    fn destroy(&mut self) -> Result<()> {
        let raw = self.raw;
        self.raw.handle = RawHandle::new(std::ptr::null_mut());
        if raw.get().is_null() {
            return Ok(());
        }
        // SAFETY: no rank uses it any more, and its address has just been given up.
        let destroy = move || unsafe { lcal!(raw.library, LcclCommDestroy(raw.get())) };
        self.device
            .detached("LcclCommDestroy", self.timeout, destroy)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Err(error) = self.destroy() {
            tracing::warn!("destroying an LCCL communicator: {error}");
        }
    }
}

/// The communicators of a group of threads. They go together, with the last rank's share.
pub(crate) struct Team {
    id: i64,
    members: Mutex<Vec<Owned>>,
    /// The first init that failed, and the group that it interrupts.
    failure: (OnceLock<Error>, CancelToken),
}

impl Team {
    /// A share in the team `id`.
    pub(crate) fn of(id: i64) -> Arc<Self> {
        static TEAMS: Mutex<Vec<(i64, Weak<Team>)>> = Mutex::new(Vec::new());
        let mut teams = TEAMS.lock();
        teams.retain(|(_, team)| team.strong_count() > 0);
        let known = teams.iter().find(|&&(other, _)| other == id);
        known
            .and_then(|(_, team)| team.upgrade())
            .unwrap_or_else(|| {
                let members = Mutex::default();
                let team = Arc::new(Self {
                    id,
                    members,
                    failure: Default::default(),
                });
                teams.push((id, Arc::downgrade(&team)));
                team
            })
    }

    /// LCCL never forgets a uid, so each must be new.
    pub(crate) fn uid(&self) -> String {
        format!("hccl-rs-{:016x}", self.id)
    }

    /// Runs `init`, whose waits end when another rank's fails: LCCL would have this one wait ten
    /// minutes for it. The calling thread must be new.
    pub(crate) fn fail_together<R>(&self, init: impl FnOnce() -> Result<R>) -> Result<R> {
        let (first, group) = &self.failure;
        ThreadState::current()
            .with_cancel_token(group.clone())
            .adopt()?;
        init().map_err(|error| {
            let first = first.get_or_init(|| error);
            group.cancel(first);
            first.clone()
        })
    }

    pub(crate) fn add(&self, member: Owned) {
        self.members.lock().push(member);
    }
}

pub(crate) type Peers = Arc<Mutex<HostGroup>>;

/// Who destroys a communicator, and when.
pub(crate) enum Tenure {
    Thread(Arc<Team>),
    Process(Owned, Peers),
    Foreign { _owner: Box<dyn Send + Sync> },
}

/// How a process takes its leave, if not by a plain drop.
#[derive(Clone, Copy)]
pub(crate) enum Parting {
    /// It waits for nobody.
    Failed,
    /// It waits up to the deadline, and reports who is missing.
    Closed,
}

pub(crate) struct Handle {
    tenure: Option<Tenure>,
    pub(crate) parting: Arc<OnceLock<Parting>>,
}

impl Handle {
    pub(crate) fn new(tenure: Tenure) -> Self {
        Self {
            tenure: Some(tenure),
            parting: Arc::default(),
        }
    }

    fn part(&self, mut owned: Owned, peers: Peers) -> Result<()> {
        peers.lock().leave(owned.timeout);
        let parting = self.parting.get();
        let drained = peers.lock().wait_for_all(match parting {
            None => GRACE.min(owned.timeout),
            Some(Parting::Failed) => Duration::ZERO,
            Some(Parting::Closed) => owned.timeout,
        });
        let Err(error) = drained else {
            return owned.destroy();
        };
        // It must leak, not be destroyed, if the thread cannot start.
        let owned = mem::ManuallyDrop::new(owned);
        let outlast = move || {
            if peers.lock().wait_for_all(Duration::MAX).is_ok() {
                drop(mem::ManuallyDrop::into_inner(owned));
            }
        };
        thread::Builder::new()
            .name("lccl-destroy".into())
            .spawn(outlast)
            .map_err(|error| Error::io("starting a thread", error))?;
        match parting {
            Some(Parting::Closed) => Err(error.with_hint("close or drop it on every rank")),
            _ => Ok(()),
        }
    }
}

impl VendorComm for Handle {
    /// LCCL has no such query. Its kernels do not fail: they wait.
    fn async_error(&self) -> Result<()> {
        Ok(())
    }

    fn destroy(&mut self) -> Result<()> {
        let _span = tracing::info_span!("destroy").entered();
        match self.tenure.take() {
            Some(Tenure::Thread(team)) => Arc::into_inner(team).map_or(Ok(()), |team| {
                team.members
                    .into_inner()
                    .iter_mut()
                    .try_for_each(Owned::destroy)
            }),
            Some(Tenure::Process(owned, peers)) => self.part(owned, peers),
            Some(Tenure::Foreign { .. }) | None => Ok(()),
        }
    }
}
