//! Whether two tensors of a cache share a byte. Their ranges may interleave without that, as those
//! of a block-major cache do.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::layout::{Layout, TensorLayout};

/// A length and a stride.
type Axis = (i128, i128);

/// Runs of `bytes`, repeated along `axes`, of which the first has the longest stride.
#[derive(Clone, Copy)]
struct Pattern<'a> {
    start: i128,
    bytes: i128,
    axes: &'a [Axis],
}

impl Pattern<'_> {
    fn end(self) -> i128 {
        let reach = self.axes.iter().map(|(len, stride)| (len - 1) * stride);
        self.start + self.bytes + reach.sum::<i128>()
    }

    fn outer_stride(self) -> i128 {
        self.axes.first().map_or(0, |&(_, stride)| stride)
    }

    /// What its first axis repeats, moved by `shift`.
    fn inner(self, shift: i128) -> Self {
        Self {
            start: self.start + shift,
            axes: &self.axes[1..],
            ..self
        }
    }

    fn overlaps(self, mut other: Self) -> bool {
        if self.end() <= other.start || other.end() <= self.start {
            return false;
        }
        if self.outer_stride() < other.outer_stride() {
            return other.overlaps(self);
        }
        let Some(&(len, stride)) = self.axes.first() else {
            return true;
        };
        // With equal strides, only the difference of the two indices matters.
        let mut lowest = 0;
        if other.outer_stride() == stride {
            lowest = 1 - other.axes[0].0;
            other = other.inner(0);
        }
        let first = (other.start - self.inner(0).end()).div_euclid(stride) + 1;
        let last = (other.end() - self.start - 1).div_euclid(stride);
        (first.max(lowest)..=last.min(len - 1)).any(|at| self.inner(at * stride).overlaps(other))
    }
}

/// Two tensors of a checked layout that share a byte.
pub(super) fn find(layout: &Layout) -> Option<[&TensorLayout; 2]> {
    let with_axes = |tensor| {
        let axes = layout.axes(tensor).into_iter().filter(|&(len, _)| len > 1);
        let axes = axes.map(|(len, stride)| (len as i128, stride as i128));
        let mut axes = SmallVec::<[Axis; 3]>::from_iter(axes);
        axes.sort_by_key(|&(_, stride)| Reverse(stride));
        (tensor, axes)
    };
    let mut tensors = Vec::from_iter(layout.tensors.iter().map(with_axes));
    tensors.sort_by_key(|(tensor, _)| tensor.address);
    let patterns = Vec::from_iter(tensors.iter().map(|(tensor, axes)| Pattern {
        start: tensor.address as i128,
        bytes: tensor.head_bytes as i128,
        axes,
    }));
    patterns.iter().enumerate().find_map(|(index, pattern)| {
        let end = pattern.end();
        let mut later = patterns[index + 1..].iter().take_while(|it| it.start < end);
        let other = index + 1 + later.position(|other| pattern.overlaps(*other))?;
        Some([tensors[index].0, tensors[other].0])
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use acl::DataType;

    use super::*;
    use crate::link::BlockLayout;

    #[test]
    fn it_agrees_with_a_list_of_all_bytes() {
        let strides = [(2, 1), (4, 1), (4, 2), (1, 3), (2, 7), (5, 2), (1, 40)];
        let cases = strides.map(|(token, head)| [10, 12, 17].map(|block| (block, token, head)));
        let cases = cases.as_flattened();
        let bytes = |start: usize, (block, token, head): (usize, usize, usize)| {
            let byte = |n: usize| start + n / 4 * block + n / 2 % 2 * token + n % 2 * head;
            BTreeSet::from_iter((0..12).map(byte))
        };
        let place = |layer, start, (block, token, head)| {
            let layout = BlockLayout::tokens_first(2, 0..2, 1).with_strides(block, token, head);
            layout.place(layer, "keys", DataType::U8, start)
        };
        let mut verdicts = [0; 2];
        for (&a, &b) in cases.iter().flat_map(|a| cases.iter().map(move |b| (a, b))) {
            for start in 0..45 {
                let layout = Layout::new(3, 2, vec![place(0, 9, a), place(1, start, b)]);
                if layout.check().is_ok() {
                    let expected = !bytes(9, a).is_disjoint(&bytes(start, b));
                    assert_eq!(find(&layout).is_some(), expected, "{a:?}, {b:?} at {start}");
                    verdicts[usize::from(expected)] += 1;
                }
            }
        }
        assert!(verdicts.iter().all(|&count| count > 1000), "{verdicts:?}");
    }
}
