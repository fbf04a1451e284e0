//! libhccd's communicator, which owns every buffer that the library may touch.
//!
//! Its handle is of another C++ class than that of a collective communicator, so it
//! never leaves this file. Everything travels as bytes, so no count can be misread.

use std::{
    ffi::{CString, c_int, c_void},
    mem, ptr,
    sync::Arc,
};

use acl::{
    Runtime,
    internal::{RawHandle, Status, log_failure, prelude::*},
};
use cann_sys::{Api, CommAttr, HcclDataType, HcclResult, HcclStatus, WorkMode};
use parking_lot::Mutex;

use crate::{
    Error, ErrorKind, PhysicalId, Result,
    messaging::{payload::AnyBuffer, transport::Registration},
};

const BYTE: HcclDataType = HcclDataType::HCCL_DATA_TYPE_INT8;
const NO_STATUS: HcclStatus = HcclStatus {
    srcRank: 0,
    tag: 0,
    error: 0,
    cancelled: 0,
    count: 0,
};

/// Like `acl::call!`. Five of the calls return their `HcclResult` as an `int`.
macro_rules! hccd {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        match $api.$name {
            Some(function) => check(function($($argument),*), stringify!($name)),
            None => Err(acl::internal::missing(stringify!($name))),
        }
    };
}

fn check(status: impl Status, call: &'static str) -> Result<()> {
    // The message of a failure is in ACL's table, not in libhccd's.
    let api = Runtime::get()?.api();
    // SAFETY: the table is the runtime's.
    unsafe { HcclResult(status.code().cast_unsigned()).check(api, call) }
}

struct Library {
    api: &'static Api,
    /// The communicator until it is finalised, and the addresses that are registered with it. The
    /// lock serialises all calls into the library.
    open: Mutex<Option<(RawHandle, Vec<usize>)>>,
}

impl Library {
    fn with<R>(
        &self,
        call: impl FnOnce(&Api, *mut c_void, &mut Vec<usize>) -> Result<R>,
    ) -> Result<R> {
        match &mut *self.open.lock() {
            Some((comm, regions)) => call(self.api, comm.raw(), regions),
            None => Err(Error::new(ErrorKind::Poisoned, "it has been finalised")),
        }
    }

    fn unregister(&self, which: impl Fn(usize) -> bool) {
        // Once the communicator is finalised, nothing is registered.
        let _ = self.with(|api, comm, regions| {
            for address in regions.extract_if(.., |address| which(*address)) {
                let address = ptr::with_exposed_provenance_mut(address);
                // SAFETY: the communicator is open, and the address is only looked up.
                let outcome = unsafe { hccd!(api, HcclUnregisterMemory(comm, address)) };
                log_failure("unregistering a pool", outcome);
            }
            Ok(())
        });
    }

    fn finalise(&self) -> Result<()> {
        self.unregister(|_| true);
        match self.open.lock().take() {
            // SAFETY: the communicator is open, and none of its handles can be used after this.
            Some((comm, _)) => unsafe { hccd!(self.api, HcclFinalizeComm(comm.raw())) },
            None => Ok(()),
        }
    }
}

struct Region(Arc<Library>, usize);

impl Drop for Region {
    fn drop(&mut self) {
        self.0.unregister(|address| address == self.1);
    }
}

/// The library keeps one checksum of the table for the whole process: `HcclInitComm` overwrites it
/// and `HcclFinalizeComm` zeroes it. So communicators that live together must share a table, and
/// are finalised together.
struct Process {
    table: String,
    live: usize,
    retired: Vec<(Arc<Library>, Vec<AnyBuffer>)>,
}

static PROCESS: Mutex<Process> = Mutex::new(Process {
    table: String::new(),
    live: 0,
    retired: Vec::new(),
});

/// A message that has been taken from its queue.
pub(super) struct Probed {
    message: RawHandle,
    pub(super) peer: usize,
    pub(super) len: usize,
}

/// A buffer, with its peer and what it is for.
pub(super) struct Transfer<P> {
    pub(super) peer: usize,
    pub(super) buffer: AnyBuffer,
    pub(super) purpose: P,
}

/// A transfer that has ended. One that failed keeps its buffer with the communicator.
pub(super) type Ended<P> = Result<Transfer<P>, (usize, Error)>;

pub(super) struct Comm<P> {
    library: Arc<Library>,
    /// `requests[i]` is the library's handle for `transfers[i]`.
    requests: Vec<RawHandle>,
    transfers: Vec<Transfer<P>>,
    /// The buffers of requests that will never finish. There is no call that cancels one.
    abandoned_buffers: Vec<AnyBuffer>,
    /// Transfers whose start failed, perhaps after the network card was given them.
    failed_starts: Vec<Transfer<P>>,
}

