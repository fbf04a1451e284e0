//! Telling a peer that a step of set-up has failed.

use std::{fmt, time::Duration};

use acl::internal::{Deadline, prelude::*};
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, net::Channel};

/// How long a side that has failed waits for the peer's outcome. If it closed the socket with that
/// message unread, the kernel would reset the connection, and the peer could lose our message.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

/// The kinds of error, numbered as on the wire. Add new kinds at the end.
const KINDS: [ErrorKind; 13] = [
    ErrorKind::Other,
    ErrorKind::InvalidInput,
    ErrorKind::Unsupported,
    ErrorKind::Unavailable,
    ErrorKind::NotReady,
    ErrorKind::Timeout,
    ErrorKind::Poisoned,
    ErrorKind::Disconnected,
    ErrorKind::Refused,
    ErrorKind::OutOfMemory,
    ErrorKind::Vendor,
    ErrorKind::Io,
    ErrorKind::Panic,
];

/// An error in the form in which it is sent to a peer.
///
/// The rendezvous, [`HostGroup`](super::HostGroup), links and messaging all send it, so a change
/// needs a new version of each of their protocols.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WireError {
    /// An index into [`KINDS`].
    kind: usize,
    message: String,
    code: Option<i32>,
    vendor_message: Option<String>,
}

impl WireError {
    /// Keeps the kind, the text, and the vendor's code and message.
    pub fn new(error: &Error) -> Self {
        // The receiver's error prints the vendor's message, so the text must not hold it too.
        let message = match error.code() {
            Some(code) => error.clone().with_code(code, None).to_string(),
            None => error.to_string(),
        };
        let kind = KINDS.iter().position(|&kind| kind == error.kind());
        Self {
            kind: kind.unwrap_or_default(),
            message,
            code: error.code(),
            vendor_message: error.vendor_message().map(str::to_owned),
        }
    }

    /// The kind of the sender's error.
    pub fn kind(&self) -> ErrorKind {
        KINDS.get(self.kind).copied().unwrap_or(ErrorKind::Other)
    }

    /// The receiver's error. Its message starts with `context`, such as "rank 2 reports".
    pub fn to_error(&self, context: impl fmt::Display) -> Error {
        let error = Error::new(self.kind(), format!("{context}: {}", self.message));
        match self.code {
            Some(code) => error.with_code(code, self.vendor_message.clone()),
            None => error,
        }
    }
}

/// How a step went at one end.
pub(super) type Outcome = Result<(), WireError>;

pub(super) fn outcome_of<T>(result: &Result<T>) -> Outcome {
    result.as_ref().map(drop).map_err(WireError::new)
}

/// Exchanges the result of a step with the peer, and fails unless it succeeded at both ends.
///
/// This end's own error comes first. `peer_failed` makes the error for a failure of the peer.
pub(crate) fn agree<T>(
    channel: &mut Channel,
    ours: Result<T>,
    deadline: Deadline,
    peer_failed: impl FnOnce(WireError) -> Error,
) -> Result<T> {
    let sent = channel.send(&outcome_of(&ours), deadline);
    let deadline = match ours {
        Ok(_) => deadline,
        Err(_) => deadline.min(Deadline::after(DRAIN_TIMEOUT)),
    };
    // Read even if the send failed: a peer that has closed its end may have sent the reason first.
    let theirs = channel.recv::<Outcome>(deadline);
    match (ours, theirs) {
        // `Disconnected` usually follows from the peer's failure, which says more.
        (Err(error), _) if error.kind() != ErrorKind::Disconnected => Err(error),
        (_, Ok(Err(failure))) => Err(peer_failed(failure)),
        (ours, theirs) => ours.and_then(|value| sent.and(theirs).map(|_| value)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_gets_the_kind_the_code_and_the_vendors_message_once() {
        for kind in KINDS {
            let sent = Error::new(kind, "no room").with_code(207001, Some("EL0004".into()));
            let json = serde_json::to_string(&WireError::new(&sent.on_rank(2))).unwrap();
            let received: WireError = serde_json::from_str(&json).unwrap();
            let error = received.to_error("the peer failed");
            assert_eq!(error.kind(), kind);
            assert_eq!(error.code(), Some(207001));
            assert_eq!(error.vendor_message(), Some("EL0004"));
            assert_eq!(
                error.to_string(),
                "the peer failed: rank 2: no room. CANN says: EL0004"
            );
        }
    }
}
