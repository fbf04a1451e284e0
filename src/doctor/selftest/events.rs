//! Order between streams, and the device's clock.

use std::time::{Duration, Instant};

use hccl::{Device, Error, Result};

use super::{Case, expect};

pub const CASES: &[Case] = &[
    Case::once("events/order", order),
    Case::once("events/timing", timing),
];

const BYTES: usize = 8 << 20;

/// Each round records the same event again, after new work.
fn order(_: usize) -> Result<()> {
    let device = Device::new(0)?;
    let producer = device.new_stream()?;
    let consumer = device.new_stream()?;
    let mut large = producer.zeros::<u8>(BYTES)?;
    let mut tail = consumer.zeros::<u8>(64)?;
    let mut event = producer.record()?;
    for round in 1..=3 {
        producer.fill(&mut large, round)?;
        producer.record_into(&mut event)?;
        consumer.wait_event(&event)?;
        consumer.copy(&large.slice(BYTES - 64..)?, &mut tail)?;
        expect(
            "what the second stream saw",
            &consumer.download(&tail)?,
            [round; 64],
        )?;
        expect("whether the event is complete", &[event.query()?], [true])?;
    }
    Ok(())
}

fn timing(_: usize) -> Result<()> {
    let stream = Device::new(0)?.new_stream()?;
    let mut buffer = stream.device().alloc::<u8>(BYTES)?;
    let began = Instant::now();
    let start = stream.record_timed()?;
    stream.fill(&mut buffer, 1)?;
    let device = stream.record_timed()?.elapsed_since(&start)?;
    let host = began.elapsed();
    // The bound is loose, since the two clocks differ. It is meant to catch a wrong unit.
    if device.is_zero() || device > 2 * host + Duration::from_millis(1) {
        return Err(Error::other(format!(
            "the device measured {device:?} of the host's {host:?}"
        )));
    }
    Ok(())
}
