//! Making and destroying communicators.

use std::{
    collections::BTreeSet,
    ffi::c_char,
    ptr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{
    COMMUNICATORS, Communicator, config,
    dispatchers::{self, DispatcherContext},
    invalid, null, refresh_device, runtime,
    servers::{Layout, require_paired_cards},
    table::{RankTable, wrong_device},
    uniqueness::{self, ServerDevice},
    unsupported, variables,
};
use crate::{
    context,
    engine::{Comm, Rendezvous},
    entry::{Bind, In, Out, c_text},
    error::{Fail, Result},
    exit, faults,
    health::hide_peer_failure,
    onesided::Service,
    os::{self, ProcessId},
    platform::{Chip, Topology},
    settings::{settings, variable},
};

type Config = *const HcclCommConfig;

/// A root info is this, a format version, the process that made it, and a random number.
const ROOT_INFO_TAG: &str = "hccl-mock";

/// The numbers of those with which a rank of this process has joined a group.
static SPENT_ROOT_INFOS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub(super) fn install(api: &mut Api) {
    api.HcclGetRootInfo(root_info);
    api.HcclCommInitRootInfo(|size, root, rank, comm| {
        from_root_info(size, root, rank, ptr::null(), comm)
    });
    api.HcclCommInitRootInfoConfig(|size, root, rank, config: In<_>, comm| {
        from_root_info(size, root, rank, config.as_ptr(), comm)
    });
    api.HcclCommInitClusterInfo(|path, rank, comm| from_file(path, rank, ptr::null(), comm));
    api.HcclCommInitClusterInfoConfig(|path, rank, config: In<_>, comm| {
        from_file(path, rank, config.as_ptr(), comm)
    });
    api.HcclCommInitAll(init_all);
    api.HcclCreateSubCommConfig(split);
    api.HcclCommDestroy(destroy);
}

/// `cards` has each rank's physical id.
fn register(
    comm: Arc<Comm>,
    topology: Topology,
    cards: Vec<u32>,
    context: DispatcherContext,
) -> Result<HcclComm> {
    require_paired_cards(&topology, &cards).inspect_err(|_| comm.leave())?;
    let layout = Layout::of(&topology, cards, comm.rank);
    let uses_roce = |&peer: &usize| layout.uses_roce(&topology, comm.rank as usize, peer);
    comm.set_roce_peers((0..comm.size as usize).filter(uses_roce));
    let handle = COMMUNICATORS.insert(Arc::new(Communicator {
        layout,
        comm,
        topology,
        one_sided: Default::default(),
        has_exchanged: Default::default(),
        staging: Default::default(),
    }));
    let full = || Fail::hccl(HcclResult::HCCL_E_UNAVAIL, "too many communicators");
    Ok(context.give_to(handle.ok_or_else(full)?))
}

fn root_info(info: Out<HcclRootInfo>) -> Result {
    refresh_device()?;
    variables::check_root_address()?;
    let process = ProcessId::own().map_err(runtime)?;
    let number = os::random().map_err(runtime)?;
    // A bad timeout is reported by the init.
    let timeout = config::connect_timeout().unwrap_or_default();
    exit::start_listener(&format!("{number:016x}"), timeout).map_err(runtime)?;
    info.put(HcclRootInfo {
        internal: c_text(&format!(
            "{ROOT_INFO_TAG} {} {:x} {number:016x}",
            os::FORMAT,
            process.0
        )),
    })
}

/// The process that made a root info, and its random number.
fn read_root_info(info: &HcclRootInfo) -> Option<(ProcessId, String)> {
    let bytes = info.internal.map(|byte| byte.to_ne_bytes()[0]);
    let text = std::ffi::CStr::from_bytes_until_nul(&bytes)
        .ok()?
        .to_str()
        .ok()?;
    let (process, number) = text
        .strip_prefix(&format!("{ROOT_INFO_TAG} {} ", os::FORMAT))?
        .split_once(' ')?;
    Some((
        ProcessId(u64::from_str_radix(process, 16).ok()?),
        number.into(),
    ))
}

/// Joins a group. If anything is wrong with this rank, the others hear of it, except in hardware
/// mode.
fn join(
    name: &str,
    root: Option<ProcessId>,
    rank: u32,
    size: u32,
    server_device: Result<ServerDevice>,
    config: Config,
    label: String,
) -> Result<Arc<Comm>> {
    let timeout = config::connect_timeout();
    let options = timeout
        .clone()
        .and(server_device)
        .and_then(|server_device| {
            server_device.check_name(config::options(config, label, server_device.device)?)
        });
    let rendezvous = Rendezvous {
        name,
        root,
        timeout: timeout.unwrap_or(Duration::from_secs(1)),
    };
    Comm::join(&rendezvous, rank, size, options)
}

fn from_root_info(
    size: u32,
    root: In<HcclRootInfo>,
    rank: u32,
    config: Config,
    handle: Out<HcclComm>,
) -> Result {
    let unknown =
        || invalid("the root info did not come from HcclGetRootInfo of this version of the mock");
    let (root, number) = read_root_info(root.get()).ok_or_else(unknown)?;
    if SPENT_ROOT_INFOS.lock().contains(&number) {
        let message = "this root info has already formed a group, and its listener has ended; make \
                       a new one for each group";
        let deadline = Instant::now() + config::connect_timeout()?;
        let cause = Fail::hccl(HcclResult::HCCL_E_TIMEOUT, message);
        return Err(hide_peer_failure(deadline, cause));
    }
    let comm = join(
        &number,
        Some(root),
        rank,
        size,
        refresh_device()
            .and_then(|device| variables::check_member_address().map(|()| device))
            .map(ServerDevice::local),
        config,
        format!("group_{number}"),
    )?;
    exit::stop_listener(&number);
    SPENT_ROOT_INFOS.lock().insert(number);
    let cards = Vec::from_iter((0..size).map(|rank| comm.device_and_card(rank).1));
    uniqueness::check_cards(&cards).inspect_err(|_| comm.leave())?;
    let context = DispatcherContext::after_rendezvous(&comm);
    handle.put(register(comm, Topology::one_server(size), cards, context)?)
}

fn from_file(path: In<c_char>, rank: u32, config: Config, handle: Out<HcclComm>) -> Result {
    let table = RankTable::load(&path.text())?;
    let rank = table.own_rank(rank)?;
    let RankTable {
        ranks,
        text,
        super_pods,
        ..
    } = table;
    let server_device = refresh_device().and_then(|device| {
        let physical = settings().visible[device as usize];
        match ranks.get(rank as usize) {
            Some(&(_, listed)) if listed != physical => Err(wrong_device(rank, listed, device)),
            Some(&(server, _)) => ServerDevice { server, device }.check_no_table(),
            None => Ok(ServerDevice::local(device)),
        }
    });
    // Communicators of different names can form from one table at the same time.
    let label = config::options(config, "hccl_world_group".into(), 0).map(|options| options.name);
    let label = label.unwrap_or_else(|_| "hccl_world_group".into());
    let name = format!(
        "{} {label} {text}",
        variable("HCCL_RS_JOB").unwrap_or_default()
    );
    // HCCL takes it without waiting for the other ranks.
    let context = DispatcherContext::new(&label);
    let comm = join(
        &name,
        None,
        rank,
        ranks.len() as u32,
        server_device,
        config,
        label,
    )?;
    let servers = ranks.iter().map(|&(server, _)| server).collect();
    handle.put(uniqueness::claim_table(register(
        comm,
        Topology {
            servers,
            super_pods,
        },
        ranks.iter().map(|&(_, card)| card).collect(),
        context,
    )?))
}

fn init_all(size: u32, devices: In<i32>, handles: Out<HcclComm>) -> Result {
    refresh_device()?;
    // SAFETY: the array holds `size` ids.
    let ids = unsafe { devices.array(size as usize) };
    let devices = ids
        .iter()
        .map(|&id| context::device(id).map_err(runtime))
        .collect::<Result<Vec<_>>>()?;
    if size == 0 || (1..devices.len()).any(|index| devices[..index].contains(&devices[index])) {
        return Err(invalid(format!(
            "the devices are {devices:?}; name at least one, and each once"
        )));
    }
    variables::check_root_address()?;
    (0..size).try_for_each(faults::inject_at_init)?;
    let name = format!("group_{:016x}", os::random().map_err(runtime)?);
    let inherited = faults::current();
    let comms = thread::scope(|scope| {
        let start = |(rank, &device)| {
            let name = &name;
            let inherited = inherited.clone();
            scope.spawn(move || {
                faults::set_for_thread(inherited);
                join(
                    name,
                    None,
                    rank,
                    size,
                    Ok(ServerDevice::local(device)),
                    ptr::null(),
                    name.clone(),
                )
            })
        };
        let ranks: Vec<_> = (0..).zip(&devices).map(start).collect();
        let joined = ranks.into_iter().map(|rank| {
            rank.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        joined.collect::<Result<Vec<_>>>()
    })?;
    for (index, comm) in comms.into_iter().enumerate() {
        let handle = register(
            comm,
            Topology::one_server(size),
            Vec::from_iter(devices.iter().map(|&it| settings().visible[it as usize])),
            DispatcherContext::new(&name),
        )?;
        // SAFETY: the array has room for `size` handles.
        unsafe { handles.as_ptr().add(index).write(handle) };
    }
    Ok(())
}

fn split(
    parent: In<HcclComm>,
    size: u32,
    members: *mut u32,
    id: u64,
    rank: u32,
    config: *mut HcclCommConfig,
    handle: Out<HcclComm>,
) -> Result {
    if members.is_null() && id == u64::from(u32::MAX) {
        return Ok(());
    }
    let parent = Communicator::get(*parent.get())?;
    let device = refresh_device()?;
    let own = parent.comm.rank;
    let whole = parent.comm.size;
    if members.is_null() || config.is_null() {
        return Err(null(if config.is_null() {
            "config"
        } else {
            "rankIds"
        }));
    }
    if parent.comm.is_sub_group() {
        let fail = unsupported("a sub-communicator cannot be split again");
        return Err(match settings().chip {
            Chip::A950 => fail.into_hccl(HcclResult::HCCL_E_INTERNAL),
            _ => fail,
        });
    }
    if !(1..=whole).contains(&size) {
        return Err(invalid(format!(
            "a group of {whole} has no sub-group of {size}"
        )));
    }
    // SAFETY: the array holds `size` ranks.
    let members = unsafe { std::slice::from_raw_parts(members, size as usize) };
    let is_bad =
        |index: usize| members[index] >= whole || members[..index].contains(&members[index]);
    if (0..members.len()).any(is_bad) {
        return Err(invalid(format!(
            "the ranks {members:?} must differ, and be below {whole}"
        )));
    }
    if members.get(rank as usize) != Some(&own) {
        return Err(invalid(format!(
            "rank {own} is not at index {rank} of {members:?}"
        )));
    }
    parent.require_one_super_pod(members)?;
    faults::inject_for_rank(own)?;
    let options = config::options(
        config,
        format!("{}_sub_{id}", parent.comm.options.name),
        device,
    )?;
    if settings().chip == Chip::A950 {
        config::overwrite_as_950(config);
    }
    let server = parent.topology.servers[own as usize];
    let options = ServerDevice { server, device }.check_name(options)?;
    let servers = members
        .iter()
        .map(|&member| parent.topology.servers[member as usize])
        .collect();
    let pod = |&member: &u32| parent.topology.super_pods.get(member as usize).cloned();
    let super_pods = members.iter().filter_map(pod).collect();
    let context = DispatcherContext::new(&options.name);
    handle.put(register(
        parent.comm.split(id, members, rank, options)?,
        Topology {
            servers,
            super_pods,
        },
        Vec::from_iter(members.iter().map(|&it| parent.layout.cards[it as usize])),
        context,
    )?)
}

fn destroy(handle: HcclComm) -> Result {
    if handle.is_null() {
        return Ok(());
    }
    if let Some(link) = Service::link(handle) {
        link.destroy(handle)?;
        return dispatchers::release(handle);
    }
    let communicator = Communicator::get(handle)?;
    refresh_device()?;
    uniqueness::release(handle);
    COMMUNICATORS.remove(handle);
    communicator.comm.leave();
    dispatchers::release(handle)
}
