//! Host names and ports, and the address at which the ranks of a job reach rank 0.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    ops::Range,
    time::Duration,
};

use super::variables::Variables;
use crate::{Error, ErrorKind, Result, internal::digest, net::Address};
use acl::internal::{Deadline, prelude::*};

/// Below torchrun's usual ports, and below those that Linux gives to outgoing connections.
const DEFAULT_PORTS: Range<u16> = 20000..29000;
const DNS_RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Looks up a host and port. The result is never empty.
pub(crate) fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    look_up(address).map_err(|why| {
        Error::invalid(format!(
            "the address is wrong: {why}; give a host and a port, such as 192.0.2.1:7000"
        ))
    })
}

fn look_up(address: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    let addresses = Vec::from_iter(address.to_socket_addrs()?);
    if addresses.is_empty() {
        return Err(io::Error::other("it names no host"));
    }
    Ok(addresses)
}

/// Where rank 0 listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum RendezvousAddr {
    /// The name of a Unix socket, since all ranks are on this host.
    Local(String),
    Tcp {
        host: String,
        port: u16,
    },
    /// No variable names rank 0's host. That is an error only if the job needs a rendezvous.
    Unknown,
}

impl RendezvousAddr {
    pub(super) fn on_this_host(job: &str) -> Self {
        let user = rustix::process::geteuid().as_raw();
        Self::Local(format!("hccl-rs/{user}/{:016x}", digest(job)))
    }

    pub(super) fn across_hosts(variables: Variables<'_>, job: &str) -> Result<Self> {
        let port = match variables.number(&["HCCL_RS_PORT"])? {
            Some(port) => u16::try_from(port.value)
                .ok()
                .filter(|&port| port != 0)
                .ok_or_else(|| Error::invalid(format!("{port} is not a port from 1 to 65535")))?,
            None => DEFAULT_PORTS.start + (digest(job) % DEFAULT_PORTS.len() as u64) as u16,
        };
        // Under mpirun, the Slurm step holds mpirun's daemons, and none runs on mpirun's own host.
        let under_mpirun =
            variables.has("OMPI_COMM_WORLD_RANK") || variables.has("MPI_LOCALRANKID");
        let nodes = if under_mpirun {
            "SLURM_JOB_NODELIST"
        } else {
            "SLURM_STEP_NODELIST"
        };
        let host = variables
            .text("HCCL_RS_HOST")
            .or_else(|| variables.text("MASTER_ADDR"))
            .or_else(|| variables.text(nodes).map(|list| first_host(&list)));
        Ok(host.map_or(Self::Unknown, |host| {
            let host = host.trim_matches(['[', ']']).to_owned();
            Self::Tcp { host, port }
        }))
    }

    /// The addresses that the other ranks connect to. It retries, since a cluster's DNS may learn a
    /// new pod's name late.
    pub(super) fn resolve(&self, deadline: Deadline) -> Result<Vec<Address>> {
        match self {
            Self::Local(name) => Ok(vec![Address::Local(name.clone())]),
            Self::Tcp { host, port } => loop {
                match look_up((host.as_str(), *port)) {
                    Ok(addresses) => return Ok(addresses.into_iter().map(Address::Tcp).collect()),
                    Err(_) if deadline.pause(DNS_RETRY_INTERVAL) => {}
                    Err(error) => {
                        let error = Error::io(format!("looking up rank 0's host {host:?}"), error);
                        return Err(error.with_kind(ErrorKind::Timeout).with_hint(
                            "set HCCL_RS_HOST to its name or IP address, without a port",
                        ));
                    }
                }
            },
            Self::Unknown => Err(Error::invalid(
                "the job may span hosts, and nothing says where rank 0 runs; give every rank its \
                 host in HCCL_RS_HOST (`mpirun -x HCCL_RS_HOST=NAME` for Open MPI, `-genv \
                 HCCL_RS_HOST NAME` for MPICH)",
            )),
        }
    }

    /// Rank 0's host, if rank 0 listens on every interface.
    ///
    /// A host's own name may resolve to loopback there, and a Kubernetes Service's address is on no
    /// interface. So rank 0 listens on all, unless its host is `localhost` or a loopback address.
    pub(super) fn public_host(&self) -> Option<&str> {
        match self {
            Self::Tcp { host, .. } if loopback_ip(host).is_none() => Some(host),
            _ => None,
        }
    }

