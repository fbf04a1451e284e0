//! Collectives and send/receive between ranks that share memory. HCCL and LCCL both run on it.
//!
//! [`Comm::join`] forms a group, and [`Comm::submit`] enqueues an [`Op`]. Every step of an
//! operation is a poll that never blocks, so any thread can run a stream and stop at any step.

mod call;
mod collective;
mod comm;
mod connect;
mod copy;
mod diagnose;
mod join;
mod kernel;
mod op;
mod pending_connects;
mod pieces;
mod plan;
mod region;
mod scaling;
mod split;
mod steps;
mod transfer;

pub(crate) use call::{Call, Kind, Part, Route};
pub(crate) use collective::Collective;
pub(crate) use comm::{Comm, CommOptions};
pub(crate) use connect::ConnectOptions;
pub(crate) use copy::StoreMode;
pub(crate) use join::{Rendezvous, digest};
pub(crate) use kernel::{Kernel, KernelHooks};
pub(crate) use op::{Action, Op};
pub(crate) use pending_connects::PendingConnects;
pub(crate) use plan::Plan;
pub(crate) use scaling::Scaling;
pub(crate) use transfer::Transfer;
