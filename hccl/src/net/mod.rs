//! The host-side sockets under the rendezvous, the watch, links and messaging.
//!
//! A connection has three phases.
//!
//! 1. **Handshake.** The server binds a [`Listener`] and the client calls [`connect`]. Both name
//!    the same [`Protocol`] and prove the same [`Secret`] to each other. The client then sends its
//!    first message, the *request*, and only now does [`Listener::accept`] return. So a connection
//!    that is foreign, silent or oversized never reaches the code that accepts, and delays no
//!    other.
//! 2. **Set-up.** Each side holds a [`Channel`], which sends and receives any serde type, blocks up
//!    to a deadline, and has no thread. The server may accept long after the client has connected,
//!    so the client should receive an answer before it goes on.
//! 3. **Service.** Both sides turn their channel into a [`Connection`] after the same message. Its
//!    thread sends heartbeats, queues incoming messages, and fails the connection when the peer
//!    closes its end or stops sending. Messaging instead takes the channel's [`Socket`], to move
//!    payloads without a copy, and uses the same [`Header`] and [`Heartbeat`].
//!
//! Errors have the kinds `Timeout` (a deadline passed), `Refused` (wrong secret, protocol or
//! message), `Disconnected` (closed or silent) and `Unavailable` (the address is taken).
//!
//! The secret authenticates the two ends in the handshake. Frames are neither encrypted nor signed.

mod acceptor;
mod channel;
mod connection;
mod frame;
mod handshake;
mod heartbeat;
mod inbox;
mod listener;
mod secret;
mod socket;
#[cfg(test)]
mod tests;
mod transport;

pub(crate) use acceptor::Acceptor;
pub(crate) use channel::{Backoff, Channel, connect, connect_once, dial, try_connect};
pub(crate) use connection::Connection;
pub(crate) use frame::{Header, encode};
pub(crate) use handshake::{ForeignPeer, Protocol};
pub(crate) use heartbeat::{Heartbeat, LastHeard};
pub(crate) use inbox::Inbox;
pub(crate) use listener::Listener;
pub use secret::Secret;
pub(crate) use socket::{Address, Socket, poll};
pub(crate) use transport::{Framed, Transport};
