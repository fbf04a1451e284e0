//! The TCP port on which LCCL's processes find each other.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

use hccl::{Error, ErrorKind, Result, internal::random};

use crate::config::{DEFAULT_PORT, base_port};
use acl::internal::prelude::*;

/// Where to look for a free domain. ATB's users number theirs from 0, so this starts well above.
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
    /// An abstract socket named after the port. Only one process can bind it, so it is a lock that
    /// the system releases if the process dies.
    _lock: UnixListener,
}

impl Claim {
    /// Claims `wanted`, or else any domain. The search starts at random, because the late ranks of
    /// a group that has failed still come to its port, and would fail the next group there.
    pub(super) fn new(wanted: Option<u16>) -> Result<Self> {
        let mut refusal = String::new();
        let mut domains = wanted.map_or_else(|| SPARE_DOMAINS.collect(), |domain| vec![domain]);
        let first = random::u64()? as usize % domains.len();
        domains.rotate_left(first);
        for domain in domains {
            let port = of(domain)?;
            match Self::lock_port(port) {
                Ok(_lock) => return Ok(Self { domain, _lock }),
                Err(error) => refusal = format!("port {port} of domain {domain}: {error}"),
            }
        }
        let message = format!(
            "LCCL cannot listen on {refusal}; use another `Config::with_domain`, or another port \
             in LCAL_COMM_ID"
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    fn lock_port(port: u16) -> io::Result<UnixListener> {
        let name = SocketAddr::from_abstract_name(format!("hccl-rs/lccl/claim-{port}"))?;
        let lock = UnixListener::bind_addr(&name)?;
        // This only tests that the port is free. LCCL binds it itself.
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        Ok(lock)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Of 200 uniform draws from 1000, about 181 differ and 0.2 repeat the one before. Chance
    /// breaks these bounds less than once in a million runs.
    #[test]
    fn free_domains_are_drawn_from_the_whole_range() {
        let draws = Vec::from_iter((0..200).map(|_| Claim::new(None).unwrap().domain));
        let distinct = BTreeSet::from_iter(draws.iter().copied());
        assert!(distinct.len() >= 150, "{draws:?}");
        let repeats = draws.windows(2).filter(|pair| pair[0] == pair[1]);
        assert!(repeats.count() <= 5, "{draws:?}");
        let quarters = BTreeSet::from_iter(distinct.iter().map(|domain| domain / 250));
        assert_eq!(quarters, BTreeSet::from([4, 5, 6, 7]));
    }

    #[test]
    fn a_domain_is_refused_while_it_is_claimed_or_its_port_is_in_use() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let domain = port.wrapping_sub(base_port().unwrap());
        let claim_kind = || Claim::new(Some(domain)).err().map(|error| error.kind());
        assert_eq!(claim_kind(), Some(ErrorKind::Unavailable));
        drop(listener);
        let claim = Claim::new(Some(domain)).unwrap();
        assert_eq!(claim.domain, domain);
        assert_eq!(claim_kind(), Some(ErrorKind::Unavailable));
        drop(claim);
        assert_eq!(claim_kind(), None);
    }
}
