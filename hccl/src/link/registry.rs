//! The process's record of registered memory, and of the links that have it bound.
//!
//! HCCL returns the same handle when a range is registered twice, and the first deregistration ends
//! both. So the reference count is kept here.

use std::{
    collections::BTreeMap,
    fmt,
    ops::Range,
    ptr,
    sync::{Arc, Weak},
};

use acl::{
    Device, call,
    internal::{HOST_PAGE, RawHandle, prelude::*, quietly},
};
use cann_sys::{HcclMem, HcclMemType};
use parking_lot::Mutex;

use super::{buffers::Buffer, queue::Queue, raw, support};
use crate::{Error, ErrorKind, Result};

/// HCCS maps device memory by huge pages.
const HUGE_PAGE: usize = 2 << 20;

/// By device and first address. Entries come and go only within [`raw::with_global_lock`].
static REGISTRY: Mutex<BTreeMap<(usize, usize), Entry>> = Mutex::new(BTreeMap::new());

struct Entry {
    registration: Arc<Registration>,
    users: usize,
}

/// A named range of addresses.
#[derive(Clone)]
pub(super) struct Memory {
    pub(super) name: String,
    pub(super) device: Device,
    pub(super) bytes: Range<usize>,
    pub(super) host: bool,
}

impl Memory {
    fn key(&self) -> (usize, usize) {
        (self.device.logical_id().0, self.bytes.start)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Range { start, end } = self.bytes;
        write!(f, "{:?} ({start:#x}..{end:#x})", self.name)
    }
}

/// One call of `HcclRegisterGlobalMem`. It keeps the memory.
pub(super) struct Registration {
    /// As it was first registered.
    pub(super) memory: Memory,
    pub(super) handle: RawHandle,
    links: Mutex<Links>,
    pub(super) buffer: Buffer,
}

#[derive(Default)]
struct Links {
    /// Each communicator that has it bound, with its link once that has connected.
    bound: Vec<(RawHandle, Option<Weak<Queue>>)>,
    /// Whether the program has asked to deregister it.
    is_revoked: bool,
    /// Whether it has asked while a link was connecting. No other may then start to, or a series of
    /// callers that stall could put it off for ever.
    takes_no_links: bool,
    is_deregistered: bool,
    /// What to call once it is.
    waiting: Vec<Box<dyn FnOnce() + Send>>,
}

/// What a call under the global lock returns, so that it is dropped after that lock is released,
/// also if its caller has timed out. Those who wait run the program's wakers, and these may drop a
/// region, which takes the lock. Nor should the memory be freed under it.
struct AfterUnlock(Arc<Registration>);

impl Drop for AfterUnlock {
    fn drop(&mut self) {
        let mut links = self.0.links.lock();
        if links.is_deregistered {
            let waiting = std::mem::take(&mut links.waiting);
            drop(links);
            waiting.into_iter().for_each(|call| call());
        }
    }
}

/// The vendor's description of `bytes`.
pub(super) fn to_hccl_mem(bytes: &Range<usize>, host: bool) -> HcclMem {
    HcclMem {
        type_: if host {
            HcclMemType::HCCL_MEM_TYPE_HOST
        } else {
            HcclMemType::HCCL_MEM_TYPE_DEVICE
        },
        addr: ptr::with_exposed_provenance_mut(bytes.start),
        size: bytes.len() as u64,
    }
}

