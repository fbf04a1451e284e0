//! A peer in a process of its own, which a test can freeze or kill.

use std::{
    env,
    process::{Child, Stdio},
    thread,
};

use hccl::{
    Result,
    messaging::{Config, Endpoint},
    ranktable::RankTable,
};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::fixture::*;

const PLACE: &str = "MESSAGING_VICTIM";

/// Dropping it kills the process.
pub struct Victim(Child);

impl Victim {
    /// Runs the calling test again, in which [`Victim::place`] then gives `place`.
    pub fn start(place: &str) -> Self {
        let mut command = test_support::this_program();
        command.args(["--exact", thread::current().name().unwrap()]);
        command.env(PLACE, place).stdout(Stdio::null());
        Self(command.spawn().unwrap())
    }

    /// Where to connect, if this process is the victim.
    pub fn place() -> Option<String> {
        env::var(PLACE).ok()
    }

    /// Connects to a victim as rank 0. The victim, rank 1, runs `part` and never returns from here.
    pub fn meet(
        transport: &Transport,
        config: &Config,
        part: impl FnOnce(&Endpoint) -> Result<()>,
    ) -> Result<(Endpoint, Self)> {
        if let Some(place) = Self::place() {
            let config = Config::new().with_peer_timeout(LONG);
            let endpoint = match transport {
                Transport::Tcp => Endpoint::connect(place, &secret(), &config),
                _ => Endpoint::over_hccd(&place.parse::<RankTable>()?, 1, &config),
            }?;
            part(&endpoint)?;
            thread::sleep(LONG);
            panic!("the victim was not killed");
        }
        let mut listener = listen();
        let table = table(2);
        let victim = match transport {
            Transport::Tcp => Self::start(&listener.local_addr().to_string()),
            _ => Self::start(&table.to_json()),
        };
        let endpoint = match transport {
            Transport::Tcp => listener.accept(config, LONG),
            _ => Endpoint::over_hccd(&table, 0, &config.clone().with_timeout(LONG)),
        };
        Ok((endpoint?, victim))
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let pid = Some(Pid::from_child(&self.0));
        let options = WaitOptions::UNTRACED | WaitOptions::NOHANG;
        let (_, status) = eventually(|| waitpid(pid, options).unwrap());
        assert!(status.stopped(), "the victim has ended");
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        // It fails only if the process has been waited for already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
