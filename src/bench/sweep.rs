//! One rank's part in a benchmark: for each size, fill, time and check.

use hccl::{Backend, Comm, Result, Runtime, Stream};
use lccl::Lccl;

use super::{
    args::Lib,
    pattern::{POISON, Pattern},
    pin::pin,
    plan::Plan,
    report::{Check, Report},
    subject::{self, Buffers, Trial},
    team::Team,
    timing,
};

/// Says whether all results were right. Rank 0 prints them.
pub fn run(plan: &Plan<'_>, comm: &Comm) -> Result<bool> {
    let stream = comm.device().new_stream()?;
    let lccl = (plan.args.lib == Lib::Lccl).then(|| Lccl::from_comm(comm, &lccl::Config::new()));
    let lccl = lccl.transpose()?;
    let mut subject = subject::open(plan, comm, lccl.as_ref())?;
    let mut rank = Rank {
        plan,
        rank: comm.rank(),
        stream: &stream,
        team: Team::new(comm, lccl.as_ref(), &stream)?,
    };
    // First, so that the mock has seen how many CPUs there are.
    rank.team.meet()?;
    if Runtime::get()?.backend() == Backend::Mock && !plan.args.ranks.no_pin {
        pin(comm.rank(), plan.ranks);
    }
    let mut report = (comm.rank() == 0).then(|| Report::new(plan)).transpose()?;
    let mut all_right = true;
    for &bytes in &plan.sizes {
        let (seconds, check) =
            rank.measure(subject.trial(bytes / plan.element().size())?, bytes)?;
        all_right &= check != Check::Failed;
        if let Some(report) = &mut report {
            report.add(bytes, seconds / plan.args.op.legs(), check)?;
        }
    }
    // No rank leaves while another still needs it.
    rank.team.meet()?;
    Ok(all_right)
}

struct Rank<'a> {
    plan: &'a Plan<'a>,
    rank: usize,
    stream: &'a Stream,
    team: Team<'a>,
}

impl Rank<'_> {
    fn measure(&mut self, trial: Trial<'_>, bytes: usize) -> Result<(f64, Check)> {
        let Trial { buffers, mut call } = trial;
        let (args, stream, input) = (self.plan.args, self.stream, &buffers.input);
        let [first, second] = [0, 1].map(|seed| self.plan.pattern(seed));
        self.fill(&buffers, first)?;
        let mut original = None;
        if args.timing.refill && !input.is_empty() {
            let copy = stream.device().alloc_dyn(input.data_type(), input.len())?;
            stream.copy(input, original.insert(copy))?;
        }
        let seconds = timing::seconds(&args.timing, &mut self.team, stream, |stream| {
            if let Some(original) = &original {
                stream.copy(original, &mut input.view_mut())?;
            }
            call(stream)
        })?;
        if args.check == 0 {
            return Ok((seconds, Check::Skipped));
        }
        let timed = self.mismatch(&buffers, first)?;
        // Once more on new data, which a library that kept its last answer gets wrong.
        self.team.meet()?;
        self.fill(&buffers, second)?;
        self.team.meet()?;
        call(stream)?;
        self.team.meet()?;
        let mismatch = timed.or(self.mismatch(&buffers, second)?);
        if let Some(mismatch) = &mismatch {
            eprintln!(
                "hccl-rs: wrong result on rank {} at {bytes} bytes: {mismatch}",
                self.rank
            );
        }
        let failed = self.team.any(mismatch.is_some())?;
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
        Ok(pattern.mismatch(&buffers.answer, &output))
    }
}
