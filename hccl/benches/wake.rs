//! Times how long after the end of a step a wait returns, on the mock, and what CPU time it takes.

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use hccl::{Backend, Device, Result, Runtime, RuntimeConfig, Stream, testing};
use rustix::time::{ClockId, clock_gettime};

const STEPS: u32 = 101;

type Wait = fn(&Stream) -> Result<()>;

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// The microseconds from the end of a kernel that sleeps for `length` until `wait` has returned,
/// and the percentage of one CPU that the process has used.
fn step(stream: &Stream, length: Duration, wait: Wait) -> Result<[f64; 2]> {
    let (sender, end) = mpsc::channel();
    let start = Instant::now();
    let cpu_before = cpu_time();
    testing::kernel(stream, "step", &[], move |_| {
        thread::sleep(length);
        sender.send(Instant::now()).map_err(hccl::Error::other)
    })?;
    wait(stream)?;
    let now = Instant::now();
    let load = (cpu_time() - cpu_before).div_duration_f64(now - start);
    let delay = now - end.recv().unwrap();
    Ok([delay.as_secs_f64() * 1e6, load * 100.0])
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    Runtime::init(&RuntimeConfig::new().with_backend(Backend::Mock))?;
    let stream = Device::new(0)?.new_stream()?;
    let waits: [Wait; 2] = [Stream::synchronize, |stream| {
        pollster::block_on(stream.synchronize_async())
    }];
    println!(
        "{:<16}{:>16}{:>8}{:>12}{:>8}",
        "step, ms", "synchronize, µs", "CPU %", "await, µs", "CPU %"
    );
    for (shortest, longest) in [(1.9, 2.1), (19.0, 21.0), (1.0, 30.0)] {
        let mut samples = [Vec::new(), Vec::new()];
        for index in 0..STEPS {
            // Multiples of the golden ratio spread evenly, in no order that could be foreseen.
            let fraction = (f64::from(index) * 0.618_034).fract();
            let milliseconds = shortest + (longest - shortest) * fraction;
            for (wait, samples) in waits.into_iter().zip(&mut samples) {
                samples.push(step(
                    &stream,
                    Duration::from_secs_f64(milliseconds / 1e3),
                    wait,
                )?);
            }
        }
        let [[blocking, blocking_load], [awaiting, awaiting_load]] =
            samples.map(|samples| [0, 1].map(|it| median(samples.iter().map(|step| step[it]))));
        println!(
            "{:<16}{blocking:>16.0}{blocking_load:>8.1}{awaiting:>12.0}{awaiting_load:>8.1}",
            format!("{shortest} to {longest}")
        );
    }
    Ok(())
}