/// Counts one more user of `memory`, and registers it for the first. Call it within
/// [`raw::with_global_lock`].
pub(super) fn acquire(memory: &Memory, buffer: Buffer) -> Result<Arc<Registration>> {
    if memory.bytes.is_empty() {
        return Err(Error::invalid(format!("the region {memory} is empty")));
    }
    let mut registry = REGISTRY.lock();
    let (device, start) = memory.key();
    let below = registry.range_mut((device, 0)..(device, memory.bytes.end));
    if let Some(entry) = below.map(|(_, entry)| entry).next_back() {
        let other = &entry.registration.memory;
        if other.bytes == memory.bytes {
            if entry.registration.links.lock().is_revoked {
                let message =
                    format!("{other} is still being deregistered; call that until it succeeds");
                return Err(Error::new(ErrorKind::NotReady, message));
            }
            entry.users += 1;
            return Ok(entry.registration.clone());
        }
        if other.bytes.end > start {
            return Err(Error::invalid(format!(
                "the region {memory} overlaps the registered region {other}; register the whole \
                 allocation once, and transfer views of it"
            )));
        }
    }
    require_aligned(memory)?;
    let mem = to_hccl_mem(&memory.bytes, memory.host);
    let mut handle = ptr::null_mut();
    // SAFETY: both pointers are valid, and the entry keeps the memory for as long as the handle.
    let registered = unsafe {
        call!(
            memory.device.api(),
            HcclRegisterGlobalMem(&mem, &mut handle)
        )
    };
    registered.map_err(|error| match error.kind() {
        ErrorKind::Unavailable => {
            let (count, scope) = if support::is_per_process() {
                (registry.len(), "process")
            } else {
                (
                    registry.range((device, 0)..(device + 1, 0)).count(),
                    "device",
                )
            };
            error.with_hint(format!(
                "{memory} would be region {} of this {scope}, and CANN limits their number (8.5 \
                 to 256); register one buffer from `Device::alloc_aligned`, and cut the tensors \
                 from it",
                count + 1
            ))
        }
        _ => error,
    })?;
    let registration = Arc::new(Registration {
        memory: memory.clone(),
        handle: RawHandle::new(handle),
        links: Mutex::default(),
        buffer,
    });
    let entry = Entry {
        registration: registration.clone(),
        users: 1,
    };
    registry.insert(memory.key(), entry);
    Ok(registration)
}

/// HCCL would notice only while a link connects. The rule for host memory is that of the largest
/// page, so that a program which works on one host works on all.
fn require_aligned(memory: &Memory) -> Result<()> {
    let (alignment, size, kind, allocator) = if memory.host {
        (HOST_PAGE, "64 KiB", "host", "alloc_shared_host")
    } else {
        (HUGE_PAGE, "2 MiB", "device", "alloc_aligned")
    };
    if memory.bytes.start.is_multiple_of(alignment) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the region {memory} does not start on a {size} boundary, as {kind} memory must; register \
         all of a buffer from `Device::{allocator}`, and transfer views of it. From another \
         allocator, take {size} more than you need, and slice from the boundary"
    )))
}

/// Counts one more user of the registration that has all of `bytes`.
pub(super) fn acquire_containing(
    device: Device,
    bytes: &Range<usize>,
) -> Option<Arc<Registration>> {
    let mut registry = REGISTRY.lock();
    let index = device.logical_id().0;
    let (_, entry) = registry
        .range_mut((index, 0)..=(index, bytes.start))
        .next_back()?;
    (bytes.end <= entry.registration.memory.bytes.end).then(|| {
        entry.users += 1;
        entry.registration.clone()
    })
}

