//! Times our safe calls and cudarc's beside the raw C calls, against libraries that do nothing.

mod ascend;
#[path = "../../tests/overhead/counts.rs"]
mod counts;
mod cuda;
#[path = "../../tests/overhead/decode.rs"]
mod decode;
#[path = "../../tests/overhead/idle.rs"]
mod idle;

use std::time::{Duration, Instant};

const ROUNDS: usize = 301;
const SAMPLE_TIME: Duration = Duration::from_micros(500);

/// What is timed.
#[derive(Clone, Copy)]
enum Work {
    AllReduce,
    AllReduceAndSynchronize,
    DecodeStep,
}

/// A safe layer, and the C library under it.
trait Binding {
    fn name(&self) -> &'static str;
    fn raw(&mut self, work: Work, times: u32);
    fn safe(&mut self, work: Work, times: u32);
    /// How many calls the C library has had.
    fn calls(&self) -> u64;
}

/// One way to do the work.
type Side = fn(&mut dyn Binding, Work, u32);
const SIDES: [Side; 2] = [|it, w, n| it.raw(w, n), |it, w, n| it.safe(w, n)];

fn nanoseconds(side: Side, binding: &mut dyn Binding, work: Work, times: u32) -> f64 {
    let start = Instant::now();
    side(binding, work, times);
    start.elapsed().as_secs_f64() * 1e9 / f64::from(times)
}

/// The C calls and the heap allocations of doing it once.
fn count(side: Side, binding: &mut dyn Binding, work: Work) -> (u64, u64) {
    let calls = binding.calls();
    let allocations = counts::allocations();
    side(binding, work, 1);
    (binding.calls() - calls, counts::allocations() - allocations)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Prints the medians of samples that take turns.
fn compare(title: &str, work: Work, bindings: &mut [Box<dyn Binding>]) {
    let mut samples = vec![[Vec::new(), Vec::new()]; bindings.len()];
    let mut times = 1;
    for round in 0..=ROUNDS {
        let mut slowest = 0f64;
        for (binding, samples) in bindings.iter_mut().zip(&mut samples) {
            for (side, samples) in SIDES.into_iter().zip(samples) {
                let time = nanoseconds(side, &mut **binding, work, times);
                slowest = slowest.max(time);
                samples.extend((round > 0).then_some(time));
            }
        }
        times = (SAMPLE_TIME.as_nanos() as f64 / slowest).ceil() as u32;
    }
    println!(
        "\n{title:<28}{:>10}{:>10}{:>10}{:>13}{:>13}",
        "raw ns", "safe ns", "added ns", "added calls", "allocations"
    );
    for (binding, samples) in bindings.iter_mut().zip(samples) {
        let [raw, safe] = samples.map(median);
        let [(raw_calls, _), (calls, allocations)] =
            SIDES.map(|side| count(side, &mut **binding, work));
        println!(
            "{:<28}{raw:>10.1}{safe:>10.1}{:>10.1}{:>13}{allocations:>13}",
            binding.name(),
            safe - raw,
            calls - raw_calls,
        );
    }
}

fn main() {
    cuda::load();
    let api = idle::load(&[]).api();
    let mut bindings: [Box<dyn Binding>; _] = [
        Box::new(ascend::Ascend::new(api, false).unwrap()),
        Box::new(ascend::Ascend::new(api, true).unwrap()),
        Box::new(cuda::Cuda::new(true)),
        Box::new(cuda::Cuda::new(false)),
    ];
    for (title, work) in [
        ("All-reduce", Work::AllReduce),
        ("All-reduce and synchronize", Work::AllReduceAndSynchronize),
        ("Decode step", Work::DecodeStep),
    ] {
        compare(title, work, &mut bindings);
    }
}
