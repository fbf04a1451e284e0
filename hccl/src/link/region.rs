//! Registered memory, and the process's record of it.
//!
//! HCCL hands out one handle for an identical range without counting it, so the count is kept here.

use std::{collections::BTreeMap, fmt, ops::Range, ptr, sync::Arc};

use acl::{Device, ElementOrDyn, SharedBuffer, SharedHostBuffer, call};
use cann_sys::{HcclMem, HcclMemType};
use parking_lot::Mutex;

use super::raw::{self, Handle};
use crate::{Error, ErrorKind, Result};

/// HCCS maps device memory by huge pages.
const ALIGNMENT: usize = 2 << 20;
const MAX_NAME: usize = 256;

/// By device and first address. Entries come and go only within [`raw::exclusively`].
static REGISTRY: Mutex<BTreeMap<(usize, usize), Entry>> = Mutex::new(BTreeMap::new());

struct Entry {
    /// As it was first registered.
    memory: Memory,
    handle: Handle,
    holders: usize,
    _buffer: Box<dyn Send + Sync>,
}

/// A named range of addresses.
#[derive(Clone)]
struct Memory {
    name: String,
    device: Device,
    bytes: Range<usize>,
    host: bool,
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

/// Memory that is registered for one-sided transfer, under the name by which peers know it.
///
/// The buffer stays usable in kernels and collectives. Register one large buffer and cut tensors
/// from it: any view within a region can be transferred, and CANN 8.5 allows only 256 regions.
///
/// Clones, links and caches share the registration, which keeps the memory. It ends with the last.
#[doc(alias = "HcclDeregisterGlobalMem")]
#[derive(Clone)]
pub struct Region(Arc<Holder>);

struct Holder {
    memory: Memory,
    handle: Handle,
}

impl Region {
    /// Registers device memory that starts on a 2 MiB boundary, as that of
    /// [`Device::alloc_aligned`] does.
    ///
    /// Registering the same range again, under any name, shares the first registration. A range that
    /// overlaps another in any other way is refused.
    #[doc(alias = "HcclRegisterGlobalMem")]
    pub fn register<T: ElementOrDyn>(name: &str, buffer: &SharedBuffer<T>) -> Result<Self> {
        let start = buffer.as_raw().expose_provenance();
        let memory = Memory {
            name: name.into(),
            device: buffer.device(),
            bytes: start..start + buffer.byte_len(),
            host: false,
        };
        Self::new(memory, Box::new(buffer.clone().into_dyn()))
    }

    /// Registers pinned host memory, for links of the device that allocated it.
    ///
    /// A peer reaches it only over [`Path::Roce`](super::Path::Roce).
    pub fn register_host<T: ElementOrDyn>(
        name: &str,
        buffer: &SharedHostBuffer<T>,
    ) -> Result<Self> {
        let start = buffer.as_raw().expose_provenance();
        let memory = Memory {
            name: name.into(),
            device: buffer.device(),
            bytes: start..start + buffer.byte_len(),
            host: true,
        };
        Self::new(memory, Box::new(buffer.clone().into_dyn()))
    }

    fn new(memory: Memory, buffer: Box<dyn Send + Sync>) -> Result<Self> {
        let device = memory.device;
        raw::require_support(device)?;
        check_name(&memory.name)?;
        raw::exclusively(device, "HcclRegisterGlobalMem", move || {
            let handle = enter(&memory, buffer).map_err(|error| error.in_call("register"))?;
            Ok(Self(Arc::new(Holder { memory, handle })))
        })
    }

    /// The region that holds all of `bytes`, under its first name.
    pub(super) fn holding(device: Device, bytes: &Range<usize>) -> Option<Self> {
        let mut registry = REGISTRY.lock();
        let index = device.logical_id().0;
        let (_, entry) = (registry.range_mut((index, 0)..=(index, bytes.start))).next_back()?;
        (bytes.end <= entry.memory.bytes.end).then(|| {
            entry.holders += 1;
            Self(Arc::new(Holder {
                memory: entry.memory.clone(),
                handle: entry.handle,
            }))
        })
    }

    /// The name by which peers know it.
    pub fn name(&self) -> &str {
        &self.0.memory.name
    }

    /// The number of bytes.
    pub fn byte_len(&self) -> usize {
        self.0.memory.bytes.len()
    }

    /// The device whose links can use it.
    pub fn device(&self) -> Device {
        self.0.memory.device
    }

    /// Whether it is host memory.
    pub fn is_host(&self) -> bool {
        self.0.memory.host
    }

