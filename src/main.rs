//! The `hccl-rs` command.

// The one exception is the declaration of the layout probe's table, which `build.rs` links in where
// it finds CANN's headers.
#![cfg_attr(not(layout_probe), forbid(unsafe_code))]
#![cfg_attr(layout_probe, deny(unsafe_code))]

mod bench;
mod check;
mod doctor;
mod errors;
mod exit;
mod json;
mod pair_link;
mod ranktable;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

/// Launch, benchmark, diagnose and check communication on Ascend NPUs, or on a CPU mock.
///
/// HCCL_RS_BACKEND chooses the backend: `real`, `mock` or `auto` (the default), which uses the
/// mock only on a machine with no sign of CANN or of an NPU.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The least severe log lines to print: off, error, warn, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL", default_value = "warn")]
    log: LevelFilter,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Bench(bench::Args),
    Run(run::Args),
    Doctor(doctor::Args),
    Ranktable(ranktable::Args),
    Check(check::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_max_level(cli.log)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_ansi(false)
        .with_target(false)
        .without_time()
        .init();
    match cli.command {
        Command::Bench(args) => bench::main(args),
        Command::Run(args) => run::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Ranktable(args) => ranktable::main(args),
        Command::Check(args) => check::main(args),
    }
}
