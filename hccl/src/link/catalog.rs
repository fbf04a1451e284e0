//! What an end tells its peer about its memory, and the peer's handle on a region.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fmt,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{PagedCache, Region, paged::Layout};
use crate::{Error, ErrorKind, Result};
use acl::internal::prelude::*;

/// An end's named regions and caches, at its own addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Catalog {
    pub(super) regions: BTreeMap<String, Area>,
    pub(super) caches: BTreeMap<String, Layout>,
}

/// A range of addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Area {
    pub(super) bytes: Range<usize>,
    pub(super) host: bool,
}

impl Area {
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
        let area = |(name, region): (&str, _)| (name.to_owned(), Area::of(region));
        let mut catalog = Self {
            regions: named.into_iter().map(area).collect(),
            caches: BTreeMap::new(),
        };
        for cache in caches {
            let Entry::Vacant(entry) = catalog.caches.entry(cache.name().into()) else {
                return Err(Error::invalid(format!(
                    "two caches are named {:?}; peers tell them apart by their names",
                    cache.name()
                )));
            };
            entry.insert(cache.layout());
        }
        Ok(catalog)
    }

    /// Checks what the arithmetic on a peer's addresses relies on.
    pub(super) fn check(&self) -> Result<()> {
        let areas = Areas::new(self.regions.values().cloned());
        let empty = self.regions.iter().find(|(_, area)| area.bytes.is_empty());
        let astray = || {
            self.caches
                .iter()
                .find(|(_, layout)| !layout.lies_in(&areas))
        };
        let why = match (empty, astray()) {
            (Some((name, _)), _) => format!("its region {name:?} is empty"),
            (_, Some((name, _))) => format!("its cache {name:?} does not lie in its regions"),
            _ => return Ok(()),
        };
        let message = format!("the peer's account of its memory is wrong: {why}");
        Err(Error::new(ErrorKind::Refused, message))
    }
}

/// Areas that do not overlap, in order of address.
#[derive(Debug)]
pub(super) struct Areas(Vec<Area>);

impl Areas {
    pub(super) fn new(areas: impl Iterator<Item = Area>) -> Self {
        let mut areas: Vec<_> = areas.collect();
        areas.sort_by_key(|area| area.bytes.start);
        Self(areas)
    }

    /// The area that holds all of `bytes`.
    pub(super) fn holding(&self, bytes: &Range<usize>) -> Option<&Area> {
        let after = self
            .0
            .partition_point(|area| area.bytes.start <= bytes.start);
        self.0[..after]
            .last()
            .filter(|area| bytes.end <= area.bytes.end)
    }
}

/// What tells a link from every other, and so from an earlier one to the same peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct LinkId(u64);

impl LinkId {
    pub(super) fn new() -> Result<Self> {
        random().map(Self)
    }
}

pub(super) fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| Error::other(format!("drawing a random number: {error}")))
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
    pub(super) area: Area,
}

impl RemoteRegion {
    /// The name that the peer gave it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The number of bytes.
    pub fn byte_len(&self) -> usize {
        self.area.bytes.len()
    }

    /// Whether it is host memory.
    pub fn is_host(&self) -> bool {
        self.area.host
    }

    /// Some of the bytes. Fails if `bytes` is out of bounds.
    pub fn slice(&self, bytes: impl RangeBounds<usize>) -> Result<Self> {
        let part = within(bytes, self.byte_len(), "bytes")?;
        let mut slice = self.clone();
        slice.area.bytes = self.area.bytes.start + part.start..self.area.bytes.start + part.end;
        Ok(slice)
    }
}

/// `range` as indices into `len` of `what`.
pub(super) fn within(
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
