mod admission;
mod restarts;

use std::{
    net::{Ipv4Addr, TcpListener},
    path::Path,
    thread,
    time::Duration,
};

use super::{address::RendezvousAddr, variables::Variables, *};
use crate::{Error, ErrorKind, Result};
use acl::internal::Deadline;

const LONG: Duration = Duration::from_secs(30);

fn broadcast(
    launch: &Launch,
    timeout: Duration,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    rendezvous::exchange(launch, "a test", timeout, (), |_| make()).map(|(bytes, _)| bytes)
}

/// Detects from `NAME=value` words. A later word overrides an earlier one.
fn detect(words: &str) -> Result<Option<Launch>> {
    detect::detect(Variables(&|name| {
        let mut pairs = words
            .split_whitespace()
            .rev()
            .filter_map(|word| word.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    }))
}

fn launch(words: &str) -> Launch {
    detect(words).unwrap().unwrap()
}

const OWN: &str = "HCCL_RS_RANK=1 HCCL_RS_SIZE=2 HCCL_RS_LOCAL_RANK=1 HCCL_RS_LOCAL_SIZE=2";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 RANK=11 \
    WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 \
    OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=77";
const MPICH: &str = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3";
const SBATCH: &str = "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4 \
    SLURM_JOB_NODELIST=rack[1-2]-n[07,09-12],spare";
const SRUN: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_LOCALID=1 PMI_RANK=3 \
    PMI_SIZE=4 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=a,b[1-3]";
const POD: &str = "RANK=1 WORLD_SIZE=8 LOCAL_RANK=0,1,2,3 LOCAL_WORLD_SIZE=4 \
    MASTER_ADDR=192.0.2.7 MASTER_PORT=2222 RANK_TABLE_FILE=/hccl.json";

#[test]
fn the_innermost_launcher_gives_the_rank() {
    for (words, name, place) in [
        (OWN.to_owned(), "hccl-rs run", [1, 2, 1]),
        (TORCHRUN.to_owned(), "torchrun", [11, 16, 3]),
        (OPEN_MPI.to_owned(), "Open MPI", [5, 8, 1]),
        (MPICH.to_owned(), "MPICH", [2, 3, 2]),
        (SRUN.to_owned(), "Slurm", [3, 4, 1]),
        (format!("{SRUN} RANK=3 WORLD_SIZE=4"), "Slurm", [3, 4, 1]),
        (format!("{SRUN} {TORCHRUN}"), "torchrun", [11, 16, 3]),
        (format!("{SRUN} {OPEN_MPI}"), "Open MPI", [5, 8, 1]),
        (format!("{SRUN} {MPICH}"), "MPICH", [2, 3, 2]),
        (format!("{POD} {TORCHRUN}"), "torchrun", [11, 16, 3]),
        (
            format!("{POD} {SRUN} {OPEN_MPI} {OWN}"),
            "hccl-rs run",
            [1, 2, 1],
        ),
        (
            format!("{POD} LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"),
            "operator",
            [1, 8, 0],
        ),
        (
            format!("{POD} RANK_ID=6 DEVICE_ID=2"),
            "rank-table",
            [6, 8, 2],
        ),
    ] {
        let launch = launch(&words);
        assert!(launch.launcher().contains(name), "{words}: {launch:?}");
        assert_eq!(
            [launch.rank(), launch.size(), launch.local_rank()],
            place,
            "{words}"
        );
    }
}

#[test]
fn a_process_that_runs_alone_has_no_launcher() {
    for words in [
        "",
        SBATCH,
        "RANK= WORLD_SIZE=8",
        "RANK_TABLE_FILE=/hccl.json",
    ] {
        assert!(detect(words).unwrap().is_none(), "{words}");
    }
}

#[test]
fn a_pods_table_reaches_torchrun_but_not_a_job_of_our_own() {
    let table = |words: String| launch(&words).rank_table().map(Path::to_owned);
    assert_eq!(
        table(format!("{POD} {TORCHRUN}")),
        Some("/hccl.json".into())
    );
    assert_eq!(table(format!("{POD} {OWN}")), None);
}

#[test]
fn contradictory_variables_are_named() {
    for (words, named) in [
        (
            format!("{TORCHRUN} RANK=16"),
            "RANK=16 is not below WORLD_SIZE=16",
        ),
        (
            format!("{TORCHRUN} LOCAL_RANK=8"),
            "LOCAL_RANK=8 is not below LOCAL_WORLD_SIZE=8",
        ),
        (
            format!("{TORCHRUN} LOCAL_WORLD_SIZE=32"),
            "LOCAL_WORLD_SIZE=32 is above WORLD_SIZE=16",
        ),
        (
            format!("{TORCHRUN} WORLD_SIZE="),
            "RANK is set, but WORLD_SIZE is not",
        ),
        (
            format!("{TORCHRUN} RANK=-1"),
            "RANK=\"-1\" is not a whole number",
        ),
        (
            format!("{TORCHRUN} HCCL_RS_PORT=70000"),
            "HCCL_RS_PORT=70000",
        ),
        (
            format!("{OPEN_MPI} {MPICH}"),
            "OMPI_COMM_WORLD_SIZE=8 contradict PMI_RANK=2",
        ),
        (
            format!("{SRUN} RANK=0 WORLD_SIZE=4"),
            "WORLD_SIZE=4 contradict SLURM_PROCID=3",
        ),
        (POD.to_owned(), "LOCAL_RANK=0,1,2,3 is a list"),
    ] {
        let error = detect(&words).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(named), "{error}");
    }
}

