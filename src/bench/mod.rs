//! The `bench` subcommand.

mod args;
mod collectives;
mod element;
mod low_latency;
mod names;
mod one_sided;
mod op;
mod pattern;
mod pin;
mod plan;
mod report;
mod shape;
mod sizes;
mod start;
mod subject;
mod sweep;
mod team;
mod timing;

use std::process::ExitCode;

pub use args::Args;

pub fn main(args: Args) -> ExitCode {
    ExitCode::from(start::start(&args).unwrap_or_else(|error| {
        eprintln!("hccl-rs: {error}");
        1
    }))
}
