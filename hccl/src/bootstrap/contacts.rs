//! Binding a listener on every rank of a launch, and telling each rank the addresses of all.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use acl::internal::Deadline;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Launch,
    address::{RendezvousAddr, own_ip_towards},
    rendezvous::Session,
};
use crate::{
    Device, Result, Secret,
    internal::random,
    net::{Address, Listener, Protocol},
    watch,
};

/// What a rank needs in order to watch its peers.
pub(crate) struct Contacts {
    /// `None` if this rank could not listen.
    pub(crate) listener: Option<Listener>,
    /// For each rank, the addresses to try. A rank that could not listen has none.
    pub(crate) addresses: Vec<Vec<Address>>,
    /// That of this group alone. The listener does not have it yet.
    pub(crate) secret: Secret,
}

/// The listeners of all ranks, as rank 0 publishes them.
#[derive(Serialize, Deserialize)]
struct Published {
    all: Vec<Option<Address>>,
    /// Rank 0's host may be named by a Service, which does not forward a new port. So rank 0 also
    /// publishes its own addresses, which are tried first.
    root_ips: Vec<IpAddr>,
}

impl Published {
    fn new(all: Vec<Option<Address>>) -> Self {
        let ips = all.iter().flatten().filter_map(own_ip_towards);
        let ips = BTreeSet::from_iter(ips.filter(|ip| !ip.is_loopback()));
        let root_ips = Vec::from_iter(ips);
        Self { all, root_ips }
    }
}

impl Launch {
    /// Binds a listener on every rank, and gives each the addresses of all, in rank order.
    pub(crate) fn listen(
        &self,
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<(Listener, Vec<Vec<Address>>)> {
        let deadline = Deadline::after(timeout);
        let (listener, ours) = self.bind(protocol, deadline)?;
        let publish = |all| Ok(Published::new(all));
        let timeout = deadline.remaining();
        let (published, _) = self.exchange(protocol.name, None, timeout, Some(ours), publish)?;
        Ok((listener, self.locate(published, deadline)?))
    }

    /// Runs a round only to tell the ranks how to watch each other.
    ///
    /// It has a job key of its own. So a rank that comes too late for it disturbs no later round.
    pub(crate) fn exchange_contacts(&self, timeout: Duration) -> Result<Contacts> {
        let launch = Self {
            job: format!("{} (watch)", self.job_key(Deadline::after(timeout))?),
            ..self.clone()
        };
        let ((), contacts, _) = launch.exchange_with_contacts("watch", None, timeout, || Ok(()))?;
        Ok(contacts)
    }

    /// Runs a round that gives every rank what rank 0 makes, and tells them how to watch each
    /// other. That second part never fails it.
    pub(super) fn exchange_with_contacts<R: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        device: Option<Device>,
        timeout: Duration,
        make: impl FnOnce() -> Result<R>,
    ) -> Result<(R, Contacts, Session)> {
        let deadline = Deadline::after(timeout);
        let bound = (self.size > 1).then(|| self.bind(watch::PROTOCOL, deadline));
        let log = |error: &_| tracing::debug!(%error, "this rank cannot listen for its peers");
        let (listener, ours) = bound.and_then(|it| it.inspect_err(log).ok()).unzip();
        let combine = |all| Ok((make()?, Published::new(all), random::bytes::<16>()?));
        let timeout = deadline.remaining();
        let ((made, published, nonce), session) =
            self.exchange(purpose, device, timeout, ours, combine)?;
        let addresses = match listener {
            Some(_) => self.locate(published, Deadline::after(Duration::ZERO)),
            None => Ok(Vec::new()),
        };
        let mut addresses = addresses.unwrap_or_default();
        addresses.resize(self.size, Vec::new());
        let contacts = Contacts {
            listener,
            addresses,
            secret: Secret::new(self.secret().derive(&format!("watch {nonce:?}")))?,
        };
        Ok((made, contacts, session))
    }

    /// A listener on a free port, and the address to publish for it.
    fn bind(&self, protocol: Protocol, deadline: Deadline) -> Result<(Listener, Address)> {
        self.check_secret()?;
        let address = self.address.unused_address(deadline)?;
        let listener = Listener::bind(&address, protocol, &self.secret())?;
        let ours = self
            .address
            .advertise(listener.address(), self.rank, deadline)?;
        Ok((listener, ours))
    }

    fn locate(&self, published: Published, deadline: Deadline) -> Result<Vec<Vec<Address>>> {
        let Published { all, mut root_ips } = published;
        for named in self.address.resolve(deadline)? {
            let ip = named.as_tcp().map(|address| address.ip());
            root_ips.extend(ip.filter(|ip| !root_ips.contains(ip)));
        }
        let locate = |address| RendezvousAddr::locate(address, &root_ips);
        Ok(all
            .into_iter()
            .map(|it| it.map(locate).unwrap_or_default())
            .collect())
    }
}
