//! The `run` subcommand, and the jobs that other subcommands start.
//!
//! The launcher starts one more copy of this program, the supervisor, and that starts the ranks.
//! Each of the two ends the job's processes if the other dies, so not even `kill -9` leaves a rank
//! behind.

mod checked;
mod job;
mod launcher;
mod output;
mod processes;
mod signals;
mod supervisor;

use std::{ffi::OsString, path::PathBuf, process::ExitCode, time::Duration};

use clap::builder::RangedU64ValueParser;
pub(crate) use job::{Job, mock_devices_for};
use job::{Nodes, Role};
use launcher::Launcher;
use processes::Parent;

use crate::errors;

/// Start one process per rank on this host
///
/// Each process finds its rank with `hccl::Comm::from_env()`. If one fails, the others are ended,
/// and its exit code is returned (128 + N for signal N). Ctrl-C is passed on; a second one kills.
/// Output that cannot be written ends the job too. No process is left behind. Rank 0 gets the
/// standard input, unless that is a terminal.
#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks on this host [default: those of the rank table]
    #[arg(short = 'n', long, value_name = "N", value_parser = up_to(job::MAX_RANKS))]
    #[arg(required_unless_present = "rank_table")]
    ranks: Option<usize>,

    /// Form the communicator from this table, which also gives each rank its device
    #[arg(long, value_name = "FILE")]
    rank_table: Option<PathBuf>,

    /// The number of hosts that each run this command with the same -n. Without a rank table, they
    /// need the same HCCL_RS_SECRET, and the first one's name in HCCL_RS_HOST or MASTER_ADDR
    #[arg(long, value_name = "M", requires = "node_rank", value_parser = up_to(65536))]
    nodes: Option<usize>,

    /// Which of those hosts this is, from 0
    #[arg(long, value_name = "I", requires = "nodes")]
    node_rank: Option<usize>,

    /// Leave the ranks' output as it is, with no `[rank N]` before each line
    #[arg(long)]
    no_prefix: bool,

    /// How long a rank has to end after a signal, before it is killed
    #[arg(long, value_name = "SECONDS", default_value_t = job::DEFAULT_GRACE.as_secs())]
    grace: u64,

    /// Trace the ranks on the mock, then report races and deadlocks as `hccl-rs check` does. If the
    /// ranks succeed, the exit code is that of the check. HCCL_MOCK_TRACE=DIR keeps the trace
    #[arg(long)]
    check: bool,

    /// Take this role in the job of another `hccl-rs`
    #[arg(long, hide = true, requires_all = ["parent", "ranks"])]
    role: Option<Role>,

    /// The process id of that `hccl-rs`
    #[arg(long, hide = true)]
    parent: Option<i32>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn up_to(limit: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit as u64)
}

pub fn main(args: Args) -> ExitCode {
    run(args).unwrap_or_else(|error| {
        errors::print(error);
        ExitCode::FAILURE
    })
}

fn run(mut args: Args) -> hccl::Result<ExitCode> {
    let program = args.command.remove(0);
    let job = Job {
        ranks: args.ranks,
        rank_table: args.rank_table,
        prefix: !args.no_prefix,
        nodes: Nodes {
            count: args.nodes.unwrap_or(1),
            index: args.node_rank.unwrap_or(0),
        },
        grace: Duration::from_secs(args.grace),
        ..Job::new(program, args.command)
    };
    let ranks = job.ranks.unwrap_or(0);
    let code = match args.role.zip(args.parent) {
        Some((Role::Supervisor, parent)) => supervisor::run(&job, ranks, Parent::follow(parent)?)?,
        Some((Role::Launcher, parent)) => {
            Launcher::new(Some(Parent::follow(parent)?))?.run(job.child_command(ranks)?)?
        }
        None if args.check => return checked::run(&job),
        None => job.run()?,
    };
    Ok(code.into())
}
