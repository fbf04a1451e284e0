//! This process's rank in a job, and the exchanges between the job's processes.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    address::RendezvousAddr,
    detect,
    rendezvous::{self, Session},
    variables::Variables,
};
use crate::{
    Error, Result,
    net::{Address, Listener, Protocol, Secret},
};
use acl::internal::{Deadline, prelude::*};

/// This process's place in a job of one process per device.
///
/// It is read from the variables of `hccl-rs run`, torchrun, Open MPI, MPICH, Slurm or Ascend's
/// Kubernetes operator. Where one launcher runs inside another, the inner one counts. Reading it
/// contacts nobody.
#[derive(Clone, Debug)]
pub struct Launch {
    pub(super) launcher: &'static str,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) local_rank: usize,
    pub(super) rank_table: Option<PathBuf>,
    /// The key that distinguishes this job from others, and from its own earlier attempts.
    pub(super) job: String,
    pub(super) address: RendezvousAddr,
    pub(super) secret: Secret,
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

    /// Gives every rank the root info that rank 0 makes once all have arrived, or rank 0's error.
    pub(crate) fn broadcast_root_info(
        &self,
        timeout: Duration,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<(Vec<u8>, Session)> {
        self.exchange("HCCL", timeout, (), |_| make())
    }

    /// Binds a listener on every rank, and gives each the addresses of all, in rank order.
    pub(crate) fn listen(
        &self,
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<(Listener, Vec<Vec<Address>>)> {
        let deadline = Deadline::after(timeout);
        let address = self.address.unused_address(deadline)?;
        let listener = Listener::bind(&address, protocol, &self.secret)?;
        let ours = self
            .address
            .advertise(listener.address(), self.rank, deadline)?;
        let all = self.all_gather(protocol.name, deadline.remaining(), ours)?;
        let root_addresses = self.address.resolve(deadline)?;
        let locate = |address| RendezvousAddr::locate(address, &root_addresses);
        Ok((listener, all.into_iter().map(locate).collect()))
    }

    pub(crate) fn secret(&self) -> &Secret {
        &self.secret
    }

    fn exchange<T, R>(
        &self,
        purpose: &str,
        timeout: Duration,
        value: T,
        combine: impl FnOnce(Vec<T>) -> Result<R>,
    ) -> Result<(R, Session)>
    where
        T: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        // Rank 0 has one address, so it can serve only one round at a time.
        static IN_PROGRESS: Mutex<()> = Mutex::new(());
        let _guard = IN_PROGRESS.lock();
        rendezvous::exchange(self, purpose, timeout, value, combine)
    }
}

/// What our other crates need of a launch.
pub trait LaunchExt {
    /// Gives every rank the values of all, in rank order, through the host's network. All ranks
    /// must name the same `purpose`.
    fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        timeout: Duration,
        own: T,
    ) -> Result<Vec<T>>;
}

impl LaunchExt for Launch {
    fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        timeout: Duration,
        own: T,
    ) -> Result<Vec<T>> {
        self.exchange(purpose, timeout, own, Ok).map(|(all, _)| all)
    }
}
