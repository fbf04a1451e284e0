//! The pool, beside work that is lost, communicators and other libraries.

use std::ptr;

use cann_sys::aclmdlRICaptureMode;
use hccl::{
    Device, DeviceBuffer, ErrorKind::*, ReduceOp::Sum, Result, Stream, link::Region, testing,
};
use test_support::assert_fails;

use crate::fixture::*;

fn filled(stream: &Stream, byte: u8) -> Result<DeviceBuffer<u8>> {
    let mut buffer = stream.alloc(16)?;
    stream.fill(&mut buffer, byte)?;
    Ok(buffer)
}

#[test]
fn lost_work_keeps_its_pieces_until_its_stream_is_dropped() {
    in_both_modes(|| {
        for loss in LOSSES {
            let device = Device::new(0)?;
            let stream = device.new_stream()?;
            let pending = PendingLoss::new(&stream, loss)?;
            let address = filled(&stream, 1)?.as_raw();
            assert_fails(
                stream.synchronize_timeout(SHORT_TIMEOUT / 10),
                Timeout,
                "10ms",
            );
            assert_eq!(device.trim_pool(), 0);
            let mut heir = stream.alloc::<u8>(16)?;
            assert_eq!(heir.as_raw(), address);
            pending.trigger(&stream)?;
            assert_lost(stream.synchronize(), loss);
            assert_lost(stream.alloc::<u8>(16), loss);

            let fresh = device.new_stream()?;
            assert_fails(fresh.fill(&mut heir, 2), Poisoned, "drop the failed stream");
            assert_eq!(fresh.download(&filled(&fresh, 3)?)?, [3; 16]);
            assert_eq!(device.trim_pool(), 2 << 20);
            drop(stream);
            fresh.fill(&mut heir, 2)?;
            assert_eq!(fresh.download(&heir)?, [2; 16]);
            drop(heir);
            assert_eq!(device.trim_pool(), 2 << 20);
        }
        Ok(())
    });
}

#[test]
fn a_lost_collective_keeps_its_piece_until_its_communicator_is_dropped() {
    in_both_modes(|| {
        let mut comms = hccl::spawn(2, |comm| connect(comm, 4))?;
        let device = comms[0].device();
        let stream = device.new_stream()?;
        let mut x = stream.alloc::<i32>(4)?;
        let address = x.as_raw();
        comms[0].all_reduce_in_place(&stream, &mut x, Sum)?;
        drop(x);
        stream.abort()?;
        drop(stream);

        let fresh = device.new_stream()?;
        assert_eq!(device.trim_pool(), 0);
        let other = fresh.alloc::<i32>(4)?;
        assert_ne!(other.as_raw(), address);
        comms.clear();
        assert_eq!(device.trim_pool(), 2 << 20);
        Ok(())
    });
}

#[test]
fn an_init_and_a_first_call_find_the_cache_freed() {
    in_both_modes(|| {
        let cache = |device: Device| {
            drop(device.new_stream()?.alloc::<u8>(1)?);
            assert_eq!(device.pool_stats().reserved, 2 << 20);
            Ok::<_, hccl::Error>(())
        };
        cache(Device::new(0)?)?;
        let ranks = hccl::spawn(2, |comm| {
            let device = comm.device();
            assert_eq!(device.pool_stats().reserved, 0);
            cache(device)?;
            let comm = connect(comm, 4)?;
            assert_eq!(device.pool_stats().reserved, 0);
            cache(device)?;
            connect(comm, 4)?;
            assert_eq!(device.pool_stats().reserved, 2 << 20);
            Ok(())
        });
        ranks.map(drop)
    });
}

#[test]
fn a_piece_cannot_be_registered() -> Result<()> {
    let piece = Device::new(0)?.new_stream()?.alloc::<u8>(64)?.into_shared();
    assert_fails(Region::register("x", &piece), InvalidInput, "Stream::alloc");
    Ok(())
}

#[test]
fn another_librarys_capture_has_a_pool_until_it_is_released() {
    in_both_modes(|| {
        let device = Device::new(0)?;
        let owner = device.new_stream()?;
        // SAFETY: the stream is of the default context, and `owner` keeps it.
        let foreign = unsafe { Stream::from_raw(device, owner.as_raw(), owner) }?;
        capture_as_another_library(foreign)?;
        capture_as_another_library(device.new_stream()?)
    });
}

fn capture_as_another_library(stream: Stream) -> Result<()> {
    let device = stream.device();
    let raw = stream.as_raw();
    let mut y = device.alloc::<u8>(16)?;
    drop(filled(&stream, 1)?);
    let mut heir = stream.alloc::<u8>(16)?;

    let mode = aclmdlRICaptureMode::ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the stream is open.
    device.with_context(|| unsafe { acl::call!(api(), aclmdlRICaptureBegin(raw, mode)) })?;
    assert_fails(
        stream.fill(&mut heir, 2),
        InvalidInput,
        "before the capture",
    );
    for byte in 0..10 {
        stream.copy(&filled(&stream, byte)?, &mut y)?;
    }
    let capture = stream.capture_id()?.unwrap();
    let mut graph = ptr::null_mut();
    // SAFETY: the stream is open, and the capture keeps what the graph uses.
    device.with_context(|| unsafe {
        acl::call!(api(), aclmdlRICaptureEnd(raw, &mut graph))?;
        acl::call!(api(), aclmdlRIExecuteAsync(graph, raw))
    })?;
    assert_eq!(stream.download(&y)?, [9; 16]);
    assert_eq!(device.pool_stats().in_graphs, 2 << 20);
    // SAFETY: the graph has run, and is not used again.
    unsafe { device.release_capture(capture) };
    assert_eq!(device.pool_stats().in_graphs, 0);
    Ok(())
}

#[test]
fn a_failed_allocation_leaves_the_stream_and_the_pool_working() {
    in_both_modes(|| {
        let stream = Device::new(0)?.new_stream()?;
        let faults = testing::inject_faults("oom")?;
        assert_fails(stream.alloc::<u8>(16), OutOfMemory, "16 bytes");
        drop(faults);
        assert_eq!(stream.device().pool_stats(), Default::default());
        assert_eq!(stream.download(&filled(&stream, 3)?)?, [3; 16]);
        Ok(())
    });
}
