//! `run --check`: runs a job with tracing on, and checks the trace.

use std::{
    env, fs, panic,
    path::{self, Path, PathBuf},
    process::ExitCode,
    thread,
};

use hccl::Result;
use hccl_check::Trace;
use rustix::process::Signal;
use signal_hook::iterator::{Handle, Signals};

use super::{Job, launcher::Launcher, signals};
use crate::{check::check_trace_folder, errors};

const VARIABLE: &str = "HCCL_MOCK_TRACE";
/// What `hccl-rs check` has on its main thread.
const CHECKER_STACK: usize = 8 << 20;

fn holds_a_trace(folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| Trace::is_named_like(&entry.path()))
}

pub(super) fn run(job: &Job) -> Result<ExitCode> {
    signals::unblock_all()?;
    let mut command = job.command()?;
    // From here on no signal ends this process, so the temporary folder is always removed.
    let mut launcher = Launcher::new(None)?;
    let scratch;
    let folder = match env::var_os(VARIABLE).filter(|folder| !folder.is_empty()) {
        Some(folder) => path::absolute(folder).map_err(|error| errors::io(VARIABLE, error))?,
        None => {
            scratch = tempfile::tempdir()
                .map_err(|error| errors::io("making a folder for the trace", error))?;
            scratch.path().to_owned()
        }
    };
    if holds_a_trace(&folder) {
        return Err(errors::invalid(format!(
            "{} holds the trace of an earlier run; empty it, or set {VARIABLE} to another folder",
            folder.display()
        )));
    }
    command.env(VARIABLE, &folder);
    let code = launcher.run(command)?;
    // After Ctrl-C the check still runs, since it may explain why the ranks hung.
    if let Some(signal) = launcher.ended_by.filter(|&signal| signal != Signal::INT) {
        let code = if code == 0 {
            signals::exit_code(signal)
        } else {
            code
        };
        return Ok(code.into());
    }
    let verdict = if holds_a_trace(&folder) {
        check_until_signal(folder, &mut launcher.signals)?
    } else {
        errors::print(
            "nothing was checked: no rank used the mock. Build the program with the `mock` \
             feature and set HCCL_RS_BACKEND=mock, or load the libraries of `mock/install`",
        );
        ExitCode::from(2)
    };
    Ok(if code == 0 { verdict } else { code.into() })
}

/// Ends the wait for signals when it is dropped, even by a panic.
struct StopWaiting(Handle);

impl Drop for StopWaiting {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// The checker cannot be interrupted, so it runs on a thread that a signal leaves behind.
fn check_until_signal(folder: PathBuf, caught: &mut Signals) -> Result<ExitCode> {
    let stop_waiting = StopWaiting(caught.handle());
    let checker = thread::Builder::new()
        .stack_size(CHECKER_STACK)
        .spawn(move || {
            let _stop_waiting = stop_waiting;
            check_trace_folder(&folder)
        });
    let checker = checker.map_err(|error| errors::starting("the checker", error))?;
    for signal in caught.forever().filter_map(Signal::from_named_raw) {
        if signals::TERMINATING.contains(&signal) {
            return Ok(signals::exit_code(signal).into());
        } else if signal == Signal::TSTP {
            signals::stop_this_process();
        }
    }
    Ok(checker
        .join()
        .unwrap_or_else(|panic| panic::resume_unwind(panic)))
}
