//! How a stand-in reads and writes device memory.

use std::{ffi::c_void, ops::Range, ptr};

use cann_sys::{Api, hcclMockAccess};

use crate::{
    DataType, Element, Error, Result,
    internal::{RawHandle, prelude::*},
    operator::TensorArgument,
};

#[derive(Debug)]
pub(super) struct Shape {
    /// Its index among the addresses that the mock passes, unless it is empty.
    pub(super) access: Option<usize>,
    pub(super) data_type: DataType,
    pub(super) address: RawHandle,
    pub(super) len: usize,
    pub(super) reads: bool,
    pub(super) writes: bool,
}

/// The operands of a stand-in. Like all device memory, they are copied, not borrowed.
///
/// A trace shows the ranges that the stand-in has used. An operand that it leaves alone counts as
/// used in full.
///
/// Each method fails with `InvalidInput` if the operand holds another type, was not declared for
/// that use, or is too short.
#[derive(Debug)]
pub struct KernelMemory<'a> {
    pub(super) api: &'static Api,
    pub(super) shapes: &'a [Option<Shape>],
    pub(super) addresses: &'a [*mut c_void],
}

impl KernelMemory<'_> {
    /// The elements of an input or in-place operand.
    pub fn read<T: Element>(&self, operand: usize) -> Result<Vec<T>> {
        self.read_range(operand, 0..self.shape::<T>(operand, false)?.len)
    }

    /// Some elements of an input or in-place operand.
    pub fn read_range<T: Element>(&self, operand: usize, range: Range<usize>) -> Result<Vec<T>> {
        let from = self.find::<T>(operand, &range, false)?;
        let mut elements = vec![T::zeroed(); range.len()];
        // SAFETY: the mock maps the range at `from` while the kernel runs.
        unsafe { ptr::copy_nonoverlapping(from, elements.as_mut_ptr(), range.len()) };
        Ok(elements)
    }

    /// Overwrites all elements of an output or in-place operand. If a peer or another stream writes
    /// a part of it meanwhile, use [`write_at`](Self::write_at).
    pub fn write<T: Element>(&mut self, operand: usize, elements: &[T]) -> Result<()> {
        require_len(operand, self.shape::<T>(operand, true)?.len, elements.len())?;
        self.write_at(operand, 0, elements)
    }

    /// Overwrites the elements from `start` on, and leaves all others alone.
    pub fn write_at<T: Element>(
        &mut self,
        operand: usize,
        start: usize,
        elements: &[T],
    ) -> Result<()> {
        let to = self.find::<T>(
            operand,
            &(start..start.saturating_add(elements.len())),
            true,
        )?;
        // SAFETY: the mock maps the range at `to` while the kernel runs, and no slice is lent.
        unsafe { ptr::copy_nonoverlapping(elements.as_ptr(), to, elements.len()) };
        Ok(())
    }

    /// The elements of an operator's tensor in row-major order, whatever its strides.
    pub fn read_tensor<T: Element>(&self, tensor: &TensorArgument) -> Result<Vec<T>> {
        let read = |run| self.read_range(tensor.operand, run);
        Ok(runs(tensor)
            .into_iter()
            .map(read)
            .collect::<Result<Vec<_>>>()?
            .concat())
    }

    /// Overwrites the elements of an operator's tensor in row-major order, whatever its strides.
    pub fn write_tensor<T: Element>(
        &mut self,
        tensor: &TensorArgument,
        mut elements: &[T],
    ) -> Result<()> {
        let runs = runs(tensor);
        require_len(
            tensor.operand,
            runs.iter().map(Range::len).sum(),
            elements.len(),
        )?;
        for run in runs {
            self.write_at(tensor.operand, run.start, &elements[..run.len()])?;
            elements = &elements[run.len()..];
        }
        Ok(())
    }

    fn shape<T: Element>(&self, operand: usize, writing: bool) -> Result<&Shape> {
        let problem = match self.shapes.get(operand).and_then(Option::as_ref) {
            None => "is no buffer".into(),
            Some(shape) if shape.data_type != T::DATA_TYPE => {
                format!("holds {}, not {}", shape.data_type, T::DATA_TYPE)
            }
            Some(shape) if !(if writing { shape.writes } else { shape.reads }) => {
                "was not declared for this use; use `Operand::in_place` to read and write".into()
            }
            Some(shape) => return Ok(shape),
        };
        Err(Error::invalid(format!("operand {operand} {problem}")))
    }

    /// Where the CPU reaches `range`. It tells the mock of the use.
    fn find<T: Element>(
        &self,
        operand: usize,
        range: &Range<usize>,
        writing: bool,
    ) -> Result<*mut T> {
        let shape = self.shape::<T>(operand, writing)?;
        if range.start > range.end || range.end > shape.len {
            return Err(Error::invalid(format!(
                "the range {range:?} does not lie within the {} elements of operand {operand}",
                shape.len
            )));
        }
        let Some(access) = shape.access else {
            return Ok(ptr::dangling_mut());
        };
        let offset = range.start * size_of::<T>();
        let used = hcclMockAccess {
            addr: shape.address.raw().wrapping_byte_add(offset),
            size: (range.len() * size_of::<T>()) as u64,
            reads: (!writing).into(),
            writes: writing.into(),
        };
        // SAFETY: the call copies `used`.
        unsafe { call!(self.api, hcclMockNoteAccess(access as u32, &used)) }?;
        Ok(self.addresses[access].wrapping_byte_add(offset).cast())
    }
}

fn require_len(operand: usize, len: usize, given: usize) -> Result<()> {
    if given == len {
        return Ok(());
    }
    let message = format!("operand {operand} holds {len} elements, but {given} were given");
    Err(Error::invalid(message))
}

/// A tensor's runs of neighbouring elements, in row-major order.
fn runs(tensor: &TensorArgument) -> Vec<Range<usize>> {
    if tensor.shape.contains(&0) {
        return Vec::new();
    }
    let mut axes: Vec<_> = tensor.shape.iter().zip(&tensor.strides).collect();
    let mut run = 1;
    while let Some((len, _)) = axes.pop_if(|(len, stride)| **len == 1 || **stride == run) {
        run *= len;
    }
    let starts = axes.into_iter().fold(vec![0], |outer, (&len, &stride)| {
        let along = |start| (0..len).map(move |index| start + index * stride);
        outer.into_iter().flat_map(along).collect()
    });
    starts.into_iter().map(|start| start..start + run).collect()
}
