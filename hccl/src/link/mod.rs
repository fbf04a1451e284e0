//! One-sided transfer between servers that come and go: put and get, with no part for the peer's
//! CPU.
//!
//! 1. Register memory once, as a [`Region`]. Kernels and collectives go on using it.
//! 2. Give a [`LinkBuilder`] the regions, and any [`PagedCache`] that lies in them.
//! 3. Connect it to a peer, by an address or by a rank table. Each [`Link`] has one peer, and fails
//!    alone.
//! 4. [`put`](Link::put) and [`get`](Link::get) byte ranges, or [`push`](Link::push) and
//!    [`pull`](Link::pull) blocks. Wait for the [`Transfer`], or [`notify`](Link::notify) the peer.
//!    Tasks that share a link start each transfer as a [`request`](Link::request), which can be
//!    cancelled and fails alone.
//!
//! ```
//! use std::{thread, time::Duration};
//! use hccl::{Device, Secret, link::{Extent, Link, Region}};
//!
//! let secret = Secret::new("a long random value")?;
//! let timeout = Duration::from_secs(60);
//! let prefill = Device::new(0)?;
//! let decode = Device::new(1)?;
//! let source = prefill.alloc_aligned::<u8>(4)?;
//! let target = decode.alloc_aligned::<u8>(4)?;
//! let stream = prefill.new_stream()?;
//! stream.copy(&stream.upload(&[1u8, 2, 3, 4])?, &mut source.view_mut())?;
//!
//! // Usually in two processes, which CANN 8.5 requires.
//! let sending = Link::builder(prefill).with_region(&Region::register("kv", &source)?);
//! let receiving = Link::builder(decode).with_region(&Region::register("kv", &target)?);
//! let listener = receiving.listen("127.0.0.1:0", &secret)?;
//! let address = listener.local_addr();
//! let accepting = thread::spawn(move || listener.accept(timeout));
//! let sender = sending.connect(address, &secret)?;
//! let receiver = accepting.join().unwrap()?;
//!
//! sender.wait_event(&stream.record()?)?;
//! let halves = [Extent::new(0, 2, 2), Extent::new(2, 0, 2)];
//! sender.put(&source, &sender.remote_region("kv")?, halves)?.wait()?;
//! sender.notify(b"request 7")?;
//!
//! assert_eq!(receiver.notification(timeout)?, b"request 7");
//! assert_eq!(decode.new_stream()?.download(&target)?, [3, 4, 1, 2]);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! A peer can read and write all of every region that its link was built with. For a peer that
//! uses HIXL or Mooncake, see [`hixl`].

// The files, in the order in which a link uses them:
//
// - Memory: `region` and `paged` are the user's handles, `registry` counts the registrations, and
//   `catalog` describes them to the peer. `describe` builds a cache's `layout`, which `overlap`
//   checks, and `buffers` finds its memory by address.
// - Connecting: `builder` has the options, and `support` the limits of each release and chip.
//   `dial` and `listener` link by address, with the help of `location` and `device_ip`, and `table`
//   links by rank table. `raw` makes HCCL's communicator.
// - Transfers: `handle` checks the arguments, `plan` merges the ranges, and `queue` submits them.
//   `transfer` waits for them on the host, and `bridge` on another stream.
// - Blocks: `matching` pairs the tensors of two caches, `tiles` turns block lists into strided
//   copies, and `steps` those into descriptors and operators, which `staging` launches. `reach`
//   checks a plan against a link. `blocks` runs it there, and `offload` on a stream.
// - Requests: `request_builder` makes a `job`, which `scheduler` runs, or by `delegation` leaves to
//   the peer. The handles in `request` read its `progress`, and `ending` drains it after a failure.
// - Notifications, the heartbeat and closing: `control` and `outbox`. `background` has the async
//   forms of the calls that block.

mod announcer;
mod background;
mod blocks;
mod bridge;
mod buffers;
mod builder;
mod catalog;
mod control;
mod delegation;
mod describe;
mod device_ip;
mod dial;
mod ending;
mod handle;
pub mod hixl;
mod job;
mod layout;
mod listener;
mod location;
mod matching;
mod monitor;
mod offload;
mod outbox;
mod overlap;
mod paged;
mod plan;
mod progress;
mod queue;
mod raw;
mod reach;
mod region;
mod registry;
mod request;
mod request_builder;
mod scheduler;
mod staging;
mod steps;
mod support;
mod table;
mod tail;
mod tiles;
mod trace;
mod transfer;
mod wire_layout;

pub use builder::LinkBuilder;
pub use catalog::RemoteRegion;
pub use describe::{CacheTensor, RemoteTensor};
pub(crate) use dial::PROTOCOL;
pub use handle::Link;
pub use layout::BlockLayout;
pub use listener::Listener;
pub use location::Path;
pub use paged::{PagedCache, RemoteCache};
pub use plan::Extent;
pub use region::Region;
pub use request::{Drained, Request};
pub use request_builder::RequestBuilder;
pub use transfer::Transfer;
