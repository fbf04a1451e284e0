//! Owned device memory.

use std::{ffi::c_void, marker::PhantomData};

use super::{Allocation, Kind, span::OwnedSpan};
use crate::{DataType, Device, Dyn, Element, ElementOrDyn, Result};

/// Device memory with one owner.
///
/// It can be dropped at any time: work that is queued on it keeps the memory.
pub struct DeviceBuffer<T> {
    span: OwnedSpan,
    _type: PhantomData<T>,
}

/// Device memory with many owners, any of which can write it: a KV cache, say, that kernels,
/// collectives and peers use at once.
///
/// A call whose output overlaps another of its arguments fails. Between calls, order is up to you.
pub struct SharedBuffer<T> {
    span: OwnedSpan,
    _type: PhantomData<T>,
}

readable!(DeviceBuffer, OwnedSpan);
writable!(DeviceBuffer, &mut);
castable!(DeviceBuffer);
readable!(SharedBuffer, OwnedSpan);
writable!(SharedBuffer, &);
castable!(SharedBuffer);
shared!(SharedBuffer);

impl Device {
    /// Allocates `len` elements, whose values are unspecified.
    ///
    /// If memory has run out, this frees the cache of [`Stream::alloc`](crate::Stream::alloc), and
    /// waits up to 5 seconds for queued work that holds dropped buffers.
    ///
    /// # Errors
    /// `OutOfMemory` if the device has too little, and `InvalidInput` if the size in bytes
    /// overflows.
    #[doc(alias = "aclrtMalloc")]
    pub fn alloc<T: Element>(self, len: usize) -> Result<DeviceBuffer<T>> {
        OwnedSpan::allocate(self, Kind::Device, T::DATA_TYPE, len).map(DeviceBuffer::of)
    }

    /// Like [`alloc`](Self::alloc), of a type that is chosen at run time.
    pub fn alloc_dyn(self, data_type: DataType, len: usize) -> Result<DeviceBuffer<Dyn>> {
        OwnedSpan::allocate(self, Kind::Device, data_type, len).map(DeviceBuffer::of)
    }

    /// Like [`alloc`](Self::alloc), in huge pages and from a 2 MiB boundary, as one-sided transfer
    /// requires. It takes 2 MiB more than it holds.
    pub fn alloc_aligned<T: Element>(self, len: usize) -> Result<SharedBuffer<T>> {
        OwnedSpan::allocate(self, Kind::Aligned, T::DATA_TYPE, len).map(SharedBuffer::of)
    }
}

impl<T: Element> DeviceBuffer<T> {
    /// Takes in device memory from another allocator. It is never freed here: `owner` is dropped
    /// instead, once this buffer is gone and its queued work is known to have run.
    ///
    /// For a type that is chosen at run time, take in bytes and [`cast_dyn`](Self::cast_dyn).
    ///
    /// # Safety
    /// `address` must be the start of `len` elements on `device`, which stay allocated for as long
    /// as `owner` lives.
    pub unsafe fn from_raw(
        device: Device,
        address: *mut c_void,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let allocation = Allocation::foreign(device, address, bytes, Box::new(owner));
        OwnedSpan::whole(allocation, T::DATA_TYPE, len).map(Self::of)
    }
}

impl<T: ElementOrDyn> DeviceBuffer<T> {
    /// Gives the memory many owners.
    pub fn into_shared(self) -> SharedBuffer<T> {
        SharedBuffer::of(self.span)
    }
}

impl<T: ElementOrDyn> From<DeviceBuffer<T>> for SharedBuffer<T> {
    fn from(buffer: DeviceBuffer<T>) -> Self {
        buffer.into_shared()
    }
}
