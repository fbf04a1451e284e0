//! What HCCL's static destructors do when a process exits.
//!
//! `HcclGetRootInfo` starts a listener, which runs until all ranks have connected or the connect
//! timeout has passed, and a destructor waits for it. In 8.5 another frees what a running
//! `HcclCommPrepare` uses, and from 8.5 one aborts if a first call is still connecting. In hardware
//! mode the mock waits and crashes too, and otherwise explains.

use std::{
    io::{self, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    process,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    error::{Fail, Result},
    platform::Release,
    settings::{as_hardware, settings},
};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The listener of a root info that this process made.
struct Listener {
    /// It gets a datagram when the group has formed, which may happen in other processes.
    socket: UnixDatagram,
    deadline: Instant,
}

static LISTENERS: Mutex<Vec<Listener>> = Mutex::new(Vec::new());
static PREPARES: AtomicUsize = AtomicUsize::new(0);
static CONNECTS: AtomicUsize = AtomicUsize::new(0);
/// The process that registered the handler. A forked child has none of its threads.
static OWNER: OnceLock<u32> = OnceLock::new();

fn address(root_info: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("hccl-mock/root/{root_info}"))
}

/// Starts the listener of the root info that has this random number.
pub(crate) fn start_listener(root_info: &str, timeout: Duration) -> Result {
    let socket = address(root_info)
        .and_then(|address| UnixDatagram::bind_addr(&address))
        .and_then(|socket| socket.set_nonblocking(true).map(|()| socket))
        .map_err(|error| Fail::os("bind a local socket", error))?;
    let deadline = Instant::now() + timeout;
    register_handler();
    longest_wait();
    LISTENERS.lock().push(Listener { socket, deadline });
    Ok(())
}

/// Tells a root info's listener that all ranks have connected.
pub(crate) fn stop_listener(root_info: &str) {
    // This fails if another rank has already stopped it.
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to_addr(&[0], &address(root_info)?)
    });
    longest_wait();
}

/// Drops the listeners that have finished, and says how long the others may still run.
fn longest_wait() -> Option<Duration> {
    let now = Instant::now();
    let mut listeners = LISTENERS.lock();
    listeners.retain(|listener| now < listener.deadline && listener.socket.recv(&mut [0]).is_err());
    listeners
        .iter()
        .map(|listener| listener.deadline - now)
        .max()
}

/// Marks a call as running, until it is dropped.
pub(crate) struct Running(&'static AtomicUsize);

impl Running {
    pub(crate) fn prepare() -> Self {
        Self::counted_in(&PREPARES)
    }

    /// A first call that blocks until its peers connect.
    pub(crate) fn connect() -> Self {
        Self::counted_in(&CONNECTS)
    }

    fn counted_in(count: &'static AtomicUsize) -> Self {
        register_handler();
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

fn register_handler() {
    OWNER.get_or_init(|| {
        // SAFETY: the handler is a plain function. The C library also runs it if we are unloaded.
        unsafe { libc::atexit(at_exit) };
        process::id()
    });
}

extern "C" fn at_exit() {
    if OWNER.get() != Some(&process::id()) {
        return;
    }
    let crashes = settings().release == Release::V8_5 && PREPARES.load(Relaxed) > 0;
    if as_hardware() {
        if crashes {
            // SAFETY: neither call touches memory. The first takes away Rust's own handler.
            unsafe {
                libc::signal(libc::SIGSEGV, libc::SIG_DFL);
                libc::raise(libc::SIGSEGV);
            }
        }
        if CONNECTS.load(Relaxed) > 0 {
            process::abort();
        }
        while longest_wait().is_some() {
            thread::sleep(POLL_INTERVAL);
        }
    } else if crashes {
        explain("crash, because HcclCommPrepare is still running");
    } else if let Some(wait) = longest_wait() {
        let seconds = wait.as_secs_f32().ceil();
        explain(&format!(
            "take {seconds} s, because a root info's group has not formed"
        ));
    }
}

fn explain(effect: &str) {
    let line =
        format!("hccl-mock: on CANN this exit would {effect}; after a failed start, call _exit\n");
    let _ = io::stderr().write_all(line.as_bytes());
}
