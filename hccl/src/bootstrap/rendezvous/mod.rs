//! The rendezvous: every rank sends rank 0 a value, and gets back what rank 0 makes of all of them.
//!
//! ```text
//! rank N -> JoinRequest    its job, rank and value
//! rank 0 -> Reply          once all ranks have joined, or it has given up
//! rank N -> Outcome        of the step that used the reply, if `Session::agree` is called
//! rank 0 -> Outcome        of all ranks together
//! ```
//!
//! The rounds have no numbers, because a call that fails on one rank alone would put that rank's
//! count out of step. A round takes the call in which each rank is waiting, and has the same result
//! on all ranks.

mod client;
mod root;

use std::{collections::BTreeMap, time::Duration};

use acl::internal::{Deadline, prelude::*};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Launch, WireError, agree,
    attempt::{Attempt, RestartCount},
    wire_error::{Outcome, outcome_of},
};
use crate::{
    Error, Result,
    net::{Channel, Protocol},
};

const PROTOCOL: Protocol = Protocol {
    name: "rendezvous",
    version: 3,
    max_message: 1 << 20,
};

/// How long past its deadline a rank waits for rank 0 to say which ranks are missing.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct JoinRequest {
    job: String,
    purpose: String,
    rank: usize,
    size: usize,
    /// The rank's remaining time. Rank 0 gives up when the first rank does, so that every rank
    /// learns which ranks are missing.
    timeout: Duration,
    /// Under torchrun, the rank's own restart count.
    restarts: Option<RestartCount>,
    /// Under torchrun, the restart count of the rank 0 that this rank last completed a round with.
    root_restarts: Option<RestartCount>,
    /// Untyped, so that rank 0 can read the request of a rank that came for another purpose.
    value: Value,
}

#[derive(Serialize, Deserialize)]
enum Reply<R> {
    /// The result, and rank 0's restart count.
    Done(R, Option<RestartCount>),
    /// This rank 0 is not the client's, which may listen at the same address later.
    Retry(String),
    Failed(WireError),
}

/// One rank's part in one round.
struct Round<'a> {
    launch: &'a Launch,
    job: String,
    purpose: &'a str,
    deadline: Deadline,
}

/// By job and rank, the restart counts of the peers in this process's last successful round.
static LAST_PEERS: Mutex<BTreeMap<(String, usize), Vec<RestartCount>>> =
    Mutex::new(BTreeMap::new());

impl Round<'_> {
    fn restarts(&self) -> Option<RestartCount> {
        self.launch.attempt.as_ref().map(|attempt| attempt.restarts)
    }

    /// Fails if torchrun has replaced this process.
    fn check_attempt(&self) -> Result<()> {
        self.launch
            .attempt
            .as_ref()
            .map_or(Ok(()), Attempt::check_current)
    }

    fn last_peers(&self) -> Vec<RestartCount> {
        let key = (self.job.clone(), self.launch.rank);
        LAST_PEERS.lock().get(&key).cloned().unwrap_or_default()
    }

    fn set_last_peers(&self, peers: impl IntoIterator<Item = RestartCount>) {
        let key = (self.job.clone(), self.launch.rank);
        LAST_PEERS.lock().insert(key, peers.into_iter().collect());
    }
}

/// Runs one round. Rank 0 calls `combine` with every rank's `value`, in rank order, and all ranks
/// get its result. All must give the same `purpose`.
pub(super) fn exchange<T, R>(
    launch: &Launch,
    purpose: &str,
    timeout: Duration,
    value: T,
    combine: impl FnOnce(Vec<T>) -> Result<R>,
) -> Result<(R, Session)>
where
    T: Serialize + DeserializeOwned,
    R: Serialize + DeserializeOwned,
{
    let _span = tracing::info_span!("rendezvous", rank = launch.rank, purpose).entered();
    let run = || {
        if launch.size == 1 {
            return Ok((combine(vec![value])?, Session::Root(Vec::new())));
        }
        let deadline = Deadline::after(timeout);
        launch.check_secret()?;
        let round = Round {
            launch,
            job: launch.job_key(deadline)?,
            purpose,
            deadline,
        };
        round.check_attempt()?;
        match launch.rank {
            0 => root::serve(&round, value, combine),
            _ => client::join(&round, value),
        }
    };
    run().map_err(|error| error.on_rank(launch.rank))
}

/// The connections of a round that has succeeded.
#[derive(Debug)]
pub(crate) enum Session {
    /// Rank 0's connections to the others, in rank order.
    Root(Vec<Channel>),
    /// Another rank's connection to rank 0.
    Client(Channel),
}

impl Session {
    /// Fails unless the step that followed the round succeeded on all ranks. Otherwise a rank that
    /// tried again would join the others' next group. A rank that has failed does not wait for the
    /// others.
    pub(crate) fn agree<T>(self, ours: Result<T>, timeout: Duration) -> Result<T> {
        match self {
            Self::Client(mut root) => {
                let deadline = Deadline::after(timeout.saturating_add(GRACE));
                let own_step_failed = ours.is_err();
                let mut root_failed = false;
                let result = agree(&mut root, ours, deadline, |failure| {
                    root_failed = true;
                    reported_by(0, &failure)
                });
                if own_step_failed || root_failed {
                    return result;
                }
                result.map_err(|error| no_outcome_from(0, error))
            }
            Self::Root(mut clients) => {
                let deadline = Deadline::after(timeout);
                let result = ours.and_then(|value| {
                    for (rank, client) in (1..).zip(&mut clients) {
                        let outcome = client.recv::<Outcome>(deadline);
                        outcome
                            .map_err(|error| no_outcome_from(rank, error))?
                            .map_err(|failure| reported_by(rank, &failure))?;
                    }
                    Ok(value)
                });
                let outcome = outcome_of(&result);
                clients.iter().for_each(|client| answer(client, &outcome));
                result
            }
        }
    }
}

/// Sends rank 0's message to a client. A client that has gone reports its own failure.
fn answer(client: &Channel, message: &impl Serialize) {
    if let Err(error) = client.send(message, Deadline::after(GRACE)) {
        tracing::debug!(%error, "could not answer a rank");
    }
}

fn reported_by(rank: usize, failure: &WireError) -> Error {
    failure.to_error(format_args!("rank {rank} reports"))
}

fn no_outcome_from(rank: usize, error: Error) -> Error {
    error.with_hint(format!(
        "that is rank {rank}, which has not said whether it joined the group"
    ))
}
