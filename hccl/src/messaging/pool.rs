//! Host memory that is registered once and lent in blocks.

use std::{
    cell::UnsafeCell,
    fmt,
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
};

use acl::{Element, internal::prelude::*};
use parking_lot::Mutex;

use super::transport::Registration;
use crate::{Error, ErrorKind, Result};

/// Equal blocks of host memory, from [`Endpoint::pool`](super::Endpoint::pool).
///
/// Clones share the blocks. The memory is unregistered and freed after the last clone and the last
/// block are gone.
#[doc(alias = "HcclUnregisterMemory", alias = "HcclUnregisterBuffer")]
#[derive(Clone)]
pub struct Pool<T>(Arc<Shared<T>>);

struct Shared<T> {
    /// Declared before `memory`, and so dropped before it.
    _registration: Registration,
    memory: Vec<UnsafeCell<T>>,
    block_len: usize,
    /// The first element of each block that is not lent.
    free: Mutex<Vec<usize>>,
}

// SAFETY: `memory` is reached only through blocks, and `free` gives each range to one at a time.
unsafe impl<T: Send + Sync> Sync for Shared<T> {}

impl<T: Element> Pool<T> {
    pub(super) fn new(
        blocks: usize,
        block_len: usize,
        register: impl FnOnce(usize, usize) -> Result<Registration>,
    ) -> Result<Self> {
        let len = blocks.saturating_mul(block_len);
        let shape = format!("{blocks} blocks of {block_len} elements");
        if len == 0 {
            return Err(Error::invalid(format!("a pool of {shape} is empty")));
        }
        let mut memory = Vec::new();
        memory.try_reserve_exact(len).map_err(|_| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("no host memory for {shape}"),
            )
        })?;
        memory.resize_with(len, || UnsafeCell::new(T::zeroed()));
        let address = memory.as_ptr().expose_provenance();
        Ok(Self(Arc::new(Shared {
            _registration: register(address, size_of_val(&memory[..]))?,
            memory,
            block_len,
            free: Mutex::new((0..len).step_by(block_len).rev().collect()),
        })))
    }

    /// Lends the first `len` elements of a block. They hold what its last user left.
    ///
    /// Fails with [`ErrorKind::NotReady`] while all blocks are lent.
    pub fn take(&self, len: usize) -> Result<Block<T>> {
        let pool = Arc::clone(&self.0);
        if len > pool.block_len {
            return Err(Error::invalid(format!(
                "{len} elements do not fit the pool's blocks of {}",
                pool.block_len
            )));
        }
        let start = pool.free.lock().pop().ok_or_else(|| {
            let message = "all blocks of the pool are in use; drop one first";
            Error::new(ErrorKind::NotReady, message)
        })?;
        Ok(Block { pool, start, len })
    }

    /// The number of blocks that are not lent.
    pub fn available(&self) -> usize {
        self.0.free.lock().len()
    }
}

impl<T: Element> fmt::Debug for Pool<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("block_len", &self.0.block_len)
            .field("available", &self.available())
            .finish()
    }
}

/// A slice of a [`Pool`], to which it returns when it is dropped.
pub struct Block<T> {
    pool: Arc<Shared<T>>,
    start: usize,
    len: usize,
}

impl<T> Block<T> {
    fn first(&self) -> *mut T {
        UnsafeCell::raw_get(self.pool.memory[self.start..][..self.len].as_ptr())
    }
}

impl<T> Deref for Block<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the range is initialised and in bounds, and no other block has it.
        unsafe { slice::from_raw_parts(self.first(), self.len) }
    }
}

impl<T> DerefMut for Block<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`; the elements lie in `UnsafeCell`s.
        unsafe { slice::from_raw_parts_mut(self.first(), self.len) }
    }
}

impl<T> Drop for Block<T> {
    fn drop(&mut self) {
        self.pool.free.lock().push(self.start);
    }
}

impl<T: fmt::Debug> fmt::Debug for Block<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
