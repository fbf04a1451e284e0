//! Starting a worker, reading its results, and ending it.

use std::{
    collections::VecDeque,
    env,
    io::{self, BufRead, BufReader},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use hccl::{Result, Runtime};

use super::{
    Args,
    timeouts::Timeouts,
    worker::{LINE_PREFIX, Outcome},
};
use crate::errors;

/// How many of a failed case's last lines of output are shown.
const SHOWN_LINES: usize = 30;
/// A process that is stuck in the driver does not end even when it is killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Worker {
    child: Child,
    /// Its standard output and standard error.
    lines: Receiver<String>,
}

impl Worker {
    /// Starts a worker on the cases from index `first` on.
    pub fn start(args: &Args, first: usize, ranks: usize, timeouts: &Timeouts) -> Result<Self> {
        let program = env::current_exe().map_err(|error| errors::io("finding hccl-rs", error))?;
        let mut command = Command::new(program);
        command.args([
            "doctor",
            "--selftest",
            &format!("--npus={ranks}"),
            &format!("--worker-from={first}"),
        ]);
        command.args(args.only.iter().map(|start| format!("--only={start}")));
        command.env(
            "HCCL_RS_TIMEOUT_MS",
            timeouts.library().as_millis().to_string(),
        );
        if let Some(timeout) = timeouts.execution {
            command.env("HCCL_EXEC_TIMEOUT", timeout.as_secs().to_string());
        }
        if Runtime::get()?.paths().is_empty() {
            // This process has already said that it fell back to the mock.
            command.env("HCCL_RS_BACKEND", "mock");
        }
        Self::spawn(command).map_err(|error| errors::starting("the selftest", error))
    }

    fn spawn(mut command: Command) -> io::Result<Self> {
        // With one pipe, what a case prints comes before its result.
        let (reader, writer) = io::pipe()?;
        let (sender, lines) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        })?;
        command
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        Ok(Self {
            child: command.spawn()?,
            lines,
        })
    }

    /// The next case's outcome. A failure includes the end of what the case printed.
    pub fn next(&mut self, timeout: Duration) -> Outcome {
        let start = Instant::now();
        let mut printed = VecDeque::new();
        let failure = loop {
            let line = match timeout.checked_sub(start.elapsed()) {
                Some(left) => self.lines.recv_timeout(left),
                None => Err(RecvTimeoutError::Timeout),
            };
            let line = match line {
                Ok(line) => line,
                Err(RecvTimeoutError::Timeout) => break format!("no result within {timeout:.1?}"),
                Err(RecvTimeoutError::Disconnected) => match self.wait(KILL_TIMEOUT) {
                    Some(status) => break format!("the process ended ({status})"),
                    None => break "the process ended".into(),
                },
            };
            match line.strip_prefix(LINE_PREFIX).map(serde_json::from_str) {
                Some(Ok(Outcome::Failed(why))) => break why,
                Some(Ok(outcome)) => return outcome,
                _ if line.trim().is_empty() => {}
                _ => printed.push_back(line),
            }
            if printed.len() > SHOWN_LINES {
                printed.pop_front();
            }
        };
        let printed = printed.iter().map(|line| format!("\n| {line}"));
        Outcome::Failed(failure + &String::from_iter(printed))
    }

    /// Gives it `timeout` to exit, and then kills it. Returns whether it exited in the normal way,
    /// in which CANN releases the devices.
    pub fn finish(mut self, timeout: Duration) -> bool {
        self.wait(timeout).is_some_and(|status| status.success())
    }

    fn wait(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            let status = self.child.try_wait().ok()?;
            if status.is_some() || start.elapsed() >= timeout {
                return status;
            }
            thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        self.wait(KILL_TIMEOUT);
    }
}
