//! The mutual challenge with which every connection starts.
//!
//! ```text
//! client -> hello     magic, versions, protocol, whether it has a secret, nonce
//! server -> hello
//! client -> proof     HMAC(secret, "caller", both hellos)
//! server -> proof     HMAC(secret, "listener", both hellos), or zeros to refuse
//! ```
//!
//! The client sends its proof first. So a stranger who connects gets no proof against which to test
//! guesses of the secret.

use hmac::{Hmac, Mac};
use rustix::event::PollFlags;
use sha2::Sha256;

use super::{Address, Secret, Socket};
use crate::{Error, ErrorKind, Result, internal::random};
use acl::internal::{Deadline, prelude::*};

/// What a connection is for. They must agree on the name and the version.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Protocol {
    /// At most 16 bytes.
    pub(crate) name: &'static str,
    /// Raise it whenever a message changes.
    pub(crate) version: u8,
    /// The largest message, as JSON, that either end sends or accepts.
    pub(crate) max_message: u32,
}

/// The cause of a refusal when the other end is some other program.
#[derive(Debug, thiserror::Error)]
#[error("the peer at {0} is not hccl-rs; check the address and the port")]
pub(crate) struct ForeignPeer(Address);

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
            nonce: random::bytes()?,
        };
        hello.name[..protocol.name.len()].copy_from_slice(protocol.name.as_bytes());
        Ok(hello)
    }

    fn protocol(&self) -> String {
        let name = self.name.trim_ascii().escape_ascii();
        format!("{name} {}.{}", self.wire_version, self.version)
    }

    /// Reads the peer's hello into `received`, and refuses another protocol at its first wrong
    /// byte.
    fn read(socket: &Socket, received: &mut Vec<u8>) -> Result<Option<Self>> {
        let complete = socket.fill(received, HELLO_LEN);
        if received.iter().zip(MAGIC).any(|(got, magic)| got != magic) {
            let cause = ForeignPeer(socket.peer().clone());
            return Err(Error::other(cause).with_kind(ErrorKind::Refused));
        }
        Ok(complete?.then(|| bytemuck::pod_read_unaligned(&received[..HELLO_LEN])))
    }

    fn check_matches(&self, theirs: &Self, socket: &Socket) -> Result<()> {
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
    client: Hmac<Sha256>,
    server: Hmac<Sha256>,
}

impl Proofs {
    fn new(secret: &Secret, client: &Hello, server: &Hello) -> Self {
        let proof = |role: &str| {
            secret
                .mac()
                .chain_update(role)
                .chain_update(bytemuck::bytes_of(client))
                .chain_update(bytemuck::bytes_of(server))
        };
        Self {
            client: proof("caller"),
            server: proof("listener"),
        }
    }
}

fn wrong_secret(socket: &Socket) -> Error {
    socket.refuse("has another shared secret; give both ends the same")
}

/// The client's side, which blocks.
pub(super) fn as_client(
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
    ours.check_matches(&theirs, socket)?;
    let proofs = Proofs::new(secret, &ours, &theirs);
    socket.write_all(&proofs.client.finalize().into_bytes(), deadline)?;
    while !socket.fill(&mut received, HELLO_LEN + PROOF_LEN)? {
        socket.wait(PollFlags::IN, deadline)?;
    }
    proofs
        .server
        .verify_slice(&received[HELLO_LEN..])
        .map_err(|_| wrong_secret(socket))
}

/// The server's side, which never blocks.
#[derive(Debug, Default)]
pub(super) struct ServerHandshake {
    received: Vec<u8>,
    sent: Option<Hello>,
    proved: bool,
}

impl ServerHandshake {
    /// Handles what has arrived, and says whether the client has proved itself.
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
                // Sent even to a client that disagrees, so that it can tell its user why.
                let ours = *self.sent.insert(Hello::new(protocol, secret)?);
                send(bytemuck::bytes_of(&ours))?;
                ours.check_matches(&theirs, socket)?;
                ours
            }
        };
        if !socket.fill(&mut self.received, HELLO_LEN + PROOF_LEN)? {
            return Ok(false);
        }
        let proofs = Proofs::new(secret, &theirs, &ours);
        if proofs
            .client
            .verify_slice(&self.received[HELLO_LEN..])
            .is_err()
        {
            send(&[0; PROOF_LEN])?;
            return Err(wrong_secret(socket));
        }
        send(&proofs.server.finalize().into_bytes())?;
        self.proved = true;
        Ok(true)
    }
}
