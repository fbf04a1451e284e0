//! Safe communication on Ascend NPUs.

mod launch;
mod net;
pub mod ranktable;

pub use acl::{Error, ErrorKind, LogicalId, PhysicalId, Result};
