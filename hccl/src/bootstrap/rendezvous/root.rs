//! Rank 0's side of the rendezvous.

use std::collections::BTreeMap;

use acl::internal::{Deadline, prelude::*};
use serde::{Serialize, de::DeserializeOwned};

use super::{JoinRequest, PROTOCOL, Reply, Round, Session, answer};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{WireError, address::RendezvousAddr},
    net::{Channel, Listener},
};

/// A rank that waits for rank 0's reply.
struct Client {
    channel: Channel,
    request: JoinRequest,
}

impl Client {
    fn has_gone(&self) -> bool {
        self.channel.socket().is_closed()
    }
}

struct Server<'a> {
    round: &'a Round<'a>,
    by_rank: BTreeMap<usize, Client>,
    /// The process whose request made the round fail. It is told the error too.
    rejected: Option<Client>,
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
    };
    let result = server
        .accept_all()
        .and_then(|()| server.take_values(own))
        .and_then(combine);
    let reply = match &result {
        Ok(result) => Reply::Done(result),
        Err(error) => Reply::Failed(WireError::new(error)),
    };
    for client in server.by_rank.values().chain(&server.rejected) {
        answer(&client.channel, &reply);
    }
    let clients = server.by_rank.into_values().map(|client| client.channel);
    Ok((result?, Session::Root(clients.collect())))
}

impl Server<'_> {
    fn accept_all(&mut self) -> Result<()> {
        let launch = self.round.launch;
        let mut deadline = self.round.deadline;
        let address = launch.address.bind_address(deadline)?;
        let mut listener = Listener::bind(&address, PROTOCOL, &launch.secret)
            .map_err(|error| error.with_hint(self.shared_address_remedy()))?;
        while self.by_rank.len() + 1 < launch.size {
            let (channel, request) = match listener.accept::<JoinRequest>(deadline) {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    return Err(self.missing_ranks_error(&listener));
                }
                accepted => accepted?,
            };
            if request.job != launch.job {
                let why = format!(
                    "its address is held by the job {:?}, not by {:?}",
                    launch.job, request.job
                );
                answer(&channel, &Reply::<()>::Retry(why));
                continue;
            }
            deadline = deadline.min(Deadline::after(request.timeout));
            let client = Client { channel, request };
            if let Err(error) = self.check_rank(&client.request) {
                self.rejected = Some(client);
                return Err(error);
            }
            self.by_rank.insert(client.request.rank, client);
        }
        Ok(())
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
            None => error.with_hint("see whether they started, and can reach that address"),
        }
    }
}
