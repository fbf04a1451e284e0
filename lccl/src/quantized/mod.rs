//! The all-reduce that sends `i8` and sums in `f16`.

pub(crate) mod padding;
mod pieces;

use std::{
    fmt,
    sync::{Arc, Weak},
};

use acl::internal::CommState;
use hccl::{
    AsView, AsViewMut, DataType, DeviceBuffer, Error, Operand, ReduceOp, Result, Stream, f16,
    internal::{arguments::span_of, prelude::*},
};
use hccl_records::Operation;
use sha2::{Digest, Sha256};

use crate::{
    Lccl,
    issue::{Buffers, record_of, require_uncaptured},
};
use pieces::pieces;

const MAX_SCALES: usize = 1 << 22;
/// The kernel repeats the scales in steps of 32 bytes.
const SCALE_STEP: usize = 16;

/// The scales and the offset of [`Lccl::all_reduce_quantized`], on the device, and known to be the
/// same on every rank. [`Lccl::quantization`] makes it.
pub struct Quantization {
    scales: DeviceBuffer<f16>,
    offset: DeviceBuffer<f16>,
    /// The communicator that compared the values with its peers'.
    comm: Weak<CommState>,
}

impl fmt::Debug for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Quantization")
            .field("scales", &self.scales)
            .finish_non_exhaustive()
    }
}

impl Lccl {
    /// Prepares `scales` and `offset` for [`all_reduce_quantized`](Self::all_reduce_quantized).
    /// Every rank calls it, and it blocks.
    ///
    /// Give one scale, or one for each column of a row, in a multiple of 16 up to 2²². All
    /// ranks must give the same values, since each rank applies its own to the others' data.
    ///
    /// # Errors
    /// `InvalidInput` for another number of scales, or if the ranks' values differ. `Unsupported`
    /// over PCIe, with graphs, or on 16 Ascend 910B2C. `Timeout` if a rank does not call it.
    pub fn quantization(
        &self,
        stream: &Stream,
        scales: &[f16],
        offset: f16,
    ) -> Result<Quantization> {
        let count = scales.len();
        self.state.method("quantization", || {
            self.rules.check_quantization()?;
            if count != 1
                && !((1..=MAX_SCALES).contains(&count) && count.is_multiple_of(SCALE_STEP))
            {
                return Err(Error::invalid(format!(
                    "there are {count} scales, but LCCL takes one, or a multiple of {SCALE_STEP} \
                     up to {MAX_SCALES}; pad the rows"
                )));
            }
            let digest = Sha256::new()
                .chain_update(bytemuck::cast_slice(scales))
                .chain_update(offset.to_le_bytes())
                .finalize();
            let mut digests = stream.zeros::<u8>(digest.len() * self.size())?;
            self.all_gather(stream, &stream.upload(&digest)?, &mut digests)?;
            let quantization = Quantization {
                scales: stream.upload(scales)?,
                offset: stream.upload(&[offset])?,
                comm: Arc::downgrade(&self.state),
            };
            // The download also waits for the two uploads, so any stream can then use the values.
            let digests = stream.download(&digests)?;
            match digests
                .chunks(digest.len())
                .position(|theirs| *theirs != *digest)
            {
                None => Ok(quantization),
                Some(peer) => Err(Error::invalid(format!(
                    "rank {peer} has other scales or another offset; LCCL needs the same on all \
                     ranks"
                ))),
            }
        })
    }

    /// Sums every rank's `(send[i] + offset) * scales[i % scales.len()]` into every rank's
    /// `recv[i]`. Each step rounds to `f16`, and only the `i8` cross the links.
    ///
    /// `send` holds whole rows, if there is a scale for each column. It cannot be captured, or run
    /// over PCIe. All ranks get the same result, but `LCCL_DETERMINISTIC` does not fix the order of
    /// its sum.
    ///
    /// # Errors
    /// `InvalidInput` if the buffers differ in length or hold no whole rows, or if another
    /// communicator made `quantization`. It also fails as [every operation](Self#errors-of-every-
    /// operation) can.
    ///
    /// # Examples
    /// ```
    /// use hccl::f16;
    ///
    /// let sums = lccl::spawn(2, |lccl| {
    ///     let stream = lccl.device().new_stream()?;
    ///     let halve = lccl.quantization(&stream, &[f16::from_f32(0.5)], f16::ONE)?;
    ///     let x = stream.upload(&[[1i8, -2], [3, 4]][lccl.rank()])?;
    ///     let mut y = stream.zeros::<f16>(2)?;
    ///     lccl.all_reduce_quantized(&stream, &x, &mut y, &halve)?;
    ///     stream.download(&y)
    /// })?;
    /// assert_eq!(sums[0], [3.0, 2.0].map(f16::from_f32));
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "AllReduce", alias = "all_reduce_quantised")]
    pub fn all_reduce_quantized(
        &self,
        stream: &Stream,
        send: &(impl AsView<i8> + ?Sized),
        recv: &mut (impl AsViewMut<f16> + ?Sized),
        quantization: &Quantization,
    ) -> Result<()> {
        let buffers = Buffers::new(send, recv);
        let raw = self.raw;
        let Quantization {
            scales,
            offset,
            comm,
        } = quantization;
        let count = buffers.send.len();
        let columns = scales.len();
        self.state.method("all_reduce_quantized", || {
            if comm.as_ptr() != Arc::as_ptr(&self.state) {
                let message = "the quantization is of another group or rank; make one here";
                return Err(Error::invalid(message));
            }
            buffers.require_same_len()?;
            if !count.is_multiple_of(columns) {
                return Err(Error::invalid(format!(
                    "send holds {count} elements, which make no whole rows of {columns}, the \
                     number of scales"
                )));
            }
            // Unlike the other operations, this one launches a kernel even for one rank.
            if self.size() == 1 {
                require_uncaptured(stream)?;
            }
            let [input, output] = buffers.operands;
            let mut workspace = self.scratch.workspace.view_mut();
            let operands = [
                input,
                output,
                Operand::input(scales),
                Operand::input(offset),
                Operand::in_place(&mut workspace),
            ];
            let input_type = DataType::I8.to_c();
            let output_type = DataType::F16.to_c();
            let scales = span_of(&operands[2]);
            let workspace = span_of(&operands[4]);
            let record = record_of(Operation::AllReduceQuantized, buffers.send);
            // SAFETY: `send` holds `count` of i8 and `recv` as many of f16. Each piece lies within
            // them and within the scales, and the offset is one f16. A group that pads has the
            // workspace for it.
            self.issue(stream, &operands, buffers.send, record, |target| unsafe {
                raw.with_object(|this| {
                    pieces(self.size(), columns, count).try_for_each(|piece| {
                        let columns = piece.scales.len();
                        let reduce = |send, recv, count: usize| {
                            lcal!(
                                target.library,
                                LcclAllReduceQuant(
                                    this,
                                    send,
                                    recv,
                                    count as i64,
                                    input_type,
                                    ReduceOp::Sum.to_c(),
                                    target.stream,
                                    output_type,
                                    scales.ptr_at(piece.scales.start),
                                    columns as i64,
                                    offset.as_raw(),
                                )
                            )
                        };
                        let send = buffers.send.ptr_at(piece.elements.start);
                        let recv = buffers.recv.ptr_at(piece.elements.start);
                        let count = piece.elements.len();
                        if padding::is_needed(self.size(), count) {
                            let memory = [send, recv, workspace.as_ptr()];
                            padding::reduce_padded(target, memory, count, columns, reduce)
                        } else {
                            reduce(send, recv, count)
                        }
                    })
                })
            })
        })
    }
}
