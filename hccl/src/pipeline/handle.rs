//! Handles, and the tiles that they lend.

use std::{fmt, sync::Arc};

use super::{
    kind::{AllGather, AllReduce, AllToAll, AllToAllV, AllToAllVWrite, ReduceScatter, TaskBuffers},
    layout::TiledBuffer,
    require_rank,
    task::Task,
};
use crate::{ElementOrDyn, Error, Result, View, ViewMut};
use acl::internal::prelude::*;

/// A prepared task, of one of the [kinds](super::kind).
///
/// It lends each turn's tiles to your kernels while other turns are in flight: an input until its
/// turn is committed, and an output once its turn has been waited for. Use an input on the stream
/// that commits it, and an output on the one that waited. A kernel that needs more than a tile can
/// use the shared buffers themselves, without these checks.
///
/// It can be dropped at any time: the task keeps its place and its memory.
#[must_use = "later tasks are held back until all turns of this one are committed"]
#[doc(alias = "HcclHandle")]
pub struct Handle<K> {
    pub(super) task: Arc<Task>,
    pub(super) kind: K,
}

impl<K> Handle<K> {
    /// How many commits, and waits, the task takes: its turns or, with a step size, their steps.
    pub fn turns(&self) -> usize {
        self.task.turns
    }
}

impl<K> fmt::Debug for Handle<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.task.state();
        f.debug_struct("Handle")
            .field("task", &format_args!("{}", self.task))
            .field("turns", &self.task.turns)
            .field("committed", &state.committed)
            .field("waited", &state.waited)
            .finish()
    }
}

impl<T: ElementOrDyn> TaskBuffers<T> {
    fn input(&self, task: &Task, turn: usize, block: usize) -> Result<ViewMut<'_, T>> {
        require_tile(&self.send, task, turn, block)?;
        let commit = self.steps.map_or(turn, |steps| steps.step_to(turn, block));
        if commit < task.state().committed {
            return Err(Error::invalid(format!(
                "this input of turn {turn} of {task} is committed, and may be in flight; write it \
                 before the commit, or after `restart`"
            )));
        }
        self.send.buffer.slice_mut(self.send.range(turn, block))
    }

    fn output(&self, task: &Task, turn: usize, block: usize) -> Result<View<'_, T>> {
        require_tile(&self.recv, task, turn, block)?;
        let wait = self
            .steps
            .map_or(turn, |steps| steps.step_from(turn, block));
        if wait >= task.state().delivered() {
            return Err(not_arrived_error(task, turn));
        }
        self.recv.buffer.slice(self.recv.range(turn, block))
    }
}

fn require_tile<T: ElementOrDyn>(
    side: &TiledBuffer<T>,
    task: &Task,
    turn: usize,
    block: usize,
) -> Result<()> {
    if turn >= side.repeat() {
        let last = side.repeat() - 1;
        let message = format!("there is no turn {turn}; {task} has turns 0 to {last}");
        return Err(Error::invalid(message));
    }
    require_rank(block, side.blocks())
}

fn not_arrived_error(task: &Task, turn: usize) -> Error {
    Error::invalid(format!(
        "this output of turn {turn} of {task} may not have arrived; wait for it first"
    ))
}

macro_rules! tile_methods {
    ($($kind:ident: $input:ident, $output:ident;)*) => {$(
        impl<T: ElementOrDyn> Handle<$kind<T>> {
            tile_methods!($input);
            tile_methods!($output);
        }
    )*};
    (input) => {
        /// The tile that `turn` sends. Fails once that is committed.
        pub fn input(&self, turn: usize) -> Result<ViewMut<'_, T>> {
            self.kind.0.input(&self.task, turn, 0)
        }
    };
    (input_for) => {
        /// The tile that `turn` sends to `destination`. Fails once that is committed.
        pub fn input_for(&self, turn: usize, destination: usize) -> Result<ViewMut<'_, T>> {
            self.kind.0.input(&self.task, turn, destination)
        }
    };
    (output) => {
        /// The tile that `turn` receives. Fails until a wait or a query has covered that.
        pub fn output(&self, turn: usize) -> Result<View<'_, T>> {
            self.kind.0.output(&self.task, turn, 0)
        }
    };
    (output_from) => {
        /// The tile that `turn` receives from `source`. Fails until a wait or a query has covered
        /// that.
        pub fn output_from(&self, turn: usize, source: usize) -> Result<View<'_, T>> {
            self.kind.0.output(&self.task, turn, source)
        }
    };
}

tile_methods! {
    AllReduce: input, output;
    AllGather: input, output_from;
    ReduceScatter: input_for, output;
    AllToAll: input_for, output_from;
    AllToAllV: input_for, output_from;
}

impl Handle<AllToAllVWrite> {
    /// The part of the in window that `source` wrote. Fails until a wait or a query has covered the
    /// task.
    pub fn output_from(&self, source: usize) -> Result<View<'_, u8>> {
        let received = self
            .kind
            .received
            .get()
            .filter(|_| self.task.state().delivered() > 0);
        let received = received.ok_or_else(|| not_arrived_error(&self.task, 0))?;
        require_rank(source, received.size())?;
        self.kind
            .window
            .slice(received.part(source).unwrap_or_default())
    }
}
