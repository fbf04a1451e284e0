//! Safe communication on Huawei Ascend NPUs, and on a mock that runs anywhere.
//!
//! ```
//! // One thread and one device per rank. `Comm::from_env()` is the process-per-rank form.
//! let sums: Vec<Vec<f32>> = hccl::spawn(4, |comm| {
//!     let stream = comm.device().new_stream()?;
//!     let x = stream.upload(&[comm.rank() as f32; 1024])?;
//!     let mut y = stream.zeros::<f32>(1024)?;
//!     comm.all_reduce(&stream, &x, &mut y, hccl::ReduceOp::Sum)?;
//!     stream.download(&y)
//! })?;
//! assert_eq!(sums[3][0], 6.0);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Start at [`Comm`] for collectives, and at [`Stream`] for memory and order.
//!
//! CANN is loaded at run time, so building needs no toolkit. The `mock` feature compiles in a CPU
//! backend, which [`Runtime::get`] takes only on a machine with no CANN and no Ascend driver.

mod bootstrap;
mod comm;
#[doc(hidden)]
pub mod internal;
pub mod link;
pub mod messaging;
mod net;
pub mod pipeline;
pub mod ranktable;
mod spawn;
mod watch;

#[doc(inline)]
pub use acl::{
    AnyView, AnyViewMut, AsView, AsViewMut, Backend, CaptureId, Chip, Completion, Counters,
    DataType, Device, DeviceBuffer, Dyn, Element, ElementOrDyn, Error, ErrorKind, Event, F8E4M3,
    F8E5M2, F8E8M0, Feature, Graph, GraphPool, HiF8, LogicalId, MemoryInfo, Operand, PhysicalId,
    PinnedBuffer, PoolStats, Result, Runtime, RuntimeConfig, SharedBuffer, SharedHostBuffer,
    Stream, TaskGroup, View, ViewMut, operator, operators, testing,
};
pub use acl::{Rows, StagingRing, StreamOptions, bf16, f16};
pub use bootstrap::Launch;
pub use comm::{
    Collectives, Comm, Config, CountMatrix, Determinism, Expansion, ReduceOp, RootInfo, SendRecv,
    Splits,
};
pub use net::Secret;
pub use spawn::{spawn, spawn_with};