impl Registration {
    /// Its entry, unless it has been deregistered.
    fn entry<'a>(
        &self,
        registry: &'a mut BTreeMap<(usize, usize), Entry>,
    ) -> Option<&'a mut Entry> {
        let entry = registry.get_mut(&self.memory.key())?;
        ptr::eq(&*entry.registration, self).then_some(entry)
    }

    /// Counts one user less, and deregisters after the last.
    pub(super) fn release(self: &Arc<Self>) -> Result<()> {
        match self.entry(&mut REGISTRY.lock()) {
            None => return Ok(()),
            Some(Entry {
                users: users @ 2.., ..
            }) => {
                *users -= 1;
                return Ok(());
            }
            Some(_) => {}
        }
        self.with_global_lock(|this| {
            let mut registry = REGISTRY.lock();
            match this.entry(&mut registry) {
                Some(entry) => entry.users -= 1,
                None => return Ok(()),
            }
            this.deregister_if(&mut registry, |entry| entry.users == 0)
        })
    }

    fn with_global_lock(
        self: &Arc<Self>,
        f: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let this = AfterUnlock(self.clone());
        let run = move || Ok((f(&this.0), this));
        raw::with_global_lock(self.memory.device, "HcclDeregisterGlobalMem", run)?.0
    }

    fn deregister_if(
        &self,
        registry: &mut BTreeMap<(usize, usize), Entry>,
        is_due: impl FnOnce(&Entry) -> bool,
    ) -> Result<()> {
        if self.entry(registry).is_some_and(|entry| is_due(entry)) {
            // SAFETY: the handle has an entry, so it is registered.
            unsafe {
                call!(
                    self.memory.device.api(),
                    HcclDeregisterGlobalMem(self.handle.raw())
                )
            }?;
            registry.remove(&self.memory.key());
            self.links.lock().is_deregistered = true;
        }
        Ok(())
    }

    /// Calls `call` once it has been deregistered. No lock is held then.
    pub(super) fn when_deregistered(&self, call: Box<dyn FnOnce() + Send>) {
        let mut links = self.links.lock();
        if !links.is_deregistered {
            return links.waiting.push(call);
        }
        drop(links);
        call();
    }

    /// Fails if the program has deregistered it.
    pub(super) fn check(&self) -> Result<()> {
        self.require_not_revoked(&self.links.lock())
    }

    fn require_not_revoked(&self, links: &Links) -> Result<()> {
        if links.is_revoked {
            return Err(Error::invalid(format!(
                "the region {} has been deregistered; register it again, and make new caches and \
                 builders from that",
                self.memory
            )));
        }
        Ok(())
    }

    /// Binds it to `comm`. Call it within [`raw::with_global_lock`].
    ///
    /// # Safety
    /// `comm` must be live, and stay so until [`unbind`](Self::unbind) has succeeded.
    pub(super) unsafe fn bind(&self, comm: RawHandle) -> Result<()> {
        let mut links = self.links.lock();
        self.require_not_revoked(&links)?;
        if links.takes_no_links {
            let message = format!(
                "the region {} is being deregistered, and takes no new link",
                self.memory
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        let api = self.memory.device.api();
        // SAFETY: the caller vouches for `comm`, and a registration is live until it is revoked.
        unsafe { call!(api, HcclCommBindMem(comm.raw(), self.handle.raw())) }?;
        links.bound.push((comm, None));
        Ok(())
    }

    /// Unbinds it from `comm`, unless that has been done. Call it within [`raw::with_global_lock`],
    /// when `comm` runs no more work.
    pub(super) fn unbind(&self, comm: RawHandle) -> Result<()> {
        let mut links = self.links.lock();
        if let Some(index) = links.bound.iter().position(|(bound, _)| *bound == comm) {
            let api = self.memory.device.api();
            // SAFETY: both handles are live for as long as they are bound.
            unsafe { call!(api, HcclCommUnbindMem(comm.raw(), self.handle.raw())) }?;
            links.bound.swap_remove(index);
        }
        Ok(())
    }

    /// Notes that `comm` has connected, and has become `link`.
    pub(super) fn attach(&self, comm: RawHandle, link: &Arc<Queue>) {
        for (_, known) in self.links.lock().bound.iter_mut().filter(|it| it.0 == comm) {
            *known = Some(Arc::downgrade(link));
        }
    }

    /// Notes that `comm` has connected, and that this end will queue no work on it.
    pub(super) fn attach_without_queue(&self, comm: RawHandle) {
        for (_, known) in self.links.lock().bound.iter_mut().filter(|it| it.0 == comm) {
            *known = Some(Weak::new());
        }
    }

    /// Ends all its links, and deregisters it whoever still holds it.
    pub(super) fn revoke(self: &Arc<Self>) -> Result<()> {
        let mut links = self.links.lock();
        let bound = links.bound.clone();
        if bound.iter().any(|(_, link)| link.is_none()) {
            links.takes_no_links = true;
            let message = format!(
                "a link that is still connecting has {} bound, and HCCL cannot interrupt that; \
                 call again once it has connected or timed out",
                self.memory
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        links.is_revoked = true;
        drop(links);
        let cause = Error::intended(format!("its region {} was deregistered", self.memory));
        let queues: Vec<_> = bound
            .iter()
            .filter_map(|(_, link)| link.as_ref()?.upgrade())
            .collect();
        // Aborted work takes a while to stop. Aborting all links first overlaps those waits.
        quietly(|| {
            for queue in &queues {
                queue.abort(cause.clone());
            }
            queues
                .iter()
                .try_for_each(|queue| queue.stop(cause.clone()))
        })?;
        self.with_global_lock(move |this| {
            bound.iter().try_for_each(|(comm, _)| this.unbind(*comm))?;
            this.deregister_if(&mut REGISTRY.lock(), |_| true)
        })
    }
}
