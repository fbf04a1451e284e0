//! One-sided memory: registration, links between pairs of ranks, and batches of puts and gets.
//!
//! A rank that exposes memory sends its peer a descriptor, with which the peer maps that part of
//! its heap. A batch is then a task that copies, and involves no thread of the owner's.

mod batch;
mod connection;
mod global;
mod grant;
mod per_peer;
mod service;
mod topology;
mod window;

use cann_sys::{Api, HcclResult};

pub(crate) use self::{grant::revoke_on_free, service::Service};
use crate::error::Fail;

pub(crate) fn install(api: &mut Api) {
    batch::install(api);
    global::install(api);
    per_peer::install(api);
    service::install(api);
}

fn internal(message: impl Into<String>) -> Fail {
    Fail::hccl(HcclResult::HCCL_E_INTERNAL, message)
}

fn not_found(message: impl Into<String>) -> Fail {
    Fail::hccl(HcclResult::HCCL_E_NOT_FOUND, message)
}
