//! Links to HIXL, and so to Mooncake and vllm-ascend, which move their data with it.
//!
//! In HIXL's protocol only the client starts transfers and sends notifications.
//!
//! - [`LinkBuilder::connect_hixl`] is the client. It gives an ordinary [`Link`](super::Link).
//! - [`LinkBuilder::serve_hixl`] starts a [`Server`], which links every client by itself.
//! - [`find_engines`] and [`Server::announce`] are the two sides of Mooncake's handshake, which
//!   tells the address of a server.
//!
//! ```
//! use std::time::Duration;
//! use hccl::{Device, Secret, link::{Extent, Link, Region}};
//!
//! let prefill = Device::new(0)?;
//! let decode = Device::new(1)?;
//! let source = prefill.alloc_aligned::<u8>(4)?;
//! let target = decode.alloc_aligned::<u8>(4)?;
//! let stream = prefill.new_stream()?;
//! stream.upload_into(&[1u8, 2, 3, 4], &mut source.view_mut())?;
//! stream.synchronize()?;
//!
//! // Either end could be HIXL itself.
//! let serving = Link::builder(prefill).with_region(&Region::register("kv", &source)?);
//! let server = serving.serve_hixl("127.0.0.1:0", &Secret::waived())?;
//! let pulling = Link::builder(decode).with_region(&Region::register("kv", &target)?);
//! let link = pulling.connect_hixl(server.local_addr(), &Secret::waived())?;
//!
//! let remote = link.remote_regions().next().unwrap();
//! link.get(&mut target.view_mut(), &remote, [Extent::new(0, 0, 4)])?.wait()?;
//! link.notify(b"request 7")?;
//!
//! assert_eq!(server.notification(Duration::from_secs(60))?.message, "request 7");
//! assert_eq!(decode.new_stream()?.download(&target)?, [1, 2, 3, 4]);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! **The protocol has no authentication.** Whoever reaches a server's port and the devices' network
//! can read and write all of its regions. So both ends take [`Secret::waived`], and no other secret.

// - The protocol: `frame` has the headers, `message` the JSON, and `table` the rank table.
// - Both ends: `end` checks the options, and makes the communicator.
// - The client: `client` connects, and `transport` then carries the link's control messages.
// - The server: `server` is the user's handle, `service` accepts, `clients` lists who is linked,
//   and `session` serves one of them.
// - Mooncake's handshake: `mooncake`.

mod client;
mod clients;
mod end;
mod frame;
pub(crate) mod fuzz;
mod message;
mod mooncake;
mod server;
mod service;
mod session;
mod table;
mod transport;

pub use mooncake::find_engines;
pub use server::{Notification, Server};

#[cfg(doc)]
use {super::LinkBuilder, crate::Secret};
