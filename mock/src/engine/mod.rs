//! Collectives and send/receive between ranks that share memory. HCCL and LCCL both run on it.
//!
//! [`Comm::join`] forms a group, and [`Comm::submit`] enqueues an [`Op`]. Every step of an
//! operation is a poll that never blocks, so any thread can run a stream and put it down again.

mod call;
mod collective;
mod comm;
mod join;
mod moves;
mod op;
mod pieces;
mod region;
mod scaling;
mod split;
mod transfer;
mod watch;

pub(crate) use call::{Call, Kind, Part, Route};
pub(crate) use collective::Collective;
pub(crate) use comm::{Comm, Identity};
pub(crate) use join::{Meeting, digest};
pub(crate) use moves::Stores;
pub(crate) use op::{Action, Op};
pub(crate) use scaling::Scaling;
pub(crate) use transfer::Transfer;