impl<P> Comm<P> {
    pub(super) fn new(table: String, rank: usize, device: PhysicalId) -> Result<Self> {
        let runtime = Runtime::get()?;
        let unsupported = |why: &dyn std::fmt::Display| {
            let release = runtime.release().unwrap_or("of unknown release");
            let message = format!(
                "libhccd is unsupported on this install of CANN {release} ({why}); connect by TCP, \
                 which needs no library"
            );
            Error::new(ErrorKind::Unsupported, message)
        };
        let api = runtime.hccd_api().map_err(|error| unsupported(&error))?;
        if api.HcclInitComm.is_none() {
            return Err(unsupported(&"it has no HcclInitComm"));
        }
        let mut process = PROCESS.lock();
        if process.live > 0 && process.table != table {
            let message = "libhccd holds one rank table per process; drop the other endpoint first";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let text = CString::new(table.as_str()).map_err(Error::other)?;
        let attr = CommAttr {
            mode: WorkMode::HCCL_MODE_NORMAL,
            deviceId: device.0,
        };
        let mut comm = ptr::null_mut();
        // SAFETY: the text ends in NUL, and the other pointers are to locals.
        unsafe {
            hccd!(
                api,
                HcclInitComm(text.as_ptr(), rank as u32, &attr, &mut comm)
            )
        }?;
        process.table = table;
        process.live += 1;
        let open = Mutex::new(Some((RawHandle::new(comm), Vec::new())));
        Ok(Self {
            library: Arc::new(Library { api, open }),
            requests: Vec::new(),
            transfers: Vec::new(),
            abandoned_buffers: Vec::new(),
            failed_starts: Vec::new(),
        })
    }

    /// # Safety
    /// The range must stay allocated until the result is dropped.
    pub(super) unsafe fn register(&self, address: usize, size: usize) -> Result<Registration> {
        self.library.with(|api, comm, regions| {
            let start = ptr::with_exposed_provenance_mut(address);
            // SAFETY: the communicator is open, and the caller keeps the range allocated.
            unsafe { hccd!(api, HcclRegisterMemory(comm, start, size as u64)) }?;
            regions.push(address);
            Ok(())
        })?;
        Ok(Box::new(Region(Arc::clone(&self.library), address)))
    }

    /// Hands the transfer back while the connection is full.
    pub(super) fn send(
        &mut self,
        transfer: Transfer<P>,
        tag: c_int,
    ) -> Result<Option<Transfer<P>>> {
        let bytes = transfer.buffer.bytes();
        let peer = transfer.peer as c_int;
        let mut request = ptr::null_mut();
        let started = self.library.with(|api, comm, _| {
            let len = c_int::try_from(bytes.len()).map_err(Error::other)?;
            let start = bytes.as_ptr().cast_mut().cast();
            // SAFETY: the bytes are on the heap, only read, and ours until the request has ended.
            unsafe {
                hccd!(
                    api,
                    HcclIsend(start, len, BYTE, peer, tag, comm, &mut request)
                )
            }
        });
        match started {
            Err(error) if error.kind() == ErrorKind::NotReady => Ok(Some(transfer)),
            started => self.keep(started, request, transfer).map(|()| None),
        }
    }

    pub(super) fn probe(&self, peer: usize, tag: c_int) -> Result<Option<Probed>> {
        self.library.with(|api, comm, _| {
            let mut found = 0;
            let mut message = ptr::null_mut();
            let mut status = NO_STATUS;
            let source = peer as c_int;
            // SAFETY: the communicator is open, and the outputs are locals.
            unsafe {
                hccd!(
                    api,
                    HcclImprobe(source, tag, comm, &mut found, &mut message, &mut status)
                )
            }?;
            if found == 0 {
                return Ok(None);
            }
            let mut count = 0;
            // SAFETY: both pointers are to locals.
            unsafe { hccd!(api, HcclGetCount(&status, BYTE, &mut count)) }?;
            let message = RawHandle::new(message);
            let len = count.cast_unsigned() as usize;
            Ok(Some(Probed { message, peer, len }))
        })
    }

    pub(super) fn recv(&mut self, probed: Probed, mut buffer: AnyBuffer, purpose: P) -> Result<()> {
        let Probed { message, peer, len } = probed;
        let mut message = message.raw();
        // The library does not check the buffer's length, so slicing does.
        let start = buffer.bytes_mut()[..len].as_mut_ptr().cast();
        let mut request = ptr::null_mut();
        let started = self.library.with(|api, _, _| {
            // SAFETY: the message is used once. Peers send bytes, so it is `len` of them, which are
            // on the heap and ours until the request has ended.
            unsafe {
                hccd!(
                    api,
                    HcclImrecv(start, len as c_int, BYTE, &mut message, &mut request)
                )
            }
        });
        self.keep(
            started,
            request,
            Transfer {
                peer,
                buffer,
                purpose,
            },
        )
    }

    /// After a failure, the caller must [`abandon`](Self::abandon) the peer.
    fn keep(
        &mut self,
        started: Result<()>,
        request: *mut c_void,
        transfer: Transfer<P>,
    ) -> Result<()> {
        if started.is_err() {
            self.failed_starts.push(transfer);
            return started;
        }
        self.requests.push(RawHandle::new(request));
        self.transfers.push(transfer);
        Ok(())
    }

    pub(super) fn purposes(&self) -> impl Iterator<Item = &P> {
        self.transfers.iter().map(|transfer| &transfer.purpose)
    }

    /// Takes the transfers that have finished, and names the peers of those that have failed.
    pub(super) fn test(&mut self) -> Vec<Ended<P>> {
        let count = self.requests.len();
        if count == 0 {
            return Vec::new();
        }
        let mut done = 0;
        let mut indices = vec![0; count];
        let mut statuses = vec![NO_STATUS; count];
        let mut requests = Vec::from_iter(self.requests.iter().map(|request| request.raw()));
        let tested = self.library.with(|api, _, _| {
            let requests = requests.as_mut_ptr();
            let indices = indices.as_mut_ptr();
            let statuses = statuses.as_mut_ptr();
            // SAFETY: every request is unfinished, and all three arrays have `count` entries.
            unsafe {
                hccd!(
                    api,
                    HcclTestSome(count as c_int, requests, &mut done, indices, statuses)
                )
            }
        });
        // The library sets the handles of finished requests to null.
        self.requests = requests.into_iter().map(RawHandle::new).collect();
        let mut ended = Vec::new();
        if let Err(error) = tested {
            if error.code() != Some(HcclResult::HCCL_E_IN_STATUS.code()) {
                // It may have freed some requests, and has nulled those.
                self.take_finished(&mut ended);
                let peers = self.transfers.iter().map(|transfer| transfer.peer);
                ended.extend(peers.map(|peer| Err((peer, error.clone()))));
                return ended;
            }
            let listed = indices.iter().zip(&statuses).take(done as usize);
            for (&index, status) in listed.filter(|(_, status)| status.error != 0) {
                let message = format!("a transfer failed (code {})", status.error);
                let failure = Error::new(ErrorKind::Disconnected, message).in_call("HcclTestSome");
                let failure =
                    failure.with_code(status.error, error.vendor_message().map(Into::into));
                ended.push(Err((self.transfers[index as usize].peer, failure)));
            }
        }
        if done > 0 {
            self.take_finished(&mut ended);
        }
        ended
    }

    fn take_finished(&mut self, ended: &mut Vec<Ended<P>>) {
        let mut requests = self.requests.iter();
        let is_finished = |_: &mut _| {
            requests
                .next()
                .is_some_and(|request| request.raw().is_null())
        };
        ended.extend(self.transfers.extract_if(.., is_finished).map(Ok));
        self.requests.retain(|request| !request.raw().is_null());
    }

    /// Gives up the transfers with `peer`. Their buffers stay until the communicator is finalised.
    pub(super) fn abandon(&mut self, peer: usize) -> Vec<P> {
        let mut transfers = self.transfers.iter();
        self.requests.retain(|_| {
            transfers
                .next()
                .is_some_and(|transfer| transfer.peer != peer)
        });
        let is_theirs = |transfer: &mut Transfer<P>| transfer.peer == peer;
        let abandoned = self
            .transfers
            .extract_if(.., is_theirs)
            .chain(self.failed_starts.extract_if(.., is_theirs));
        let (buffers, purposes): (Vec<_>, _) = abandoned.map(|it| (it.buffer, it.purpose)).unzip();
        self.abandoned_buffers.extend(buffers);
        purposes
    }
}

impl<P> Drop for Comm<P> {
    fn drop(&mut self) {
        let mut buffers = mem::take(&mut self.abandoned_buffers);
        let unfinished = self.transfers.drain(..).chain(self.failed_starts.drain(..));
        buffers.extend(unfinished.map(|transfer| transfer.buffer));
        let mut process = PROCESS.lock();
        process.live -= 1;
        process.retired.push((Arc::clone(&self.library), buffers));
        if process.live == 0 {
            for (library, buffers) in process.retired.drain(..) {
                if let Err(error) = library.finalise() {
                    tracing::error!("leaking the buffers of unfinished messages: {error}");
                    mem::forget(buffers);
                }
            }
        }
    }
}
