//! Short names for long data.

use sha2::{Digest, Sha256};

/// The first 64 bits of the SHA-256 of `data`. Every host and release gets the same number.
pub fn digest(data: impl AsRef<[u8]>) -> u64 {
    u64::from_le(bytemuck::pod_read_unaligned(&Sha256::digest(data)[..8]))
}
