//! The shared secret that admits a peer.

use std::{env, ffi::OsString, fmt, os::unix::ffi::OsStringExt, sync::Arc};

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
    /// The remedy for every error about a missing secret.
    pub(crate) const HOW_TO_SET: &str = "make a new one for each job, as by `export \
        HCCL_RS_SECRET=$(openssl rand -hex 32)`, and give it to all ranks; or, if you trust \
        everyone who can reach the port, set HCCL_RS_SECRET=waived";
    /// How `hccl-rs run` marks a secret that it made up for one job.
    const GENERATED_PREFIX: &[u8] = b"hccl-rs-run:";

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

    /// The secret in `HCCL_RS_SECRET`, which `hccl-rs run` sets unless you have. The value `waived`
    /// gives [`Secret::waived`].
    ///
    /// Fails if the variable is unset or blank.
    pub fn from_env() -> Result<Self> {
        env::var_os(Self::VARIABLE)
            .and_then(Self::parse)
            .ok_or_else(|| {
                Error::invalid("HCCL_RS_SECRET holds no shared secret").with_hint(Self::HOW_TO_SET)
            })
    }

    /// Reads a value of the variable. A blank one counts as unset.
    pub(crate) fn parse(value: OsString) -> Option<Self> {
        let value = value.into_vec();
        if value.trim_ascii().eq_ignore_ascii_case(b"waived") {
            return Some(Self::waived());
        }
        Self::new(value).ok()
    }

    /// The variable's value, if the user set it. One that `hccl-rs run` made up is unknown to other
    /// jobs, so it cannot protect a connection to them.
    pub(crate) fn set_by_user() -> Option<Self> {
        let is_generated = |key: &[u8]| key.starts_with(Self::GENERATED_PREFIX);
        let secret = Self::from_env().ok();
        secret.filter(|secret| !secret.0.as_deref().is_some_and(is_generated))
    }

    /// No secret: anyone who can reach the address is admitted. Both ends must waive it.
    pub fn waived() -> Self {
        Self(None)
    }

    pub(crate) fn is_waived(&self) -> bool {
        self.0.is_none()
    }

    /// 32 hexadecimal digits that only a holder of the secret can compute from `label`.
    pub(crate) fn derive(&self, label: &str) -> String {
        let mac = self.mac().chain_update("derive").chain_update(label);
        format!("{:.32x}", mac.finalize().into_bytes())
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
