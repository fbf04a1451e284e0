//! The process that starts the ranks, watches them, and ends them all.
//!
//! Its main thread never writes, so that an output which nobody reads cannot keep ranks alive.

use std::{
    collections::HashMap,
    ffi::CStr,
    io::{self, IsTerminal, PipeWriter},
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use hccl::Result;
use rustix::process::{Pid, Signal, WaitStatus, kill_process};

use super::{
    Job,
    output::Output,
    processes::{self, Parent},
    signals,
};
use crate::errors;

pub(super) const NAME: &CStr = c"hccl-supervisor";
/// After a rank fails, the others have this long to report what they saw.
const REPORT_DELAY: Duration = Duration::from_secs(1);
/// After the last rank, a process that it started, such as a `tee`, has this long to finish.
const CHILDREN_DELAY: Duration = Duration::from_secs(2);
/// Signals this close together are one request. `timeout` and systemd each cause two.
const DUPLICATE_WINDOW: Duration = Duration::from_millis(250);

enum Event {
    Signal(Signal),
    OutputLost(Output, io::Error),
    /// A rank's pipe has been copied to its end, or a message has been printed.
    Written,
}

/// Runs `ranks` ranks of `job`, whose shared variables this process already has.
pub(super) fn run(job: &Job, ranks: usize, launcher: Parent) -> Result<u8> {
    rustix::thread::set_name(NAME).map_err(|errno| errors::io("naming a process", errno.into()))?;
    let spare = processes::become_subreaper()?;
    let mut supervisor = Supervisor::new(job, launcher)?;
    launcher.require_alive()?;
    let have_started = supervisor.start_ranks(ranks);
    drop(spare);
    if have_started {
        supervisor.wait_for_ranks();
        supervisor.wait_for_their_children();
    }
    supervisor.kill_all();
    supervisor.wait_for_output();
    Ok(supervisor.code.unwrap_or(0))
}

struct Supervisor<'a> {
    job: &'a Job,
    launcher: Parent,
    events: Receiver<Event>,
    sender: Sender<Event>,
    messages: Sender<String>,
    running: HashMap<Pid, usize>,
    /// How many [`Event::Written`] are yet to come.
    unwritten: usize,
    has_lost_output: bool,
    /// The job's exit code, once something has gone wrong.
    code: Option<u8>,
    stage: Stage,
    /// When a signal first asked the job to end.
    interrupted: Option<Instant>,
}

/// How far the job is on its way to being ended.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    /// A rank failed at this time.
    Failed(Instant),
    /// The ranks were asked to end at this time.
    Signalled(Instant),
    /// There is to be no more waiting.
    Killing,
}

fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(body).map(drop)
}

impl<'a> Supervisor<'a> {
    fn new(job: &'a Job, launcher: Parent) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut caught = signals::catch()?;
        let signal_sender = sender.clone();
        let receive_signals = move || {
            for signal in caught.forever().filter_map(Signal::from_named_raw) {
                let _ = signal_sender.send(Event::Signal(signal));
            }
        };
        let (messages, to_print) = mpsc::channel::<String>();
        let written = sender.clone();
        let print_messages = move || {
            for message in to_print {
                let _ = Output::Stderr.write(format!("hccl-rs: {message}\n").as_bytes());
                let _ = written.send(Event::Written);
            }
        };
        spawn(receive_signals)
            .and_then(|()| spawn(print_messages))
            .map_err(|error| errors::starting("the job", error))?;
        Ok(Self {
            job,
            launcher,
            events,
            sender,
            messages,
            running: HashMap::new(),
            unwritten: 0,
            has_lost_output: false,
            code: None,
            stage: Stage::Running,
            interrupted: None,
        })
    }

    fn print(&mut self, message: String) {
        self.unwritten += usize::from(self.messages.send(message).is_ok());
    }

    /// Returns whether all have started.
    fn start_ranks(&mut self, count: usize) -> bool {
        let Err(error) = (0..count).try_for_each(|index| self.start_rank(index, count)) else {
            return true;
        };
        // The codes that a shell gives.
        self.code = Some(match error.kind() {
            io::ErrorKind::NotFound => 127,
            _ => 126,
        });
        self.print(errors::starting(self.job.program.display(), error).to_string());
        false
    }

    fn start_rank(&mut self, local_rank: usize, count: usize) -> io::Result<()> {
        let job = self.job;
        let rank = job.nodes.index * count + local_rank;
        let mut command = Command::new(&job.program);
        command.args(&job.args).envs([
            ("HCCL_RS_RANK", rank.to_string()),
            ("HCCL_RS_SIZE", (job.nodes.count * count).to_string()),
            ("HCCL_RS_LOCAL_RANK", local_rank.to_string()),
            ("HCCL_RS_LOCAL_SIZE", count.to_string()),
        ]);
        // A rank is outside the terminal's job control, so it would take the shell's input.
        if rank != 0 || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if job.prefix {
            let stdout = self.pipe_to(Output::Stdout, rank)?;
            // With one pipe, a rank's lines stay in the order in which it wrote them.
            let stderr = if Output::are_merged() {
                stdout.try_clone()?
            } else {
                self.pipe_to(Output::Stderr, rank)?
            };
            command.stdout(stdout).stderr(stderr);
        }
        self.running
            .insert(Pid::from_child(&command.spawn()?), rank);
        Ok(())
    }

