//! Connecting to a HIXL server.
//!
//! ```text
//! client -> Connect    its name and its device
//! server -> Connect    the same, and its regions
//! both                 make the communicator, and prepare it
//! server -> Status
//! ```

use std::{
    cell::{Cell, RefCell},
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use acl::internal::{CancelToken, Deadline, prelude::*, trace_hooks::awaited};

use super::{
    end::{CommName, End, Token, name_at, to_millis},
    frame::{Dialect, Frame, Framing, Reader},
    message::{Answer, CONNECT, Connect},
    table::Description,
    transport::{ClientTransport, Route},
};
use crate::{
    Error, ErrorKind, Result, Secret,
    bootstrap::resolve,
    link::{
        Link, LinkBuilder, Path,
        catalog::{Catalog, LinkId, MemoryRange},
        handle::Parts,
    },
    net::{self, Socket},
};

/// The server's prepare may end a little after ours. This is the least time that it gets.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

/// A server that has answered our first message.
struct Greeted {
    socket: Socket,
    route: Route,
    description: Description,
    answer: Frame,
}

impl LinkBuilder {
    /// Makes a link to the HIXL engine at `address`, or to a [`Server`](super::Server). `secret`
    /// must be [`Secret::waived`].
    ///
    /// It blocks until the server accepts, up to the builder's timeout, so either may start first.
    /// It finds out which dialect the server speaks.
    ///
    /// The link differs from one between two ends of ours in these ways:
    /// - The server's regions have no names, and it has no caches. [`Link::remote_regions`] gives
    ///   them in the server's order, named by their index.
    /// - A [notification](Link::notify) is a message, or a name, a NUL and a message. Each is UTF-8
    ///   of up to 1,024 bytes. The link fails unless the server acknowledges it within the peer
    ///   timeout. The server sends none.
    /// - The server has no heartbeat, so a frozen one is noticed only by a notification or by
    ///   closing. Transfers need nothing of its CPU.
    ///
    /// # Errors
    /// - `InvalidInput`: an option, a region or the address is wrong, or `secret` is not waived.
    /// - `Timeout`: nobody accepted, or the two devices could not reach each other.
    /// - `Refused`: the peer is no HIXL engine, uses the CS engine, or is on this end's card.
    /// - `Disconnected`: the server left meanwhile.
    /// - `Unsupported`: this release, chip or pair of cards has no one-sided transfer.
    /// - The kind of the server's status, if it could not set up its end.
    #[doc(alias = "adxl", alias = "mooncake")]
    pub fn connect_hixl(&self, address: impl ToSocketAddrs, secret: &Secret) -> Result<Link> {
        let connect = || {
            let end = End::new(self, secret)?;
            let deadline = Deadline::after(self.timeout);
            let addresses = resolve(address)?;
            let greeted = retry(&addresses, deadline, |address| end.greet(address, deadline))?;
            end.establish(greeted, deadline)
        };
        connect().map_err(|error| self.name_timeout(error).in_call("connect_hixl"))
    }
}

/// Tries each of `addresses`, again and again while nobody listens there.
pub(super) fn retry<R>(
    addresses: &[SocketAddr],
    deadline: Deadline,
    attempt: impl Fn(SocketAddr) -> Result<R>,
) -> Result<R> {
    let mut backoff = net::Backoff::default();
    loop {
        let mut failures = Vec::new();
        for &address in addresses {
            match attempt(address) {
                Err(error) if error.kind() == ErrorKind::Io => failures.push(error.to_string()),
                outcome => return outcome,
            }
        }
        CancelToken::check_current()?;
        if !backoff.pause(deadline) {
            let message = format!("could not connect in time ({})", failures.join("; "));
            return Err(Error::new(ErrorKind::Timeout, message));
        }
    }
}

impl End {
    /// A server drops a client of the other dialect without a word, so this tries both.
    fn greet(&self, address: SocketAddr, deadline: Deadline) -> Result<Greeted> {
        for dialect in [Dialect::V9_0, Dialect::V8_5] {
            match self.greet_in(dialect, address, deadline) {
                Err(error) if error.kind() == ErrorKind::Disconnected => {}
                outcome => return outcome,
            }
        }
        let message = format!(
            "the peer at {address} closed the connection in both of HIXL's dialects; give the \
             address of the engine, which `hixl::find_engines` gets from Mooncake's"
        );
        Err(Error::new(ErrorKind::Refused, message))
    }

    fn greet_in(
        &self,
        dialect: Dialect,
        address: SocketAddr,
        deadline: Deadline,
    ) -> Result<Greeted> {
        let socket = net::dial(&address.into(), deadline)?;
        let local = socket
            .local_addr()
            .ok_or_else(|| socket.lost("it reset the connection"))?;
        // A server replaces the link of a name that it knows. No other live link has this one.
        let name = name_at(local);
        // Every loopback address is the server's own machine, whichever the kernel sends from.
        let host = if address.ip().is_loopback() {
            address
        } else {
            local
        };
        let description = self.description(host.ip());
        let request = Connect::new(&name, &description, to_millis(deadline.remaining()));
        let framing = Framing::Setup(dialect);
        framing.send(&socket, CONNECT, &request, deadline)?;
        Ok(Greeted {
            answer: Reader::default().recv(&socket, framing, deadline)?,
            socket,
            route: Route {
                address,
                dialect,
                name,
            },
            description,
        })
    }

    fn establish(&self, greeted: Greeted, deadline: Deadline) -> Result<Link> {
        let Greeted {
            socket,
            route,
            description,
            answer,
        } = greeted;
        let refuse = |why| socket.refuse(why);
        let server = match Answer::parse(&answer).map_err(refuse)? {
            Answer::Connect(server) => server,
            Answer::Status(status) => {
                status.check("link")?;
                return Err(socket.refuse("reported a link before it described its device"));
            }
        };
        let regions = server.regions().map_err(refuse)?;
        let theirs = Description::parse(&server.comm_res).map_err(refuse)?;
        let merged = description.merge(&theirs).map_err(refuse)?;
        let name = CommName::new(route.dialect, &route.name, &server.channel_id).map_err(refuse)?;
        let framing = Framing::Setup(route.dialect);
        // From here on, dropping the transport tells the server to free its end.
        let timeout = self.options.peer_timeout;
        let transport = ClientTransport::new(socket, route, &server.channel_id, &name, timeout);
        let socket = net::Transport::socket(&transport);
        let status = StatusWatch {
            socket,
            framing,
            reader: RefCell::default(),
            has_come: Cell::new(false),
        };
        let comm = self.bind(&merged, &name)?;
        let comm = self.prepare(comm, &merged, deadline, || status.check())?;
        status.wait(Deadline::after(deadline.remaining().max(STATUS_TIMEOUT)))?;
        awaited(Token::Serving(&server.channel_id));
        awaited(Token::Bound(&name, 1 - merged.rank));
        let parts = Parts {
            comm,
            transport: Box::new(transport),
            id: LinkId::new()?,
            rank: merged.rank,
            path: Path::of(self.options.device, &merged.table),
            peer_rank: None,
            peer: catalog_of(regions),
        };
        Link::new(&self.options, &self.offer, parts)
    }
}

/// Reads the server's status. A failure may come long before our own prepare would time out.
struct StatusWatch<'a> {
    socket: &'a Socket,
    framing: Framing,
    reader: RefCell<Reader>,
    has_come: Cell<bool>,
}

