//! The shape and strides of a tensor in device memory.

use super::{element::Type, invalid};
use crate::{error::Result, memory::Span, stream::KernelAccess};

/// A trace shows a tensor of more pieces than this as one range.
const MOST_PIECES: usize = 4096;

/// Its number of elements and its extent in bytes fit in a `usize`.
#[derive(Clone)]
pub(super) struct Tensor {
    /// The handle that it was read from.
    pub(super) handle: usize,
    /// That of the first element.
    pub(super) address: usize,
    pub(super) data_type: Type,
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
}

/// The shape to which two others stretch.
pub(super) fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let from_end = |shape: &[usize], axis| shape.iter().rev().nth(axis).copied().unwrap_or(1);
    let join = |axis| match (from_end(a, axis), from_end(b, axis)) {
        (1, len) | (len, 1) => Ok(len),
        (x, y) if x == y => Ok(x),
        _ => Err(invalid(format!(
            "the shapes {a:?} and {b:?} do not broadcast"
        ))),
    };
    (0..a.len().max(b.len())).rev().map(join).collect()
}

impl Tensor {
    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The elements from its first to its last, unless that overflows.
    pub(super) fn extent(&self) -> Option<usize> {
        if self.shape.contains(&0) {
            return Some(0);
        }
        self.axes().try_fold(1usize, |extent, (len, stride)| {
            extent.checked_add((len - 1).checked_mul(stride)?)
        })
    }

    pub(super) fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.axes().rev().all(|(len, stride)| {
            let fits = len == 1 || stride == expected;
            expected *= len;
            fits
        })
    }

    pub(super) fn require_rank(&self, name: &str, most: usize) -> Result {
        if self.shape.len() <= most {
            return Ok(());
        }
        Err(invalid(format!("{name} has more than {most} axes")))
    }

    pub(super) fn require_shape(&self, name: &str, shape: &[usize]) -> Result {
        if self.shape == shape {
            return Ok(());
        }
        let found = &self.shape;
        Err(invalid(format!(
            "{name} has the shape {found:?}, and must have {shape:?}"
        )))
    }

    /// The same memory, repeated to fill `shape`, to which it must broadcast.
    pub(super) fn stretched(&self, shape: &[usize]) -> Self {
        let mut strides = vec![0; shape.len() - self.shape.len()];
        strides.extend(
            self.axes()
                .map(|(len, stride)| if len == 1 { 0 } else { stride }),
        );
        Self {
            shape: shape.to_vec(),
            strides,
            ..self.clone()
        }
    }

    /// Each element's distance in bytes from the first, in row-major order.
    pub(super) fn offsets(&self) -> Vec<usize> {
        offsets(self.axes(), self.data_type.size())
    }

    fn byte_extent(&self) -> usize {
        self.extent().unwrap_or(0) * self.data_type.size()
    }

    pub(super) fn span(&self, device: u32) -> Result<Span> {
        let address = std::ptr::without_provenance(self.address);
        Span::on_device(address, self.byte_extent(), device)
    }

    /// Its runs of neighbouring elements.
    pub(super) fn accesses(&self, writes: bool) -> Vec<KernelAccess> {
        let access = |offset, bytes| KernelAccess {
            reads: !writes,
            writes,
            address: self.address + offset,
            bytes,
        };
        let size = self.data_type.size();
        let mut axes: Vec<_> = self
            .axes()
            .filter(|&(len, step)| len != 1 && step != 0)
            .collect();
        axes.sort_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        let mut run = 1;
        while let Some((len, _)) = axes.pop_if(|(_, stride)| *stride == run) {
            run *= len;
        }
        if self.len() == 0 || axes.iter().map(|(len, _)| len).product::<usize>() > MOST_PIECES {
            return vec![access(0, self.byte_extent())];
        }
        let starts = offsets(axes.into_iter(), size).into_iter();
        starts.map(|start| access(start, run * size)).collect()
    }
}

fn offsets(axes: impl Iterator<Item = (usize, usize)>, size: usize) -> Vec<usize> {
    axes.fold(vec![0], |outer, (len, stride)| {
        let along = |start| (0..len).map(move |index| start + index * stride * size);
        outer.into_iter().flat_map(along).collect()
    })
}
