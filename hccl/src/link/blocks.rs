//! Push and pull: transfers of a cache's blocks, in the order of the calls.

use std::fmt;

use acl::internal::prelude::*;

use super::{
    Extent, Link, PagedCache, RemoteCache, Transfer,
    layout::TensorLayout,
    matching::require_same_grid,
    paged::Layers,
    plan::{self, Direction},
    tiles::BlockLists,
};
use crate::{Error, Result};

impl Link {
    /// Writes the tokens of `local_blocks` over those of the peer's `remote_blocks`, in order, for
    /// every layer and head that both caches hold. No block may be written twice.
    ///
    /// With blocks of one size, the lists have one length. Otherwise the tokens that both lists
    /// hold are moved, and neither may have a block to spare. It queues nothing unless all of it
    /// is valid, and blocks only as [`put`](Self::put) does.
    ///
    /// **To push into some of the heads of a cache that has its tokens first, as from 4 ranks to 2,
    /// use [`RequestBuilder::push`](super::RequestBuilder::push).** Only the receiver can rearrange
    /// such blocks, and this call never depends on the peer's stream. So it takes a descriptor for
    /// each token, and a long sequence fills the link's stream.
    ///
    /// # Errors
    /// - `InvalidInput`: the caches or the lists do not match, a block is out of range or would be
    ///   written twice, or a cache is not this link's. The link stays usable.
    /// - Any other kind: as for [`put`](Self::put).
    pub fn push<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Transfer> {
        self.move_blocks(Direction::Put, local, local_blocks, remote, remote_blocks)
            .map_err(|error| self.fail_call("push", error))
    }

    /// Like [`push`](Self::push) the other way: the peer's blocks overwrite the local ones.
    ///
    /// # Errors
    /// As for [`push`](Self::push).
    pub fn pull<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Transfer> {
        self.move_blocks(Direction::Get, local, local_blocks, remote, remote_blocks)
            .map_err(|error| self.fail_call("pull", error))
    }

    fn move_blocks<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        direction: Direction,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Transfer> {
        self.require_own(remote.link, remote.name())?;
        let local = &local.layers;
        let remote = &remote.layers;
        if local.layout.is_opaque && remote.layout.is_opaque {
            return self.move_opaque(direction, local, local_blocks, remote, remote_blocks);
        }
        let lists = BlockLists::new((local, local_blocks), (remote, remote_blocks), None)?;
        let plan = self.memory().plan(direction, local, remote, &lists)?;
        let queue = self.queue();
        let mut last = None;
        for step in self.memory().steps(plan) {
            // The next position can then reuse its event.
            drop(last.take());
            queue.wait_for_room()?;
            // SAFETY: the plan lies in regions of this link, and the steps suit its staging.
            let (position, rearranged) = unsafe { queue.submit_step(direction, &step) }?;
            rearranged.map_err(|error| queue.fail_submission(error))?;
            last = Some(position);
        }
        match last {
            Some(position) => Ok(Transfer::new(queue, position)),
            // SAFETY: there are no extents.
            None => unsafe { self.start(direction, std::iter::empty()) },
        }
    }

    /// Caches that are alike need no more than a list of runs, and so no allocation.
    fn move_opaque<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        direction: Direction,
        local: &Layers,
        local_blocks: &[B],
        remote: &Layers,
        remote_blocks: &[B],
    ) -> Result<Transfer> {
        require_same_grid(local, remote)?;
        if local_blocks.len() != remote_blocks.len() {
            return Err(Error::invalid(format!(
                "{} local blocks cannot be paired with {} remote ones",
                local_blocks.len(),
                remote_blocks.len()
            )));
        }
        let tensors = local.tensors().iter().zip(remote.tensors());
        for (ours, theirs) in tensors.clone() {
            let ours = local.layout.bytes(ours);
            let theirs = remote.layout.bytes(theirs);
            self.memory()
                .require_reachable(&ours, &theirs, &remote.name)?;
        }
        self.with_plan(|runs| {
            for (index, (&ours, &theirs)) in local_blocks.iter().zip(remote_blocks).enumerate() {
                let ours = local.block("local", index, ours)?;
                runs.push(Extent::new(ours, remote.block("remote", index, theirs)?, 1));
            }
            plan::merge(runs, direction).map_err(|block| direction.block_written_twice(block))?;
            let runs = &*runs;
            let in_tensor = |(ours, theirs): (&TensorLayout, &TensorLayout)| {
                let first = Extent::new(ours.address, theirs.address, ours.head_bytes);
                runs.iter().map(move |run| {
                    Extent::new(
                        first.local + run.local * first.len,
                        first.remote + run.remote * first.len,
                        run.len * first.len,
                    )
                })
            };
            // SAFETY: each run lies within both tensors, which lie in regions of this link.
            unsafe { self.start(direction, tensors.flat_map(in_tensor)) }
        })
    }
}
