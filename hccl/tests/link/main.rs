//! One-sided links, on the mock.

mod closing;
mod failures;
mod fixture;
mod names;
mod paged;
mod processes;
mod regions;
mod relay;
mod strangers;
mod tables;
mod transfers;
