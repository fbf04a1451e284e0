//! The collectives.

use std::{ffi::c_void, slice, sync::Arc};

use cann_sys::*;

use super::{
    Communicator, MAX_COUNT,
    checked::{self, Arguments},
    gaps, invalid, null, stream_of, submit_or_defer,
};
use crate::{
    engine::{Call, Collective, Kind, Part, Plan, Route},
    entry::Bind,
    error::Result,
    memory::Span,
};

type Input = *const c_void;
type Buffer = *mut c_void;

pub(super) fn install(api: &mut Api) {
    api.HcclAllReduce(
        |send: Buffer, recv: Buffer, count, data_type, op, comm, stream| {
            even(
                Call {
                    op,
                    ..Call::new(Kind::AllReduce, data_type, count)
                },
                send,
                recv,
                comm,
                stream,
            )
        },
    );
    api.HcclReduce(
        |send: Buffer, recv: Buffer, count, data_type, op, root, comm, stream| {
            super::group::refuse_reduce()?;
            even(
                Call {
                    op,
                    root,
                    ..Call::new(Kind::Reduce, data_type, count)
                },
                send,
                recv,
                comm,
                stream,
            )
        },
    );
    api.HcclReduceScatter(
        |send: Buffer, recv: Buffer, count, data_type, op, comm, stream| {
            even(
                Call {
                    op,
                    ..Call::new(Kind::ReduceScatter, data_type, count)
                },
                send,
                recv,
                comm,
                stream,
            )
        },
    );
    api.HcclBroadcast(|buffer: Buffer, count, data_type, root, comm, stream| {
        even(
            Call {
                root,
                ..Call::new(Kind::Broadcast, data_type, count)
            },
            buffer,
            buffer,
            comm,
            stream,
        )
    });
    api.HcclScatter(
        |send: Buffer, recv: Buffer, count, data_type, root, comm, stream| {
            even(
                Call {
                    root,
                    ..Call::new(Kind::Scatter, data_type, count)
                },
                send,
                recv,
                comm,
                stream,
            )
        },
    );
    api.HcclAllGather(
        |send: Buffer, recv: Buffer, count, data_type, comm, stream| {
            even(
                Call::new(Kind::AllGather, data_type, count),
                send,
                recv,
                comm,
                stream,
            )
        },
    );
    api.HcclAlltoAll(all_to_all);
    api.HcclAllGatherV(all_gather_v);
    api.HcclReduceScatterV(reduce_scatter_v);
    api.HcclAlltoAllV(all_to_all_v);
    api.HcclAlltoAllVC(all_to_all_vc);
    api.HcclBarrier(barrier);
}

#[inline(always)]
fn even(call: Call, send: Input, recv: Input, comm: HcclComm, stream: aclrtStream) -> Result {
    let arguments = Arguments::new(&call, send, recv, comm);
    match checked::find(&arguments) {
        Some((comm, plan)) => {
            let stream = stream_of(&comm, stream)?;
            submit_or_defer(comm, &stream, plan.into())
        }
        None => check_and_submit(call, send, recv, comm, stream),
    }
}

#[inline(never)]
fn check_and_submit(
    call: Call,
    send: Input,
    recv: Input,
    comm: HcclComm,
    stream: aclrtStream,
) -> Result {
    if call.count == 0 {
        return Ok(());
    }
    let arguments = Arguments::new(&call, send, recv, comm);
    let communicator = Communicator::get(comm)?;
    if recv.is_null() {
        return Err(null("recvBuf"));
    }
    let stream = communicator.stream(stream)?;
    communicator.check(&call)?;
    let is_lone_scatter = call.kind == Kind::Scatter && communicator.comm.size == 1;
    if is_lone_scatter && stream.is_capturing() {
        return Err(invalid(
            "with one rank, HCCL crashes in a captured scatter unless it is the first; copy instead",
        ));
    }
    let (sent, received) = call.extents(communicator.comm.rank, communicator.comm.size);
    let send = communicator.buffer("sendBuf", send, sent, &call)?;
    let recv = communicator.buffer("recvBuf", recv, received, &call)?;
    // SAFETY: the spans were made above with the call's extents.
    let collective = unsafe { Collective::even(call, send, recv) };
    let plan = Plan::new(&communicator.comm, collective);
    communicator.submit(&stream, plan.clone().into())?;
    if !is_lone_scatter {
        checked::remember(arguments, &communicator.comm, plan);
    }
    Ok(())
}

