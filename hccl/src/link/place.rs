//! Where the two ends of a link are, and so which way their data takes.

use std::{fmt, net::IpAddr};

use acl::{Chip, Device, call, internal::prelude::*};
use cann_sys::aclrtDevAttr;
use serde::{Deserialize, Serialize};

use super::{LinkBuilder, device_ip};
use crate::{
    Error, PhysicalId, Result,
    ranktable::{Entry, Format, RankTable},
};

/// The way that a link's data takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The chips' own interconnect, within an A2 server or an A3 super pod. It does not reach the
    /// peer's host memory, and on A2 not this end's either.
    Hccs,
    /// RDMA over the devices' network ports. `HCCL_INTRA_ROCE_ENABLE=1` forces it.
    Roce,
}

impl Path {
    /// What HCCL chooses for a table of two ranks (hcomm 9.0.0, `IsUsedRdma`).
    pub(super) fn of(device: Device, table: &RankTable) -> Self {
        let near = |a: &Entry, b: &Entry| match device.chip() {
            Some(Chip::A2) => a.server_id() == b.server_id(),
            Some(Chip::A3) => a.super_pod_id() == b.super_pod_id(),
            _ => false,
        };
        match table.ranks() {
            [a, b] if near(a, b) && !roce_is_forced() => Self::Hccs,
            _ => Self::Roce,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hccs => "HCCS",
            Self::Roce => "RoCE",
        })
    }
}

fn roce_is_forced() -> bool {
    // HCCL reads a number, and refuses a value with anything but digits in it.
    std::env::var("HCCL_INTRA_ROCE_ENABLE").is_ok_and(|value| value.trim_start_matches('0') == "1")
}

/// One end's row of the rank table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Place {
    /// If the user names none, the listener fills in the IP address that it sees.
    pub(super) server: Option<String>,
    card: u32,
    ip: Option<IpAddr>,
    port: Option<u16>,
    /// The super pod, and the device's id in it.
    pod: Option<(i64, u32)>,
    forces_roce: bool,
}

impl Place {
    pub(super) fn find(options: &LinkBuilder) -> Result<Self> {
        let device = options.device;
        let card = device.physical_id()?;
        let look_up = move || device_ip::find(card);
        Ok(Self {
            server: options.server_id.clone(),
            card: card.0,
            ip: match options.device_ip {
                None => device.detached("hccn_tool", options.timeout, look_up)?,
                named => named,
            },
            port: options.device_port,
            pod: ((device.chip() == Some(Chip::A3)).then(|| super_pod(device))).transpose()?,
            forces_roce: roce_is_forced(),
        })
    }

    /// The table that both ends arrive at, and this end's rank in it.
    pub(super) fn table(&self, peer: &Self) -> Result<(RankTable, usize)> {
        if self.forces_roce != peer.forces_roce {
            return Err(Error::invalid(
                "only one end has HCCL_INTRA_ROCE_ENABLE=1; give both the same",
            ));
        }
        if self.order() == peer.order() {
            return Err(Error::invalid(format!(
                "both ends are on card {} of one server; give one of them another device",
                self.card
            )));
        }
        let rank = usize::from(self.order() > peer.order());
        let format = match self.pod.and(peer.pod) {
            Some(_) => Format::V1_2,
            None => Format::V1_0,
        };
        let table = RankTable::build(format, [self.entry(rank), peer.entry(1 - rank)]);
        let hint = "`with_server_id` and `with_device_ip` correct what an end found out";
        Ok((table.map_err(|error| error.with_hint(hint))?, rank))
    }

    fn order(&self) -> impl Ord {
        (&self.server, self.card)
    }

    fn entry(&self, rank: usize) -> Entry {
        let mut entry = Entry::new(rank, PhysicalId(self.card));
        if let Some(server) = &self.server {
            entry = entry.with_server_id(server);
        }
        if let Some(ip) = self.ip {
            entry = entry.with_device_ip(ip);
        }
        if let Some(port) = self.port {
            entry = entry.with_device_port(port);
        }
        if let Some((pod, id)) = self.pod {
            entry = entry.with_super_pod(pod.to_string(), id);
        }
        entry
    }
}

fn super_pod(device: Device) -> Result<(i64, u32)> {
    let ask = |attribute| -> Result<i64> {
        let index = device.logical_id().0 as u32;
        let mut value = 0;
        // SAFETY: `value` is valid for a write.
        unsafe {
            call!(
                device.api(),
                aclrtGetDeviceInfo(index, attribute, &mut value)
            )
        }?;
        Ok(value)
    };
    device.with_context(|| {
        let id = ask(aclrtDevAttr::ACL_DEV_ATTR_SUPER_POD_DEVICE_ID)?;
        Ok((ask(aclrtDevAttr::ACL_DEV_ATTR_SUPER_POD_ID)?, id as u32))
    })
}
