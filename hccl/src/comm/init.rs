//! The ways to join a group.

use std::{path::Path, ptr, time::Duration};

use acl::{
    call,
    internal::{Context, Deadline, Group, InitGuard, RawHandle, prelude::*, run_detached},
};
use cann_sys::{HcclComm, HcclCommConfig};
use hccl_records::Library;

use super::{
    Comm, Config, Identity, Origin, RootInfo,
    handle::Owned,
    names::{Name, Request, Source},
    remedy::with_remedy,
    servers::{Servers, check_mesh_order},
    table_file, words,
};
use crate::{
    Device, Error, Launch, Result,
    bootstrap::{RootInfoMember, check_table},
    internal::{RankInfo, device_of_entry, device_of_launch, digest, table_of_launch},
    ranktable::RankTable,
    watch::Watch,
};

/// What HCCL calls a communicator from a rank table, unless the config names it.
const WORLD_NAME: &str = "hccl_world_group";

impl Comm {
    /// Joins the group of all the processes that a launcher started. It blocks until all have come,
    /// unless the job has a [rank table](Self::from_rank_table).
    ///
    /// The launchers are those of [`Launch`]. The job's rank table names the device, if it has one.
    /// Otherwise that is the local rank, or the only device that the process sees.
    ///
    /// # Errors
    /// - `InvalidInput`: no launcher started this process, its variables are wrong, the job needs a
    ///   secret, two ranks have one card, or a server's ranks are not consecutive.
    /// - `Timeout`: a rank did not come.
    /// - Those of [`from_root_info`](Self::from_root_info), or of
    ///   [`from_rank_table`](Self::from_rank_table) if the job has a table. Without a table, one
    ///   rank's failure is returned on all.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Config::new())
    }

    /// Like [`from_env`](Self::from_env), with options.
    pub fn from_env_with(config: &Config) -> Result<Self> {
        Self::init_by_launch(&Launch::from_env()?, None, config)
    }

    /// Like [`from_env_with`](Self::from_env_with), on a device of your choice.
    pub fn from_launch(launch: &Launch, device: Device, config: &Config) -> Result<Self> {
        Self::init_by_launch(launch, Some(device), config)
    }

    fn init_by_launch(launch: &Launch, device: Option<Device>, config: &Config) -> Result<Self> {
        let rank = launch.rank();
        let size = launch.size();
        let timeout = config.timeout()?;
        let _span = tracing::info_span!("launch", launcher = launch.launcher(), rank).entered();
        let join = || {
            config.to_c()?;
            let table = table_of_launch(launch, timeout)?;
            let device = device.map_or_else(|| device_of_launch(launch, table.as_ref()), Ok)?;
            if let Some(table) = table {
                let comm = Self::init_by_table(&table, rank, Some((launch, device)), config)?;
                comm.join_watch(Watch::after_launch(launch, &comm.state));
                return Ok(comm);
            }
            let make = || Ok(RootInfo::within(device, timeout)?.as_bytes().to_vec());
            let (root, contacts, session) = launch.broadcast_root_info(device, timeout, make)?;
            let joined = RootInfo::from_bytes(&root)
                .and_then(|root| Self::from_root_info(&root, rank, size, device, config));
            let comm = session.agree(joined, timeout)?;
            comm.join_watch(Watch::over_network(contacts, &comm.state));
            Ok(comm)
        };
        join().map_err(|error| config.name_timeout(error).on_rank(rank))
    }

    /// Joins the group of `size` ranks that have `root`. It blocks until all have come.
    ///
    /// # Errors
    /// - `InvalidInput`: `rank` is not below `size`, an option is out of range, `root` has already
    ///   formed a group, another thread joins on the same device, or the ranks on this server are
    ///   not consecutive, or on Atlas A2 its cards 8 to 15 do not come last.
    /// - `Timeout`: a rank did not come. The init keeps the device busy until HCCL gives up too.
    /// - `Unavailable`: a graph, stream or sub-group still holds a dropped communicator of this
    ///   name.
    /// - Any other kind: HCCL's init failed.
    ///
    /// # Examples
    /// ```
    /// use hccl::{Comm, Config, Device, RootInfo};
    ///
    /// let bytes = RootInfo::new(Device::new(0)?)?.as_bytes().to_vec();
    /// let join = move |rank: usize| {
    ///     let root = RootInfo::from_bytes(&bytes)?;
    ///     Comm::from_root_info(&root, rank, 2, Device::new(rank)?, &Config::new())
    /// };
    /// let peer = std::thread::spawn({
    ///     let join = join.clone();
    ///     move || join(1)
    /// });
    /// assert_eq!(join(0)?.size(), 2);
    /// assert_eq!(peer.join().unwrap()?.rank(), 1);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "HcclCommInitRootInfo", alias = "HcclCommInitRootInfoConfig")]
    pub fn from_root_info(
        root: &RootInfo,
        rank: usize,
        size: usize,
        device: Device,
        config: &Config,
    ) -> Result<Self> {
        let info = RankInfo::new(device, rank, size, config.timeout()?)?;
        let member = RootInfoMember::register(root, info);
        let root = root.clone();
        let config = config.clone();
        let init = move || Self::init_by_root_info(&root, info, &config, None);
        // The init keeps its own deadline. This wait ends early if another thread names the device.
        let never = Deadline::after(Duration::MAX);
        member
            .check()
            .and_then(|()| run_detached("from_root_info", never, || member.check(), init))
            .map_err(|error| error.on_rank(rank))
    }

    /// `guard` is the device's, if the caller already holds it.
    pub(crate) fn init_by_root_info(
        root: &RootInfo,
        info: RankInfo,
        config: &Config,
        guard: Option<InitGuard>,
    ) -> Result<Self> {
        let api = info.device.api();
        let root = root.clone();
        let rank = info.rank as u32;
        let size = info.size as u32;
        root.require_unspent()
            .map_err(|error| info.tag_error(error))?;
        let digest = digest(root.as_bytes());
        // HCCL takes its own name from the root info.
        let name = config
            .name
            .clone()
            .unwrap_or_else(|| format!("root info {digest:016x}"));
        let request = Request::new(name, Source::RootInfo { digest });
        let identity = Identity::of_first_group(digest, config, info.size);
        let what = "HcclCommInitRootInfoConfig";
        // SAFETY: the root info and the config are whole, and `comm` is valid for a write.
        let comm = Comm::init(
            info,
            what,
            config,
            request,
            guard,
            identity,
            move |c, comm| unsafe {
                call!(
                    api,
                    HcclCommInitRootInfoConfig(size, root.as_c(), rank, c, comm)
                )
            },
        )?;
        RootInfo::mark_spent(digest);
        Ok(comm)
    }

    /// Joins the group that `table` describes, on the card that it names for `rank`.
    ///
    /// It is no barrier: the mock waits for all ranks, but HCCL need not. There, a rank that never
    /// comes makes the first call time out.
    ///
    /// A device can have one such communicator at a time; make more with
    /// [`sub_group`](Self::sub_group). To form the group again, every rank first drops its old
    /// communicator, with the graphs and sub-groups that hold it. HCCL reads the table from a
    /// temporary file.
    ///
    /// # Errors
    /// - `InvalidInput`: the table has no such rank, puts two ranks on one card, or names a card
    ///   that this process does not see.
    /// - `Io`: the temporary file cannot be written.
    /// - Otherwise as for [`from_root_info`](Self::from_root_info).
    #[doc(
        alias = "HcclCommInitClusterInfo",
        alias = "HcclCommInitClusterInfoConfig"
    )]
    pub fn from_rank_table(table: &RankTable, rank: usize, config: &Config) -> Result<Self> {
        Self::init_by_table(table, rank, None, config)
    }

    /// Like [`from_rank_table`](Self::from_rank_table), once the file
    /// [is complete](RankTable::wait_for).
    pub fn from_rank_table_file(
        path: impl AsRef<Path>,
        rank: usize,
        config: &Config,
    ) -> Result<Self> {
        Self::from_rank_table(&RankTable::wait_for(path, config.timeout()?)?, rank, config)
    }

    fn init_by_table(
        table: &RankTable,
        rank: usize,
        launched: Option<(&Launch, Device)>,
        config: &Config,
    ) -> Result<Self> {
        let (launch, device) = launched.unzip();
        let Some(entry) = table.rank(rank) else {
            let last = table.len() - 1;
            let message = format!("there is no rank {rank} in the table, which has 0 to {last}");
            return Err(Error::invalid(message));
        };
        check_table(table).map_err(|error| error.on_rank(rank))?;
        let device = device
            .map_or_else(|| device_of_entry(table, entry), Ok)
            .map_err(|error| error.on_rank(rank))?;
        let info = RankInfo::new(device, rank, table.len(), config.timeout()?)?;
        let text = table.for_hccl(rank, device)?;
        let cards = table.ranks().iter();
        check_mesh_order(device, cards.map(|it| (it.server_id(), it.physical_id().0)))
            .map_err(|error| error.on_rank(rank))?;
        let request = Request {
            name: config.name.as_deref().unwrap_or(WORLD_NAME).into(),
            source: Source::RankTable {
                digest: digest(text.as_bytes()),
            },
            neighbours: table
                .ranks()
                .iter()
                .filter(|other| other.server_id() == entry.server_id())
                .filter_map(|other| device_of_entry(table, other).ok())
                .collect(),
        };
        let (_file, path) = table_file::write(&text)
            .map_err(|error| Error::io("writing the rank table to $TMPDIR for HCCL", error))?;
        let api = device.api();
        let rank = rank as u32;
        // The job's key keeps the records of two runs with one table apart.
        let source = format!("{} {}", launch.map_or("", Launch::job), table.to_json());
        let identity = Identity::of_first_group(digest(source), config, info.size);
        let what = "HcclCommInitClusterInfoConfig";
        let joined = Comm::init(
            info,
            what,
            config,
            request,
            None,
            identity,
            move |c, comm| {
                // SAFETY: the path is a C string, the config is whole, and `comm` is valid for a
                // write.
                unsafe {
                    call!(
                        api,
                        HcclCommInitClusterInfoConfig(path.as_ptr(), rank, c, comm)
                    )
                }
            },
        );
        let mut comm = joined.map_err(|error| {
            error.with_hint(format!(
                "the table gives this rank card {} (a physical id), taken to be device {}",
                entry.physical_id(),
                device.logical_id()
            ))
        })?;
        if table.server_count().is_some_and(|count| count > 1) {
            comm.rules = comm.rules.on(Servers::Several);
            comm.rules.lacks_super_pods = entry.super_pod_id().is_none();
        }
        let pods = table.ranks().iter().filter_map(|it| it.super_pod_id());
        comm.sub_groups.super_pods = pods.map(Into::into).collect();
        Ok(comm)
    }

    /// Makes all ranks of a group in this process: rank `i` on `devices[i]`.
    ///
    /// Give each a thread, since on hardware a call may block until the other ranks make theirs.
    ///
    /// # Errors
    /// As for [`spawn`](crate::spawn()).
    ///
    /// # Examples
    /// ```
    /// let comms = hccl::Comm::from_devices(&hccl::Device::all()?, &hccl::Config::new())?;
    /// assert_eq!(comms[1].rank(), 1);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    #[doc(alias = "HcclCommInitAll")]
    pub fn from_devices(devices: &[Device], config: &Config) -> Result<Vec<Self>> {
        crate::spawn_with(devices, config, Ok)
    }
}

