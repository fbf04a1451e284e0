//! One-sided links, on the mock.

mod closing;
mod failures;
mod fixture;
mod names;
mod paged;
mod processes;
mod regions;
mod relay;
mod secrets;
mod strangers;
mod tables;
mod transfers;
