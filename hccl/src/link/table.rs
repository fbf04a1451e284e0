//! Links by rank table.
//!
//! Each pair of ranks gets a communicator of its own, so that one peer's death harms no other link.
//! Once its devices are connected, the lower rank passes the higher an invitation through HCCL: the
//! address and a fresh secret of the control channel.

use std::net::SocketAddr;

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
    location::explain_prepare_error,
    raw::RawComm,
    trace::Bound,
};
use crate::{
    Error, ErrorKind, Result, Secret,
    internal::random,
    net::{self, Address},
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
    /// It trusts the other ranks, and fails, as [`pair`](Self::pair) does.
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
    /// HCCL admits whoever connects from the peer's device under this link's name. That peer can
    /// read and write all of the regions. It is also trusted to send at most 256 descriptors while
    /// connecting, where hccl-rs sends one: `HcclExchangeMemDesc` checks no length, so more would
    /// overwrite memory of this process. [`listen`](Self::listen) and [`connect`](Self::connect) do
    /// not use that call.
    ///
    /// # Errors
    /// - `InvalidInput`: a rank, an option or a region is wrong, the device is not the table's
    ///   card, or these ranks already have a link of this name.
    /// - `Timeout`: the peer did not call it, or the two devices could not reach each other.
    /// - `Refused`: the peer is no hccl-rs link, or could not set up its end.
    /// - `Unsupported`: this release, chip or pair of cards has no one-sided transfer.
    #[doc(alias = "HcclExchangeMemDesc")]
    pub fn pair(&self, table: &RankTable, rank: usize, peer: usize) -> Result<Link> {
        self.link_ranks(table, rank, peer).map_err(|error| {
            let error = match error.kind() {
                ErrorKind::Timeout => error.with_hint(format!(
                    "rank {peer} must link with the same table and name, and reach this host"
                )),
                _ => error,
            };
            error.in_call("pair").on_rank(rank)
        })
    }

    fn link_ranks(&self, whole: &RankTable, rank: usize, peer: usize) -> Result<Link> {
        let offer = self.offer()?;
        let deadline = Deadline::after(self.timeout);
        self.check_ranks(whole, rank, peer)?;
        let table = whole.pair(rank, peer)?;
        let side = usize::from(rank > peer);
        let host = (side == 0).then(|| self.invite(&table)).transpose()?;
        let low = rank.min(peer);
        let high = rank.max(peer);
        let version = PROTOCOL.version;
        let name = format!("hccl-rs-link{version}-{}-{low}-{high}", self.name);
        let comm =
            RawComm::new(self, &table, side, &name, &offer.regions).map_err(|error| match error
                .kind()
            {
                ErrorKind::InvalidInput => error.with_hint(
                    "if these ranks are linked already, drop that link and its transfers, or use \
                     `with_name`",
                ),
                _ => error,
            })?;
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
                let secret = Secret::new(secret)?;
                let mut channel =
                    net::connect(&[address], PROTOCOL, &secret, &offer.catalog, deadline)?;
                let catalog = channel.recv(deadline)?;
                (id, channel, catalog)
            }
        };
        signal(Bound(id, side));
        agree(&mut channel, catalog.check(), deadline)?;
        awaited(Bound(id, 1 - side));
        let parts = Parts {
            comm,
            channel,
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

    /// Listens as rank 0 of a table of two.
    fn invite(&self, table: &RankTable) -> Result<(net::Listener, Invitation)> {
        let entry = &table.ranks()[0];
        let in_table = entry.host_ip().or_else(|| entry.server_id()?.parse().ok());
        let remedy = "name this host's address by `with_host_ip`";
        let address = match (self.host_ip, in_table) {
            (None, _) if table.server_count() == Some(1) => {
                Address::Local(String::new()).beside()?
            }
            (Some(ip), _) | (None, Some(ip)) => SocketAddr::new(ip, 0).into(),
            (None, None) => {
                let message = "the table has no host_ip for this rank, nor an IP as its server_id";
                return Err(Error::invalid(message).with_hint(remedy));
            }
        };
        let secret = format!("{:016x}{:016x}", random::u64()?, random::u64()?);
        let listener = net::Listener::bind(&address, PROTOCOL, &Secret::new(&secret)?)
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
