//! A call that may have to connect, which blocks in HCCL until the peers make theirs.
//!
//! It runs on a thread of its own, so that the caller's deadline holds. `connections.rs` tells
//! which calls these are.

use std::ffi::c_void;

use acl::internal::{Call, Launcher, prelude::*};
use cann_sys::HcclResult;
use hccl_records::Operation;

use super::{Comm, config::AI_CPU_NAME_BYTES, connections::Signature};
use crate::{Chip, Error, ErrorKind, Result};

/// HCCL's function for a batch.
pub(super) const BATCH: &str = "HcclBatchSendRecv";

impl Comm {
    /// Whether a call with these signatures may block on the host. A batch has one for each peer.
    #[inline]
    pub(super) fn may_connect(
        &self,
        launcher: &Launcher<'_, '_>,
        signatures: impl IntoIterator<Item = Signature>,
    ) -> bool {
        // HCCL connects anew for each captured call.
        let is_new = |signature| launcher.is_captured() || !self.connections.cover(signature);
        self.size > 1 && signatures.into_iter().any(is_new)
    }

    #[cold]
    pub(super) fn make_first_call(
        &self,
        launcher: Launcher<'_, '_>,
        c_name: &'static str,
        calls: &[Call],
        signatures: &[Signature],
        call: impl FnOnce(*mut c_void) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let operation = calls[0].operation;
        let is_captured = launcher.is_captured();
        let is_batch = c_name == BATCH;
        let chip = self.device().chip();
        let explain = move |error| {
            let error = with_remedy_for_meshes(error, operation, chip);
            with_likely_cause(error, operation, is_batch, is_captured)
        };
        launcher.call_connecting(c_name, calls, self.own_timeout, explain, call)?;
        if !is_captured && !self.rules.always_blocks(operation) {
            signatures.iter().for_each(|&it| self.connections.add(it));
        }
        Ok(())
    }
}

/// HCCL's function for a call that is no item of a batch.
pub(super) fn c_name(operation: Operation) -> &'static str {
    match operation {
        Operation::AllReduce => "HcclAllReduce",
        Operation::Reduce => "HcclReduce",
        Operation::ReduceScatter => "HcclReduceScatter",
        Operation::ReduceScatterV => "HcclReduceScatterV",
        Operation::Broadcast => "HcclBroadcast",
        Operation::Scatter => "HcclScatter",
        Operation::AllGather => "HcclAllGather",
        Operation::AllGatherV => "HcclAllGatherV",
        Operation::AllToAll => "HcclAlltoAll",
        Operation::AllToAllV => "HcclAlltoAllV",
        Operation::AllToAllVc => "HcclAlltoAllVC",
        Operation::Barrier => "HcclBarrier",
        Operation::Send => "HcclSend",
        Operation::Recv => "HcclRecv",
        other => other.name(),
    }
}

/// EI0010 is the error that the manual names for it, and code 4 is what its source can also give.
fn with_remedy_for_meshes(error: Error, operation: Operation, chip: Option<Chip>) -> Error {
    let lacks_access = is_internal(&error) || error.to_string().contains("EI0010");
    match (operation, chip) {
        (Operation::Send | Operation::Recv, Some(Chip::A2)) if lacks_access => error.with_hint(
            "on a server with 16 cards, card i reaches only card i + 8 of the other half, unless \
             HCCL_INTRA_ROCE_ENABLE=1",
        ),
        _ => error,
    }
}

fn is_internal(error: &Error) -> bool {
    error.code() == Some(HcclResult::HCCL_E_INTERNAL.0.cast_signed())
}

/// No single rank can know why its peers did not connect, so this names what the program may have
/// done.
fn with_likely_cause(
    error: Error,
    operation: Operation,
    is_batch: bool,
    is_captured: bool,
) -> Error {
    let pairing = match operation {
        Operation::Send | Operation::Recv => {
            "; `send_recv` and `gather` pair only with their own kind, never with `send` or `recv`"
        }
        _ => "",
    };
    let is_internal = is_internal(&error);
    let is_runtime = error.code() == Some(HcclResult::HCCL_E_RUNTIME.0.cast_signed());
    let error = match operation {
        Operation::AllGatherV | Operation::ReduceScatterV if is_internal => error.with_hint(
            "on Atlas A2 it needs equally many ranks on each server, and on each half of one with \
             16 cards; otherwise pad the parts, and use `all_gather` or `reduce_scatter`",
        ),
        Operation::AllToAllV if is_captured && is_runtime => error.with_hint(
            "HCCL cannot capture it where it must first gather the counts, as on both halves of an \
             Atlas A2 server; capture `all_to_all_vc` instead",
        ),
        _ if is_batch && error.kind() == ErrorKind::Timeout => error.with_hint(
            "a peer refuses an uncaptured batch with a rank that it has met only in captured ones",
        ),
        _ if is_batch => error,
        _ if is_captured && (is_internal || error.kind() == ErrorKind::Timeout) => error.with_hint(
            "on Atlas A3, ranks that have captured unequally many calls of `send` and `recv` \
             cannot connect, so capture `send_recv` instead",
        ),
        _ => error,
    };
    if error.kind() == ErrorKind::Timeout {
        let which = if is_captured {
            "a captured call"
        } else {
            "the first call of each kind and size"
        };
        error.with_hint(format!(
            "{which} blocks until the peers make theirs, so check that they are alive, that each \
             rank has its own thread, that all make these calls in the same order, and that all \
             gave the communicator the same name and buffer size{pairing}"
        ))
    } else if is_internal {
        error.with_hint(format!(
            "ranks compare their calls as they connect, so check that all have the same buffer \
             size (`Config::with_buffer_mb`, HCCL_BUFFSIZE), determinism, count and type{pairing}; \
             on the AI CPU, a communicator's name must also fit in {AI_CPU_NAME_BYTES} bytes"
        ))
    } else if error.kind() == ErrorKind::OutOfMemory {
        error.with_hint(
            "HCCL allocates twice its buffer size at a communicator's first call; leave room for \
             that, or lower `Config::with_buffer_mb`",
        )
    } else {
        error
    }
}
