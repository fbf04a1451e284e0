//! The side of the rendezvous of every rank but 0.

use std::time::Duration;

use acl::internal::{Deadline, prelude::*};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{GRACE, JoinRequest, PROTOCOL, Reply, Round, Session, reported_by};
use crate::{
    Error, ErrorKind, Result,
    net::{self, Address, Backoff, Channel, ForeignPeer},
};

/// The longest attempt at one port, if there are two. A Service drops the packets for a port that
/// it does not forward, and another program on `MASTER_PORT` may never answer.
const PORT_TIMEOUT: Duration = Duration::from_secs(1);
/// `MASTER_PORT` is tried late and seldom, because PyTorch's store may hold it, and logs every
/// foreign connection.
const MASTER_PORT_DELAY: Duration = Duration::from_millis(250);
const MASTER_PORT_INTERVAL: Duration = Duration::from_secs(1);

/// Sends `value` to rank 0, and waits for its reply.
pub(super) fn join<R: DeserializeOwned>(
    round: &Round<'_>,
    value: impl Serialize,
) -> Result<(R, Session)> {
    let Round {
        launch, deadline, ..
    } = *round;
    let mut connector = Connector::new(round, value)?;
    let mut backoff = Backoff::default();
    // A rank 0 that sent this rank away explains more than a later failure to connect.
    let mut last_rejection = None;
    loop {
        if let Some(mut root) = connector.try_connect()? {
            let reply = root.recv(Deadline::after(deadline.remaining() + GRACE));
            match reply.map_err(|error| error.with_hint("that is rank 0, at the rendezvous"))? {
                Reply::Done(result, root_restarts) => {
                    round.check_attempt()?;
                    round.set_last_peers(root_restarts);
                    return Ok((result, Session::Client(root)));
                }
                Reply::Failed(failure) => return Err(reported_by(0, &failure)),
                Reply::Retry(why) => last_rejection = Some(why),
            }
        }
        if !backoff.pause(deadline) {
            break;
        }
        round.check_attempt()?;
    }
    let timed_out = |why| {
        let message = format!("rank 0 never came to the rendezvous: {why}");
        Error::new(ErrorKind::Timeout, message)
    };
    Err(match last_rejection {
        Some(why) => timed_out(why),
        None => launch
            .address
            .with_port_hint(timed_out(connector.failures())),
    })
}

/// One of rank 0's ports.
struct Port {
    addresses: Vec<Address>,
    last_failure: Option<String>,
}

/// Connects to rank 0 on the rendezvous's own port, or else on `MASTER_PORT`.
struct Connector<'a> {
    round: &'a Round<'a>,
    value: Value,
    own: Port,
    master: Option<Port>,
    master_due: Deadline,
}

impl<'a> Connector<'a> {
    fn new(round: &'a Round<'a>, value: impl Serialize) -> Result<Self> {
        let port = |addresses| Port {
            addresses,
            last_failure: None,
        };
        let addresses = round.launch.address.resolve(round.deadline)?;
        let on_port = |number| {
            addresses
                .iter()
                .filter_map(|it| it.with_port(number))
                .collect()
        };
        Ok(Self {
            round,
            value: serde_json::to_value(value).map_err(Error::other)?,
            master: round.launch.master_port.map(on_port).map(port),
            own: port(addresses),
            master_due: Deadline::after(MASTER_PORT_DELAY),
        })
    }

    /// Sends the request, if rank 0 can be reached now.
    fn try_connect(&mut self) -> Result<Option<Channel>> {
        let round = self.round;
        let Some(master) = &mut self.master else {
            return self.own.try_connect(round, &self.value, round.deadline);
        };
        let soon = || Deadline::after(PORT_TIMEOUT.min(round.deadline.remaining() / 2));
        let root = self.own.try_connect(round, &self.value, soon())?;
        if root.is_some() || !self.master_due.passed() {
            return Ok(root);
        }
        let root = master.try_connect(round, &self.value, soon());
        self.master_due = Deadline::after(MASTER_PORT_INTERVAL);
        match root {
            Err(error) if error.downcast_ref::<ForeignPeer>().is_some() => {
                master.last_failure = Some("another program holds MASTER_PORT".into());
                Ok(None)
            }
            root => root,
        }
    }

    fn failures(self) -> String {
        let ports = [self.own].into_iter().chain(self.master);
        Vec::from_iter(ports.filter_map(|port| port.last_failure)).join("; ")
    }
}

impl Port {
    fn try_connect(
        &mut self,
        round: &Round<'_>,
        value: &Value,
        deadline: Deadline,
    ) -> Result<Option<Channel>> {
        let request = || JoinRequest {
            job: round.job.clone(),
            purpose: round.purpose.into(),
            rank: round.launch.rank,
            size: round.launch.size,
            timeout: round.deadline.remaining(),
            restarts: round.restarts(),
            root_restarts: round.last_peers().pop(),
            value: value.clone(),
        };
        let secret = round.launch.secret();
        let root = net::try_connect(&self.addresses, PROTOCOL, &secret, request, deadline)?;
        Ok(root.map_err(|why| self.last_failure = Some(why)).ok())
    }
}
