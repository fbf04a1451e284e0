//! The host-side sockets under the rendezvous, the one-sided control channel and messaging.
//!
//! A conversation has three steps.
//!
//! 1. **Meeting.** One side binds a [`Listener`] and the other calls [`connect`]. Both name the
//!    same [`Protocol`] and prove the same [`Secret`] to each other. The caller then sends one
//!    message, its *greeting*, and only now does [`Listener::accept`] return it. So a stray, silent
//!    or oversized connection never reaches the code that accepts, and never delays a good one.
//! 2. **Set-up.** Each side holds a [`Channel`], which sends and receives any serde type, blocks up
//!    to a deadline, and has no thread. The caller may wait here for as long as it takes the
//!    other side to accept, so it should receive an answer before it goes on.
//! 3. **Service.** Both sides turn their channel into a [`Connection`] at the same point of the
//!    dialogue. Its thread sends heartbeats, queues incoming messages, and fails the connection
//!    when the peer closes its end or falls silent. Messaging instead takes the channel's
//!    [`Socket`], to move payloads without a copy, and keeps the same [`Header`] and [`Pulse`].
//!
//! Errors have the kinds `Timeout` (a deadline passed), `Refused` (wrong secret, protocol or
//! message), `Disconnected` (closed or silent) and `Unavailable` (the address is taken).
//!
//! The secret authenticates the two ends when they meet. Frames are neither encrypted nor signed.

mod channel;
mod connection;
mod frame;
mod handshake;
mod listener;
mod secret;
mod socket;
#[cfg(test)]
mod tests;

pub(crate) use channel::{Channel, connect};
pub(crate) use connection::Connection;
pub(crate) use frame::{Header, Pulse};
pub(crate) use handshake::Protocol;
pub(crate) use listener::Listener;
pub use secret::Secret;
pub(crate) use socket::{Address, Socket, poll};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex whose data stays consistent if a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
