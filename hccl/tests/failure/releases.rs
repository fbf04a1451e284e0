//! Memory and events are released with no wait, and hold up no future.

use std::sync::mpsc::{self, Receiver, Sender};

use hccl::{Device, DeviceBuffer, Result, Stream};
use pollster::block_on;

use crate::fixture::*;

const MIB_OF_F32: usize = 1 << 18;

/// Calls `step`, which drops what it queues, and requires that the memory is given back unasked.
fn assert_flat(
    steps: usize,
    step: impl Fn(&Stream, &mut DeviceBuffer<f32>) -> Result<()>,
) -> Result<()> {
    let device = Device::new(0)?;
    let stream = device.new_stream()?;
    let mut x = stream.zeros::<f32>(MIB_OF_F32)?;
    step(&stream, &mut x)?;
    stream.synchronize()?;
    let resident_kib = process_status("VmRSS:");
    let free = device.memory_info()?.free;
    (0..steps).try_for_each(|_| step(&stream, &mut x))?;
    until(|| {
        let held = free.saturating_sub(device.memory_info()?.free);
        Ok(held < 64 << 20 && process_status("VmRSS:") < resident_kib + (96 << 10))
    })?;
    assert_eq!(stream.download(&x.slice(..16)?)?, [1.5; 16]);
    Ok(())
}

#[test]
fn a_loop_that_never_waits_frees_its_pinned_buffers() {
    in_both_modes(|| {
        assert_flat(256, |stream, x| {
            let mut pinned = stream.device().alloc_pinned::<f32>(MIB_OF_F32)?;
            // Every page is touched, so that it counts as resident.
            for page in pinned.as_mut_slice()?.chunks_mut(1024) {
                page[..16].fill(1.5);
            }
            stream.copy(&pinned, x)
        })
    });
}

#[test]
fn a_loop_that_never_waits_frees_its_device_buffers() {
    in_both_modes(|| {
        let data = vec![1.5; MIB_OF_F32];
        assert_flat(256, |stream, x| stream.copy(&stream.upload(&data)?, x))
    });
}

/// Each fill takes an event, of which a device has 65,536.
#[test]
fn a_loop_that_never_waits_does_not_run_out_of_events() {
    in_both_modes(|| {
        assert_flat(70_000, |stream, x| {
            stream.fill(&mut x.slice_mut(..16)?, 1.5)
        })
    });
}

/// The owner of a foreign buffer, whose destructor blocks.
struct SlowOwner {
    _memory: DeviceBuffer<i32>,
    entered: Sender<()>,
    resumed: std::sync::Mutex<Receiver<()>>,
}

impl Drop for SlowOwner {
    fn drop(&mut self) {
        let _ = self.entered.send(());
        let _ = self.resumed.get_mut().unwrap().recv_timeout(2 * TIMEOUT);
    }
}

#[test]
fn a_slow_destructor_holds_up_no_future() {
    in_both_modes(|| {
        let device = Device::new(0)?;
        let stream = device.new_stream()?;
        let others = [device.new_stream()?, Device::new(1)?.new_stream()?];
        let (entered, has_entered) = mpsc::channel();
        let (resume, resumed) = mpsc::channel();
        let memory = device.alloc::<i32>(4)?;
        let raw = memory.as_raw();
        let owner = SlowOwner {
            _memory: memory,
            entered,
            resumed: resumed.into(),
        };
        // SAFETY: the owner holds 4 elements at `raw`.
        let mut x = unsafe { DeviceBuffer::<i32>::from_raw(device, raw, 4, owner) }?;
        stream.fill(&mut x, 0)?;
        drop(x);
        let start = std::time::Instant::now();
        block_on(stream.completion()?)?;
        has_entered.recv_timeout(TIMEOUT).unwrap();
        for stream in others.iter().chain([&stream]) {
            // The kernel keeps the future pending for a while, so that the poller has to wake it.
            hccl::testing::kernel(stream, "slow", &[], |_| {
                std::thread::sleep(SHORT_TIMEOUT / 5);
                Ok(())
            })?;
            block_on(stream.completion()?)?;
        }
        assert!(start.elapsed() < TIMEOUT);
        drop(resume);
        Ok(())
    });
}
