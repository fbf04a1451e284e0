//! Each piece from the pool is a buffer of its own.

use std::{sync::mpsc, time::Duration};

use hccl::{Device, DeviceBuffer, GraphPool, Result, Stream, testing};

use crate::expect;

fn streams() -> Result<[Stream; 2]> {
    let device = Device::new(0)?;
    Ok([device.new_stream()?, device.new_stream()?])
}

fn filled(stream: &Stream) -> Result<DeviceBuffer<u8>> {
    let mut buffer = stream.alloc(48)?;
    stream.fill(&mut buffer, 1)?;
    Ok(buffer)
}

#[test]
fn a_reused_piece_has_its_own_races_and_starts_unwritten() {
    let cases = [
        ("race", &["memory-conflict"][..]),
        ("unwritten", &["unwritten-read"]),
        ("event", &[]),
    ];
    let reports = expect(&cases, |variant| {
        let [first, second] = streams()?;
        let mut y = first.device().alloc(48)?;
        let address = filled(&first)?.as_raw();
        let x = match variant {
            "unwritten" => first.alloc(48)?,
            _ => filled(&first)?,
        };
        assert_eq!(x.as_raw(), address);
        if variant != "race" {
            second.wait_event(&first.record()?)?;
        }
        second.copy(&x, &mut y)
    });
    if let Some(reports) = reports {
        assert!(reports[0].to_string().contains("48-byte device buffer"));
    }
}

#[test]
fn reuse_that_only_the_library_has_ordered_is_no_fault() {
    expect(&[("", &[])], |_| {
        let [first, second] = streams()?;
        let device = first.device();

        // The second stream gets a wait for the first, which then also frees the first's buffer.
        let (open, gate) = mpsc::channel::<()>();
        testing::kernel(&first, "gate", &[], move |_| {
            let _ = gate.recv_timeout(Duration::from_secs(60));
            Ok(())
        })?;
        first.zeros::<u8>(16)?;
        filled(&first)?;
        second.fill(&mut first.alloc::<u8>(48)?, 2)?;
        drop(open);
        second.synchronize()?;
        assert_eq!(device.trim_pool(), 2 << 20);

        // Running short makes the library wait, and free the segment.
        filled(&first)?;
        assert!(device.alloc::<u8>(1 << 46).is_err());
        assert_eq!(device.pool_stats().reserved, 0);
        filled(&second)?;

        let pool = GraphPool::new(device);
        let work = |stream: &Stream| (0..3).try_for_each(|_| filled(stream).map(drop));
        let graphs = [
            first.capture_in(&pool, work)?,
            first.capture_in(&pool, work)?,
        ];
        for _ in 0..2 {
            graphs[0].replay(&first)?;
            graphs[1].replay(&second)?;
        }
        drop((graphs, pool));
        second.synchronize()?;
        assert_eq!(device.pool_stats().in_graphs, 0);
        Ok(())
    });
}
