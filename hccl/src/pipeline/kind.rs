//! The kinds of task, which give a [`Handle`](super::Handle) its type.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use super::{iterate::StepOrder, layout::TiledBuffer};
use crate::{SharedBuffer, Splits};

/// A task's buffers, with their element type.
pub(super) struct TaskBuffers<T> {
    pub(super) send: TiledBuffer<T>,
    pub(super) recv: TiledBuffer<T>,
    /// How its turns are split into steps, if they are.
    pub(super) steps: Option<StepOrder>,
}

macro_rules! collectives {
    ($($name:ident: $method:ident;)*) => {$(
        #[doc = concat!(
            "A task from [`", stringify!($method), "`](super::Pipeline::", stringify!($method), ")."
        )]
        pub struct $name<T>(pub(super) TaskBuffers<T>);

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(stringify!($name))
            }
        }
    )*};
}

collectives! {
    AllReduce: all_reduce;
    AllGather: all_gather;
    ReduceScatter: reduce_scatter;
    AllToAll: all_to_all;
    AllToAllV: all_to_all_v;
}

/// A task from [`all_to_all_v_write`](super::Pipeline::all_to_all_v_write).
#[derive(Debug)]
pub struct AllToAllVWrite {
    pub(super) window: SharedBuffer<u8>,
    /// Where each rank writes, once the ranks have told each other.
    pub(super) received: Arc<OnceLock<Splits>>,
}

/// A task from [`batch_write`](super::Pipeline::batch_write).
#[derive(Debug)]
#[non_exhaustive]
pub struct BatchWrite;

/// A task from [`barrier`](super::Pipeline::barrier).
#[derive(Debug)]
#[non_exhaustive]
pub struct Barrier;
