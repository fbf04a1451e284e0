//! Enforces each case's deadline. The cases run in another process, so that a crash or a hang in
//! the vendor's code fails one case, and the report is still printed.

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use hccl::{Result, Runtime};
use serde::Serialize;

use super::{Args, Case, timeouts::Timeouts, worker::Outcome, worker_process::Worker};
use crate::doctor::scrub;

/// How long the worker may take to exit after its last case. HCCL's exit handler can take minutes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize)]
pub struct CaseResult {
    name: &'static str,
    #[serde(flatten)]
    outcome: Outcome,
    milliseconds: u128,
}

#[derive(Default, Serialize)]
pub struct Summary {
    ranks: usize,
    passed: usize,
    unsupported: usize,
    failed: usize,
    not_run: usize,
    cases: Vec<CaseResult>,
}

/// Runs `cases`, and shows `each` result as it comes.
pub fn run(
    args: &Args,
    cases: &[&Case],
    ranks: usize,
    mut each: impl FnMut(&CaseResult) -> Result<()>,
) -> Result<Summary> {
    let timeouts = Timeouts::new(Runtime::get()?.backend(), args.time_limit);
    let mut left = timeouts.total;
    let mut summary = Summary {
        ranks,
        ..Summary::default()
    };
    let mut running: Option<Worker> = None;
    for (index, case) in cases.iter().enumerate() {
        let start = Instant::now();
        let mut outcome = Outcome::NotRun("the time ran out; raise --time-limit".into());
        if !left.is_zero() {
            let worker = match &mut running {
                Some(worker) => worker,
                None => running.insert(Worker::start(args, index, ranks, &timeouts)?),
            };
            outcome = worker.next(timeouts.per_case().min(left));
            left = left.saturating_sub(start.elapsed());
        }
        let has_failed = matches!(outcome, Outcome::Failed(_));
        let (count, detail) = match &mut outcome {
            Outcome::Passed => (&mut summary.passed, None),
            Outcome::Unsupported(why) => (&mut summary.unsupported, Some(why)),
            Outcome::Failed(why) => (&mut summary.failed, Some(why)),
            Outcome::NotRun(why) => (&mut summary.not_run, Some(why)),
        };
        *count += 1;
        if let Some(detail) = detail {
            *detail = scrub::message(detail);
        }
        let result = CaseResult {
            name: case.name,
            outcome,
            milliseconds: start.elapsed().as_millis(),
        };
        each(&result)?;
        summary.cases.push(result);
        if has_failed {
            running = None;
            thread::sleep(timeouts.after_kill);
        }
    }
    // The user's next command needs the devices too.
    if running.is_some_and(|worker| !worker.finish(EXIT_TIMEOUT)) {
        thread::sleep(timeouts.after_kill);
    }
    Ok(summary)
}

impl Summary {
    pub fn is_sound(&self) -> bool {
        self.failed + self.not_run == 0
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            passed,
            unsupported,
            failed,
            not_run,
            ..
        } = self;
        write!(
            f,
            "{passed} passed, {unsupported} unsupported, {failed} failed, {not_run} not run"
        )
    }
}

impl fmt::Display for CaseResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (status, detail) = match &self.outcome {
            Outcome::Passed => ("passed", ""),
            Outcome::Unsupported(why) => ("unsupported", why.as_str()),
            Outcome::Failed(why) => ("FAILED", why.as_str()),
            Outcome::NotRun(why) => ("NOT RUN", why.as_str()),
        };
        write!(
            f,
            "  {:<34}{status:<12}{:>6} ms",
            self.name, self.milliseconds
        )?;
        detail
            .lines()
            .try_for_each(|line| write!(f, "\n      {line}"))
    }
}
