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

use std::{io, process::ExitCode};

pub use args::Args;

use crate::{errors, exit};

pub fn main(args: Args) -> ExitCode {
    match start::start(&args) {
        Ok(code) => code.into(),
        Err(error) => exit_with(&error),
    }
}

fn exit_with(error: &hccl::Error) -> ! {
    // The lock is never released, so only the first of several failing threads prints.
    let _stderr = io::stderr().lock();
    errors::print(error);
    exit::immediately(1)
}
