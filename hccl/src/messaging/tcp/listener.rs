//! A server's listener, and the clients that it has begun to connect.
//!
//! A client stays with the listener from its greeting until it says that it is ready. So `accept`
//! can return at its deadline, the next call goes on from there, and a frozen client keeps out no
//! other.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use super::{
    acceptor::{Acceptor, CallAgain},
    mesh::Mesh,
    wire::PROTOCOL,
};
use crate::{
    Error, ErrorKind, Result, Secret,
    bootstrap::resolve,
    messaging::{Config, Endpoint},
    net::{self, Heartbeat},
};
use acl::internal::{Deadline, prelude::*};

const SERVER: usize = 0;
const CLIENT: usize = 1;
/// How long a client has to finish connecting before the next one is answered too.
const HEAD_START: Duration = Duration::from_millis(500);
/// The most clients that connect at the same time. More wait to be answered.
const MAX_CLIENTS: usize = 64;
/// How long one client, or the wait for a new one, holds up the rest.
const TIME_SLICE: Duration = Duration::from_millis(5);

/// A bound TCP address, at which endpoints are formed.
///
/// Callers without the secret are dropped, and never hold up the others.
#[derive(Debug)]
pub struct Listener {
    acceptor: Acceptor,
    address: SocketAddr,
    secret: Secret,
    /// Oldest first.
    clients: Vec<Client>,
}

#[derive(Debug)]
struct Client {
    mesh: Mesh,
    head_start: Deadline,
    /// When it counts as frozen. Until the link is made, the link's own timeout applies.
    expiry: Option<Deadline>,
}

