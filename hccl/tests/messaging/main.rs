//! Tagged messaging, through its public API.

mod channels;
mod device;
mod failures;
mod fixture;
mod random;
#[path = "../../../cann-sys/tests/relaunch/mod.rs"]
mod relaunch;
mod requests;
mod setup;
#[path = "../link/waker.rs"]
mod waker;
