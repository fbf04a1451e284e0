//! The ways to start a group.

mod init;
mod meeting;
mod port;

use acl::internal::run_ranks;
use hccl::{Comm, Device, Error, ErrorKind, Launch, Result, ranktable::RankTable};

use crate::{Config, Lccl, group::Place, handle::Team};
use init::Plan;

/// Runs `body` on `size` threads, as ranks on devices 0 to `size - 1`, and returns their results in
/// rank order.
///
/// The first error or panic poisons the group, so that the other ranks' waits end, and is returned.
pub fn spawn<R: Send>(size: usize, body: impl Fn(Lccl) -> Result<R> + Sync) -> Result<Vec<R>> {
    Plan::new(size, &Config::new())?;
    let devices = (0..size).map(Device::new).collect::<Result<Vec<_>>>()?;
    spawn_with(&devices, &Config::new(), body)
}

/// Like [`spawn`], with rank `i` on `devices[i]`, and with options.
#[doc(alias = "LcalCommInitThread")]
pub fn spawn_with<R: Send>(
    devices: &[Device],
    config: &Config,
    body: impl Fn(Lccl) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let size = devices.len();
    let _span = tracing::info_span!("spawn", size).entered();
    let plan = Plan::new(size, config)?;
    config.check_for_threads(size)?;
    let guards = Device::lock_inits(devices, plan.timeout)?;
    let id = random()?;
    run_ranks(guards, |rank, guard, kept| {
        let place = plan.place(rank, devices[rank])?;
        let lccl = plan.init_thread(place, Team::of(id))?;
        drop(guard);
        *kept = Some(lccl.endpoint.clone());
        body(lccl)
    })
}

impl Lccl {
    /// Joins the group of all the processes that a launcher started, which must be on one host. It
    /// blocks until all have come.
    ///
    /// Launchers and the choice of device are those of [`Comm::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Config::new())
    }

    /// Like [`from_env`](Self::from_env), with options.
    pub fn from_env_with(config: &Config) -> Result<Self> {
        let launch = Launch::from_env()?;
        let timeout = Plan::new(launch.size(), config)?.timeout;
        let table = (launch.rank_table()).map(|path| RankTable::wait_for(path, timeout));
        let table = table.transpose()?;
        let entry = table.as_ref().and_then(|table| table.rank(launch.rank()));
        let device = match (entry, &Device::all()?[..]) {
            (_, &[only]) => only,
            (Some(entry), _) => Device::from_physical_id(entry.physical_id())?,
            (None, _) => Device::new(launch.local_rank())?,
        };
        Self::from_launch(&launch, device, config)
    }

    /// Like [`from_env_with`](Self::from_env_with), on a device of your choice.
    pub fn from_launch(launch: &Launch, device: Device, config: &Config) -> Result<Self> {
        let plan = Plan::new(launch.size(), config)?;
        let place = plan.place(launch.rank(), device)?;
        plan.join_through(place, |own| launch.all_gather(plan.timeout, own))
    }

    /// Makes a group of the ranks of `comm`, with the same numbers and devices. Every rank calls it.
    ///
    /// In a job of several hosts, pass a [sub-group](Comm::sub_group) that lies within one.
    ///
    /// ```
    /// use hccl::{Collectives, ErrorKind};
    ///
    /// hccl::spawn(4, |comm| {
    ///     let group: Box<dyn Collectives> = match lccl::Lccl::from_comm(&comm, &lccl::Config::new()) {
    ///         Ok(lccl) => Box::new(lccl),
    ///         Err(error) if error.kind() == ErrorKind::Unsupported => Box::new(comm),
    ///         Err(error) => return Err(error),
    ///     };
    ///     assert_eq!(group.size(), 4);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), hccl::Error>(())
    /// ```
    pub fn from_comm(comm: &Comm, config: &Config) -> Result<Self> {
        let plan = Plan::new(comm.size(), config)?;
        plan.join_through(plan.place(comm.rank(), comm.device())?, |own| {
            let stream = comm.device().new_stream()?;
            stream.set_timeout(plan.timeout);
            let mut all = stream.zeros::<i64>(own.len() * comm.size())?;
            comm.all_gather(&stream, &stream.upload(&own)?, &mut all)?;
            Ok(stream.download(&all)?.as_chunks().0.to_vec())
        })
    }

    /// Joins the `size` ranks on this host that have the config's [domain](Config::with_domain). It
    /// blocks until all have come.
    ///
    /// They are all threads of one process, or each has its own. Nothing but the domain tells their
    /// group from another that starts at the same time.
    ///
    /// ```
    /// use lccl::{Config, Lccl};
    ///
    /// let config = Config::new().with_domain(7);
    /// let join = |rank| Lccl::from_rank(rank, 2, hccl::Device::new(rank)?, &config);
    /// std::thread::scope(|scope| {
    ///     let peer = scope.spawn(|| join(1));
    ///     assert_eq!(join(0)?.size(), 2);
    ///     assert_eq!(peer.join().unwrap()?.rank(), 1);
    ///     Ok::<(), hccl::Error>(())
    /// })?;
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(
        alias = "LcalCommInitRankLocal",
        alias = "LcalCommInitRankWithDomain",
        alias = "LcalCommInitRankWithCustDomainSize"
    )]
    pub fn from_rank(rank: usize, size: usize, device: Device, config: &Config) -> Result<Self> {
        let domain = config.domain.unwrap_or(0);
        let plan = Plan::new(size, &config.clone().with_domain(domain))?;
        let name = format!("lccl/port-{}", port::of(domain)?);
        plan.join(plan.place(rank, device)?, name)
    }

    /// Makes all ranks of a group in this process: rank `i` on `devices[i]`.
    ///
    /// ```
    /// let ranks = lccl::Lccl::from_devices(&hccl::Device::all()?, &lccl::Config::new())?;
    /// assert_eq!(ranks[1].rank(), 1);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "LcalCommInitAll")]
    pub fn from_devices(devices: &[Device], config: &Config) -> Result<Vec<Self>> {
        spawn_with(devices, config, Ok)
    }
}

