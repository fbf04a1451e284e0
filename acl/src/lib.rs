//! Safe devices, streams, events and buffers for Ascend NPUs.
//!
//! The `hccl` crate re-exports everything here, and adds communication.
//!
//! ```
//! # use acl as hccl;
//! let stream = hccl::Device::new(0)?.new_stream()?;
//! let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
//! let mut y = stream.zeros::<f32>(4)?;
//! stream.copy(&x, &mut y.slice_mut(1..)?)?;
//! drop(x); // The stream keeps the memory until the copy is known to have run.
//! assert_eq!(stream.download(&y)?, [0.0, 1.0, 2.0, 3.0]);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Device memory is never a Rust reference, so a missing event between two streams gives wrong
//! numbers, not undefined behaviour. Every handle is `Send + Sync` and selects its own device.

#[macro_use]
mod status;

mod backend;
mod capture;
mod chip;
mod codes;
mod comm_health;
mod comm_state;
mod completion;
mod context;
mod default_timeout;
mod device;
mod element;
mod error;
mod event;
mod graph;
mod hccl_threads;
mod ids;
#[doc(hidden)]
pub mod internal;
mod launcher;
mod member;
mod memory;
pub mod operator;
mod poller;
mod pool;
mod recorder;
mod runtime;
mod stream;
mod task_group;
pub mod testing;
mod unseen;
mod visible;

pub use backend::{Backend, RuntimeConfig};
pub use capture::CaptureId;
pub use chip::Chip;
pub use completion::Completion;
pub use device::{Device, MemoryInfo};
pub use element::{DataType, Dyn, Element, ElementOrDyn, F8E4M3, F8E5M2, F8E8M0, HiF8};
pub use error::{Error, ErrorKind, Result};
pub use event::Event;
pub use graph::Graph;
pub use half::{bf16, f16};
pub use ids::{LogicalId, PhysicalId};
pub use memory::{
    AnyView, AnyViewMut, AsView, AsViewMut, DeviceBuffer, PinnedBuffer, SharedBuffer,
    SharedHostBuffer, StagingRing, View, ViewMut,
};
pub use pool::{GraphPool, PoolStats};
pub use recorder::Counters;
pub use runtime::{Feature, Runtime};
pub use stream::{Operand, Rows, Stream, StreamOptions};
pub use task_group::TaskGroup;
