//! What a piece of work reads, writes or needs alive.

use std::{any::Any, ffi::c_void, fmt, ops::Range, ptr, sync::Arc};

use smallvec::SmallVec;

use super::{AsKeepAlive, KeepAlive, LockedQueue};
use crate::{
    AnyView, AnyViewMut, Device, Error, Result,
    internal::prelude::*,
    memory::{Allocation, Kind, Span},
};

/// Up to this many operands are quicker to compare in pairs than to sort.
const FEW: usize = 12;

/// Something that work queued by [`Stream::enqueue`](crate::Stream::enqueue) uses.
#[derive(Clone, Copy)]
pub struct Operand<'a>(Use<'a>);

#[derive(Clone, Copy)]
enum Use<'a> {
    Memory {
        span: Span<'a>,
        reads: bool,
        writes: bool,
    },
    KeepAlive(&'a dyn AsKeepAlive),
}

impl<'a> Operand<'a> {
    /// Memory that the work reads.
    #[inline]
    pub fn input(view: &'a (impl AnyView + ?Sized)) -> Self {
        Self::memory(view.span(), true, false)
    }

    /// Memory that the work writes.
    #[inline]
    pub fn output(view: &'a mut (impl AnyViewMut + ?Sized)) -> Self {
        Self::memory((*view).span(), false, true)
    }

    /// Memory that the work reads and writes.
    #[inline]
    pub fn in_place(view: &'a mut (impl AnyViewMut + ?Sized)) -> Self {
        Self::memory((*view).span(), true, true)
    }

    /// Anything else that must outlive the work, such as a tensor descriptor.
    ///
    /// The stream's share is dropped on whichever thread sees the work finish. A panic there is
    /// logged, and goes no further.
    #[inline]
    pub fn keep(value: &'a Arc<impl Any + Send + Sync>) -> Self {
        Self(Use::KeepAlive(value))
    }

    #[inline]
    pub(crate) fn memory(span: Span<'a>, reads: bool, writes: bool) -> Self {
        Self(Use::Memory {
            span,
            reads,
            writes,
        })
    }

    /// The address of the memory, or null for [`keep`](Self::keep).
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.access()
            .map_or(ptr::null_mut(), |(span, ..)| span.as_ptr())
    }

    #[inline]
    pub(super) fn kind(&self) -> Option<&'a Kind> {
        self.access().map(|(span, ..)| &span.allocation.kind)
    }

    /// The memory that work on `device` uses, unless that will refuse it. Another device's memory
    /// is given as a kept value.
    #[inline]
    pub(crate) fn allocation_for(&self, device: Device) -> Option<&'a Allocation> {
        match self.0 {
            Use::Memory { span, .. } => (span.device() == device).then_some(&**span.allocation),
            Use::KeepAlive(value) => value.as_any().downcast_ref(),
        }
    }

    #[inline(always)]
    pub(super) fn keep_in(&self, queue: &mut LockedQueue<'_>) {
        match self.0 {
            Use::Memory { span, .. } => queue.keep_memory(span.allocation),
            Use::KeepAlive(value) => queue.keep(value),
        }
    }

    pub(crate) fn to_keep_alive(self) -> KeepAlive {
        match self.0 {
            Use::Memory { span, .. } => span.allocation.to_keep_alive(),
            Use::KeepAlive(value) => value.to_keep_alive(),
        }
    }

    /// The addresses used, unless there are none, and whether they are written.
    #[inline]
    fn bytes(&self) -> Option<(Range<usize>, bool)> {
        let (span, _, writes) = self.access()?;
        let start = span.as_ptr().addr();
        (!span.is_empty()).then(|| (start..start + span.byte_len(), writes))
    }
}

/// What `hccl` and `lccl` need of an operand.
pub trait OperandExt<'a> {
    /// The memory, and whether it is read and written.
    fn access(&self) -> Option<(Span<'a>, bool, bool)>;
}

impl<'a> OperandExt<'a> for Operand<'a> {
    #[inline]
    fn access(&self) -> Option<(Span<'a>, bool, bool)> {
        match self.0 {
            Use::Memory {
                span,
                reads,
                writes,
            } => Some((span, reads, writes)),
            Use::KeepAlive(_) => None,
        }
    }
}

impl fmt::Debug for Operand<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.access() {
            Some((span, _, true)) => write!(f, "the output {span:?}"),
            Some((span, _, false)) => write!(f, "the input {span:?}"),
            None => f.write_str("a kept value"),
        }
    }
}

/// Refuses memory of another device, and an output that overlaps another operand.
#[inline(always)]
pub(super) fn check(operands: &[Operand<'_>], device: Device) -> Result<()> {
    for operand in operands {
        if let Some((span, ..)) = operand.access()
            && span.device() != device
            && !span.is_host()
        {
            return Err(on_other_device(operand, device));
        }
    }
    match operands {
        [] | [_] => Ok(()),
        [a, b] => check_pair(a, b),
        few if few.len() <= FEW => check_few(few),
        many => check_many(many),
    }
}

#[inline(always)]
fn check_pair(a: &Operand<'_>, b: &Operand<'_>) -> Result<()> {
    match (a.bytes(), b.bytes()) {
        (Some((x, writes_x)), Some((y, writes_y)))
            if (writes_x || writes_y) && x.start < y.end && y.start < x.end =>
        {
            Err(overlap(a, b))
        }
        _ => Ok(()),
    }
}

/// Compares each output with all other operands.
fn check_few(operands: &[Operand<'_>]) -> Result<()> {
    for (index, output) in operands.iter().enumerate() {
        if let Use::Memory { writes: true, .. } = output.0 {
            let (before, from_output) = operands.split_at(index);
            for other in before {
                check_pair(other, output)?;
            }
            for other in &from_output[1..] {
                check_pair(output, other)?;
            }
        }
    }
    Ok(())
}

/// Sorts the operands by address. One that overlaps any earlier operand then overlaps the earlier
/// input or output that ends last, so only those two are compared with it.
fn check_many(operands: &[Operand<'_>]) -> Result<()> {
    let with_bytes = |operand| Some((Operand::bytes(operand)?, operand));
    let mut sorted: SmallVec<[_; 32]> = operands.iter().filter_map(with_bytes).collect();
    sorted.sort_unstable_by_key(|((bytes, _), _)| bytes.start);
    let mut furthest = [None, None];
    for ((bytes, writes), operand) in sorted {
        for (_, earlier) in furthest.into_iter().flatten() {
            check_pair(earlier, operand)?;
        }
        let furthest = &mut furthest[usize::from(writes)];
        if furthest.is_none_or(|(end, _)| end < bytes.end) {
            *furthest = Some((bytes.end, operand));
        }
    }
    Ok(())
}

#[cold]
fn on_other_device(operand: &Operand<'_>, device: Device) -> Error {
    Error::invalid(format!(
        "{operand:?} is not on the stream's device {}; use a stream of its own device",
        device.logical_id()
    ))
}

#[cold]
fn overlap(a: &Operand<'_>, b: &Operand<'_>) -> Error {
    Error::invalid(format!(
        "{a:?} overlaps {b:?}; use separate memory, or the call's in-place form"
    ))
}
