//! Passing root info between the processes of a test.

use hccl::{Comm, Config, Device, Result, RootInfo};

pub fn encode(root: &RootInfo) -> String {
    serde_json::to_string(root.as_bytes()).unwrap()
}

/// Joins the group whose root info [`encode`] gave, on the device of the rank's number.
pub fn join(root: &str, rank: usize, size: usize, config: &Config) -> Result<Comm> {
    let root = RootInfo::from_bytes(&serde_json::from_str::<Vec<u8>>(root).unwrap())?;
    Comm::from_root_info(&root, rank, size, Device::new(rank)?, config)
}
