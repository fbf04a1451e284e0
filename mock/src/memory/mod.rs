//! Device and pinned memory.
//!
//! A process keeps all of it in one sparse memory file, its heap, which peers map in order to
//! read and write buffers directly. A device address is an offset in that file plus high bits
//! that no host mapping has, so the host faults on it.

mod free_list;
mod heap;
mod peer;
mod reuse_guard;
mod span;
mod view;

pub(crate) use heap::{MemoryLocation, heap};

pub(crate) use peer::Peer;
pub(crate) use reuse_guard::{ReuseGuard, keep_while};
pub(crate) use span::{Access, Span};
