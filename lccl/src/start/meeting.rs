//! The ranks meet on the host before they call LCCL, whose init cannot be interrupted, waits for
//! ever on rank 0, and compares none of their settings.

use std::{process, sync::OnceLock, time::Duration};

use hccl::{
    Device, Error, ErrorKind, Result,
    internal::{HostGroup, RankInfo},
};
use serde::{Deserialize, Serialize};

use super::{
    init::Plan,
    placement::{self, Placement},
    port::Claim,
    random,
    verdict::Ranks,
};
use crate::{
    Config, Lccl, config,
    counter::CallCounter,
    handle::{Ownership, Peers, ThreadGroup},
    identity::Identity,
    raw::RawComm,
    scratch::Scratch,
};
use acl::internal::prelude::*;

/// Lets the meeting's own deadline, whose error names who is missing, pass first.
const MARGIN: Duration = Duration::from_secs(5);

/// What a rank says of itself. A change needs a new version of [`HostGroup`]'s protocol.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// A pid alone repeats in other containers, and a random number alone after a fork.
    process: (u32, i64),
    device: String,
    card: Option<u32>,
    placement: Placement,
    /// Names and values of what must be the same on all ranks.
    settings: Vec<(String, String)>,
    /// A random number. Rank 0's becomes the id of the group, and of its `ThreadGroup` if it has
    /// one.
    group_id: i64,
}

impl Hello {
    fn new(plan: &Plan, info: RankInfo) -> Result<Self> {
        static PROCESS: OnceLock<i64> = OnceLock::new();
        let group_id = random()?;
        let config = &plan.config;
        let settings = [
            ("the domain", format!("{:?}", config.domain)),
            ("the buffer size", format!("{} MiB", config.buffer_mb())),
            ("`with_graphs`", config.graphs.to_string()),
            ("LCCL_DETERMINISTIC", config::deterministic().to_string()),
            ("LCCL_PARALLEL", config::parallel().to_string()),
            ("LCAL_COMM_ID's port", config::base_port()?.to_string()),
        ];
        Ok(Self {
            process: (process::id(), *PROCESS.get_or_init(|| group_id)),
            device: info.device.logical_id().to_string(),
            card: info.device.physical_id().ok().map(|card| card.0),
            placement: Placement::of(info.device)?,
            settings: settings.map(|(name, value)| (name.into(), value)).into(),
            group_id,
        })
    }
}

