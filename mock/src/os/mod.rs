//! What the mock needs from Linux: shared memory, futexes and abstract sockets.

mod file_server;
mod interfaces;
mod notifier;
mod pipe;
mod process;
mod shm;
mod text;

pub(crate) use file_server::{FileServer, Reply, fetch, is_same_user};
pub(crate) use interfaces::{Interface, interfaces};
pub(crate) use notifier::Notifier;
pub(crate) use pipe::Pipe;
pub(crate) use process::{ProcessId, has_torch_npu, is_forked, random, refuse_if_forked};
pub(crate) use shm::{
    HUGE_PAGE, Mapping, discard, file_bytes, file_too_short, make_private, memory_file,
};
pub(crate) use text::SharedText;

/// Part of every socket name. Raise it when anything that processes share changes its layout.
pub(crate) const FORMAT: u32 = 4;

/// The atomics and the futex that [`Notifier`] is built on. The loom model supplies its own.
mod sync {
    pub(super) use std::sync::atomic::{AtomicU32, fence};
    use std::time::Duration;

    use rustix::thread::futex::{self, Flags, Timespec};

    pub(super) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
        let timeout = Timespec::try_from(timeout).ok();
        // Whatever ends the wait, the caller looks at its condition again.
        let _ = futex::wait(word, Flags::empty(), expected, timeout.as_ref());
    }

    pub(super) fn futex_wake(word: &AtomicU32) {
        let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
    }
}
