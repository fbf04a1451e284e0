//! Overlapping compute with communication: prepare, commit and wait.
//!
//! This is the contract of Ascend's kernel-side HCCL client, offered to the host. A collective is
//! *prepared* once, as a task of several *turns*. You *commit* a turn when its tile has been
//! queued, and it runs on the pipeline's own stream while your stream computes the next. You *wait*
//! for a turn before you read its result.
//!
//! ```
//! use hccl::ReduceOp;
//! use hccl::pipeline::{Pipeline, Tiles};
//!
//! let sums = hccl::spawn(2, |comm| {
//!     let compute = comm.device().new_stream()?;
//!     let x = compute.zeros::<i32>(6)?.into_shared();
//!     let y = compute.zeros::<i32>(6)?.into_shared();
//!
//!     let pipeline = Pipeline::new(comm)?;
//!     let sum = pipeline.all_reduce(&x, &y, Tiles::new(2).with_repeat(3), ReduceOp::Sum)?;
//!     for turn in 0..3 {
//!         compute.fill(&mut sum.input(turn)?, turn as i32)?; // Your kernel goes here.
//!         pipeline.commit(&compute, &sum)?;
//!     }
//!     pipeline.wait_all(&compute, &sum)?;
//!     pipeline.finalize()?;
//!     compute.download(&y)
//! })?;
//! assert_eq!(sums[0], [0, 0, 2, 2, 4, 4]);
//! # Ok::<(), hccl::Error>(())
//! ```

mod builder;
mod finalize;
mod handle;
mod iterate;
pub mod kind;
mod layout;
mod op;
mod prepare;
mod progress;
mod queue;
mod task;
mod window;
mod write;

use std::{borrow::BorrowMut, fmt};

use crate::{Comm, Device, Error, Result};
use acl::internal::prelude::*;
pub use builder::Builder;
pub use finalize::Finalizing;
pub use handle::Handle;
pub use iterate::Step;
pub use layout::Tiles;
use queue::CoreGuard;
pub use window::Windows;
pub use write::Write;

/// Runs collectives turn by turn, on a stream of its own.
///
/// All ranks must prepare the same tasks in the same order. That is the order in which they run,
/// whatever the order of commits: a turn is held back until all earlier ones have been committed.
///
/// It has its communicator to itself, so `C` is a [`Comm`] or a `&mut Comm`.
///
/// A refused argument leaves it usable. Dropping it lets its tasks finish, up to its deadline. But
/// if one is only partly committed, or is held back, the ranks may disagree on what comes next: the
/// communicator is then poisoned, and nothing is waited for.
#[doc(alias = "Hccl", alias = "HcclImpl")]
pub struct Pipeline<C = Comm> {
    // Dropped first, since it drains the communicator's work.
    core: CoreGuard,
    comm: C,
}

impl Pipeline {
    /// The options of a new pipeline.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl<C: BorrowMut<Comm>> Pipeline<C> {
    /// A pipeline with no steps, windows or queues.
    pub fn new(comm: C) -> Result<Self> {
        Pipeline::builder().build(comm)
    }

    /// Lends the communicator, for a call between two tasks.
    ///
    /// Fails while a turn is uncommitted or held back, since the call would then have a different
    /// place on each rank.
    pub fn comm(&mut self) -> Result<&Comm> {
        self.core
            .method("comm", || self.core.require_all_queued())?;
        Ok(self.comm.borrow())
    }
}

impl<C> Pipeline<C> {
    /// This end's number in the group.
    #[doc(alias = "GetRankId")]
    pub fn rank(&self) -> usize {
        self.core.comm.rank()
    }

    /// The number of ranks.
    #[doc(alias = "GetRankDim")]
    pub fn size(&self) -> usize {
        self.core.comm.size()
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.core.comm.device()
    }

    /// Fails if the pipeline or one of its links has, or as [`Comm::check`] does. It does not
    /// block.
    pub fn check(&self) -> Result<()> {
        self.core.method("check", || {
            self.core.comm.check()?;
            self.core
                .settings
                .links
                .values()
                .try_for_each(|link| link.check())
        })
    }

    /// The number from [`Builder::with_queues`], or 0.
    #[doc(alias = "GetQueueNum")]
    pub fn queue_count(&self) -> usize {
        self.core.settings.queues
    }
}

impl<C> fmt::Debug for Pipeline<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("comm", &self.core.comm)
            .field("stream", &self.core.stream)
            .finish_non_exhaustive()
    }
}

/// Refuses `what`, which is on device `found`, unless that is the pipeline's `own`.
fn require_device(what: &str, found: Device, own: Device) -> Result<()> {
    if found == own {
        Ok(())
    } else {
        Err(Error::invalid(format!(
            "{what} is of device {}; use one of the pipeline's device",
            found.logical_id()
        )))
    }
}

fn require_rank(rank: usize, size: usize) -> Result<()> {
    if rank < size {
        Ok(())
    } else {
        Err(Error::invalid(format!(
            "there is no rank {rank}; the group has ranks 0 to {}",
            size - 1
        )))
    }
}
