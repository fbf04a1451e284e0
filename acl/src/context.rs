//! Contexts. One failed task fails its whole context, so recovery replaces the context.
//!
//! Work runs in the device's default context, which other libraries share, until that fails. Later
//! streams and communicators go to a new one. Memory belongs to the device, and outlives them all.

use std::{fmt, marker::PhantomData, ptr, sync::Arc, time::Duration};

use cann_sys::Api;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use crate::{
    Chip, Device, Error, ErrorKind, Result,
    event::{EventKind, RawEvent},
    internal::{Deadline, FirstError, RawHandle, log_failure, prelude::*, run_detached},
    stream::Waitable,
    unseen::{self, quietly},
};

/// An `aclrtContext`. Whatever was made in it holds a share, so it is destroyed last.
pub struct Context {
    device: Device,
    handle: RawHandle,
    is_default: bool,
    failure: FirstError,
}

/// A device's long-lived contexts.
#[derive(Default)]
pub(crate) struct Contexts {
    default: OnceCell<Arc<Context>>,
    /// That of new streams and communicators.
    compute: Mutex<Option<Arc<Context>>>,
    /// That in which the communicators of links are made and destroyed. No transfer runs in it,
    /// because HCCL cannot destroy such a communicator in a failed context.
    links: Mutex<Option<Arc<Context>>>,
}

impl Device {
    /// See [`Context::default_of`].
    #[inline]
    pub(crate) fn default_context(self) -> Result<&'static Arc<Context>> {
        let open = || {
            let id = self.c_id();
            // SAFETY: the index is below the device count.
            let set = |api: &Api| unsafe { call!(api, aclrtSetDevice(id)) };
            Context::open(self, true, set)
        };
        self.0.contexts.default.get_or_try_init(open)
    }

    /// The context of new work, which is not known to have failed.
    pub(crate) fn compute_context(self) -> Result<Arc<Context>> {
        let mut current = self.0.contexts.compute.lock();
        if current.is_none() {
            *current = Some(self.default_context()?.clone());
        }
        self.renew(&mut current)
    }

    fn renew(self, current: &mut Option<Arc<Context>>) -> Result<Arc<Context>> {
        match current {
            Some(context) if context.failure.get().is_none() => Ok(context.clone()),
            _ => Ok(current.insert(self.new_context()?).clone()),
        }
    }

    pub(crate) fn new_context(self) -> Result<Arc<Context>> {
        self.default_context()?;
        let id = self.c_id();
        // SAFETY: the index is below the device count, and the output is valid for a write.
        let create =
            |api: &Api| unsafe { call!(api, aclrtCreateContext(&mut ptr::null_mut(), id)) };
        Context::open(self, false, create)
    }

    /// What `get` gives, once the vendor has confirmed that it works.
    fn working(self, get: impl Fn() -> Result<Arc<Context>>) -> Result<Arc<Context>> {
        let mut context = get()?;
        if context.probe().is_err() {
            context = get()?;
        }
        let default = self.default_context()?;
        // After one fault, a 310P's waits may give up with success in every context.
        let needs_reset = self.chip() == Some(Chip::Ascend310P) && default.failure.get().is_some();
        if needs_reset {
            context = default.clone();
        }
        context.probe().map_err(|cause| {
            let error = cause
                .poisons_with("the device has failed, and only a reset helps: restart the process");
            self.tag_error(error.with_kind(ErrorKind::Unavailable))
        })?;
        Ok(context)
    }

    /// Whether the calling thread has no context, or this device's default one.
    pub(crate) fn is_current_or_none(self) -> bool {
        let default = self.0.contexts.default.get();
        current(self.api()).is_none_or(|found| default.is_some_and(|ours| ours.handle == found))
    }
}

