//! Memory that is registered for a whole device, bound to communicators, and exposed by a prepare.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    fmt, ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use cann_sys::*;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::{
    Service,
    connection::{Connection, Step},
    internal,
    service::deadline,
    window::{Descriptor, Exposure, MemoryRange},
};
use crate::{
    entry::{Bind, In, Out},
    error::{Fail, Result},
    exit::Running,
    faults,
    handle::Handles,
    hccl::{invalid, refresh_device, unsupported},
    health::hide_peer_failure,
    platform::{Chip, Release},
    settings::settings,
};

const FENCE_TIMEOUT: Duration = Duration::from_secs(2);

static REGISTRATIONS: Handles<Registration> = Handles::new(11);
/// The range and the handle of each, by [owner](registry_owner), type and address.
type Registry = BTreeMap<(Owner, bool, usize), (MemoryRange, usize)>;
static REGISTRY: Mutex<Registry> = Mutex::new(BTreeMap::new());

/// Whose registry a region is in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Process,
    Device(u32),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process => f.write_str("this process"),
            Self::Device(device) => write!(f, "device {device}"),
        }
    }
}

pub(super) struct Registration {
    pub(super) range: MemoryRange,
    owner: Owner,
    /// To how many communicators it is bound.
    bindings: AtomicUsize,
    /// It is set from the first prepare on.
    exposure: OnceCell<Exposure>,
}

pub(super) fn install(api: &mut Api) {
    api.HcclRegisterGlobalMem(register);
    api.HcclDeregisterGlobalMem(deregister);
    api.HcclCommBindMem(bind);
    api.HcclCommUnbindMem(unbind);
    api.HcclCommPrepare(prepare);
    api.HcclRemapRegistedMemory(remap);
}

/// The calling thread's device, if its chip has these calls.
fn device() -> Result<u32> {
    match settings().chip {
        Chip::A950 => Err(unsupported(
            "Ascend 950 has only HcclRegisterMem and its kin",
        )),
        _ => refresh_device(),
    }
}

/// CANN 8.5 has one registry for the process. Later releases have one for each device, and the
/// thread's current device picks it.
fn registry_owner() -> Result<Owner> {
    let device = device()?;
    Ok(match settings().release {
        Release::V8_5 => Owner::Process,
        _ => Owner::Device(device),
    })
}

/// CANN 8.5 opens all one-sided sockets on the device of the process's first prepare, for as long
/// as the process lives. So no peer reaches another device, and its prepare times out.
fn require_first_device(device: u32, deadline: Instant) -> Result {
    static FIRST: OnceCell<u32> = OnceCell::new();
    let first = *FIRST.get_or_init(|| device);
    if settings().release != Release::V8_5 || device == first {
        return Ok(());
    }
    let message = format!(
        "CANN 8.5.0 connects only the first device that a process prepares, which was {first}; \
         give device {device} a process of its own"
    );
    let cause = Fail::hccl(HcclResult::HCCL_E_TIMEOUT, message);
    Err(hide_peer_failure(deadline, cause))
}

/// Fails if `count` regions leave no room for one more.
fn require_room(count: impl FnOnce() -> usize, holder: impl fmt::Display) -> Result {
    let usual = (settings().release == Release::V8_5).then_some(256);
    match settings().regions.or(usual) {
        Some(limit) if count() >= limit as usize => Err(Fail::hccl(
            HcclResult::HCCL_E_UNAVAIL,
            format!("{holder} has reached the limit of {limit} regions"),
        )),
        _ => Ok(()),
    }
}

fn register(mem: In<HcclMem>, handle: Out<*mut c_void>) -> Result {
    let range = MemoryRange::of(mem.get());
    let owner = registry_owner()?;
    if range.address == 0 || range.bytes == 0 {
        return Err(invalid(format!("{range} are no region")));
    }
    let mut registry = REGISTRY.lock();
    let key = |address| (owner, range.is_host, address);
    let below = registry.range(key(0)..key(range.address.saturating_add(range.bytes)));
    match below.map(|(_, entry)| *entry).next_back() {
        Some((other, known)) if other == range => {
            return handle.put(ptr::without_provenance_mut(known));
        }
        Some((other, _)) if other.overlaps(range) => {
            return Err(invalid(format!("{range} overlap the registered {other}")));
        }
        _ => {}
    }
    let count = || {
        let all = (owner, false, 0)..=(owner, true, usize::MAX);
        registry.range(all).count()
    };
    require_room(count, owner)?;
    let registration = Registration {
        range,
        owner,
        bindings: AtomicUsize::new(0),
        exposure: OnceCell::new(),
    };
    let full = || Fail::hccl(HcclResult::HCCL_E_UNAVAIL, "too many regions");
    let new = REGISTRATIONS
        .insert(Arc::new(registration))
        .ok_or_else(full)?;
    registry.insert(key(range.address), (range, new.addr()));
    handle.put(new)
}

fn registration(handle: *mut c_void) -> Result<Arc<Registration>> {
    let owner = registry_owner()?;
    let found = REGISTRATIONS
        .get(handle)
        .filter(|found| found.owner == owner);
    found.ok_or_else(|| {
        invalid(format!(
            "{handle:p} is not registered with {owner}; note that one \
             deregistration undoes all registrations of a range"
        ))
    })
}

