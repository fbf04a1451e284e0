//! Captures that are under way, ours and other libraries', and what their work uses.

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use cann_sys::aclmdlRICaptureStatus;
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use rustc_hash::FxHashMap;

use crate::{
    Device, ErrorKind, Result,
    comm_health::CommHealth,
    hccl_threads::held_too_long,
    internal::{RawHandle, prelude::*},
    pool::CaptureMemory,
    recorder::Call,
    stream::{AsKeepAlive, KeepAlive},
};

/// Names a capture that another library began. See
/// [`Stream::capture_id`](crate::Stream::capture_id).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CaptureId(RawHandle);

/// An operation that each replay of a graph records.
pub(crate) type CapturedCall = (Arc<CommHealth>, Call);

/// What the captures on a device use, until their graphs take it over.
#[derive(Default)]
pub(crate) struct Captures {
    kept: Mutex<FxHashMap<CaptureId, FxHashMap<usize, KeepAlive>>>,
    calls: Mutex<FxHashMap<CaptureId, Vec<CapturedCall>>>,
    memory: Mutex<FxHashMap<CaptureId, Arc<CaptureMemory>>>,
    /// Shared during a call on a captured stream, and exclusive while a capture ends.
    ending: RwLock<()>,
    /// The chip has refused the query once, so it is not asked again.
    unsupported: AtomicBool,
}

impl Captures {
    #[cold]
    pub(crate) fn keep(&self, capture: CaptureId, item: &(impl AsKeepAlive + ?Sized)) {
        let mut kept = self.kept.lock();
        let entry = kept.entry(capture).or_default().entry(item.address());
        entry.or_insert_with(|| item.to_keep_alive());
    }

    #[cold]
    pub(crate) fn add_call(&self, capture: CaptureId, comm: &Arc<CommHealth>, call: Call) {
        comm.recorder.begin_captured();
        let mut calls = self.calls.lock();
        calls.entry(capture).or_default().push((comm.clone(), call));
    }

    #[cold]
    pub(crate) fn has_call(&self, capture: CaptureId, comm: &Arc<CommHealth>) -> bool {
        let calls = self.calls.lock();
        let mut calls = calls.get(&capture).into_iter().flatten();
        calls.any(|(of, _)| Arc::ptr_eq(of, comm))
    }

    /// The operations of a capture of ours, in order.
    pub(crate) fn take_calls(&self, capture: CaptureId) -> Vec<CapturedCall> {
        let calls = self.calls.lock().remove(&capture).unwrap_or_default();
        calls
            .iter()
            .for_each(|(comm, _)| comm.recorder.end_captured());
        calls
    }

    pub(crate) fn set_memory(&self, capture: CaptureId, memory: &Arc<CaptureMemory>) {
        let replaced = self.memory.lock().insert(capture, memory.clone());
        drop(replaced);
    }

    pub(crate) fn memory(&self, capture: CaptureId) -> Option<Arc<CaptureMemory>> {
        self.memory.lock().get(&capture).cloned()
    }

    /// Keeps our captures from ending.
    #[cold]
    pub(crate) fn block_ending(&self) -> RwLockReadGuard<'_, ()> {
        self.ending.read_recursive()
    }

    /// Waits until no call is running on a captured stream, and keeps new ones from starting.
    pub(crate) fn lock_for_ending(&self, timeout: Duration) -> Result<RwLockWriteGuard<'_, ()>> {
        let ending = self.ending.try_write_for(timeout);
        ending.ok_or_else(|| held_too_long("a captured stream", timeout))
    }

    pub(crate) fn take(&self, capture: CaptureId) -> Vec<KeepAlive> {
        let kept = self.kept.lock().remove(&capture);
        let memory = self.memory.lock().remove(&capture);
        let memory = memory.map(|memory| memory.to_keep_alive());
        kept.unwrap_or_default()
            .into_values()
            .chain(memory)
            .collect()
    }
}

impl Device {
    /// The capture that `stream` is part of.
    ///
    /// # Safety
    /// `stream` must be an open stream of this device, which must be selected.
    #[inline]
    pub(crate) unsafe fn capture_of(self, stream: RawHandle) -> Result<Option<CaptureId>> {
        let unsupported = &self.0.captures.unsupported;
        if self.api().aclmdlRICaptureGetInfo.is_none() || unsupported.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let none = aclmdlRICaptureStatus::ACL_MODEL_RI_CAPTURE_STATUS_NONE;
        let mut status = none;
        let mut model = ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and both outputs are valid for writes.
        match unsafe {
            call!(
                self.api(),
                aclmdlRICaptureGetInfo(stream.raw(), &mut status, &mut model)
            )
        } {
            Ok(()) => Ok((status != none).then(|| CaptureId(RawHandle::new(model)))),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                unsupported.store(true, Ordering::Relaxed);
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// What `capture` allocates from. That of another library's capture is made on first use.
    pub(crate) fn capture_memory(self, capture: CaptureId) -> Arc<CaptureMemory> {
        let mut memory = self.0.captures.memory.lock();
        let entry = memory.entry(capture);
        entry
            .or_insert_with(|| CaptureMemory::foreign(self))
            .clone()
    }

    /// Releases the buffers and communicators that were used under another library's capture.
    /// Until then they are kept, since the graph may be replayed at any time.
    ///
    /// # Safety
    /// That graph must not be running, and must never be replayed again.
    pub unsafe fn release_capture(self, capture: CaptureId) {
        // Its replays were not recorded, so the records stay marked as incomplete.
        let calls = self.0.captures.calls.lock().remove(&capture);
        drop((calls, self.0.captures.take(capture)));
    }
}
