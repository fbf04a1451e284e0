//! The `doctor` subcommand.

mod install;
mod layout;
mod scrub;
mod selftest;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use hccl::Result;
use serde::Serialize;

use crate::{errors, json};
use install::Install;

/// Say what this program runs on, and whether it works
///
/// It reports the backend, the libraries, the release, the chips, the features, and whether the
/// bindings agree with the installed headers. The report holds no address, host name or secret, so
/// it can be pasted into a bug. The exit code is 1 if anything is wrong.
#[derive(clap::Args)]
pub struct Args {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    selftest: selftest::Args,
}

#[derive(Serialize)]
struct JsonReport {
    #[serde(flatten)]
    install: Install,
    selftest: Option<selftest::Summary>,
    ok: bool,
}

pub fn main(args: Args) -> ExitCode {
    match run(&args) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            errors::print(scrub::message(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args) -> Result<bool> {
    if let Some(first) = args.selftest.worker_from {
        return selftest::work(&args.selftest, first).map(|()| true);
    }
    if let Some((role, address)) = args.selftest.peer_role.zip(args.selftest.peer_address) {
        return selftest::run_peer(role, address).map(|()| true);
    }
    let cases = args.selftest.cases()?;
    let print_text = |text: &dyn std::fmt::Display| if args.json { Ok(()) } else { print(text) };
    let install = Install::inspect();
    print_text(&install)?;
    let mut tested = None;
    if args.selftest.selftest && install.error.is_none() {
        let ranks = args.selftest.ranks(install.devices.len())?;
        print_text(&format_args!("\nselftest on {ranks} rank(s)"))?;
        let summary = selftest::run(&args.selftest, &cases, ranks, |result| print_text(result))?;
        print_text(&summary)?;
        tested = Some(summary);
    }
    let ok = install.is_sound() && tested.as_ref().is_none_or(selftest::Summary::is_sound);
    if args.json {
        print(&json::to_line(&JsonReport {
            install,
            selftest: tested,
            ok,
        }))?;
    }
    Ok(ok)
}

fn print(text: &dyn std::fmt::Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(|error| errors::io("printing the report", error))
}
