//! Calls for which LCCL returns success, and whose kernel then hangs, overruns or writes wrong
//! data.

use cann_sys::{ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, HcclDataType, HcclReduceOp};

use super::{
    Joined, LcclCommunicator, MIB, PARALLEL, STAGING,
    calls::{Form, Request},
    flag,
};
use crate::{
    engine::{Call, Kind},
    error::{Fail, Result},
    memory::Span,
    platform::Release,
    settings::settings,
    stream::Stream,
};

fn hazard(what: impl Into<String>) -> Result {
    Err(Fail::invalid(what))
}

/// What an error says of the call that it is about.
#[derive(Clone, Copy)]
pub(super) struct CallName {
    rank: u32,
    method: &'static str,
    count: i64,
}

impl CallName {
    #[inline]
    pub(super) fn of(joined: &Joined, request: &Request) -> Self {
        let method = match request.form {
            Form::AllReduce { .. } => "AllReduce",
            Form::ReduceScatter(_) => "ReduceScatter",
            Form::AllGather => "AllGather",
            Form::Broadcast(_) => "Broadcast",
            Form::AllToAll | Form::Strided(_) => "All2All",
        };
        Self {
            rank: joined.comm.rank,
            method,
            count: request.count,
        }
    }

    /// For a call that has started to run.
    #[cold]
    pub(super) fn of_call(rank: usize, size: usize, call: &Call) -> Self {
        let (method, parts) = match call.kind {
            Kind::ReduceScatter => ("ReduceScatter", 1),
            Kind::AllGather => ("AllGather", 1),
            Kind::Broadcast => ("Broadcast", 1),
            Kind::AlltoAll | Kind::AlltoAllStrided => ("All2All", size),
            _ => ("AllReduce", 1),
        };
        Self {
            rank: rank as u32,
            method,
            count: call.count as i64 * parts as i64,
        }
    }

    /// The error with which the call's stream fails.
    #[cold]
    pub(super) fn report(self, hazard: &Fail) -> Fail {
        let message = format!(
            "LCCL would accept rank {}'s {} of {} elements and go wrong: {}",
            self.rank,
            self.method,
            self.count,
            hazard.message()
        );
        Fail::new(ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, message)
    }
}

/// `width` is that of an element, and `cores` is 0 for a loopback, which launches no kernel.
#[inline]
pub(super) fn find(
    communicator: &LcclCommunicator,
    joined: &Joined,
    stream: &Stream,
    request: &Request,
    width: usize,
    cores: u32,
) -> Result {
    let size = u64::from(joined.comm.size);
    let count = request.count as u64;
    if stream.device() != joined.comm.options.device {
        return hazard(format!("{stream} is not of the communicator's device"));
    }
    if cores == 0 {
        return Ok(());
    }
    if joined.memory[1] == 0 {
        return hazard("its init had no memory for the arguments that the kernel reads");
    }
    if joined.has_wrong_kernels {
        return hazard("it keeps the kernels of a process's first isEnableAutoMagicNum");
    }
    if let Some(peer) = joined.unreachable_peer {
        return hazard(format!(
            "its init enabled peer access by logical id, which left out the card of rank {peer}"
        ));
    }
    if !communicator.auto_magic && stream.is_capturing() {
        return hazard("without isEnableAutoMagicNum, a graph's replay reads stale data");
    }
    let a3 = communicator.has(flag::A3);
    let is_mapped = match request.form {
        _ if a3 => size <= 16 && size.is_multiple_of(2),
        Form::AllReduce { .. } | Form::AllGather if !request.is_quantized() => {
            size == 16 && communicator.has(flag::ASCEND_910B2C)
        }
        _ => false,
    };
    if size > 8 && !is_mapped {
        return hazard(format!(
            "on this chip, the kernel has no room for {size} ranks"
        ));
    }
    let bytes = count.saturating_mul(width as u64);
    // Either variable selects other all-reduce kernels than those made for Atlas A3.
    let reduces_as_a3 = a3 && !*PARALLEL && !communicator.has(flag::DETERMINISTIC);
    let is_before_8_5 = settings().release < Release::V8_5;
    match request.form {
        Form::AllReduce { op, scales, .. } if request.is_quantized() => {
            quantized(communicator, count, op, scales)
        }
        Form::AllReduce { op, .. } | Form::ReduceScatter(op)
            if op.0 > HcclReduceOp::HCCL_REDUCE_MIN.0 =>
        {
            hazard(format!("{} is no operator", op.0))
        }
        Form::AllReduce { .. } | Form::ReduceScatter(_)
            if request.data_type == HcclDataType::HCCL_DATA_TYPE_INT64 =>
        {
            hazard("the kernel reduces by atomic writes, and the chip has none for int64")
        }
        Form::AllReduce { .. } if reduces_as_a3 && size % 2 == 1 && bytes > 32 * MIB => {
            hazard(format!(
                "above 32 MiB on Atlas A3, the kernel pairs the ranks, and there is no rank {size}"
            ))
        }
        Form::AllReduce { .. }
            if reduces_as_a3 && is_before_8_5 && size == 2 && request.send == request.recv =>
        {
            hazard("before 8.5, the kernel for two Atlas A3 ranks races when it runs in place")
        }
        Form::ReduceScatter(_) if size > 8 && overflows_four_step(size, count, width) => {
            hazard("on more than 8 ranks, the count overflows an int, so it writes nothing")
        }
        Form::AllGather if a3 && size > 8 && *PARALLEL => hazard(format!(
            "with LCCL_PARALLEL, the kernel has no room for {size} ranks"
        )),
        Form::AllGather if a3 && size > 8 && is_before_8_5 && bytes < 8 => {
            hazard("before 8.5, the kernel for more than 8 ranks hangs on fewer than 8 bytes")
        }
        Form::AllGather if *PARALLEL && bytes * size > STAGING => {
            hazard("with LCCL_PARALLEL, an output above 100 MiB overruns")
        }
        Form::Broadcast(root) if !(0..size as i32).contains(&root) => {
            hazard(format!("there is no rank {root} in a group of {size}"))
        }
        Form::AllToAll | Form::Strided(0) if !a3 => {
            hazard("on Atlas A2, the plain form writes nothing; use the strided form")
        }
        Form::Strided(0) if size % 2 == 1 => hazard("the plain kernel pairs the ranks"),
        Form::AllToAll | Form::Strided(0) if reuses_slot_early(size, bytes) => hazard(
            "after an odd number of slices of 25 MiB, the kernel overwrites the last before it is read",
        ),
        Form::Strided(stride @ (..0 | 1..)) => strided(size, count, stride, width, cores.into()),
        _ => Ok(()),
    }
}