/// Whether the ranks are threads of one process. Every rank comes to the same verdict.
fn are_threads(ranks: &[Hello]) -> Result<bool> {
    let threads = ranks.iter().all(|rank| rank.process == ranks[0].process);
    for (b, second) in ranks.iter().enumerate() {
        let mut settings = ranks[0].settings.iter().zip(&second.settings);
        if let Some(((name, ours), (_, theirs))) = settings.find(|(ours, theirs)| ours != theirs) {
            return Err(Error::invalid(format!(
                "{name} is {ours} on rank 0, but {theirs} on rank {b}; it must be the same on all"
            )));
        }
        for (a, first) in ranks[..b].iter().enumerate() {
            let together = first.process == second.process;
            if first.card.is_some() && first.card == second.card
                || together && first.device == second.device
            {
                return Err(Error::invalid(format!(
                    "ranks {a} and {b} are both on device {}; give each its own",
                    first.device
                )));
            }
            if together && !threads {
                let message = format!(
                    "ranks {a} and {b} share a process, but LCCL needs one for each rank or one \
                     for all; use HCCL"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
    }
    placement::check(ranks.iter().map(|rank| &rank.placement))?;
    Ok(threads && ranks.len() > 1)
}

/// A rank that has done all that it can alone.
pub(super) struct Ready {
    plan: Plan,
    info: RankInfo,
    hello: Hello,
    scratch: Scratch,
}

impl Ready {
    pub(super) fn new(rank: usize, size: usize, device: Device, config: &Config) -> Result<Self> {
        let prepare = || {
            let plan = Plan::new(size, config)?;
            plan.check_memory(device)?;
            let info = plan.rank_info(rank, device);
            Ok(Self {
                hello: Hello::new(&plan, info)?,
                scratch: Scratch::new(info)?,
                plan,
                info,
            })
        };
        prepare().map_err(|error: Error| error.on_device(device.logical_id()))
    }

    fn start(self, name: String, identity: Identity) -> Result<Lccl> {
        let Self {
            plan,
            info,
            hello,
            scratch,
        } = self;
        let greet = move || {
            let mut ranks = meet(&name, info.rank, info.size, info.timeout)?;
            Ok((ranks.agree(Ok(hello))?, ranks))
        };
        let timeout = info.timeout.saturating_mul(2).saturating_add(MARGIN);
        let (hellos, mut ranks) = info.device.detached("meeting", timeout, greet)?;
        let id = hellos[0].group_id;
        let group = identity.into_group(id.cast_unsigned(), info.size);
        if are_threads(&hellos)? {
            plan.config.check_for_threads(info.size)?;
            let threads = ThreadGroup::with_id(id);
            let raw = ranks.agree_on_init(|| plan.init_thread(info, &threads))?;
            // SAFETY: the communicator is new, and `threads` keeps it.
            let counter = unsafe { start_counter(&mut ranks, raw, info, plan.config.graphs) }?;
            let ownership = Ownership::Thread(threads);
            return Ok(plan.finish(info, group, raw, ownership, scratch, counter));
        }
        let claim = plan.choose_kernels().and_then(|()| {
            (info.rank == 0)
                .then(|| Claim::new(plan.config.domain))
                .transpose()
        });
        let domain = |claim: &Option<Claim>| claim.as_ref().map_or(0, |claim| claim.domain);
        let domain = ranks.agree(claim.as_ref().map(domain).map_err(Error::clone))?[0];
        let owned = ranks.agree_on_init(|| plan.init_process(info, domain))?;
        let raw = owned.raw;
        // SAFETY: the communicator is new, and the `Lccl` keeps it.
        let counter = unsafe { start_counter(&mut ranks, raw, info, plan.config.graphs) }?;
        let ownership = Ownership::Process(owned, Peers::new(ranks.peers.into()));
        Ok(plan.finish(info, group, raw, ownership, scratch, counter))
    }
}

/// Starts the count of calls, which fails on all ranks if it fails on one.
///
/// # Safety
/// As [`CallCounter::start`].
unsafe fn start_counter(
    ranks: &mut Ranks,
    raw: RawComm,
    info: RankInfo,
    graphs: bool,
) -> Result<CallCounter> {
    // SAFETY: the caller vouches for the communicator.
    let counter = unsafe { CallCounter::start(raw, info, graphs) };
    ranks.agree(counter.as_ref().map(drop).map_err(Error::clone))?;
    counter
}

/// Meets the other ranks under `name`, and starts the group as suits where they are. A rank that is
/// not ready comes too, for up to `timeout`, to tell them why.
pub(super) fn join(
    name: String,
    identity: Identity,
    rank: usize,
    size: usize,
    timeout: Duration,
    ready: Result<Ready>,
) -> Result<Lccl> {
    match ready {
        Ok(ready) => {
            let info = ready.info;
            ready
                .start(name, identity)
                .map_err(|error| info.tag_error(error))
        }
        Err(error) => {
            let error = error.on_rank(rank);
            let ranks = meet(&name, rank, size, timeout).ok();
            let verdict =
                ranks.and_then(|mut ranks| ranks.agree::<Hello>(Err(error.clone())).err());
            Err(verdict.unwrap_or(error).on_rank(rank))
        }
    }
}

fn meet(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Ranks> {
    Ok(Ranks {
        peers: HostGroup::connect(name, rank, size, timeout).map_err(with_remedy)?,
        rank,
        size,
        timeout,
    })
}

fn with_remedy(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Timeout => error.with_hint(
            "check that every rank has started on this host, with the same domain, user and \
             network namespace",
        ),
        ErrorKind::Unavailable => {
            error.with_hint("groups that start at once need their own `Config::with_domain`")
        }
        _ => error,
    }
}
