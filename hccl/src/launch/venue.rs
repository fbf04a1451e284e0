//! Where the ranks of a job meet rank 0.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    ops::Range,
    time::Duration,
};

use sha2::{Digest, Sha256};

use super::Variables;
use crate::{Error, ErrorKind, Result, net::Address};
use acl::internal::{Deadline, prelude::*};

/// Below torchrun's usual ports, and below those that Linux gives to outgoing connections.
const DEFAULT_PORTS: Range<u16> = 20000..29000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Venue {
    /// All ranks are on this host.
    Local(String),
    Tcp {
        host: String,
        port: u16,
    },
    /// Nothing says where rank 0 is, which matters only to a job that has to meet.
    Unknown,
}

fn digest(job: &str) -> u128 {
    bytemuck::pod_read_unaligned(&Sha256::digest(job)[..16])
}

impl Venue {
    pub(super) fn on_this_host(job: &str) -> Self {
        let user = rustix::process::geteuid().as_raw();
        Self::Local(format!("hccl-rs/{user}/{:032x}", digest(job)))
    }

    pub(super) fn across_hosts(variables: Variables<'_>, job: &str) -> Result<Self> {
        let port = match variables.number(&["HCCL_RS_PORT"])? {
            Some(port) => u16::try_from(port.value)
                .ok()
                .filter(|&port| port != 0)
                .ok_or_else(|| Error::invalid(format!("{port} is not a port from 1 to 65535")))?,
            None => DEFAULT_PORTS.start + (digest(job) % DEFAULT_PORTS.len() as u128) as u16,
        };
        // Under mpirun the step is that of its helpers, which leave out mpirun's own host.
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

    /// The addresses that the other ranks call. A cluster's DNS may learn a name late, so it waits.
    pub(super) fn resolve(&self, deadline: Deadline) -> Result<Vec<Address>> {
        match self {
            Self::Local(name) => Ok(vec![Address::Local(name.clone())]),
            Self::Tcp { host, port } => loop {
                match (host.as_str(), *port).to_socket_addrs() {
                    Ok(addresses) => return Ok(addresses.map(Address::Tcp).collect()),
                    Err(_) if deadline.pause(Duration::from_millis(500)) => {}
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

    /// The address that rank 0 binds.
    ///
    /// A host's own name may resolve to loopback there, and a Kubernetes service's address is on
    /// no interface. So unless the job asks for loopback in so many words, it is every interface.
    pub(super) fn to_bind(&self, deadline: Deadline) -> Result<Address> {
        let mut addresses = self.resolve(deadline)?;
        let Self::Tcp { host, port } = self else {
            return Ok(addresses.remove(0));
        };
        let is_v6 = |address: &Address| matches!(address, Address::Tcp(SocketAddr::V6(_)));
        let ip: IpAddr = match host.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => ip,
            _ if host == "localhost" => Ipv4Addr::LOCALHOST.into(),
            _ if addresses.iter().any(is_v6) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        Ok(SocketAddr::new(ip, *port).into())
    }

    /// A free address of the same reach, for any rank.
    pub(super) fn to_bind_beside(&self, deadline: Deadline) -> Result<Address> {
        self.to_bind(deadline)?.beside()
    }

    /// What a rank that has bound `bound` tells the others. A loopback address stands for rank 0's
    /// host, which cannot tell by which of its addresses it is known.
    pub(super) fn advertise(
        &self,
        bound: &Address,
        rank: usize,
        deadline: Deadline,
    ) -> Result<Address> {
        let Address::Tcp(bound) = bound else {
            return Ok(bound.clone());
        };
        // Connecting a datagram socket sends nothing, and picks the interface towards rank 0.
        let towards = |address: &Address| {
            let socket = UdpSocket::bind((bound.ip(), 0)).ok()?;
            socket.connect(address.as_tcp()?).ok()?;
            Some(socket.local_addr().ok()?.ip().to_canonical())
        };
        let ip = match rank {
            0 => None,
            _ => self.resolve(deadline)?.iter().find_map(towards),
        };
        Ok(SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), bound.port()).into())
    }

    /// Where to call a rank that has advertised `address`.
    pub(super) fn locate(address: Address, first_host: &[Address]) -> Vec<Address> {
        match address {
            Address::Tcp(at) if at.ip().is_loopback() => first_host
                .iter()
                .filter_map(|host| Some(SocketAddr::new(host.as_tcp()?.ip(), at.port()).into()))
                .collect(),
            address => vec![address],
        }
    }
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
