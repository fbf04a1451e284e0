//! One-sided links, on the mock.

mod background;
mod closing;
mod descriptions;
mod failures;
mod fixture;
mod large_caches;
mod layouts;
mod monitoring;
mod names;
mod pacing;
mod paged;
mod platforms;
mod processes;
mod regions;
mod rejections;
mod relay;
mod requests;
mod secrets;
mod shards;
mod sharing;
mod tables;
mod transfers;
mod wakers;
