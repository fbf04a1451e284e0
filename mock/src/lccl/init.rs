//! Making and destroying communicators.

use std::{
    collections::BTreeSet,
    env,
    ffi::{c_char, c_void},
    ptr, slice,
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{
    Joined, LcclCommunicator, MIB, blocks, flag,
    flags::Staging,
    internal, invalid, is_on,
    object::{self, ARGUMENTS_BYTES, LcalComm},
    peer_access,
};
use crate::{
    context::{self, Context},
    engine::{Comm, CommOptions, Rendezvous},
    entry::{Arg, Bind, In, Out},
    error::{Fail, Result},
    faults,
    memory::{Span, heap},
    os::ProcessId,
    platform::{Chip, Release},
    settings::settings,
};

pub(super) const MAX_RANKS: i32 = 128;
const DEFAULT_MB: i32 = 200;
const FLAGS_MB: u64 = 4;

type CommOut = *mut LcalCommPtr;

pub(super) fn install(api: &mut Api) {
    api.LcalCommInitRankLocal(|size, rank, comm| process(0, DEFAULT_MB, size, rank, comm, false));
    api.LcalCommInitRankWithDomain(|domain, size, rank, comm| {
        process(domain, DEFAULT_MB, size, rank, comm, false)
    });
    api.LcalCommInitRankWithCustDomainSize(process);
    api.LcalCommInitThread(|rank, size, uid: *const c_char, comm: CommOut| {
        let uid: In<c_char> = non_null(uid)?;
        let comm: Out<_> = non_null(comm)?;
        comm.put(thread(rank, size, &uid.text(), current_device())?)
    });
    api.LcalCommInitAll(all);
    api.LcclCommDestroy(destroy);
    api.LcalGetCommArgsHost(|comm, arguments: Out<*mut c_void>| {
        arguments.put(
            LcclCommunicator::get(comm)?
                .object
                .arguments
                .as_ptr()
                .cast_mut()
                .cast(),
        )
    });
    api.LcalGetCommArgsDev(|comm, arguments: Out<*mut c_void>| {
        let address = LcclCommunicator::get(comm)?.object.device_arguments;
        arguments.put(ptr::with_exposed_provenance_mut(address))
    });
    // The mock keeps no log.
    api.LcalPrintDFX2Log(|comm| LcclCommunicator::get(comm).map(drop));

    // LCCL's three broken calls.
    api.LcalCommInit(|_: i32, _: i32, comm: CommOut| {
        let comm: Out<_> = non_null(comm)?;
        comm.put(register(None, [0, u32::MAX, 0, u32::MAX, 0], false))
    });
    api.LcalGetUniqueId(|_: *mut LcalUniqueId, _: i32| {
        Err(internal(
            "LCCL writes the id over its own stack here; use LcalCommInitRankWithDomain",
        ))
    });
    // No id is ever valid, and LCCL takes an invalid one for domain 0.
    api.LcalCommInitRank(|_: LcalUniqueId, size, rank, comm| {
        process(0, DEFAULT_MB, size, rank, comm, false)
    });
}

/// The init calls answer a null pointer with another code than the collectives do.
fn non_null<C, A: Arg<C>>(pointer: C) -> Result<A> {
    A::from_c(pointer).ok_or_else(|| internal("an argument is null"))
}

fn current_device() -> Result<u32> {
    Context::current().map(|context| context.device)
}

/// Where and how a rank joins.
struct JoinRequest {
    /// Tells the group from all others on the host.
    key: String,
    name: String,
    megabytes: i32,
    auto_magic: bool,
    timeout: Duration,
}

fn process(
    domain: i32,
    megabytes: i32,
    size: i32,
    rank: i32,
    comm: CommOut,
    auto_magic: bool,
) -> Result {
    let comm: Out<_> = non_null(comm)?;
    if megabytes < DEFAULT_MB {
        return Err(internal(format!(
            "the buffer is {megabytes} MiB, below {DEFAULT_MB}"
        )));
    }
    let setting = env::var("LCAL_COMM_ID").unwrap_or_default();
    let (ip, base) = parse_address(&setting).unwrap_or(("127.0.0.1", 10067));
    if ip != "127.0.0.1" && rank > 0 {
        return Err(internal(format!(
            "LCAL_COMM_ID names {ip:?}, but LCCL takes only 127.0.0.1"
        )));
    }
    let start = JoinRequest {
        key: format!("port {}", base.wrapping_add(domain as u16)),
        name: format!("lccl_domain_{domain}"),
        megabytes,
        auto_magic,
        timeout: Duration::from_secs(1800),
    };
    let joined = join(&start, rank, size, current_device());
    comm.put(joined.map_err(|fail| match fail.code() {
        LCAL_ERROR_OUT_OF_MEMORY | LCAL_ERROR_PARA_CHECK_FAIL if loses_codes() => {
            internal(fail.message())
        }
        _ => fail,
    })?)
}

/// Before 9.0, the inits replace or ignore the codes of their steps.
fn loses_codes() -> bool {
    settings().release < Release::V9_0
}

/// Reads `LCAL_COMM_ID` as LCCL does. The address is not trimmed. The port is read as C++ streams
/// read a `uint16_t`: after any spaces and a sign, up to the first character that is no digit.
fn parse_address(text: &str) -> Option<(&str, u16)> {
    let (ip, port) = text.split_once(':')?;
    let port = port.trim_ascii_start();
    let unsigned = port.strip_prefix(['+', '-']).unwrap_or(port);
    let digits = unsigned.split(|c: char| !c.is_ascii_digit()).next()?;
    let number: u16 = digits.parse().ok()?;
    if port.starts_with('-') {
        Some((ip, number.wrapping_neg()))
    } else {
        Some((ip, number))
    }
}

fn thread(rank: i32, size: i32, uid: &str, device: Result<u32>) -> Result<LcalCommPtr> {
    static USED: Mutex<BTreeSet<(String, i32)>> = Mutex::new(BTreeSet::new());
    if rank >= size {
        return Err(internal(format!(
            "there is no rank {rank} in a group of {size}"
        )));
    }
    let device = if USED.lock().insert((uid.into(), rank)) {
        device
    } else {
        Err(internal(format!(
            "the uid {uid:?} was used before, and LCCL would find that group's stale entries"
        )))
    };
    let start = JoinRequest {
        // Not the pid, which repeats in other PID namespaces.
        key: format!("process {:x} {uid}", ProcessId::own()?.0),
        name: format!("lccl_{uid}"),
        megabytes: DEFAULT_MB,
        auto_magic: false,
        timeout: Duration::from_secs(600),
    };
    join(&start, rank, size, device).map_err(|fail| match fail.code() {
        // All ranks would wait ten minutes for the address of the buffer.
        LCAL_ERROR_OUT_OF_MEMORY if loses_codes() => Fail::new(LCAL_ERROR_TIMEOUT, fail.message()),
        _ => fail,
    })
}

fn all(size: u32, devices: *mut i32, comms: CommOut) -> Result {
    static GROUPS: AtomicU32 = AtomicU32::new(0);
    let devices: In<i32> = non_null(devices)?;
    let comms: Out<LcalCommPtr> = non_null(comms)?;
    if size > MAX_RANKS as u32 {
        return Err(invalid(format!("{size} ranks are more than {MAX_RANKS}")));
    }
    // SAFETY: both arrays hold `size` values.
    let (devices, comms) = unsafe {
        let comms = slice::from_raw_parts_mut(comms.as_ptr(), size as usize);
        (devices.array(size as usize), comms)
    };
    let uid = format!("uid{}", GROUPS.fetch_add(1, Relaxed) + 1);
    let inherited = faults::current();
    let be_rank = |rank, id| {
        faults::set_for_thread(inherited.clone());
        thread(rank, size as i32, &uid, context::device(id)).map(LcalCommPtr::expose_provenance)
    };
    let made: Vec<_> = thread::scope(|scope| {
        let start = |(rank, &id)| scope.spawn(move || be_rank(rank, id));
        let ranks: Vec<_> = (0..).zip(devices).map(start).collect();
        ranks.into_iter().map(|rank| rank.join()).collect()
    });
    for (comm, made) in comms.iter_mut().zip(made) {
        let made = made.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        *comm = ptr::with_exposed_provenance_mut(made?);
    }
    Ok(())
}

fn join(start: &JoinRequest, rank: i32, size: i32, device: Result<u32>) -> Result<LcalCommPtr> {
    static FIRST_AUTO_MAGIC: OnceLock<bool> = OnceLock::new();
    if !(0..size).contains(&rank) || size > MAX_RANKS {
        return Err(invalid(format!(
            "there is no rank {rank} in a group of {size}, or that is above {MAX_RANKS}"
        )));
    }
    let rank = rank as u32;
    let size = size as u32;
    let settings = settings();
    let pcie = size > 1 && faults::links_are_pcie();
    let flags = [
        (flag::ASCEND_910B2C, settings.soc == "Ascend910B2C"),
        (flag::A3, settings.chip == Chip::A3),
        (flag::DETERMINISTIC, is_on("LCCL_DETERMINISTIC")),
        (flag::PCIE, pcie),
        (flag::OVER_40_CORES, blocks::has_over_40_cores()),
    ];
    let flags = flags.iter().map(|&(flag, on)| flag * u32::from(on)).sum();
    let arguments = [rank, rank, size, size, flags];
    let mut memory = [0; 2];
    let options = device.and_then(|device| {
        if pcie && size > 2 {
            return Err(internal(format!(
                "{size} ranks are linked by PCIe, which allows 2"
            )));
        }
        allocate(device, start.megabytes, arguments, &mut memory)?;
        Ok(CommOptions {
            name: start.name.clone(),
            device,
            timeout: settings.timeout,
            stops_stream: true,
            on_ai_cpu: false,
            connect: None,
        })
    });
    let rendezvous = Rendezvous {
        name: &format!("lccl {}", start.key),
        root: None,
        timeout: settings.timeout.unwrap_or(start.timeout),
    };
    let comm = Comm::join(&rendezvous, rank, size, options).map_err(|fail| {
        free(memory);
        let code = match fail.code() {
            code @ ..0 => code,
            code if code == HcclResult::HCCL_E_TIMEOUT.0 as i32 => LCAL_ERROR_TIMEOUT,
            _ => LCAL_ERROR_INTERNAL,
        };
        Fail::new(code, fail.message())
    })?;
    let give_up = |fail: &Fail| {
        comm.fail(fail.clone());
        comm.leave();
        free(memory);
    };
    let unreachable_peer = peer_access::unreachable_peer(&comm).inspect_err(give_up)?;
    let buffer = Staging::buffer(memory[0], comm.options.device).inspect_err(give_up)?;
    let counter = start
        .auto_magic
        .then(|| Staging::counter(memory[1], size, comm.options.device))
        .flatten();
    let joined = Joined {
        unreachable_peer,
        comm,
        memory,
        staging: Staging::new(arguments, buffer, counter),
        has_wrong_kernels: *FIRST_AUTO_MAGIC.get_or_init(|| start.auto_magic) != start.auto_magic,
    };
    Ok(register(Some(joined), arguments, start.auto_magic))
}

fn allocate(device: u32, megabytes: i32, arguments: [u32; 5], memory: &mut [usize; 2]) -> Result {
    let code = LCAL_ERROR_OUT_OF_MEMORY;
    // LCCL counts the bytes in an `int`.
    let staging = i32::try_from((megabytes as u64 + FLAGS_MB) * MIB)
        .map_err(|_| Fail::new(code, format!("a buffer of {megabytes} MiB overflows")))?;
    let heap = heap()?;
    for (address, bytes) in memory.iter_mut().zip([staging as usize, ARGUMENTS_BYTES]) {
        let allocated = faults::inject_at_allocation(device, heap.used(device) + bytes)
            .and_then(|()| heap.reserve_private(device, bytes));
        *address = match allocated {
            Ok(allocated) => allocated.expose_provenance(),
            // The init goes on without its arguments, and succeeds.
            Err(_) if bytes == ARGUMENTS_BYTES && loses_codes() => return Ok(()),
            Err(fail) => return Err(Fail::new(code, fail.message())),
        };
    }
    let copy = Span::on_device(
        ptr::with_exposed_provenance(memory[1]),
        ARGUMENTS_BYTES,
        device,
    )?;
    // SAFETY: the span is mapped, and as large as the arguments.
    unsafe {
        copy.host.write_bytes(0, ARGUMENTS_BYTES);
        copy.host.cast::<[u32; 5]>().write_unaligned(arguments);
    }
    Ok(())
}

fn free(memory: [usize; 2]) {
    for address in memory.into_iter().filter(|&address| address != 0) {
        // It is gone already if its device was reset.
        let _ = heap().and_then(|heap| heap.free(ptr::with_exposed_provenance_mut(address), false));
    }
}

fn register(joined: Option<Joined>, arguments: [u32; 5], auto_magic: bool) -> LcalCommPtr {
    let memory = joined.as_ref().map_or([0; 2], |joined| joined.memory);
    object::insert(LcclCommunicator {
        joined,
        object: LcalComm::new(arguments, memory),
        auto_magic,
    })
}

fn destroy(handle: LcalCommPtr) -> Result {
    if handle.is_null() {
        return Err(Fail::new(LCAL_ERROR_NOT_INITIALIZED, "comm is null"));
    }
    let communicator = LcclCommunicator::get(handle)?;
    if object::remove(handle)
        && let Some(joined) = &communicator.joined
    {
        joined.comm.leave();
        free(joined.memory);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::parse_address;

    #[test]
    fn the_address_is_read_as_a_cxx_stream_reads_it() {
        for (text, read) in [
            ("127.0.0.1:2000", Some(("127.0.0.1", 2000))),
            ("127.0.0.1: +02000\r", Some(("127.0.0.1", 2000))),
            ("127.0.0.1:2000,2001", Some(("127.0.0.1", 2000))),
            ("127.0.0.1:-1", Some(("127.0.0.1", 65535))),
            (" localhost:2000", Some((" localhost", 2000))),
            ("127.0.0.1:65536", None),
            ("127.0.0.1:", None),
            ("[::1]:2000", None),
            ("2000", None),
        ] {
            assert_eq!(parse_address(text), read, "{text:?}");
        }
    }
}
