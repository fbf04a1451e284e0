//! Borrowed parts of buffers.

use std::{marker::PhantomData, ops::RangeBounds};

use super::Span;
use crate::{ElementOrDyn, Error, Result, internal::prelude::*};

/// Elements of a buffer, borrowed for a call to read.
pub struct View<'a, T> {
    span: Span<'a>,
    _type: PhantomData<T>,
}

/// Elements of a buffer, borrowed for a call to write.
pub struct ViewMut<'a, T> {
    span: Span<'a>,
    _type: PhantomData<T>,
}

readable!(View<'a>, Span<'a>);
castable!(View<'a>);
readable!(ViewMut<'a>, Span<'a>);
writable!(ViewMut<'a>, &mut);
castable!(ViewMut<'a>);

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T: ElementOrDyn> View<'_, T> {
    /// Some of the elements. Fails if `range` is out of bounds.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.span.slice(range).map(Self::of)
    }

    /// The elements before `mid`, and the rest.
    pub fn split_at(self, mid: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..mid)?, self.slice(mid..)?))
    }

    /// Runs of `len` elements, of which the last may be shorter. Fails if `len` is 0.
    pub fn chunks(self, len: usize) -> Result<impl Iterator<Item = Self>> {
        Ok(chunks(self.span, len)?.map(Self::of))
    }
}

impl<T: ElementOrDyn> ViewMut<'_, T> {
    /// Like [`slice_mut`](Self::slice_mut), for as long as this view would have lasted.
    pub fn into_slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.span.slice(range).map(Self::of)
    }

    /// Like [`split_at_mut`](Self::split_at_mut), for as long as this view would have lasted.
    pub fn into_split_at(self, mid: usize) -> Result<(Self, Self)> {
        let head = self.span.slice(..mid)?;
        let tail = self.span.slice(mid..)?;
        Ok((Self::of(head), Self::of(tail)))
    }

    /// Runs of `len` elements, of which the last may be shorter. Fails if `len` is 0.
    pub fn into_chunks(self, len: usize) -> Result<impl Iterator<Item = Self>> {
        Ok(chunks(self.span, len)?.map(Self::of))
    }
}

fn chunks(span: Span<'_>, len: usize) -> Result<impl Iterator<Item = Span<'_>>> {
    if len == 0 {
        return Err(Error::invalid("a chunk needs at least one element"));
    }
    let chunk = move |start: usize| span.slice(start..span.len().min(start.saturating_add(len)));
    Ok((0..span.len()).step_by(len).flat_map(chunk))
}
