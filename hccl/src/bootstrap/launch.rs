//! This process's rank in a job, and the exchanges between the job's processes.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    address::RendezvousAddr,
    attempt::Attempt,
    card::{Card, check_cards, check_table},
    contacts::Contacts,
    detect,
    rendezvous::{self, Session},
    variables::{Number, Variables},
};
use crate::{Device, Error, Result, internal::digest, net::Secret, ranktable::RankTable};
use acl::internal::{Deadline, prelude::*};

/// The purpose of the round that forms an HCCL communicator.
const HCCL: &str = "HCCL";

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
    pub(super) local_rank: Number,
    pub(super) rank_table: Option<PathBuf>,
    /// The variable that names the rank table under this launcher.
    pub(super) table_variable: &'static str,
    /// The key that distinguishes this job from others. It is empty if no variable gives one.
    pub(super) job: String,
    pub(super) address: RendezvousAddr,
    /// A second port for the rendezvous, which rank 0 takes if it is free.
    pub(super) master_port: Option<u16>,
    /// Only under torchrun.
    pub(super) attempt: Option<Attempt>,
    /// `None` if the user has neither set nor waived it.
    pub(super) secret: Option<Secret>,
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
        self.local_rank.value
    }

    /// The launcher's name, for logs.
    pub fn launcher(&self) -> &str {
        self.launcher
    }

    /// The job's rank table, if it has one. The file may not be complete yet.
    pub fn rank_table(&self) -> Option<&Path> {
        self.rank_table.as_deref()
    }

    /// The launcher's key for the job. It may be empty.
    pub(crate) fn job(&self) -> &str {
        &self.job
    }

    /// Refuses the job's rank table if it puts two ranks on one card.
    pub(crate) fn check_cards_of(&self, table: &RankTable, path: &Path) -> Result<()> {
        let source = format!("the table is {}={}", self.table_variable, path.display());
        check_table(table).map_err(|error| error.with_hint(source))
    }

    /// Gives every rank the root info that rank 0 makes once all have arrived, or rank 0's error.
    /// The same round tells the ranks how to watch each other.
    pub(crate) fn broadcast_root_info(
        &self,
        device: Device,
        timeout: Duration,
        make: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<(Vec<u8>, Contacts, Session)> {
        self.exchange_with_contacts(HCCL, Some(device), timeout, make)
    }

    /// The secret of the job's connections. [`check_secret`](Self::check_secret) says whether they
    /// may do without.
    pub(crate) fn secret(&self) -> Secret {
        self.secret.clone().unwrap_or_else(Secret::waived)
    }

    /// Fails if other hosts could reach the job's ports, and the secret is neither set nor waived.
    pub(super) fn check_secret(&self) -> Result<()> {
        let Some(host) = self.address.public_host().filter(|_| self.secret.is_none()) else {
            return Ok(());
        };
        let mut remedy = Secret::HOW_TO_SET.to_owned();
        if self.job.is_empty() && self.rank_table.is_none() {
            remedy.push_str(" and give the job a name of its own in HCCL_RS_JOB");
        }
        Err(Error::invalid(format!(
            "rank 0's host is {host:?} and not localhost, so the job listens on every interface \
             and needs a shared secret; {remedy}"
        )))
    }

    /// The key that every rank must present. Fails if nothing distinguishes this job from another.
    pub(super) fn job_key(&self, deadline: Deadline) -> Result<String> {
        if !self.job.is_empty() || !self.secret().is_waived() {
            return Ok(self.job.clone());
        }
        let Some(path) = &self.rank_table else {
            return Err(Error::invalid(
                "nothing tells this job's ranks from those of another job; give all its ranks the \
                 same HCCL_RS_JOB, with a new value for each job",
            ));
        };
        let table = RankTable::wait_for(path, deadline.remaining())?;
        Ok(format!("rank table {:016x}", digest(table.to_json())))
    }

    /// Runs a round of the rendezvous, which fails if two ranks name devices that are one card.
    pub(super) fn exchange<T, R>(
        &self,
        purpose: &str,
        device: Option<Device>,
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
        let card = device.and_then(|device| Card::of(self, device));
        rendezvous::exchange(self, purpose, timeout, (card, value), |all| {
            let (cards, values): (Vec<_>, _) = all.into_iter().unzip();
            check_cards(&cards)?;
            if let Some(device) = device.filter(|_| purpose == HCCL) {
                crate::comm::check_mesh_order(device, cards.iter().flatten().map(Card::place))?;
            }
            combine(values)
        })
    }
}

/// What our other crates need of a launch.
pub trait LaunchExt {
    /// Gives every rank the values of all, in rank order, through the host's network. All ranks
    /// must name the same `purpose`. It fails on all if two name a `device` that is the same card.
    fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        device: Option<Device>,
        timeout: Duration,
        own: T,
    ) -> Result<Vec<T>>;
}

impl LaunchExt for Launch {
    fn all_gather<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        device: Option<Device>,
        timeout: Duration,
        own: T,
    ) -> Result<Vec<T>> {
        let (all, _) = self.exchange(purpose, device, timeout, own, Ok)?;
        Ok(all)
    }
}
