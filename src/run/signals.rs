//! Which signals a job acts on, and catching them.

use hccl::Result;
use nix::sys::signal::SigSet;
use rustix::process::{Signal, getpid, kill_process};
use signal_hook::{iterator::Signals, low_level::signal_name};

use super::processes;
use crate::errors;

/// The signals that ask a job to end.
pub(super) const TERMINATING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// The other signals that are passed on to the ranks.
const OTHERS: [Signal; 4] = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT];

/// Empties this thread's signal mask, which threads and processes inherit from it.
pub(super) fn unblock_all() -> Result<()> {
    let unblocked = SigSet::empty().thread_set_mask();
    unblocked.map_err(|errno| errors::io("unblocking signals", errno.into()))
}

/// Catches SIGCHLD and the signals that are passed on.
///
/// One that is ignored, as SIGHUP is under `nohup`, stays ignored here and in the ranks.
pub(super) fn catch() -> Result<Signals> {
    let status = processes::own_status();
    let status = status.map_err(|error| errors::io("reading /proc/self/status", error))?;
    let is_ignored = |signal: &Signal| status.sigign & (1 << (signal.as_raw() - 1)) != 0;
    // While SIGCHLD is ignored, the kernel discards exit codes, so it is always caught. Catching
    // SIGXFSZ makes a write past `ulimit -f` fail with an error that can be reported.
    let caught = TERMINATING
        .into_iter()
        .chain(OTHERS)
        .chain([Signal::XFSZ])
        .filter(|signal| !is_ignored(signal))
        .chain([Signal::CHILD]);
    Signals::new(caught.map(Signal::as_raw)).map_err(|error| errors::starting("the job", error))
}

pub(super) fn is_passed_on(signal: Signal) -> bool {
    TERMINATING.contains(&signal) || OTHERS.contains(&signal)
}

/// Does what Ctrl-Z would do if it were not caught. It returns after SIGCONT.
pub(super) fn stop_this_process() {
    let _ = kill_process(getpid(), Signal::STOP);
}

pub(super) fn name(signal: i32) -> &'static str {
    signal_name(signal).unwrap_or("a signal")
}

/// The code that a shell reports for a process that `signal` has killed.
pub(super) fn exit_code(signal: Signal) -> u8 {
    128 + signal.as_raw() as u8
}
