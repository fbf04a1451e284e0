//! The meeting at which rank 0 hands a few bytes to every other rank.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Launch, Venue};
use crate::{
    Error, ErrorKind, Result,
    net::{self, Channel, Deadline, Listener, Protocol},
};

const PROTOCOL: Protocol = Protocol {
    name: "rendezvous",
    version: 1,
    max_message: 1 << 20,
};

/// How long past its deadline a rank waits for rank 0's account of who is missing.
const GRACE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
struct Arrival {
    job: String,
    round: u64,
    rank: usize,
    size: usize,
    /// Rank 0 gives up when the first rank does, so that every rank learns who is missing.
    patience: Duration,
    offer: Value,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Bytes(Vec<u8>),
    /// The caller's own rank 0 may listen here later.
    NotYet(String),
    Failed(Cause, String),
}

/// The kinds of error that keep their meaning on another rank.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Cause {
    Timeout,
    Misconfigured,
    Other,
}

impl Reply {
    fn failed(error: &Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::Timeout => Cause::Timeout,
            ErrorKind::InvalidInput => Cause::Misconfigured,
            _ => Cause::Other,
        };
        Self::Failed(cause, error.to_string())
    }

    fn send(&self, channel: &Channel) {
        // A rank that has gone reports its own failure.
        if let Err(error) = channel.send(self, Deadline::after(GRACE)) {
            tracing::debug!(%error, "could not answer a rank");
        }
    }
}

/// Rank 0 calls `make` with every rank's `offer`, in rank order.
pub(super) fn meet(
    launch: &Launch,
    round: u64,
    timeout: Duration,
    offer: Value,
    make: impl FnOnce(Vec<Value>) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let _span = tracing::info_span!("rendezvous", rank = launch.rank, round).entered();
    let deadline = Deadline::after(timeout);
    let outcome = match (launch.rank, launch.size) {
        (_, 1) => make(vec![offer]),
        (0, _) => host(launch, round, deadline, offer, make),
        _ => visit(launch, round, deadline, &offer),
    };
    outcome.map_err(|error| error.on_rank(launch.rank))
}

fn host(
    launch: &Launch,
    round: u64,
    deadline: Deadline,
    offer: Value,
    make: impl FnOnce(Vec<Value>) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let mut guests = Vec::new();
    let outcome = gather(launch, round, deadline, &mut guests)
        .and_then(|offers| make([offer].into_iter().chain(offers.into_values()).collect()));
    let reply = match &outcome {
        Ok(bytes) => Reply::Bytes(bytes.clone()),
        Err(error) => Reply::failed(error),
    };
    guests.iter().for_each(|guest| reply.send(guest));
    outcome
}

/// Waits for all other ranks. Whatever the outcome, `guests` holds those that wait for an answer.
fn gather(
    launch: &Launch,
    round: u64,
    mut deadline: Deadline,
    guests: &mut Vec<Channel>,
) -> Result<BTreeMap<usize, Value>> {
    let remedy = match launch.venue {
        Venue::Local(_) => "if two jobs share this host, give each its own HCCL_RS_JOB",
        _ => "give every rank another HCCL_RS_PORT",
    };
    let mut listener = Listener::bind(&launch.venue.to_bind(deadline)?, PROTOCOL, &launch.secret)
        .map_err(|error| error.with_hint(remedy))?;
    let (mut seats, mut offers) = (BTreeMap::new(), BTreeMap::new());
    while seats.len() + 1 < launch.size {
        let (guest, arrival) = match listener.accept::<Arrival>(deadline) {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                return Err(absence(launch, &seats, &listener));
            }
            accepted => accepted?,
        };
        if let Some(reply) = turn_away(launch, round, &arrival) {
            reply.send(&guest);
            continue;
        }
        guests.push(guest);
        let Arrival { rank, size, .. } = arrival;
        if size != launch.size {
            return Err(Error::invalid(format!(
                "rank {rank} was started in a job of {size} ranks, and rank 0 in one of {}",
                launch.size
            )));
        }
        let earlier = seats.insert(rank, guests.len() - 1);
        if rank == 0
            || rank >= size
            || earlier.is_some_and(|seat| !guests[seat].socket().is_closed())
        {
            let message = format!("more than one process of the job claims to be rank {rank}");
            return Err(Error::invalid(message).with_hint(remedy));
        }
        deadline = deadline.min(Deadline::after(arrival.patience));
        offers.insert(rank, arrival.offer);
    }
    match seats
        .iter()
        .find(|&(_, &seat)| guests[seat].socket().is_closed())
    {
        Some((rank, _)) => Err(Error::new(
            ErrorKind::Disconnected,
            format!("rank {rank} ended while it waited for the others"),
        )),
        None => Ok(offers),
    }
}

