//! The `ranktable` subcommand.

use std::{io::Write, path::PathBuf, process::ExitCode};

use hccl::{ErrorKind, ranktable::RankTable};
use serde::Serialize;

use crate::{errors, json};

/// Check and normalise rank tables
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Count a table's servers and ranks, or say what is wrong with it
    ///
    /// Exits with 0 if the table is valid, and with 1 if it is wrong, unreadable or not ready.
    Check {
        /// A table of format 1.0, 1.2, 2.0 or group_list
        file: PathBuf,
        /// Print one JSON object, with `status`, `format`, `servers`, `ranks` and `error`
        #[arg(long)]
        json: bool,
    },
    /// Print a table with every value of the type that HCCL demands
    #[command(alias = "normalize")]
    Normalise {
        /// A table of format 1.0, 1.2, 2.0 or group_list
        file: PathBuf,
    },
}

pub fn main(Args { action }: Args) -> ExitCode {
    let (Action::Check { file, .. } | Action::Normalise { file }) = &action;
    let table = RankTable::read(file);
    let output = match (&action, &table) {
        (Action::Check { json: true, .. }, _) => json::to_line(&verdict(&table)) + "\n",
        (Action::Check { .. }, Ok(table)) => summary(table),
        (Action::Normalise { .. }, Ok(table)) => table.to_json(),
        (_, Err(_)) => String::new(),
    };
    let printed = std::io::stdout().write_all(output.as_bytes());
    match table.and(printed.map_err(|error| errors::io("printing", error))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            errors::print(error);
            ExitCode::FAILURE
        }
    }
}

fn summary(table: &RankTable) -> String {
    let servers = table
        .server_count()
        .map_or("-".into(), |count| count.to_string());
    let format = table.format();
    let ranks = table.len();
    format!("status:  valid\nformat:  {format}\nservers: {servers}\nranks:   {ranks}\n")
}

#[derive(Serialize)]
struct Verdict {
    status: &'static str,
    format: Option<String>,
    servers: Option<usize>,
    ranks: usize,
    error: Option<String>,
}

fn verdict(table: &hccl::Result<RankTable>) -> Verdict {
    match table {
        Ok(table) => Verdict {
            status: "valid",
            format: Some(table.format().to_string()),
            servers: table.server_count(),
            ranks: table.len(),
            error: None,
        },
        Err(error) => Verdict {
            status: match error.kind() {
                ErrorKind::NotReady => "not ready",
                _ => "invalid",
            },
            format: None,
            servers: Some(0),
            ranks: 0,
            error: Some(error.to_string()),
        },
    }
}
