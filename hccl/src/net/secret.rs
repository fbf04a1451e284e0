//! The shared secret that admits a peer.

use std::{fmt, os::unix::ffi::OsStringExt, sync::Arc};

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::{Error, Result};
use acl::internal::prelude::*;

/// A secret that both ends of a connection must know, or the explicit decision to do without.
///
/// Each end proves it to the other by an HMAC-SHA256 challenge, so it never crosses the network.
/// What they send afterwards is not encrypted. Someone who records a handshake can try guesses
/// against it, so use a long random value, such as the output of `openssl rand -hex 32`.
#[derive(Clone)]
pub struct Secret(Option<Arc<[u8]>>);

impl Secret {
    pub(crate) const VARIABLE: &str = "HCCL_RS_SECRET";

    /// A secret of any length. White space at either end, such as a file's last newline, is
    /// ignored.
    ///
    /// Fails if nothing else is left, which is usually a variable that was never set.
    pub fn new(secret: impl AsRef<[u8]>) -> Result<Self> {
        match secret.as_ref().trim_ascii() {
            [] => Err(Error::invalid(
                "the shared secret is empty; give a long random one, or waive it explicitly",
            )),
            secret => Ok(Self(Some(secret.into()))),
        }
    }

    /// The secret in `HCCL_RS_SECRET`, which `hccl-rs run` sets. Fails if there is none.
    pub fn from_env() -> Result<Self> {
        let value = std::env::var_os(Self::VARIABLE).unwrap_or_default();
        Self::new(value.into_vec())
            .map_err(|error| error.with_hint(format!("it is read from {}", Self::VARIABLE)))
    }

    /// No secret: anyone who can reach the address is admitted. Both ends must waive it.
    pub fn waived() -> Self {
        Self(None)
    }

    pub(crate) fn is_waived(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn mac(&self) -> Hmac<Sha256> {
        Hmac::new_from_slice(self.0.as_deref().unwrap_or_default())
            .expect("HMAC takes a key of any length")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Some(_) => "Secret(..)",
            None => "Secret(waived)",
        })
    }
}
