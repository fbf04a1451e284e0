//! The two ways of timing a call. `tools/bench/mpi_peer.c` uses the default one too.

use hccl::{Result, Stream};

use super::{args::Timing, coordinator::Coordinator};

const BATCH_SECONDS: f64 = 0.0005;
const SIZE_SECONDS: f64 = 0.1;
const MIN_BATCHES: usize = 5;
const MAX_BATCHES: usize = 101;

/// The seconds that one call takes on the slowest rank. Every rank gets the same figure.
pub fn seconds(
    timing: &Timing,
    coordinator: &mut Coordinator<'_>,
    stream: &Stream,
    mut call: impl FnMut(&Stream) -> Result<()>,
) -> Result<f64> {
    if timing.pipelined {
        let warmup = timing.warmup_iters.unwrap_or(10);
        let calls = timing.iters.unwrap_or(20);
        coordinator.barrier()?;
        (0..warmup).try_for_each(|_| call(stream))?;
        let start = stream.record_timed()?;
        (0..calls).try_for_each(|_| call(stream))?;
        let elapsed = stream.record_timed()?.elapsed_since(&start)?;
        return Ok(coordinator.max(elapsed.as_secs_f64())? / calls as f64);
    }
    median(
        timing.warmup_iters.unwrap_or(2),
        timing.iters.unwrap_or(0),
        |calls| coordinator.time(calls, &mut call),
    )
}

/// The median of batch means. `batch` gives the seconds that a given number of calls take.
fn median(
    warmup: usize,
    min_calls: usize,
    mut batch: impl FnMut(usize) -> Result<f64>,
) -> Result<f64> {
    batch(warmup)?;
    let mut calls = 2;
    // A batch must be long enough twice in a row, since one stall would leave the batches too
    // short.
    while batch(calls)? < BATCH_SECONDS || batch(calls)? < BATCH_SECONDS {
        calls *= 2;
    }
    let min_batches = MIN_BATCHES.max(min_calls.div_ceil(calls));
    let mut times = Vec::new();
    let mut spent = 0.0;
    while times.len() < min_batches || (times.len() < MAX_BATCHES && spent < SIZE_SECONDS) {
        let seconds = batch(calls)?;
        times.push(seconds);
        spent += seconds;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2] / calls as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The batches that are run when a call takes `cost`, and every fourth batch stalls.
    fn batches(cost: f64, min_calls: usize) -> Vec<usize> {
        let mut seen = Vec::new();
        let seconds = median(7, min_calls, |calls| {
            seen.push(calls);
            Ok(calls as f64 * cost + if seen.len() % 4 == 0 { 0.001 } else { 0.0 })
        });
        assert_eq!(seconds.unwrap(), cost);
        assert_eq!(seen[0], 7);
        seen
    }

    #[test]
    fn quick_calls_are_batched_and_stalls_do_not_count() {
        let seen = batches(1e-6, 0);
        assert_eq!(seen.iter().filter(|&&calls| calls == 512).count(), 2 + 101);
        assert_eq!(seen.last(), Some(&512));
    }

    #[test]
    fn slow_calls_get_five_batches_or_as_many_as_were_asked_for() {
        assert_eq!(batches(1.0, 0)[1..], [2; 2 + 5]);
        assert_eq!(batches(1.0, 39)[1..], [2; 2 + 20]);
    }
}
