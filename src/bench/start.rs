//! Getting the ranks running: as processes, as threads, or as one rank of a launcher's.

use std::{
    collections::HashSet, env, os::unix::process::CommandExt, process::Command, thread,
    time::Duration,
};

use hccl::{Backend, Comm, Config, ErrorKind, Launch, Result, Runtime, ranktable::RankTable};

use super::{Args, exit_with, plan::Plan, sweep};
use crate::{
    errors,
    run::{Job, mock_devices_for},
};

/// Gives the exit code.
pub fn start(args: &Args) -> Result<u8> {
    let Some(launch) = Launch::detect()? else {
        return start_ranks(args);
    };
    match run_rank(args, &launch) {
        // Only rank 0 fails, so that no launcher ends it before it has printed.
        Ok(correct) => Ok(u8::from(!correct && launch.rank() == 0)),
        Err(error) => {
            // These errors are the same on every rank, or follow from another rank's failure. The
            // other ranks wait, so that the launcher ends them and the error is printed once.
            use ErrorKind::{Disconnected, InvalidInput, Unsupported};
            if launch.rank() > 0
                && matches!(error.kind(), Disconnected | InvalidInput | Unsupported)
            {
                thread::sleep(Duration::from_secs(2));
            }
            Err(error)
        }
    }
}

fn run_rank(args: &Args, launch: &Launch) -> Result<bool> {
    let launcher = launch.launcher();
    let size = launch.size();
    if args.ranks.threads {
        return Err(errors::invalid(format!(
            "{launcher} has made each rank a process; drop --threads"
        )));
    }
    let plan = Plan::new(args, size)?;
    let table = args
        .ranks
        .rank_table
        .as_ref()
        .map(RankTable::read)
        .transpose()?;
    load(table.as_ref(), size)?;
    let comm = match &table {
        None => Comm::from_env()?,
        Some(table) if table.len() == size => {
            Comm::from_rank_table(table, launch.rank(), &Config::new())?
        }
        Some(table) => {
            return Err(errors::invalid(format!(
                "{launcher} started {size} ranks, but the rank table has {}; make them agree",
                table.len()
            )));
        }
    };
    sweep::run(&plan, &comm)
}

fn start_ranks(args: &Args) -> Result<u8> {
    let table = args
        .ranks
        .rank_table
        .as_ref()
        .map(RankTable::read)
        .transpose()?;
    let runtime = load(table.as_ref(), args.ranks.npus.unwrap_or(0))?;
    let devices = runtime.devices()?.len();
    let is_mock = runtime.backend() == Backend::Mock;
    let ranks = table
        .as_ref()
        .map(RankTable::len)
        .or(args.ranks.npus)
        .unwrap_or(devices.max(1));
    let plan = Plan::new(args, ranks)?;
    match &table {
        Some(table) => require_one_host(args, table, is_mock)?,
        None if ranks > devices => {
            let variable = if is_mock {
                "HCCL_MOCK_DEVICES"
            } else {
                "ASCEND_RT_VISIBLE_DEVICES"
            };
            return Err(errors::invalid(format!(
                "{ranks} ranks need a device each, and there are {devices}; lower -p, or check \
                 {variable}"
            )));
        }
        None => {}
    }
    if is_mock {
        plan.require_host_memory()?;
    }
    if args.ranks.threads {
        return as_threads(&plan, table.as_ref()).map(|correct| u8::from(!correct));
    }
    let program = env::current_exe().map_err(|error| errors::io("finding hccl-rs", error))?;
    let mut job = Job::new(program, env::args_os().skip(1).collect());
    job.ranks = Some(ranks);
    job.rank_table = args.ranks.rank_table.clone();
    if runtime.paths().is_empty() {
        // This process has already said that it fell back to the mock.
        job.variables
            .push(("HCCL_RS_BACKEND".into(), "mock".into()));
    }
    job.run()
}

/// Loads the runtime, with enough devices if it is the mock.
///
/// The mock reads its number of devices from the environment, which safe code cannot change. So if
/// the number must be raised, this process starts again with the variable set.
fn load(table: Option<&RankTable>, ranks: usize) -> Result<&'static Runtime> {
    if let Some(devices) = mock_devices_for(table, ranks) {
        let program = env::current_exe().map_err(|error| errors::io("finding hccl-rs", error))?;
        let error = Command::new(program)
            .args(env::args_os().skip(1))
            .env("HCCL_MOCK_DEVICES", devices.to_string())
            .exec();
        return Err(errors::io(
            "restarting hccl-rs with HCCL_MOCK_DEVICES set",
            error,
        ));
    }
    Runtime::get()
}

/// The mock can simulate several servers, with a process for each rank.
fn require_one_host(args: &Args, table: &RankTable, is_mock: bool) -> Result<()> {
    let cards: HashSet<_> = table
        .ranks()
        .iter()
        .map(|entry| entry.physical_id())
        .collect();
    if cards.len() == table.len() && table.server_count().is_none_or(|servers| servers == 1) {
        return Ok(());
    }
    match (is_mock, args.ranks.threads) {
        (true, false) => Ok(()),
        (true, true) => Err(errors::invalid(
            "the rank table has several servers, and a process is on one; drop --threads",
        )),
        (false, _) => Err(errors::invalid(
            "the rank table has several servers; on each, run `hccl-rs run --nodes M --node-rank \
             I --rank-table FILE -- hccl-rs bench ...`, or use mpirun",
        )),
    }
}

fn as_threads(plan: &Plan<'_>, table: Option<&RankTable>) -> Result<bool> {
    let Some(table) = table else {
        return Ok(hccl::spawn(plan.ranks, |comm| sweep::run(plan, &comm))?[0]);
    };
    let run_rank = |rank| {
        let comm = Comm::from_rank_table(table, rank, &Config::new());
        // After an error the other threads would wait for this one until their deadline.
        comm.and_then(|comm| sweep::run(plan, &comm))
            .unwrap_or_else(|error| exit_with(&error))
    };
    Ok(thread::scope(|scope| {
        for rank in 1..plan.ranks {
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, move || run_rank(rank)) {
                exit_with(&errors::starting(format_args!("rank {rank}"), error));
            }
        }
        run_rank(0)
    }))
}
