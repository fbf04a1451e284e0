//! This process's place in a job, as its launcher tells it.

mod detect;
mod rendezvous;
#[cfg(test)]
mod tests;
mod variables;
mod venue;

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    Error, Result,
    net::{Address, Listener, Protocol, Secret, lock},
};
use acl::internal::{Deadline, prelude::*};
use rendezvous::Meeting;
use variables::Variables;
use venue::Venue;

/// This process's place in a job of one process per device.
///
/// It is read from the variables of `hccl-rs run`, torchrun, Open MPI, MPICH, Slurm or Ascend's
/// Kubernetes operator. Where one launcher runs inside another, the inner one counts. Reading it
/// contacts nobody.
#[derive(Clone, Debug)]
pub struct Launch {
    launcher: &'static str,
    rank: usize,
    size: usize,
    local_rank: usize,
    rank_table: Option<PathBuf>,
    /// What tells this job from others, and from its own earlier attempts.
    job: String,
    venue: Venue,
    secret: Secret,
}

impl Launch {
    /// Reads the launcher's variables. Fails if there are none, or if they contradict each other.
    pub fn from_env() -> Result<Self> {
        Self::detect()?.ok_or_else(|| {
            Error::invalid(
                "this process was not started by a launcher; start it with \
                 `hccl-rs run -n N -- PROGRAM`, mpirun, torchrun or srun, or use `hccl::spawn` \
                 for ranks as threads",
            )
        })
    }

    /// Like [`from_env`](Self::from_env), but a process that was started alone gets `None`.
    pub fn detect() -> Result<Option<Self>> {
        detect::detect(Variables(&|name| std::env::var_os(name)))
    }

    /// This process's rank in the job.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's index among the job's processes on this host.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The launcher's name, for logs.
    pub fn launcher(&self) -> &str {
        self.launcher
    }

    /// The job's rank table, if it has one. The file may not be complete yet.
    pub fn rank_table(&self) -> Option<&Path> {
        self.rank_table.as_deref()
    }

    /// Gives every rank the root info that rank 0 makes once all have arrived, or its failure.
    pub(crate) fn share(
        &self,
        timeout: Duration,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Meeting> {
        self.meet("HCCL", timeout, Value::Null, |_| make())
    }

    /// Has every rank listen, and gives each the addresses of all, in rank order.
    pub(crate) fn listen(
        &self,
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<(Listener, Vec<Vec<Address>>)> {
        let deadline = Deadline::after(timeout);
        let listener = Listener::bind(
            &self.venue.to_bind_beside(deadline)?,
            protocol,
            &self.secret,
        )?;
        let ours = self
            .venue
            .advertise(listener.address(), self.rank, deadline)?;
        let encode = |all| Ok(Value::Array(all).to_string().into_bytes());
        let meeting = self.meet(protocol.name, deadline.remaining(), json!(ours), encode)?;
        let all: Vec<Address> = decode(&meeting)?;
        let first_host = self.venue.resolve(deadline)?;
        let locate = |address| Venue::locate(address, &first_host);
        Ok((listener, all.into_iter().map(locate).collect()))
    }

    pub(crate) fn secret(&self) -> &Secret {
        &self.secret
    }

    fn meet(
        &self,
        purpose: &str,
        timeout: Duration,
        offer: Value,
        make: impl FnOnce(Vec<Value>) -> Result<Vec<u8>>,
    ) -> Result<Meeting> {
        // Rank 0 can listen for only one meeting at a time.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = lock(&TURN);
        rendezvous::meet(self, purpose, timeout, offer, make)
    }
}

/// What `lccl` needs of a launch.
pub trait LaunchExt {
    /// Gives every rank the words of all, in rank order.
    fn all_gather(&self, timeout: Duration, words: [i64; 2]) -> Result<Vec<[i64; 2]>>;
}

impl LaunchExt for Launch {
    fn all_gather(&self, timeout: Duration, words: [i64; 2]) -> Result<Vec<[i64; 2]>> {
        let encode = |all| Ok(Value::Array(all).to_string().into_bytes());
        decode(&self.meet("LCCL", timeout, json!(words), encode)?)
    }
}

fn decode<T: DeserializeOwned>(meeting: &Meeting) -> Result<T> {
    serde_json::from_slice(&meeting.bytes).map_err(|error| {
        Error::invalid(format!(
            "rank 0's answer at the rendezvous is malformed ({error}); use one version of hccl-rs"
        ))
    })
}
