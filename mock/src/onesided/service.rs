//! A communicator's one-sided state, and links: communicators that take only one-sided calls.

use std::{
    collections::BTreeMap,
    ffi::c_char,
    fmt,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{
    connection::Connection,
    global::Registration,
    topology::{self, needs_roce},
    window::{Exposure, Windows},
};
use crate::{
    context::Context,
    entry::{Bind, In, Out},
    error::{Fail, Result},
    faults::{self, Faults},
    handle::Handles,
    hccl::{
        Communicator, config,
        dispatchers::DispatcherContext,
        invalid, refresh_device, runtime,
        table::{RankTable, wrong_device},
        unsupported,
    },
    platform::Chip,
    settings::{as_hardware, settings},
    trace,
};

/// Stands for a wait without end.
const FOREVER: Duration = Duration::from_secs(1 << 30);

/// The communicators from `HcclCommInitClusterInfoMemConfig`.
static LINKS: Handles<Service> = Handles::new(10);

pub(crate) struct Service {
    pub(crate) name: String,
    /// The same on every rank.
    pub(crate) id: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// The logical id.
    pub(crate) device: u32,
    /// Whether the AI CPU expands a batch, not the host.
    pub(super) on_ai_cpu: bool,
    /// How long the device waits for a peer. `None` is for ever.
    pub(super) timeout: Option<Duration>,
    /// Only that of a [`link`](Self::link) counts. Any other has its communicator's.
    pub(crate) is_suspended: AtomicBool,
    pub(super) faults: Option<Arc<Faults>>,
    /// By rank, whether HCCS cannot reach it, so that RoCE is used.
    needs_roce: Vec<bool>,
    /// Whether it is a link on A3 whose table lacks a `super_device_id`.
    pub(super) lacks_super_device_ids: bool,
    pub(super) state: Mutex<ServiceState>,
}

#[derive(Default)]
pub(super) struct ServiceState {
    /// By handle.
    pub(super) bound: BTreeMap<usize, Arc<Registration>>,
    pub(super) is_prepared: bool,
    /// From `HcclRegisterMem`, by address, each with its count.
    pub(super) registered: BTreeMap<usize, (Exposure, usize)>,
    /// This rank's memory that batches may use.
    pub(super) windows: Windows,
    pub(super) connections: BTreeMap<u32, Arc<Connection>>,
}

pub(super) fn install(api: &mut Api) {
    api.HcclCommInitClusterInfoMemConfig(init);
}

fn init(table: In<c_char>, rank: u32, config: In<HcclCommConfig>, handle: Out<HcclComm>) -> Result {
    let device = refresh_device()?;
    faults::inject_at_init(rank)?;
    let options = config::options(config.as_ptr(), String::new(), device)?;
    let name = options.name;
    if name.is_empty() {
        return Err(invalid(
            "hcclCommName is empty; give both peers the same name",
        ));
    }
    if !(LINKS.filter(|link| link.name == name && link.device == device)).is_empty() {
        return Err(invalid(format!(
            "device {device} has a communicator {name:?} already"
        )));
    }
    let text = table.text();
    let table = RankTable::parse(text.as_bytes())?;
    let rank = table.own_rank(rank)?;
    let size = table.ranks.len();
    let physical = settings().visible[device as usize];
    match table.ranks.get(rank as usize) {
        Some(&(_, listed)) if listed == physical => {}
        Some(&(_, listed)) => return Err(wrong_device(rank, listed, device)),
        None => {
            return Err(invalid(format!(
                "there is no rank {rank} in a table of {size}"
            )));
        }
    }
    let servers = Vec::from_iter(table.ranks.iter().map(|&(server, _)| server));
    let entries = topology::entries(text.as_bytes(), size);
    let pods = Vec::from_iter(entries.iter().map(|entry| entry.super_pod));
    let needs_roce = needs_roce(rank, &servers, &pods);
    let service = Arc::new(Service {
        id: topology::link_id(&name, &entries, needs_roce.contains(&true)),
        name,
        rank,
        size: size as u32,
        device,
        on_ai_cpu: options.on_ai_cpu,
        timeout: options.timeout,
        is_suspended: AtomicBool::new(false),
        faults: faults::current(),
        needs_roce,
        lacks_super_device_ids: settings().chip == Chip::A3
            && entries.iter().any(|entry| entry.super_device_id.is_none()),
        state: Mutex::default(),
    });
    trace::linked(&service);
    let full = || Fail::hccl(HcclResult::HCCL_E_UNAVAIL, "too many communicators");
    let context = DispatcherContext::new(&service.name);
    handle.put(context.give_to(LINKS.insert(service).ok_or_else(full)?))
}

impl Service {
    /// The service behind `handle`, if that is a link.
    pub(crate) fn link(handle: HcclComm) -> Option<Arc<Self>> {
        LINKS.get(handle)
    }

    /// Every [`link`](Self::link).
    pub(crate) fn links() -> impl Iterator<Item = Arc<Self>> {
        LINKS.filter(|_| true).into_iter().map(|(_, link)| link)
    }

    /// The service of any communicator.
    pub(crate) fn get(handle: HcclComm) -> Result<Arc<Self>> {
        if let Some(link) = Self::link(handle) {
            return Ok(link);
        }
        let communicator = Communicator::get(handle)?;
        let comm = &communicator.comm;
        let new = || {
            Arc::new(Self {
                name: comm.options.name.clone(),
                id: comm.id,
                rank: comm.rank,
                size: comm.size,
                device: comm.options.device,
                on_ai_cpu: comm.options.on_ai_cpu,
                timeout: comm.options.timeout,
                is_suspended: AtomicBool::new(false),
                faults: comm.faults.clone(),
                needs_roce: needs_roce(comm.rank, &communicator.topology.servers, &[]),
                lacks_super_device_ids: false,
                state: Mutex::default(),
            })
        };
        Ok(communicator.one_sided.get_or_init(new).clone())
    }

    /// Destroys the [`link`](Self::link) behind `handle`.
    pub(crate) fn destroy(&self, handle: HcclComm) -> Result {
        refresh_device()?;
        if self.on_ai_cpu {
            // It launches a kernel in the thread's context.
            let health = Context::current().and_then(Context::health);
            health.and_then(|health| health.check()).map_err(runtime)?;
        }
        if let Some(bound) = self.state.lock().bound.values().next() {
            return Err(invalid(format!(
                "{} are still bound to {self}; call HcclCommUnbindMem first",
                bound.range
            )));
        }
        LINKS.remove(handle);
        Ok(())
    }

    /// HCCL sees only the failures that RDMA reports. In hardware mode, a lost peer is not one.
    pub(crate) fn async_error(&self) -> HcclResult {
        let is_seen =
            |cause: &Fail| !as_hardware() || cause.code() != ACL_ERROR_RT_SUSPECT_REMOTE_ERROR;
        let has_failed =
            |link: &Arc<Connection>| link.is_roce && link.failure.get().is_some_and(is_seen);
        if self.state.lock().connections.values().any(has_failed) {
            HcclResult::HCCL_E_REMOTE
        } else {
            HcclResult::HCCL_SUCCESS
        }
    }

    pub(super) fn is_roce(&self, peer: u32) -> bool {
        self.needs_roce[peer as usize]
    }

    /// Within an A2 server, HCCL does not fall back to RoCE for cards that have no HCCS.
    pub(super) fn require_path(&self, peer: u32) -> Result {
        if settings().chip == Chip::A2 && !self.is_roce(peer) && faults::links_are_pcie() {
            return Err(unsupported(format!(
                "ranks {} and {peer} are in one server, but are linked by PCIe (injected)",
                self.rank
            )));
        }
        Ok(())
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = u32> {
        (0..self.size).filter(|&peer| peer != self.rank)
    }

    pub(super) fn require_rank(&self, peer: u32) -> Result {
        if peer < self.size {
            Ok(())
        } else {
            Err(invalid(format!(
                "there is no rank {peer} in a group of {}",
                self.size
            )))
        }
    }

    pub(super) fn connection(&self, peer: u32) -> Option<Arc<Connection>> {
        self.state.lock().connections.get(&peer).cloned()
    }
}

/// The end of a wait of `seconds`, where 0 is the default and -1 is for ever.
pub(super) fn deadline(seconds: i32) -> Result<Instant> {
    let timeout = match seconds {
        ..-1 => return Err(invalid(format!("the timeout is {seconds}, below -1"))),
        -1 => FOREVER,
        0 => config::connect_timeout()?,
        _ => Duration::from_secs(seconds as u64),
    };
    Ok(Instant::now() + timeout.min(settings().timeout.unwrap_or(FOREVER)))
}

impl Drop for Service {
    fn drop(&mut self) {
        let connections = self.state.get_mut().connections.values();
        connections.for_each(|connection| connection.pipe.close());
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "communicator {:?}", self.name)
    }
}
