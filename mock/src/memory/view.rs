//! A process's view of a heap, its own or a peer's.

use std::{ops::Range, os::fd::OwnedFd, sync::Arc};

use once_cell::sync::OnceCell;

use crate::{
    error::{Fail, Result},
    os::Mapping,
};

const FIRST_BITS: u32 = 24;
pub(super) const OFFSET_BITS: u32 = 42;
pub(super) const SEGMENTS: usize = (OFFSET_BITS - FIRST_BITS) as usize;

/// The offset that the first byte of a heap's file has.
pub(super) const FIRST_OFFSET: u64 = 1 << FIRST_BITS;

/// The offsets of a segment. Each is twice as long as the one before, and holds whole allocations.
pub(super) fn segment(index: usize) -> Range<u64> {
    let start = 1 << (FIRST_BITS as usize + index);
    start..2 * start
}

/// Maps each segment when it is first needed, and never moves it.
pub(super) struct HeapView {
    pub(super) file: Arc<OwnedFd>,
    segments: [OnceCell<Mapping>; SEGMENTS],
}

impl HeapView {
    pub(super) fn new(file: OwnedFd) -> Self {
        Self {
            file: Arc::new(file),
            segments: Default::default(),
        }
    }

    /// The address of `bytes` at `offset`, valid while `self` lives.
    #[inline]
    pub(super) fn at(&self, offset: u64, bytes: usize) -> Result<*mut u8> {
        let index = (offset >> FIRST_BITS)
            .checked_ilog2()
            .map_or(SEGMENTS, |index| index as usize);
        if index >= SEGMENTS || bytes as u64 > segment(index).end - offset {
            return Err(Fail::invalid(format!(
                "{bytes} bytes at offset {offset:#x} are not device memory"
            )));
        }
        let start = segment(index).start;
        let mapping = self.segments[index]
            .get_or_try_init(|| Mapping::new(&self.file, start - FIRST_OFFSET, start as usize))?;
        Ok(mapping.start().wrapping_add((offset - start) as usize))
    }

    /// The offset that is mapped at `address`.
    pub(super) fn offset_of(&self, address: usize) -> Option<u64> {
        self.segments
            .iter()
            .enumerate()
            .find_map(|(index, mapping)| {
                let within = address.checked_sub(mapping.get()?.start().addr())? as u64;
                (within < segment(index).start).then(|| segment(index).start + within)
            })
    }
}
