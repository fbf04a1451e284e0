//! Times safe calls beside the raw C calls, against a library whose calls do nothing.

#[path = "../tests/overhead/idle.rs"]
mod idle;

use std::{hint::black_box, time::Instant};

use cann_sys::{HcclDataType, HcclReduceOp};
use hccl::{Comm, Config, Device, ReduceOp, Result, RootInfo};

const COUNT: usize = 1024;
const CALLS: u32 = 10_000;
const SAMPLES: usize = 501;

/// Nanoseconds per call.
fn sample(call: &mut impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..CALLS).for_each(|_| call());
    start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
}

/// Prints the medians of samples that take turns.
fn compare(what: &str, mut raw: impl FnMut(), mut safe: impl FnMut()) {
    let times = (0..SAMPLES).map(|_| (sample(&mut raw), sample(&mut safe)));
    let [raw, safe] = <[Vec<f64>; 2]>::from(times.unzip()).map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[SAMPLES / 2]
    });
    println!("{what:<28}{raw:>9.1}{safe:>9.1}{:>9.1}", safe - raw);
}

fn main() -> Result<()> {
    let api = idle::load(&[]).api();
    let device = Device::new(0)?;
    let comm = Comm::from_root_info(&RootInfo::new(device)?, 0, 8, device, &Config::new())?;
    let stream = device.new_stream()?;
    let x = device.alloc::<f32>(COUNT)?;
    let mut y = device.alloc::<f32>(COUNT)?;

    let handles = (x.as_raw(), y.as_raw(), comm.as_raw(), stream.as_raw());
    let (all_reduce, synchronize) = api
        .HcclAllReduce
        .zip(api.aclrtSynchronizeStreamWithTimeout)
        .unwrap();
    let raw = || {
        let (x, y, comm, stream) = black_box(handles);
        let fp32 = HcclDataType::HCCL_DATA_TYPE_FP32;
        let sum = HcclReduceOp::HCCL_REDUCE_SUM;
        // SAFETY: this library's call looks at none of its arguments.
        let result = unsafe { all_reduce(x, y, COUNT as u64, fp32, sum, comm, stream) };
        assert_eq!(result.0, 0);
    };
    let mut safe = || {
        let (comm, stream, x, y) = black_box((&comm, &stream, &x, &mut y));
        comm.all_reduce(stream, x, y, black_box(ReduceOp::Sum))
            .unwrap();
    };

    println!(
        "{:<28}{:>9}{:>9}{:>9}",
        "ns per call", "raw", "safe", "added"
    );
    compare("all-reduce", raw, &mut safe);
    compare(
        "all-reduce and synchronize",
        || {
            raw();
            // SAFETY: as above.
            assert_eq!(unsafe { synchronize(black_box(handles.3), 1000) }, 0);
        },
        || {
            safe();
            stream.synchronize().unwrap();
        },
    );
    Ok(())
}
