//! The `lccl` crate, and the LCCL that it runs on.

mod blocks;
mod chips;
mod clearing;
mod counter;
mod examples;
mod failures;
mod fixture;
mod flags;
mod library;
mod numbers;
mod placement;
mod processes;
mod properties;
mod refusals;
mod start;
mod variables;
mod verdicts;
mod watch;
mod workarounds;