fn deregister(handle: *mut c_void) -> Result {
    let registration = registration(handle)?;
    let Registration {
        range,
        owner,
        ref bindings,
        ref exposure,
    } = *registration;
    if bindings.load(Relaxed) > 0 {
        return Err(invalid(format!(
            "{range} are still bound to a communicator; call HcclCommUnbindMem first"
        )));
    }
    if let Some(exposure) = exposure.get() {
        fence(exposure)?;
    }
    REGISTRY
        .lock()
        .remove(&(owner, range.is_host, range.address));
    REGISTRATIONS.remove(handle);
    Ok(())
}

/// Ends all writes by peers. Hardware does that at once; the mock has to wait for a copy to end.
fn fence(exposure: &Exposure) -> Result {
    exposure.grant.revoke();
    let start = Instant::now();
    while exposure.window.grant.has_writers() {
        if start.elapsed() >= FENCE_TIMEOUT {
            let message = format!(
                "a peer is frozen in the middle of a copy into {}, which the mock cannot \
                 interrupt; call again when that process has ended or gone on",
                exposure.window.range
            );
            return Err(Fail::hccl(HcclResult::HCCL_E_AGAIN, message));
        }
        thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

fn bind(comm: HcclComm, handle: In<c_void>) -> Result {
    let handle = handle.as_ptr().cast_mut();
    let service = Service::get(comm)?;
    let registration = registration(handle)?;
    let bound = &mut service.state.lock().bound;
    if bound.contains_key(&handle.addr()) {
        let range = registration.range;
        return Err(invalid(format!("{range} are bound to {service} already")));
    }
    require_room(|| bound.len(), &service)?;
    registration.bindings.fetch_add(1, Relaxed);
    bound.insert(handle.addr(), registration);
    Ok(())
}

fn unbind(comm: HcclComm, handle: In<c_void>) -> Result {
    let handle = handle.as_ptr().cast_mut();
    let service = Service::get(comm)?;
    let registration = registration(handle)?;
    if service.state.lock().bound.remove(&handle.addr()).is_none() {
        let range = registration.range;
        return Err(invalid(format!("{range} are not bound to {service}")));
    }
    registration.bindings.fetch_sub(1, Relaxed);
    Ok(())
}

fn prepare(comm: HcclComm, config: In<HcclPrepareConfig>, seconds: i32) -> Result {
    let service = Service::get(comm)?;
    let device = device()?;
    faults::inject_for_rank(service.rank)?;
    let _running = Running::prepare();
    let linking = deadline(seconds)?;
    if service.state.lock().is_prepared {
        return Ok(());
    }
    service
        .peers()
        .try_for_each(|peer| service.require_path(peer))?;
    require_first_device(device, linking)?;
    if config.get().topoType != HcclTopoType::HCCL_TOPO_FULLMESH {
        service.state.lock().is_prepared = true;
        return Ok(());
    }
    // In ascending order on every rank, so that no two pairs wait for each other.
    let connect = |peer| Connection::open(&service, peer, linking);
    let connections = service.peers().map(connect).collect::<Result<Vec<_>>>()?;
    let bound = Vec::from_iter(service.state.lock().bound.values().cloned());
    let mut exposures = Vec::new();
    for Registration {
        range, exposure, ..
    } in bound.iter().map(|bound| &**bound)
    {
        let exposure = exposure.get_or_try_init(|| Exposure::new(*range, service.device))?;
        if connections.iter().any(|connection| !connection.is_roce) {
            exposure.require_aligned()?;
        }
        exposures.push(exposure);
    }
    let swapping = deadline(seconds)?;
    for connection in &connections {
        let reached = exposures
            .iter()
            .filter(|e| connection.is_roce || !e.window.range.is_host);
        let ours = Vec::from_iter(reached.map(|e| e.describe(service.rank, Descriptor::ANYONE)));
        for desc in connection.exchange(Step::Prepare, &ours, swapping)? {
            connection.enable(&Descriptor::decode(&desc)?, swapping)?;
        }
        // This empty exchange is a barrier: neither rank may return, and perhaps exit, before
        // the other has mapped its heap.
        connection.exchange(Step::Prepare, &[], swapping)?;
    }
    let mut state = service.state.lock();
    for Exposure { window, .. } in exposures {
        state.windows.add(*window).map_err(|other| {
            internal(format!("{} overlap the registered {other}", window.range))
        })?;
    }
    state
        .connections
        .extend(connections.into_iter().map(|link| (link.peer, link)));
    state.is_prepared = true;
    Ok(())
}

fn remap(comms: In<HcclComm>, mems: In<HcclMem>, comm_count: u64, mem_count: u64) -> Result {
    if comm_count == 0 || mem_count == 0 {
        return Err(invalid("it needs at least one communicator and one range"));
    }
    // SAFETY: the arrays hold that many entries.
    let (comms, mems) = unsafe {
        (
            comms.array(comm_count as usize),
            mems.array(mem_count as usize),
        )
    };
    for &comm in comms {
        let service = Service::get(comm)?;
        if !service.peers().any(|peer| service.is_roce(peer)) {
            continue;
        }
        let is_real =
            |range: &MemoryRange| !range.is_host && range.address != 0 && range.bytes != 0;
        for range in mems.iter().map(MemoryRange::of).filter(is_real) {
            let window = service
                .state
                .lock()
                .windows
                .holding(range.address, range.bytes);
            let window = window.filter(|window| window.grant.is_live());
            let window = window.ok_or_else(|| invalid(format!("{range} are not registered")))?;
            window.grant.set_faulted(false);
        }
    }
    Ok(())
}
