//! Links by rank table.
//!
//! Each pair of ranks gets a communicator of its own, so that one peer's death harms no other link.
//! Once its devices are connected, the lower rank passes the higher an invitation through HCCL: the
//! address and a fresh secret of the control channel.
//!
//! The user's secret is part of the communicator's name, so HCCL connects no peer without it. That
//! check must come first, because the regions are exposed as soon as the devices are connected. The
//! control channel's key is derived from both secrets.

use std::net::{IpAddr, SocketAddr};

use acl::{
    Device, call,
    internal::{
        Deadline, RawHandle,
        prelude::*,
        trace_hooks::{awaited, signal},
    },
};
use cann_sys::{HcclMemDesc, HcclMemDescs};
use serde::{Deserialize, Serialize};

use super::{
    Link, LinkBuilder, Path,
    catalog::{Catalog, LinkId},
    device_ip::IpSource,
    dial::{PROTOCOL, agree},
    handle::Parts,
    location::{explain_prepare_error, with_super_device_ids},
    raw::RawComm,
    trace::Bound,
};
use crate::{
    Error, ErrorKind, Result, Secret,
    internal::random,
    net::{self, Address, Framed},
    ranktable::RankTable,
};

/// A descriptor starts with its owner's rank and its receiver's. HCCL passes the rest through.
const HEADER_BYTES: usize = 8;
const DESCRIPTOR_BYTES: usize = size_of::<HcclMemDesc>();
/// `HcclExchangeMemDesc` writes as many descriptors as the peer sends, whatever the array's length.
/// A link's peer sends one. We leave room for as many as HCCL itself does in `HcclCommPrepare`.
const MAX_DESCRIPTORS: usize = 256;

#[derive(Serialize, Deserialize)]
struct Invitation {
    id: LinkId,
    address: Address,
    secret: String,
}

impl LinkBuilder {
    /// Makes a link to every other rank of `table`, in rank order. All ranks call it, and it
    /// blocks.
    ///
    /// The builder's device must be the card that the table gives `rank`. The control channels
    /// listen on the table's address for this host, each under a fresh secret that HCCL carries.
    ///
    /// It needs the secret, trusts the other ranks, and fails, as [`pair`](Self::pair) does.
    pub fn join(&self, table: &RankTable, rank: usize) -> Result<Vec<Link>> {
        if table.len() < 2 {
            let message = "the rank table has one rank, and a link needs two";
            return Err(Error::invalid(message).in_call("join"));
        }
        let peers = (0..table.len()).filter(|&peer| peer != rank);
        peers.map(|peer| self.pair(table, rank, peer)).collect()
    }

    /// Makes the link between two ranks of `table`, which both call it. It blocks.
    ///
    /// To link with a peer again after its restart, first drop the old link and its transfers.
    ///
    /// # Trust
    /// Both ranks must have the same `HCCL_RS_SECRET`, or [`with_secret`](Self::with_secret). If
    /// the control channel's address is not loopback, they need one, or its waiver.
    ///
    /// A peer with the secret can read and write all of the regions. It is also trusted to send at
    /// most 256 descriptors while connecting, where hccl-rs sends one: `HcclExchangeMemDesc` checks
    /// no length, so more would overwrite memory of this process. [`listen`](Self::listen) and
    /// [`connect`](Self::connect) do not use that call.
    ///
    /// # Errors
    /// - `InvalidInput`: a rank, an option or a region is wrong, the device is not the table's
    ///   card, an A3 table lacks the `super_device_id` of a card that this process does not see, a
    ///   secret is needed, or these ranks already have a link of this name.
    /// - `Timeout`: the peer did not call it, has another secret, or the two devices could not
    ///   reach each other.
    /// - `Refused`: the peer is no hccl-rs link.
    /// - `Unsupported`: this release, chip or pair of cards has no one-sided transfer.
    /// - The kind of the peer's error, if it could not set up its end.
    #[doc(alias = "HcclExchangeMemDesc")]
    pub fn pair(&self, table: &RankTable, rank: usize, peer: usize) -> Result<Link> {
        self.link_ranks(table, rank, peer).map_err(|error| {
            let error = match error.kind() {
                ErrorKind::Timeout => error.with_hint(format!(
                    "rank {peer} must link with the same table, name and secret \
                     (HCCL_RS_SECRET), and reach this host"
                )),
                _ => error,
            };
            self.name_timeout(error).in_call("pair").on_rank(rank)
        })
    }

