//! The checks of a collective's arguments that HCCL and LCCL have in common.

use acl::internal::{Span, prelude::*};

use crate::{DataType, Error, Operand, Result};

/// The memory of an operand that was made of a view.
#[inline]
pub fn span_of<'a>(operand: &Operand<'a>) -> Span<'a> {
    let (span, ..) = operand.access().expect("the operand was made of a view");
    span
}

/// Requires the two buffers of a call to have one element type.
#[inline]
pub fn require_same_type(send: Span<'_>, recv: Span<'_>) -> Result<()> {
    if send.data_type() == recv.data_type() {
        return Ok(());
    }
    Err(mixed_types(send.data_type(), recv.data_type()))
}

#[cold]
fn mixed_types(sent: DataType, received: DataType) -> Error {
    Error::invalid(format!(
        "send holds {sent}, but recv holds {received}; they must be of one type"
    ))
}

/// Requires the argument `name` to be a rank of a group of `size`.
#[inline]
pub fn require_member(name: &str, rank: usize, size: usize) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name} is rank {rank}, but the group has ranks 0 to {}",
        size - 1
    )))
}

/// Each rank's share of the `len` elements in the argument `name`. `uneven_form` is the call that
/// takes shares of different lengths.
#[inline]
pub fn even_share(name: &str, len: usize, size: usize, uneven_form: &str) -> Result<usize> {
    if len.is_multiple_of(size) {
        return Ok(len / size);
    }
    Err(Error::invalid(format!(
        "{name} holds {len} elements, which {size} ranks cannot share evenly; pad it, or use \
         {uneven_form}"
    )))
}
