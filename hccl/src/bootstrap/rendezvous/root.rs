//! Rank 0's side of the rendezvous.

use std::{collections::BTreeMap, time::Duration};

use acl::internal::{Deadline, prelude::*};
use serde::{Serialize, de::DeserializeOwned};

use super::{JoinRequest, PROTOCOL, Reply, Round, Session, answer};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{
        WireError,
        address::RendezvousAddr,
        attempt::{RestartCount, earlier_attempt},
    },
    net::{Channel, Listener},
};

/// How often rank 0 checks that torchrun has not replaced it.
const ATTEMPT_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long rank 0 waits for that of an earlier attempt to notice, and release the address.
const REBIND_TIMEOUT: Duration = Duration::from_secs(2);

/// A rank that waits for rank 0's reply.
struct Client {
    channel: Channel,
    request: JoinRequest,
}

impl Client {
    fn has_gone(&self) -> bool {
        self.channel.socket().is_closed()
    }

    fn refuse_as_older_than(&self, newer: RestartCount) {
        let error = earlier_attempt(format_args!("the job now has {newer}"));
        answer(&self.channel, &Reply::<()>::Failed(WireError::new(&error)));
    }
}

struct Server<'a> {
    round: &'a Round<'a>,
    by_rank: BTreeMap<usize, Client>,
    /// The process whose request made the round fail. It is told the error too.
    rejected: Option<Client>,
    /// By agent, the highest restart count that has been seen.
    newest: BTreeMap<usize, RestartCount>,
    /// Whether torchrun has replaced this process. The clients then wait for the new rank 0.
    is_replaced: bool,
}

/// Waits for all other ranks, and sends them the result of `combine`, or the error.
pub(super) fn serve<T: DeserializeOwned, R: Serialize>(
    round: &Round<'_>,
    own: T,
    combine: impl FnOnce(Vec<T>) -> Result<R>,
) -> Result<(R, Session)> {
    let mut server = Server {
        round,
        by_rank: BTreeMap::new(),
        rejected: None,
        newest: BTreeMap::from_iter(
            round
                .last_peers()
                .into_iter()
                .chain(round.restarts())
                .map(|it| (it.agent, it)),
        ),
        is_replaced: false,
    };
    let result = server
        .accept_all()
        .and_then(|()| server.take_values(own))
        .and_then(combine);
    let reply = match &result {
        Ok(result) => {
            round.set_last_peers(server.newest.values().copied());
            Reply::Done(result, round.restarts())
        }
        Err(_) if server.is_replaced => Reply::Retry("an earlier attempt held its address".into()),
        Err(error) => Reply::Failed(WireError::new(error)),
    };
    for client in server.by_rank.values().chain(&server.rejected) {
        answer(&client.channel, &reply);
    }
    let clients = server.by_rank.into_values().map(|client| client.channel);
    Ok((result?, Session::Root(clients.collect())))
}

