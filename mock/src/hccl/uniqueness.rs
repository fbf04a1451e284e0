//! What a device can have only one of: a communicator of each name, one from a rank table, and a
//! rank of a group from root info.

use std::sync::Arc;

use cann_sys::{HcclComm, HcclResult};
use parking_lot::Mutex;

use super::{COMMUNICATORS, Communicator, invalid};
use crate::{
    engine::CommOptions,
    error::{Fail, Result},
};

/// The handles of the communicators that were made from a rank table's file.
static FROM_RANK_TABLE: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// A device of a server. The threads of one process can stand for several servers.
#[derive(Clone, Copy)]
pub(super) struct ServerDevice {
    pub(super) server: u32,
    pub(super) device: u32,
}

impl ServerDevice {
    pub(super) fn local(device: u32) -> Self {
        Self { server: 0, device }
    }

    fn communicators(self) -> Vec<(HcclComm, Arc<Communicator>)> {
        COMMUNICATORS.filter(|Communicator { comm, topology, .. }| {
            comm.options.device == self.device
                && topology.servers[comm.rank as usize] == self.server
        })
    }

    pub(super) fn check_name(self, options: CommOptions) -> Result<CommOptions> {
        let CommOptions { name, device, .. } = &options;
        if self
            .communicators()
            .iter()
            .all(|(_, other)| other.comm.options.name != *name)
        {
            return Ok(options);
        }
        Err(invalid(format!(
            "device {device} already has a communicator named {name:?}; destroy that one, or \
             choose another name"
        )))
    }

    pub(super) fn check_no_table(self) -> Result<Self> {
        let present = self.communicators();
        let from_table = FROM_RANK_TABLE.lock();
        if present
            .iter()
            .all(|(handle, _)| !from_table.contains(&handle.addr()))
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

/// Refuses two ranks on one card. HCCL checks this on every rank, once the root has sent it the
/// devices of all. So every rank fails at once, and has the reason, in hardware mode too.
pub(super) fn check_cards(cards: &[u32]) -> Result {
    for (second, card) in cards.iter().enumerate() {
        if let Some(first) = cards[..second].iter().position(|other| other == card) {
            return Err(invalid(format!(
                "EI0015: ranks {first} and {second} have the same physical device ID {card}"
            )));
        }
    }
    Ok(())
}

pub(super) fn claim_table(handle: HcclComm) -> HcclComm {
    FROM_RANK_TABLE.lock().push(handle.addr());
    handle
}

pub(super) fn release(handle: HcclComm) {
    FROM_RANK_TABLE
        .lock()
        .retain(|&other| other != handle.addr());
}
