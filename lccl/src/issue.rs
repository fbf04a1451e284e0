//! What all operations share: checking buffers, and queueing the C call.

use std::{ffi::c_void, fmt};

use acl::internal::{Call, Span};
use cann_sys::HcclDataType;
use hccl::{
    AnyView, AnyViewMut, Error, ErrorKind, Operand, ReduceOp, Result, Stream,
    internal::{
        arguments::{require_same_type, span_of},
        prelude::*,
    },
};
use hccl_records::Operation;

use crate::{Lccl, flags::Footprint, raw::Library};

/// The two buffers of a call.
pub(crate) struct Buffers<'a> {
    pub(crate) operands: [Operand<'a>; 2],
    pub(crate) send: Span<'a>,
    pub(crate) recv: Span<'a>,
}

impl<'a> Buffers<'a> {
    #[inline]
    pub(crate) fn new(
        send: &'a (impl AnyView + ?Sized),
        recv: &'a mut (impl AnyViewMut + ?Sized),
    ) -> Self {
        let operands = [Operand::input(send), Operand::output(recv)];
        let [send, recv] = operands.each_ref().map(span_of);
        Self {
            operands,
            send,
            recv,
        }
    }

    /// Requires device memory, with lengths in the ratio `send_parts : recv_parts`. `rule` says so
    /// in the error.
    #[inline]
    pub(crate) fn require_len_ratio(
        &self,
        (send_parts, recv_parts): (usize, usize),
        rule: fmt::Arguments<'_>,
    ) -> Result<()> {
        self.send.require_device("send")?;
        self.recv.require_device("recv")?;
        let sent = self.send.len();
        let received = self.recv.len();
        if sent.checked_mul(recv_parts) != received.checked_mul(send_parts) {
            return Err(Error::invalid(format!(
                "send holds {sent} elements and recv holds {received}, but {rule}"
            )));
        }
        Ok(())
    }

    /// Requires device memory of one length.
    #[inline]
    pub(crate) fn require_same_len(&self) -> Result<()> {
        self.require_len_ratio((1, 1), format_args!("they must be of one length"))
    }

    /// Requires device memory of one type and length.
    #[inline]
    pub(crate) fn require_same_type_and_len(&self) -> Result<()> {
        self.require_same_type()?;
        self.require_same_len()
    }

    #[inline]
    pub(crate) fn require_same_type(&self) -> Result<()> {
        require_same_type(self.send, self.recv)
    }
}

/// The record of an operation in which `part` is one rank's part.
#[inline]
pub(crate) fn record_of(operation: Operation, part: Span<'_>) -> Call {
    Call::new(operation, part.data_type(), part.len())
}

/// What a C call needs besides its buffers.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) library: Library,
    pub(crate) comm: *mut c_void,
    pub(crate) stream: *mut c_void,
    pub(crate) count: i64,
}

impl Target {
    /// # Safety
    /// Both addresses must hold `count` elements of `c_type` until the work has run, and the rules
    /// must allow a call of that size.
    #[inline]
    pub(crate) unsafe fn all_reduce(
        self,
        send: *mut c_void,
        recv: *mut c_void,
        count: usize,
        c_type: HcclDataType,
        op: ReduceOp,
    ) -> Result<()> {
        let count = count as i64;
        let op = op.to_c();
        // SAFETY: the caller vouches for the memory.
        unsafe {
            lcal!(
                self.library,
                LcclAllReduce(send, recv, count, c_type, op, self.comm, self.stream)
            )
        }
    }

    /// # Safety
    /// `buffer` must hold `count` elements of `c_type` until the work has run, which must be an
    /// even number of bytes unless there is only one rank. `root` must be a rank.
    #[inline]
    pub(crate) unsafe fn broadcast(
        self,
        buffer: *mut c_void,
        count: usize,
        c_type: HcclDataType,
        root: usize,
    ) -> Result<()> {
        let count = count as i64;
        let root = root as i32;
        // SAFETY: the caller vouches for the memory and the root.
        unsafe {
            lcal!(
                self.library,
                LcclBroadcast(buffer, count, c_type, root, self.comm, self.stream)
            )
        }
    }
}

impl Lccl {
    /// Queues a call whose count is the length of `counted`, unless that is empty. The stream keeps
    /// `operands` and the communicator until it has run, and no other call runs meanwhile. It is
    /// recorded as `record`, however many C calls it takes.
    #[inline]
    pub(crate) fn issue(
        &self,
        stream: &Stream,
        operands: &[Operand<'_>],
        counted: Span<'_>,
        record: Call,
        call: impl FnOnce(Target) -> Result<()> + Send,
    ) -> Result<()> {
        self.rules.check_call_size(counted.byte_len())?;
        if !self.rules.graphs && self.size() > 1 {
            require_uncaptured(stream)?;
        }
        let counter = &self.counter;
        let needs_high_number = || {
            self.rules
                .needs_high_number(record.operation, counted.byte_len())
        };
        let position = counter.position(&self.state, stream, needs_high_number)?;
        let footprint = Footprint {
            rules: &self.rules,
            operation: record.operation,
            bytes: counted.byte_len(),
        };
        let data_type = counted.data_type();
        let raw = self.raw;
        let count = counted.len() as i64;
        // An empty call launches no kernel, so it meets no call of a peer.
        let record = (count > 0).then_some(record);
        self.state.enqueue(stream, operands, record, move |stream| {
            if count == 0 {
                return Ok(());
            }
            let target = Target {
                library: raw.library,
                comm: raw.as_ptr(),
                stream,
                count,
            };
            // SAFETY: the target is this communicator's, and `enqueue` admits one call at a time.
            unsafe {
                if counter.is_used_up() {
                    self.restart_count(target)?;
                }
                counter.number(target, position, |target| {
                    self.with_clear_flags(target, footprint, data_type, call)
                })
            }
        })
    }
}

/// LCCL numbers its calls, and a kernel waits until its peers have written that number to a flag. A
/// graph replays the same number, so the kernel would see the flags of the last replay and not
/// wait.
#[inline]
pub(crate) fn require_uncaptured(stream: &Stream) -> Result<()> {
    match stream.capture_id()? {
        None => Ok(()),
        Some(_) => Err(Error::new(
            ErrorKind::Unsupported,
            "a replay of this call would read stale data; start the group with \
             `Config::with_graphs`, or use HCCL",
        )),
    }
}