impl StatusWatch<'_> {
    /// Fails if the server has failed or left.
    fn check(&self) -> Result<()> {
        if !self.has_come.get()
            && let Some(frame) = self.reader.borrow_mut().read(self.socket, self.framing)?
        {
            return self.accept(&frame);
        }
        if self.has_come.get() && self.socket.is_closed() {
            return Err(self
                .socket
                .lost("it left while the devices were connecting"));
        }
        Ok(())
    }

    fn wait(&self, deadline: Deadline) -> Result<()> {
        if self.has_come.get() {
            return Ok(());
        }
        self.accept(
            &self
                .reader
                .borrow_mut()
                .recv(self.socket, self.framing, deadline)?,
        )
    }

    fn accept(&self, frame: &Frame) -> Result<()> {
        self.has_come.set(true);
        match Answer::parse(frame).map_err(|why| self.socket.refuse(why))? {
            Answer::Status(status) => status.check("link"),
            Answer::Connect(_) => Err(self.socket.refuse("described its device twice")),
        }
    }
}

/// Names each region by its index, padded so that the names sort in the server's order.
fn catalog_of(regions: Vec<MemoryRange>) -> Catalog {
    let width = regions.len().saturating_sub(1).to_string().len();
    let named = |(index, range)| (format!("{index:0width$}"), range);
    Catalog {
        regions: regions.into_iter().enumerate().map(named).collect(),
        ..Catalog::default()
    }
}
