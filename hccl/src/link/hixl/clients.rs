//! A server's clients, by name.
//!
//! A client's name is part of its communicator's, which a device can have only once. So a name is
//! held from before the communicator is made until after it is destroyed.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use acl::internal::{Deadline, FirstError, prelude::*};
use parking_lot::{Condvar, Mutex};

use crate::{Error, ErrorKind, Result, net::Socket};

/// HIXL's own limit on the communicators of a device.
const MAX_CLIENTS: usize = 512;
/// The most callers that are connecting, or wait for one that is. Those that stall thus leave
/// communicators for other hosts, and threads for disconnects.
const MAX_WAITING: usize = 256;
const MAX_WAITING_OF_HOST: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Clients {
    by_name: Mutex<BTreeMap<String, Arc<Client>>>,
    released: Condvar,
    /// The host of each [`Waiting`].
    waiting: Mutex<Vec<Option<IpAddr>>>,
}

#[derive(Debug)]
pub(super) struct Client {
    pub(super) name: String,
    pub(super) socket: Socket,
    pub(super) is_linked: AtomicBool,
    /// Why another connection has asked for its link to end.
    pub(super) end: FirstError,
}

/// Holds a client's name until it is dropped.
pub(super) struct Claim<'a> {
    clients: &'a Clients,
    name: &'a str,
}

/// Counts a caller among those that wait, until it is dropped.
pub(super) struct Waiting<'a> {
    clients: &'a Clients,
    host: Option<IpAddr>,
}

fn ip_of(socket: &Socket) -> Option<IpAddr> {
    socket.peer().as_tcp().map(|address| address.ip())
}

impl Client {
    pub(super) fn new(name: String, socket: Socket) -> Arc<Self> {
        Arc::new(Self {
            name,
            socket,
            is_linked: AtomicBool::new(false),
            end: FirstError::default(),
        })
    }

    /// Ends its link, at the request of the connection `asker`. A name proves nothing, so that must
    /// at least come from the same host.
    fn end_for(&self, asker: &Socket, why: &str) -> Result<()> {
        if ip_of(asker) != ip_of(&self.socket) && !self.socket.is_closed() {
            let message = format!(
                "the peer at {} has the name {:?}, as the client at {} has; give each its own",
                asker.peer(),
                self.name,
                self.socket.peer()
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        self.end.set(&Error::intended(why));
        Ok(())
    }
}

impl Clients {
    pub(super) fn start_waiting(&self, caller: &Socket) -> Result<Waiting<'_>> {
        let host = ip_of(caller);
        let mut waiting = self.waiting.lock();
        let of_host = waiting.iter().filter(|it| **it == host).count();
        if waiting.len() >= MAX_WAITING || of_host >= MAX_WAITING_OF_HOST {
            let message = format!(
                "{} callers are still connecting, {of_host} of them from the host of {}; try again \
                 once they have connected or timed out",
                waiting.len(),
                caller.peer()
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        waiting.push(host);
        Ok(Waiting {
            clients: self,
            host,
        })
    }

    /// Takes the client's name. As in HIXL, that ends an earlier link under the name.
    pub(super) fn claim<'a>(
        &'a self,
        client: &'a Arc<Client>,
        deadline: Deadline,
    ) -> Result<Claim<'a>> {
        let name = &client.name;
        let mut by_name = self.by_name.lock();
        while let Some(earlier) = by_name.get(name) {
            earlier.end_for(&client.socket, "a new client took its name")?;
            if deadline.passed() {
                return Err(still_connecting(name));
            }
            self.released.wait_for(&mut by_name, deadline.remaining());
        }
        if by_name.len() >= MAX_CLIENTS {
            let message = format!("the server has {MAX_CLIENTS} clients, which is its limit");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        by_name.insert(name.clone(), client.clone());
        Ok(Claim {
            clients: self,
            name,
        })
    }

    /// Ends the link of `name`, if there is one, and waits until its communicator is destroyed.
    pub(super) fn disconnect(&self, name: &str, asker: &Socket, deadline: Deadline) -> Result<()> {
        let mut by_name = self.by_name.lock();
        let Some(client) = by_name.get(name).cloned() else {
            return Ok(());
        };
        client.end_for(asker, "it disconnected")?;
        let is_connecting = !client.is_linked.load(SeqCst);
        let waiting = is_connecting.then(|| self.start_waiting(asker));
        let _waiting = waiting.transpose()?;
        while by_name.get(name).is_some_and(|it| Arc::ptr_eq(it, &client)) {
            if deadline.passed() {
                return Err(still_connecting(name));
            }
            self.released.wait_for(&mut by_name, deadline.remaining());
        }
        Ok(())
    }

    pub(super) fn linked_names(&self) -> Vec<String> {
        let by_name = self.by_name.lock();
        let linked = by_name.values().filter(|it| it.is_linked.load(SeqCst));
        linked.map(|client| client.name.clone()).collect()
    }

    pub(super) fn wait_until_empty(&self, deadline: Deadline) {
        let has_any = |by_name: &mut BTreeMap<_, _>| !by_name.is_empty();
        let mut by_name = self.by_name.lock();
        self.released
            .wait_while_for(&mut by_name, has_any, deadline.remaining());
    }
}

fn still_connecting(name: &str) -> Error {
    let message = format!(
        "an earlier client named {name:?} is still connecting, and HCCL cannot interrupt that; try \
         again once it has timed out"
    );
    Error::new(ErrorKind::NotReady, message)
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut waiting = self.clients.waiting.lock();
        if let Some(index) = waiting.iter().position(|it| *it == self.host) {
            waiting.swap_remove(index);
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.clients.by_name.lock().remove(self.name);
        self.clients.released.notify_all();
    }
}
