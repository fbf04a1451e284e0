//! An IP address as the formats with servers write it.

use std::{fmt, net::IpAddr};

/// An IP address, which may name its network interface: `fe80::1%eth0`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub(super) ip: IpAddr,
    interface: Option<String>,
}

impl Address {
    pub(super) const EXPECTED: &str = "an IPv4 or IPv6 address, which may end in %INTERFACE";

    pub(super) fn parse(text: &str) -> Option<Self> {
        let (ip, interface) = match text.split_once('%') {
            Some((_, "")) => return None,
            Some((ip, interface)) => (ip, Some(interface.to_owned())),
            None => (text, None),
        };
        let ip = ip.parse().ok()?;
        Some(Self { ip, interface })
    }

    /// HCCL takes `0.0.0.0` to mean that there is no address.
    pub(super) fn is_placeholder(&self) -> bool {
        self.ip.is_ipv4() && self.ip.is_unspecified()
    }
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        Self {
            ip,
            interface: None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.interface {
            Some(interface) => write!(f, "{}%{interface}", self.ip),
            None => self.ip.fmt(f),
        }
    }
}
