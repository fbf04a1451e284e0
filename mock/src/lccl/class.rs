//! The class `Lcal::Lccl`, whose methods take `this` first.

use std::ffi::c_void;

use cann_sys::*;

use super::{
    LcclCommunicator,
    blocks::KernelLaunch,
    calls::{Form, Request, launch},
};
use crate::entry::{Bind, In, Out};

#[repr(C)]
struct Object {
    comm: LcalCommPtr,
    rank: i32,
    size: i32,
}

fn comm(this: &In<c_void>) -> LcalCommPtr {
    // SAFETY: `this` is an object that the constructor has filled.
    unsafe { (*this.as_ptr().cast::<Object>()).comm }
}

pub(super) fn install(api: &mut Api) {
    api.LcclConstruct(|this: Out<c_void>, comm| {
        let (rank, size) =
            LcclCommunicator::get(comm).map_or((0, -1), |it| (it.rank() as i32, it.size() as i32));
        // SAFETY: `this` has the size and the alignment of the class.
        unsafe {
            this.as_ptr()
                .cast::<Object>()
                .write(Object { comm, rank, size })
        };
        Ok(())
    });
    api.LcclDestruct(|_: Out<c_void>| Ok(()));
    api.LcclAllReduceQuant(
        |this, send, recv, count, data_type, op, stream, output, scale, scales, offset| {
            let form = Form::AllReduce {
                op,
                output,
                scale,
                scales,
                offset,
            };
            launch(
                comm(&this),
                stream,
                &Request::new(form, send, recv, count, data_type),
            )
        },
    );
    api.LcclAll2All(|this, send, recv, count, data_type, stream| {
        launch(
            comm(&this),
            stream,
            &Request::new(Form::AllToAll, send, recv, count, data_type),
        )
    });
    api.LcclAll2AllStrided(
        |this, send, recv, count, burst: i32, stride: i32, data_type, stream| {
            // The burst is only a flag: the kernel works its length out for itself.
            let form = Form::Strided(if burst == 0 { 0 } else { stride });
            launch(
                comm(&this),
                stream,
                &Request::new(form, send, recv, count, data_type),
            )
        },
    );
    api.LcclGetBlockNum = Some(block_count);
}

unsafe extern "C" fn block_count(
    this: *const c_void,
    kind: LcalType,
    ranks: u32,
    bytes: i64,
    local_ranks: i32,
    flags: u32,
) -> u32 {
    let launch = KernelLaunch {
        kind,
        ranks,
        bytes: bytes.max(0) as u64,
        local_ranks: local_ranks as u32,
        flags,
    };
    // SAFETY: `this` is an object that the constructor has filled.
    let comm = unsafe { (*this.cast::<Object>()).comm };
    LcclCommunicator::get(comm).map_or(0, |communicator| communicator.blocks(launch))
}
