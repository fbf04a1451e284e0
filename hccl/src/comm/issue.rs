//! What all operations share: checking arguments, and queueing the C call.

use std::{ffi::c_void, fmt, ops::Deref};

use acl::internal::{Call, RawHandle, Span, prelude::*};
use cann_sys::{Api, HcclDataType};

use super::{Comm, connections::Signature, first_call::c_name, rules::Kind};
use crate::{
    DataType, Error, Operand, Result, Stream,
    internal::arguments::{even_share, require_member, require_same_type, span_of},
};

/// The most elements that one call takes.
pub(super) const MAX_COUNT: usize = 0x7_FFFF_FFFF;

/// A buffer argument.
#[derive(Clone, Copy)]
pub(super) struct Buffer<'a> {
    pub(super) operand: Operand<'a>,
    pub(super) span: Span<'a>,
}

impl<'a> Buffer<'a> {
    #[inline]
    pub(super) fn input(view: &'a (impl acl::AnyView + ?Sized)) -> Self {
        Self::of(Operand::input(view))
    }

    #[inline]
    pub(super) fn output(view: &'a mut (impl acl::AnyViewMut + ?Sized)) -> Self {
        Self::of(Operand::output(view))
    }

    #[inline]
    pub(super) fn in_place(view: &'a mut (impl acl::AnyViewMut + ?Sized)) -> Self {
        Self::of(Operand::in_place(view))
    }

    #[inline]
    fn of(operand: Operand<'a>) -> Self {
        let span = span_of(&operand);
        Self { operand, span }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.span.len()
    }

    #[inline]
    pub(super) fn data_type(&self) -> DataType {
        self.span.data_type()
    }

    #[inline]
    pub(super) fn ptr(&self) -> *mut c_void {
        self.span.as_ptr()
    }

    /// The address of element `index`, which the caller has checked, for a call on any thread.
    #[inline]
    pub(super) fn address(&self, index: usize) -> RawHandle {
        RawHandle::new(self.span.ptr_at(index))
    }

    /// Requires `needed` elements in the argument `name`, for the reason `why`.
    #[inline]
    pub(super) fn require_len(
        &self,
        name: &str,
        needed: usize,
        why: fmt::Arguments<'_>,
    ) -> Result<()> {
        match self.len() {
            len if len == needed => Ok(()),
            len => Err(wrong_length(name, len, needed, why)),
        }
    }
}

#[cold]
pub(super) fn wrong_length(name: &str, len: usize, needed: usize, why: fmt::Arguments) -> Error {
    Error::invalid(format!(
        "{name} holds {len} elements, but needs {needed} ({why})"
    ))
}

/// The operands of a call that has one buffer less when it runs in place, or off the root.
pub(super) struct Operands<'a>([Operand<'a>; 2], usize);

impl<'a> Operands<'a> {
    /// Call it early, while the buffers are still in registers. Copying them from the stack is
    /// measurably slower in the binding's benchmark.
    #[inline]
    pub(super) fn new(sometimes: Option<Buffer<'a>>, always: Buffer<'a>) -> Self {
        let second = sometimes.unwrap_or(always);
        Self(
            [always.operand, second.operand],
            1 + usize::from(sometimes.is_some()),
        )
    }
}

impl<'a> Deref for Operands<'a> {
    type Target = [Operand<'a>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0[..self.1]
    }
}

/// What a C call needs besides its buffers.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) api: &'static Api,
    pub(super) comm: *mut c_void,
    pub(super) stream: *mut c_void,
    pub(super) is_captured: bool,
}

impl Comm {
    /// Checks what holds for every buffer, and gives its type.
    #[inline]
    pub(super) fn check_buffer(
        &self,
        kind: Kind,
        name: &str,
        buffer: &Buffer<'_>,
    ) -> Result<HcclDataType> {
        buffer.span.require_device(name)?;
        self.rules.check(kind, buffer.span.data_type())?;
        Ok(buffer.span.data_type().to_c())
    }

