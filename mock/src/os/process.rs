//! Naming a process, and telling whether it still lives.

use std::{
    os::fd::IntoRawFd,
    sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed},
};

use cann_sys::ACL_ERROR_RT_INTERNAL_ERROR;
use once_cell::sync::OnceCell;
use rustix::{
    io::Errno,
    net::{SocketType, bind, connect},
};

use super::file_server::{address, socket};
use crate::error::{Fail, Result};

/// A random number that names a process in any PID namespace, and is never reused. Never zero.
///
/// The process binds a socket of that name for life, and the kernel frees the name when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ProcessId(pub(crate) u64);

static LIVENESS_SOCKET: AtomicI32 = AtomicI32::new(-1);
static FORKED: AtomicBool = AtomicBool::new(false);

pub(crate) fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| {
        Fail::os(
            "draw a random number",
            std::io::Error::other(error.to_string()),
        )
    })
}

/// A child that kept the socket would make its dead parent look alive.
extern "C" fn in_forked_child() {
    FORKED.store(true, Relaxed);
    // SAFETY: the descriptor is the liveness socket, which nothing else closes, or -1.
    unsafe { libc::close(LIVENESS_SOCKET.swap(-1, Relaxed)) };
}

#[inline]
pub(crate) fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

/// A forked child shares its parent's device memory and has none of its threads.
#[inline]
pub(crate) fn refuse_if_forked() -> Result {
    if is_forked() {
        return Err(forked());
    }
    Ok(())
}

#[cold]
fn forked() -> Fail {
    let message = "this process was forked after its parent had used a device; \
                   fork before the first call, or start the process with exec";
    Fail::new(ACL_ERROR_RT_INTERNAL_ERROR, message)
}

impl ProcessId {
    pub(crate) fn own() -> Result<Self> {
        static OWN: OnceCell<ProcessId> = OnceCell::new();
        let own = OWN.get_or_try_init(|| {
            let id = Self(random()? | 1);
            let bound = socket(SocketType::DGRAM)
                .and_then(|bound| bind(&bound, &address(&id.name("alive"))?).map(|()| bound));
            let bound = bound.map_err(|error| Fail::os("bind a local socket", error))?;
            LIVENESS_SOCKET.store(bound.into_raw_fd(), Relaxed);
            // SAFETY: the handler only stores to atomics and closes a descriptor.
            unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
            Ok(id)
        });
        own.copied()
    }

    /// The name of one of the process's sockets.
    pub(crate) fn name(self, purpose: &str) -> String {
        format!("{purpose}/{:016x}", self.0)
    }

    /// A stopped process counts as alive. The probe needs no thread of that process.
    pub(crate) fn is_alive(self) -> bool {
        let probe = |probe| connect(probe, &address(&self.name("alive"))?);
        socket(SocketType::DGRAM).and_then(probe) != Err(Errno::CONNREFUSED)
    }
}

/// Whether this process has loaded torch_npu.
pub(crate) fn has_torch_npu() -> bool {
    let library = c"libtorch_npu.so";
    // SAFETY: with RTLD_NOLOAD no code is loaded or run, and the close only undoes the open.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !handle.is_null() && libc::dlclose(handle) == 0
    }
}