    pub(super) fn bytes(&self) -> &Range<usize> {
        &self.0.memory.bytes
    }

    pub(super) fn handle(&self) -> Handle {
        self.0.handle
    }

    pub(super) fn describe(&self) -> impl fmt::Display {
        &self.0.memory
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({})", self.0.memory)
    }
}

pub(super) fn check_name(name: &str) -> Result<()> {
    match name.len() {
        1..=MAX_NAME => Ok(()),
        len => Err(Error::invalid(format!(
            "a name of {len} bytes is not allowed; give one of 1 to {MAX_NAME}"
        ))),
    }
}

/// The vendor's description of `bytes`.
pub(super) fn hccl_mem(bytes: &Range<usize>, host: bool) -> HcclMem {
    HcclMem {
        type_: match host {
            true => HcclMemType::HCCL_MEM_TYPE_HOST,
            false => HcclMemType::HCCL_MEM_TYPE_DEVICE,
        },
        addr: ptr::with_exposed_provenance_mut(bytes.start),
        size: bytes.len() as u64,
    }
}

/// Counts one more holder of `memory`, and registers it for the first.
fn enter(memory: &Memory, buffer: Box<dyn Send + Sync>) -> Result<Handle> {
    if memory.bytes.is_empty() {
        return Err(Error::invalid(format!("the region {memory} is empty")));
    }
    let mut registry = REGISTRY.lock();
    let (device, start) = memory.key();
    let below = registry.range_mut((device, 0)..(device, memory.bytes.end));
    match below.map(|(_, entry)| entry).next_back() {
        Some(entry) if entry.memory.bytes == memory.bytes => {
            entry.holders += 1;
            return Ok(entry.handle);
        }
        Some(entry) if entry.memory.bytes.end > start => {
            return Err(Error::invalid(format!(
                "the region {memory} overlaps the registered region {}; register the whole \
                 allocation once, and transfer views of it",
                entry.memory
            )));
        }
        _ => {}
    }
    if !memory.host && !start.is_multiple_of(ALIGNMENT) {
        return Err(Error::invalid(format!(
            "the region {memory} does not start on a 2 MiB boundary, as device memory must; \
             register all of a buffer from `Device::alloc_aligned`, and transfer views of it"
        )));
    }
    let (mem, mut handle) = (hccl_mem(&memory.bytes, memory.host), ptr::null_mut());
    // SAFETY: both pointers are valid, and the entry keeps the memory for as long as the handle.
    let registered = unsafe {
        call!(
            memory.device.api(),
            HcclRegisterGlobalMem(&mem, &mut handle)
        )
    };
    registered.map_err(|error| match error.kind() {
        ErrorKind::Unavailable => error.with_hint(format!(
            "{memory} would be region {} of this device, and CANN limits their number (8.5 to \
             256); register one buffer from `Device::alloc_aligned`, and cut the tensors from it",
            registry.range((device, 0)..(device + 1, 0)).count() + 1
        )),
        _ => error,
    })?;
    let entry = Entry {
        memory: memory.clone(),
        handle: Handle::new(handle),
        holders: 1,
        _buffer: buffer,
    };
    Ok(registry.entry(memory.key()).or_insert(entry).handle)
}

/// Counts one holder less, and deregisters after the last. The entry is returned so that its buffer
/// is freed outside the locks.
fn leave(device: Device, key: (usize, usize)) -> Result<Option<Entry>> {
    let mut registry = REGISTRY.lock();
    let Some(entry) = registry.get_mut(&key) else {
        return Ok(None);
    };
    entry.holders -= 1;
    if entry.holders > 0 {
        return Ok(None);
    }
    // SAFETY: the handle is registered. A communicator that has it bound is one of its holders.
    unsafe { call!(device.api(), HcclDeregisterGlobalMem(entry.handle.raw())) }?;
    Ok(registry.remove(&key))
}

impl Drop for Holder {
    fn drop(&mut self) {
        let (device, key) = (self.memory.device, self.memory.key());
        if let Some(entry) = REGISTRY.lock().get_mut(&key)
            && entry.holders > 1
        {
            entry.holders -= 1;
            return;
        }
        let leave = move || leave(device, key);
        match raw::exclusively(device, "HcclDeregisterGlobalMem", leave) {
            Err(error) if error.kind() != ErrorKind::Poisoned => {
                tracing::warn!("the region {} may be leaked: {error}", self.memory);
            }
            _ => {}
        }
    }
}