    /// Like [`check_buffer`](Self::check_buffer), for two buffers that must be of one type.
    #[inline]
    pub(super) fn check_buffers(
        &self,
        kind: Kind,
        send: &Buffer<'_>,
        recv: &Buffer<'_>,
    ) -> Result<HcclDataType> {
        recv.span.require_device("recv")?;
        require_same_type(send.span, recv.span)?;
        self.check_buffer(kind, "send", send)
    }

    /// `rank`, if the group has it.
    #[inline]
    pub(super) fn peer(&self, name: &str, rank: usize) -> Result<u32> {
        require_member(name, rank, self.size)?;
        Ok(rank as u32)
    }

    /// Requires `count` elements for each rank in the argument `name`.
    #[inline]
    pub(super) fn require_len_for_all(
        &self,
        name: &str,
        buffer: &Buffer<'_>,
        count: usize,
    ) -> Result<()> {
        let why = format_args!("{} ranks x {count}", self.size);
        buffer.require_len(name, count.saturating_mul(self.size), why)
    }

    /// The length of each rank's part of the argument `name`.
    #[inline]
    pub(super) fn part(&self, name: &str, buffer: &Buffer<'_>) -> Result<usize> {
        even_share(name, buffer.len(), self.size, "the V form")
    }

    /// The buffer, start and length of this rank's part: all of `own`, or else its part of `whole`,
    /// which is the argument `name` and holds such a part for each rank.
    #[inline]
    pub(super) fn own_part<'b, 'a>(
        &self,
        name: &str,
        whole: &'b Buffer<'a>,
        own: &'b Option<Buffer<'a>>,
    ) -> Result<(&'b Buffer<'a>, usize, usize)> {
        if let Some(own) = own {
            self.require_len_for_all(name, whole, own.len())?;
            return Ok((own, 0, own.len()));
        }
        let count = self.part("the buffer", whole)?;
        Ok((whole, self.rank() * count, count))
    }

    /// Queues a call on the elements of `record`, whose count it is given. HCCL does nothing for 0,
    /// and contacts no peer, so that call is left out.
    #[inline]
    pub(super) fn issue_counted(
        &self,
        stream: &Stream,
        operands: &[Operand<'_>],
        record: Call,
        call: impl FnOnce(Target, u64) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        match checked_count(record.count as usize)? {
            0 => self.issue_nothing(stream, operands),
            count => self.issue(
                stream,
                operands,
                record,
                Signature::of(&record),
                move |to| call(to, count),
            ),
        }
    }

    /// Makes the checks that any call makes.
    #[cold]
    pub(super) fn issue_nothing(&self, stream: &Stream, operands: &[Operand<'_>]) -> Result<()> {
        self.state.enqueue(stream, operands, None, |_| Ok(()))
    }

    /// Queues a call. The stream keeps `operands` and the communicator until it has run.
    ///
    /// `call` owns its arguments, since it may outlast this function: see `first_call.rs`.
    #[inline]
    pub(super) fn issue(
        &self,
        stream: &Stream,
        operands: &[Operand<'_>],
        record: Call,
        signature: Signature,
        call: impl FnOnce(Target) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let target = self.target();
        self.state.enqueue_with(stream, operands, move |launcher| {
            let is_captured = launcher.is_captured();
            let call = move |stream| call(target(stream, is_captured));
            if self.may_connect(&launcher, [signature]) {
                self.make_first_call(
                    launcher,
                    c_name(record.operation),
                    &[record],
                    &[signature],
                    call,
                )
            } else {
                launcher.call([record], call)
            }
        })
    }

    /// What makes the [`Target`] for a stream, and whether that is capturing.
    #[inline]
    pub(super) fn target(&self) -> impl Fn(*mut c_void, bool) -> Target + Copy + Send + use<> {
        let api = self.device().api();
        let comm = self.raw;
        move |stream, is_captured| Target {
            api,
            comm: comm.raw(),
            stream,
            is_captured,
        }
    }
}

#[inline]
pub(super) fn checked_count(count: usize) -> Result<u64> {
    if count <= MAX_COUNT {
        Ok(count as u64)
    } else {
        Err(Error::invalid(format!(
            "{count} elements are above HCCL's limit of {MAX_COUNT}; use several calls"
        )))
    }
}
