//! The ways to start a group.

mod init;
mod meeting;
mod placement;
mod port;
mod verdict;

use std::time::Duration;

use hccl::{
    Comm, Device, Error, ErrorKind, Launch, Result,
    internal::{
        ThreadRanks, Watch, device_of_launch, first_devices, prelude::*, random, require_rank,
        table_of_launch,
    },
};

use crate::{
    Config, Lccl,
    counter::CallCounter,
    handle::{Ownership, ThreadGroup},
    identity::Identity,
    scratch::Scratch,
    topology::MAX_RANKS,
};
use init::Plan;
use meeting::Ready;
use placement::Placement;

/// How long a rank that cannot start waits to tell the others why, in two cases: the runtime did
/// not load and so gives no timeout, or all ranks probably have the same error and none may ever
/// come.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// What records and logs call the group of a `spawn` or a launcher.
const DEFAULT_NAME: &str = "lccl";

/// The host id of a rank that could not read its own.
const UNKNOWN_HOST: i64 = 0;

/// Runs `body` on `size` threads, as ranks on devices 0 to `size - 1`, and returns their results in
/// rank order.
///
/// # Errors
/// The first error or panic of `body`, which also poisons the group so that the other ranks' waits
/// end. It also fails as [every start](Lccl#errors-of-every-start) can.
pub fn spawn<R: Send>(size: usize, body: impl Fn(Lccl) -> Result<R> + Sync) -> Result<Vec<R>> {
    // A size that LCCL cannot run should be reported as that, and not as a missing device.
    Plan::new(size, &Config::new())?;
    spawn_with(&first_devices(size)?, &Config::new(), body)
}

/// Like [`spawn`], with rank `i` on `devices[i]`, and with options.
///
/// # Errors
/// As [`spawn`].
#[doc(alias = "LcalCommInitThread")]
pub fn spawn_with<R: Send>(
    devices: &[Device],
    config: &Config,
    body: impl Fn(Lccl) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let size = devices.len();
    let _span = tracing::info_span!(target: "hccl::lccl", "spawn", size).entered();
    let plan = Plan::new(size, config)?;
    config.check_for_threads(size)?;
    let ranks =
        ThreadRanks::lock(devices, plan.timeout).map_err(|error| config.name_timeout(error))?;
    let placements = devices.iter().map(|&device| Placement::of(device));
    placement::check(&placements.collect::<Result<Vec<_>>>()?)?;
    devices
        .iter()
        .try_for_each(|&device| plan.check_memory(device))?;
    let id = random()?;
    let watch = Watch::of_threads(size);
    let init = |info, _guard| {
        let threads = ThreadGroup::with_id(id);
        let raw = plan.init_thread(info, &threads)?;
        let group = Identity::named(DEFAULT_NAME).into_group(id.cast_unsigned(), size);
        // SAFETY: the communicator is new, and `threads` keeps it.
        let counter = unsafe { CallCounter::start(raw, info, plan.config.graphs) }?;
        let ownership = Ownership::Thread(threads);
        let lccl = plan.finish(info, group, raw, ownership, Scratch::new(info)?, counter);
        let state = lccl.state.clone();
        watch.iter().for_each(|watch| watch.add(&state));
        Ok((lccl, state))
    };
    ranks.run(init, body)
}

