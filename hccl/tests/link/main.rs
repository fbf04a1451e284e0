//! One-sided links, on the mock.

mod closing;
mod failures;
mod fixture;
mod monitoring;
mod names;
mod paged;
mod platforms;
mod processes;
mod regions;
mod rejections;
mod relay;
mod secrets;
mod tables;
mod transfers;