/// The answer to a caller that belongs to another job or another round.
fn turn_away(launch: &Launch, round: u64, arrival: &Arrival) -> Option<Reply> {
    if arrival.job != launch.job {
        let (theirs, ours) = (&arrival.job, &launch.job);
        Some(Reply::NotYet(format!(
            "its address is held by the job {ours:?}, not by {theirs:?}"
        )))
    } else if arrival.round > round {
        Some(Reply::NotYet("it is still at an earlier rendezvous".into()))
    } else if arrival.round < round {
        let message = "rank 0 gave up on this rendezvous before this rank came";
        Some(Reply::Failed(Cause::Timeout, message.into()))
    } else {
        None
    }
}

fn absence(launch: &Launch, seats: &BTreeMap<usize, usize>, listener: &Listener) -> Error {
    let mut gaps = Vec::new();
    let mut next = 1;
    for present in seats.keys().copied().chain([launch.size]) {
        match present - next {
            0 => {}
            1 => gaps.push(next.to_string()),
            2 => gaps.push(format!("{next}, {}", next + 1)),
            _ => gaps.push(format!("{next} to {}", present - 1)),
        }
        next = present + 1;
    }
    let noun = if seats.len() + 2 == launch.size {
        "rank"
    } else {
        "ranks"
    };
    let message = format!(
        "{noun} {} of {} never came to the rendezvous at {}",
        gaps.join(", "),
        launch.size,
        listener.address()
    );
    let error = Error::new(ErrorKind::Timeout, message);
    match listener.last_refusal() {
        Some(refusal) => error.with_hint(refusal),
        None => error.with_hint("see whether they started, and can reach that address"),
    }
}

fn visit(launch: &Launch, round: u64, deadline: Deadline, offer: &Value) -> Result<Vec<u8>> {
    let addresses = launch.venue.resolve(deadline)?;
    let absent = |why: &dyn std::fmt::Display| {
        Error::new(
            ErrorKind::Timeout,
            format!("rank 0 never came to the rendezvous: {why}"),
        )
    };
    let mut turned_away = None;
    loop {
        // The greeting is made when it is sent, which may be long after the first attempt.
        let arrival = || Arrival {
            job: launch.job.clone(),
            round,
            rank: launch.rank,
            size: launch.size,
            patience: deadline.remaining(),
            offer: offer.clone(),
        };
        let mut channel = match net::connect(
            &addresses,
            PROTOCOL,
            &launch.secret,
            &Late(arrival),
            deadline,
        ) {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                return Err(absent(&turned_away.unwrap_or(error.to_string())));
            }
            connected => connected?,
        };
        let reply = channel.recv(Deadline::after(deadline.remaining() + GRACE));
        match reply.map_err(|error| error.with_hint("that is rank 0, at the rendezvous"))? {
            Reply::Bytes(bytes) => return Ok(bytes),
            Reply::NotYet(why) if deadline.pause(RETRY_PAUSE) => turned_away = Some(why),
            Reply::NotYet(why) => return Err(absent(&why)),
            Reply::Failed(cause, message) => {
                let kind = match cause {
                    Cause::Timeout => ErrorKind::Timeout,
                    Cause::Misconfigured => ErrorKind::InvalidInput,
                    Cause::Other => ErrorKind::Disconnected,
                };
                return Err(Error::new(kind, format!("rank 0 reports: {message}")));
            }
        }
    }
}

/// A value that is computed when it is serialised.
struct Late<F>(F);

impl<T: Serialize, F: Fn() -> T> Serialize for Late<F> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.0)().serialize(serializer)
    }
}
