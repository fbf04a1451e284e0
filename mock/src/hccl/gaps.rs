//! What HCCL does with an uneven collective whose parts leave gaps, or stay with their rank.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Communicator, MAX_COUNT, collectives::Side, invalid, runtime};
use crate::{
    engine::{Call, Kind},
    error::Result,
    memory::Span,
    platform::{Chip, Release},
    settings::settings,
    stream::{Stream, Task},
};

/// Stands for what earlier calls have left in HCCL's staging buffer.
const STALE: u8 = 0xcd;

/// With one rank, HCCL copies from the start of one buffer to the start of the other.
pub(super) fn ignores_offsets(communicator: &Communicator, kind: Kind) -> bool {
    communicator.comm.size == 1
        && matches!(settings().chip, Chip::A2 | Chip::A3)
        && (kind != Kind::AlltoAllV || !communicator.comm.options.on_ai_cpu)
}

/// The effects of gaps on an `HcclAlltoAllV` that is about to be queued on `stream`.
pub(super) fn apply(
    communicator: &Communicator,
    stream: &Arc<Stream>,
    call: Call,
    send: &Side,
    recv: &Side,
) -> Result {
    if caches_tasks(communicator) && (has_part_past_total(send) || has_part_past_total(recv)) {
        return Err(invalid(
            "a part starts beyond the sum of the counts, which CANN 9.0 takes for the buffer's \
             length, so the AI CPU's kernel may fail; leave no gaps between the parts",
        ));
    }
    if !communicator.copies_whole_buffers() {
        return Ok(());
    }
    whole(communicator, "sendBuf", call, send)?;
    let to = whole(communicator, "recvBuf", call, recv)?;
    if end(recv) > total(recv) {
        let overwrite = Task::Fill { to, byte: STALE };
        stream.submit(overwrite).map_err(runtime)?;
    }
    Ok(())
}

/// Whether the AI CPU keeps the tasks of an uneven all-to-all, to use them again.
fn caches_tasks(communicator: &Communicator) -> bool {
    settings().chip == Chip::A3
        && settings().release == Release::V9_0
        && communicator.comm.options.on_ai_cpu
}

/// The cache is built from the first all-to-all that moves anything, which needs a peer for that.
pub(super) fn require_a_peer(communicator: &Communicator, send: &Side, recv: &Side) -> Result {
    let comm = &communicator.comm;
    let moved = total(send) + total(recv);
    if !caches_tasks(communicator) || comm.size == 1 || moved == 0 {
        return Ok(());
    }
    let rank = comm.rank as usize;
    if moved > send.parts[rank].1 + recv.parts[rank].1 {
        communicator.has_exchanged.store(true, Relaxed);
    } else if !communicator.has_exchanged.load(Relaxed) {
        return Err(invalid(
            "on CANN 9.0 the AI CPU's kernel fails if a rank's first all-to-all moves only its \
             own part; copy that part, and pass 0 for it",
        ));
    }
    Ok(())
}

fn total(side: &Side) -> u64 {
    side.parts.iter().map(|&(_, count)| count).sum()
}

/// Where the last part ends, even if it is empty.
fn end(side: &Side) -> u64 {
    let ends = side.parts.iter().map(|part| part.0.saturating_add(part.1));
    ends.max().unwrap_or(0)
}

fn has_part_past_total(side: &Side) -> bool {
    let total = total(side);
    let is_past = |&(start, count): &(u64, u64)| count > 0 && start >= total;
    side.parts.iter().any(is_past)
}

fn whole(communicator: &Communicator, name: &str, call: Call, side: &Side) -> Result<Span> {
    let call = Call {
        data_type: side.data_type,
        ..call
    };
    let bytes = end(side).min(2 * MAX_COUNT) as usize * call.element();
    communicator.buffer(name, side.buffer, bytes, &call)
}
