//! Messages of any size between ranks, outside any collective.
//!
//! ```
//! use std::time::Duration;
//! use hccl::{Secret, messaging::{Config, Endpoint, Listener}};
//!
//! const WAIT: Duration = Duration::from_secs(60);
//! let secret = Secret::new("a long random value")?;
//! let mut listener = Listener::bind("127.0.0.1:0", &secret)?;
//! let address = listener.local_addr();
//! let client = std::thread::spawn(move || -> hccl::Result<Vec<u32>> {
//!     let endpoint = Endpoint::connect(address, &secret, &Config::new())?;
//!     Ok(endpoint.send(vec![15496, 995], 0, 7, WAIT)?) // to rank 0, with tag 7
//! });
//!
//! let endpoint = listener.accept(&Config::new(), WAIT)?;
//! let message = endpoint.probe(1, 7, WAIT)?;
//! let tokens = vec![0u32; message.len()];
//! assert_eq!(message.recv(tokens)?.wait(WAIT)?, [15496, 995]);
//! # client.join().unwrap()?;
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! An [`Endpoint`] offers two styles, which can be mixed:
//!
//! - **Requests.** [`isend`](Endpoint::isend) and [`probe`](Endpoint::probe), then
//!   [`Message::recv`]. Each [`Request`] is waited for alone or in a [`RequestSet`].
//! - **Events.** A named [`Channel`] has send credits, carries a value of the user's to each
//!   [`Finished`], and reports through [`next_event`](Endpoint::next_event).
//!
//! Matching is exact, and in order for each peer and tag. A send finishes when the peer has
//! received it, whatever its size and the transport. Every wait has a blocking, a polling and an
//! async form. Neither a timeout nor dropping a future loses a message, so any future can be in a
//! `select!`.

mod backlog;
mod channel;
mod closing;
mod config;
mod endpoint;
mod engine;
mod events;
mod failure;
mod fetch;
mod hccd;
mod message;
mod outcomes;
mod payload;
mod poller;
mod pool;
mod request;
mod sends;
mod state;
mod tcp;
#[cfg(test)]
mod tests;
mod transport;

pub use channel::Channel;
pub use config::Config;
pub use endpoint::Endpoint;
pub use events::{ChannelEvent, ChannelId, EventKind};
pub use failure::{Failed, Rejected};
pub use message::Message;
pub use payload::{Envelope, Payload, PayloadMut};
pub use pool::{Block, Pool};
pub use request::{Finished, Request, RequestSet};
pub use tcp::Listener;
