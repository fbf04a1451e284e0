//! Copies that a stream runs: of a whole view, of rows, and of blocks.

use std::{ffi::c_void, ops::Range};

use cann_sys::aclrtMemcpyKind as Direction;

use super::pieces::{Pieces, Rows};
use crate::{
    AsView, AsViewMut, Device, Dyn, ElementOrDyn, Error, ErrorKind, Event, Operand, Result, Stream,
    View,
    internal::{Deadline, prelude::*, trace_hooks},
    memory::Span,
};

/// A vendor's call blocks, with no deadline, while its stream holds about 2,000 tasks. So a long
/// copy is queued in batches of this many pieces, and has two batches unfinished at most.
const BATCH: usize = 512;
/// The widest row that `aclrtMemcpy2dAsync` takes, in bytes.
const WIDEST_ROW: usize = 5_000_000;
/// The rows of one such call. The vendor takes more, but builds a descriptor for each at once.
const ROWS_PER_CALL: usize = 1 << 16;

impl Stream {
    /// Queues a copy of equal lengths. One end is memory of this stream's device. The other is that
    /// too, or pinned memory, or memory of another device of this process.
    ///
    /// Work on another device is not ordered with the copy: wait for it on the host first. If the
    /// two devices cannot reach each other's memory, the call waits for this stream and copies
    /// through the host.
    ///
    /// # Errors
    /// Fails if the ends differ in type or length, or overlap. A copy through the host fails under
    /// capture, and at the stream's deadline.
    #[doc(alias = "aclrtMemcpyAsync", alias = "aclrtDeviceEnablePeerAccess")]
    pub fn copy<T: ElementOrDyn>(
        &self,
        source: &(impl AsView<T> + ?Sized),
        destination: &mut (impl AsViewMut<T> + ?Sized),
    ) -> Result<()> {
        let from = source.span();
        let to = destination.span();
        if from.len() != to.len() || from.data_type() != to.data_type() {
            let message = format!("the source is {from:?}, but the destination is {to:?}");
            let error = Error::invalid(message).with_hint("their types and lengths must be equal");
            return Err(error.in_call("copy"));
        }
        self.copy_whole(from, to)
    }

    /// Copies between spans of one type and length. Most such copies need no plan.
    fn copy_whole(&self, from: Span<'_>, to: Span<'_>) -> Result<()> {
        let bytes = from.byte_len();
        let are_apart = from.as_ptr().addr().abs_diff(to.as_ptr().addr()) >= bytes;
        let (Ok((direction, None)), true) = (route(from, to, self.device()), are_apart) else {
            let whole = Rows::new(1, from.len());
            return self.copy_pieces("copy", from, to, || Pieces::of_rows(whole, from, to));
        };
        let operands = [
            Operand::memory(from, true, false),
            Operand::memory(to, false, true),
        ];
        // SAFETY: each end holds `bytes` where `direction` says, and the stream keeps both.
        let copy = |_| unsafe { self.queue_copy(to.as_ptr(), from.as_ptr(), bytes, direction) };
        let queued = self.enqueue_own(&operands, copy);
        queued.map_err(|error| self.device().tag_error(error.in_call("copy")))
    }

    /// Queues a copy of rows, between the same kinds of memory as [`copy`](Self::copy). The first
    /// row starts at element 0 of each end, so slice a view to start elsewhere.
    ///
    /// Up to 65,536 rows to or from pinned memory share a vendor call, unless they are captured.
    /// Others take one each. Past 1,024 of those, this waits for the stream to make room.
    ///
    /// ```
    /// # let stream = acl::Device::new(0)?.new_stream()?;
    /// let matrix = stream.upload(&[1, 2, 3, 4, 5, 6])?;
    /// let mut columns = stream.zeros::<i32>(4)?;
    /// let rows = acl::Rows::new(2, 2).with_source_pitch(3);
    /// stream.copy_2d(&matrix.slice(1..)?, &mut columns, rows)?;
    /// assert_eq!(stream.download(&columns)?, [2, 3, 5, 6]);
    /// # Ok::<(), acl::Error>(())
    /// ```
    ///
    /// # Errors
    /// Fails before anything is queued if a pitch is shorter than a row, a row is out of bounds,
    /// or an element is both read and written. If a wait reaches the stream's deadline, some rows
    /// have been queued.
    #[doc(alias = "aclrtMemcpy2dAsync")]
    pub fn copy_2d<T: ElementOrDyn>(
        &self,
        source: &(impl AsView<T> + ?Sized),
        destination: &mut (impl AsViewMut<T> + ?Sized),
        rows: Rows,
    ) -> Result<()> {
        let from = source.span();
        let to = destination.span();
        self.copy_pieces("copy_2d", from, to, || Pieces::of_rows(rows, from, to))
    }

