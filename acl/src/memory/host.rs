//! Pinned host memory that peers may write at any time.

use std::marker::PhantomData;

use cann_sys::aclrtMemcpyKind;

use super::{Kind, span::OwnedSpan};
use crate::{Device, Element, Result};

/// Pinned host memory with many owners, for one-sided transfer.
///
/// Streams and peers may be writing it, so it never lends a slice: the host copies from and to it,
/// without waiting for anything.
pub struct SharedHostBuffer<T> {
    span: OwnedSpan,
    _type: PhantomData<T>,
}

readable!(SharedHostBuffer, OwnedSpan);
writable!(SharedHostBuffer, &);
castable!(SharedHostBuffer);
shared!(SharedHostBuffer);

impl Device {
    /// Allocates `len` zeros of host memory that can be registered for one-sided transfer. It
    /// starts on a 64 KiB boundary, for which it takes 64 KiB more.
    pub fn alloc_shared_host<T: Element>(self, len: usize) -> Result<SharedHostBuffer<T>> {
        OwnedSpan::allocate(self, Kind::SharedHost, T::DATA_TYPE, len).map(SharedHostBuffer::of)
    }
}

impl<T: Element> SharedHostBuffer<T> {
    /// Fills `destination` with the elements from `offset` on.
    pub fn read(&self, offset: usize, destination: &mut [T]) -> Result<()> {
        let source = self.slice(offset..offset.saturating_add(destination.len()))?;
        let to = destination.as_mut_ptr().cast();
        let bytes = source.byte_len();
        let kind = aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_HOST;
        // SAFETY: both hold `bytes`, and `destination` is a slice, so it is no part of this buffer.
        unsafe { self.device().copy_now(to, source.as_raw(), bytes, kind) }
    }

    /// Overwrites the elements from `offset` on with `source`.
    pub fn write(&self, offset: usize, source: &[T]) -> Result<()> {
        let destination = self.slice_mut(offset..offset.saturating_add(source.len()))?;
        let from = source.as_ptr().cast();
        let bytes = destination.byte_len();
        let kind = aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_HOST;
        // SAFETY: both hold `bytes`, and no Rust reference points into this buffer.
        unsafe {
            self.device()
                .copy_now(destination.as_raw(), from, bytes, kind)
        }
    }

    /// A copy of all elements.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = vec![T::zeroed(); self.len()];
        self.read(0, &mut elements)?;
        Ok(elements)
    }
}
