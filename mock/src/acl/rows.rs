//! 2-D copies.

use std::{ffi::c_void, ptr, sync::Arc};

use cann_sys::*;

use super::memory::{CopyEnd, await_pageable_copy, check_kind};
use crate::{
    entry::{Bind, In, Out},
    error::{Fail, Result},
    memory::Span,
    platform::{Chip, Release},
    settings::settings,
    stream::{Job, Stream, Task},
};

const MAX_WIDTH: usize = 5_000_000;
const MAX_HEIGHT: usize = 5 << 20;

pub(super) fn install(api: &mut Api) {
    api.aclrtMemcpy2dAsync(copy_rows);
}

/// All but the height are in bytes.
struct Shape {
    to_pitch: usize,
    from_pitch: usize,
    width: usize,
    height: usize,
}

impl Shape {
    fn check(&self) -> Result {
        let Self { width, height, .. } = *self;
        if height == 0 || width == 0 || width > self.to_pitch.min(self.from_pitch) {
            let message = format!(
                "the width is {width} and the height {height}; both must be positive, and the \
                 width at most each pitch"
            );
            return Err(Fail::new(ACL_ERROR_INVALID_PARAM, message));
        }
        if width > MAX_WIDTH || height > MAX_HEIGHT {
            return Err(Fail::invalid(format!(
                "the width is {width} and the height {height}, but the limits are {MAX_WIDTH} and \
                 {MAX_HEIGHT}"
            )));
        }
        Ok(())
    }

    /// The bytes from the start of the first row to the end of the last.
    fn extent(&self, pitch: usize) -> usize {
        let last = pitch.saturating_mul(self.height - 1);
        last.saturating_add(self.width)
    }

    /// # Safety
    /// Each address must hold the [extent](Self::extent) of its pitch.
    unsafe fn copy(&self, to: *mut u8, from: *const u8) {
        for row in 0..self.height {
            let to = to.wrapping_add(row * self.to_pitch);
            let from = from.wrapping_add(row * self.from_pitch);
            // SAFETY: each row lies within its extent.
            unsafe { ptr::copy(from, to, self.width) };
        }
    }
}

struct RowCopy {
    shape: Shape,
    /// The extents of the destination and of the source.
    spans: [Span; 2],
}

impl Job for RowCopy {
    fn name(&self) -> String {
        let Shape { width, height, .. } = self.shape;
        format!("a copy of {height} rows of {width} bytes")
    }

    fn spans(&self) -> &[Span] {
        &self.spans
    }

    fn may_block(&self) -> bool {
        false
    }

    fn run(&self) -> Result {
        let [to, from] = self.spans;
        let _guard = to.reuse_guard()?;
        // SAFETY: the spans are mapped, and are the two extents.
        unsafe { self.shape.copy(to.host, from.host) };
        Ok(())
    }
}

#[allow(clippy::too_many_arguments)]
fn copy_rows(
    to: Out<c_void>,
    to_pitch: usize,
    from: In<c_void>,
    from_pitch: usize,
    width: usize,
    height: usize,
    kind: aclrtMemcpyKind,
    stream: aclrtStream,
) -> Result {
    let shape = Shape {
        to_pitch,
        from_pitch,
        width,
        height,
    };
    shape.check()?;
    let stream = Stream::current(stream)?;
    let to = CopyEnd::new(to.as_ptr(), shape.extent(to_pitch)).map_err(|it| it.about("dst"))?;
    let from =
        CopyEnd::new(from.as_ptr(), shape.extent(from_pitch)).map_err(|it| it.about("src"))?;
    let settings = settings();
    let copies_on_device =
        settings.release >= Release::V9_0 && !matches!(settings.chip, Chip::A1 | Chip::P310);
    if to.is_on_device() == from.is_on_device() && !(to.is_on_device() && copies_on_device) {
        let message = "this chip and release have no 2-D copy of this kind; copy each row";
        return Err(Fail::new(ACL_ERROR_INVALID_PARAM, message));
    }
    check_kind(&to, &from, width, kind)?;
    if let (Some(to), Some(from)) = (to.span, from.span) {
        let spans = [to, from];
        return stream.submit(Task::Job(Arc::new(RowCopy { shape, spans })));
    }
    await_pageable_copy(&stream)?;
    // SAFETY: each end is a checked span, or host memory that the caller vouches for.
    unsafe { shape.copy(to.host, from.host) };
    Ok(())
}
