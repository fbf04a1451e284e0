//! The collectives: LCCL's checks in its own order, and the engine's operation for each.

use std::{
    ffi::c_void,
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use cann_sys::{HcclDataType as Type, *};

use super::{
    Joined, LcclCommunicator, PARALLEL, STAGING,
    blocks::KernelLaunch,
    flag,
    hazards::{self, CallName},
    internal, invalid,
};
use crate::{
    engine::{Call, Collective, Kernel, Kind, Plan, Scaling},
    entry::Bind,
    error::{Fail, Result},
    memory::Span,
    platform::Chip,
    reduce::{op_name, size_of_type, type_name},
    settings::settings,
    stream::Stream,
};

const NO_TYPE: Type = Type::HCCL_DATA_TYPE_RESERVED;

#[derive(Clone, Copy)]
pub(super) enum Form {
    AllReduce {
        op: HcclReduceOp,
        output: Type,
        scale: *const c_void,
        scales: i64,
        offset: *const c_void,
    },
    ReduceScatter(HcclReduceOp),
    AllGather,
    Broadcast(i32),
    AllToAll,
    /// With a stride of 0 it runs the plain kernel, but without that form's check of the ranks.
    Strided(i32),
}

/// A call's arguments, as C passed them.
pub(super) struct Request {
    pub(super) form: Form,
    pub(super) send: *mut c_void,
    pub(super) recv: *mut c_void,
    pub(super) count: i64,
    pub(super) data_type: Type,
}

impl Request {
    #[inline]
    pub(super) fn new(
        form: Form,
        send: *mut c_void,
        recv: *mut c_void,
        count: i64,
        data_type: Type,
    ) -> Self {
        Self {
            form,
            send,
            recv,
            count,
            data_type,
        }
    }

    #[inline]
    pub(super) fn is_quantized(&self) -> bool {
        let output = Type::HCCL_DATA_TYPE_FP16;
        self.data_type == Type::HCCL_DATA_TYPE_INT8
            && matches!(self.form, Form::AllReduce { output: given, .. } if given == output)
    }

    #[inline]
    fn kind(&self) -> LcalType {
        match self.form {
            Form::AllReduce { .. } => LcalType::LCAL_TYPE_ALL_REDUCE,
            Form::ReduceScatter(_) => LcalType::LCAL_TYPE_REDUCE_SCATTER,
            Form::AllGather => LcalType::LCAL_TYPE_ALL_GATHER,
            Form::Broadcast(_) => LcalType::LCAL_TYPE_BROADCAST,
            Form::AllToAll | Form::Strided(_) => LcalType::LCAL_TYPE_ALL2ALL,
        }
    }
}

pub(super) fn install(api: &mut Api) {
    api.LcclAllReduce(|send, recv, count, data_type, op, comm, stream| {
        let form = Form::AllReduce {
            op,
            output: NO_TYPE,
            scale: ptr::null(),
            scales: 0,
            offset: ptr::null(),
        };
        launch(
            comm,
            stream,
            &Request::new(form, send, recv, count, data_type),
        )
    });
    api.LcclReduceScatter(|send, recv, count, data_type, op, comm, stream| {
        launch(
            comm,
            stream,
            &Request::new(Form::ReduceScatter(op), send, recv, count, data_type),
        )
    });
    api.LcclAllGather(|send, recv, count, data_type, comm, stream| {
        launch(
            comm,
            stream,
            &Request::new(Form::AllGather, send, recv, count, data_type),
        )
    });
    api.LcclBroadcast(|buffer, count, data_type, root, comm, stream| {
        launch(
            comm,
            stream,
            &Request::new(Form::Broadcast(root), buffer, buffer, count, data_type),
        )
    });
}

#[inline]
fn has_kernel(data_type: Type) -> bool {
    data_type.0 <= Type::HCCL_DATA_TYPE_INT64.0 || data_type == Type::HCCL_DATA_TYPE_BFP16
}

#[inline]
fn check_reduction(data_type: Type, op: HcclReduceOp) -> Result {
    if has_kernel(data_type) && op != HcclReduceOp::HCCL_REDUCE_PROD {
        return Ok(());
    }
    let message = format!("LCCL has no {} of {}", op_name(op), type_name(data_type));
    Err(Fail::new(LCAL_ERROR_NOT_INITIALIZED, message))
}

/// The checks of the class's methods.
#[inline]
fn check(request: &Request, size: u32) -> Result {
    if request.send.is_null() || request.recv.is_null() {
        return Err(invalid("a buffer is null"));
    }
    match request.form {
        Form::AllReduce { op, output, .. } if output != NO_TYPE => {
            check_reduction(request.data_type, op).and(check_reduction(output, op))
        }
        Form::AllReduce { op, .. } => check_reduction(request.data_type, op),
        Form::ReduceScatter(op) if size > 1 => check_reduction(request.data_type, op),
        Form::Broadcast(_) if size > 8 => Err(invalid(format!("{size} ranks are more than 8"))),
        Form::AllToAll if size > 1 && size % 2 == 1 => {
            Err(invalid(format!("{size} ranks are an odd number")))
        }
        _ => Ok(()),
    }
}

fn not_launched(fail: Fail) -> Fail {
    match fail.code() {
        // An injected failure has LCCL's code already.
        ..0 => fail,
        _ => Fail::new(LCAL_ERROR_MKIRT, fail.message()),
    }
}

#[inline]
pub(super) fn launch(comm: LcalCommPtr, stream: aclrtStream, request: &Request) -> Result {
    let communicator = LcclCommunicator::get(comm)?;
    let Some(joined) = &communicator.joined else {
        let message = "LcalCommInit does not initialise its communicator; use another init call";
        return Err(Fail::new(LCAL_ERROR_NOT_INITIALIZED, message));
    };
    let size = communicator.size();
    let data_type = request.data_type;
    if size == 1 && matches!(request.form, Form::Broadcast(_)) {
        return Ok(());
    }
    check(request, size)?;
    // LCCL knows the types up to u32, and bf16.
    let is_known = has_kernel(data_type) || data_type.0 <= Type::HCCL_DATA_TYPE_UINT32.0;
    let width = size_of_type(data_type).filter(|_| is_known);
    let Some(width) = width else {
        return refuse_unknown_type(&communicator, request);
    };
    // A negative count comes out too large for any buffer, and no product of it overflows.
    let count = (request.count as u64).min(1 << 48);
    let bytes = count * width as u64;
    let (cores, number) = if size > 1 || request.is_quantized() {
        let number = communicator.next_number();
        (check_kernel(&communicator, request, bytes)?, Some(number))
    } else {
        (0, None)
    };
    let stream = Stream::current(stream).map_err(not_launched)?;
    // The broadcast kernel rounds its length up to an even number of bytes.
    let count = match request.form {
        Form::Broadcast(_) if width == 1 => count.next_multiple_of(2),
        _ => count,
    };
    let hazard = hazards::find(&communicator, joined, &stream, request, width, cores);
    let comm = joined.comm.clone();
    match hazard.and_then(|()| collective(joined, request, count)) {
        Ok(mut collective) => {
            collective.kernel = number.map(|number| Kernel {
                hooks: joined.staging.clone(),
                cores,
                number,
            });
            let plan = Plan::new(&comm, collective);
            comm.submit(&stream, plan.into())
        }
        Err(hazard) => comm.submit_failure(&stream, CallName::of(joined, request).report(&hazard)),
    }
    .map_err(not_launched)
}

/// LCCL takes the size of such a type for -1, and goes on with that as far as it can.
#[cold]
fn refuse_unknown_type(communicator: &LcclCommunicator, request: &Request) -> Result {
    let message = format!("LCCL has no {}", type_name(request.data_type));
    if communicator.size() > 1 {
        communicator.next_number();
        Err(invalid(message))
    } else if request.send == request.recv {
        Ok(())
    } else {
        Err(internal(message))
    }
}

/// The checks of the launch. Gives the kernel's cores.
#[inline]
fn check_kernel(communicator: &LcclCommunicator, request: &Request, bytes: u64) -> Result<u32> {
    if let Form::AllReduce { .. } = request.form
        && request.is_quantized() != communicator.has(flag::QUANTIZED)
    {
        communicator.object.arguments[4].fetch_xor(flag::QUANTIZED, Relaxed);
    }
    let launch = KernelLaunch {
        kind: request.kind(),
        ranks: communicator.size(),
        bytes,
        local_ranks: communicator.size(),
        flags: communicator.flags(),
    };
    if communicator.blocks(launch) == 0 {
        return Err(invalid(format!(
            "the kernel needs {} cores, which is too many or, with isEnableAutoMagicNum, odd",
            launch.cores()
        )));
    }
    if *PARALLEL && bytes >= STAGING {
        return Err(invalid(format!(
            "with LCCL_PARALLEL, {bytes} bytes are too many"
        )));
    }
    let is_typed = has_kernel(request.data_type) || matches!(request.form, Form::Broadcast(_));
    if !is_typed || !matches!(settings().chip, Chip::A2 | Chip::A3) {
        let soc = &settings().soc;
        let name = type_name(request.data_type);
        return Err(Fail::new(
            LCAL_ERROR_MKIRT,
            format!("LCCL has no kernel for {name} on {soc}"),
        ));
    }
    Ok(launch.cores())
}

/// The operation of a request that has no hazard.
#[inline]
fn collective(joined: &Joined, request: &Request, count: u64) -> Result<Collective> {
    let rank = joined.comm.rank;
    let size = joined.comm.size;
    let device = joined.comm.options.device;
    let call = |kind, count| Call::new(kind, request.data_type, count);
    let part = count / u64::from(size);
    let call = match request.form {
        Form::AllReduce { .. } if request.is_quantized() => call(Kind::AllReduceQuantized, count),
        Form::AllReduce { op, .. } => Call {
            op,
            ..call(Kind::AllReduce, count)
        },
        // One rank only copies, and checks neither the type nor the operator.
        _ if size == 1 => call(Kind::AllGather, count),
        Form::ReduceScatter(op) => Call {
            op,
            ..call(Kind::ReduceScatter, count)
        },
        Form::AllGather => call(Kind::AllGather, count),
        Form::Broadcast(root) => Call {
            root: root as u32,
            ..call(Kind::Broadcast, count)
        },
        Form::AllToAll | Form::Strided(0) => call(Kind::AlltoAll, part),
        Form::Strided(stride) => Call {
            root: stride as u32,
            ..call(Kind::AlltoAllStrided, part)
        },
    };
    let span = |name: &str, address: *const c_void, bytes| {
        Span::on_device(address, bytes, device).map_err(|fail| fail.about(name))
    };
    let (sent, received) = call.extents(rank, size);
    let send = span("send", request.send, sent)?;
    let recv = span("recv", request.recv, received)?;
    hazards::overlap(&call, rank, &send, &recv)?;
    // SAFETY: the spans were made above with the call's extents.
    let collective = unsafe { Collective::even(call, send, recv) };
    Ok(match request.form {
        // Without both, LCCL applies neither.
        Form::AllReduce {
            scale,
            scales: scales @ 1..,
            offset,
            ..
        } if request.is_quantized() && !scale.is_null() && !offset.is_null() => {
            collective.scaled(Arc::new(Scaling {
                scale: span("scale", scale, (scales as usize).saturating_mul(2))?,
                offset: span("offset", offset, 2)?,
            }))
        }
        _ => collective,
    })
}
