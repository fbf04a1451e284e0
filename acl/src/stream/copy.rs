//! Copies that a stream runs: of a whole view, of rows, and of blocks.

use std::{collections::VecDeque, ffi::c_void, ops::Range};

use cann_sys::aclrtMemcpyKind as Direction;

use super::{
    LockedQueue,
    pieces::{Pieces, Rows},
};
use crate::{
    AsView, AsViewMut, Device, Dyn, ElementOrDyn, Error, ErrorKind, Event, Operand, Result, Stream,
    View,
    event::EventKind,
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
        let whole = Rows::new(1, from.len());
        self.copy_pieces("copy", from, to, || Pieces::of_rows(whole, from, to))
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
        let deadline = (count > BATCH).then(|| Deadline::after(self.timeout()));
        let mut unfinished = VecDeque::<Event>::new();
        let mut done = 0;
        loop {
            self.core.with_queue(|queue| {
                done += plan.launch(queue, done)?;
                if done < count && !queue.is_captured() {
                    unfinished.push_back(queue.record(EventKind::HostOnly)?);
                }
                Ok(())
            })?;
            if done == count {
                return Ok(());
            }
            if unfinished.len() > 1
                && let Some((event, deadline)) = unfinished.pop_front().zip(deadline)
            {
                // The program does not learn of this wait, so it must hide none of its races.
                trace_hooks::internal(|| event.wait(deadline.timeout(), deadline.elapsed()))?;
            }
        }
    }
}

/// The direction of a copy on `device`, and the other device if there is one.
fn route(from: Span<'_>, to: Span<'_>, device: Device) -> Result<(Direction, Option<Device>)> {
    if from.data_type() != to.data_type() {
        return Err(Error::invalid(format!(
            "the source is {from:?}, but the destination is {to:?}; their types must be equal"
        )));
    }
    let direction = match (from.is_host(), to.is_host()) {
        (false, false) => Direction::ACL_MEMCPY_DEVICE_TO_DEVICE,
        (true, false) => Direction::ACL_MEMCPY_HOST_TO_DEVICE,
        (false, true) => Direction::ACL_MEMCPY_DEVICE_TO_HOST,
        (true, true) => {
            let message = "a stream cannot copy from host to host; copy the slices instead";
            return Err(Error::invalid(message));
        }
    };
    let on_devices = [from, to].into_iter().filter(|end| !end.is_host());
    let mut devices = on_devices.map(|end| end.device());
    if devices.clone().all(|found| found != device) {
        return Err(Error::invalid(format!(
            "the copy of {from:?} to {to:?} is not on the stream's device {}; use a stream of its \
             own device",
            device.logical_id()
        )));
    }
    Ok((direction, devices.find(|&found| found != device)))
}

/// A copy that has been checked.
pub(super) struct Plan<'a> {
    pub(super) from: Span<'a>,
    pub(super) to: Span<'a>,
    direction: Direction,
    pub(super) pieces: Pieces,
}

impl Plan<'_> {
    /// Keeps both ends, and queues some of the pieces from `first` on. Returns how many.
    fn launch(&self, queue: &mut LockedQueue<'_>, first: usize) -> Result<usize> {
        let [near, far] = if self.to.is_host() || self.to.device() != queue.core().device {
            [self.from, self.to]
        } else {
            [self.to, self.from]
        };
        // Both are given as inputs, since the ends may interleave, and the pieces are disjoint.
        let views = [near, far].map(View::<Dyn>::of);
        let operands = views.each_ref().map(Operand::input);
        let operands = if far.is_host() || far.device() == near.device() {
            &operands[..]
        } else {
            queue.keep_memory(far.allocation);
            &operands[..1]
        };
        let up_to = |most: usize| first..self.pieces.count().min(first + most);
        queue.launch(operands, |queue| {
            // SAFETY: the stream now keeps both ends.
            if unsafe { self.queue_natively(queue, up_to(ROWS_PER_CALL)) }? {
                return Ok(up_to(ROWS_PER_CALL).len());
            }
            for piece in up_to(BATCH).map(|index| self.pieces.get(index)) {
                let to = self.to.ptr_at(piece.to);
                let from = self.from.ptr_at(piece.from);
                let bytes = piece.len * self.to.data_type().size();
                // SAFETY: a piece lies within both ends, which the stream now keeps.
                unsafe { queue.copy(to, from, bytes, self.direction) }?;
            }
            Ok(up_to(BATCH).len())
        })
    }

    /// Queues the pieces in `range` by one call, if the vendor has one that helps. Within a device
    /// it makes a task of each row anyway, and its manual does not say that a graph can hold one.
    ///
    /// # Safety
    /// The stream must keep both ends.
    unsafe fn queue_natively(&self, queue: &LockedQueue<'_>, range: Range<usize>) -> Result<bool> {
        let Pieces::Rows(rows) = self.pieces else {
            return Ok(false);
        };
        let size = self.to.data_type().size();
        let width = rows.len * size;
        if range.len() < 2
            || width > WIDEST_ROW
            || self.direction == Direction::ACL_MEMCPY_DEVICE_TO_DEVICE
            || queue.is_captured()
        {
            return Ok(false);
        }
        let first = self.pieces.get(range.start);
        // SAFETY: the rows lie within both ends, which the caller has kept.
        let queued = unsafe {
            call!(
                queue.core().device.api(),
                aclrtMemcpy2dAsync(
                    self.to.ptr_at(first.to),
                    rows.destination_pitch * size,
                    self.from.ptr_at(first.from),
                    rows.source_pitch * size,
                    width,
                    range.len(),
                    self.direction,
                    queue.raw()
                )
            )
        };
        match queued {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}

impl LockedQueue<'_> {
    /// # Safety
    /// Both addresses must hold `bytes`, where `direction` says, until the copy has run.
    pub(super) unsafe fn copy(
        &self,
        to: *mut c_void,
        from: *mut c_void,
        bytes: usize,
        direction: Direction,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let api = self.core().device.api();
        let raw = self.raw();
        // SAFETY: the caller vouches for the ranges, and the locked queue holds the stream open.
        unsafe {
            call!(
                api,
                aclrtMemcpyAsync(to, bytes, from, bytes, direction, raw)
            )
        }
    }
}
