//! Sleeping until another thread or process has news.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
    time::Duration,
};

use super::sync::{AtomicU32, fence, futex_wait, futex_wake};

/// A doorbell that may lie in shared memory, where zeroes are a valid one.
///
/// A sleeper arms it, looks at its condition once more, and then sleeps. Whoever changes the
/// condition rings afterwards, which makes no system call unless the bell is armed.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Notifier {
    /// Twice the number of rings, plus one while armed.
    word: AtomicU32,
}

impl Notifier {
    /// Returns the ticket for [`sleep`](Self::sleep).
    pub(crate) fn prepare_wait(&self) -> u32 {
        let epoch = self.word.fetch_or(1, Acquire) | 1;
        fence(SeqCst);
        epoch
    }

    /// Returns at once if the bell has rung since `epoch` was taken.
    pub(crate) fn sleep(&self, epoch: u32, timeout: Duration) {
        futex_wait(&self.word, epoch, timeout);
    }

    #[inline]
    pub(crate) fn notify(&self) {
        self.notify_if(|| true);
    }

    /// Rings if `ready`, which sees what every earlier ringer had stored. So of several threads
    /// that each do a part, at least the last finds that all is done.
    #[inline]
    pub(crate) fn notify_if(&self, ready: impl FnOnce() -> bool) {
        fence(SeqCst);
        let word = self.word.load(Relaxed);
        if word & 1 == 1
            && ready()
            && self
                .word
                .compare_exchange(word, word.wrapping_add(1), Release, Relaxed)
                .is_ok()
        {
            futex_wake(&self.word);
        }
    }
}
