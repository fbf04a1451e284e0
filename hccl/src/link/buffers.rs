//! The buffers under a region or a cache, found by address.

use std::ops::Range;

use acl::{Device, Dyn, SharedBuffer, SharedHostBuffer, ViewMut, internal::prelude::*};

use crate::{Error, Result};

/// Memory with many owners, on a device or on the host.
#[derive(Clone, Debug)]
pub(super) enum Buffer {
    Device(SharedBuffer<Dyn>),
    Host(SharedHostBuffer<Dyn>),
}

impl Buffer {
    pub(super) fn view_mut(&self) -> ViewMut<'_, Dyn> {
        match self {
            Self::Device(buffer) => buffer.view_mut(),
            Self::Host(buffer) => buffer.view_mut(),
        }
    }

    pub(super) fn bytes(&self) -> Range<usize> {
        let view = self.view_mut();
        let start = view.as_raw().expose_provenance();
        start..start + view.byte_len()
    }

    pub(super) fn device(&self) -> Device {
        self.view_mut().device()
    }

    pub(super) fn is_host(&self) -> bool {
        matches!(self, Self::Host(_))
    }
}

/// Distinct buffers, in order of their first address. They may overlap.
#[derive(Debug)]
pub(super) struct Buffers(Vec<Buffer>);

impl Buffers {
    pub(super) fn new(mut buffers: Vec<Buffer>) -> Self {
        buffers.sort_by_key(|buffer| (buffer.bytes().start, buffer.bytes().end));
        buffers.dedup_by_key(|buffer| buffer.bytes());
        Self(buffers)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Buffer> {
        self.0.iter()
    }

    /// One that holds all of `bytes`.
    pub(super) fn containing(&self, bytes: &Range<usize>) -> Option<&Buffer> {
        let after = self.0.partition_point(|it| it.bytes().start <= bytes.start);
        self.0[..after]
            .iter()
            .rfind(|it| bytes.end <= it.bytes().end)
    }

    pub(super) fn slice(&self, bytes: Range<usize>) -> Result<ViewMut<'_, u8>> {
        let buffer = self.containing(&bytes);
        let buffer = buffer.ok_or_else(|| Error::invalid("a plan has left its cache's memory"))?;
        let start = buffer.bytes().start;
        let all = buffer.view_mut().cast::<u8>()?;
        all.into_slice(bytes.start - start..bytes.end - start)
    }
}
