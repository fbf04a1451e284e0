//! Reading and setting LCCL's count of calls, and making calls that keep LCCL's own numbers.

use std::ptr;

use cann_sys::{HcclDataType as Type, HcclReduceOp as Op, aclrtMemcpyKind};
use hccl::{Operand, Result, Runtime, Stream};
use lccl::{Kernel, Lccl};

use crate::library::api;

/// Sets the number of the next call, which follows six `int`s in `LcalComm`.
pub fn set_host_count(lccl: &Lccl, count: i64) {
    // SAFETY: the object has that field, and is in no call.
    unsafe { lccl.as_raw().cast::<i64>().add(3).write(count) };
}

pub fn host_count(lccl: &Lccl) -> i64 {
    // SAFETY: as in `set_host_count`.
    unsafe { lccl.as_raw().cast::<i64>().add(3).read() }
}

/// Replaces the count of a group with graphs, and returns what it was. No work may be queued.
pub fn replace_device_count(lccl: &Lccl, count: i32) -> Result<i32> {
    let acl = Runtime::get()?.api();
    let mut arguments = ptr::null_mut();
    let mut before = 0;
    let down = aclrtMemcpyKind::ACL_MEMCPY_DEVICE_TO_HOST;
    let up = aclrtMemcpyKind::ACL_MEMCPY_HOST_TO_DEVICE;
    // SAFETY: `CommArgs::magics` starts at that offset, and has an entry for each size of group.
    lccl.device().with_context(|| unsafe {
        api().LcalGetCommArgsDev.unwrap()(lccl.as_raw(), &mut arguments);
        let entry = arguments.wrapping_byte_add(132_528 + 4 * (lccl.size() - 1));
        let old = (&raw mut before).cast();
        let new = (&raw const count).cast();
        acl::call!(acl, aclrtMemcpy(old, 4, entry, 4, down))?;
        acl::call!(acl, aclrtMemcpy(entry, 4, new, 4, up))
    })?;
    Ok(before)
}

/// Makes a C call whose count is `bytes`, on an input that repeats `word`, and waits for it.
pub fn call_in_c(
    lccl: &Lccl,
    stream: &Stream,
    (kernel, bytes): (Kernel, usize),
    word: i64,
) -> Result<()> {
    let words = |whole: Kernel| bytes / 8 * if kernel == whole { lccl.size() } else { 1 };
    let mut send = stream.upload(&vec![word; words(Kernel::ReduceScatter)])?;
    let mut recv = lccl.device().alloc::<i64>(2 * words(Kernel::AllGather))?;
    let operands = [Operand::in_place(&mut send), Operand::output(&mut recv)];
    let [x, y] = operands.each_ref().map(Operand::as_raw);
    let (comm, count) = (lccl.as_raw(), bytes as i64 / 4);
    let (i32, sum) = (Type::HCCL_DATA_TYPE_INT32, Op::HCCL_REDUCE_SUM);
    let (i8, f16) = (Type::HCCL_DATA_TYPE_INT8, Type::HCCL_DATA_TYPE_FP16);
    let api = api();
    let mut object = [0u64; 2];
    let this = object.as_mut_ptr().cast();
    // SAFETY: the buffers hold what each call takes, and the stream keeps them.
    let code = stream.enqueue(&operands, |stream| unsafe {
        api.LcclConstruct.unwrap()(this, comm);
        Ok(match kernel {
            Kernel::AllReduce => api.LcclAllReduce.unwrap()(x, y, count, i32, sum, comm, stream),
            Kernel::ReduceScatter => {
                api.LcclReduceScatter.unwrap()(x, y, count, i32, sum, comm, stream)
            }
            Kernel::AllGather => api.LcclAllGather.unwrap()(x, y, count, i32, comm, stream),
            Kernel::Broadcast => api.LcclBroadcast.unwrap()(x, count, i32, 0, comm, stream),
            Kernel::AllToAll => api.LcclAll2All.unwrap()(this, x, y, count, i32, stream),
            _ => {
                let (call, none) = (api.LcclAllReduceQuant.unwrap(), ptr::null());
                call(this, x, y, 4 * count, i8, sum, stream, f16, none, 0, none)
            }
        })
    })?;
    assert_eq!(code, 0);
    stream.synchronize()
}

/// A call that only takes a number, and the other half of the staging buffer.
pub fn skip_in_c(lccl: &Lccl, stream: &Stream) -> Result<()> {
    call_in_c(lccl, stream, (Kernel::AllReduce, 8), 0)
}
