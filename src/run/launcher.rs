//! The side of a job that waits for the supervisor, and passes signals on to it.

use std::{
    os::unix::process::ExitStatusExt,
    process::{Child, Command, ExitStatus},
};

use hccl::Result;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::Signals;

use super::{
    job::Role,
    processes::{self, Parent},
    signals,
};
use crate::errors;

pub(super) struct Launcher {
    pub(super) signals: Signals,
    /// The first launcher, if this is the second.
    parent: Option<Parent>,
    /// The last signal that asked the job to end.
    pub(super) ended_by: Option<Signal>,
}

impl Launcher {
    /// Takes over this process's signals, for the rest of its life.
    pub(super) fn new(parent: Option<Parent>) -> Result<Self> {
        Ok(Self {
            signals: signals::catch()?,
            parent,
            ended_by: None,
        })
    }

    /// Runs a job's command to its end, and returns the job's exit code.
    pub(super) fn run(&mut self, command: Command) -> Result<u8> {
        let status = match Role::of_child() {
            Role::Launcher => {
                let child = self.start(command)?;
                self.wait_for(child)?
            }
            Role::Supervisor => {
                let spare = processes::become_subreaper()?;
                let child = self.start(command)?;
                drop(spare);
                let status = self.wait_for(child);
                processes::kill_descendants()?;
                status?
            }
        };
        if let Some(signal) = status.signal().filter(|_| self.ended_by.is_none()) {
            let name = signals::name(signal);
            errors::print(format_args!("the job's supervisor was killed by {name}"));
        }
        Ok(processes::exit_code(status.code(), status.signal()))
    }

    fn require_parent(&self) -> Result<()> {
        self.parent.map_or(Ok(()), Parent::require_alive)
    }

    fn start(&self, mut command: Command) -> Result<Child> {
        self.require_parent()?;
        let spawned = command.spawn();
        spawned.map_err(|error| errors::starting("the job", error))
    }

    fn wait_for(&mut self, mut child: Child) -> Result<ExitStatus> {
        loop {
            let status = child.try_wait();
            if let Some(status) =
                status.map_err(|error| errors::io("waiting for the job", error))?
            {
                return Ok(status);
            }
            self.require_parent()?;
            let received = self.signals.wait().filter_map(Signal::from_named_raw);
            for signal in received.filter(|&signal| signals::is_passed_on(signal)) {
                // If the child has just ended, the next `try_wait` reports it.
                let _ = kill_process(Pid::from_child(&child), signal);
                if signals::TERMINATING.contains(&signal) {
                    self.ended_by = Some(signal);
                } else if signal == Signal::TSTP && self.parent.is_none() {
                    signals::stop_this_process();
                }
            }
        }
    }
}
