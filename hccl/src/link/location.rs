//! Where the devices at the two ends of a link are, which decides the path of their data.

use std::{fmt, net::IpAddr};

use acl::{Chip, Device, call, internal::prelude::*};
use cann_sys::aclrtDevAttr;
use serde::{Deserialize, Serialize};

use super::{
    LinkBuilder,
    device_ip::{self, IpSource},
};
use crate::{
    Error, ErrorKind, PhysicalId, Result,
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
        let share_hccs = |a: &Entry, b: &Entry| match device.chip() {
            Some(Chip::A2) => a.server_id() == b.server_id(),
            Some(Chip::A3) => a.super_pod_id() == b.super_pod_id(),
            _ => false,
        };
        match table.ranks() {
            [a, b] if share_hccs(a, b) && !roce_is_forced() => Self::Hccs,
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

/// Adds the likely cause to an error of `HcclCommPrepare`, which names no card and no address.
/// `sources` says, by rank, where the addresses in `table` came from.
pub(super) fn explain_prepare_error(
    error: Error,
    device: Device,
    table: &RankTable,
    sources: [IpSource; 2],
) -> Error {
    let [first, second] = table.ranks() else {
        return error;
    };
    match (Path::of(device, table), error.kind()) {
        (Path::Hccs, ErrorKind::Unsupported) if device.chip() == Some(Chip::A2) => {
            error.with_hint(format!(
                "cards {} and {} of this server may have no HCCS between them, which `npu-smi \
                 info -t topo` shows; link cards that have, or set HCCL_INTRA_ROCE_ENABLE=1 at \
                 both ends",
                first.physical_id(),
                second.physical_id()
            ))
        }
        (Path::Roce, ErrorKind::Timeout | ErrorKind::Vendor) => error.with_hint(format!(
            "RoCE must connect {} with {}; check on each server that `hccn_tool -i CARD -ip -g` \
             gives that address",
            describe_address(first, sources[0]),
            describe_address(second, sources[1])
        )),
        _ => error,
    }
}

fn describe_address(entry: &Entry, source: IpSource) -> String {
    let card = entry.physical_id();
    let server = entry.server_id().unwrap_or("?");
    match entry.device_ip() {
        Some(ip) => format!("card {card} of server {server} at {ip} (from {source})"),
        None => format!("card {card} of server {server} (for which {source} gave no address)"),
    }
}

fn roce_is_forced() -> bool {
    // HCCL reads a number, and refuses a value with anything but digits in it.
    std::env::var("HCCL_INTRA_ROCE_ENABLE").is_ok_and(|value| value.trim_start_matches('0') == "1")
}

/// Where one end's device is. It becomes that end's entry in the link's rank table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Location {
    /// If the user names none, the listener fills in the IP address that it sees.
    pub(super) server: Option<String>,
    pub(super) card: u32,
    pub(super) ip: Option<IpAddr>,
    pub(super) ip_source: IpSource,
    pub(super) port: Option<u16>,
    /// The super pod, and the device's id in it.
    pub(super) pod: Option<(i64, u32)>,
    forces_roce: bool,
}

impl Location {
    pub(super) fn find(options: &LinkBuilder) -> Result<Self> {
        let device = options.device;
        let card = device.physical_id()?;
        let look_up = move || device_ip::find(card);
        let (ip, ip_source) = match options.device_ip {
            None => device.detached("hccn_tool", options.timeout, look_up)?,
            named => (named, IpSource::Builder),
        };
        Ok(Self {
            server: options.server_id.clone(),
            card: card.0,
            ip,
            ip_source,
            port: options.device_port,
            pod: match device.chip() {
                Some(Chip::A3) => Some(super_pod(device)?),
                _ => None,
            },
            forces_roce: roce_is_forced(),
        })
    }

    /// The rank table, which both ends compute alike, and this end's rank in it.
    pub(super) fn table(&self, peer: &Self) -> Result<(RankTable, usize)> {
        if self.forces_roce != peer.forces_roce {
            return Err(Error::invalid(
                "only one end has HCCL_INTRA_ROCE_ENABLE=1; give both the same",
            ));
        }
        if self.sort_key() == peer.sort_key() {
            return Err(Error::invalid(format!(
                "both ends are on card {} of one server; give one of them another device",
                self.card
            )));
        }
        let rank = usize::from(self.sort_key() > peer.sort_key());
        let format = match self.pod.and(peer.pod) {
            Some(_) => Format::V1_2,
            None => Format::V1_0,
        };
        let table = RankTable::build(format, [self.entry(rank), peer.entry(1 - rank)]);
        let hint = "`with_server_id` and `with_device_ip` correct what an end found out";
        Ok((table.map_err(|error| error.with_hint(hint))?, rank))
    }

    fn sort_key(&self) -> impl Ord {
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

/// Within an A3 super pod, HCCL finds a peer by its `super_device_id` alone.
pub(super) fn lacks_super_device_ids(device: Device, table: &RankTable) -> bool {
    device.chip() == Some(Chip::A3)
        && Path::of(device, table) == Path::Hccs
        && (table.ranks().iter()).any(|it| it.super_device_id().is_none())
}

/// The table of two ranks to hand to HCCL, with the driver's ids if `table` lacks them.
pub(super) fn with_super_device_ids(device: Device, table: &RankTable) -> Result<RankTable> {
    let entries = table.ranks();
    if !lacks_super_device_ids(device, table) {
        return Ok(table.clone());
    }
    let complete = |entry: &Entry| {
        let card = Device::from_physical_id(entry.physical_id()).ok();
        let card = card.filter(|_| table.server_count() == Some(1));
        let (pod, id) = super_pod(card.ok_or_else(|| {
            Error::invalid(
                "on Atlas A3, a link finds its peer by super_device_id, and this process cannot \
                 see both cards to ask for it; use a rank table of format 1.2 that has it",
            )
        })?)?;
        Ok(entry.clone().with_super_pod(pod.to_string(), id))
    };
    let entries = entries.iter().map(complete).collect::<Result<Vec<_>>>()?;
    RankTable::build(Format::V1_2, entries)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_described_with_its_source() {
        let entry = Entry::new(0, PhysicalId(3)).with_server_id("node");
        assert_eq!(
            describe_address(&entry, IpSource::Tool),
            "card 3 of server node (for which hccn_tool gave no address)"
        );
        let entry = entry.with_device_ip([192, 0, 2, 7].into());
        assert_eq!(
            describe_address(&entry, IpSource::Conf),
            "card 3 of server node at 192.0.2.7 (from /etc/hccn.conf)"
        );
    }
}
