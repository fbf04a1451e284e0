//! Safe devices, streams, events and buffers for Ascend NPUs.

mod error;
mod ids;

pub use error::{Error, ErrorKind, Result};
pub use ids::{LogicalId, PhysicalId};
