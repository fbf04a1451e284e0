//! Safe communication on Ascend NPUs.

mod launch;
pub mod messaging;
mod net;
pub mod ranktable;

pub use acl::{Error, ErrorKind, LogicalId, PhysicalId, Result};
pub use launch::Launch;
pub use net::Secret;
