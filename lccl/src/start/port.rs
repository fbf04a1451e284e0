//! The TCP port on which LCCL's processes find each other.

use std::{
    hash::{BuildHasher, RandomState},
    io,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

use hccl::{Error, ErrorKind, Result};

use crate::config::{DEFAULT_PORT, base_port};
use acl::internal::prelude::*;

/// Where to look for a free domain: above the few that ATB's users number from 0.
const SPARE_DOMAINS: Range<u16> = 1000..2000;

/// The port of `domain`. The sum wraps, as LCCL's does.
pub(super) fn of(domain: u16) -> Result<u16> {
    match base_port()?.wrapping_add(domain) {
        0 => Err(Error::invalid(format!(
            "domain {domain} falls on port 0, where no rank would find another; use another domain"
        ))),
        port => Ok(port),
    }
}

/// The port of `domain` on ranks that do not set `LCAL_COMM_ID`.
pub(super) fn by_default(domain: u16) -> u16 {
    DEFAULT_PORT.wrapping_add(domain)
}

/// A domain whose port was free, and which no other group of ours takes while this lives.
pub(super) struct Claim {
    pub(super) domain: u16,
    _name: UnixListener,
}

impl Claim {
    /// Claims `wanted`, or else any domain. The search starts at random, because the late ranks of
    /// a group that has failed still come to its port, and would fail the next group there.
    pub(super) fn new(wanted: Option<u16>) -> Result<Self> {
        let mut refusal = String::new();
        let mut domains = wanted.map_or_else(|| SPARE_DOMAINS.collect(), |domain| vec![domain]);
        let first = RandomState::new().hash_one(()) as usize % domains.len();
        domains.rotate_left(first);
        for domain in domains {
            let port = of(domain)?;
            match Self::port(port) {
                Ok(_name) => return Ok(Self { domain, _name }),
                Err(error) => refusal = format!("port {port} of domain {domain}: {error}"),
            }
        }
        let message = format!(
            "LCCL cannot listen on {refusal}; use another `Config::with_domain`, or another port \
             in LCAL_COMM_ID"
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    fn port(port: u16) -> io::Result<UnixListener> {
        let name = SocketAddr::from_abstract_name(format!("hccl-rs/lccl/claim-{port}"))?;
        let claim = UnixListener::bind_addr(&name)?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        Ok(claim)
    }
}

#[test]
fn a_domain_that_was_just_given_up_is_not_the_next_choice() {
    let domains = [(); 8].map(|()| Claim::new(None).unwrap().domain);
    assert!(domains.iter().any(|&domain| domain != domains[0]));
}
