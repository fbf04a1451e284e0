//! What is costly on hardware: fills, launches and event ids.

use acl::{Device, Error, Result, StreamOptions, testing};
use test_support::process::{in_both_modes, in_both_modes_with};

use crate::{hold, stream};

#[test]
fn fills_never_call_memset_even_under_capture_or_after_a_failure() {
    in_both_modes_with(&[("HCCL_MOCK_FAULT", "fail call=aclrtMemsetAsync")], || {
        let failed = stream()?;
        let mut x = failed.upload(&[9u16; 100_003])?;
        let expect = |stream: &acl::Stream, x: &acl::DeviceBuffer<u16>, value| {
            let mut expected = vec![value; 100_003];
            expected[0] = 9;
            expected[100_002] = 9;
            assert!(stream.download(x)? == expected, "{value}");
            Ok::<_, Error>(())
        };
        let graph = failed.capture(|stream| stream.fill(&mut x.slice_mut(1..100_002)?, 0))?;
        expect(&failed, &x, 9)?;
        graph.replay(&failed)?;
        expect(&failed, &x, 0)?;
        testing::kernel(&failed, "fault", &[], |_| Err(Error::other("a fault")))?;
        assert!(failed.synchronize().is_err());
        assert!(failed.zeros::<u8>(1).is_err());
        drop((graph, failed));

        let stream = stream()?;
        assert_eq!(stream.download(&stream.zeros::<u64>(3)?)?, [0; 3]);
        // These are more values than the device keeps seeds for.
        for value in (0..40).chain([0xffff]) {
            let graph = stream.capture(|it| it.fill(&mut x.slice_mut(1..100_002)?, value))?;
            graph.replay(&stream)?;
            expect(&stream, &x, value)?;
            stream.fill(&mut x.slice_mut(1..100_002)?, value ^ 0x100)?;
            expect(&stream, &x, value ^ 0x100)?;
        }
        Ok(())
    });
}

#[test]
fn a_warm_fill_allocates_no_host_memory() -> Result<()> {
    let stream = stream()?;
    let mut x = stream.zeros::<u8>(3)?;
    stream.fill(&mut x, 5)?;
    let _faults = testing::inject_faults("fail call=aclrtMallocHost")?;
    stream.fill(&mut x, 0)?;
    stream.fill(&mut x.slice_mut(1..)?, 5)?;
    assert_eq!(stream.download(&x)?, [0, 5, 5]);
    Ok(())
}

#[test]
fn a_stream_can_ask_for_fast_launch() -> Result<()> {
    let device = Device::new(0)?;
    let _faults = testing::inject_faults("fail call=aclrtCreateStream")?;
    assert!(device.new_stream_with(&StreamOptions::new()).is_err());
    let stream = device.new_stream_with(&StreamOptions::new().with_fast_launch(true))?;
    assert_eq!(stream.download(&stream.zeros::<u8>(2)?)?, [0, 0]);
    Ok(())
}

#[test]
fn only_events_that_streams_can_wait_for_take_ids() {
    // A 310P has 1,023.
    in_both_modes_with(&[("HCCL_MOCK_SOC", "Ascend310P3")], || {
        let stream = stream()?;
        let other = crate::stream()?;
        let mut host = stream.device().alloc_pinned::<u8>(1)?;
        let x = stream.upload(&[3u8])?;
        let gate = hold(&stream)?;
        let events = (0..1023).map(|_| stream.record());
        let events = events.collect::<Result<Vec<_>>>()?;
        other.wait_event(&events[1022])?;
        assert_eq!(stream.record().unwrap_err().code(), Some(207007));
        stream.copy(&x, &mut host)?;
        let completion = stream.synchronize_async();
        let mut download = Box::pin(stream.download_async(&x));
        assert!(crate::staging::poll_once(download.as_mut()).is_pending());
        drop(gate);
        pollster::block_on(completion)?;
        assert_eq!(pollster::block_on(download)?, [3]);
        assert_eq!(host.as_slice()?, [3]);
        other.wait_event(stream.completion()?.event())?;
        other.synchronize()
    });
}

#[test]
fn a_future_without_an_id_reports_failed_work() {
    in_both_modes(|| {
        let stream = stream()?;
        let x = stream.zeros::<u8>(1)?;
        let mut ring = stream.device().alloc_staging_ring::<u8>(1, 1)?;
        let gate = hold(&stream)?;
        testing::kernel(&stream, "fault", &[], |_| Err(Error::other("a fault")))?;
        stream.copy(&x, ring.acquire()?)?;
        let completion = stream.synchronize_async();
        let mut download = std::pin::pin!(stream.download_async(&x));
        assert!(crate::staging::poll_once(download.as_mut()).is_pending());
        drop(gate);
        assert!(pollster::block_on(download).is_err());
        assert!(pollster::block_on(completion).is_err());
        assert!(ring.try_acquire().is_err() && ring.acquire().is_err());
        assert!(pollster::block_on(ring.acquire_async()).is_err());
        Ok(())
    });
}
