//! Which launcher started this process, and what its variables mean.

use super::{
    Launch,
    address::{RendezvousAddr, master_port},
    attempt::Attempt,
    variables::{Number, Variables},
};
use crate::{Error, Result, net::Secret};
use acl::internal::prelude::*;

/// Sixteen times the largest rank table.
const MAX_RANKS: usize = 1 << 20;

/// A process's rank and job, according to one launcher's variables.
struct Placement {
    launcher: &'static str,
    rank: Number,
    size: Number,
    local_rank: Number,
    local_size: Option<Number>,
    /// The launcher's id for the job, or empty.
    job: String,
}

pub(super) fn detect(variables: Variables<'_>) -> Result<Option<Launch>> {
    // From the launcher that is usually innermost to the one that is usually outermost.
    let launchers = [own, torchrun, mpi, rank_table_script, torch_style, slurm];
    let mut placements = launchers
        .iter()
        .map(|launcher| launcher(variables).transpose());
    let Some(placement) = placements.find_map(|placement| placement).transpose()? else {
        return Ok(None);
    };
    placement.check()?;
    let on_one_host = placement.size.value == 1
        || placement
            .local_size
            .is_some_and(|local| local.value == placement.size.value);
    let job = variables
        .text("HCCL_RS_JOB")
        .or(Some(placement.job).filter(|job| !job.is_empty()))
        .unwrap_or_else(|| job_of_master(variables));
    let address = if on_one_host {
        RendezvousAddr::on_this_host(&job)
    } else {
        RendezvousAddr::across_hosts(variables, &job)?
    };
    // `hccl-rs run` starts a new job, so an inherited RANK_TABLE_FILE describes another one.
    let table = match placement.launcher {
        OWN => "HCCL_RS_RANK_TABLE",
        _ => "RANK_TABLE_FILE",
    };
    Ok(Some(Launch {
        launcher: placement.launcher,
        rank: placement.rank.value,
        size: placement.size.value,
        local_rank: placement.local_rank,
        rank_table: variables.path(table),
        table_variable: table,
        job,
        address,
        master_port: master_port(variables).filter(|_| !on_one_host),
        attempt: match placement.launcher {
            TORCHRUN => Some(Attempt::read(variables)?),
            _ => None,
        },
        secret: variables.raw(Secret::VARIABLE).and_then(Secret::parse),
    }))
}

/// The key of a job whose launcher has no job id. It is empty if there is only `MASTER_ADDR`, which
/// many jobs share.
fn job_of_master(variables: Variables<'_>) -> String {
    // Ascend's operator sets MINDX_TASK_ID to the job's unique id.
    if variables.has("MINDX_TASK_ID") || variables.has("MASTER_PORT") {
        variables.describe(&["MINDX_TASK_ID", "MASTER_ADDR", "MASTER_PORT"])
    } else {
        String::new()
    }
}

impl Placement {
    /// The placement of a launcher whose variables are: rank, size, local rank and local size.
    fn read(
        variables: Variables<'_>,
        launcher: &'static str,
        [rank, size, local_rank, local_size]: [&'static str; 4],
        job: &[&str],
    ) -> Result<Option<Self>> {
        let Some(rank) = variables.number(&[rank])? else {
            return Ok(None);
        };
        Ok(Some(Self {
            launcher,
            rank,
            size: variables.required(&[size], rank.name)?,
            local_rank: variables.required(&[local_rank], rank.name)?,
            local_size: variables.number(&[local_size])?,
            job: variables.describe(job),
        }))
    }

    fn check(&self) -> Result<()> {
        let Self {
            rank,
            size,
            local_rank,
            ..
        } = *self;
        let local_size = self.local_size.unwrap_or(size);
        let problem = if size.value > MAX_RANKS {
            format!("{size} is above the limit of {MAX_RANKS} ranks")
        } else if rank.value >= size.value {
            format!("{rank} is not below {size}")
        } else if local_size.value > size.value {
            format!("{local_size} is above {size}")
        } else if self.local_size.is_some() && local_rank.value >= local_size.value {
            format!("{local_rank} is not below {local_size}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!(
            "{problem}; correct the variables, or unset those left over from another job"
        )))
    }

    fn contradiction(&self, other: &Self) -> Error {
        Error::invalid(format!(
            "{} and {} contradict {} and {} ({}); unset the pair that is left over from another \
             job",
            self.rank, self.size, other.rank, other.size, other.launcher
        ))
    }
}

const OWN: &str = "hccl-rs run";
const TORCHRUN: &str = "torchrun";
const TORCH: [&str; 4] = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];

fn own(variables: Variables<'_>) -> Result<Option<Placement>> {
    let names = [
        "HCCL_RS_RANK",
        "HCCL_RS_SIZE",
        "HCCL_RS_LOCAL_RANK",
        "HCCL_RS_LOCAL_SIZE",
    ];
    Placement::read(variables, OWN, names, &[])
}

fn torchrun(variables: Variables<'_>) -> Result<Option<Placement>> {
    if !variables.has("TORCHELASTIC_RUN_ID") {
        return Ok(None);
    }
    // The run id is "none" unless the user gives one, so the master's address is part of the key.
    // The restart count is not, since it differs between hosts: see `Attempt`.
    let job = ["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"];
    Placement::read(variables, TORCHRUN, TORCH, &job)
}

