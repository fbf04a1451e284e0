//! What an end tells its peer about its memory, and the peer's handle on a region.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fmt,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{PagedCache, Region, layout::Layout};
use crate::{Error, ErrorKind, Result, internal::random};
use acl::internal::prelude::*;

/// The list of regions and caches that an end sends its peer, since HCCL does not report a peer's
/// addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Catalog {
    pub(super) regions: BTreeMap<String, MemoryRange>,
    pub(super) caches: BTreeMap<String, Layout>,
}

/// A range of addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct MemoryRange {
    pub(super) bytes: Range<usize>,
    pub(super) host: bool,
}

impl MemoryRange {
    pub(super) fn of(region: &Region) -> Self {
        Self {
            bytes: region.bytes().clone(),
            host: region.is_host(),
        }
    }
}

impl Catalog {
    pub(super) fn new(regions: &[Region], caches: &[PagedCache]) -> Result<Self> {
        let mut named = BTreeMap::new();
        for region in regions {
            let first = *named.entry(region.name()).or_insert(region);
            if first.bytes() != region.bytes() {
                return Err(Error::invalid(format!(
                    "the regions {} and {} have the same name; peers tell them apart by it",
                    first.describe(),
                    region.describe()
                )));
            }
        }
        let range = |(name, region): (&str, _)| (name.to_owned(), MemoryRange::of(region));
        let mut catalog = Self {
            regions: named.into_iter().map(range).collect(),
            caches: BTreeMap::new(),
        };
        let ranges = MemoryRanges::new(catalog.regions.values().cloned());
        for cache in caches {
            let layout = cache.layers.to_layout();
            if let Some(tensor) = layout.first_outside(&ranges) {
                return Err(Error::invalid(format!(
                    "in the cache {:?}, {tensor} lies in no region; call `Region::register` on \
                     its buffer before you make the cache, and keep the result until then",
                    cache.name()
                )));
            }
            let Entry::Vacant(entry) = catalog.caches.entry(cache.name().into()) else {
                return Err(Error::invalid(format!(
                    "two caches are named {:?}; peers tell them apart by their names",
                    cache.name()
                )));
            };
            entry.insert(layout);
        }
        Ok(catalog)
    }

    /// Checks a peer's catalog, so that later arithmetic on its addresses cannot overflow or leave
    /// its regions.
    pub(super) fn check(&self) -> Result<()> {
        let ranges = MemoryRanges::new(self.regions.values().cloned());
        let empty = self.regions.iter().find(|(_, it)| it.bytes.is_empty());
        let mut caches = self.caches.iter();
        let wrong = caches.find_map(|(name, it)| Some((name, it.check_within(&ranges).err()?)));
        let why = match (empty, wrong) {
            (Some((name, _)), _) => format!("its region {name:?} is empty"),
            (_, Some((name, why))) => format!("in its cache {name:?}, {why}"),
            _ => return Ok(()),
        };
        let message = format!("the peer's account of its memory is wrong: {why}");
        Err(Error::new(ErrorKind::Refused, message))
    }
}

/// MemoryRanges that do not overlap, in order of address.
#[derive(Debug)]
pub(super) struct MemoryRanges(Vec<MemoryRange>);

impl MemoryRanges {
    pub(super) fn new(ranges: impl Iterator<Item = MemoryRange>) -> Self {
        let mut ranges: Vec<_> = ranges.collect();
        ranges.sort_by_key(|range| range.bytes.start);
        Self(ranges)
    }

    pub(super) fn is_host(&self, bytes: &Range<usize>) -> bool {
        self.containing(bytes).is_some_and(|range| range.host)
    }

    /// The range that holds all of `bytes`.
    pub(super) fn containing(&self, bytes: &Range<usize>) -> Option<&MemoryRange> {
        let after = self
            .0
            .partition_point(|range| range.bytes.start <= bytes.start);
        self.0[..after]
            .last()
            .filter(|range| bytes.end <= range.bytes.end)
    }
}

/// A link's random id. A new link to the same peer has another, which exposes stale handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct LinkId(u64);

impl LinkId {
    pub(super) fn new() -> Result<Self> {
        random::u64().map(Self)
    }

    pub(super) fn number(self) -> u64 {
        self.0
    }
}

impl fmt::Display for LinkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hccl-rs-link-{:016x}", self.0)
    }
}

/// A peer's region, or part of one, from [`Link::remote_region`](super::Link::remote_region).
///
/// Only that link takes it. After the peer has restarted, ask the new link for a new one.
#[derive(Clone, Debug)]
pub struct RemoteRegion {
    pub(super) link: LinkId,
    pub(super) name: Arc<str>,
    pub(super) range: MemoryRange,
}

impl RemoteRegion {
    /// The name that the peer gave it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The address of its first byte, in the peer's process.
    pub fn address(&self) -> usize {
        self.range.bytes.start
    }

    /// The number of bytes.
    pub fn byte_len(&self) -> usize {
        self.range.bytes.len()
    }

    /// Whether it is host memory.
    pub fn is_host(&self) -> bool {
        self.range.host
    }

    /// Some of the bytes. Fails if `bytes` is out of bounds.
    pub fn slice(&self, bytes: impl RangeBounds<usize>) -> Result<Self> {
        let part = resolve_range(bytes, self.byte_len(), "bytes")?;
        let mut slice = self.clone();
        slice.range.bytes = self.range.bytes.start + part.start..self.range.bytes.start + part.end;
        Ok(slice)
    }
}

/// Turns `range` into indices below `len`. `what` names the unit in the error.
pub(super) fn resolve_range(
    range: impl RangeBounds<usize>,
    len: usize,
    what: &str,
) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len {
        Ok(start..end)
    } else {
        Err(Error::invalid(format!(
            "the range {start}..{end} does not lie within {len} {what}"
        )))
    }
}
