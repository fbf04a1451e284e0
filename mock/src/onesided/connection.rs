//! The link from one rank to another.

use std::{
    io,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Instant,
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{
    Service,
    grant::{Grant, GrantWords},
    internal,
    window::{Descriptor, Window, Windows},
};
use crate::{
    error::{Fail, Result},
    hccl::runtime,
    health::hide_peer_failure,
    memory::{Peer, heap},
    os::{Pipe, ProcessId},
};

/// The calls that need both ranks. Both must be in the same one.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Connect,
    Prepare,
    ExchangeMemDesc,
    EnableMemAccess,
}

pub(super) struct Connection {
    pub(super) rank: u32,
    pub(super) peer: u32,
    pub(super) is_roce: bool,
    /// The peer's memory that is enabled.
    pub(super) windows: Mutex<Windows>,
    /// On HCCS, whether process ids must be swapped before the next descriptor is enabled.
    pub(super) needs_pid_exchange: AtomicBool,
    /// After one failed task, all fail.
    pub(super) failure: OnceLock<Fail>,
    pub(super) pipe: Pipe,
    heap: Arc<Peer>,
}

fn timed_out(message: String) -> Fail {
    Fail::hccl(HcclResult::HCCL_E_TIMEOUT, message)
}

fn exchange(
    pipe: &Pipe,
    [rank, peer]: [u32; 2],
    step: Step,
    ours: &[u8],
    by: Instant,
) -> Result<Vec<u8>> {
    let name = format!("{step:?}:");
    let theirs = pipe.exchange(&[name.as_bytes(), ours].concat(), rank < peer, by);
    let theirs = theirs.map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => {
            timed_out(format!("rank {peer} did not take part in {step:?}"))
        }
        _ => internal(format!(
            "rank {peer} died, gave up or destroyed its communicator"
        )),
    });
    let theirs = theirs.map_err(|cause| hide_peer_failure(by, cause))?;
    let other = || {
        let call = theirs
            .split(|&byte| byte == b':')
            .next()
            .unwrap_or_default();
        let call = call.escape_ascii();
        internal(format!(
            "rank {rank} is in {step:?}, but rank {peer} in {call}; both must call it"
        ))
    };
    Ok(theirs
        .strip_prefix(name.as_bytes())
        .ok_or_else(|| hide_peer_failure(by, other()))?
        .to_vec())
}

impl Connection {
    pub(super) fn open(service: &Service, peer: u32, deadline: Instant) -> Result<Arc<Self>> {
        let rank = service.rank;
        if service.lacks_super_device_ids && !service.is_roce(peer) {
            let message = format!(
                "{service} can never connect, since on A3 HCCL finds rank {peer} by its \
                 super_device_id; use a rank table of version 1.2 that has it"
            );
            return Err(hide_peer_failure(deadline, timed_out(message)));
        }
        let name = format!(
            "link/{:016x}/{}-{}",
            service.id,
            rank.min(peer),
            rank.max(peer)
        );
        let pipe = Pipe::connect(&name, rank < peer, deadline);
        let pipe = pipe.map_err(|error| runtime(Fail::os("reach another rank", error)))?;
        let pipe = pipe.ok_or_else(|| {
            let message = format!(
                "rank {peer} of {service} did not connect; it needs the same name, the same \
                 cards, addresses and ports in its rank table, and the same HCCL_INTRA_ROCE_ENABLE"
            );
            hide_peer_failure(deadline, timed_out(message))
        })?;
        let ours = [
            heap().map_err(runtime)?.process.0,
            service.is_roce(peer).into(),
        ];
        let theirs = exchange(
            &pipe,
            [rank, peer],
            Step::Connect,
            bytemuck::bytes_of(&ours),
            deadline,
        )?;
        let [process, is_roce]: [u64; 2] = bytemuck::pod_read_unaligned(&theirs);
        if is_roce != ours[1] {
            let message = format!(
                "only one of ranks {rank} and {peer} would use RoCE; see HCCL_INTRA_ROCE_ENABLE"
            );
            return Err(hide_peer_failure(deadline, internal(message)));
        }
        Ok(Arc::new(Self {
            rank,
            peer,
            is_roce: service.is_roce(peer),
            windows: Mutex::default(),
            needs_pid_exchange: AtomicBool::new(false),
            failure: OnceLock::new(),
            pipe,
            heap: Peer::of(ProcessId(process)).map_err(runtime)?,
        }))
    }

    /// Exchanges descriptors without reading their bytes.
    pub(super) fn exchange(
        &self,
        step: Step,
        ours: &[HcclMemDesc],
        by: Instant,
    ) -> Result<Vec<HcclMemDesc>> {
        let bytes = |desc: &HcclMemDesc| -> [u8; 512] { bytemuck::cast(desc.desc) };
        let ours = Vec::from_iter(ours.iter().map(bytes));
        let theirs = exchange(
            &self.pipe,
            [self.rank, self.peer],
            step,
            ours.as_flattened(),
            by,
        )?;
        let desc = |&bytes: &[u8; 512]| HcclMemDesc {
            desc: bytemuck::cast(bytes),
        };
        Ok(theirs.as_chunks().0.iter().map(desc).collect())
    }

    /// Maps the peer's memory.
    pub(super) fn enable(&self, descriptor: &Descriptor, deadline: Instant) -> Result {
        let range = descriptor.range;
        let peer = self.peer;
        let map = |offset, bytes| loop {
            match self.heap.at(offset, bytes) {
                Ok(Some(start)) => return Ok(start),
                Ok(None) if self.pipe.is_open() && Instant::now() < deadline => {}
                Ok(None) => {
                    let cause = internal(format!("rank {peer} is dead or frozen"));
                    return Err(hide_peer_failure(deadline, cause));
                }
                Err(fail) => return Err(internal(fail.message())),
            }
        };
        let [memory, word] = descriptor.offsets;
        let window = Window {
            range,
            start: map(memory, range.bytes)?,
            grant: Grant {
                words: map(word, size_of::<GrantWords>())?.cast(),
                key: descriptor.key,
            },
        };
        self.windows
            .lock()
            .add(window)
            .map_err(|other| internal(format!("{range} overlap {other}, which are enabled")))
    }
}
