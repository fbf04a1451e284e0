//! A run of elements within an allocation: what every buffer and view is, under its type.

use std::{
    borrow::Borrow,
    ffi::c_void,
    fmt,
    ops::{Bound, RangeBounds},
    ptr,
    sync::Arc,
};

use super::{Allocation, Kind, owner::Owner};
use crate::{DataType, Device, Error, Result, internal::prelude::*};

/// Elements that lie within the allocation, aligned to their size.
#[derive(Clone, Copy)]
pub struct SpanOf<A> {
    pub(crate) allocation: A,
    address: usize,
    len: usize,
    data_type: DataType,
}

/// A borrowed run of elements.
pub type Span<'a> = SpanOf<&'a Arc<Allocation>>;

pub(crate) type OwnedSpan = SpanOf<Owner>;

fn byte_len(data_type: DataType, len: usize) -> Result<usize> {
    let bytes = len.checked_mul(data_type.size());
    bytes
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or_else(|| Error::invalid(format!("{len} elements of {data_type} exceed any memory")))
}

impl OwnedSpan {
    pub(crate) fn allocate(
        device: Device,
        kind: Kind,
        data_type: DataType,
        len: usize,
    ) -> Result<Self> {
        let allocation = Allocation::new(device, kind, byte_len(data_type, len)?)?;
        Self::whole(allocation, data_type, len)
    }

    /// All of what `allocate` gives for their size in bytes, which suits any element.
    pub(crate) fn allocate_with(
        data_type: DataType,
        len: usize,
        allocate: impl FnOnce(usize) -> Result<Arc<Allocation>>,
    ) -> Result<Self> {
        let allocation = Owner::new(allocate(byte_len(data_type, len)?)?);
        Ok(Self {
            address: allocation.start(),
            allocation,
            len,
            data_type,
        })
    }

    pub(crate) fn whole(allocation: Allocation, data_type: DataType, len: usize) -> Result<Self> {
        let address = allocation.start();
        let fits = address.checked_add(byte_len(data_type, len)?).is_some();
        if !fits || (address == 0 && len > 0) || !address.is_multiple_of(data_type.size()) {
            return Err(Error::invalid(format!(
                "{address:#x} cannot hold {len} elements of {data_type}: the address must be a \
                 multiple of their size, and not null"
            )));
        }
        Ok(Self {
            allocation: Owner::new(Arc::new(allocation)),
            address,
            len,
            data_type,
        })
    }
}

#[allow(missing_docs)]
impl<A: Borrow<Arc<Allocation>>> SpanOf<A> {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn byte_len(&self) -> usize {
        self.len * self.data_type.size()
    }

    #[inline]
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The address of element `index`, which the caller has checked.
    #[inline]
    pub fn ptr_at(&self, index: usize) -> *mut c_void {
        self.as_ptr()
            .wrapping_byte_add(index * self.data_type.size())
    }

    #[inline]
    pub fn device(&self) -> Device {
        self.allocation.borrow().device
    }

    #[inline]
    pub fn is_host(&self) -> bool {
        self.allocation.borrow().is_host()
    }

    /// Whether it is from [`Stream::alloc`](crate::Stream::alloc).
    #[inline]
    pub fn is_pooled(&self) -> bool {
        matches!(self.allocation.borrow().kind, Kind::Pooled(_))
    }

    /// Refuses host memory for the argument `name`.
    #[inline]
    pub fn require_device(&self, name: &str) -> Result<()> {
        if !self.is_host() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{name} is host memory, where device memory is needed; move the data with \
             `Stream::copy`"
        )))
    }

    #[inline]
    pub(crate) fn borrowed(&self) -> Span<'_> {
        self.with(self.allocation.borrow())
    }

    pub(crate) fn owned(&self) -> OwnedSpan {
        self.with(Owner::new(Arc::clone(self.allocation.borrow())))
    }

    #[inline]
    fn with<B>(&self, allocation: B) -> SpanOf<B> {
        SpanOf {
            allocation,
            address: self.address,
            len: self.len,
            data_type: self.data_type,
        }
    }

    #[inline]
    pub(crate) fn slice(mut self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let len = self.len;
            return Err(Error::invalid(format!(
                "the range {start}..{end} does not lie within {len} elements"
            )));
        }
        self.address += start * self.data_type.size();
        self.len = end - start;
        Ok(self)
    }

    /// The same bytes, as elements of another type.
    pub(crate) fn cast(mut self, data_type: DataType) -> Result<Self> {
        let bytes = self.byte_len();
        let size = data_type.size();
        if !bytes.is_multiple_of(size) || !self.address.is_multiple_of(size) {
            return Err(Error::invalid(format!(
                "{bytes} bytes at {:#x} are no run of {data_type}: both must be multiples of \
                 {size}",
                self.address
            )));
        }
        self.len = bytes / size;
        self.data_type = data_type;
        Ok(self)
    }

    pub(crate) fn require_type(self, data_type: DataType) -> Result<Self> {
        match self.data_type {
            held if held == data_type => Ok(self),
            held => Err(Error::invalid(format!(
                "the buffer holds {held}, not {data_type}; `cast` reads its bytes as another type"
            ))),
        }
    }
}

impl<A: Borrow<Arc<Allocation>>> fmt::Debug for SpanOf<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "[{}; {}] at {:#x}",
            self.data_type, self.len, self.address
        )?;
        if self.is_host() {
            f.write_str(" on the host")
        } else {
            write!(f, " on device {}", self.device().logical_id())
        }
    }
}