impl Lccl {
    /// Joins the group of all the processes that a launcher started, which must be on one host. It
    /// blocks until all have come.
    ///
    /// Launchers and the choice of device are those of [`Comm::from_env`]. Unlike HCCL, LCCL needs
    /// every process to see all the group's cards, under the same numbers.
    ///
    /// # Errors
    /// Those of [every start](Self#errors-of-every-start), and those of [`Launch::from_env`].
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Config::new())
    }

    /// Like [`from_env`](Self::from_env), with options.
    pub fn from_env_with(config: &Config) -> Result<Self> {
        let launch = Launch::from_env()?;
        Self::launched(&launch, device_of(&launch, config), config)
    }

    /// Like [`from_env_with`](Self::from_env_with), on a device of your choice.
    pub fn from_launch(launch: &Launch, device: Device, config: &Config) -> Result<Self> {
        Self::launched(launch, Ok(device), config)
    }

    fn launched(launch: &Launch, device: Result<Device>, config: &Config) -> Result<Self> {
        let chosen = device.as_ref().ok().copied();
        let all_gather = |timeout, own| launch.all_gather("LCCL", chosen, timeout, own);
        let identity = Identity::named(DEFAULT_NAME);
        let lccl = join_through(
            identity,
            launch.rank(),
            launch.size(),
            device,
            config,
            all_gather,
        )?;
        // A start succeeds on all ranks or on none, so all come to this round. The state keeps the
        // watch.
        Watch::after_launch(launch, &lccl.state);
        Ok(lccl)
    }

    /// Makes a group of the ranks of `comm`, with the same numbers and devices. Every rank calls
    /// it.
    ///
    /// In a job of several hosts, pass a [sub-group](Comm::sub_group) that lies within one.
    ///
    /// # Errors
    /// Those of [every start](Self#errors-of-every-start). `comm` stays usable, unless its own
    /// all-gather failed.
    ///
    /// # Examples
    /// ```
    /// use hccl::{Collectives, ErrorKind};
    /// use lccl::{Config, Lccl};
    ///
    /// hccl::spawn(4, |comm| {
    ///     let group: Box<dyn Collectives> = match Lccl::from_comm(&comm, &Config::new()) {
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
        let all_gather = |timeout, own| comm.all_gather_words(timeout, own);
        let lccl = join_through(
            Identity::beside(comm),
            comm.rank(),
            comm.size(),
            Ok(comm.device()),
            config,
            all_gather,
        )?;
        if let Some(watch) = comm.watch() {
            watch.add(&lccl.state);
        }
        Ok(lccl)
    }

    /// Joins the `size` ranks on this host that have the config's [domain](Config::with_domain). It
    /// blocks until all have come.
    ///
    /// They are all threads of one process, or each has its own. Only the domain separates their
    /// group from another that starts at the same time.
    ///
    /// # Errors
    /// Those of [every start](Self#errors-of-every-start), and `InvalidInput` unless `rank` is
    /// below `size`.
    ///
    /// # Examples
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
        let config = config.clone().with_domain(domain);
        // LCCL's destructor indexes an array by rank, even after its init has refused the rank.
        require_rank(rank, size)?;
        check_size(size, &config)?;
        let port = port::of(domain);
        // With a bad `LCAL_COMM_ID`, the rank goes to the default port's meeting to report that.
        let name = format!(
            "lccl/port-{}",
            port.clone().unwrap_or(port::by_default(domain))
        );
        let ready = port.and_then(|_| Ready::new(rank, size, device, &config));
        let timeout = match ready.as_ref().map_err(Error::kind) {
            Err(ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
                config.timeout()?.min(REPORT_TIMEOUT)
            }
            _ => config.timeout()?,
        };
        let identity = Identity::named(format!("lccl domain {domain}"));
        meeting::join(name, identity, rank, size, timeout, ready)
            .map_err(|error| config.name_timeout(error))
    }

    /// Makes all ranks of a group in this process: rank `i` on `devices[i]`.
    ///
    /// # Errors
    /// Those of [every start](Self#errors-of-every-start).
    ///
    /// # Examples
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

fn device_of(launch: &Launch, config: &Config) -> Result<Device> {
    let table = table_of_launch(launch, config.timeout()?)?;
    device_of_launch(launch, table.as_ref())
}

/// Refuses a size that no chip takes. Every rank finds that alone, so they need not connect first,
/// which would take a socket for each rank.
fn check_size(size: usize, config: &Config) -> Result<()> {
    if size > MAX_RANKS {
        Plan::new(size, config)?;
    }
    Ok(())
}

/// Starts a group of ranks that already have an all-gather, over which they exchange their host ids
/// and a random name. A rank calls `all_gather` even after a failure, because its next collective
/// would otherwise be matched with this one of its peers.
fn join_through(
    identity: Identity,
    rank: usize,
    size: usize,
    device: Result<Device>,
    config: &Config,
    all_gather: impl FnOnce(Duration, [i64; 2]) -> Result<Vec<[i64; 2]>>,
) -> Result<Lccl> {
    check_size(size, config)?;
    let timeout = config.timeout().unwrap_or(REPORT_TIMEOUT);
    let words = host_id().and_then(|host| Ok([host, random()?]));
    let own = words.clone().unwrap_or([UNKNOWN_HOST, 0]);
    let name = all_gather(timeout, own).and_then(|ranks| meeting_name(&ranks));
    let name = name.map_err(|error| config.name_timeout(error).on_rank(rank))?;
    let ready = words
        .and(device)
        .and_then(|device| Ready::new(rank, size, device, config));
    meeting::join(name, identity, rank, size, timeout, ready)
        .map_err(|error| config.name_timeout(error))
}

/// The name under which the ranks meet, from each rank's host id and random number.
fn meeting_name(ranks: &[[i64; 2]]) -> Result<String> {
    let mut known = ranks
        .iter()
        .enumerate()
        .filter(|(_, [host, _])| *host != UNKNOWN_HOST);
    let (first, &[host, name]) = known.next().unwrap_or((0, &ranks[0]));
    match known.find(|(_, [theirs, _])| *theirs != host) {
        None => Ok(format!("lccl/{name:016x}")),
        Some((rank, _)) => Err(Error::new(
            ErrorKind::Unsupported,
            format!(
                "LCCL works within one host, and ranks {first} and {rank} are on two; use HCCL, \
                 or `Lccl::from_comm` on a sub-group for each host"
            ),
        )),
    }
}

/// The last 64 bits of the host's boot id. LCCL identifies hosts by the boot id too.
fn host_id() -> Result<i64> {
    let path = "/proc/sys/kernel/random/boot_id";
    let id = std::fs::read_to_string(path).map_err(|error| Error::io(path, error))?;
    let digits = id.chars().filter_map(|digit| digit.to_digit(16));
    Ok(digits.fold(0, |id, digit| id << 4 | i64::from(digit)))
}

fn random() -> Result<i64> {
    random::u64().map(u64::cast_signed)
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
