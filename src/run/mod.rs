//! The `run` subcommand.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {}

pub fn main(_: Args) -> ExitCode {
    eprintln!("hccl-rs run is not built yet");
    ExitCode::FAILURE
}