impl Server<'_> {
    fn bind(&self) -> Result<Listener> {
        let Round {
            launch, deadline, ..
        } = *self.round;
        let address = launch.address.bind_address(deadline)?;
        let rebind_deadline = deadline.min(Deadline::after(REBIND_TIMEOUT));
        let may_be_released =
            || launch.attempt.is_some() && rebind_deadline.pause(ATTEMPT_POLL_INTERVAL);
        let mut listener = loop {
            match Listener::bind(&address, PROTOCOL, &launch.secret()) {
                Ok(listener) => break listener,
                Err(_) if may_be_released() => {}
                Err(error) => return Err(error.with_hint(self.shared_address_remedy())),
            }
        };
        if let Some(second) = launch.master_port.and_then(|port| address.with_port(port))
            && let Err(error) = listener.also_bind(&second)
        {
            tracing::debug!(%error, "not listening on MASTER_PORT");
        }
        Ok(listener)
    }

    fn accept_all(&mut self) -> Result<()> {
        let round = self.round;
        let mut deadline = round.deadline;
        let mut listener = self.bind()?;
        while self.by_rank.len() + 1 < round.launch.size {
            let next_poll = deadline.min(Deadline::after(ATTEMPT_POLL_INTERVAL));
            let client = match listener.accept(next_poll) {
                Ok((channel, request)) => Some(Client { channel, request }),
                Err(error) if error.kind() != ErrorKind::Timeout => return Err(error),
                Err(_) if deadline.passed() => return Err(self.missing_ranks_error(&listener)),
                Err(_) => None,
            };
            if let Err(error) = self.check_own_attempt(client.as_ref()) {
                self.is_replaced = true;
                self.rejected = client;
                return Err(error);
            }
            let Some(client) = client.filter(|client| self.admit(client)) else {
                continue;
            };
            deadline = deadline.min(Deadline::after(client.request.timeout));
            if let Err(error) = self.check_rank(&client.request) {
                self.rejected = Some(client);
                return Err(error);
            }
            self.by_rank.insert(client.request.rank, client);
        }
        Ok(())
    }

    /// Fails if torchrun has replaced this process, or a rank that it has already worked with.
    fn check_own_attempt(&self, client: Option<&Client>) -> Result<()> {
        self.round.check_attempt()?;
        let of_this_job = client.filter(|client| client.request.job == self.round.job);
        let Some(theirs) = of_this_job.and_then(|client| client.request.restarts) else {
            return Ok(());
        };
        let mut known = self
            .round
            .last_peers()
            .into_iter()
            .chain(self.round.restarts());
        if known.any(|known| theirs.supersedes(known)) {
            return Err(earlier_attempt(format_args!("the job now has {theirs}")));
        }
        Ok(())
    }

    /// Whether the client belongs to this job and attempt. If not, it is told why. Waiting clients
    /// that it shows to be of an earlier attempt are removed.
    fn admit(&mut self, client: &Client) -> bool {
        let request = &client.request;
        if request.job != self.round.job {
            let why = format!(
                "its address is held by the job {:?}, not by {:?}",
                self.round.job, request.job
            );
            answer(&client.channel, &Reply::<()>::Retry(why));
            return false;
        }
        let (Some(theirs), Some(ours)) = (request.restarts, self.round.restarts()) else {
            return true;
        };
        if request.root_restarts.is_some_and(|root| root != ours) {
            client.refuse_as_older_than(ours);
            return false;
        }
        let newest = self.newest.entry(theirs.agent).or_insert(theirs);
        if newest.supersedes(theirs) {
            client.refuse_as_older_than(*newest);
            return false;
        }
        if theirs.supersedes(*newest) {
            *newest = theirs;
            let is_older = |_: &usize, other: &mut Client| {
                other
                    .request
                    .restarts
                    .is_some_and(|other| theirs.supersedes(other))
            };
            for (_, older) in self.by_rank.extract_if(.., is_older) {
                older.refuse_as_older_than(theirs);
            }
        }
        true
    }

    fn check_rank(&self, request: &JoinRequest) -> Result<()> {
        let JoinRequest { rank, size, .. } = *request;
        let our_size = self.round.launch.size;
        if size != our_size {
            return Err(Error::invalid(format!(
                "rank {rank} was started in a job of {size} ranks, and rank 0 in one of {our_size}"
            )));
        }
        // A rank that gave up and calls again replaces its closed connection.
        let is_taken = self.by_rank.get(&rank).is_some_and(|it| !it.has_gone());
        if rank == 0 || rank >= size || is_taken {
            let message = format!("more than one process of the job claims to be rank {rank}");
            return Err(Error::invalid(message).with_hint(self.shared_address_remedy()));
        }
        Ok(())
    }

    /// The values of all ranks, in rank order. The purposes are compared only now, when all ranks
    /// have joined, so that a mismatch ends exactly one call of every rank.
    fn take_values<T: DeserializeOwned>(&mut self, own: T) -> Result<Vec<T>> {
        let ours = self.round.purpose;
        let mut requests = self.by_rank.values().map(|client| &client.request);
        if let Some(JoinRequest { rank, purpose, .. }) = requests.find(|it| it.purpose != ours) {
            return Err(Error::invalid(format!(
                "rank {rank} came to the rendezvous for {purpose}, and rank 0 for {ours}; every \
                 rank must make its `from_env` calls in the same order"
            )));
        }
        let mut values = vec![own];
        for (rank, client) in &mut self.by_rank {
            if client.has_gone() {
                let message = format!("rank {rank} ended while it waited for the others");
                return Err(Error::new(ErrorKind::Disconnected, message));
            }
            let value = serde_json::from_value(client.request.value.take()).map_err(|error| {
                let socket = client.channel.socket();
                socket.refuse(format!("sent a malformed message: {error}"))
            })?;
            values.push(value);
        }
        Ok(values)
    }

    /// What to do if another job may be using the same address.
    fn shared_address_remedy(&self) -> &'static str {
        match self.round.launch.address {
            RendezvousAddr::Local(_) => {
                "if two jobs share this host, give each its own HCCL_RS_JOB"
            }
            _ => "give every rank another HCCL_RS_PORT",
        }
    }

    fn missing_ranks_error(&self, listener: &Listener) -> Error {
        let size = self.round.launch.size;
        let mut gaps = Vec::new();
        let mut next = 1;
        for present in self.by_rank.keys().copied().chain([size]) {
            match present - next {
                0 => {}
                1 => gaps.push(next.to_string()),
                2 => gaps.push(format!("{next}, {}", next + 1)),
                _ => gaps.push(format!("{next} to {}", present - 1)),
            }
            next = present + 1;
        }
        let missing = size - 1 - self.by_rank.len();
        let noun = if missing == 1 { "rank" } else { "ranks" };
        let message = format!(
            "{noun} {} of {size} never came to the rendezvous at {}",
            gaps.join(", "),
            listener.address()
        );
        let error = Error::new(ErrorKind::Timeout, message);
        match listener.last_refusal() {
            Some(refusal) => error.with_hint(refusal),
            None => {
                let error = error.with_hint("see whether they started, and can reach that address");
                self.round.launch.address.with_port_hint(error)
            }
        }
    }
}
