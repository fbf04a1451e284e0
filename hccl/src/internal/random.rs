//! Random numbers from the operating system, for names and challenges that nobody may guess.

use crate::{Error, Result};

/// `N` random bytes.
pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::other(format!("drawing random bytes: {error}")))?;
    Ok(bytes)
}

/// A random number.
pub fn u64() -> Result<u64> {
    bytes().map(u64::from_le_bytes)
}
