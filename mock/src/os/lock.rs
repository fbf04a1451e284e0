//! A mutex for sections of a few instructions, and its condition variable.
//!
//! Each atomic read-modify-write shows in the time of a small collective. This mutex takes one,
//! where a mutex whose waiters sleep needs a second in order to unlock.

use std::{
    sync::atomic::{AtomicBool, Ordering::*},
    thread,
    time::Duration,
};

use parking_lot::lock_api::{self, GuardSend, RawMutex};

use super::sync::{AtomicU32, futex_wait, futex_wake};

pub(crate) type Mutex<T> = lock_api::Mutex<SpinLock, T>;
pub(crate) type MutexGuard<'a, T> = lock_api::MutexGuard<'a, SpinLock, T>;

pub(crate) struct SpinLock(AtomicBool);

// SAFETY: only the thread whose swap finds `false` holds the lock, until it stores `false` again.
unsafe impl RawMutex for SpinLock {
    #[allow(clippy::declare_interior_mutable_const)]
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.contend();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}

impl SpinLock {
    #[cold]
    fn contend(&self) {
        for attempt in 0u64.. {
            match attempt {
                0..32 => std::hint::spin_loop(),
                32..64 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(50)),
            }
            if !self.0.load(Relaxed) && self.try_lock() {
                return;
            }
        }
    }
}

/// A wait may end for no reason. A notification may come after the mutex is unlocked.
#[derive(Default)]
pub(crate) struct Condvar {
    notifications: AtomicU32,
    waiters: AtomicU32,
}

impl Condvar {
    pub(crate) fn notify_all(&self) {
        if self.waiters.load(Relaxed) > 0 {
            self.notifications.fetch_add(1, Relaxed);
            futex_wake(&self.notifications);
        }
    }

    /// A timeout too long for the kernel is for ever.
    pub(crate) fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, timeout: Duration) {
        let seen = self.notifications.load(Relaxed);
        self.waiters.fetch_add(1, Relaxed);
        MutexGuard::unlocked(guard, || futex_wait(&self.notifications, seen, timeout));
        self.waiters.fetch_sub(1, Relaxed);
    }
}
