//! Enforces each case's deadline. The cases run in another process, so that a crash or a hang in
//! the vendor's code fails one case, and the report is still printed.

use std::{
    env, fmt,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use hccl::Result;
use serde::Serialize;

use super::{
    Args, Case,
    worker::{LINE_PREFIX, Outcome},
};
use crate::{doctor::scrub, errors};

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
    let limit = Duration::from_secs(args.time_limit.into());
    let began = Instant::now();
    let per_case = limit / 3;
    let mut summary = Summary {
        ranks,
        ..Summary::default()
    };
    let mut running = None;
    for (index, case) in cases.iter().enumerate() {
        let start = Instant::now();
        let mut outcome = Outcome::NotRun("the time ran out; raise --time-limit".into());
        if let Some(left) = limit.checked_sub(began.elapsed()) {
            let mut worker = match running.take() {
                Some(worker) => worker,
                None => Worker::start(args, index, ranks, per_case)?,
            };
            outcome = worker.next(per_case.min(left));
            running = (!matches!(outcome, Outcome::Failed(_))).then_some(worker);
        }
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
    }
    Ok(summary)
}

struct Worker {
    child: Child,
    outcomes: Receiver<Outcome>,
}

impl Worker {
    fn start(args: &Args, first: usize, ranks: usize, per_case: Duration) -> Result<Self> {
        let program = env::current_exe().map_err(|error| errors::io("finding hccl-rs", error))?;
        let mut command = Command::new(program);
        command.args([
            "doctor",
            "--selftest",
            &format!("--npus={ranks}"),
            &format!("--worker-from={first}"),
        ]);
        command.args(args.only.iter().map(|start| format!("--only={start}")));
        // Let the library time out before we kill it, since its error explains more.
        command.env(
            "HCCL_RS_TIMEOUT_MS",
            (per_case * 3 / 4).as_millis().to_string(),
        );
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command
            .spawn()
            .map_err(|error| errors::io("starting the selftest", error))?;
        let stdout = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, outcomes) = mpsc::channel();
        thread::spawn(move || {
            let parse = |line: Vec<u8>| {
                serde_json::from_slice(line.strip_prefix(LINE_PREFIX.as_bytes())?).ok()
            };
            let lines = stdout.split(b'\n').map_while(Result::ok);
            lines
                .filter_map(parse)
                .try_for_each(|outcome| sender.send(outcome))
        });
        Ok(Self { child, outcomes })
    }

    fn next(&mut self, timeout: Duration) -> Outcome {
        self.outcomes.recv_timeout(timeout).unwrap_or_else(|error| {
            let _ = self.child.kill();
            Outcome::Failed(match error {
                RecvTimeoutError::Timeout => format!("no result within {timeout:.1?}"),
                RecvTimeoutError::Disconnected => match self.child.wait() {
                    Ok(status) => format!("the process ended ({status})"),
                    Err(error) => format!("the process was lost: {error}"),
                },
            })
        })
    }
}

impl Drop for Worker {
    /// Waits for the devices to be free again, but not for a process that is stuck in the driver.
    fn drop(&mut self) {
        let _ = self.child.kill();
        let start = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < Duration::from_secs(2)
        {
            thread::sleep(Duration::from_millis(2));
        }
    }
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
