//! Which contexts and devices have failed, and the reports of failed tasks that the host has not
//! read yet.
//!
//! Only `HCCL_MOCK_MODE=hardware` fails a context or a device. By default a failure stays on its
//! stream, so that parallel tests do not disturb each other.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use cann_sys::*;
use parking_lot::Mutex;

use crate::{
    error::{Fail, Result, cold},
    platform::Chip,
    settings::{MAX_DEVICES, as_hardware, settings},
    stream::Stream,
};

/// How often the runtime's monitor thread looks for faults that the device has logged.
const MONITOR_INTERVAL: Duration = Duration::from_secs(1);

static DEVICES: [DeviceHealth; MAX_DEVICES as usize] = [const { DeviceHealth::new() }; _];

/// The error of a call that connects to peers, if a peer caused it to fail. Hardware does not learn
/// of `cause`, so in hardware mode this waits until the deadline.
pub(crate) fn hide_peer_failure(deadline: Instant, cause: Fail) -> Fail {
    if !as_hardware() {
        return cause;
    }
    thread::sleep(deadline.saturating_duration_since(Instant::now()));
    Fail::hccl(HcclResult::HCCL_E_TIMEOUT, "connecting timed out")
}

/// Keeps the first failure. While there is none, checking takes no lock.
#[derive(Default)]
pub(crate) struct FirstFailure {
    is_set: AtomicBool,
    cause: Mutex<Option<Fail>>,
}

impl FirstFailure {
    pub(crate) const fn new() -> Self {
        Self {
            is_set: AtomicBool::new(false),
            cause: Mutex::new(None),
        }
    }

    pub(crate) fn set(&self, cause: Fail) {
        let mut first = self.cause.lock();
        first.get_or_insert(cause);
        self.is_set.store(true, SeqCst);
    }

    #[inline]
    pub(crate) fn check(&self) -> Result {
        if !self.is_set.load(SeqCst) {
            return Ok(());
        }
        cold(|| self.cause.lock().clone().map_or(Ok(()), Err))
    }

    /// Like [`check`](Self::check), and forgets the failure.
    #[inline]
    pub(crate) fn take(&self) -> Result {
        if !self.is_set.load(SeqCst) {
            return Ok(());
        }
        cold(|| {
            let mut first = self.cause.lock();
            self.is_set.store(false, SeqCst);
            first.take().map_or(Ok(()), Err)
        })
    }
}

pub(crate) struct ContextHealth {
    pub(crate) device: &'static DeviceHealth,
    /// Stop mode. Any stream sets it for all, and nothing unsets it.
    pub(crate) stops: AtomicBool,
    pub(crate) failure: FirstFailure,
}

impl ContextHealth {
    pub(crate) fn new(device: u32) -> Arc<Self> {
        Arc::new(Self {
            device: DeviceHealth::of(device),
            stops: AtomicBool::new(false),
            failure: FirstFailure::new(),
        })
    }

    #[inline]
    pub(crate) fn check(&self) -> Result {
        self.device.failure.check()?;
        self.failure.check()
    }

    /// Whether a wait ends with success before its work has, as on a 310P after any fault.
    #[inline]
    pub(crate) fn gives_up_waits(&self) -> bool {
        self.device.has_faulted.load(SeqCst)
            && settings().chip == Chip::P310
            && self.stops.load(SeqCst)
    }
}

/// What the device says of a failed task.
struct Report {
    stream: Arc<Stream>,
    cause: Fail,
    /// When the monitor thread reads it, unless the device did not log the fault.
    due: Option<Instant>,
}

pub(crate) struct DeviceHealth {
    failure: FirstFailure,
    has_faulted: AtomicBool,
    unread: Mutex<Vec<Report>>,
}

impl DeviceHealth {
    const fn new() -> Self {
        Self {
            failure: FirstFailure::new(),
            has_faulted: AtomicBool::new(false),
            unread: Mutex::new(Vec::new()),
        }
    }

    pub(crate) fn of(device: u32) -> &'static Self {
        &DEVICES[device as usize]
    }

    /// Leaves the report of a failed task for the host to read.
    pub(crate) fn report(&self, stream: Arc<Stream>, position: u64, cause: Fail) {
        // Nothing says which faults the firmware logs, so the mock logs only an AI Core's.
        let is_logged = cause.code() == ACL_ERROR_RT_AICORE_EXCEPTION;
        // This holds the lock, or reading an earlier report of the stream would show this task as
        // done.
        let mut unread = self.unread.lock();
        stream.await_report(position);
        unread.push(Report {
            stream,
            cause,
            due: is_logged.then(|| Instant::now() + MONITOR_INTERVAL),
        });
    }

    /// Reads all reports, as a synchronize does while it waits.
    #[inline]
    pub(crate) fn read_reports(&self) {
        if as_hardware() {
            self.read(|_| true);
        }
    }

    /// Reads the reports that the monitor thread would have read by now.
    #[inline]
    pub(crate) fn read_logged_reports(&self) {
        if as_hardware() {
            self.read(|report| report.due.is_some_and(|due| due <= Instant::now()));
        }
    }

    /// Reads all reports, in order, of each stream that has one due.
    #[cold]
    fn read(&self, is_due: impl Fn(&Report) -> bool) {
        let mut unread = self.unread.lock();
        let due = unread.iter().filter(|report| is_due(report));
        let streams: Vec<_> = due.map(|report| report.stream.id).collect();
        let reports = unread.extract_if(.., |report| streams.contains(&report.stream.id));
        for Report { stream, cause, .. } in reports {
            self.has_faulted.store(true, SeqCst);
            if matches!(
                cause.code(),
                ACL_ERROR_RT_DEVICE_MEM_ERROR | ACL_ERROR_RT_HBM_MULTI_BIT_ECC_ERROR
            ) {
                self.failure.set(cause.clone());
            }
            stream.receive_report(cause);
        }
    }

    /// Clears a fault of the whole device, as closing it or aborting its tasks does.
    pub(crate) fn recover(&self) {
        self.read_reports();
        self.has_faulted.store(false, SeqCst);
        let _ = self.failure.take();
    }
}