fn mpi(variables: Variables<'_>) -> Result<Option<Placement>> {
    match (open_mpi(variables)?, mpich(variables)?) {
        (Some(a), Some(b)) if (a.rank.value, a.size.value) != (b.rank.value, b.size.value) => {
            Err(a.contradiction(&b))
        }
        (a, b) => Ok(a.or(b)),
    }
}

fn open_mpi(variables: Variables<'_>) -> Result<Option<Placement>> {
    let names = [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ];
    // Before version 5 the namespace has only 16 bits that vary; mpirun's address adds the rest.
    Placement::read(
        variables,
        "Open MPI",
        names,
        &["PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"],
    )
}

fn mpich(variables: Variables<'_>) -> Result<Option<Placement>> {
    // srun sets PMI_RANK too, but not this.
    if !variables.has("MPI_LOCALRANKID") {
        return Ok(None);
    }
    let names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"];
    let mut placement = Placement::read(variables, "MPICH", names, &["SLURM_JOB_ID"])?;
    // No variable names the job, but on one host its ranks descend from the same proxy.
    if let Some(placement) = &mut placement
        && placement
            .local_size
            .is_some_and(|local| local.value == placement.size.value)
        && let Some(proxy) = hydra_proxy()
    {
        // Containers that share a network can have the same pids.
        let namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
        placement.job = format!("hydra_pmi_proxy {proxy} {}", namespace.display());
    }
    Ok(placement)
}

/// The process id of the nearest ancestor that is MPICH's process manager.
fn hydra_proxy() -> Option<u32> {
    let mut pid = std::os::unix::process::parent_id();
    loop {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        if field("Name:")?.ends_with("pmi_proxy") {
            return Some(pid);
        }
        pid = field("PPid:")?.trim().parse().ok()?;
    }
}

/// The convention of Ascend's own start scripts: a table, and `RANK_ID` for each process.
fn rank_table_script(variables: Variables<'_>) -> Result<Option<Placement>> {
    if !variables.has("RANK_TABLE_FILE") {
        return Ok(None);
    }
    let Some(rank) = variables.number(&["RANK_ID"])? else {
        return Ok(None);
    };
    let local_rank = variables.number(&["ASCEND_DEVICE_ID", "DEVICE_ID"])?;
    Ok(Some(Placement {
        launcher: "a rank-table script",
        rank,
        size: variables.required(&["RANK_SIZE", "WORLD_SIZE"], rank.name)?,
        local_rank: local_rank.unwrap_or(Number { value: 0, ..rank }),
        local_size: None,
        job: String::new(),
    }))
}

/// torchrun's names without torchrun: Ascend's operator, or the user's own script.
fn torch_style(variables: Variables<'_>) -> Result<Option<Placement>> {
    if !variables.has("RANK") {
        return Ok(None);
    }
    if let Some(devices) = variables
        .text("LOCAL_RANK")
        .filter(|text| text.contains(','))
    {
        let count = devices.split(',').count();
        return Err(Error::invalid(format!(
            "LOCAL_RANK={devices} is a list, so Ascend's operator started one process for the \
             whole pod: its RANK counts pods and its WORLD_SIZE devices; start one process per \
             device with `hccl-rs run -n {count} --nodes $((WORLD_SIZE / {count})) --node-rank \
             $RANK -- PROGRAM`, or with torchrun"
        )));
    }
    let rank = variables.required(&["RANK"], "RANK")?;
    let size = variables.required(&["WORLD_SIZE"], "RANK")?;
    let step = slurm(variables)?.filter(|step| step.size.value == size.value);
    let local_rank = match &step {
        Some(step) => variables
            .number(&["LOCAL_RANK"])?
            .unwrap_or(step.local_rank),
        None => variables.required(&["LOCAL_RANK"], "RANK")?,
    };
    let placement = Placement {
        launcher: "Ascend's operator or a script",
        rank,
        size,
        local_rank,
        local_size: variables.number(&["LOCAL_WORLD_SIZE"])?,
        job: String::new(),
    };
    match step {
        // A Slurm step of the same size is the same job, described by a second set of variables.
        Some(step) if step.rank.value != rank.value => Err(placement.contradiction(&step)),
        Some(step) => Ok(Some(Placement { local_rank, ..step })),
        None => Ok(Some(placement)),
    }
}

fn slurm(variables: Variables<'_>) -> Result<Option<Placement>> {
    // A batch script has SLURM_PROCID too, although it runs alone. Only srun's tasks have a step.
    if !variables.has("SLURM_STEP_ID") && !variables.has("SLURM_STEP_NUM_TASKS") {
        return Ok(None);
    }
    let Some(rank) = variables.number(&["SLURM_PROCID"])? else {
        return Ok(None);
    };
    let size = variables.required(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"], rank.name)?;
    let hosts = variables.number(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"])?;
    Ok(Some(Placement {
        launcher: "Slurm",
        rank,
        size,
        local_rank: variables.required(&["SLURM_LOCALID"], rank.name)?,
        local_size: hosts.is_some_and(|hosts| hosts.value == 1).then_some(size),
        job: variables.describe(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]),
    }))
}
