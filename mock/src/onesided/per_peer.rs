//! The older calls, which register, exchange and enable memory for one peer at a time.

use std::{ffi::c_void, ptr, sync::atomic::Ordering::Relaxed};

use cann_sys::*;

use super::{
    Service,
    connection::{Connection, Step},
    internal, not_found,
    service::deadline,
    window::{Descriptor, Exposure, MemoryRange},
};
use crate::{
    entry::{Bind, In, Out},
    error::Result,
    hccl::{invalid, null},
};

pub(super) fn install(api: &mut Api) {
    api.HcclRegisterMem(register);
    api.HcclDeregisterMem(deregister);
    api.HcclExchangeMemDesc(exchange);
    api.HcclEnableMemAccess(enable);
    api.HcclDisableMemAccess(disable);
}

fn register(
    comm: HcclComm,
    peer: u32,
    kind: i32,
    address: In<c_void>,
    bytes: u64,
    desc: Out<HcclMemDesc>,
) -> Result {
    let service = Service::get(comm)?;
    if peer == service.rank {
        return Ok(());
    }
    let (is_host, limit) = match HcclMemType(kind as u32) {
        HcclMemType::HCCL_MEM_TYPE_DEVICE => (false, 64 << 30),
        HcclMemType::HCCL_MEM_TYPE_HOST => (true, 1 << 40),
        _ => {
            return Err(invalid(format!(
                "the type is {kind}, not 0 (device) or 1 (host)"
            )));
        }
    };
    if !(1..=limit).contains(&bytes) {
        return Err(invalid(format!(
            "the size is {bytes}, but must be 1 to {limit}"
        )));
    }
    service.require_rank(peer)?;
    service.require_path(peer)?;
    let range = MemoryRange {
        address: address.as_ptr().addr(),
        bytes: bytes as usize,
        is_host,
    };
    let state = &mut *service.state.lock();
    if let Some((exposure, count)) = state.registered.get_mut(&range.address)
        && exposure.window.range == range
    {
        *count += 1;
        return desc.put(exposure.describe(service.rank, peer));
    }
    let exposure = Exposure::new(range, service.device)?;
    if !service.is_roce(peer) {
        exposure.require_aligned()?;
    }
    state
        .windows
        .add(exposure.window)
        .map_err(|other| internal(format!("{range} overlap the registered {other}")))?;
    desc.put(exposure.describe(service.rank, peer))?;
    state.registered.insert(range.address, (exposure, 1));
    Ok(())
}

fn deregister(comm: HcclComm, desc: In<HcclMemDesc>) -> Result {
    let service = Service::get(comm)?;
    let state = &mut *service.state.lock();
    if state.registered.is_empty() {
        return Err(not_found(format!("{service} has no registered memory")));
    }
    let Descriptor { range, key, .. } = Descriptor::decode(desc.get())?;
    let found = state.registered.get_mut(&range.address);
    match found.filter(|(exposure, _)| exposure.window.grant.key == key) {
        Some((_, count @ 2..)) => *count -= 1,
        Some(_) => {
            state.windows.remove(range.address, key);
            state.registered.remove(&range.address);
        }
        None => {
            return Err(internal(format!(
                "{range} are not registered with {service}"
            )));
        }
    }
    Ok(())
}

fn exchange(
    comm: HcclComm,
    peer: u32,
    local: In<HcclMemDescs>,
    seconds: i32,
    remote: In<HcclMemDescs>,
    count: Out<u32>,
) -> Result {
    let service = Service::get(comm)?;
    let connecting = deadline(seconds)?;
    if peer == service.rank {
        return Ok(());
    }
    let local = local.get();
    let remote = remote.get();
    let ours = match local.arrayLength as usize {
        0 => &[],
        _ if local.array.is_null() => return Err(null("local->array")),
        // SAFETY: the array holds that many descriptors.
        len => unsafe { std::slice::from_raw_parts(local.array, len) },
    };
    let connection = match service.connection(peer) {
        Some(connection) => connection,
        None if peer >= service.size => return Err(not_found(format!("there is no rank {peer}"))),
        None if service.state.lock().registered.is_empty() => {
            return Err(not_found("call HcclRegisterMem or HcclCommPrepare first"));
        }
        None => Connection::open(&service, peer, connecting)?,
    };
    service
        .state
        .lock()
        .connections
        .insert(peer, connection.clone());
    let theirs = connection.exchange(Step::ExchangeMemDesc, ours, deadline(0)?)?;
    connection
        .needs_pid_exchange
        .fetch_or(!connection.is_roce && !ours.is_empty(), Relaxed);
    if theirs.len() > remote.arrayLength as usize || (remote.array.is_null() && !theirs.is_empty())
    {
        return Err(internal(format!(
            "rank {peer} sent {} descriptors, and HCCL would write them all into an array of {}",
            theirs.len(),
            remote.arrayLength
        )));
    }
    for (index, desc) in theirs.iter().enumerate() {
        let [_, target] = Descriptor::ranks(desc);
        if target != service.rank && target != Descriptor::ANYONE {
            return Err(internal(format!(
                "descriptor {index} from rank {peer} is for rank {target}, not {}",
                service.rank
            )));
        }
        // SAFETY: the array was checked above to have room.
        unsafe { remote.array.add(index).write(*desc) };
    }
    count.put(theirs.len() as u32)
}

fn owner(comm: HcclComm, desc: &HcclMemDesc) -> Result<(std::sync::Arc<Connection>, Descriptor)> {
    let service = Service::get(comm)?;
    let [owner, _] = Descriptor::ranks(desc);
    let connection = service.connection(owner).ok_or_else(|| {
        internal(format!(
            "there is no link to rank {owner}; call HcclExchangeMemDesc first"
        ))
    })?;
    Ok((connection, Descriptor::decode(desc)?))
}

fn enable(comm: HcclComm, desc: In<HcclMemDesc>, mem: Out<HcclMem>) -> Result {
    let (connection, descriptor) = owner(comm, desc.get())?;
    let deadline = deadline(0)?;
    if connection.needs_pid_exchange.swap(false, Relaxed) {
        connection.exchange(Step::EnableMemAccess, &[], deadline)?;
    }
    let range = descriptor.range;
    if range.is_host && !connection.is_roce {
        return Err(internal(format!("HCCS cannot reach a peer's {range}")));
    }
    connection.enable(&descriptor, deadline)?;
    mem.put(HcclMem {
        type_: HcclMemType(range.is_host.into()),
        addr: ptr::without_provenance_mut(range.address),
        size: range.bytes as u64,
    })
}

fn disable(comm: HcclComm, desc: In<HcclMemDesc>) -> Result {
    let (connection, Descriptor { range, key, .. }) = owner(comm, desc.get())?;
    if connection.windows.lock().remove(range.address, key) {
        Ok(())
    } else {
        Err(internal(format!("{range} are not enabled")))
    }
}