    /// The address that rank 0 binds.
    pub(super) fn bind_address(&self, deadline: Deadline) -> Result<Address> {
        let mut addresses = self.resolve(deadline)?;
        let Self::Tcp { host, port } = self else {
            return Ok(addresses.remove(0));
        };
        let is_v6 = |address: &Address| matches!(address, Address::Tcp(SocketAddr::V6(_)));
        let ip = match loopback_ip(host) {
            Some(ip) => ip,
            None if addresses.iter().any(is_v6) => Ipv6Addr::UNSPECIFIED.into(),
            None => Ipv4Addr::UNSPECIFIED.into(),
        };
        Ok(SocketAddr::new(ip, *port).into())
    }

    /// Adds the port that must be reachable to the error of a rendezvous that timed out.
    pub(super) fn with_port_hint(&self, error: Error) -> Error {
        let Self::Tcp { port, .. } = self else {
            return error;
        };
        error.with_hint(format!(
            "if a firewall or a Kubernetes Service is in front of rank 0, declare TCP port {port} \
             there, and give every rank HCCL_RS_PORT={port}"
        ))
    }

    /// An address for any rank's own listener: a free port on the interfaces that rank 0 uses.
    pub(super) fn unused_address(&self, deadline: Deadline) -> Result<Address> {
        match self.bind_address(deadline)? {
            Address::Tcp(address) => Ok(SocketAddr::new(address.ip(), 0).into()),
            Address::Local(_) => Address::unique_local(),
        }
    }

    /// The address that a rank publishes for its listener at `bound`. Rank 0 does not know which of
    /// its addresses the others use, so it publishes loopback, which [`locate`](Self::locate)
    /// replaces.
    pub(super) fn advertise(
        &self,
        bound: &Address,
        rank: usize,
        deadline: Deadline,
    ) -> Result<Address> {
        let Address::Tcp(bound) = bound else {
            return Ok(bound.clone());
        };
        let ip = match rank {
            0 => None,
            _ => self.resolve(deadline)?.iter().find_map(own_ip_towards),
        };
        Ok(SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), bound.port()).into())
    }

    /// Where to connect to a rank that has published `address`. `root_ips` are those of rank 0's
    /// host.
    pub(super) fn locate(address: Address, root_ips: &[IpAddr]) -> Vec<Address> {
        match address {
            Address::Tcp(at) if at.ip().is_loopback() => root_ips
                .iter()
                .map(|&ip| SocketAddr::new(ip, at.port()).into())
                .collect(),
            address => vec![address],
        }
    }
}

fn loopback_ip(host: &str) -> Option<IpAddr> {
    if host.eq_ignore_ascii_case("localhost") {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    host.parse().ok().filter(IpAddr::is_loopback)
}

/// This host's address on the interface that leads to `peer`.
pub(super) fn own_ip_towards(peer: &Address) -> Option<IpAddr> {
    let peer = peer.as_tcp()?;
    let any: IpAddr = match peer {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    // Connecting a datagram socket chooses the route, and sends nothing.
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    Some(socket.local_addr().ok()?.ip().to_canonical())
}

/// `MASTER_PORT`, if the rendezvous should use it as a second port.
///
/// Under Ascend's operator, `MASTER_ADDR` is a Service that forwards only that port. Elsewhere the
/// program's own `torch.distributed` may hold it, so it cannot be the only port. torchrun always
/// holds it.
pub(super) fn master_port(variables: Variables<'_>) -> Option<u16> {
    if variables.has("HCCL_RS_PORT") || variables.has("TORCHELASTIC_RUN_ID") {
        return None;
    }
    variables
        .text("MASTER_PORT")?
        .parse()
        .ok()
        .filter(|&port| port != 0)
}

/// The first host of a Slurm list: `rack1-n07` for `rack[1-2]-n[07,09-12],spare`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    let mut rest = list;
    while let Some((before, after)) = rest
        .split_once('[')
        .filter(|(before, _)| !before.contains(','))
    {
        let (ranges, after) = after.split_once(']').unwrap_or((after, ""));
        host.push_str(before);
        host.extend(ranges.split([',', '-']).next());
        rest = after;
    }
    host.extend(rest.split(',').next());
    host
}