impl Plan {
    /// Joins ranks that can already talk. `all_gather` gives each the host and a random number of all.
    fn join_through(
        &self,
        place: Place,
        all_gather: impl FnOnce([i64; 2]) -> Result<Vec<[i64; 2]>>,
    ) -> Result<Lccl> {
        let name = || meeting_name(&all_gather([host()?, random()?])?);
        self.join(place, name().map_err(|error| place.blame(error))?)
    }
}

fn meeting_name(ranks: &[[i64; 2]]) -> Result<String> {
    let [host, name] = ranks[0];
    match ranks.iter().position(|&[theirs, _]| theirs != host) {
        None => Ok(format!("lccl/{name:016x}")),
        Some(rank) => Err(Error::new(
            ErrorKind::Unsupported,
            format!(
                "LCCL works within one host, and ranks 0 and {rank} are on two; use HCCL, or \
                 `Lccl::from_comm` on a sub-group for each host"
            ),
        )),
    }
}

/// What tells this host from others: its boot id, which LCCL goes by too.
fn host() -> Result<i64> {
    let path = "/proc/sys/kernel/random/boot_id";
    let id = std::fs::read_to_string(path).map_err(|error| Error::io(path, error))?;
    let digits = id.chars().filter_map(|digit| digit.to_digit(16));
    Ok(digits.fold(0, |id, digit| id << 4 | i64::from(digit)))
}

fn random() -> Result<i64> {
    let drawn = getrandom::u64().map(u64::cast_signed);
    drawn.map_err(|error| Error::other(format!("drawing a name for the group: {error}")))
}

#[cfg(test)]
mod tests {
    use super::{ErrorKind, meeting_name};

    #[test]
    fn ranks_on_two_hosts_are_pointed_to_hccl() {
        assert_eq!(
            meeting_name(&[[5, 1], [5, 2]]).unwrap(),
            "lccl/0000000000000001"
        );
        let error = meeting_name(&[[5, 1], [5, 2], [6, 3]]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(
            error
                .to_string()
                .contains("ranks 0 and 2 are on two; use HCCL")
        );
    }
}
