//! The mutual challenge with which every connection starts.
//!
//! ```text
//! caller   -> hello             magic, versions, protocol, whether it has a secret, nonce
//! listener -> hello
//! caller   -> proof             HMAC(secret, "caller", both hellos)
//! listener -> proof             HMAC(secret, "listener", both hellos), or zeros to refuse
//! ```
//!
//! The caller proves first, so merely connecting yields nothing to try guesses against.

use hmac::{Hmac, Mac};
use rustix::event::PollFlags;
use sha2::Sha256;

use super::{Secret, Socket};
use crate::{Error, Result};
use acl::internal::Deadline;

/// What the two ends talk about. They must agree on the name and the version.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Protocol {
    /// At most 16 bytes.
    pub(crate) name: &'static str,
    /// Raise it whenever a message changes.
    pub(crate) version: u8,
    /// The largest message, as JSON, that either end sends or accepts.
    pub(crate) max_message: u32,
}

const MAGIC: &[u8; 7] = b"hccl-rs";
/// The version of the handshake and of the framing.
const WIRE_VERSION: u8 = 1;
const PROOF_LEN: usize = 32;
const HELLO_LEN: usize = size_of::<Hello>();

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Hello {
    magic: [u8; 7],
    wire_version: u8,
    name: [u8; 16],
    version: u8,
    has_secret: u8,
    nonce: [u8; 32],
}

impl Hello {
    fn new(protocol: Protocol, secret: &Secret) -> Result<Self> {
        let mut hello = Self {
            magic: *MAGIC,
            wire_version: WIRE_VERSION,
            name: [b' '; 16],
            version: protocol.version,
            has_secret: u8::from(!secret.is_waived()),
            nonce: [0; 32],
        };
        hello.name[..protocol.name.len()].copy_from_slice(protocol.name.as_bytes());
        getrandom::fill(&mut hello.nonce)
            .map_err(|error| Error::other(format!("drawing a random challenge: {error}")))?;
        Ok(hello)
    }

    fn protocol(&self) -> String {
        let name = self.name.trim_ascii().escape_ascii();
        format!("{name} {}.{}", self.wire_version, self.version)
    }

    /// Reads the peer's hello into `received`, and refuses a stranger at its first wrong byte.
    fn read(socket: &Socket, received: &mut Vec<u8>) -> Result<Option<Self>> {
        let complete = socket.fill(received, HELLO_LEN);
        if received.iter().zip(MAGIC).any(|(got, magic)| got != magic) {
            return Err(socket.refuse("is not hccl-rs; check the address and the port"));
        }
        Ok(complete?.then(|| bytemuck::pod_read_unaligned(&received[..HELLO_LEN])))
    }

    fn agree(&self, theirs: &Self, socket: &Socket) -> Result<()> {
        let why = if theirs.protocol() != self.protocol() {
            format!(
                "speaks {}, and this end {}; check the port, and use one version of hccl-rs",
                theirs.protocol(),
                self.protocol()
            )
        } else if theirs.has_secret > self.has_secret {
            "has a shared secret, and this end has none; give both the same".to_owned()
        } else if theirs.has_secret < self.has_secret {
            "has no shared secret, and this end has one; give both the same".to_owned()
        } else {
            return Ok(());
        };
        Err(socket.refuse(why))
    }
}

/// The two proofs of one handshake.
struct Proofs {
    caller: Hmac<Sha256>,
    listener: Hmac<Sha256>,
}

impl Proofs {
    fn new(secret: &Secret, caller: &Hello, listener: &Hello) -> Self {
        let proof = |role: &str| {
            secret
                .mac()
                .chain_update(role)
                .chain_update(bytemuck::bytes_of(caller))
                .chain_update(bytemuck::bytes_of(listener))
        };
        Self {
            caller: proof("caller"),
            listener: proof("listener"),
        }
    }
}

fn wrong_secret(socket: &Socket) -> Error {
    socket.refuse("has another shared secret; give both ends the same")
}

/// The caller's side, which blocks.
pub(super) fn call(
    socket: &Socket,
    protocol: Protocol,
    secret: &Secret,
    deadline: Deadline,
) -> Result<()> {
    let ours = Hello::new(protocol, secret)?;
    socket.write_all(bytemuck::bytes_of(&ours), deadline)?;
    let mut received = Vec::new();
    let theirs = loop {
        match Hello::read(socket, &mut received)? {
            Some(hello) => break hello,
            None => socket.wait(PollFlags::IN, deadline)?,
        }
    };
    ours.agree(&theirs, socket)?;
    let proofs = Proofs::new(secret, &ours, &theirs);
    socket.write_all(&proofs.caller.finalize().into_bytes(), deadline)?;
    while !socket.fill(&mut received, HELLO_LEN + PROOF_LEN)? {
        socket.wait(PollFlags::IN, deadline)?;
    }
    proofs
        .listener
        .verify_slice(&received[HELLO_LEN..])
        .map_err(|_| wrong_secret(socket))
}

/// The listener's side, which never blocks.
#[derive(Debug, Default)]
pub(super) struct Answer {
    received: Vec<u8>,
    sent: Option<Hello>,
    proved: bool,
}

impl Answer {
    /// Handles what has arrived, and says whether the caller has proved itself.
    pub(super) fn advance(
        &mut self,
        socket: &Socket,
        protocol: Protocol,
        secret: &Secret,
    ) -> Result<bool> {
        if self.proved {
            return Ok(true);
        }
        // These few bytes always fit a fresh socket's buffer.
        let send = |bytes: &[u8]| socket.write_all(bytes, Deadline::after(Default::default()));
        let Some(theirs) = Hello::read(socket, &mut self.received)? else {
            return Ok(false);
        };
        let ours = match self.sent {
            Some(ours) => ours,
            None => {
                // Sent even to a caller that disagrees, so that it can tell its user why.
                let ours = *self.sent.insert(Hello::new(protocol, secret)?);
                send(bytemuck::bytes_of(&ours))?;
                ours.agree(&theirs, socket)?;
                ours
            }
        };
        if !socket.fill(&mut self.received, HELLO_LEN + PROOF_LEN)? {
            return Ok(false);
        }
        let proofs = Proofs::new(secret, &theirs, &ours);
        if proofs
            .caller
            .verify_slice(&self.received[HELLO_LEN..])
            .is_err()
        {
            send(&[0; PROOF_LEN])?;
            return Err(wrong_secret(socket));
        }
        send(&proofs.listener.finalize().into_bytes())?;
        self.proved = true;
        Ok(true)
    }
}
