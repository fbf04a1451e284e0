//! One-sided links, on the mock.

mod closing;
mod failures;
mod fixture;
mod names;
mod paged;
mod processes;
mod regions;
#[path = "../../../cann-sys/tests/relaunch/mod.rs"]
mod relaunch;
mod relay;
mod roles;
mod strangers;
mod tables;
mod transfers;
mod waker;
