//! The user's handle on a server.

use std::{
    fmt, future,
    net::{SocketAddr, ToSocketAddrs},
    sync::{Arc, OnceLock},
    time::Duration,
};

use acl::internal::{
    Deadline, FirstError,
    prelude::*,
    trace_hooks::{awaited, signal},
};
use parking_lot::Mutex;

use super::{
    clients::Clients,
    end::{CommName, End, Token, name_at},
    frame::{Dialect, Framing},
    message::{Addresses, CONNECT, Connect, Note},
    mooncake::Announcer,
    service::{Port, Service},
    table::Description,
};
use crate::{Error, ErrorKind, Result, Secret, link::LinkBuilder, net::Inbox};

/// Offers regions to HIXL's clients, from [`LinkBuilder::serve_hixl`].
///
/// Its threads link every client, in either dialect, and free a link when its client leaves. A
/// caller that sends junk or stalls is dropped, and harms no other. It starts no transfers: for
/// that, connect to the other end's server.
///
/// Dropping it closes it.
pub struct Server {
    address: SocketAddr,
    engine: Arc<Engine>,
    /// The engine's port, and then Mooncake's.
    services: Mutex<Vec<Service>>,
}

/// What a client sent with HIXL's `SendNotify`, or with [`Link::notify`](crate::link::Link::notify).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The sender, as in [`Server::clients`].
    pub client: String,
    /// The name that the client gave it, which may be empty.
    pub name: String,
    /// Its text.
    pub message: String,
}

/// What a server's threads share.
pub(super) struct Engine {
    pub(super) end: End,
    pub(super) name: String,
    pub(super) description: Description,
    /// What each client is told.
    pub(super) answer: Connect,
    pub(super) clients: Clients,
    /// It fails when the server starts to close.
    pub(super) inbox: Inbox<Unread>,
    /// Each unread notification holds a share of it.
    pub(super) unread: Arc<()>,
    /// How long the clients have to leave, once the server closes.
    pub(super) closing: OnceLock<Deadline>,
    /// The first link that ended while its client could still transfer.
    pub(super) unfenced: FirstError,
    pub(super) last_refusal: Mutex<Option<Error>>,
}

pub(super) struct Unread {
    pub(super) client: String,
    pub(super) comm_name: CommName,
    pub(super) note: Note,
    pub(super) _counted_in: [Arc<()>; 2],
}

impl Engine {
    pub(super) fn start_closing(&self, cause: Error) {
        self.inbox.fail(cause);
        self.closing
            .get_or_init(|| Deadline::after(self.end.options.peer_timeout));
    }
}

impl LinkBuilder {
    /// Serves the regions to HIXL's clients, on exactly `address`. Port 0 takes a free port.
    ///
    /// **Whoever connects can read and write the regions**, so `secret` must be [`Secret::waived`].
    /// The address is also the server's name, and HIXL's client must dial that very text.
    ///
    /// A client says how long connecting may take. That is capped at the builder's timeout if you
    /// have set one, and else at 30 s. A client is dropped after 120 s of silence, or the peer
    /// timeout if that is longer.
    ///
    /// # Errors
    /// - `InvalidInput`: an option, a region or the address is wrong, the address is `0.0.0.0` or
    ///   `::`, or `secret` is not waived.
    /// - `Unavailable`: the port is taken.
    /// - `Unsupported`: this release or chip has no one-sided transfer.
    #[doc(alias = "listen_hixl")]
    pub fn serve_hixl(&self, address: impl ToSocketAddrs, secret: &Secret) -> Result<Server> {
        let serve = || {
            let end = End::new(&self.clone().with_staging(0), secret)?;
            let port = Port::bind(address)?;
            let address = port.address;
            let name = name_at(address);
            let description = end.description(address.ip());
            let answer = Connect {
                addrs: end.regions().map(Addresses::from).collect(),
                ..Connect::new(&name, &description, 0)
            };
            // Too many regions for one frame are refused now, and not at each client.
            Framing::Setup(Dialect::V9_0).encode(CONNECT, &answer)?;
            signal(Token::Serving(&name));
            let engine = Arc::new(Engine {
                end,
                name,
                description,
                answer,
                clients: Clients::default(),
                inbox: Inbox::new(),
                unread: Arc::default(),
                closing: OnceLock::new(),
                unfenced: FirstError::default(),
                last_refusal: Mutex::new(None),
            });
            let services = Mutex::new(vec![port.serve(engine.clone())?]);
            Ok(Server {
                address,
                engine,
                services,
            })
        };
        serve().map_err(|error: Error| error.in_call("serve_hixl"))
    }
}

