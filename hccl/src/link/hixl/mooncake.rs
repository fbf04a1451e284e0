//! Mooncake's handshake (`P2PHANDSHAKE`): one request and one reply, which names the HIXL engines
//! of a process.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use acl::internal::{Deadline, prelude::*};
use serde::{Deserialize, Serialize};

use super::{
    client::retry,
    end::name_at,
    frame::{Frame, Framing, Reader},
    server::Engine,
    service::Handler,
};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::resolve,
    net::{self, Socket},
};

/// The type of the request and of the reply.
const METADATA: i32 = 1;
const PROTOCOL: &str = "ascend";

/// What Mooncake calls a segment's descriptor, with the fields that its Ascend transport reads.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Segment {
    #[serde(skip_deserializing)]
    buffers: Vec<Buffer>,
    name: String,
    protocol: String,
    rank_info: RankInfo,
}

#[derive(Debug, Serialize)]
struct Buffer {
    addr: usize,
    /// The index of its engine. Without it, Mooncake 0.3.13 warns of every range that it moves.
    device_id: usize,
    length: usize,
    /// Where the memory is. `*` is anywhere.
    name: &'static str,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct RankInfo {
    endpoints: Vec<String>,
}

/// Asks the Mooncake transfer engine at `session` for the addresses of its HIXL engines, to give to
/// [`connect_hixl`](crate::link::LinkBuilder::connect_hixl).
///
/// The list is never empty. A worker of vllm-ascend has one engine, and a process with several
/// lists them by device. It keeps trying while nobody listens, up to `timeout`.
///
/// The answer is not authenticated, and may name any address.
///
/// # Errors
/// - `InvalidInput`: `session` is no address.
/// - `Timeout`: nobody answered.
/// - `Refused`: the peer is not Mooncake, or does not use its Ascend transport.
#[doc(alias = "mooncake", alias = "P2PHANDSHAKE")]
pub fn find_engines(session: impl ToSocketAddrs, timeout: Duration) -> Result<Vec<SocketAddr>> {
    let deadline = Deadline::after(timeout);
    let ask = |address: SocketAddr| {
        let socket = net::dial(&address.into(), deadline)?;
        // Mooncake sends its own descriptor here, and ignores ours.
        let sent = Framing::Mooncake.send(&socket, METADATA, &serde_json::Map::new(), deadline);
        match sent.and_then(|()| Reader::default().recv(&socket, Framing::Mooncake, deadline)) {
            Ok(reply) => parse_engines(&reply).map_err(|why| socket.refuse(why)),
            Err(error) if error.kind() == ErrorKind::Timeout => Err(error),
            Err(error) => Err(error.with_kind(ErrorKind::Refused).with_hint(
                "give the port of Mooncake's handshake, which vllm-ascend calls `te_rpc_port`",
            )),
        }
    };
    resolve(session)
        .and_then(|addresses| retry(&addresses, deadline, ask))
        .map_err(|error| error.in_call("find_engines"))
}

/// The error says what the peer did.
pub(super) fn parse_engines(reply: &Frame) -> Result<Vec<SocketAddr>, String> {
    if reply.kind != METADATA {
        return Err(format!(
            "answered with a frame of type {}, which is not Mooncake's metadata",
            reply.kind
        ));
    }
    let segment: Segment = reply.json()?;
    let quoted = |text: &str| format!("{:.80}", format!("{text:?}"));
    if segment.protocol != PROTOCOL {
        return Err(format!(
            "has the Mooncake protocol {}; start its transfer engine with {PROTOCOL:?}",
            quoted(&segment.protocol)
        ));
    }
    if segment.rank_info.endpoints.is_empty() {
        return Err("names no HIXL engine; it needs Mooncake's Ascend direct transport".into());
    }
    let address = |name: &String| {
        name.parse().map_err(|_| {
            format!(
                "names the engine {}, which is no IP address and port",
                quoted(name)
            )
        })
    };
    segment.rank_info.endpoints.iter().map(address).collect()
}

/// Gives every caller the same reply.
pub(super) struct Announcer {
    engine: Arc<Engine>,
    reply: Vec<u8>,
}

impl Announcer {
    pub(super) fn new(engine: Arc<Engine>, session: SocketAddr) -> Result<Self> {
        let buffers = engine.end.regions().map(|region| Buffer {
            addr: region.bytes.start,
            device_id: 0,
            length: region.bytes.len(),
            name: "*",
        });
        let segment = Segment {
            buffers: buffers.collect(),
            name: name_at(session),
            protocol: PROTOCOL.into(),
            rank_info: RankInfo {
                endpoints: vec![engine.name.clone()],
            },
        };
        let reply = Framing::Mooncake.encode(METADATA, &segment)?;
        Ok(Self { engine, reply })
    }
}

impl Handler for Announcer {
    type Request = ();

    fn read(&self, socket: &Socket, reader: &mut Reader) -> Result<Option<()>> {
        match reader.read(socket, Framing::Mooncake)? {
            Some(Frame { kind, .. }) if kind != METADATA => Err(socket.refuse(format!(
                "sent a Mooncake request of type {kind}, and only metadata is served"
            ))),
            request => Ok(request.map(drop)),
        }
    }

    fn serve(&self, socket: Socket, (): ()) {
        let deadline = Deadline::after(self.engine.end.options.peer_timeout);
        if let Err(error) = socket.write_all(&self.reply, deadline) {
            self.note_refusal(&error);
        }
    }

    fn note_refusal(&self, error: &Error) {
        self.engine.note_refusal(error);
    }
}
