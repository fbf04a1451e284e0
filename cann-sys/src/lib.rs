//! C types, the function table and the run-time loader for Huawei CANN (ACL, HCCL and LCCL).
//!
//! Nothing is linked, so building needs neither CANN nor clang. [`load`] finds the libraries
//! and fills an [`Api`], in which a function that the release lacks is `None`.
//!
//! Types and constants keep their C names and come from `include/cann.h`. A C enum is an
//! integer newtype, because a newer library may return a value that this crate has never seen.
//! For safe wrappers, see the `hccl` crate.
//!
//! ```no_run
//! let cann = cann_sys::load::cann(None)?;
//! println!("CANN {:?} from {:?}", cann.release(), cann.paths);
//! println!("one-sided put: {}", cann.api.HcclBatchPut.is_some());
//! # Ok::<(), cann_sys::load::LoadError>(())
//! ```

#[allow(missing_docs, non_camel_case_types, non_snake_case)]
#[allow(clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
#[macro_use]
mod bindings;
mod api;
mod config;
pub mod load;

pub use api::{Api, Library};
pub use bindings::*;
pub use load::{LoadError, Loaded};
