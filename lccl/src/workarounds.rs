//! Operations that LCCL's kernels get wrong as one call, built from calls that they get right.
//!
//! [`Rules`](crate::rules::Rules) says when each is needed. Each is queued as one operation, so no
//! other call comes between its steps. None allocates or waits, so all can be captured.

use std::ffi::c_void;

use acl::internal::Call;
use cann_sys::{HcclDataType, aclrtMemcpyKind};
use hccl::{
    DataType, ErrorKind, Operand, ReduceOp, Result, Stream,
    internal::{arguments::span_of, prelude::*},
};
use hccl_records::Operation;

use crate::{
    Lccl,
    issue::{Buffers, Target, record_of},
    quantized::padding,
    rules::{LARGE_ALL_REDUCE, MAX_KERNEL_RANKS},
};

/// How many bytes of an all-gather's output each all-reduce produces.
const GATHER_PIECE: usize = 1 << 20;
/// The broadcast kernel rounds its length up to a multiple of this many bytes.
pub(crate) const BROADCAST_UNIT: usize = 2;

/// The bytes of workspace that a rank of a group of `size` may need.
pub(crate) fn workspace_len(size: usize, has_old_kernels: bool) -> usize {
    if size > MAX_KERNEL_RANKS {
        2 * GATHER_PIECE
    } else if size > 2 {
        padding::WORKSPACE_BYTES
    } else if size == 2 && has_old_kernels {
        LARGE_ALL_REDUCE
    } else {
        BROADCAST_UNIT
    }
}

impl Lccl {
    /// Broadcasts an odd number of bytes, of which the kernel would write one too many. The last
    /// byte is sent separately, from the workspace.
    pub(crate) fn broadcast_odd(
        &self,
        stream: &Stream,
        operand: Operand<'_>,
        root: usize,
        record: Call,
    ) -> Result<()> {
        let mut workspace = self.scratch.workspace.slice_mut(..BROADCAST_UNIT)?;
        let operands = [operand, Operand::in_place(&mut workspace)];
        let [buffer, workspace] = operands.each_ref().map(span_of);
        let is_root = self.rank() == root;
        let c_type = DataType::I8.to_c();
        // SAFETY: only elements of one byte give an odd length, so the buffer holds `even + 1`
        // bytes. Both broadcasts have an even length, which their memory holds.
        self.issue(stream, &operands, buffer, record, |target| unsafe {
            let even = buffer.len() - 1;
            let last = buffer.ptr_at(even);
            if even > 0 {
                target.broadcast(buffer.as_ptr(), even, c_type, root)?;
            }
            if is_root {
                target.copy(last, workspace.as_ptr(), 1)?;
            }
            target.broadcast(workspace.as_ptr(), BROADCAST_UNIT, c_type, root)?;
            if !is_root {
                target.copy(workspace.as_ptr(), last, 1)?;
            }
            Ok(())
        })
    }

    /// An all-gather as a sum of bytes. Each rank contributes the whole output, with zeros outside
    /// its own part, so the result is exact for any element type.
    ///
    /// `recv` must be `size` times as long as `send`.
    pub(crate) fn all_gather_by_sum(
        &self,
        stream: &Stream,
        buffers: &Buffers,
        record: Call,
    ) -> Result<()> {
        let (mut piece, zeros) = self.scratch.workspace.split_at_mut(GATHER_PIECE)?;
        let [input, output] = buffers.operands;
        let operands = [
            input,
            output,
            Operand::in_place(&mut piece),
            Operand::input(&zeros),
        ];
        let [send, recv, piece, zeros] = operands.each_ref().map(span_of);
        let own_start = self.rank() * send.byte_len();
        let own_end = own_start + send.byte_len();
        let c_type = DataType::I8.to_c();
        // SAFETY: `piece` and `zeros` hold `GATHER_PIECE` bytes each, `start..end` lies within
        // `recv`, and `from..to` lies within both that range and this rank's part.
        self.issue(stream, &operands, send, record, |target| unsafe {
            for start in (0..recv.byte_len()).step_by(GATHER_PIECE) {
                let end = recv.byte_len().min(start + GATHER_PIECE);
                target.copy(zeros.as_ptr(), piece.as_ptr(), end - start)?;
                let from = own_start.max(start);
                let to = own_end.min(end);
                if from < to {
                    let own = send.as_ptr().wrapping_byte_add(from - own_start);
                    target.copy(own, piece.ptr_at(from - start), to - from)?;
                }
                let output = recv.as_ptr().wrapping_byte_add(start);
                target.all_reduce(piece.as_ptr(), output, end - start, c_type, ReduceOp::Sum)?;
            }
            Ok(())
        })
    }

    /// An in-place all-reduce that reads from a copy of the buffer, in the workspace.
    pub(crate) fn all_reduce_from_copy(
        &self,
        stream: &Stream,
        operand: Operand<'_>,
        c_type: HcclDataType,
        op: ReduceOp,
    ) -> Result<()> {
        let bytes = span_of(&operand).byte_len();
        let mut copy = self.scratch.workspace.slice_mut(..bytes)?;
        let operands = [operand, Operand::in_place(&mut copy)];
        let [buffer, copy] = operands.each_ref().map(span_of);
        let record = record_of(Operation::AllReduce, buffer).with_reduction(op.to_record());
        // SAFETY: both hold `bytes`, which are the buffer's elements of `c_type`.
        self.issue(stream, &operands, buffer, record, |target| unsafe {
            target.copy(buffer.as_ptr(), copy.as_ptr(), bytes)?;
            target.all_reduce(copy.as_ptr(), buffer.as_ptr(), buffer.len(), c_type, op)
        })
    }
}

impl Target {
    /// Queues a copy within the device.
    ///
    /// # Safety
    /// Both addresses must hold `bytes` of device memory until the copy has run.
    pub(crate) unsafe fn copy(
        self,
        from: *mut c_void,
        to: *mut c_void,
        bytes: usize,
    ) -> Result<()> {
        let kind = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_DEVICE;
        let api = self.library.acl;
        // SAFETY: the caller vouches for the memory.
        let queued = unsafe {
            acl::call!(
                api,
                aclrtMemcpyAsync(to, bytes, from, bytes, kind, self.stream)
            )
        };
        // Earlier steps may be queued, and the peers go on to the later ones. So the error must not
        // have a kind that leaves the communicator usable.
        queued.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => error.with_kind(ErrorKind::Vendor),
            _ => error,
        })
    }
}
