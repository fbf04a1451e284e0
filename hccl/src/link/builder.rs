//! A link's regions and options, which are fixed before it connects.

use std::{collections::BTreeMap, net::IpAddr, ops::Range, time::Duration};

use acl::{Device, internal::prelude::*};

use super::{Link, PagedCache, Region, catalog::Catalog, steps::STEP_BYTES, support};
use crate::{Error, Result, Secret};

/// Regions and options, from which any number of links can be made.
///
/// HCCL exposes only what was bound before a link connects, so a [`Link`] takes no more regions.
/// Wrong options are reported by the call that connects or listens.
///
/// On CANN 8.5, all links that a process ever makes must be of one device.
#[derive(Clone, Debug)]
#[must_use]
pub struct LinkBuilder {
    pub(super) device: Device,
    regions: Vec<Region>,
    caches: Vec<PagedCache>,
    staging_len: Option<usize>,
    pub(super) timeout: Duration,
    pub(super) peer_timeout: Duration,
    pub(super) traffic_class: Option<u8>,
    pub(super) service_level: Option<u8>,
    pub(super) server_id: Option<String>,
    pub(super) device_ip: Option<IpAddr>,
    pub(super) device_port: Option<u16>,
    pub(super) name: String,
    pub(super) host_ip: Option<IpAddr>,
    pub(super) secret: Option<Secret>,
}

pub(super) const TIMEOUT_SETTING: &str = "`LinkBuilder::with_timeout`";

/// The memory that a link offers to its peer.
#[derive(Debug)]
pub(super) struct Offer {
    /// The regions to bind. Those that share a registration appear once.
    pub(super) regions: Vec<Region>,
    pub(super) catalog: Catalog,
}

impl Link {
    /// Starts to describe links of `device`.
    pub fn builder(device: Device) -> LinkBuilder {
        LinkBuilder {
            device,
            regions: Vec::new(),
            caches: Vec::new(),
            staging_len: None,
            timeout: device.default_timeout(),
            peer_timeout: Duration::from_secs(5),
            traffic_class: None,
            service_level: None,
            server_id: None,
            device_ip: None,
            device_port: None,
            name: "link".into(),
            host_ip: None,
            secret: None,
        }
    }
}

impl LinkBuilder {
    /// Adds a region. This end can transfer within it, and the peer can read and write all of it.
    #[doc(alias = "HcclCommBindMem")]
    pub fn with_region(mut self, region: &Region) -> Self {
        self.regions.push(region.clone());
        self
    }

    /// Tells the peer about a cache, and adds the regions that it lies in.
    pub fn with_cache(mut self, cache: &PagedCache) -> Self {
        self.regions.extend_from_slice(cache.regions());
        self.caches.push(cache.clone());
        self
    }

    /// Sets the bytes of device memory through which each link rearranges the blocks of unlike
    /// caches. It is a region of its own. With 0, such blocks move in many small pieces.
    ///
    /// The default is 16 MiB with a cache from [`PagedCache::from_tensors`], and else 0.
    pub fn with_staging(mut self, byte_len: usize) -> Self {
        self.staging_len = Some(byte_len);
        self
    }

    pub(super) fn staging_len(&self) -> usize {
        let is_needed = self.caches.iter().any(|it| it.block_tokens().is_some());
        (self.staging_len).unwrap_or(if is_needed { STEP_BYTES } else { 0 })
    }

    /// Sets the deadline of connecting, of each transfer and of closing, in place of the runtime's.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets the silence after which the peer counts as dead: 5 s by default, and at least 0.75 s.
    /// A peer whose process ends is noticed at once.
    pub fn with_peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = timeout;
        self
    }

    /// Sets the RDMA traffic class, a multiple of 4, in place of `HCCL_RDMA_TC`.
    pub fn with_rdma_traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = Some(class);
        self
    }

    /// Sets the RDMA service level, 0 to 7, in place of `HCCL_RDMA_SL`.
    pub fn with_rdma_service_level(mut self, level: u8) -> Self {
        self.service_level = Some(level);
        self
    }

    /// Names this end's server, for a link by address. By default that is its IP address, so two
    /// containers of one machine need this to count as one server.
    pub fn with_server_id(mut self, id: impl Into<String>) -> Self {
        self.server_id = Some(id.into());
        self
    }

    /// Gives the address of the device's network port, for a link by address. By default it is
    /// looked up in `/etc/hccn.conf` or, without that file, by `hccn_tool`.
    pub fn with_device_ip(mut self, ip: IpAddr) -> Self {
        self.device_ip = Some(ip);
        self
    }

    /// Sets the port on the device, for a link by address, in place of 16666. Processes that share
    /// a device each need their own.
    pub fn with_device_port(mut self, port: u16) -> Self {
        self.device_port = Some(port);
        self
    }

    /// Tells links by rank table from others between the same devices. Both ends give the same
    /// name, of up to 64 letters, digits, `-`, `_` and `.`.
    pub fn with_name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Gives the address at which peers reach this host, for a link by rank table, in place of the
    /// table's `host_ip` or `server_id`.
    pub fn with_host_ip(mut self, ip: IpAddr) -> Self {
        self.host_ip = Some(ip);
        self
    }

    /// Gives the secret of a link by rank table, in place of `HCCL_RS_SECRET`.
    pub fn with_secret(mut self, secret: &Secret) -> Self {
        self.secret = Some(secret.clone());
        self
    }

    /// The device, and its regions in the order of the peer's [`Link::remote_regions`].
    pub(crate) fn addresses(&self) -> (Device, Vec<Range<usize>>) {
        let named = self
            .regions
            .iter()
            .map(|it| (it.name(), it.bytes().clone()));
        (
            self.device,
            BTreeMap::from_iter(named).into_values().collect(),
        )
    }

    /// If `error` is a timeout of set-up, names the setting that has ended it.
    pub(super) fn name_timeout(&self, error: Error) -> Error {
        if error.code().is_some() {
            return error;
        }
        let is_default = self.timeout == self.device.default_timeout();
        error.with_timeout_setting((!is_default).then_some(TIMEOUT_SETTING))
    }

    /// Makes all checks that need no peer, and lists the memory to expose.
    pub(super) fn offer(&self) -> Result<Offer> {
        support::require_one_sided(self.device)?;
        if let Some(class) = self.traffic_class.filter(|class| class % 4 != 0) {
            let message = format!("the RDMA traffic class {class} is no multiple of 4");
            return Err(Error::invalid(message));
        }
        if let Some(level) = self.service_level.filter(|&level| level > 7) {
            let message = format!("the RDMA service level {level} is above 7");
            return Err(Error::invalid(message));
        }
        if self.regions.is_empty() {
            return Err(Error::invalid(
                "a link needs a region at each end; add one by `with_region` or `with_cache`",
            ));
        }
        if let Some(region) = self.regions.iter().find(|r| r.device() != self.device) {
            return Err(Error::invalid(format!(
                "the region {:?} is of device {}, and the link of device {}",
                region.name(),
                region.device().logical_id(),
                self.device.logical_id()
            )));
        }
        for region in &self.regions {
            region.registration().check()?;
        }
        let catalog = Catalog::new(&self.regions, &self.caches)?;
        support::claim_device(self.device)?;
        let mut regions = self.regions.clone();
        regions.sort_by_key(|region| region.bytes().start);
        regions.dedup_by_key(|region| region.handle());
        Ok(Offer { regions, catalog })
    }
}
