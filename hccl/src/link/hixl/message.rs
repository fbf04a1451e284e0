//! HIXL's messages. Fields are in alphabetical order, as HIXL writes them.
//!
//! A parser's error says what the peer did, to follow "the peer at ADDRESS".

use std::str;

use acl::internal::prelude::*;
use serde::{Deserialize, Serialize};

use super::frame::Frame;
use crate::{Error, ErrorKind, Result, link::catalog::MemoryRange};

/// The types of frame in set-up.
pub(super) const CONNECT: i32 = 1;
pub(super) const DISCONNECT: i32 = 2;
pub(super) const STATUS: i32 = 3;

/// The types of frame on an established link.
pub(super) const HEARTBEAT: i32 = 1;
pub(super) const STAGED_TRANSFER: i32 = 2;
pub(super) const NOTE: i32 = 4;
pub(super) const NOTE_ACK: i32 = 5;
pub(super) const PLEASE_DISCONNECT: i32 = 6;
pub(super) const DECLINE: i32 = 7;

/// The CS engine shares the header of set-up. Its client opens with one of these types: a request
/// for endpoints (6 on 9.0, and 5 later), or one to match an endpoint.
const CS_REQUESTS: [i32; 3] = [5, 6, 9];
/// Its server takes our connect for a request to create a channel, and refuses with this type.
const CS_REFUSAL: i32 = 2;

pub(super) const USES_CS: &str = "uses HIXL's CS engine, and hccl-rs speaks only to its comm \
    engine; start Mooncake or vllm-ascend with ASCEND_LOCAL_COMM_RES='{\"version\":\"1.2\"}', or \
    give HIXL no LocalCommRes of version 1.3 and no protocol_desc";

/// The longest name of a note, and its longest message.
const MAX_NOTE_TEXT: usize = 1024;

