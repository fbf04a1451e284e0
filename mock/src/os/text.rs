//! A message in shared memory.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Ends at the first NUL. Its owner orders the writes before the reads.
#[repr(transparent)]
pub(crate) struct SharedText<const N: usize>([AtomicU8; N]);

impl<const N: usize> SharedText<N> {
    /// Cuts `text` to fit.
    pub(crate) fn set(&self, text: &str) {
        let bytes = text.bytes().take(text.floor_char_boundary(N)).chain([0]);
        self.0
            .iter()
            .zip(bytes)
            .for_each(|(to, byte)| to.store(byte, Relaxed));
    }

    pub(crate) fn get(&self) -> String {
        let bytes = self.0.iter().map(|byte| byte.load(Relaxed));
        String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>()).into()
    }
}
