//! The process that starts the ranks, watches them, and ends them all.

use std::{
    collections::HashMap,
    ffi::CStr,
    io::{self, IsTerminal, Write},
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use hccl::{Error, Result};
use rustix::process::{self as system, Pid, Signal, WaitStatus};
use signal_hook::{iterator::Signals, low_level::signal_name};

use super::{
    Job, output,
    processes::{self, FORWARDED},
};
use crate::errors;

pub(super) const NAME: &CStr = c"hccl-keeper";
/// What the kernel sends the keeper when the launcher dies.
const LAUNCHER_DIED: Signal = Signal::USR2;
/// After a rank fails, the others have this long to report what they saw.
const REPORT_DELAY: Duration = Duration::from_secs(1);

/// Runs the ranks of `job`, whose shared variables this process already has.
pub(super) fn run(job: &Job, launcher: i32) -> Result<u8> {
    let signals = catch_signals().map_err(|error| errors::io("catching signals", error))?;
    if Pid::as_raw(system::getppid()) != launcher {
        return Err(Error::other("the launcher has ended"));
    }
    processes::become_subreaper()?;
    let mut ranks = Ranks {
        running: HashMap::new(),
        forwarders: Vec::new(),
        code: None,
    };
    let count = job.ranks.unwrap_or(0);
    let started = (0..count).try_for_each(|local_rank| ranks.start(job, local_rank, count));
    if let Err(error) = started {
        print_error(format!("cannot start {}: {error}", job.program.display()));
        // The codes that a shell gives.
        ranks.code = Some(if error.kind() == io::ErrorKind::NotFound {
            127
        } else {
            126
        });
    } else {
        ranks.watch(&signals, job.grace);
    }
    processes::kill_descendants();
    // With every writer gone, the forwarders reach the ends of their pipes. They can block only if
    // nobody reads our output, and then a signal ends the wait.
    let forwarders = ranks.forwarders;
    while !forwarders.iter().all(JoinHandle::is_finished)
        && Pid::as_raw(system::getppid()) == launcher
    {
        if signals
            .recv_timeout(Duration::from_millis(2))
            .is_ok_and(|signal| signal != Signal::CHILD)
        {
            break;
        }
    }
    Ok(ranks.code.unwrap_or(0))
}

fn catch_signals() -> io::Result<Receiver<Signal>> {
    rustix::thread::set_name(NAME)?;
    let caught = FORWARDED.into_iter().chain([Signal::CHILD, LAUNCHER_DIED]);
    let mut signals = Signals::new(caught.map(Signal::as_raw))?;
    system::set_parent_process_death_signal(Some(LAUNCHER_DIED))?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut signals = signals.forever().filter_map(Signal::from_named_raw);
        signals.try_for_each(|signal| sender.send(signal))
    })?;
    Ok(receiver)
}

/// Prints from a thread of its own, so that a blocked stderr cannot keep ranks alive.
fn print_error(message: String) {
    let line = format!("hccl-rs: {message}\n");
    let (done, wait) = mpsc::channel();
    thread::spawn(move || done.send(io::stderr().write_all(line.as_bytes())));
    let _ = wait.recv_timeout(REPORT_DELAY);
}

struct Ranks {
    running: HashMap<Pid, usize>,
    forwarders: Vec<JoinHandle<()>>,
    /// The job's exit code, once something has gone wrong.
    code: Option<u8>,
}

impl Ranks {
    fn start(&mut self, job: &Job, local_rank: usize, count: usize) -> io::Result<()> {
        let rank = job.nodes.index * count + local_rank;
        let mut command = Command::new(&job.program);
        command.args(&job.args).envs([
            ("HCCL_RS_RANK", rank.to_string()),
            ("HCCL_RS_SIZE", (job.nodes.count * count).to_string()),
            ("HCCL_RS_LOCAL_RANK", local_rank.to_string()),
            ("HCCL_RS_LOCAL_SIZE", count.to_string()),
        ]);
        // The ranks are not the terminal's foreground group, so reading it would stop them.
        if rank != 0 || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if job.prefix {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let mut child = command.spawn()?;
        self.running.insert(Pid::from_child(&child), rank);
        if let (Some(stdout), Some(stderr)) = (child.stdout.take(), child.stderr.take()) {
            self.forwarders
                .push(output::forward(rank, stdout, io::stdout())?);
            self.forwarders
                .push(output::forward(rank, stderr, io::stderr())?);
        }
        Ok(())
    }

    /// Returns when all ranks have ended, or when those that are left must be killed.
    fn watch(&mut self, signals: &Receiver<Signal>, grace: Duration) {
        let mut signalled = false;
        let mut interrupted = false;
        // When the present stage of ending the job began.
        let mut since: Option<Instant> = None;
        while !self.running.is_empty() {
            let timeout = if signalled { grace } else { REPORT_DELAY };
            let left = since.map_or(Duration::MAX, |since| {
                timeout.saturating_sub(since.elapsed())
            });
            let signal = match signals.recv_timeout(left) {
                Ok(Signal::CHILD) => {
                    self.reap();
                    since = since.or(self.code.map(|_| Instant::now()));
                    continue;
                }
                Ok(LAUNCHER_DIED) => return,
                Ok(_) if interrupted => return,
                Ok(signal) => {
                    interrupted = true;
                    self.code
                        .get_or_insert(processes::exit_code(None, Some(signal.as_raw())));
                    signal
                }
                Err(_) if signalled => {
                    return print_error(format!(
                        "killing {} rank(s) that did not end",
                        self.running.len()
                    ));
                }
                Err(_) => Signal::TERM,
            };
            processes::signal_descendants(signal);
            signalled = true;
            since = Some(Instant::now());
        }
    }

    fn reap(&mut self) {
        let mut failures: Vec<(usize, WaitStatus)> = processes::reap()
            .filter_map(|(pid, status)| Some((self.running.remove(&pid)?, status)))
            .filter(|(_, status)| status.exit_status() != Some(0))
            .collect();
        // Of ranks that ended together, one that a signal killed is the most likely cause.
        failures.sort_by_key(|&(rank, status)| (status.exited(), rank));
        if let (None, Some(&(rank, status))) = (self.code, failures.first()) {
            let code = processes::exit_code(status.exit_status(), status.terminating_signal());
            self.code = Some(code);
            print_error(match status.terminating_signal() {
                Some(signal) => {
                    format!(
                        "rank {rank} was killed by {}",
                        signal_name(signal).unwrap_or("a signal")
                    )
                }
                None => format!("rank {rank} exited with code {code}"),
            });
        }
    }
}