fn barrier(comm: HcclComm, stream: aclrtStream) -> Result {
    let communicator = Communicator::get(comm)?;
    let stream = communicator.stream(stream)?;
    // HCCL's barrier is an all-reduce.
    communicator.require_determinism_is_possible(Kind::AllReduce)?;
    let plan = Plan::new(&communicator.comm, Collective::barrier());
    communicator.submit(&stream, plan.into())
}

fn refuse_in_place(send: Input, recv: Input) -> Result {
    if send == recv && !send.is_null() {
        Err(invalid(
            "sendBuf and recvBuf are the same, but this call cannot work in place",
        ))
    } else {
        Ok(())
    }
}

#[allow(clippy::too_many_arguments)]
fn all_to_all(
    send: Input,
    send_count: u64,
    send_type: HcclDataType,
    recv: Input,
    recv_count: u64,
    recv_type: HcclDataType,
    comm: HcclComm,
    stream: aclrtStream,
) -> Result {
    if (send_count, recv_count) == (0, 0) {
        return Ok(());
    }
    if (send_count, send_type) != (recv_count, recv_type) {
        return Err(invalid(
            "the count and the type must be the same for sending and receiving",
        ));
    }
    refuse_in_place(send, recv)?;
    even(
        Call::new(Kind::AlltoAll, send_type, send_count),
        send,
        recv,
        comm,
        stream,
    )
}

/// One side of an uneven collective: the buffer, and by peer a displacement and a count.
pub(super) struct Side {
    pub(super) buffer: Input,
    pub(super) data_type: HcclDataType,
    pub(super) parts: Vec<(u64, u64)>,
}

impl Side {
    /// The same elements for every peer.
    fn whole(buffer: Input, data_type: HcclDataType, count: u64, size: u32) -> Self {
        Self {
            buffer,
            data_type,
            parts: vec![(0, count); size as usize],
        }
    }

    fn listed(
        buffer: Input,
        data_type: HcclDataType,
        counts: Input,
        displacements: Input,
        size: u32,
    ) -> Result<Self> {
        let counts = numbers("an array of counts", counts, size as usize)?;
        let displacements = numbers("an array of displacements", displacements, size as usize)?;
        Ok(Self {
            buffer,
            data_type,
            parts: displacements.into_iter().zip(counts).collect(),
        })
    }

    /// Parts that follow each other.
    fn packed(buffer: Input, data_type: HcclDataType, counts: impl Iterator<Item = u64>) -> Self {
        let parts = counts.scan(0, |end: &mut u64, count| {
            Some((std::mem::replace(end, end.saturating_add(count)), count))
        });
        Self {
            buffer,
            data_type,
            parts: parts.collect(),
        }
    }

    fn check(
        &self,
        name: &str,
        call: Call,
        communicator: &Communicator,
    ) -> Result<(Span, Vec<Part>)> {
        let call = Call {
            data_type: self.data_type,
            ..call
        };
        communicator.check(&call)?;
        let part = |&(start, count): &(u64, u64)| match count {
            0 => Ok(Part::default()),
            _ if start.max(count) > MAX_COUNT => Err(invalid(format!(
                "{name} has a part of {count} elements at {start}, above the limit of {MAX_COUNT}"
            ))),
            _ => Ok(Part {
                start: start as usize * call.element(),
                bytes: count as usize * call.element(),
            }),
        };
        let parts = self.parts.iter().map(part).collect::<Result<Vec<_>>>()?;
        let end = parts
            .iter()
            .map(|part| part.start + part.bytes)
            .max()
            .unwrap_or(0);
        Ok((communicator.buffer(name, self.buffer, end, &call)?, parts))
    }
}

fn numbers(name: &str, array: Input, length: usize) -> Result<Vec<u64>> {
    if array.is_null() {
        return Err(null(name));
    }
    if Span::find(array, 1)
        .is_ok_and(|span| span.is_some_and(|span| span.address != span.host.addr()))
    {
        return Err(invalid(format!(
            "{name} is in device memory, but the host reads it"
        )));
    }
    // SAFETY: the call's contract gives the array this many 64-bit numbers.
    let bytes = unsafe { slice::from_raw_parts(array.cast::<[u8; 8]>(), length) };
    Ok(bytes
        .iter()
        .map(|bytes| u64::from_ne_bytes(*bytes))
        .collect())
}

