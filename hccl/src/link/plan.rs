//! From the user's ranges to the fewest descriptors.

use crate::{Error, Result};
use acl::internal::prelude::*;

/// Bytes to move: where they start at each end, and how many they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    pub(super) local: usize,
    pub(super) remote: usize,
    pub(super) len: usize,
}

impl Extent {
    /// `byte_len` bytes, from these byte offsets into the local view and the peer's region.
    pub const fn new(local_offset: usize, remote_offset: usize, byte_len: usize) -> Self {
        Self {
            local: local_offset,
            remote: remote_offset,
            len: byte_len,
        }
    }

    /// The offset into the local view.
    pub const fn local_offset(self) -> usize {
        self.local
    }

    /// The offset into the peer's region.
    pub const fn remote_offset(self) -> usize {
        self.remote
    }

    /// The number of bytes.
    pub const fn byte_len(self) -> usize {
        self.len
    }
}

/// Which end is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Put,
    Get,
}

impl Direction {
    fn destination(self, extent: &Extent) -> usize {
        match self {
            Self::Put => extent.remote,
            Self::Get => extent.local,
        }
    }

    pub(super) fn block_written_twice(self, block: usize) -> Error {
        let end = self.destination_name();
        Error::invalid(format!("{end} block {block} would be written twice"))
    }

    pub(super) fn destination_name(self) -> &'static str {
        match self {
            Self::Put => "remote",
            Self::Get => "local",
        }
    }
}

/// Appends the `extents` that are not empty. Fails if one is out of bounds at either end.
pub(super) fn collect_checked(
    plan: &mut Vec<Extent>,
    extents: impl Iterator<Item = Extent>,
    local_len: usize,
    (remote_name, remote_len): (&str, usize),
) -> Result<()> {
    let fits = |offset: usize, len, room| offset <= room && len <= room - offset;
    for (index, extent) in extents.enumerate() {
        let Extent { local, remote, len } = extent;
        let (offset, end, room) = if !fits(local, len, local_len) {
            (local, "the local view".to_owned(), local_len)
        } else if !fits(remote, len, remote_len) {
            let end = format!("the peer's region {remote_name:?}");
            (remote, end, remote_len)
        } else {
            plan.extend((len > 0).then_some(extent));
            continue;
        };
        return Err(Error::invalid(format!(
            "extent {index}, {len} bytes at offset {offset}, does not lie within the {room} bytes \
             of {end}"
        )));
    }
    Ok(())
}

/// Sorts by destination, and merges extents that are adjacent at both ends. HCCL promises no order
/// within a batch, so it fails with the first offset that would be written twice.
pub(super) fn merge(plan: &mut Vec<Extent>, direction: Direction) -> Result<(), usize> {
    match direction {
        Direction::Put => sort(plan, |extent| extent.remote),
        Direction::Get => sort(plan, |extent| extent.local),
    }
    let mut written_twice = None;
    plan.dedup_by(|next, run| {
        if direction.destination(next) < direction.destination(run) + run.len {
            written_twice.get_or_insert(direction.destination(next));
        }
        let follows = next.local == run.local + run.len && next.remote == run.remote + run.len;
        if follows {
            run.len += next.len;
        }
        follows
    });
    written_twice.map_or(Ok(()), Err)
}

/// A bucket sort, because sorting is most of a long plan's cost. Blocks are spread over their
/// cache, so each bucket of equal high bits holds only a few.
fn sort(plan: &mut Vec<Extent>, key: impl Fn(&Extent) -> usize + Copy) {
    const BUCKETS: usize = 4096;
    let len = plan.len();
    if len < BUCKETS || plan.is_sorted_by_key(key) {
        return plan.sort_unstable_by_key(key);
    }
    let (low, high) = plan
        .iter()
        .map(key)
        .fold((usize::MAX, 0), |(low, high), at| {
            (low.min(at), high.max(at))
        });
    let shift = (high - low).ilog2().saturating_sub(BUCKETS.ilog2() - 1);
    let bucket = |extent: &Extent| (key(extent) - low) >> shift;

    let mut ends = [0; BUCKETS];
    plan.iter().for_each(|extent| ends[bucket(extent)] += 1);
    let mut start = 0;
    for end in &mut ends {
        start += std::mem::replace(end, start);
    }
    // The copy uses the plan's spare capacity, so that a warm link allocates nothing.
    plan.extend_from_within(..);
    let (bucketed, copy) = plan.split_at_mut(len);
    for extent in copy {
        let end = &mut ends[bucket(extent)];
        bucketed[*end] = *extent;
        *end += 1;
    }
    plan.truncate(len);
    let mut start = 0;
    for end in ends {
        plan[start..end].sort_unstable_by_key(key);
        start = end;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(
        extents: &[(usize, usize, usize)],
        direction: Direction,
    ) -> Result<Vec<Extent>, usize> {
        let mut plan = extents
            .iter()
            .map(|&(a, b, len)| Extent::new(a, b, len))
            .collect();
        merge(&mut plan, direction).map(|()| plan)
    }

    #[test]
    fn neighbours_at_both_ends_join_in_any_order() {
        let plan = merged(
            &[(14, 4, 2), (10, 0, 4), (20, 6, 1), (16, 9, 1)],
            Direction::Put,
        );
        let expected =
            [(10, 0, 6), (20, 6, 1), (16, 9, 1)].map(|(a, b, len)| Extent::new(a, b, len));
        assert_eq!(plan.unwrap(), expected);
    }

    #[test]
    fn a_long_plan_sorts_however_its_offsets_are_spread() {
        let spreads: [fn(usize) -> usize; 4] = [
            |at| at,
            |at| at % 2,
            |at| (1 << 40) + (at << 15),
            |at| if at == 7 { usize::MAX } else { at },
        ];
        for spread in spreads {
            let extent = |at: usize| Extent::new(spread(at * 7919 % 10_007), 0, 1);
            let mut plan: Vec<_> = (0..10_007).map(extent).collect();
            let mut expected = plan.clone();
            expected.sort_by_key(|extent| extent.local);
            sort(&mut plan, |extent| extent.local);
            assert!(plan == expected);
        }
    }

    #[test]
    fn a_source_may_repeat_but_a_destination_may_not() {
        let fan_out = [(0, 0, 4), (2, 8, 4)];
        assert_eq!(merged(&fan_out, Direction::Put).unwrap().len(), 2);
        assert_eq!(merged(&fan_out, Direction::Get), Err(2));
    }
}