#[test]
fn rank_0_is_found_from_the_launchers_variables() {
    for (words, expected) in [
        (TORCHRUN.to_owned(), "head"),
        (SRUN.to_owned(), "a"),
        (format!("{SBATCH} {SRUN} {OPEN_MPI}"), "rack1-n07"),
        (format!("{TORCHRUN} HCCL_RS_HOST=[::1]"), "::1"),
    ] {
        let address = launch(&words).address;
        let found = match &address {
            RendezvousAddr::Tcp { host, port } => host == expected && *port < 29400,
            _ => false,
        };
        assert!(found, "{words}: {address:?}");
    }
    assert!(matches!(
        launch(&format!("{TORCHRUN} LOCAL_WORLD_SIZE=16")).address,
        RendezvousAddr::Local(_)
    ));
    let bound = launch(&format!("{TORCHRUN} MASTER_ADDR=127.0.0.1 HCCL_RS_PORT=7")).address;
    assert_eq!(
        bound
            .bind_address(Deadline::after(LONG))
            .unwrap()
            .to_string(),
        "127.0.0.1:7"
    );
    let error = broadcast(&launch(OPEN_MPI), LONG, || unreachable!()).unwrap_err();
    assert!(error.to_string().contains("HCCL_RS_HOST"), "{error}");
}

/// One rank of a torchrun job on this host, unless `more` says otherwise.
fn member(job: &str, rank: usize, size: usize, more: &str) -> Launch {
    launch(&format!(
        "TORCHELASTIC_RUN_ID={job}-{} RANK={rank} WORLD_SIZE={size} LOCAL_RANK=0 \
         LOCAL_WORLD_SIZE={size} {more}",
        std::process::id()
    ))
}

fn together<T: Send>(launches: &[Launch], run: impl Fn(&Launch) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let ranks: Vec<_> = launches
            .iter()
            .map(|launch| scope.spawn(|| run(launch)))
            .collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn over_tcp(port: u16) -> String {
    format!("LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 HCCL_RS_PORT={port} HCCL_RS_SECRET=s")
}

fn occupy_port() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

#[test]
fn each_round_gives_all_ranks_that_rounds_bytes() {
    let port = occupy_port().1;
    for more in [String::new(), over_tcp(port)] {
        let job: Vec<_> = (0..5)
            .map(|rank| member("rounds", rank, 5, &more))
            .collect();
        together(&job, |launch| {
            for round in 1..=5 {
                let make = || Ok(vec![round + 10 * launch.rank as u8; 4108]);
                assert_eq!(broadcast(launch, LONG, make).unwrap(), [round; 4108]);
            }
        });
    }
}

#[test]
fn a_failure_of_rank_0_reaches_every_rank() {
    let job: Vec<_> = (0..3).map(|rank| member("failure", rank, 3, "")).collect();
    for error in together(&job, |launch| {
        broadcast(launch, LONG, || Err(Error::other("no NIC")))
    }) {
        assert!(error.unwrap_err().to_string().contains("no NIC"));
    }
}

#[test]
fn every_rank_learns_who_never_came() {
    let job = [0, 2].map(|rank| member("absent", rank, 7, ""));
    let timeout = |launch: &Launch| {
        if launch.rank == 0 {
            LONG
        } else {
            Duration::from_secs(2)
        }
    };
    for outcome in together(&job, |launch| {
        broadcast(launch, timeout(launch), || unreachable!())
    }) {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(
            error
                .to_string()
                .contains("ranks 1, 3 to 6 of 7 never came"),
            "{error}"
        );
    }
}

#[test]
fn ranks_that_disagree_on_the_job_all_fail() {
    for (job, why) in [
        (vec![(0, 2), (1, 3)], "in a job of 3 ranks"),
        (vec![(0, 3), (1, 3), (1, 3)], "claims to be rank 1"),
    ] {
        let job: Vec<_> = job
            .iter()
            .map(|&(rank, size)| member("odd", rank, size, ""))
            .collect();
        for outcome in together(&job, |launch| broadcast(launch, LONG, || unreachable!())) {
            assert!(outcome.unwrap_err().to_string().contains(why));
        }
    }
}

#[test]
fn neither_an_earlier_attempt_nor_a_wrong_secret_joins() {
    let tcp = over_tcp(occupy_port().1);
    let rank = |rank, more| member("restart", rank, 2, &format!("{tcp} {more}"));
    let restarted = "TORCHELASTIC_RESTART_COUNT=1";
    thread::scope(|scope| {
        let root = scope.spawn(|| broadcast(&rank(0, restarted), LONG, || Ok(vec![1])));
        let guesser = rank(1, "TORCHELASTIC_RESTART_COUNT=1 HCCL_RS_SECRET=guess");
        let error = broadcast(&guesser, LONG, || unreachable!()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused);
        let old = rank(1, "TORCHELASTIC_RESTART_COUNT=0");
        let error = broadcast(&old, Duration::from_secs(1), || unreachable!()).unwrap_err();
        assert!(
            error.to_string().contains("TORCHELASTIC_RESTART_COUNT=1"),
            "{error}"
        );
        assert_eq!(
            broadcast(&rank(1, restarted), LONG, || unreachable!()).unwrap(),
            [1]
        );
        root.join().unwrap().unwrap();
    });
}

#[test]
fn a_taken_port_is_named_with_its_remedy() {
    let (_holder, port) = occupy_port();
    let error = broadcast(
        &member("taken", 0, 2, &over_tcp(port)),
        LONG,
        || unreachable!(),
    );
    let message = error.unwrap_err().to_string();
    assert!(
        message.contains(&port.to_string()) && message.contains("HCCL_RS_PORT"),
        "{message}"
    );
}
