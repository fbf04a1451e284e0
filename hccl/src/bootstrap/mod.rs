//! How the ranks of a job find each other on the host, before any device call connects them.
//!
//! | Part | Job |
//! |---|---|
//! | [`Launch`] | reads the launcher's variables, and offers an all-gather over the rendezvous |
//! | `rendezvous` | every rank connects to rank 0, which answers all of them at once |
//! | `attempt` | keeps out the ranks of an attempt that torchrun has restarted |
//! | `card` | refuses two ranks on one card |
//! | [`FullMesh`] | connects every rank to every other, for messaging and for [`HostGroup`] |
//! | [`WireError`], [`agree`] | tell a peer how a step of set-up went |
//! | [`resolve`] | turns a user's host and port into socket addresses |
//!
//! The sockets, framing and authentication below them are in `net`.

mod address;
mod attempt;
mod card;
mod detect;
mod host_group;
mod launch;
mod mesh;
mod rendezvous;
#[cfg(test)]
mod tests;
mod variables;
mod wire_error;

pub(crate) use address::resolve;
pub(crate) use card::{RootInfoMember, check_table};
pub use host_group::HostGroup;
pub use launch::{Launch, LaunchExt};
pub(crate) use mesh::{FullMesh, MeshPeer};
pub use wire_error::WireError;
pub(crate) use wire_error::agree;
