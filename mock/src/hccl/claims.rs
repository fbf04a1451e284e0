//! What a device can have only one of: a communicator of each name, and one from a rank table.

use std::sync::Arc;

use cann_sys::{HcclComm, HcclResult};
use parking_lot::Mutex;

use super::{COMMUNICATORS, Communicator, invalid};
use crate::{
    engine::Identity,
    error::{Fail, Result},
};

/// The handles of the communicators that were made from a rank table's file.
static TABLED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// A device of a server. The threads of one process can stand for several servers.
#[derive(Clone, Copy)]
pub(super) struct Card {
    pub(super) server: u32,
    pub(super) device: u32,
}

impl Card {
    pub(super) fn local(device: u32) -> Self {
        Self { server: 0, device }
    }

    fn communicators(self) -> Vec<(HcclComm, Arc<Communicator>)> {
        COMMUNICATORS.filter(|Communicator { comm, topology, .. }| {
            comm.identity.device == self.device
                && topology.servers[comm.rank as usize] == self.server
        })
    }

    pub(super) fn check_name(self, identity: Identity) -> Result<Identity> {
        let Identity { name, device, .. } = &identity;
        if self
            .communicators()
            .iter()
            .all(|(_, other)| other.comm.identity.name != *name)
        {
            return Ok(identity);
        }
        Err(invalid(format!(
            "device {device} already has a communicator named {name:?}; destroy that one, or choose \
             another name"
        )))
    }

    pub(super) fn check_no_table(self) -> Result<Self> {
        let (present, tabled) = (self.communicators(), TABLED.lock());
        if present
            .iter()
            .all(|(handle, _)| !tabled.contains(&handle.addr()))
        {
            return Ok(self);
        }
        let message = format!(
            "device {} already has a communicator from a rank table; destroy that one, or make a \
             sub-communicator of it",
            self.device
        );
        Err(Fail::hccl(HcclResult::HCCL_E_UNAVAIL, message))
    }
}

pub(super) fn claim_table(handle: HcclComm) -> HcclComm {
    TABLED.lock().push(handle.addr());
    handle
}

pub(super) fn release(handle: HcclComm) {
    TABLED.lock().retain(|&other| other != handle.addr());
}