/// What each end says of itself.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Connect {
    /// The server's regions.
    pub(super) addrs: Vec<Addresses>,
    /// The sender's name.
    pub(super) channel_id: String,
    /// The JSON of a [`Description`](super::table::Description).
    pub(super) comm_res: String,
    /// Only another engine uses it, but 8.5 and 9.0 refuse a message without it.
    #[serde(skip_deserializing)]
    pub(super) share_handles: [u8; 0],
    /// The client's, in milliseconds.
    pub(super) timeout: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Addresses {
    end_addr: usize,
    /// 0 for device memory, and 1 for host memory.
    mem_type: u8,
    start_addr: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Disconnect {
    pub(super) channel_id: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Status {
    error_code: u32,
    error_message: String,
}

#[derive(Serialize)]
pub(super) struct Heartbeat {
    pub(super) msg: u8,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Note {
    pub(super) name: String,
    pub(super) notify_msg: String,
    pub(super) req_id: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct NoteAck {
    pub(super) req_id: u64,
}

#[derive(Serialize)]
pub(super) struct PleaseDisconnect<'a> {
    /// The server's name.
    pub(super) channel_id: &'a str,
    pub(super) req_id: u64,
    pub(super) timeout: i64,
}

/// A client's first frame.
#[derive(Debug)]
pub(super) enum Request {
    Connect(Connect),
    Disconnect(Disconnect),
}

/// A server's frame in set-up.
#[derive(Debug)]
pub(super) enum Answer {
    Connect(Connect),
    Status(Status),
}

impl Request {
    pub(super) fn parse(frame: &Frame) -> Result<Self, String> {
        match frame.kind {
            CONNECT => frame.json().map(Self::Connect),
            DISCONNECT => frame.json().map(Self::Disconnect),
            kind if CS_REQUESTS.contains(&kind) => Err(USES_CS.into()),
            kind => Err(format!("opened with a frame of unknown type {kind}")),
        }
    }
}

impl Answer {
    pub(super) fn parse(frame: &Frame) -> Result<Self, String> {
        match frame.kind {
            CONNECT => frame.json().map(Self::Connect),
            STATUS => frame.json().map(Self::Status),
            CS_REFUSAL => Err(USES_CS.into()),
            kind => Err(format!("answered with a frame of unknown type {kind}")),
        }
    }
}

impl Connect {
    /// The sender's regions, in its order.
    pub(super) fn regions(&self) -> Result<Vec<MemoryRange>, String> {
        let region = |it: &Addresses| {
            let bytes = it.start_addr..it.end_addr;
            if bytes.is_empty() || it.mem_type > 1 {
                return Err(format!("listed a region that cannot be: {it:?}"));
            }
            let host = it.mem_type == 1;
            Ok(MemoryRange { bytes, host })
        };
        self.addrs.iter().map(region).collect()
    }
}

impl From<&MemoryRange> for Addresses {
    fn from(range: &MemoryRange) -> Self {
        Self {
            end_addr: range.bytes.end,
            mem_type: range.host.into(),
            start_addr: range.bytes.start,
        }
    }
}

/// HIXL's codes, and the kind of error that each is at the client.
const CODES: [(u32, ErrorKind, &str); 6] = [
    (103_900, ErrorKind::Refused, "bad parameter"),
    (103_901, ErrorKind::Timeout, "timeout"),
    (103_902, ErrorKind::Disconnected, "not connected"),
    (103_903, ErrorKind::NotReady, "already connected"),
    (103_905, ErrorKind::Unsupported, "unsupported"),
    (203_900, ErrorKind::Unavailable, "out of resources"),
];
const OTHER_FAILURE: u32 = 503_900;

impl Status {
    /// How a server reports `error`. HIXL's client logs the message.
    pub(super) fn failure(error: &Error) -> Self {
        let code = CODES.iter().find(|(_, kind, _)| *kind == error.kind());
        Self {
            error_code: code.map_or(OTHER_FAILURE, |(code, ..)| *code),
            error_message: format!("{:.1000}", error.to_string()),
        }
    }

    /// The server's failure to do `what`, if it had one.
    pub(super) fn check(&self, what: &str) -> Result<()> {
        let code = self.error_code;
        if code == 0 {
            return Ok(());
        }
        let known = CODES.iter().find(|(known, ..)| *known == code);
        let (kind, meaning) = known.map_or((ErrorKind::Vendor, "failure"), |it| (it.1, it.2));
        let error = Error::new(
            kind,
            format!("the server could not {what}: HIXL status {code} ({meaning})"),
        );
        Err(match self.error_message.as_str() {
            "" => error.with_hint("the server's log has the cause"),
            message => error.with_hint(format!("it says {:.1200}", format!("{message:?}"))),
        })
    }
}

impl Note {
    /// The note for a link's notification: a message, or a name, a NUL and a message.
    pub(super) fn from_bytes(bytes: &[u8], req_id: u64) -> Result<Self> {
        let texts = str::from_utf8(bytes).map(|text| text.split_once('\0').unwrap_or(("", text)));
        let note = texts.ok().map(|(name, message)| Self {
            name: name.into(),
            notify_msg: message.into(),
            req_id,
        });
        let is_valid = |note: &Self| note.fits() && !note.notify_msg.contains('\0');
        note.filter(is_valid).ok_or_else(|| {
            Error::invalid(format!(
                "HIXL cannot carry this notification; give a message, or a name, a NUL and a \
                 message, each UTF-8 of up to {MAX_NOTE_TEXT} bytes"
            ))
        })
    }

    pub(super) fn parse(frame: &Frame) -> Result<Self, String> {
        Some(frame.json()?)
            .filter(Self::fits)
            .ok_or_else(|| format!("sent a notification of over {MAX_NOTE_TEXT} bytes"))
    }

    fn fits(&self) -> bool {
        self.name.len().max(self.notify_msg.len()) <= MAX_NOTE_TEXT
    }
}
