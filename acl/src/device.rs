//! Devices, and selecting one on the calling thread.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ptr,
    time::Duration,
};

use cann_sys::{Api, aclrtMemAttr};

use crate::{
    Chip, Error, ErrorKind, LogicalId, PhysicalId, Result, Runtime,
    capture::Captures,
    context::Contexts,
    default_timeout::DefaultTimeout,
    hccl_threads::Threads,
    internal::prelude::*,
    member::Members,
    poller::Poller,
    pool::DevicePool,
    stream::{Peers, Releaser, Seeds, Streams},
    visible::with_visible_devices,
};

pub(crate) struct DeviceState {
    api: &'static Api,
    index: usize,
    timeout: &'static DefaultTimeout,
    pub(crate) contexts: Contexts,
    pub(crate) poller: Poller,
    pub(crate) pool: DevicePool,
    pub(crate) releaser: Releaser,
    pub(crate) seeds: Seeds,
    pub(crate) peers: Peers,
    pub(crate) threads: Threads,
    pub(crate) streams: Streams,
    pub(crate) captures: Captures,
    pub(crate) members: Members,
}

impl DeviceState {
    pub(crate) fn new(api: &'static Api, index: usize, timeout: &'static DefaultTimeout) -> Self {
        Self {
            api,
            index,
            timeout,
            contexts: Contexts::default(),
            poller: Poller::default(),
            pool: DevicePool::default(),
            releaser: Releaser::default(),
            seeds: Seeds::default(),
            peers: Peers::default(),
            threads: Threads::default(),
            streams: Streams::default(),
            captures: Captures::default(),
            members: Members::default(),
        }
    }
}

/// One NPU.
///
/// A device is opened when it is first used, and is never reset. Everything made on it selects it
/// for each call, on any thread, and then puts back the thread's own context if it had one.
#[derive(Clone, Copy)]
pub struct Device(pub(crate) &'static DeviceState);

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// What is not allocated.
    pub free: usize,
    /// All that applications can use.
    pub total: usize,
}

impl Device {
    /// The device with this logical index.
    ///
    /// # Errors
    /// `InvalidInput` if the process sees no such device, or the error of [`Runtime::get`].
    #[doc(alias = "aclrtSetDevice")]
    pub fn new(index: usize) -> Result<Self> {
        let devices = Runtime::get()?.device_states()?;
        devices.get(index).map(Self).ok_or_else(|| {
            with_visible_devices(Error::invalid(format!(
                "there is no device {index}: this process sees {}, numbered from 0; check \
                 ASCEND_RT_VISIBLE_DEVICES, or HCCL_MOCK_DEVICES on the mock",
                devices.len()
            )))
        })
    }

    /// Every device that this process can see.
    pub fn all() -> Result<Vec<Self>> {
        Runtime::get()?.devices()
    }

    /// The device that is card `id` of this server. It needs CANN 8.5 or later.
    pub fn from_physical_id(id: PhysicalId) -> Result<Self> {
        let mut visible = Vec::new();
        for device in Self::all()? {
            match device.physical_id()? {
                card if card == id => return Ok(device),
                card => visible.push(format!("card {card} as device {}", device.logical_id())),
            }
        }
        let message = format!(
            "card {id} (a physical id) is not visible: this process sees {}; check \
             ASCEND_RT_VISIBLE_DEVICES and the container's devices",
            visible.join(", ")
        );
        Err(with_visible_devices(Error::new(
            ErrorKind::Unavailable,
            message,
        )))
    }

    /// The device's index in this process.
    pub fn logical_id(self) -> LogicalId {
        LogicalId(self.0.index)
    }

    /// The card's number in its server. It needs CANN 8.5 or later.
    #[doc(alias = "aclrtGetPhyDevIdByLogicDevId")]
    pub fn physical_id(self) -> Result<PhysicalId> {
        let mut id = 0;
        // SAFETY: `id` is valid for a write. Despite its name, the call takes the process's index.
        unsafe {
            call!(
                self.api(),
                aclrtGetPhyDevIdByLogicDevId(self.c_id(), &mut id)
            )
        }
        .map_err(|error| self.tag_error(error))?;
        Ok(PhysicalId(id.cast_unsigned()))
    }

    /// The chip's family, if it is one that this version knows.
    #[inline]
    pub fn chip(self) -> Option<Chip> {
        Runtime::loaded()?.chip()
    }

    /// How much memory is free.
    #[doc(alias = "aclrtGetMemInfo")]
    pub fn memory_info(self) -> Result<MemoryInfo> {
        let mut free = 0;
        let mut total = 0;
        let kind = aclrtMemAttr::ACL_HBM_MEM;
        // SAFETY: both outputs are valid for writes.
        self.with_default_context(|| unsafe {
            call!(self.api(), aclrtGetMemInfo(kind, &mut free, &mut total))
        })?;
        Ok(MemoryInfo { free, total })
    }

    /// Runs `f` with this device's context current, for vendor calls of your own.
    ///
    /// That is its default context until a task fails there, and then the one that replaces it.
    #[doc(alias = "aclrtSetCurrentContext")]
    pub fn with_context<R>(self, f: impl FnOnce() -> Result<R>) -> Result<R> {
        self.compute_context()?.enter(f)
    }

    /// For calls that only need the device, and work in a failed context too.
    pub(crate) fn with_default_context<R>(self, f: impl FnOnce() -> Result<R>) -> Result<R> {
        self.default_context()?.enter(f)
    }

    /// Adds the device to an error that is on its way to the program.
    #[cold]
    pub(crate) fn tag_error(self, error: Error) -> Error {
        error.on_device(self.logical_id()).seen()
    }

    pub(crate) fn c_id(self) -> i32 {
        self.0.index as i32
    }
}

/// What `hccl` and `lccl` need of a device.
pub trait DeviceExt: Copy {
    /// The table of C functions.
    fn api(self) -> &'static Api;

    /// The deadline of a wait for which no other has been set.
    fn default_timeout(self) -> Duration;

    /// Makes a short HCCL call that enqueues nothing, as HCCL's rules for threads require.
    fn hccl_call<R: Send>(
        self,
        timeout: Duration,
        call: impl FnOnce() -> Result<R> + Send,
    ) -> Result<R>;

    /// `Context::detached`, in the context of new work.
    fn detached<R: Send + 'static>(
        self,
        what: &'static str,
        timeout: Duration,
        call: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<R>;
}

impl DeviceExt for Device {
    #[inline]
    fn api(self) -> &'static Api {
        self.0.api
    }

    #[inline]
    fn default_timeout(self) -> Duration {
        self.0.timeout.get()
    }

    fn hccl_call<R: Send>(
        self,
        timeout: Duration,
        call: impl FnOnce() -> Result<R> + Send,
    ) -> Result<R> {
        let here = self.claim_thread();
        let context = self.default_context()?;
        context.enter(|| self.exclusively(context, here, timeout, call))
    }

    fn detached<R: Send + 'static>(
        self,
        what: &'static str,
        timeout: Duration,
        call: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<R> {
        self.compute_context()?.detached(what, timeout, call)
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.index.hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.0.index).finish()
    }
}
