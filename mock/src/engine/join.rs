//! Forming a group. Its ranks connect to one socket name, and the first to arrive shares the
//! memory.

use std::{
    sync::{Arc, atomic::Ordering::*},
    thread,
    time::{Duration, Instant},
};

use cann_sys::HcclResult;
use rustix::thread::sched_getaffinity;

use super::{
    Comm, CommOptions,
    call::name_ranks,
    region::{MAX_RANKS, REGION_ALIGN, Region},
};
use crate::{
    error::{Fail, Result},
    faults,
    health::hide_peer_failure,
    memory::heap,
    os::{self, FileServer, ProcessId, Reply},
    settings::{as_hardware, settings},
};

/// The size of a group's file. It is sparse, and leaves room for sub-groups.
pub(super) const FILE_BYTES: u64 = 1 << 44;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a failed group stays reachable, so that late ranks learn of the failure.
const FAILURE_RETENTION: Duration = Duration::from_secs(5);
/// How long a rank that finds a failure waits for the failed rank to try again.
const RETRY_WAIT: Duration = Duration::from_millis(250);

/// The arguments with which a rank joins a group.
pub(crate) struct Rendezvous<'a> {
    /// The same on all ranks, and on no rank of another group that is forming. Any length.
    pub(crate) name: &'a str,
    /// A process without which the group cannot form.
    pub(crate) root: Option<ProcessId>,
    pub(crate) timeout: Duration,
}