    /// Queues a copy of blocks of `block_len` elements, between the same kinds of memory as
    /// [`copy`](Self::copy). Each pair is the index of a source block and that of its destination.
    ///
    /// Blocks that are neighbours at both ends share a vendor call. Past 1,024 calls, this waits
    /// for the stream to make room.
    ///
    /// ```
    /// # let stream = acl::Device::new(0)?.new_stream()?;
    /// let cache = stream.upload(&[1, 2, 3, 4, 0, 0])?.into_shared();
    /// stream.copy_blocks(&cache, &mut cache.view_mut(), 2, &[(0, 2)])?;
    /// assert_eq!(stream.download(&cache)?, [1, 2, 3, 4, 1, 2]);
    /// # Ok::<(), acl::Error>(())
    /// ```
    ///
    /// # Errors
    /// Fails before anything is queued if a block is out of bounds, is written twice, or is both
    /// read and written. If a wait reaches the stream's deadline, some blocks have been queued.
    #[doc(alias = "aclrtMemcpyBatchAsync")]
    pub fn copy_blocks<T: ElementOrDyn>(
        &self,
        source: &(impl AsView<T> + ?Sized),
        destination: &mut (impl AsViewMut<T> + ?Sized),
        block_len: usize,
        pairs: &[(usize, usize)],
    ) -> Result<()> {
        let from = source.span();
        let to = destination.span();
        let plan = || Pieces::of_blocks(block_len, pairs, from, to);
        self.copy_pieces("copy_blocks", from, to, plan)
    }

    fn copy_pieces(
        &self,
        call: &'static str,
        from: Span<'_>,
        to: Span<'_>,
        plan: impl FnOnce() -> Result<Pieces>,
    ) -> Result<()> {
        let run = || {
            let (direction, peer) = route(from, to, self.device())?;
            let copy = Plan {
                from,
                to,
                direction,
                pieces: plan()?,
            };
            match peer {
                Some(peer) if !self.device().connect(peer)? => self.copy_through_host(&copy),
                _ => self.queue_in_batches(&copy),
            }
        };
        run().map_err(|error| self.device().tag_error(error.in_call(call)))
    }

    fn queue_in_batches(&self, plan: &Plan<'_>) -> Result<()> {
        let count = plan.pieces.count();
        if count <= 1 {
            // SAFETY: this runs within `enqueue_plan`, for the plan's pieces.
            return self.enqueue_plan(plan, || unsafe { self.queue_each(plan, 0..count) });
        }
        let deadline = Deadline::after(self.timeout());
        let is_captured = self.capture_id()?.is_some();
        // The manual does not say that a graph can hold a 2-D copy.
        let mut may_be_native = !is_captured;
        let mut previous = None::<Event>;
        let mut done = 0;
        loop {
            done = self.enqueue_plan(plan, || {
                let rows = done..count.min(done + ROWS_PER_CALL);
                // SAFETY: this runs within `enqueue_plan`, and the range ends by `count`.
                if may_be_native && unsafe { self.queue_natively(plan, rows.clone()) }? {
                    return Ok(rows.end);
                }
                may_be_native = false;
                let end = count.min(done + BATCH);
                // SAFETY: as above.
                unsafe { self.queue_each(plan, done..end) }.map(|()| end)
            })?;
            if done == count {
                return Ok(());
            }
            if !is_captured && let Some(event) = previous.replace(self.record_for_host()?) {
                // The program does not learn of this wait, so it must hide none of its races.
                trace_hooks::internal(|| event.wait(deadline.timeout(), deadline.elapsed()))?;
            }
        }
    }

    /// [`enqueue`](Self::enqueue), with the two ends of `plan` as operands.
    pub(super) fn enqueue_plan<R>(
        &self,
        plan: &Plan<'_>,
        launch: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let ends = [plan.from, plan.to];
        let views = ends.map(View::<Dyn>::of);
        // Neither is given as an output, since the ends may interleave. The pieces are disjoint.
        let operands = [0, 1].map(|end| {
            if ends[end].is_host() || ends[end].device() == self.device() {
                Operand::input(&views[end])
            } else {
                Operand::keep(ends[end].allocation)
            }
        });
        self.enqueue_own(&operands, |_| launch())
    }

