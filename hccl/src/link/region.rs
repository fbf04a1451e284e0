//! Registered memory.

use std::{fmt, ops::Range, sync::Arc};

use acl::{
    Device, ElementOrDyn, Operand, SharedBuffer, SharedHostBuffer,
    internal::{RawHandle, prelude::*},
};

use super::{
    buffers::Buffer,
    raw,
    registry::{self, Memory, Registration},
    support,
};
use crate::{Error, ErrorKind, Result};

const MAX_NAME: usize = 256;

/// Memory that is registered for one-sided transfer, under the name by which peers know it.
///
/// The buffer stays usable in kernels and collectives. Register one large buffer and cut tensors
/// from it: any view within a region can be transferred, and CANN 8.5 allows a process only 256
/// regions.
///
/// Clones, links and caches share the registration, which keeps the memory. It ends with the last.
#[derive(Clone)]
pub struct Region(Arc<RegionInner>);

struct RegionInner {
    memory: Memory,
    registration: Arc<Registration>,
}

impl Region {
    /// Registers device memory that starts on a 2 MiB boundary, as that of
    /// [`Device::alloc_aligned`] does.
    ///
    /// Registering the same range again, under any name, shares the first registration. A range
    /// that overlaps another in any other way is refused.
    ///
    /// # Errors
    /// - `InvalidInput`: the buffer is empty, pooled, misaligned or overlaps another region, or the
    ///   name is not 1 to 256 bytes long.
    /// - `Unavailable`: CANN's limit on the number of regions is reached.
    /// - `Unsupported`: this release or chip has no one-sided transfer.
    #[doc(alias = "HcclRegisterGlobalMem")]
    pub fn register<T: ElementOrDyn>(name: &str, buffer: &SharedBuffer<T>) -> Result<Self> {
        let access = Operand::input(buffer).access();
        if access.is_some_and(|(span, ..)| span.is_pooled()) {
            let error = Error::invalid(
                "a buffer from `Stream::alloc` cannot be registered, since other buffers share \
                 its pages; use `Device::alloc_aligned`",
            );
            return Err(error.in_call("register"));
        }
        let start = buffer.as_raw().expose_provenance();
        let memory = Memory {
            name: name.into(),
            device: buffer.device(),
            bytes: start..start + buffer.byte_len(),
            host: false,
        };
        Self::new(memory, Buffer::Device(buffer.clone().into_dyn()))
    }

    /// Registers pinned host memory, for links of the device that allocated it. It must start on a
    /// 64 KiB boundary, as that of [`Device::alloc_shared_host`] does.
    ///
    /// A peer reaches it only over [`Path::Roce`](super::Path::Roce).
    ///
    /// # Errors
    /// As for [`register`](Self::register).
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
        Self::new(memory, Buffer::Host(buffer.clone().into_dyn()))
    }

    fn new(memory: Memory, buffer: Buffer) -> Result<Self> {
        let device = memory.device;
        support::require_one_sided(device)?;
        check_name(&memory.name)?;
        raw::with_global_lock(device, "HcclRegisterGlobalMem", move || {
            let registration =
                registry::acquire(&memory, buffer).map_err(|error| error.in_call("register"))?;
            Ok(Self(Arc::new(RegionInner {
                memory,
                registration,
            })))
        })
    }

    /// Ends the registration now, whoever else holds it. After success no peer can reach the
    /// memory, not even one that was frozen in the middle of a transfer, so this is the fence to
    /// call before reusing memory of a link whose [`close`](super::Link::close) has failed.
    ///
    /// **It ends every link that has the region.** The buffer stays as it is: register it again,
    /// and connect anew. It fails with `NotReady` while such a link is still connecting. The region
    /// takes no new link from then on, so a call succeeds once that one has connected or timed out.
    #[doc(alias = "HcclDeregisterGlobalMem", alias = "fence")]
    pub fn deregister(&self) -> Result<()> {
        let revoked = self.0.registration.revoke();
        revoked.map_err(|error| error.in_call("deregister"))
    }

    /// The region that holds all of `bytes`, under its first name.
    pub(super) fn containing(device: Device, bytes: &Range<usize>) -> Option<Self> {
        let registration = registry::acquire_containing(device, bytes)?;
        let memory = registration.memory.clone();
        Some(Self(Arc::new(RegionInner {
            memory,
            registration,
        })))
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

    pub(super) fn handle(&self) -> RawHandle {
        self.0.registration.handle
    }

    pub(super) fn registration(&self) -> &Arc<Registration> {
        &self.0.registration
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

impl Drop for RegionInner {
    fn drop(&mut self) {
        match self.registration.release() {
            Err(error) if error.kind() != ErrorKind::Poisoned => {
                tracing::warn!("the region {} may be leaked: {error}", self.memory);
            }
            _ => {}
        }
    }
}