impl Identity {
    /// `source` is a digest of the root info or the rank table.
    fn of_first_group(source: u64, config: &Config, size: usize) -> Self {
        let name = config.name.as_deref().unwrap_or("world");
        let id = digest(format!("{source} {name}"));
        Self {
            origin: Origin::Ours,
            group: Group::new(Library::Hccl, id, name, size),
        }
    }
}

impl Comm {
    /// Runs the init call `what` on a thread of its own. A communicator that comes too late for the
    /// deadline is destroyed there.
    pub(super) fn init(
        info: RankInfo,
        what: &'static str,
        config: &Config,
        request: Request,
        guard: Option<InitGuard>,
        identity: Identity,
        call: impl FnOnce(&mut HcclCommConfig, &mut HcclComm) -> Result<()> + Send + 'static,
    ) -> Result<Comm> {
        let RankInfo {
            device,
            rank,
            size,
            timeout,
        } = info;
        let _span = tracing::info_span!("init", call = what, rank, size, ?device).entered();
        let init = || {
            let mut config = config.to_c()?;
            let guard = guard.map_or_else(|| InitGuard::acquire(device, timeout), Ok)?;
            let context = Context::for_compute(device)?;
            if let Origin::SubGroup { parent } = &identity.origin {
                // Looking for a context may just have shown that the parent's has failed.
                parent.check()?;
            }
            // The other members take a sub-group for made once the call succeeds, so nothing may
            // fail after it. A first group allocates last, as the 310P requires.
            let is_sub_group = matches!(identity.origin, Origin::SubGroup { .. });
            let scratch = is_sub_group
                .then(|| words::scratch(device, size))
                .transpose()?;
            let name = Name::claim(device, request, timeout)?;
            let made = context.clone().detached(what, timeout, move || {
                let mut raw = ptr::null_mut();
                call(&mut config, &mut raw)?;
                drop(guard);
                let scratch = scratch.map_or_else(|| words::scratch(device, size), Ok);
                Comm::assemble(
                    info,
                    RawHandle::new(raw),
                    identity,
                    Some(Owned { name, context }),
                    scratch,
                )
            });
            made.map_err(with_remedy)
        };
        let mut comm = init().map_err(|error| info.tag_error(config.name_timeout(error)))?;
        comm.own_timeout = config.timeout;
        Ok(comm)
    }
}
