//! The `hccl-rs` command.

fn main() {}
