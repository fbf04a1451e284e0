//! The `bench` subcommand.

mod args;
mod coordinator;
mod element;
mod hccl_ops;
mod lccl_ops;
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
mod sweep;
mod timing;
mod workload;

use std::process::ExitCode;

pub use args::Args;

pub fn main(args: Args) -> ExitCode {
    ExitCode::from(start::start(&args).unwrap_or_else(|error| {
        eprintln!("hccl-rs: {error}");
        1
    }))
}
