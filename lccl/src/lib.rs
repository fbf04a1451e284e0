//! LCCL: collectives of low latency, for small messages between the Ascend NPUs of one host.
//!
//! ```
//! // One thread and one device per rank. `Lccl::from_env()` is the process-per-rank form.
//! let sums = lccl::spawn(4, |lccl| {
//!     let stream = lccl.device().new_stream()?;
//!     let x = stream.upload(&[lccl.rank() as f32; 768])?;
//!     let mut y = stream.zeros::<f32>(768)?;
//!     lccl.all_reduce(&stream, &x, &mut y, hccl::ReduceOp::Sum)?;
//!     stream.download(&y)
//! })?;
//! assert_eq!(sums[3][0], 6.0);
//! # Ok::<(), hccl::Error>(())
//! ```
//!
//! Devices, streams, buffers and errors are those of [`hccl`]. [`Lccl`] and [`hccl::Comm`] both
//! implement [`hccl::Collectives`], so a program can choose between them at run time.
//!
//! `liblcal.so` ships with ATB, and is found through `ATB_HOME_PATH` when the first group starts.
//! It checks few of its arguments, and answers many bad ones with success and wrong output. This
//! crate splits such a call into ones that LCCL gets right, or else refuses it.

// A map of the crate:
// - `start` makes a group, `group` is the `Lccl` type, and `handle` destroys its communicator.
// - `reduction`, `movement` and `quantized` are the operations. Each checks its arguments, asks
//   `rules` whether LCCL's kernels can run it, and queues it through `issue`.
// - `workarounds` builds an operation from several calls, with memory from `scratch`.
// - `counter` keeps the numbers that LCCL gives its calls in a safe range, and `layout` finds them.
// - `clearing` removes old data from the places where `flags` says that a kernel waits.
// - `raw` and `status` make the C calls, and `topology` describes the hardware as LCCL sees it.

#[macro_use]
mod status;

mod bandwidth;
mod clearing;
mod collectives;
mod config;
mod counter;
mod flags;
mod group;
mod handle;
mod identity;
mod issue;
mod layout;
mod movement;
mod quantized;
mod raw;
mod reduction;
mod rules;
mod scratch;
mod start;
mod topology;
mod workarounds;

pub use config::Config;
pub use group::Lccl;
pub use quantized::Quantization;
pub use start::{spawn, spawn_with};
pub use topology::{Kernel, Topology};
