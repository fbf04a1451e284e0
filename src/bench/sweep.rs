//! One rank's part in a benchmark: for each size, fill, time and check.

use crate::errors;
use hccl::{Backend, Comm, Result, Runtime, Stream};
use lccl::Lccl;

use super::{
    args::Lib,
    coordinator::Coordinator,
    pattern::{POISON, Pattern},
    pin::pin,
    plan::Plan,
    report::{Check, Report},
    timing,
    workload::{self, Buffers, PreparedCall},
};

/// Says whether all results were right. Rank 0 prints them.
pub fn run(plan: &Plan<'_>, comm: &Comm) -> Result<bool> {
    let stream = comm.device().new_stream()?;
    let lccl = (plan.args.lib == Lib::Lccl).then(|| Lccl::from_comm(comm, &lccl::Config::new()));
    let lccl = lccl.transpose()?;
    let mut workload = workload::open(plan, comm, lccl.as_ref())?;
    let mut rank = Rank {
        plan,
        rank: comm.rank(),
        stream: &stream,
        coordinator: Coordinator::new(comm, lccl.as_ref(), &stream)?,
    };
    // This comes before the pinning, so that the mock counts all CPUs and not just one.
    rank.coordinator.barrier()?;
    if Runtime::get()?.backend() == Backend::Mock && !plan.args.ranks.no_pin {
        pin(comm.rank(), plan.ranks);
    }
    let mut report = (comm.rank() == 0).then(|| Report::new(plan)).transpose()?;
    let mut all_correct = true;
    for &bytes in &plan.sizes {
        let (seconds, check) =
            rank.measure(workload.prepare(bytes / plan.element().size())?, bytes)?;
        all_correct &= check != Check::Failed;
        if let Some(report) = &mut report {
            report.add(bytes, seconds / plan.args.op.transfers_per_call(), check)?;
        }
    }
    // No rank may destroy its communicator while a peer still uses it.
    rank.coordinator.barrier()?;
    Ok(all_correct)
}

struct Rank<'a> {
    plan: &'a Plan<'a>,
    rank: usize,
    stream: &'a Stream,
    coordinator: Coordinator<'a>,
}

impl Rank<'_> {
    fn measure(&mut self, prepared: PreparedCall<'_>, bytes: usize) -> Result<(f64, Check)> {
        let PreparedCall { buffers, mut call } = prepared;
        let args = self.plan.args;
        let stream = self.stream;
        let input = &buffers.input;
        let [first, second] = [0, 1].map(|seed| self.plan.pattern(seed));
        self.fill(&buffers, first)?;
        let mut original = None;
        if args.timing.refill && !input.is_empty() {
            let copy = stream.device().alloc_dyn(input.data_type(), input.len())?;
            stream.copy(input, original.insert(copy))?;
        }
        let seconds = timing::seconds(&args.timing, &mut self.coordinator, stream, |stream| {
            if let Some(original) = &original {
                stream.copy(original, &mut input.view_mut())?;
            }
            call(stream)
        })?;
        if args.check == 0 {
            return Ok((seconds, Check::Skipped));
        }
        let timed = self.mismatch(&buffers, first)?;
        // Run once more on new data, to catch a library that returns a stale result.
        self.coordinator.barrier()?;
        self.fill(&buffers, second)?;
        self.coordinator.barrier()?;
        call(stream)?;
        self.coordinator.barrier()?;
        let mismatch = timed.or(self.mismatch(&buffers, second)?);
        if let Some(mismatch) = &mismatch {
            let rank = self.rank;
            errors::print(format_args!(
                "wrong result on rank {rank} at {bytes} bytes: {mismatch}"
            ));
        }
        let failed = self.coordinator.any(mismatch.is_some())?;
        Ok((
            seconds,
            if failed {
                Check::Failed
            } else {
                Check::Success
            },
        ))
    }

    fn fill(&self, buffers: &Buffers, pattern: Pattern) -> Result<()> {
        let input = pattern.input(self.rank, buffers.input.len());
        self.stream
            .upload_into(&input, &mut buffers.input.view_mut().cast::<u8>()?)?;
        self.stream
            .fill_bytes(&mut buffers.output.view_mut(), POISON)
    }

    fn mismatch(&self, buffers: &Buffers, pattern: Pattern) -> Result<Option<String>> {
        let output = self.stream.download(&buffers.output.view().cast::<u8>()?)?;
        Ok(pattern.mismatch(&buffers.expected, &output))
    }
}
