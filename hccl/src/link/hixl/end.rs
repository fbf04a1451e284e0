//! What a client and a server both do: check their options, and make the communicator.

use std::{
    collections::HashSet,
    fmt,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use acl::internal::{Deadline, prelude::*, trace_hooks};
use cann_sys::COMM_NAME_MAX_LENGTH;

use super::{
    frame::Dialect,
    message::{Connect, Note},
    table::{Description, Merged},
};
use crate::{
    Error, ErrorKind, Result, Secret,
    link::{
        LinkBuilder,
        builder::Offer,
        catalog::MemoryRange,
        device_ip::IpSource,
        location::{Location, explain_prepare_error, lacks_super_device_ids},
        raw::RawComm,
    },
};

/// One end's checked options, and its device's location.
#[derive(Debug)]
pub(super) struct End {
    pub(super) options: LinkBuilder,
    pub(super) offer: Offer,
    location: Location,
}

/// The name of a link's communicator. With two different ones, both ends time out.
#[derive(Clone, Debug)]
pub(super) struct CommName(String);

/// What the two ends tell the mock's trace of order that passes through the host. HIXL's messages
/// have no room for a random token, so each is made of what both ends know.
#[derive(Clone, Copy, Debug)]
pub(super) enum Token<'a> {
    /// The program has started the server of this name.
    Serving(&'a str),
    /// The end with this rank has bound its regions.
    Bound(&'a CommName, usize),
    Note(&'a CommName, &'a Note),
    /// A client of the server of this name has finished its transfers.
    Goodbye(&'a str),
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Serving(server) => write!(f, "hccl-rs-hixl-serving-{server}"),
            Self::Bound(comm, rank) => write!(f, "hccl-rs-hixl-bound-{}-{rank}", comm.0),
            Self::Note(comm, note) => {
                let Note {
                    name, notify_msg, ..
                } = note;
                write!(f, "hccl-rs-hixl-note-{}-{name:?}-{notify_msg:?}", comm.0)
            }
            Self::Goodbye(server) => write!(f, "hccl-rs-hixl-goodbye-{server}"),
        }
    }
}

impl CommName {
    /// The error says what the peer did, whose name is one of the two.
    pub(super) fn new(dialect: Dialect, client: &str, server: &str) -> Result<Self, String> {
        let name = match dialect {
            Dialect::V9_0 => format!("hixl_{client}_{server}"),
            Dialect::V8_5 => format!("{client}_{server}"),
        };
        let is_printable = name.bytes().all(|byte| byte.is_ascii_graphic());
        if is_printable && name.len() < COMM_NAME_MAX_LENGTH as usize {
            Ok(Self(name))
        } else {
            Err("has a name that is too long or unprintable, where HIXL has an address".into())
        }
    }
}

/// The name of the engine at `address`, which has no room for the scope of an IPv6 address.
pub(super) fn name_at(address: SocketAddr) -> String {
    SocketAddr::new(address.ip().to_canonical(), address.port()).to_string()
}

/// A timeout as HIXL takes it: in an `i32`, where 0 would mean HCCL's default.
pub(super) fn to_millis(timeout: Duration) -> i64 {
    timeout.as_millis().clamp(1, i32::MAX as u128) as i64
}

fn require_waived(secret: &Secret) -> Result<()> {
    if secret.is_waived() {
        return Ok(());
    }
    Err(Error::invalid(
        "HIXL and Mooncake have no authentication, so they cannot prove a secret; if you trust \
         everyone who can reach the address, pass `Secret::waived()`",
    ))
}

impl End {
    pub(super) fn new(options: &LinkBuilder, secret: &Secret) -> Result<Self> {
        require_waived(secret)?;
        Ok(Self {
            offer: options.offer()?,
            location: Location::find(options)?,
            options: options.clone(),
        })
    }

    /// `host` is the server id, unless the user has named one.
    pub(super) fn description(&self, host: IpAddr) -> Description {
        let named = self.location.server.clone();
        let server_id = named.unwrap_or_else(|| host.to_canonical().to_string());
        Description::of(&self.location, server_id)
    }

    /// This end's regions, in order of their names. Those that share a registration appear once.
    pub(super) fn regions(&self) -> impl Iterator<Item = &MemoryRange> {
        let mut starts = HashSet::new();
        let all = self.offer.catalog.regions.values();
        all.filter(move |range| starts.insert(range.bytes.start))
    }

    /// Makes the communicator, and binds the regions. It does not contact the peer.
    pub(super) fn bind(&self, merged: &Merged, name: &CommName) -> Result<RawComm> {
        let Merged { text, table, rank } = merged;
        // Only the checks are wanted, since this would write the table in another order.
        table.for_hccl(*rank, self.options.device)?;
        let comm = RawComm::from_text(&self.options, text, *rank, &name.0, &self.offer.regions)?;
        trace_hooks::signal(Token::Bound(name, *rank));
        Ok(comm)
    }

    /// Connects the devices, while the peer does the same. A failure of `watch` ends the wait.
    pub(super) fn prepare(
        &self,
        comm: RawComm,
        merged: &Merged,
        deadline: Deadline,
        watch: impl Fn() -> Result<()>,
    ) -> Result<RawComm> {
        let mut sources = [IpSource::HixlPeer; 2];
        sources[merged.rank] = self.location.ip_source;
        comm.prepare(deadline, watch).map_err(|error| {
            let is_from_hccl = error.code().is_some();
            let error = explain_prepare_error(error, self.options.device, &merged.table, sources);
            if !is_from_hccl || error.kind() != ErrorKind::Timeout {
                error
            } else if lacks_super_device_ids(self.options.device, &merged.table) {
                error.with_hint(
                    "on Atlas A3, a link finds its peer by super_device_id, so the peer must \
                     describe its device in version 1.2",
                )
            } else {
                error.with_hint("both ends need the same HCCL_INTRA_ROCE_ENABLE")
            }
        })
    }
}

impl Connect {
    /// A message that lists no regions.
    pub(super) fn new(name: &str, description: &Description, timeout: i64) -> Self {
        Self {
            addrs: Vec::new(),
            channel_id: name.into(),
            comm_res: description.to_json(),
            share_handles: [],
            timeout,
        }
    }
}
