//! Copying a cache's blocks to host memory and back, on a stream.

use std::{fmt, ops::Range};

use acl::{
    Event, Rows, Stream, ViewMut,
    internal::{prelude::*, trace_hooks},
};

use super::{
    Extent, PagedCache,
    buffers::{Buffer, Buffers},
    plan::Direction,
    staging::{can_rearrange, rearrange},
    steps::{STEP_BYTES, Steps},
    tiles::{BlockLists, BlockPlan},
};
use crate::{Error, Result};

/// A vendor's call blocks, with no deadline, while its stream holds about 2,000 tasks. So after
/// each so many calls, a long copy waits for those before them.
const CALLS_PER_WAIT: usize = 512;

impl PagedCache {
    /// Queues a copy of `blocks` to the blocks `host_blocks` of a cache in host memory. Neither
    /// cache needs a region.
    ///
    /// The two pair up as in [`Link::push`](super::Link::push), and may differ as much. Staging comes
    /// from the stream's pool. Past 1,024 vendor calls, this waits for the stream to make room.
    ///
    /// # Errors
    /// `InvalidInput`, with nothing queued, if this cache is not on the stream's device, `host` is
    /// not on the host, or as for `push`. After any other error the destination is undefined.
    pub fn offload<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        stream: &Stream,
        blocks: &[B],
        host: &Self,
        host_blocks: &[B],
    ) -> Result<()> {
        BlockLists::new((&self.layers, blocks), (&host.layers, host_blocks), None)
            .and_then(|lists| self.copy_blocks(stream, Direction::Put, host, &lists))
            .map_err(|error| error.in_call("offload"))
    }

    /// Like [`offload`](Self::offload) the other way: the host's blocks overwrite `blocks`.
    ///
    /// # Errors
    /// As for [`offload`](Self::offload).
    pub fn restore<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        stream: &Stream,
        blocks: &[B],
        host: &Self,
        host_blocks: &[B],
    ) -> Result<()> {
        BlockLists::new((&self.layers, blocks), (&host.layers, host_blocks), None)
            .and_then(|lists| self.copy_blocks(stream, Direction::Get, host, &lists))
            .map_err(|error| error.in_call("restore"))
    }

    fn copy_blocks(
        &self,
        stream: &Stream,
        direction: Direction,
        host: &Self,
        lists: &BlockLists,
    ) -> Result<()> {
        self.require_ends(stream, host)?;
        let is_one_buffer = |ours: &_, theirs: &_| {
            self.buffers.containing(ours).is_some() && host.buffers.containing(theirs).is_some()
        };
        let plan = BlockPlan::new(direction, &self.layers, &host.layers, lists, is_one_buffer)?;
        let is_staged = !self.layers.layout.is_opaque && can_rearrange();
        let is_captured = stream.capture_id()?.is_some();
        let mut calls = 0;
        let mut earlier = None::<Event>;
        for step in Steps::new(plan.into_tiles(), if is_staged { STEP_BYTES } else { 0 }) {
            let direct = step.direct.iter().copied();
            calls += copy_extents(stream, direction, direct, &self.buffers, &host.buffers)?;
            if step.staging_len > 0 {
                let staging = stream.alloc::<u8>(step.staging_len)?.into_shared();
                if direction == Direction::Put {
                    rearrange(stream, direction, &step, &self.buffers, &staging)?;
                }
                let buffer = Buffer::Device(staging.clone().into_dyn());
                let staged = step.staged_from(buffer.bytes().start);
                let ours = Buffers::new(vec![buffer]);
                calls += copy_extents(stream, direction, staged, &ours, &host.buffers)?;
                if direction == Direction::Get {
                    rearrange(stream, direction, &step, &self.buffers, &staging)?;
                }
            }
            calls += step.copies.len();
            if calls >= CALLS_PER_WAIT && !is_captured {
                calls = 0;
                if let Some(event) = earlier.replace(stream.record()?) {
                    // The program does not learn of this wait, so it must hide none of its races.
                    trace_hooks::internal(|| event.synchronize())?;
                }
            }
        }
        Ok(())
    }

    fn require_ends(&self, stream: &Stream, host: &Self) -> Result<()> {
        let device = stream.device();
        if self
            .buffers
            .iter()
            .any(|it| it.is_host() || it.device() != device)
        {
            return Err(Error::invalid(format!(
                "the cache {:?} is not in the memory of the stream's device {}",
                self.name(),
                device.logical_id()
            )));
        }
        if !host.buffers.iter().all(|it| it.is_host()) {
            return Err(Error::invalid(format!(
                "the cache {:?} is not in host memory; make it of `CacheTensor::on_host`",
                host.name()
            )));
        }
        Ok(())
    }
}

/// Extents of one length that are evenly spaced at both ends, and so are one 2-D copy.
#[derive(Clone, Copy)]
struct EvenRows {
    first: Extent,
    count: usize,
    local_pitch: usize,
    remote_pitch: usize,
}

/// Queues a copy of `extents`, and gives the number of calls that it took.
fn copy_extents(
    stream: &Stream,
    direction: Direction,
    extents: impl Iterator<Item = Extent>,
    ours: &Buffers,
    theirs: &Buffers,
) -> Result<usize> {
    let is_one_buffer = |rows: &EvenRows| {
        let [local, remote] = rows.bytes();
        ours.containing(&local).is_some() && theirs.containing(&remote).is_some()
    };
    let mut calls = Vec::from_iter(extents.map(|first| EvenRows {
        first,
        count: 1,
        local_pitch: first.len,
        remote_pitch: first.len,
    }));
    calls.dedup_by(|next, rows| {
        let joined = rows.joined(&next.first).filter(is_one_buffer);
        joined.map(|joined| *rows = joined).is_some()
    });
    for rows in &calls {
        let [local, remote] = rows.bytes();
        rows.copy(stream, direction, ours.slice(local)?, theirs.slice(remote)?)?;
    }
    Ok(calls.len())
}

impl EvenRows {
    fn joined(mut self, next: &Extent) -> Option<Self> {
        let local = next.local.checked_sub(self.first.local)?;
        let remote = next.remote.checked_sub(self.first.remote)?;
        if self.count == 1 {
            (self.local_pitch, self.remote_pitch) = (local, remote);
        }
        let follows = next.len == self.first.len
            && self.local_pitch.min(self.remote_pitch) >= next.len
            && (local, remote)
                == (
                    self.count * self.local_pitch,
                    self.count * self.remote_pitch,
                );
        self.count += 1;
        follows.then_some(self)
    }

    /// From the first row to the last, at each end.
    fn bytes(&self) -> [Range<usize>; 2] {
        let reach = |start, pitch| start..start + (self.count - 1) * pitch + self.first.len;
        [
            reach(self.first.local, self.local_pitch),
            reach(self.first.remote, self.remote_pitch),
        ]
    }

    fn copy(
        &self,
        stream: &Stream,
        direction: Direction,
        mut ours: ViewMut<'_, u8>,
        mut theirs: ViewMut<'_, u8>,
    ) -> Result<()> {
        let rows = |from, to| {
            let rows = Rows::new(self.count, self.first.len);
            rows.with_source_pitch(from).with_destination_pitch(to)
        };
        let (local, remote) = (self.local_pitch, self.remote_pitch);
        match direction {
            Direction::Put => stream.copy_2d(&ours, &mut theirs, rows(local, remote)),
            Direction::Get => stream.copy_2d(&theirs, &mut ours, rows(remote, local)),
        }
    }
}
