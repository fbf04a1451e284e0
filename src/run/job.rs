//! A job: its ranks, and the variables that they get.

use std::{
    env,
    ffi::OsString,
    os::unix::process::CommandExt,
    path::{self, PathBuf},
    process::{self, Command},
    time::Duration,
};

use hccl::{Error, ErrorKind, Result, ranktable::RankTable};

use super::{launcher::Launcher, processes, signals, supervisor};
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

/// What a copy of this program does for a job.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Role {
    Launcher,
    Supervisor,
}

impl Role {
    /// The role of the process that a launcher starts.
    ///
    /// A process can inherit children, such as the `gzip` of `> >(gzip > log)`. Their orphans could
    /// not be told from the job's, so a second launcher, which has no children, then runs the job.
    pub(super) fn of_child() -> Self {
        if processes::has_children() {
            Self::Launcher
        } else {
            Self::Supervisor
        }
    }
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
    /// It takes over this process's signals.
    pub(crate) fn run(&self) -> Result<u8> {
        signals::unblock_all()?;
        let command = self.command()?;
        Launcher::new(None)?.run(command)
    }

    /// The command that starts the launcher's child, with this process's variables.
    pub(super) fn child_command(&self, ranks: usize) -> Result<Command> {
        let program = env::current_exe().map_err(|error| errors::io("finding hccl-rs", error))?;
        let mut command = Command::new(program);
        let role = match Role::of_child() {
            Role::Launcher => "launcher",
            Role::Supervisor => {
                // With its own name, it survives a kill of the launcher by name.
                command.arg0(supervisor::NAME.to_string_lossy().as_ref());
                "supervisor"
            }
        };
        command.arg("run").args([
            format!("--role={role}"),
            format!("--parent={}", process::id()),
            format!("--ranks={ranks}"),
            format!("--nodes={}", self.nodes.count),
            format!("--node-rank={}", self.nodes.index),
            format!("--grace={}", self.grace.as_secs()),
        ]);
        command.args((!self.prefix).then_some("--no-prefix"));
        command.arg("--").arg(&self.program).args(&self.args);
        Ok(command)
    }

    /// Checks the job, and gives [`Self::child_command`] with the variables that all ranks share.
    pub(super) fn command(&self) -> Result<Command> {
        let Nodes { count, index } = self.nodes;
        if index >= count {
            return Err(errors::invalid(format!(
                "--node-rank {index} is not below --nodes {count}"
            )));
        }
        let table = self.read_table()?;
        let ranks = self.ranks_here(table.as_ref())?;
        let mut command = self.child_command(ranks)?;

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