    fn pipe_to(&mut self, output: Output, rank: usize) -> io::Result<PipeWriter> {
        let (mut reader, writer) = io::pipe()?;
        let events = self.sender.clone();
        spawn(move || {
            if let Err(error) = output.forward(rank, &mut reader) {
                let _ = events.send(Event::OutputLost(output, error));
                // With the pipe closed, SIGPIPE would kill a rank that prints while it shuts down.
                let _ = io::copy(&mut reader, &mut io::sink());
            }
            let _ = events.send(Event::Written);
        })?;
        self.unwritten += 1;
        Ok(writer)
    }

    /// Returns when all ranks have ended, or when those that are left must be killed.
    fn wait_for_ranks(&mut self) {
        while !self.running.is_empty() {
            match self.stage {
                Stage::Running => _ = self.handle_event(Duration::MAX),
                Stage::Failed(since) => {
                    if !self.handle_event(REPORT_DELAY.saturating_sub(since.elapsed())) {
                        self.ask_to_end(Signal::TERM);
                    }
                }
                Stage::Signalled(since) => {
                    if !self.handle_event(self.job.grace.saturating_sub(since.elapsed())) {
                        let left = self.running.len();
                        return self.print(format!("killing {left} rank(s) that did not end"));
                    }
                }
                Stage::Killing => return,
            }
        }
    }

    fn wait_for_their_children(&mut self) {
        let since = Instant::now();
        while self.running.is_empty() && self.stage != Stage::Killing && processes::has_children() {
            if !self.handle_event(CHILDREN_DELAY.saturating_sub(since.elapsed())) {
                return self.print("killing the processes that the ranks left running".into());
            }
        }
    }

    fn kill_all(&mut self) {
        self.signal_all(Signal::KILL);
        // Their ids are free for other processes once they have been reaped.
        self.running.clear();
        if let Err(error) = processes::kill_descendants() {
            self.code.get_or_insert(1);
            // What is left may never close its output.
            self.stage = Stage::Killing;
            self.print(error.to_string());
        }
    }

    /// Signals every process of the job, or at least the ranks if the others cannot be found.
    fn signal_all(&mut self, signal: Signal) {
        if !processes::has_children() {
            return;
        }
        if let Err(error) = processes::signal_descendants(signal) {
            let name = signals::name(signal.as_raw());
            self.print(format!("only the ranks get {name}: {error}"));
            self.signal_ranks(signal);
        }
    }

    fn signal_ranks(&self, signal: Signal) {
        for &rank in self.running.keys() {
            let _ = kill_process(rank, signal);
        }
    }

    /// A slow reader is waited for, unless a signal has asked the job to end.
    fn wait_for_output(&mut self) {
        let mut since = None;
        while self.unwritten > 0 {
            let timeout = match (self.stage, self.interrupted) {
                (Stage::Killing, _) => REPORT_DELAY,
                (_, Some(_)) => self.job.grace.max(REPORT_DELAY),
                (_, None) => {
                    self.handle_event(Duration::MAX);
                    continue;
                }
            };
            let since = since.get_or_insert_with(Instant::now);
            if !self.handle_event(timeout.saturating_sub(since.elapsed())) {
                return;
            }
        }
    }

    /// Returns whether an event came in time.
    fn handle_event(&mut self, timeout: Duration) -> bool {
        if timeout.is_zero() {
            return false;
        }
        match self.events.recv_timeout(timeout) {
            Ok(Event::Signal(signal)) => self.handle_signal(signal),
            Ok(Event::OutputLost(output, error)) => self.handle_lost_output(output, &error),
            Ok(Event::Written) => self.unwritten -= 1,
            Err(_) => return false,
        }
        true
    }

    fn handle_signal(&mut self, signal: Signal) {
        match signal {
            Signal::CHILD if !self.launcher.is_alive() => {
                self.code.get_or_insert(1);
                self.stage = Stage::Killing;
            }
            Signal::CHILD => self.reap(),
            // The kernel discards SIGTSTP for a group with no parent in its session, such as ours.
            Signal::TSTP => self.signal_all(Signal::STOP),
            Signal::CONT => self.signal_all(Signal::CONT),
            Signal::USR1 | Signal::USR2 => self.signal_ranks(signal),
            _ if signals::TERMINATING.contains(&signal) => match self.interrupted {
                None => {
                    self.code.get_or_insert(signals::exit_code(signal));
                    self.ask_to_end(signal);
                    self.interrupted = Some(Instant::now());
                }
                Some(first) if first.elapsed() < DUPLICATE_WINDOW => {}
                Some(_) => self.stage = Stage::Killing,
            },
            _ => {}
        }
    }

    fn handle_lost_output(&mut self, output: Output, error: &io::Error) {
        if std::mem::replace(&mut self.has_lost_output, true) {
            return;
        }
        self.code.get_or_insert(match error.kind() {
            io::ErrorKind::BrokenPipe => signals::exit_code(Signal::PIPE),
            _ => 1,
        });
        self.print(format!(
            "the ranks' output is lost: writing to {output}: {error}"
        ));
        if self.stage == Stage::Running {
            self.ask_to_end(Signal::TERM);
        }
    }

    fn ask_to_end(&mut self, signal: Signal) {
        // If the ranks have all ended, their children may be finishing their output.
        if !self.running.is_empty() && self.stage != Stage::Killing {
            self.signal_all(signal);
            self.stage = Stage::Signalled(Instant::now());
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
            self.stage = Stage::Failed(Instant::now());
            self.print(match status.terminating_signal() {
                Some(signal) => format!("rank {rank} was killed by {}", signals::name(signal)),
                None => format!("rank {rank} exited with code {code}"),
            });
        }
    }
}