impl Listener {
    /// Listens on exactly `address`. Port 0 takes a free one.
    ///
    /// # Errors
    /// `Unavailable` if the address is taken, and the resolver's or the system's error if it cannot
    /// be used.
    pub fn bind(address: impl ToSocketAddrs, secret: &Secret) -> Result<Self> {
        let listener = net::Listener::bind(&resolve(address)?[0].into(), PROTOCOL, secret)?;
        Ok(Self {
            address: listener.address().as_tcp().expect("it was bound to one"),
            acceptor: Acceptor::new(listener),
            secret: secret.clone(),
            clients: Vec::new(),
        })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits up to `timeout` for one [`Endpoint::connect`], and gives rank 0 of those two ranks.
    ///
    /// It can be called again for each client, also after a timeout: the next call goes on with a
    /// client that is halfway. One that freezes or gives up is skipped.
    ///
    /// # Errors
    /// `Timeout` if no client finishes connecting in time, and `InvalidInput` if `config` is out of
    /// range.
    pub fn accept(&mut self, config: &Config, timeout: Duration) -> Result<Endpoint> {
        let _span = tracing::info_span!("messaging", rank = SERVER, size = 2).entered();
        config.check()?;
        let accepted = self.accept_until(config, Deadline::after(timeout));
        accepted.map_err(|error| error.on_rank(SERVER))
    }

    /// Waits for a group to connect. `addresses` holds the listeners of all ranks, in rank order.
    ///
    /// # Errors
    /// `Timeout` if a rank does not come, `Refused` if one has another secret or version, and
    /// `InvalidInput` if the ranks disagree on the group.
    pub fn join(
        mut self,
        addresses: &[SocketAddr],
        rank: usize,
        config: &Config,
    ) -> Result<Endpoint> {
        let deadline = Deadline::after(config.timeout()?);
        let mesh = Mesh::new(rank, addresses.len(), config)?;
        let lower = Vec::from_iter(addresses[..rank].iter().map(|&at| vec![at.into()]));
        mesh.form(Some(&mut self.acceptor), &lower, &self.secret, deadline)
    }

    fn accept_until(&mut self, config: &Config, deadline: Deadline) -> Result<Endpoint> {
        let mut accept_timeout = None;
        let mut skipped = None;
        loop {
            if self.has_room() {
                match self.answer(config, deadline) {
                    Err(error) if error.kind() == ErrorKind::Timeout => {
                        accept_timeout = Some(error)
                    }
                    Err(error) => skipped = Some(skip_client(error)?),
                    Ok(()) => {}
                }
            }
            match self.take_ready(config, deadline) {
                Ok(Some(endpoint)) => return Ok(endpoint),
                Ok(None) => {}
                Err(error) => skipped = Some(skip_client(error)?),
            }
            if deadline.passed() {
                let error = accept_timeout.filter(|_| self.clients.is_empty());
                let error = error.unwrap_or_else(|| self.unfinished());
                return Err(match skipped {
                    Some(last) => error.with_hint(last),
                    None => error,
                });
            }
        }
    }

    fn has_room(&self) -> bool {
        let newest = self.clients.last();
        self.clients.len() < MAX_CLIENTS && newest.is_none_or(|client| client.head_start.passed())
    }

    /// Waits for a new client, and begins to connect it.
    fn answer(&mut self, config: &Config, mut deadline: Deadline) -> Result<()> {
        if !self.clients.is_empty() {
            deadline = deadline.min(Deadline::after(TIME_SLICE));
        }
        let mut mesh = Mesh::new(SERVER, 2, config)?;
        mesh.connect(Some(&mut self.acceptor), &[], &self.secret, deadline)?;
        mesh.start_link(CLIENT)?;
        self.clients.push(Client {
            mesh,
            head_start: Deadline::after(HEAD_START),
            expiry: None,
        });
        Ok(())
    }

    /// Removes the oldest client that is ready or has failed. It waits one time slice for the
    /// newest.
    fn take_ready(&mut self, config: &Config, deadline: Deadline) -> Result<Option<Endpoint>> {
        let count = self.clients.len();
        for (index, client) in self.clients.iter_mut().enumerate() {
            let slice = if index + 1 == count {
                TIME_SLICE
            } else {
                Duration::ZERO
            };
            let ready = client.wait(deadline.min(Deadline::after(slice)));
            if !matches!(ready, Ok(false)) {
                let client = self.clients.remove(index);
                return ready.and_then(|_| client.start_endpoint(config, deadline));
            }
        }
        Ok(None)
    }

    fn unfinished(&self) -> Error {
        let message = format!(
            "no client finished connecting to {} in time, and {} client(s) are halfway",
            self.address,
            self.clients.len()
        );
        Error::new(ErrorKind::Timeout, message)
    }
}

/// Returns `Ok` for the error of a client that has left or frozen, which `accept` survives.
fn skip_client(error: Error) -> Result<Error> {
    if !matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Timeout) {
        return Err(error);
    }
    tracing::debug!(%error, "skipped a client");
    Ok(error)
}

impl Client {
    /// Waits for the client to say that it is ready, and says whether it has.
    fn wait(&mut self, deadline: Deadline) -> Result<bool> {
        if !self.mesh.wait_link(CLIENT, deadline)? {
            return Ok(false);
        }
        let timeout = self.mesh.config().peer_timeout.max(3 * Heartbeat::INTERVAL);
        let expiry = *self.expiry.get_or_insert(Deadline::after(timeout));
        match self.mesh.channel(CLIENT).recv::<()>(deadline) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::Timeout && !expiry.passed() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Starts the endpoint of a client that is ready. `None` if the client must connect again.
    fn start_endpoint(mut self, config: &Config, deadline: Deadline) -> Result<Option<Endpoint>> {
        // An earlier `accept` may have told the client of other limits or pools.
        let again = (!self.mesh.config().connects_like(config)).then_some(CallAgain::OtherConfig);
        let channel = self.mesh.channel(CLIENT);
        if channel.socket().is_closed() {
            return Err(channel.socket().lost("it gave up before it was accepted"));
        }
        channel.send(&again, deadline)?;
        match again {
            Some(_) => Ok(None),
            None => self.mesh.into_endpoint(config).map(Some),
        }
    }
}