impl Server {
    /// The address, with the port that was taken. Its text is the engine's name.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Answers Mooncake's handshake on exactly `address`, until the server closes. Port 0 takes a
    /// free port.
    ///
    /// It returns the address, which Mooncake calls a session or a segment. Whoever asks there
    /// learns the server's address and those of its regions.
    ///
    /// # Errors
    /// `InvalidInput` or `Unavailable` for the address, as in [`LinkBuilder::serve_hixl`].
    #[doc(alias = "mooncake", alias = "P2PHANDSHAKE")]
    pub fn announce(&self, address: impl ToSocketAddrs) -> Result<SocketAddr> {
        let announce = || {
            let port = Port::bind(address)?;
            let session = port.address;
            let announcer = Announcer::new(self.engine.clone(), session)?;
            self.services.lock().push(port.serve(Arc::new(announcer))?);
            Ok(session)
        };
        announce().map_err(|error: Error| error.in_call("announce"))
    }

    /// The names of the clients that are linked now, in order.
    pub fn clients(&self) -> Vec<String> {
        let names = self.engine.clients.linked_names();
        awaited(Token::Goodbye(&self.engine.name));
        names
    }

    /// Why a caller was last turned away: often the reason why an expected client is missing. Each
    /// refusal is also logged.
    pub fn last_refusal(&self) -> Option<Error> {
        self.engine.last_refusal.lock().clone()
    }

    /// The next notification, if one has come.
    ///
    /// Those of one client come in order, and outlast its link. A client may have 4,096 unread,
    /// and all together 65,536. Further ones are not acknowledged, which their sender sees as a
    /// failure.
    ///
    /// # Errors
    /// `InvalidInput` if one of the server's regions has been deregistered, which ends its links.
    pub fn try_notification(&self) -> Result<Option<Notification>> {
        let unread = self.engine.inbox.recv(Deadline::after(Duration::ZERO))?;
        Ok(unread.map(deliver))
    }

    /// Blocks for the next notification.
    ///
    /// # Errors
    /// `Timeout` if none came, and otherwise as for [`try_notification`](Self::try_notification).
    pub fn notification(&self, timeout: Duration) -> Result<Notification> {
        let unread = self.engine.inbox.recv(Deadline::after(timeout))?;
        unread.map(deliver).ok_or_else(|| self.timed_out(timeout))
    }

    /// Like [`notification`](Self::notification), on any executor. Dropping it loses nothing.
    pub async fn notification_async(&self, timeout: Duration) -> Result<Notification> {
        let deadline = Deadline::after(timeout);
        let inbox = &self.engine.inbox;
        let unread = future::poll_fn(|context| inbox.poll_recv(context, deadline)).await?;
        unread.map(deliver).ok_or_else(|| self.timed_out(timeout))
    }

    /// Closes the server, as dropping does, but returns a failure.
    ///
    /// It asks each client to disconnect, waits up to the peer timeout, and then destroys the links.
    /// Our own client agrees once its transfers are done. HIXL's declines, unless it has a channel
    /// pool.
    ///
    /// # Errors
    /// `Timeout` unless every client that it ever linked has disconnected or died. Any other may
    /// still write, so call [`Region::deregister`](crate::link::Region::deregister) before the
    /// memory is reused.
    pub fn close(mut self) -> Result<()> {
        self.shut_down().map_err(|error| error.in_call("close"))
    }

    fn shut_down(&mut self) -> Result<()> {
        let services = self.services.get_mut();
        if services.is_empty() {
            return Ok(());
        }
        let engine = &self.engine;
        engine.start_closing(Error::new(ErrorKind::Disconnected, "the server is closing"));
        // A client disconnects through a new connection, so the port stays open until all have left.
        engine
            .clients
            .wait_until_empty(Deadline::after(engine.end.options.peer_timeout));
        services.clear();
        awaited(Token::Goodbye(&engine.name));
        let mut regions = engine.end.offer.regions.iter();
        if regions.all(|region| region.registration().check().is_err()) {
            return Ok(());
        }
        engine.unfenced.check().map_err(|error| {
            error.with_hint(
                "it may still write into the server's regions, so call `Region::deregister` before \
                 you reuse their memory",
            )
        })
    }

    fn timed_out(&self, timeout: Duration) -> Error {
        let message = format!(
            "no notification came to {} within {timeout:?}",
            self.address
        );
        let error = Error::new(ErrorKind::Timeout, message);
        match self.last_refusal() {
            Some(refusal) => {
                error.with_hint(format!("the last caller that was turned away: {refusal}"))
            }
            None => error,
        }
    }
}

fn deliver(unread: Unread) -> Notification {
    awaited(Token::Note(&unread.comm_name, &unread.note));
    Notification {
        client: unread.client,
        name: unread.note.name,
        message: unread.note.notify_msg,
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::warn!("dropping a HIXL server: {error}");
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("device", &self.engine.end.options.device)
            .field("address", &self.address)
            .field("clients", &self.engine.clients.linked_names())
            .finish_non_exhaustive()
    }
}
