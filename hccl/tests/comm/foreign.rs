//! Streams, communicators and captures that another library made.

use std::{ptr, sync::Arc};

use cann_sys::aclmdlRICaptureMode;
use hccl::{
    Comm, Config, Device, DeviceBuffer, ErrorKind::InvalidInput, ReduceOp::Sum, Result, Runtime,
    Stream,
};
use test_support::assert_fails;

use crate::triangle;

/// A second handle of `stream`, as a library that is handed only its pointer would have.
fn borrow(stream: &Arc<Stream>) -> Result<Stream> {
    // SAFETY: the owner holds the stream, which is of the default context.
    unsafe { Stream::from_raw(stream.device(), stream.as_raw(), stream.clone()) }
}

#[test]
fn foreign_handles_are_used_and_never_destroyed() -> Result<()> {
    let sums = hccl::spawn(3, |theirs| {
        let device = theirs.device();
        let theirs = Arc::new(theirs);
        let their_stream = Arc::new(device.new_stream()?);
        // SAFETY: the owner holds the communicator, and is not used meanwhile.
        let ours = unsafe { Comm::from_raw(device, theirs.as_raw(), theirs.clone()) }?;
        assert_eq!(
            (ours.rank(), ours.size(), ours.name()?),
            (theirs.rank(), 3, theirs.name()?)
        );
        let first = triangle(&ours, &borrow(&their_stream)?)?;
        ours.close()?;
        assert_eq!(
            (Arc::strong_count(&theirs), Arc::strong_count(&their_stream)),
            (1, 1)
        );
        Ok([first, triangle(&theirs, &their_stream)?])
    })?;
    assert_eq!(sums, [[6, 6]; 3]);
    Ok(())
}

#[test]
fn null_and_misaligned_handles_are_refused() -> Result<()> {
    let device = Device::new(0)?;
    let memory = device.alloc::<u8>(16)?;
    // SAFETY: each is refused before it is used.
    unsafe {
        assert_fails(
            Comm::from_raw(device, ptr::null_mut(), ()),
            InvalidInput,
            &["HcclGetRankId"],
        );
        assert_fails(
            Stream::from_raw(device, ptr::null_mut(), ()),
            InvalidInput,
            &["null stream"],
        );
        let odd = memory.as_raw().wrapping_byte_add(1);
        assert_fails(
            DeviceBuffer::<f32>::from_raw(device, odd, 2, ()),
            InvalidInput,
            &["multiple"],
        );
    }
    Ok(())
}

/// torch_npu holds its operations in a queue on the host before they reach the stream.
#[test]
fn a_collective_overtakes_a_host_queue_unless_that_is_drained() -> Result<()> {
    let run = |drain_first: bool| {
        hccl::spawn(2, |comm| {
            let framework = Arc::new(comm.device().new_stream()?);
            let x = framework.zeros::<i32>(1)?.into_shared();
            let mut y = framework.zeros::<i32>(1)?;
            let mut host_queue = vec![|| framework.fill(&mut x.view_mut(), 21)];
            let mut drain = || host_queue.drain(..).try_for_each(|operation| operation());
            let stream = borrow(&framework)?;
            if drain_first {
                drain()?;
            }
            comm.all_reduce(&stream, &x, &mut y, Sum)?;
            drain()?;
            stream.download(&y)
        })
    };
    assert_eq!(
        (run(false)?, run(true)?),
        (vec![vec![0]; 2], vec![vec![42]; 2])
    );
    Ok(())
}

#[test]
fn what_a_foreign_capture_uses_is_kept_until_it_is_released() -> Result<()> {
    let api = Runtime::get()?.api();
    let results = hccl::spawn_with(&Device::all()?[..2], &Config::new(), |comm| {
        let device = comm.device();
        let stream = comm.device().new_stream()?;
        let memory = Arc::new(stream.upload(&[4i32])?);
        let mut y = stream.zeros::<i32>(1)?;
        // SAFETY: the owner holds the allocation.
        let x =
            unsafe { DeviceBuffer::<i32>::from_raw(device, memory.as_raw(), 1, memory.clone()) }?;
        let raw = stream.as_raw();
        let mut model = ptr::null_mut();
        let mode = aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: this thread has the stream's context, from its first use of the device.
        assert_eq!(unsafe { api.aclmdlRICaptureBegin.unwrap()(raw, mode) }, 0);
        comm.all_reduce(&stream, &x, &mut y, Sum)?;
        let capture = stream.capture_id()?.unwrap();
        // SAFETY: as above, and `model` is valid for a write.
        let ended = unsafe { api.aclmdlRICaptureEnd.unwrap()(raw, &mut model) };
        assert_eq!(ended, 0);
        drop((x, comm));
        stream.synchronize()?;
        assert_eq!(Arc::strong_count(&memory), 2);
        // SAFETY: the graph is whole, and what it uses is kept.
        assert_eq!(unsafe { api.aclmdlRIExecuteAsync.unwrap()(model, raw) }, 0);
        let sum = stream.download(&y)?;
        // SAFETY: the graph has run, and is never used again.
        unsafe {
            assert_eq!(api.aclmdlRIDestroy.unwrap()(model), 0);
            device.release_capture(capture);
        }
        assert_eq!(Arc::strong_count(&memory), 1);
        Ok(sum)
    })?;
    assert_eq!(results, [[8], [8]]);
    Ok(())
}