    fn link_ranks(&self, whole: &RankTable, rank: usize, peer: usize) -> Result<Link> {
        let offer = self.offer()?;
        let deadline = Deadline::after(self.timeout);
        self.check_ranks(whole, rank, peer)?;
        let table = whole.pair(rank, peer)?;
        let side = usize::from(rank > peer);
        let user_secret = self.user_secret(&table)?;
        let host = (side == 0)
            .then(|| self.invite(&table, &user_secret))
            .transpose()?;
        let for_hccl = with_super_device_ids(self.device, &table)?;
        let low = rank.min(peer);
        let high = rank.max(peer);
        let version = PROTOCOL.version;
        let name = format!("hccl-rs-link{version}-{}-{low}-{high}", self.name);
        let name = format!("{name}-{:.16}", user_secret.derive(&name));
        let comm =
            RawComm::new(self, &for_hccl, side, &name, &offer.regions).map_err(
                |error| {
                    match error
                .kind()
            {
                ErrorKind::InvalidInput => error.with_hint(
                    "if these ranks are linked already, drop that link and its transfers, or use \
                     `with_name`",
                ),
                _ => error,
            }
                },
            )?;
        let comm = comm.prepare(deadline, || Ok(())).map_err(|error| {
            explain_prepare_error(error, self.device, &table, [IpSource::RankTable; 2])
        })?;
        let ours = serde_json::to_vec(&host.as_ref().map(|(_, invitation)| invitation));
        let ours = ours.map_err(Error::other)?;
        let device = self.device;
        // SAFETY: `blocking` keeps the communicator live, and selects its device.
        let swap =
            move |comm, seconds| unsafe { exchange_descriptor(device, comm, side, &ours, seconds) };
        let (comm, theirs) = comm.blocking("HcclExchangeMemDesc", deadline, || Ok(()), swap)?;

        let (id, mut channel, catalog): (_, _, Catalog) = match host {
            Some((mut listener, invitation)) => {
                let (channel, catalog) = listener.accept(deadline)?;
                channel.send(&offer.catalog, deadline)?;
                (invitation.id, channel, catalog)
            }
            None => {
                let Invitation {
                    id,
                    address,
                    secret,
                } = serde_json::from_slice(&theirs).map_err(|_| foreign_peer_error())?;
                let secret = Secret::new(user_secret.derive(&secret))?;
                let mut channel =
                    net::connect(&[address], PROTOCOL, &secret, &offer.catalog, deadline)?;
                let catalog = channel.recv(deadline)?;
                (id, channel, catalog)
            }
        };
        signal(Bound(id, side));
        agree(&mut channel, catalog.check(), false, deadline)?;
        awaited(Bound(id, 1 - side));
        let parts = Parts {
            comm,
            transport: Framed::new(channel, self.peer_timeout),
            id,
            rank: side,
            path: Path::of(self.device, &table),
            peer_rank: Some(peer),
            peer: catalog,
        };
        Link::new(self, &offer, parts)
    }