fn uneven(
    communicator: &Communicator,
    call: Call,
    mut send: Side,
    mut recv: Side,
    stream: aclrtStream,
) -> Result {
    let stream = communicator.stream(stream)?;
    if gaps::ignores_offsets(communicator, call.kind) {
        send.parts[0].0 = 0;
        recv.parts[0].0 = 0;
    }
    let (send_span, sends) = send.check("sendBuf", call, communicator)?;
    let (recv_span, recvs) = recv.check("recvBuf", call, communicator)?;
    if send_span.bytes > 0 && recv_span.bytes > 0 {
        refuse_in_place(send.buffer, recv.buffer)?;
    }
    // If all counts are 0, HCCL returns before it chooses an algorithm.
    if send_span.bytes > 0 || recv_span.bytes > 0 {
        communicator.require_even_meshes(call.kind)?;
    }
    if matches!(call.kind, Kind::AlltoAllV | Kind::AlltoAllVC) {
        gaps::require_a_peer(communicator, &send, &recv)?;
    }
    if call.kind == Kind::AlltoAllV {
        communicator.gather_counts(stream.is_capturing())?;
        gaps::apply(communicator, &stream, call, &send, &recv)?;
    }
    let routes: Arc<[_]> = sends
        .into_iter()
        .zip(recvs)
        .map(|(send, recv)| Route { send, recv })
        .collect();
    // SAFETY: each side has a part per rank, and its span reaches to the end of the last part.
    let collective = unsafe { Collective::uneven(call, send_span, recv_span, routes) };
    communicator.submit(&stream, Plan::new(&communicator.comm, collective).into())
}

#[allow(clippy::too_many_arguments)]
fn all_gather_v(
    send: Buffer,
    count: u64,
    recv: Buffer,
    counts: Input,
    displacements: Input,
    data_type: HcclDataType,
    comm: HcclComm,
    stream: aclrtStream,
) -> Result {
    let communicator = Communicator::get(comm)?;
    let send = Side::whole(send, data_type, count, communicator.comm.size);
    let recv = Side::listed(
        recv,
        data_type,
        counts,
        displacements,
        communicator.comm.size,
    )?;
    uneven(
        &communicator,
        Call::new(Kind::AllGatherV, data_type, 0),
        send,
        recv,
        stream,
    )
}

#[allow(clippy::too_many_arguments)]
fn reduce_scatter_v(
    send: Buffer,
    counts: Input,
    displacements: Input,
    recv: Buffer,
    count: u64,
    data_type: HcclDataType,
    op: HcclReduceOp,
    comm: HcclComm,
    stream: aclrtStream,
) -> Result {
    let communicator = Communicator::get(comm)?;
    let send = Side::listed(
        send,
        data_type,
        counts,
        displacements,
        communicator.comm.size,
    )?;
    let recv = Side::whole(recv, data_type, count, communicator.comm.size);
    uneven(
        &communicator,
        Call {
            op,
            ..Call::new(Kind::ReduceScatterV, data_type, 0)
        },
        send,
        recv,
        stream,
    )
}

#[allow(clippy::too_many_arguments)]
fn all_to_all_v(
    send: Input,
    send_counts: Input,
    send_displacements: Input,
    send_type: HcclDataType,
    recv: Input,
    recv_counts: Input,
    recv_displacements: Input,
    recv_type: HcclDataType,
    comm: HcclComm,
    stream: aclrtStream,
) -> Result {
    let communicator = Communicator::get(comm)?;
    let send = Side::listed(
        send,
        send_type,
        send_counts,
        send_displacements,
        communicator.comm.size,
    )?;
    let recv = Side::listed(
        recv,
        recv_type,
        recv_counts,
        recv_displacements,
        communicator.comm.size,
    )?;
    uneven(
        &communicator,
        Call::new(Kind::AlltoAllV, send_type, 0),
        send,
        recv,
        stream,
    )
}

fn all_to_all_vc(
    send: Input,
    matrix: Input,
    send_type: HcclDataType,
    recv: Input,
    recv_type: HcclDataType,
    comm: HcclComm,
    stream: aclrtStream,
) -> Result {
    let communicator = Communicator::get(comm)?;
    let rank = communicator.comm.rank as usize;
    let size = communicator.comm.size as usize;
    let matrix = numbers("sendCountMatrix", matrix, size * size)?;
    let send = Side::packed(
        send,
        send_type,
        (0..size).map(|to| matrix[rank * size + to]),
    );
    let recv = Side::packed(
        recv,
        recv_type,
        (0..size).map(|from| matrix[from * size + rank]),
    );
    uneven(
        &communicator,
        Call::new(Kind::AlltoAllVC, send_type, 0),
        send,
        recv,
        stream,
    )
}
