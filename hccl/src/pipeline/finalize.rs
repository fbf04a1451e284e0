//! Ending a pipeline.

use std::{
    fmt,
    pin::Pin,
    sync::atomic::Ordering,
    task::{Context, Poll, ready},
};

use super::Pipeline;
use crate::{Completion, Error, Result};
use acl::internal::prelude::*;

impl<C> Pipeline<C> {
    /// Blocks until all tasks have run, and gives the communicator back.
    ///
    /// It fails at once, and drops the pipeline, if a turn is uncommitted or held back. As in a
    /// kernel, a pipeline that has used [queues](super::Builder::with_queues) must end by
    /// [`finalize_async`](Self::finalize_async).
    ///
    /// # Errors
    /// `InvalidInput` or `NotReady` in those cases, `Timeout` at the deadline, or the error of a
    /// task that failed.
    #[doc(alias = "Finalize")]
    pub fn finalize(self) -> Result<C> {
        self.core.method("finalize", || {
            self.core.require_all_queued()?;
            if self.core.used_queues.load(Ordering::Relaxed) {
                return Err(Error::invalid(
                    "a pipeline that has used queues has no blocking end; use `finalize_async`",
                ));
            }
            Ok(())
        })?;
        self.close()
    }

    /// Like [`finalize`](Self::finalize), without blocking. The tasks go on.
    pub fn finalize_async(self) -> Result<Finalizing<C>> {
        let completion = self.core.method("finalize_async", || {
            self.core.require_all_queued()?;
            self.core.stream.completion()
        })?;
        Ok(Finalizing(Some((completion, self))))
    }

    fn close(self) -> Result<C> {
        self.core
            .method("finalize", || self.core.stream.synchronize())?;
        Ok(self.comm)
    }
}

/// A pipeline that takes no more work, and keeps its buffers until the last has run.
///
/// Wait for it, or `.await` it, to get the communicator back. Dropping it blocks as well, so in a
/// `select!` keep it outside and poll `&mut` it.
#[must_use = "dropping it blocks, and hides a failure"]
pub struct Finalizing<C>(Option<(Completion, Pipeline<C>)>);

impl<C> Finalizing<C> {
    /// Whether all tasks have run. It does not block.
    pub fn query(&self) -> Result<bool> {
        self.0
            .as_ref()
            .map_or(Ok(true), |(completion, _)| completion.query())
    }

    /// Blocks until all tasks have run, up to the pipeline's deadline.
    pub fn wait(self) -> Result<C> {
        self.0.ok_or_else(finished_error)?.1.close()
    }
}

impl<C: Unpin> Future for Finalizing<C> {
    type Output = Result<C>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<C>> {
        let (completion, _) = self.0.as_mut().ok_or_else(finished_error)?;
        ready!(Pin::new(completion).poll(context))?;
        Poll::Ready(Self(self.0.take()).wait())
    }
}

impl<C> fmt::Debug for Finalizing<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Finalizing").field(&self.0).finish()
    }
}

fn finished_error() -> Error {
    Error::invalid("this future has given the communicator back already")
}
