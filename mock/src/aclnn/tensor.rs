//! The shape and strides of a tensor in device memory.

use cann_sys::aclFormat;

use super::{element::Type, invalid};
use crate::{error::Result, memory::Span, stream::KernelAccess};

/// A trace shows a tensor of more pieces than this as one range.
const MOST_PIECES: usize = 4096;
/// What most of the vendor's operators take.
const MOST_AXES: usize = 8;

/// Its number of elements and its extent in bytes fit in a `usize`.
#[derive(Clone)]
pub(super) struct Tensor {
    /// The handle that it was read from.
    pub(super) handle: usize,
    /// That of the first element.
    pub(super) address: usize,
    pub(super) data_type: Type,
    pub(super) format: aclFormat,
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

    /// Refuses it for the argument `name` unless it has a usual rank, and a type that the operator
    /// `takes`.
    pub(super) fn require(&self, name: &str, takes: fn(Type) -> bool) -> Result {
        self.data_type.require(name, takes(self.data_type))?;
        self.require_rank(name, MOST_AXES)
    }

    /// `source` names the argument that gives `data_type`.
    pub(super) fn require_type(&self, name: &str, source: &str, data_type: Type) -> Result {
        if self.data_type == data_type {
            return Ok(());
        }
        let found = self.data_type;
        Err(invalid(format!(
            "{name} is of type {found:?}, and {source} is {data_type:?}"
        )))
    }

    /// The axis that `dim` names, which counts from the end if it is negative.
    pub(super) fn axis(&self, dim: i64) -> Result<usize> {
        let rank = self.shape.len().max(1) as i64;
        if (-rank..rank).contains(&dim) {
            return Ok(dim.rem_euclid(rank) as usize);
        }
        Err(invalid(format!(
            "the shape {:?} has no axis {dim}",
            self.shape
        )))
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

    pub(super) fn packed_bytes(&self) -> usize {
        self.len() * self.data_type.size()
    }

    /// Its elements, packed in row-major order.
    ///
    /// # Safety
    /// `first` must be valid for reads of its extent.
    pub(super) unsafe fn gather(&self, first: *const u8) -> Vec<u8> {
        let mut packed = Vec::with_capacity(self.packed_bytes());
        for_each_run(self.axes(), self.data_type.size(), &mut |offset, bytes| {
            // SAFETY: a run lies within the extent, and the runs add up to the capacity.
            unsafe {
                let end: *mut u8 = packed.as_mut_ptr();
                end.add(packed.len()).copy_from(first.add(offset), bytes);
                packed.set_len(packed.len() + bytes);
            }
        });
        packed
    }

    /// The reverse of [`gather`](Self::gather).
    ///
    /// # Safety
    /// `first` must be valid for writes of its extent.
    pub(super) unsafe fn scatter(&self, mut packed: &[u8], first: *mut u8) {
        for_each_run(self.axes(), self.data_type.size(), &mut |offset, bytes| {
            let run;
            (run, packed) = packed.split_at(bytes);
            // SAFETY: a run lies within the extent.
            unsafe { first.add(offset).copy_from(run.as_ptr(), bytes) };
        });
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
        let mut accesses = Vec::new();
        let axes = axes.into_iter().chain([(run, 1)]);
        for_each_run(axes, size, &mut |start, bytes| {
            accesses.push(access(start, bytes))
        });
        accesses
    }
}

/// The strides of a shape whose elements are packed in row-major order.
pub(super) fn packed_strides(shape: &[usize]) -> Vec<usize> {
    let stride = |axis| shape[axis..].iter().product();
    (1..=shape.len()).map(stride).collect()
}

/// Calls `visit` with the offset and the length, in bytes, of each run of neighbouring elements, in
/// row-major order. An axis is its length and its stride.
pub(super) fn for_each_run(
    axes: impl Iterator<Item = (usize, usize)>,
    size: usize,
    visit: &mut dyn FnMut(usize, usize),
) {
    fn walk(axes: &[(usize, usize)], start: usize, visit: &mut dyn FnMut(usize)) {
        match axes {
            [] => visit(start),
            [(len, stride), inner @ ..] => {
                (0..*len).for_each(|index| walk(inner, start + index * stride, visit));
            }
        }
    }
    let mut axes: Vec<_> = axes.filter(|&(len, _)| len != 1).collect();
    if axes.iter().any(|&(len, _)| len == 0) {
        return;
    }
    let mut run = 1;
    while let Some((len, _)) = axes.pop_if(|(_, stride)| *stride == run) {
        run *= len;
    }
    walk(&axes, 0, &mut |start| visit(start * size, run * size));
}
