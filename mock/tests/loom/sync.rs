//! Stand-ins for the mutex, the condition variable and the futex, built on loom's primitives.

use std::{
    ops::{Deref, DerefMut},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

pub use loom::sync::atomic::{AtomicU64, fence};

/// A wait of a multiple of this ends by itself, as the worker's tick does.
pub const TICK: Duration = Duration::from_millis(1);

pub struct Mutex<T>(loom::sync::Mutex<T>);

/// It is empty only during a wait.
pub struct MutexGuard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>, &'a Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.0.lock().unwrap()), self)
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

#[derive(Default)]
pub struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.0 = guard.0.take().map(|held| self.0.wait(held).unwrap());
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, timeout: Duration) {
        if timeout == Duration::MAX {
            return self.wait(guard);
        }
        guard.0 = None;
        loom::thread::yield_now();
        guard.0 = Some(guard.1.0.lock().unwrap());
    }
}

/// A futex word, with the kernel's queue for it.
#[derive(Default)]
pub struct AtomicU32(
    loom::sync::atomic::AtomicU32,
    loom::sync::Mutex<()>,
    loom::sync::Condvar,
);

impl Deref for AtomicU32 {
    type Target = loom::sync::atomic::AtomicU32;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

pub fn futex_wait(word: &AtomicU32, expected: u32, _: Duration) {
    let queue = word.1.lock().unwrap();
    if word.load(Relaxed) == expected {
        drop(word.2.wait(queue));
    }
}

pub fn futex_wake(word: &AtomicU32) {
    drop(word.1.lock());
    word.2.notify_all();
}
