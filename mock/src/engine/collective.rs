//! One rank's collective, as a library describes it: the call and its buffers.

use std::sync::Arc;

use cann_sys::HcclDataType;

use super::{Call, Kernel, Kind, Part, Route, Scaling};
use crate::{
    error::Result,
    memory::{Access, Span},
};

pub(crate) struct Collective {
    pub(crate) call: Call,
    pub(super) send: Span,
    pub(super) recv: Span,
    pub(crate) routes: Option<Arc<[Route]>>,
    pub(super) scaling: Option<Arc<Scaling>>,
    pub(crate) kernel: Option<Kernel>,
}

impl Collective {
    /// # Safety
    /// The spans must have the lengths of [`Call::extents`], since peers access them unchecked.
    #[inline]
    pub(crate) unsafe fn even(call: Call, send: Span, recv: Span) -> Self {
        Self {
            call,
            send,
            recv,
            routes: None,
            scaling: None,
            kernel: None,
        }
    }

    /// # Safety
    /// There must be a route per rank, whose parts lie within the spans.
    pub(crate) unsafe fn uneven(call: Call, send: Span, recv: Span, routes: Arc<[Route]>) -> Self {
        Self {
            routes: Some(routes),
            // SAFETY: the routes replace the call's extents, and the caller vouches for them.
            ..unsafe { Self::even(call, send, recv) }
        }
    }

    pub(crate) fn barrier() -> Self {
        let call = Call::new(Kind::Barrier, HcclDataType::HCCL_DATA_TYPE_INT8, 0);
        // SAFETY: a barrier has no data.
        unsafe { Self::even(call, Span::EMPTY, Span::EMPTY) }
    }

    /// For a quantized all-reduce.
    pub(crate) fn scaled(self, scaling: Arc<Scaling>) -> Self {
        Self {
            scaling: Some(scaling),
            ..self
        }
    }

    pub(super) fn accesses(&self, mut visit: impl FnMut(Access)) {
        if let Some(scaling) = &self.scaling {
            visit(scaling.scale.read());
            visit(scaling.offset.read());
        }
        let whole = |span: &Span| Part {
            start: 0,
            bytes: span.bytes,
        };
        let even = [Route {
            send: whole(&self.send),
            recv: whole(&self.recv),
        }];
        for Route { send, recv } in self.routes.as_deref().unwrap_or(&even) {
            let both = [
                // SAFETY: by the contract of `uneven`, a route's parts lie within the spans.
                unsafe { self.send.part(send.start, send.bytes) }.read(),
                // SAFETY: as above.
                unsafe { self.recv.part(recv.start, recv.bytes) }.written(),
            ];
            both.into_iter()
                .filter(|access| access.span.bytes > 0)
                .for_each(&mut visit);
        }
    }

    /// Roughly how many bytes it moves.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.send.bytes.max(self.recv.bytes)
    }

    /// Whether no memory at all has been freed since its buffers were looked up.
    #[inline]
    pub(crate) fn is_surely_live(&self) -> bool {
        self.send.is_surely_live() && self.recv.is_surely_live()
    }

    /// Fails if any of its memory has been freed.
    #[inline]
    pub(super) fn check_live(&self) -> Result {
        self.send.check_live()?;
        self.recv.check_live()?;
        if let Some(scaling) = &self.scaling {
            scaling.scale.check_live()?;
            scaling.offset.check_live()?;
        }
        Ok(())
    }
}
