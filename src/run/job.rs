//! A job, and the launcher's side of running it.

use std::{
    env,
    ffi::OsString,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{self, PathBuf},
    process::Command,
    time::Duration,
};

use hccl::{Error, ErrorKind, Result, ranktable::RankTable};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::iterator::Signals;

use super::processes::{self, FORWARDED};
use crate::errors;

/// Far more than any server has devices.
pub(super) const MAX_RANKS: usize = 1024;
pub(super) const DEFAULT_GRACE: Duration = Duration::from_secs(5);
/// HCCL's own default for connecting.
const TABLE_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_MOCK_DEVICES: usize = 8;
/// The start of a secret that we made up. `hccl` does not use such a secret for links by rank
/// table.
const GENERATED_SECRET: &str = "hccl-rs-run:";

/// Processes to start on this host, one for each rank.
pub(crate) struct Job {
    pub(crate) program: OsString,
    pub(crate) args: Vec<OsString>,
    /// The ranks on this host. A rank table can stand in for it.
    pub(crate) ranks: Option<usize>,
    pub(crate) rank_table: Option<PathBuf>,
    /// Set for every rank, on top of this process's own.
    pub(crate) variables: Vec<(OsString, OsString)>,
    /// Whether each line of output starts with its rank. If not, ranks inherit the terminal.
    pub(crate) prefix: bool,
    pub(crate) nodes: Nodes,
    pub(crate) grace: Duration,
}

/// The number of hosts that run the job, and this host's index.
#[derive(Clone, Copy)]
pub(crate) struct Nodes {
    pub(super) count: usize,
    pub(super) index: usize,
}

impl Job {
    /// A job on one host, with no prefixes. Give it `ranks`, a `rank_table` or both.
    pub(crate) fn new(program: impl Into<OsString>, args: Vec<OsString>) -> Self {
        Self {
            program: program.into(),
            args,
            ranks: None,
            rank_table: None,
            variables: Vec::new(),
            prefix: false,
            nodes: Nodes { count: 1, index: 0 },
            grace: DEFAULT_GRACE,
        }
    }

    /// Runs the job to its end, and returns the exit code of the first rank that failed, or 0.
    ///
    /// It takes over this process's signals, and ends all of its descendants.
    pub(crate) fn run(&self) -> Result<u8> {
        let mut keeper = self.keeper_command()?;
        let mut signals = Signals::new(
            FORWARDED
                .into_iter()
                .chain([Signal::CHILD])
                .map(Signal::as_raw),
        )
        .map_err(|error| errors::io("catching signals", error))?;
        processes::become_subreaper()?;
        let mut keeper = keeper
            .spawn()
            .map_err(|error| errors::io("starting the job", error))?;
        let status = loop {
            match keeper.try_wait() {
                Ok(None) => {}
                Ok(Some(status)) => break Ok(status),
                Err(error) => break Err(errors::io("waiting for the job", error)),
            }
            for signal in signals.wait().filter_map(processes::forwarded) {
                // If the keeper has just ended, the next `try_wait` reports it.
                let _ = kill_process(Pid::from_child(&keeper), signal);
            }
        };
        processes::kill_descendants();
        let status = status?;
        Ok(processes::exit_code(status.code(), status.signal()))
    }

    fn keeper_command(&self) -> Result<Command> {
        let Nodes { count, index } = self.nodes;
        if index >= count {
            return Err(errors::invalid(format!(
                "--node-rank {index} is not below --nodes {count}"
            )));
        }
        let table = self.read_table()?;
        let ranks = self.ranks_here(table.as_ref())?;
        let program = env::current_exe().map_err(|error| errors::io("finding hccl-rs", error))?;
        let mut command = Command::new(program);
        // The keeper has its own name and process group, so it survives a kill of the launcher by
        // name or by group, and can then end the ranks.
        command
            .arg0(super::keeper::NAME.to_string_lossy().as_ref())
            .process_group(0);
        command.arg("run").args([
            format!("--keeper-of={}", std::process::id()),
            format!("--ranks={ranks}"),
            format!("--nodes={count}"),
            format!("--node-rank={index}"),
            format!("--grace={}", self.grace.as_secs()),
        ]);
        command.args((!self.prefix).then_some("--no-prefix"));
        command.arg("--").arg(&self.program).args(&self.args);

        if count == 1 {
            command.env("HCCL_RS_JOB", random_hex()?);
            let inherited = env::var_os("HCCL_RS_SECRET").unwrap_or_default();
            let inherited = inherited.as_encoded_bytes().trim_ascii();
            if inherited.is_empty() || inherited.starts_with(GENERATED_SECRET.as_bytes()) {
                command.env(
                    "HCCL_RS_SECRET",
                    format!("{GENERATED_SECRET}{}", random_hex()?),
                );
            }
        } else if table.is_none() {
            hccl::Secret::from_env().map_err(|error| {
                errors::with_hint(
                    &error,
                    "the hosts of a job without a rank table must all be given one",
                )
            })?;
        }
        match &self.rank_table {
            Some(path) => command.env(
                "HCCL_RS_RANK_TABLE",
                path::absolute(path).map_err(|error| errors::io(path.display(), error))?,
            ),
            None => command.env_remove("HCCL_RS_RANK_TABLE"),
        };
        if let Some(devices) = mock_devices_for(table.as_ref(), ranks) {
            command.env("HCCL_MOCK_DEVICES", devices.to_string());
        }
        command.envs(self.variables.iter().cloned());
        Ok(command)
    }

    fn read_table(&self) -> Result<Option<RankTable>> {
        // A path that does not exist is usually a typing error, so wait only for a table that
        // exists and is not ready.
        let read = |path| match RankTable::read(path) {
            Err(error) if error.kind() == ErrorKind::NotReady => {
                RankTable::wait_for(path, TABLE_TIMEOUT)
            }
            table => table,
        };
        self.rank_table.as_ref().map(read).transpose()
    }

    fn ranks_here(&self, table: Option<&RankTable>) -> Result<usize> {
        let nodes = self.nodes.count;
        let ranks = self
            .ranks
            .or(table.map(|table| table.len() / nodes))
            .unwrap_or(0);
        match table.map(RankTable::len) {
            Some(size) if size != ranks * nodes => Err(errors::invalid(format!(
                "the rank table has {size} ranks, but the job would have {ranks} on each of \
                 {nodes} host(s); change -n or --nodes"
            ))),
            _ if !(1..=MAX_RANKS).contains(&ranks) => Err(errors::invalid(format!(
                "a host runs 1 to {MAX_RANKS} ranks, not {ranks}"
            ))),
            _ => Ok(ranks),
        }
    }
}

/// What `HCCL_MOCK_DEVICES` must be raised to, if it is unset and the default is too low.
pub(crate) fn mock_devices_for(table: Option<&RankTable>, ranks: usize) -> Option<usize> {
    let cards = table.into_iter().flat_map(RankTable::ranks);
    let needed = cards
        .map(|entry| entry.physical_id().0 as usize + 1)
        .max()
        .unwrap_or(ranks);
    (needed > DEFAULT_MOCK_DEVICES && env::var_os("HCCL_MOCK_DEVICES").is_none()).then_some(needed)
}

fn random_hex() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::other(format!("drawing a secret: {error}")))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
