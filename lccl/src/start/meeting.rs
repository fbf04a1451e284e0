//! The ranks meet on the host before they call LCCL, whose init cannot be interrupted, waits for
//! ever on rank 0, and compares none of their settings.

use std::{process, sync::OnceLock, time::Duration};

use hccl::{Error, ErrorKind, HostGroup, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{init::Plan, port::Claim, random};
use crate::{
    Lccl, config,
    group::Place,
    handle::{Peers, Team, Tenure},
};

/// Lets the meeting's own deadline, whose error names who is missing, pass first.
const MARGIN: Duration = Duration::from_secs(5);

/// What a rank says of itself. A change needs a new version of [`HostGroup`]'s protocol.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// A pid alone repeats in other containers, and a random number alone after a fork.
    process: (u32, i64),
    device: String,
    card: Option<u32>,
    /// Names and values of what must be the same on all ranks.
    settings: Vec<(String, String)>,
    /// Rank 0's names the team, if the ranks are threads.
    team: i64,
}

impl Hello {
    fn new(plan: &Plan, place: Place) -> Result<Self> {
        static PROCESS: OnceLock<i64> = OnceLock::new();
        let (team, config) = (random()?, &plan.config);
        let settings = [
            ("the domain", format!("{:?}", config.domain)),
            ("the buffer size", format!("{} MiB", config.buffer_mb())),
            ("`with_graphs`", config.graphs.to_string()),
            ("LCCL_DETERMINISTIC", config::deterministic().to_string()),
            ("LCCL_PARALLEL", config::parallel().to_string()),
            ("LCAL_COMM_ID's port", config::base_port()?.to_string()),
        ];
        Ok(Self {
            process: (process::id(), *PROCESS.get_or_init(|| team)),
            device: place.device.logical_id().to_string(),
            card: place.device.physical_id().ok().map(|card| card.0),
            settings: settings.map(|(name, value)| (name.into(), value)).into(),
            team,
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
                    "ranks {a} and {b} share a process, but LCCL needs one for each rank or one for \
                     all; use HCCL"
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
    }
    Ok(threads && ranks.len() > 1)
}

/// A rank's failure, as its peers hear of it.
#[derive(Serialize, Deserialize)]
enum Failure {
    Unsupported(String),
    Unavailable(String),
    Other(String),
}

/// Gives every rank the values of all, or else a failure: its own, or that of the first that had one.
fn agree<T: Serialize + DeserializeOwned>(
    peers: &mut HostGroup,
    own: Result<T>,
    timeout: Duration,
) -> Result<Vec<T>> {
    let own = match own {
        Ok(value) => Ok::<T, Failure>(value),
        Err(error) => {
            let failure = match error.kind() {
                ErrorKind::Unsupported => Failure::Unsupported,
                ErrorKind::Unavailable => Failure::Unavailable,
                _ => Failure::Other,
            };
            // It is sent at once, and the answers do not matter.
            let _ = peers.all_gather(Err::<T, _>(failure(error.to_string())), Duration::ZERO);
            return Err(error);
        }
    };
    let heard = |(rank, outcome): (usize, Result<T, Failure>)| {
        outcome.map_err(|failure| {
            let (kind, cause) = match failure {
                Failure::Unsupported(cause) => (ErrorKind::Unsupported, cause),
                Failure::Unavailable(cause) => (ErrorKind::Unavailable, cause),
                Failure::Other(cause) => (ErrorKind::Disconnected, cause),
            };
            Error::new(kind, format!("rank {rank} could not start: {cause}"))
        })
    };
    (peers
        .all_gather(own, timeout)?
        .into_iter()
        .enumerate()
        .map(heard))
    .collect()
}

impl Plan {
    /// Meets the other ranks under `name`, and starts the group as suits where they are.
    pub(super) fn join(&self, place: Place, name: String) -> Result<Lccl> {
        let Place {
            rank,
            size,
            timeout,
            ..
        } = place;
        let join = || {
            let hello = Hello::new(self, place)?;
            let meet = move || {
                let mut peers = HostGroup::meet(&name, rank, size, timeout).map_err(with_remedy)?;
                Ok((peers.all_gather(hello, timeout)?, peers))
            };
            let patience = timeout.saturating_mul(2).saturating_add(MARGIN);
            let (ranks, mut peers) = (place.device).detached("meeting", patience, meet)?;
            if are_threads(&ranks)? {
                self.config.check_for_threads(size)?;
                return self.init_thread(place, Team::of(ranks[0].team));
            }
            let claim = (self.choose_kernels()).and_then(|()| {
                (rank == 0)
                    .then(|| Claim::new(self.config.domain))
                    .transpose()
            });
            let domain = |claim: &Option<Claim>| claim.as_ref().map_or(0, |claim| claim.domain);
            let offer = claim.as_ref().map(domain).map_err(Error::clone);
            let made = self.init_process(place, agree(&mut peers, offer, timeout)?[0]);
            drop(claim);
            agree(
                &mut peers,
                made.as_ref().map(drop).map_err(Error::clone),
                timeout,
            )?;
            let owned = made?;
            self.finish(
                place,
                owned.raw,
                Tenure::Process(owned, Peers::new(peers.into())),
            )
        };
        join().map_err(|error| place.blame(error))
    }
}

fn with_remedy(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Timeout => error.with_hint(
            "check that every rank has started on this host, with the same domain, user and network \
             namespace",
        ),
        ErrorKind::Unavailable => {
            error.with_hint("groups that start at once need their own `Config::with_domain`")
        }
        _ => error,
    }
}
