//! Contexts, and which one each thread has selected.

use std::{
    cell::Cell,
    ffi::c_void,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, AtomicU64, Ordering},
    },
};

use cann_sys::*;
use parking_lot::Mutex;

use crate::{
    error::{Fail, Result, cold},
    handle::Handles,
    health::{ContextHealth, DeviceHealth},
    os,
    settings::{MAX_DEVICES, settings},
    stream::{self, Stream},
};

/// A context's handle and device. Copies may outlive the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Context {
    handle: usize,
    /// The logical id.
    pub(crate) device: u32,
}

struct ContextState {
    device: u32,
    default_stream: AtomicPtr<c_void>,
    health: Arc<ContextHealth>,
}

static CONTEXTS: Handles<ContextState> = Handles::new(1);
/// Each device's default context, and its reference count, which `aclrtSetDevice` raises.
static DEFAULTS: Mutex<[Option<(Context, u64)>; MAX_DEVICES as usize]> = Mutex::new([None; _]);

/// How many contexts have been destroyed.
static DESTROYED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// A context's handle, and the value of `DESTROYED` when this thread last found it alive.
    static LAST_SEEN_ALIVE: Cell<(usize, u64)> = const { Cell::new((0, 0)) };
    static CURRENT: Cell<Option<Context>> = const { Cell::new(None) };
}

/// Checks a logical device id.
pub(crate) fn device(id: i32) -> Result<u32> {
    let count = settings().visible.len();
    u32::try_from(id)
        .ok()
        .filter(|&id| (id as usize) < count)
        .ok_or_else(|| {
            let message = format!(
                "there is no device {id}: the mock shows {count}; \
             see HCCL_MOCK_DEVICES and ASCEND_RT_VISIBLE_DEVICES"
            );
            Fail::new(ACL_ERROR_RT_INVALID_DEVICEID, message)
        })
}

#[cold]
fn missing() -> Fail {
    let message = "this thread has no context, or it was destroyed; call aclrtSetDevice first";
    Fail::new(ACL_ERROR_RT_CONTEXT_NULL, message)
}

impl Context {
    /// The calling thread's context, which may have been destroyed since it was selected.
    #[inline]
    pub(crate) fn selected() -> Result<Self> {
        CURRENT.get().ok_or_else(missing)
    }

    /// The calling thread's context.
    #[inline(always)]
    pub(crate) fn current() -> Result<Self> {
        os::refuse_if_forked()?;
        let context = Self::selected()?;
        let state = (context.handle, DESTROYED.load(Ordering::Acquire));
        if LAST_SEEN_ALIVE.get() != state {
            if !cold(move || CONTEXTS.contains(context.handle())) {
                return Err(missing());
            }
            LAST_SEEN_ALIVE.set(state);
        }
        Ok(context)
    }

    #[inline]
    pub(crate) fn from_handle(handle: aclrtContext) -> Result<Self> {
        let device = CONTEXTS.get(handle).ok_or_else(missing)?.device;
        Ok(Self {
            handle: handle.addr(),
            device,
        })
    }

    pub(crate) fn handle(self) -> aclrtContext {
        ptr::without_provenance_mut(self.handle)
    }

    pub(crate) fn health(self) -> Result<Arc<ContextHealth>> {
        let state = CONTEXTS.get(self.handle()).ok_or_else(missing)?;
        Ok(state.health.clone())
    }

    /// Clears the failures of all of a device's contexts.
    pub(crate) fn recover_all(device: u32) {
        DeviceHealth::of(device).recover();
        for (_, state) in CONTEXTS.filter(|state| state.device == device) {
            let _ = state.health.failure.take();
        }
    }

    pub(crate) fn select(self) {
        CURRENT.set(Some(self));
    }

    pub(crate) fn create(device: u32) -> Result<Self> {
        os::refuse_if_forked()?;
        let state = ContextState {
            device,
            default_stream: AtomicPtr::default(),
            health: ContextHealth::new(device),
        };
        let exhausted = || Fail::new(ACL_ERROR_RT_RESOURCE_ALLOC_FAIL, "too many contexts");
        let handle = CONTEXTS
            .insert(Arc::new(state))
            .ok_or_else(exhausted)?
            .addr();
        Ok(Self { handle, device })
    }

    /// A device's default context. This raises its reference count.
    pub(crate) fn retain_default(device: u32) -> Result<Self> {
        os::refuse_if_forked()?;
        let default = &mut DEFAULTS.lock()[device as usize];
        let (context, references) = default.map_or_else(|| Ok((Self::create(device)?, 0)), Ok)?;
        *default = Some((context, references + 1));
        Ok(context)
    }

    /// Lowers the reference count. At zero, the context and its streams are destroyed.
    pub(crate) fn release_default(device: u32, released: u64) -> Result {
        let mut defaults = DEFAULTS.lock();
        match defaults[device as usize].take() {
            Some((context, references)) if references > released => {
                defaults[device as usize] = Some((context, references - released));
            }
            Some((context, _)) => {
                drop(defaults);
                context.destroy()?;
            }
            None => {}
        }
        Ok(())
    }

    pub(crate) fn has_default(device: u32) -> bool {
        DEFAULTS.lock()[device as usize].is_some()
    }

    pub(crate) fn is_default(self) -> bool {
        DEFAULTS.lock()[self.device as usize].is_some_and(|(default, _)| default == self)
    }

    pub(crate) fn destroy(self) -> Result {
        CONTEXTS.remove(self.handle()).ok_or_else(missing)?;
        DESTROYED.fetch_add(1, Ordering::Release);
        for (handle, _) in stream::STREAMS.filter(|stream| stream.context == self) {
            Stream::destroy(handle, true);
        }
        if CURRENT.get() == Some(self) {
            CURRENT.set(None);
        }
        // Any context keeps the device open, so a reset alone may not clear its fault.
        let others = CONTEXTS.filter(|state| state.device == self.device);
        if others.is_empty() {
            DeviceHealth::of(self.device).recover();
        }
        Ok(())
    }

    /// The stream that a null handle stands for. It is made on first use.
    pub(crate) fn default_stream(self) -> Result<aclrtStream> {
        let state = CONTEXTS.get(self.handle()).ok_or_else(missing)?;
        let _creating = DEFAULTS.lock();
        if state.default_stream.load(Ordering::Relaxed).is_null() {
            state
                .default_stream
                .store(Stream::create(self, true)?, Ordering::Relaxed);
        }
        Ok(state.default_stream.load(Ordering::Relaxed))
    }
}
