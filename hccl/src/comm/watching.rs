//! Letting the ranks of a group from root info or a rank table watch each other.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::Comm;
use crate::{
    Error, Result, Secret,
    bootstrap::Contacts,
    internal::{prelude::*, random},
    net::Listener,
    watch::{PROTOCOL, Watch},
};

impl Comm {
    /// Has the ranks watch each other over the host's network, as those from a launcher or from
    /// [`spawn`](crate::spawn) do without it. A rank that dies, or makes another call than its
    /// peers, then fails the group within 3 s, and a timeout says what the other ranks were doing.
    ///
    /// It is a collective. Each rank listens on a free port of `host_ip`, at which the others must
    /// be able to reach it. The secret is made for this group, and is exchanged between the
    /// devices. It covers the sub-groups that are made afterwards.
    ///
    /// Ranks that cannot reach each other are not watched, and that fails nothing.
    ///
    /// # Errors
    /// `InvalidInput` on a sub-group, and `Unavailable` if this host has no such address. The
    /// communicator stays usable after both. Any other error is that of the collective.
    pub fn watch_peers(&self, host_ip: IpAddr) -> Result<()> {
        self.state.method("watch_peers", || {
            if self.sub_groups.is_sub_group() {
                return Err(Error::invalid(
                    "a sub-group is watched with its parent; call this on the parent, before you \
                     split it",
                ));
            }
            let bound = if host_ip.is_unspecified() {
                Err(Error::invalid(format!(
                    "no peer can connect to {host_ip}; give an address of this host"
                )))
            } else {
                let address = SocketAddr::new(host_ip, 0).into();
                Listener::bind(&address, PROTOCOL, &Secret::waived())
            };
            // A rank that cannot listen still takes part, with port 0.
            let address = bound.as_ref().ok().and_then(|it| it.address().as_tcp());
            let port = address.map_or(0, |address| address.port());
            let ip = match host_ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            let key = random::u64()?.cast_signed();
            let ips = self.all_gather_words(self.timeout(), bytemuck::cast(ip.octets()))?;
            let rest = self.all_gather_words(self.timeout(), [port.into(), key])?;
            let addresses = ips.iter().zip(&rest).map(|(&ip, &[port, _])| {
                let ip = Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(ip)).to_canonical();
                Vec::from_iter((port != 0).then(|| SocketAddr::new(ip, port as u16).into()))
            });
            let contacts = Contacts {
                listener: Some(bound?),
                addresses: addresses.collect(),
                secret: Secret::new(format!("{rest:?}"))?,
            };
            if self.watch.get().is_none() {
                self.join_watch(Watch::over_network(contacts, &self.state));
            }
            Ok(())
        })
    }

    /// Keeps the watch that this has been added to, for its sub-groups.
    pub(crate) fn join_watch(&self, watch: Option<Watch>) {
        if let Some(watch) = watch {
            let _ = self.watch.set(watch);
        }
    }
}