    /// Queues each piece in `range` by a call of its own.
    ///
    /// # Safety
    /// It must run within [`enqueue_plan`](Self::enqueue_plan) of `plan`, which has the pieces.
    unsafe fn queue_each(&self, plan: &Plan<'_>, range: Range<usize>) -> Result<()> {
        for piece in range.map(|index| plan.pieces.get(index)) {
            let to = plan.to.ptr_at(piece.to);
            let from = plan.from.ptr_at(piece.from);
            let bytes = piece.len * plan.to.data_type().size();
            // SAFETY: a piece lies within both ends, which the stream keeps.
            unsafe { self.queue_copy(to, from, bytes, plan.direction) }?;
        }
        Ok(())
    }

    /// Queues the pieces in `range` by one call, if the vendor has one that helps. Within a device
    /// it makes a task of each row anyway.
    ///
    /// # Safety
    /// As for [`queue_each`](Self::queue_each).
    unsafe fn queue_natively(&self, plan: &Plan<'_>, range: Range<usize>) -> Result<bool> {
        let Pieces::Rows(rows) = plan.pieces else {
            return Ok(false);
        };
        let size = plan.to.data_type().size();
        let width = rows.len * size;
        if width > WIDEST_ROW || plan.direction == Direction::ACL_MEMCPY_DEVICE_TO_DEVICE {
            return Ok(false);
        }
        let first = plan.pieces.get(range.start);
        // SAFETY: the rows lie within both ends, which the stream keeps.
        let queued = unsafe {
            call!(
                self.device().api(),
                aclrtMemcpy2dAsync(
                    plan.to.ptr_at(first.to),
                    rows.destination_pitch * size,
                    plan.from.ptr_at(first.from),
                    rows.source_pitch * size,
                    width,
                    range.len(),
                    plan.direction,
                    self.raw()
                )
            )
        };
        match queued {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// # Safety
    /// Both addresses must hold `bytes`, where `direction` says, until the copy has run.
    pub(super) unsafe fn queue_copy(
        &self,
        to: *mut c_void,
        from: *mut c_void,
        bytes: usize,
        direction: Direction,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let api = self.device().api();
        let raw = self.raw();
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            call!(
                api,
                aclrtMemcpyAsync(to, bytes, from, bytes, direction, raw)
            )
        }
    }
}

/// The direction of a copy on `device`, and the other device if there is one.
#[inline(always)]
fn route(from: Span<'_>, to: Span<'_>, device: Device) -> Result<(Direction, Option<Device>)> {
    let (direction, first, second) = match (from.is_host(), to.is_host()) {
        _ if from.data_type() != to.data_type() => return Err(no_route(from, to, device)),
        (false, false) => (Direction::ACL_MEMCPY_DEVICE_TO_DEVICE, from, to),
        (true, false) => (Direction::ACL_MEMCPY_HOST_TO_DEVICE, to, to),
        (false, true) => (Direction::ACL_MEMCPY_DEVICE_TO_HOST, from, from),
        (true, true) => return Err(no_route(from, to, device)),
    };
    match (first.device() == device, second.device() == device) {
        (true, true) => Ok((direction, None)),
        (true, false) => Ok((direction, Some(second.device()))),
        (false, true) => Ok((direction, Some(first.device()))),
        (false, false) => Err(no_route(from, to, device)),
    }
}

#[cold]
fn no_route(from: Span<'_>, to: Span<'_>, device: Device) -> Error {
    Error::invalid(if from.data_type() != to.data_type() {
        format!("the source is {from:?}, but the destination is {to:?}; their types must be equal")
    } else if from.is_host() && to.is_host() {
        "a stream cannot copy from host to host; copy the slices instead".into()
    } else {
        format!(
            "the copy of {from:?} to {to:?} is not on the stream's device {}; use a stream of its \
             own device",
            device.logical_id()
        )
    })
}

/// A copy that has been checked.
pub(super) struct Plan<'a> {
    pub(super) from: Span<'a>,
    pub(super) to: Span<'a>,
    direction: Direction,
    pub(super) pieces: Pieces,
}
