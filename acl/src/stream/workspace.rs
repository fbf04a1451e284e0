//! Operators' workspaces. Those of one stream run one after another, so they can share one.
//!
//! A stream holds that piece of the pool until its epoch is closed. So the operators between two
//! events or waits take from the pool only when one needs more than all before it.

use std::{ffi::c_void, ptr};

use smallvec::SmallVec;

use super::{LockedQueue, Operand, Stream};
use crate::{Result, SharedBuffer, memory::Sealed};

/// A larger workspace goes back to the pool at once, where activations can have its memory.
const LARGEST_SHARED: usize = 32 << 20;

impl LockedQueue<'_> {
    /// A graph's workspaces come from its own pool, and an update's are kept by the graph.
    #[inline]
    fn can_share_workspace(&self) -> bool {
        !self.is_captured() && !self.in_flight().groups.is_open()
    }

    /// The address of `bytes` that need no allocation. A shared workspace that is too short is
    /// given back, so that it can become part of the next.
    #[inline]
    fn shared_workspace(&mut self, bytes: usize) -> Option<*mut c_void> {
        if bytes == 0 {
            return Some(ptr::null_mut());
        }
        if !self.can_share_workspace() {
            return None;
        }
        let shared = &mut self.in_flight_mut().workspace;
        shared.take_if(|it| it.len() < bytes);
        shared.as_ref().map(|it| it.as_raw())
    }
}

impl Stream {
    /// Like [`enqueue`](Self::enqueue), for a caller that has entered the stream's context.
    /// `launch` also gets the address of a workspace of `bytes`, which is null for 0.
    #[inline]
    pub(crate) fn enqueue_with_workspace(
        &self,
        operands: &[Operand<'_>],
        bytes: usize,
        launch: impl Fn(*mut c_void, *mut c_void) -> Result<()>,
    ) -> Result<()> {
        self.prepare_unless_updating(operands)?;
        let is_queued = self.core.with_working_queue(|queue| {
            let Some(workspace) = queue.shared_workspace(bytes) else {
                return Ok(false);
            };
            queue.launch(operands, |queue| launch(queue.raw(), workspace))?;
            Ok(true)
        })?;
        if is_queued {
            return Ok(());
        }
        self.enqueue_with_new_workspace(operands, bytes, &launch)
    }

    #[inline(never)]
    fn enqueue_with_new_workspace(
        &self,
        operands: &[Operand<'_>],
        bytes: usize,
        launch: &dyn Fn(*mut c_void, *mut c_void) -> Result<()>,
    ) -> Result<()> {
        self.with_new_workspace(operands, bytes, |operands, workspace| {
            self.prepare_unless_updating(operands)?;
            self.core.with_working_queue(|queue| {
                queue.launch(operands, |queue| {
                    // The piece has just noted its use in this epoch, with which the sharing ends.
                    if bytes <= LARGEST_SHARED && queue.can_share_workspace() {
                        queue.in_flight_mut().workspace = Some(workspace.clone());
                    }
                    launch(queue.raw(), workspace.as_raw())
                })
            })
        })
    }

    /// Gives `launch` the operands with a new workspace of `bytes` added, and that workspace.
    pub(crate) fn with_new_workspace(
        &self,
        operands: &[Operand<'_>],
        bytes: usize,
        launch: impl FnOnce(&[Operand<'_>], &SharedBuffer<u8>) -> Result<()>,
    ) -> Result<()> {
        let workspace = self.workspace(bytes)?;
        let operand = Operand::memory(workspace.span().slice(..bytes)?, false, true);
        let operands: SmallVec<[_; 9]> = operands.iter().copied().chain([operand]).collect();
        launch(&operands, &workspace)
    }
}