    fn check_ranks(&self, table: &RankTable, rank: usize, peer: usize) -> Result<()> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if self.name.len() > 64 || !self.name.bytes().all(plain) {
            return Err(Error::invalid(format!(
                "the name {:?} must be up to 64 letters, digits, '-', '_' and '.'",
                self.name
            )));
        }
        let Some(entry) = table
            .rank(rank)
            .filter(|_| peer < table.len() && peer != rank)
        else {
            return Err(Error::invalid(format!(
                "a link needs two different ranks below the table's {}, not {rank} and {peer}",
                table.len()
            )));
        };
        match self.device.physical_id()? {
            card if card == entry.physical_id() => Ok(()),
            card => Err(Error::invalid(format!(
                "the table puts this rank on card {}, but the link's device {} is card {card}; \
                 `Device::from_physical_id` finds the right one",
                entry.physical_id(),
                self.device.logical_id()
            ))),
        }
    }

    /// The IP address of the control channel of a table of two, unless it is a local socket or
    /// unknown.
    fn control_ip(&self, table: &RankTable) -> Option<IpAddr> {
        let entry = &table.ranks()[0];
        let in_table = entry.host_ip().or_else(|| entry.server_id()?.parse().ok());
        self.host_ip
            .or(in_table.filter(|_| table.server_count() != Some(1)))
    }

    fn user_secret(&self, table: &RankTable) -> Result<Secret> {
        let secret = self.secret.clone().or_else(Secret::set_by_user);
        match (secret, self.control_ip(table)) {
            (Some(secret), _) => Ok(secret),
            (None, Some(ip)) if !ip.is_loopback() => Err(Error::invalid(format!(
                "the link uses the address {ip}, which other hosts can reach, so it needs a \
                 secret that you set; {}",
                Secret::HOW_TO_SET
            ))),
            (None, _) => Ok(Secret::waived()),
        }
    }

    /// Listens as rank 0 of a table of two.
    fn invite(
        &self,
        table: &RankTable,
        user_secret: &Secret,
    ) -> Result<(net::Listener, Invitation)> {
        let remedy = "name this host's address by `with_host_ip`";
        let address = match self.control_ip(table) {
            Some(ip) => SocketAddr::new(ip, 0).into(),
            None if table.server_count() == Some(1) => Address::unique_local()?,
            None => {
                let message = "the table has no host_ip for this rank, nor an IP as its server_id";
                return Err(Error::invalid(message).with_hint(remedy));
            }
        };
        let secret = format!("{:016x}{:016x}", random::u64()?, random::u64()?);
        let listener = net::Listener::bind(
            &address,
            PROTOCOL,
            &Secret::new(user_secret.derive(&secret))?,
        )
        .map_err(|error| error.with_hint(remedy))?;
        let invitation = Invitation {
            id: LinkId::new()?,
            address: listener.address().clone(),
            secret,
        };
        Ok((listener, invitation))
    }
}

fn foreign_peer_error() -> Error {
    let message =
        "the peer's descriptors are not those of an hccl-rs link; use hccl-rs at both ends";
    Error::new(ErrorKind::Refused, message)
}

/// Swaps one descriptor's worth of JSON with the other rank.
///
/// # Safety
/// `comm` must be live and prepared, with `device` selected.
unsafe fn exchange_descriptor(
    device: Device,
    comm: RawHandle,
    rank: usize,
    ours: &[u8],
    seconds: i32,
) -> Result<Vec<u8>> {
    let rank = rank as u32;
    let peer = 1 - rank;
    let mut bytes = [&rank.to_ne_bytes(), &peer.to_ne_bytes(), ours].concat();
    bytes.resize(DESCRIPTOR_BYTES, b' ');
    let mut inbox = vec![0u8; MAX_DESCRIPTORS * DESCRIPTOR_BYTES];
    let list = |bytes: &mut [u8]| HcclMemDescs {
        arrayLength: (bytes.len() / DESCRIPTOR_BYTES) as u32,
        array: bytes.as_mut_ptr().cast(),
    };
    let mut local = list(&mut bytes);
    let mut remote = list(&mut inbox);
    let mut count = 0;
    // SAFETY: a descriptor's alignment is 1. The peer, which HCCL admitted under this protocol's
    // name, sends no more than `inbox` holds.
    unsafe {
        call!(
            device.api(),
            HcclExchangeMemDesc(
                comm.raw(),
                peer,
                &mut local,
                seconds,
                &mut remote,
                &mut count
            )
        )
    }?;
    (count == 1)
        .then(|| inbox[HEADER_BYTES..DESCRIPTOR_BYTES].to_vec())
        .ok_or_else(foreign_peer_error)
}
