//! Tagged messaging, through its public API.

mod cancellation;
mod channels;
mod deadlines;
mod device;
mod failures;
mod fixture;
mod random;
mod random_cancellation;
#[path = "../../../cann-sys/tests/relaunch/mod.rs"]
mod relaunch;
mod requests;
mod setup;
mod victim;
#[path = "../link/waker.rs"]
mod waker;
