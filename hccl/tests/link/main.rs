//! One-sided links, on the mock.

mod closing;
mod descriptions;
mod failures;
mod fixture;
mod layouts;
mod monitoring;
mod names;
mod paged;
mod platforms;
mod processes;
mod regions;
mod rejections;
mod relay;
mod secrets;
mod shards;
mod tables;
mod transfers;
