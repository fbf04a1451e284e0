//! Sleeping until another thread or process signals a change.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
    time::Duration,
};

use super::sync::{AtomicU32, fence, futex_wait, futex_wake};

/// An event count on a futex. It may lie in shared memory, where zeroes are a valid value.
///
/// A waiter calls `prepare_wait`, checks its condition again, and then calls `sleep`. Whoever
/// changes the condition calls `notify` afterwards, which makes a system call only if there is a
/// waiter.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Notifier {
    /// Twice the number of notifications, plus one while there is a waiter.
    word: AtomicU32,
}

impl Notifier {
    /// Registers a waiter, and returns the epoch for [`sleep`](Self::sleep).
    pub(crate) fn prepare_wait(&self) -> u32 {
        let epoch = self.word.fetch_or(1, Acquire) | 1;
        fence(SeqCst);
        epoch
    }

    /// Returns at once if there has been a notification since `epoch` was taken.
    pub(crate) fn sleep(&self, epoch: u32, timeout: Duration) {
        futex_wait(&self.word, epoch, timeout);
    }

    #[inline]
    pub(crate) fn notify(&self) {
        self.notify_if(|| true);
    }

    /// Notifies if `ready`, which sees what every earlier caller had stored. So of several threads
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