/// The all-to-all of up to 8 ranks has 8 cores for a part, and each has two slots of 3200 KiB. It
/// starts at the first slot for each pair of ranks, once the last pair has read its first slice.
fn reuses_slot_early(size: u64, bytes: u64) -> bool {
    let slices = (bytes / size / 8).div_ceil(STAGING / 32);
    (3..=8).contains(&size) && bytes.is_multiple_of(64 * size) && slices >= 3 && slices % 2 == 1
}

/// The large reduce-scatter of more than 8 ranks rounds its count up to whole blocks in an `int`.
fn overflows_four_step(size: u64, count: u64, width: usize) -> bool {
    let block = STAGING / size / width as u64 / 4;
    count.saturating_add(block - 1) > i32::MAX as u64
}

fn quantized(communicator: &LcclCommunicator, count: u64, op: HcclReduceOp, scales: i64) -> Result {
    let scales = scales.max(0) as u64;
    if communicator.has(flag::PCIE) {
        hazard("over PCIe, it ignores the quantization and writes i8")
    } else if communicator.auto_magic {
        hazard("the switch to quantization resets the counter of isEnableAutoMagicNum")
    } else if op != HcclReduceOp::HCCL_REDUCE_SUM {
        hazard("only the sum is quantized")
    } else if scales > 1 && !(scales.is_multiple_of(16) && count.is_multiple_of(scales)) {
        hazard(format!(
            "{scales} scales must be a multiple of 16, and divide the count"
        ))
    } else if scales > 0 && communicator.size() == 1 && count > 512 << 10 {
        hazard("with one rank, it drops the scale and the offset above 512 KiB")
    } else if count > 512 << 10 {
        large_quantized(communicator.size().into(), count, scales.max(1))
    } else {
        Ok(())
    }
}

/// The pipelined kernel. Each rank reduces a share of the elements, in blocks that fill a quarter
/// of its queue in the staging buffer. Shares and blocks are rounded down to a multiple of
/// `scales`.
fn large_quantized(size: u64, count: u64, scales: u64) -> Result {
    let block = STAGING / size / 4 / 2 / scales * scales;
    if block == 0 {
        return hazard(format!(
            "{scales} scales do not fit in a block on {size} ranks, so the kernel divides by zero"
        ));
    }
    // From 8.5 on, so many scales are applied in a first pass, and the shares are not rounded.
    if settings().release >= Release::V8_5 && scales * size > 12 * MIB {
        return Ok(());
    }
    let share = count / size / scales * scales;
    let blocks = share.div_ceil(block);
    let last_blocks = (count - share * (size - 1)).div_ceil(block);
    if last_blocks > blocks + 1 {
        return hazard(format!(
            "the last rank reduces {last_blocks} blocks and the others {blocks}, so the kernel \
             hangs"
        ));
    }
    Ok(())
}

fn strided(size: u64, count: u64, stride: i32, width: usize, cores: u64) -> Result {
    let row = u64::try_from(stride).unwrap_or(0);
    if row == 0 || !row.is_multiple_of(size) || !count.is_multiple_of(row) {
        return hazard(format!(
            "a stride of {stride} must divide the count, and be a multiple of the {size} ranks"
        ));
    }
    let rows = count / row;
    let share = cores / size;
    if size > 8 {
        hazard(format!("the strided kernel has no room for {size} ranks"))
    } else if row / size * width as u64 > 97_248 {
        hazard("a rank's part of a row overruns the core's own memory")
    } else if count.saturating_mul(width as u64) > STAGING {
        hazard("more than 100 MiB overrun the staging buffer")
    } else if !cores.is_multiple_of(size) || rows.div_ceil(share) * (share - 1) > rows {
        hazard(format!(
            "{cores} cores overrun when they share {rows} rows of {size} ranks"
        ))
    } else {
        Ok(())
    }
}

/// An all-reduce within one buffer, and an all-gather of `rank`'s own part, are let through.
#[inline]
pub(super) fn overlap(call: &Call, rank: u32, send: &Span, recv: &Span) -> Result {
    let apart =
        send.address + send.bytes <= recv.address || recv.address + recv.bytes <= send.address;
    let in_place = match call.kind {
        Kind::AllReduce => send.address == recv.address,
        Kind::AllGather => send.address == recv.address + rank as usize * send.bytes,
        _ => false,
    };
    if apart || in_place {
        Ok(())
    } else {
        hazard("send and recv overlap, so its cores race")
    }
}
