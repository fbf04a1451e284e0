//! The meeting at which rank 0 hands a few bytes to every other rank.
//!
//! Meetings are not numbered, since a call that fails on one rank alone would put its count out of
//! step. A meeting takes one waiting call of each rank, and ends alike for all.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Launch, Venue};
use crate::{
    Error, ErrorKind, Result,
    net::{self, Channel, Listener, Protocol},
};
use acl::internal::{Deadline, prelude::*};

const PROTOCOL: Protocol = Protocol {
    name: "rendezvous",
    version: 2,
    max_message: 1 << 20,
};

/// How long past its deadline a rank waits for rank 0's account of who is missing.
const GRACE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
struct Arrival {
    job: String,
    purpose: String,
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

impl Cause {
    fn reported_by(self, rank: usize, message: &str) -> Error {
        let kind = match self {
            Self::Timeout => ErrorKind::Timeout,
            Self::Misconfigured => ErrorKind::InvalidInput,
            Self::Other => ErrorKind::Disconnected,
        };
        Error::new(kind, format!("rank {rank} reports: {message}"))
    }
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

/// A meeting that every rank has come to.
#[derive(Debug)]
pub(crate) struct Meeting {
    /// What rank 0 made.
    pub(crate) bytes: Vec<u8>,
    rank: usize,
    /// Rank 0's to the others in rank order, or another rank's to rank 0.
    channels: Vec<Channel>,
}

impl Meeting {
    /// Fails unless what the ranks met for has succeeded on all. Otherwise a rank that tried again
    /// would join the others' next group. A rank that has failed waits for nobody.
    pub(crate) fn conclude<T>(mut self, outcome: Result<T>, timeout: Duration) -> Result<T> {
        let tell = |channels: &[Channel], error: Option<&Error>| {
            let reply = error.map_or(Reply::Bytes(Vec::new()), Reply::failed);
            channels.iter().for_each(|channel| reply.send(channel));
        };
        let value = outcome.inspect_err(|error| tell(&self.channels, Some(error)))?;
        if self.rank != 0 {
            tell(&self.channels, None);
            let deadline = Deadline::after(timeout.saturating_add(GRACE));
            return hear_outcome(&mut self.channels[0], 0, deadline).map(|()| value);
        }
        let deadline = Deadline::after(timeout);
        let verdict = ((1..).zip(&mut self.channels))
            .try_for_each(|(rank, channel)| hear_outcome(channel, rank, deadline));
        tell(&self.channels, verdict.as_ref().err());
        verdict.map(|()| value)
    }
}

fn hear_outcome(channel: &mut Channel, rank: usize, deadline: Deadline) -> Result<()> {
    match channel.recv(deadline) {
        Ok(Reply::Failed(cause, message)) => Err(cause.reported_by(rank, &message)),
        Ok(_) => Ok(()),
        Err(error) => Err(error.with_hint(format!(
            "that is rank {rank}, which has not said whether it joined the group"
        ))),
    }
}

/// Rank 0 calls `make` with every rank's `offer`, in rank order. All must give the same `purpose`.
pub(super) fn meet(
    launch: &Launch,
    purpose: &str,
    timeout: Duration,
    offer: Value,
    make: impl FnOnce(Vec<Value>) -> Result<Vec<u8>>,
) -> Result<Meeting> {
    let _span = tracing::info_span!("rendezvous", rank = launch.rank, purpose).entered();
    let deadline = Deadline::after(timeout);
    let outcome = match (launch.rank, launch.size) {
        (_, 1) => make(vec![offer]).map(|bytes| (bytes, Vec::new())),
        (0, _) => host(launch, purpose, deadline, offer, make),
        _ => visit(launch, purpose, deadline, &offer),
    };
    let (bytes, channels) = outcome.map_err(|error| error.on_rank(launch.rank))?;
    Ok(Meeting {
        bytes,
        rank: launch.rank,
        channels,
    })
}

fn host(
    launch: &Launch,
    purpose: &str,
    deadline: Deadline,
    offer: Value,
    make: impl FnOnce(Vec<Value>) -> Result<Vec<u8>>,
) -> Result<(Vec<u8>, Vec<Channel>)> {
    let mut guests = Vec::new();
    let outcome = gather(launch, purpose, deadline, &mut guests)
        .and_then(|offers| make([offer].into_iter().chain(offers.into_values()).collect()));
    let reply = match &outcome {
        Ok(bytes) => Reply::Bytes(bytes.clone()),
        Err(error) => Reply::failed(error),
    };
    guests.iter().for_each(|(_, guest)| reply.send(guest));
    // A rank's last call replaces any that it gave up.
    let by_rank = BTreeMap::from_iter(guests);
    Ok((outcome?, by_rank.into_values().collect()))
}

/// Waits for all other ranks. Whatever the outcome, `guests` holds those that wait for an answer,
/// with their ranks.
fn gather(
    launch: &Launch,
    purpose: &str,
    mut deadline: Deadline,
    guests: &mut Vec<(usize, Channel)>,
) -> Result<BTreeMap<usize, Value>> {
    let remedy = match launch.venue {
        Venue::Local(_) => "if two jobs share this host, give each its own HCCL_RS_JOB",
        _ => "give every rank another HCCL_RS_PORT",
    };
    let mut listener = Listener::bind(&launch.venue.to_bind(deadline)?, PROTOCOL, &launch.secret)
        .map_err(|error| error.with_hint(remedy))?;
    let mut seats = BTreeMap::new();
    let mut offers = BTreeMap::new();
    let mut stray = None;
    while seats.len() + 1 < launch.size {
        let (guest, arrival) = match listener.accept::<Arrival>(deadline) {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                return Err(absence(launch, &seats, &listener));
            }
            accepted => accepted?,
        };
        if arrival.job != launch.job {
            let theirs = &arrival.job;
            let ours = &launch.job;
            let why = format!("its address is held by the job {ours:?}, not by {theirs:?}");
            Reply::NotYet(why).send(&guest);
            continue;
        }
        let Arrival { rank, size, .. } = arrival;
        guests.push((rank, guest));
        if size != launch.size {
            return Err(Error::invalid(format!(
                "rank {rank} was started in a job of {size} ranks, and rank 0 in one of {}",
                launch.size
            )));
        }
        let earlier = seats.insert(rank, guests.len() - 1);
        if rank == 0
            || rank >= size
            || earlier.is_some_and(|seat| !guests[seat].1.socket().is_closed())
        {
            let message = format!("more than one process of the job claims to be rank {rank}");
            return Err(Error::invalid(message).with_hint(remedy));
        }
        deadline = deadline.min(Deadline::after(arrival.patience));
        offers.insert(rank, arrival.offer);
        if arrival.purpose != purpose {
            stray.get_or_insert((rank, arrival.purpose));
        }
    }
    // Only now, so that this meeting ends one call of every rank.
    if let Some((rank, theirs)) = stray {
        return Err(Error::invalid(format!(
            "rank {rank} came to the rendezvous for {theirs}, and rank 0 for {purpose}; every rank \
             must make its `from_env` calls in the same order"
        )));
    }
    match seats
        .iter()
        .find(|&(_, &seat)| guests[seat].1.socket().is_closed())
    {
        Some((rank, _)) => Err(Error::new(
            ErrorKind::Disconnected,
            format!("rank {rank} ended while it waited for the others"),
        )),
        None => Ok(offers),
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

fn visit(
    launch: &Launch,
    purpose: &str,
    deadline: Deadline,
    offer: &Value,
) -> Result<(Vec<u8>, Vec<Channel>)> {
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
            purpose: purpose.into(),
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
            Reply::Bytes(bytes) => return Ok((bytes, vec![channel])),
            Reply::NotYet(why) if deadline.pause(RETRY_PAUSE) => turned_away = Some(why),
            Reply::NotYet(why) => return Err(absent(&why)),
            Reply::Failed(cause, message) => return Err(cause.reported_by(0, &message)),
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
