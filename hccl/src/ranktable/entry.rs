//! What a rank table says about one rank.

use std::net::IpAddr;

use super::Address;
use crate::PhysicalId;

/// One rank of a [`RankTable`](super::RankTable).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub(super) rank: usize,
    pub(super) physical_id: PhysicalId,
    pub(super) server_id: Option<String>,
    pub(super) host_ip: Option<Address>,
    pub(super) host_port: Option<u16>,
    pub(super) device_ips: Vec<Address>,
    pub(super) device_port: Option<u16>,
    pub(super) super_pod_id: Option<String>,
    pub(super) super_device_id: Option<u32>,
    pub(super) backup_device_ips: Vec<Address>,
    pub(super) backup_device_port: Option<u16>,
    pub(super) local_id: Option<u32>,
    pub(super) levels: Vec<Level>,
}

impl Entry {
    /// A rank and its card, for [`RankTable::build`](super::RankTable::build).
    pub fn new(rank: usize, physical_id: PhysicalId) -> Self {
        Self {
            rank,
            physical_id,
            server_id: None,
            host_ip: None,
            host_port: None,
            device_ips: Vec::new(),
            device_port: None,
            super_pod_id: None,
            super_device_id: None,
            backup_device_ips: Vec::new(),
            backup_device_port: None,
            local_id: None,
            levels: Vec::new(),
        }
    }

    /// The rank.
    #[doc(alias = "rank_id")]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The card's number in its server, which a process may see under another index.
    #[doc(alias = "device_id")]
    pub fn physical_id(&self) -> PhysicalId {
        self.physical_id
    }

    /// The server's name. Format 2.0 has none.
    pub fn server_id(&self) -> Option<&str> {
        self.server_id.as_deref()
    }

    /// The server's address on the host network.
    pub fn host_ip(&self) -> Option<IpAddr> {
        self.host_ip.as_ref().map(|address| address.ip)
    }

    /// The port on which HCCL listens on the host.
    pub fn host_port(&self) -> Option<u16> {
        self.host_port
    }

    /// The address of the card's own network port: the first, if it has several.
    pub fn device_ip(&self) -> Option<IpAddr> {
        self.device_ips.first().map(|address| address.ip)
    }

    /// The port on which HCCL listens on the card.
    pub fn device_port(&self) -> Option<u16> {
        self.device_port
    }

    /// The super pod that the server belongs to, in format 1.2.
    pub fn super_pod_id(&self) -> Option<&str> {
        self.super_pod_id.as_deref()
    }

    /// The card's number in its super pod, in format 1.2.
    pub fn super_device_id(&self) -> Option<u32> {
        self.super_device_id
    }

    /// Names the server, in at most 64 bytes.
    pub fn with_server_id(mut self, id: impl Into<String>) -> Self {
        self.server_id = Some(id.into());
        self
    }

    /// Sets the server's address. A server takes that of its first rank.
    pub fn with_host_ip(mut self, ip: IpAddr) -> Self {
        self.host_ip = Some(ip.into());
        self
    }

    /// Sets the port on which HCCL listens on the host.
    pub fn with_host_port(mut self, port: u16) -> Self {
        self.host_port = Some(port);
        self
    }

    /// Adds an address of the card's own network port.
    pub fn with_device_ip(mut self, ip: IpAddr) -> Self {
        self.device_ips.push(ip.into());
        self
    }

    /// Sets the port on which HCCL listens on the card. Only libhccd lets ranks share a card,
    /// each with its own port.
    pub fn with_device_port(mut self, port: u16) -> Self {
        self.device_port = Some(port);
        self
    }

    /// Places the card in a super pod, for format 1.2. A server takes the pod of its first rank.
    pub fn with_super_pod(mut self, pod_id: impl Into<String>, super_device_id: u32) -> Self {
        self.super_pod_id = Some(pod_id.into());
        self.super_device_id = Some(super_device_id);
        self
    }

    /// Names the paired card's network port as the backup of this one's, for format 1.2.
    pub fn with_backup(mut self, ip: IpAddr, port: u16) -> Self {
        self.backup_device_ips.push(ip.into());
        self.backup_device_port = Some(port);
        self
    }

    /// Sets the card's number in the topology file, for format 2.0. The default is its physical id.
    pub fn with_local_id(mut self, local_id: u32) -> Self {
        self.local_id = Some(local_id);
        self
    }

    /// Adds a network layer, for format 2.0. Layers must be added in rising order.
    pub fn with_level(mut self, level: Level) -> Self {
        self.levels.push(level);
        self
    }

    /// Where this entry is, in the words of an error.
    pub(super) fn location(&self) -> String {
        match &self.server_id {
            Some(server) => format!("server {server:?}, device {}", self.physical_id),
            None => format!("rank {}, device {}", self.rank, self.physical_id),
        }
    }
}

/// A rank's place in one network layer, for building a table of format 2.0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "level_list")]
pub struct Level {
    pub(super) layer: u32,
    pub(super) instance_id: String,
    pub(super) addresses: Vec<LevelAddress>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LevelAddress {
    pub(super) kind: &'static str,
    pub(super) address: String,
    pub(super) ports: Vec<String>,
}

impl Level {
    /// Layer 0 to 7, and the name of the rank's network in it. Layer 0 is described by the
    /// driver's topology file, and the others are Clos networks.
    pub fn new(layer: u32, instance_id: impl Into<String>) -> Self {
        Self {
            layer,
            instance_id: instance_id.into(),
            addresses: Vec::new(),
        }
    }

    /// Adds an IP address, with its ports as `"die/port"`.
    pub fn with_ip(self, ip: IpAddr, ports: &[&str]) -> Self {
        let kind = if ip.is_ipv4() { "IPV4" } else { "IPV6" };
        self.with_address(kind, ip.to_string(), ports)
    }

    /// Adds a 128-bit endpoint id, with its ports as `"die/port"`.
    pub fn with_eid(self, eid: u128, ports: &[&str]) -> Self {
        self.with_address("EID", format!("{eid:032x}"), ports)
    }

    fn with_address(mut self, kind: &'static str, address: String, ports: &[&str]) -> Self {
        let ports = ports.iter().map(|&port| port.to_owned()).collect();
        self.addresses.push(LevelAddress {
            kind,
            address,
            ports,
        });
        self
    }
}