/// FNV-1a, which gives the same hash in every build, unlike the standard library's hasher.
pub(crate) fn digest(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

impl Comm {
    /// Waits for all `size` ranks. Failures have HCCL's codes.
    ///
    /// A rank that has already failed passes its failure as `options`, and the others fail with it.
    /// In hardware mode it does not contact them, so they go on waiting.
    pub(crate) fn join(
        rendezvous: &Rendezvous<'_>,
        rank: u32,
        size: u32,
        options: Result<CommOptions>,
    ) -> Result<Arc<Self>> {
        if !(1..=MAX_RANKS).contains(&size) {
            let message = format!("a group of {size} ranks; the mock takes 1 to {MAX_RANKS}");
            return Err(Fail::hccl(HcclResult::HCCL_E_PARA, message));
        }
        if rank >= size {
            return Err(Fail::hccl(
                HcclResult::HCCL_E_PARA,
                format!("there is no rank {rank} in a group of {size}"),
            ));
        }
        let options = options.and_then(|options| faults::inject_at_init(rank).map(|()| options));
        if let Err(own) = &options
            && as_hardware()
        {
            return Err(own.clone());
        }
        let deadline = Instant::now() + rendezvous.timeout;
        let registered = register_rank(rendezvous, rank, size, &options, deadline);
        let (region, file_server) = registered.map_err(|fail| match &options {
            Err(own) => own.clone(),
            // An error of the host's OS is reported at once, even in hardware mode.
            Ok(_) if fail.code() == HcclResult::HCCL_E_SYSCALL.0 as i32 => fail,
            Ok(_) => hide_peer_failure(deadline, fail),
        })?;
        let formed =
            options.and_then(|options| wait(&region, rendezvous, rank, deadline).map(|()| options));
        match formed {
            Ok(options) => {
                let cpus = region
                    .header()
                    .cpus
                    .iter()
                    .map(|cpus| cpus.load(Relaxed).count_ones());
                let processes =
                    (0..size).map(|rank| ProcessId(region.rank_state(rank).process.load(Relaxed)));
                let ranks_per_cpu = size.div_ceil(cpus.sum::<u32>().max(1));
                let processes = processes.collect();
                Ok(Self::new(region, rank, processes, ranks_per_cpu, options))
            }
            Err(fail) => {
                if let Some(file_server) = file_server.filter(|_| Instant::now() < deadline) {
                    let _ = thread::Builder::new()
                        .spawn(move || keep_serving_failure(&region, file_server));
                }
                Err(fail)
            }
        }
    }

    /// The logical id that `rank` passed to [`join`](Self::join), and the card behind it.
    pub(crate) fn device_and_card(&self, rank: u32) -> (u32, u32) {
        let state = self.region.rank_state(rank);
        (state.device.load(Relaxed), state.card.load(Relaxed))
    }
}

fn register_rank(
    rendezvous: &Rendezvous<'_>,
    rank: u32,
    size: u32,
    options: &Result<CommOptions>,
    deadline: Instant,
) -> Result<(Region, Option<FileServer>)> {
    let system = |fail: Fail| fail.into_hccl(HcclResult::HCCL_E_SYSCALL);
    let heap = heap()
        .and_then(|heap| heap.share().map(|()| heap))
        .map_err(system)?;
    let name = format!("group/{:016x}", digest(rendezvous.name.bytes()));
    // The first attempt is made however late it is, so that the error blames no other rank for it.
    loop {
        if let Some((region, file_server)) = open(&name, size).map_err(system)?
            && claim_rank(&region, heap.process, rank, options)?
        {
            return Ok((region, file_server));
        }
        if Instant::now() >= deadline {
            break;
        }
        thread::sleep(Duration::from_millis(1));
    }
    let message = format!(
        "the rank that came first did not answer within {:?}",
        rendezvous.timeout
    );
    Err(Fail::hccl(HcclResult::HCCL_E_TIMEOUT, message))
}

fn open(name: &str, size: u32) -> Result<Option<(Region, Option<FileServer>)>> {
    let (file, file_server) = match os::fetch(name, Duration::from_secs(1))? {
        Reply::File(file) => (Arc::new(file), None),
        Reply::NoAnswer => return Ok(None),
        Reply::Absent => {
            let file = Arc::new(os::memory_file("hccl-mock-group", FILE_BYTES)?);
            let Some(file_server) = FileServer::new(name, file.clone())? else {
                return Ok(None);
            };
            (file, Some(file_server))
        }
    };
    Ok(Some((
        Region::map(file, REGION_ALIGN as u64, size)?,
        file_server,
    )))
}

/// Returns `false` if the region belongs to an earlier group, which is about to release the name.
fn claim_rank(
    region: &Region,
    process: ProcessId,
    rank: u32,
    options: &Result<CommOptions>,
) -> Result<bool> {
    let header = region.header();
    let rank_state = region.rank_state(rank);
    let size = region.size;
    let agreed = header
        .size
        .compare_exchange(0, size, SeqCst, SeqCst)
        .err()
        .unwrap_or(size);
    if header.joined.load(SeqCst) >= agreed || header.abandoned.load(SeqCst) {
        return Ok(false);
    }
    if agreed != size {
        let message =
            format!("rank {rank} expects a group of {size}, but an earlier rank expects {agreed}");
        let agreed = Region::map(region.file.clone(), region.offset, agreed)?;
        return Err(agreed.fail(Fail::hccl(HcclResult::HCCL_E_PARA, message)));
    }
    let start = Instant::now();
    while region.check().is_err()
        && rank_state.process.load(SeqCst) == 0
        && start.elapsed() < RETRY_WAIT
    {
        thread::sleep(Duration::from_millis(5));
        if header.abandoned.load(SeqCst) {
            return Ok(false);
        }
    }
    if let Err(holder) = rank_state
        .process
        .compare_exchange(0, process.0, SeqCst, SeqCst)
    {
        if region.check().is_ok() && ProcessId(holder).is_alive() {
            let message = format!(
                "two ranks both claim to be rank {rank}; if they are of different jobs that share \
                 a rank table, give each job its own HCCL_RS_JOB"
            );
            return Err(region.fail(Fail::hccl(HcclResult::HCCL_E_PARA, message)));
        }
        region.fail(died(region, rank));
        header.abandoned.store(true, SeqCst);
        header.notifier.notify();
        return Ok(false);
    }
    rank_state.pid.store(std::process::id(), Relaxed);
    if let Ok(allowed) = sched_getaffinity(None) {
        for (index, word) in header.cpus.iter().enumerate() {
            let bits = (0..64).filter(|bit| allowed.is_set(64 * index + bit));
            word.fetch_or(bits.map(|bit| 1 << bit).sum(), Relaxed);
        }
    }
    if let Ok(CommOptions { device, .. }) = *options {
        rank_state.device.store(device, Relaxed);
        rank_state
            .card
            .store(settings().visible[device as usize], Relaxed);
    }
    if let Err(failure) = options {
        region.fail(
            failure
                .clone()
                .about(format_args!("rank {rank} failed to join")),
        );
    }
    if header.joined.fetch_add(1, SeqCst) + 1 == size {
        // A failing rank records its failure before it counts itself as arrived.
        header.formed.store(region.check().is_ok(), SeqCst);
        header.notifier.notify();
    }
    Ok(true)
}

fn died(region: &Region, rank: u32) -> Fail {
    let pid = region.rank_state(rank).pid.load(Relaxed);
    let message = format!("rank {rank} (process {pid}) died while the group was forming");
    Fail::hccl(HcclResult::HCCL_E_REMOTE, message)
}

fn wait(region: &Region, rendezvous: &Rendezvous<'_>, rank: u32, deadline: Instant) -> Result {
    let header = region.header();
    let size = region.size;
    let process = |rank| ProcessId(region.rank_state(rank).process.load(SeqCst));
    let formed = || header.formed.load(SeqCst);
    loop {
        let epoch = header.notifier.prepare_wait();
        // Once the group has formed, a failure comes from a faster rank's first operation.
        let failure = region.check();
        if formed() {
            return Ok(());
        }
        failure.map_err(|cause| hide_peer_failure(deadline, cause))?;
        header.notifier.sleep(
            epoch,
            POLL_INTERVAL.min(deadline.saturating_duration_since(Instant::now())),
        );
        // Each rank checks that the next rank to have arrived is still alive.
        let next = (1..size)
            .map(|step| (rank + step) % size)
            .find(|&next| process(next).0 != 0);
        let failure = if formed() {
            continue;
        } else if let Some(dead) = next.filter(|&next| !process(next).is_alive()) {
            died(region, dead)
        } else if rendezvous.root.is_some_and(|root| !root.is_alive()) {
            Fail::hccl(
                HcclResult::HCCL_E_REMOTE,
                "the process that made the root info has ended",
            )
        } else if Instant::now() >= deadline {
            let missing: Vec<_> = (0..size).filter(|&rank| process(rank).0 == 0).collect();
            let message = format!(
                "{} of {size} did not join within {:?}",
                name_ranks(&missing),
                rendezvous.timeout
            );
            Fail::hccl(HcclResult::HCCL_E_TIMEOUT, message)
        } else {
            continue;
        };
        if !formed() {
            region.fail(failure);
        }
    }
}

/// Keeps serving a failed group's file, so that late ranks fail at once and not at their timeout.
fn keep_serving_failure(region: &Region, file_server: FileServer) {
    let header = region.header();
    let start = Instant::now();
    loop {
        let epoch = header.notifier.prepare_wait();
        if header.joined.load(SeqCst) == region.size
            || header.abandoned.load(SeqCst)
            || start.elapsed() > FAILURE_RETENTION
        {
            return drop(file_server);
        }
        header.notifier.sleep(epoch, POLL_INTERVAL);
    }
}