impl Context {
    /// The one that `aclrtSetDevice` selects. Memory calls work in it even after it has failed.
    pub fn default_of(device: Device) -> Result<&'static Arc<Self>> {
        device.default_context()
    }

    /// A working context for a new stream or communicator.
    pub fn for_compute(device: Device) -> Result<Arc<Self>> {
        device.working(|| device.compute_context())
    }

    /// A working context for the communicator of a new link.
    pub fn for_links(device: Device) -> Result<Arc<Self>> {
        device.working(|| device.renew(&mut device.0.contexts.links.lock()))
    }

    /// Takes the context that `select` makes current.
    fn open(
        device: Device,
        is_default: bool,
        select: impl FnOnce(&Api) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let api = device.api();
        let _restore = Restore::new(device, current(api));
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is valid for a write.
        let opened =
            select(api).and_then(|()| unsafe { call!(api, aclrtGetCurrentContext(&mut raw)) });
        opened.map_err(|error| device.tag_error(error))?;
        Ok(Arc::new(Self {
            device,
            handle: RawHandle::new(raw),
            is_default,
            failure: FirstError::default(),
        }))
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn is_default(&self) -> bool {
        self.is_default
    }

    /// Runs `f` with this context current, and then puts the thread's own back.
    #[inline]
    pub fn enter<R>(&self, f: impl FnOnce() -> Result<R>) -> Result<R> {
        let run = || {
            let found = current(self.device.api());
            let _restore = if found == Some(self.handle) {
                None
            } else {
                Some(self.select(found)?)
            };
            f()
        };
        run().map_err(|error| self.device.tag_error(error))
    }

    /// Makes a call that may block, such as an init, with this context current. The caller waits
    /// for `timeout` at most: see [`run_detached`].
    pub fn detached<R: Send + 'static>(
        self: &Arc<Self>,
        what: &'static str,
        timeout: Duration,
        call: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let context = self.clone();
        let call = move || context.enter(call);
        run_detached(what, Deadline::after(timeout), || Ok(()), call)
            .map_err(|error| self.device.tag_error(error))
    }

    fn select(&self, found: Option<RawHandle>) -> Result<Restore> {
        let restore = Restore::new(self.device, found);
        // SAFETY: the context lives as long as `self`. Our count on a default one is never given
        // up.
        unsafe { call!(self.device.api(), aclrtSetCurrentContext(self.handle.raw())) }?;
        Ok(restore)
    }

    /// The failure that is known to have ended it.
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// Asks the vendor whether it has failed, and if so fails all of its streams.
    pub(crate) fn probe(self: &Arc<Self>) -> Result<()> {
        self.probe_after(None)
    }

    /// Like [`probe`](Self::probe), after a call has failed with `error`. That becomes the cause,
    /// since the vendor gives its message only once.
    pub(crate) fn probe_after(self: &Arc<Self>, error: Option<&Error>) -> Result<()> {
        if self.failure.get().is_none()
            && let Some(found) = unseen::probing(|| self.ask_vendor())
        {
            let error = error.filter(|error| error.code() == found.code());
            let cause = self.failure.set(error.unwrap_or(&found));
            quietly(|| self.fail_streams(cause));
        }
        self.failure.check()
    }

    /// The context's failure, by the vendor. An event that was never recorded fails only if its
    /// context has. Two different calls must agree, because a wrong verdict would end all its work.
    fn ask_vendor(self: &Arc<Self>) -> Option<Error> {
        let ask = || {
            let event = RawEvent::new(self, EventKind::HostOnly)?;
            Ok(event
                .query()
                .err()
                .filter(|_| event.synchronize(1).is_err()))
        };
        let found = self.enter(ask).ok()??;
        Some(self.device.tag_error(found))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and its streams, events and graphs each held a share. A
        // default one is never dropped.
        let destroy =
            || unsafe { call!(self.device.api(), aclrtDestroyContext(self.handle.raw())) };
        let default = self.device.default_context();
        log_failure(
            "destroying a context",
            default.and_then(|default| default.enter(destroy)),
        );
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("device", &self.device)
            .field("failure", &self.failure.get())
            .finish_non_exhaustive()
    }
}

/// CANN records no message for a thread with no context, and logs errors if it is asked for one.
#[inline]
fn current(api: &Api) -> Option<RawHandle> {
    let mut context = ptr::null_mut();
    // SAFETY: `context` is valid for a write.
    if unsafe { api.aclrtGetCurrentContext?(&mut context) } != 0 {
        return None;
    }
    (!context.is_null()).then(|| RawHandle::new(context))
}

/// Puts back the context that a thread had. One that had none is left with the device's default
/// context, since any other may be destroyed.
struct Restore {
    api: &'static Api,
    context: Option<RawHandle>,
    _thread: PhantomData<*const ()>,
}

impl Restore {
    fn new(device: Device, found: Option<RawHandle>) -> Self {
        let default = || Some(device.0.contexts.default.get()?.handle);
        Self {
            api: device.api(),
            context: found.or_else(default),
            _thread: PhantomData,
        }
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        if let Some(context) = self.context {
            // SAFETY: this was the thread's context a moment ago, or is a default one.
            let restored = unsafe { call!(self.api, aclrtSetCurrentContext(context.raw())) };
            log_failure("restoring the thread's context", restored);
        }
    }
}
