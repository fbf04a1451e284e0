//! A start that fails on some ranks fails alike on all.

use std::time::Instant;

use hccl::{
    Comm,
    ErrorKind::{self, *},
    Result,
    testing::inject_faults,
};
use lccl::{Config, Lccl};
use test_support::assert_fails;

use crate::fixture::*;

const SIZE: usize = 3;

/// What goes wrong on one rank, and what all are then told.
struct StartFailure {
    fault: &'static str,
    config: fn(Config) -> Config,
    kind: ErrorKind,
    cause: &'static str,
}

/// `init` is a fault in the init call that these ranks use.
fn start_failures(init: &'static str) -> [StartFailure; 5] {
    let by_fault = |fault, kind, cause| StartFailure {
        fault,
        config: |config| config,
        kind,
        cause,
    };
    let by_config = |config, kind, cause| StartFailure {
        fault: "",
        config,
        kind,
        cause,
    };
    [
        by_config(|c| c.with_buffer_mb(1), InvalidInput, "from 200 to 2043"),
        by_config(|c| c.with_graphs(true), Unsupported, "an even number"),
        by_fault("oom", OutOfMemory, "aclrtMalloc"),
        by_fault(
            "fail call=LcalGetCommArgsHost",
            Unsupported,
            "unknown layout",
        ),
        by_fault(init, Vendor, "LcalCommInit"),
    ]
}

/// Causes each failure on the first and on the last rank, and runs `after` each time.
fn assert_same_verdicts(
    rank: usize,
    init: &'static str,
    start: impl Fn(Config) -> Result<Lccl>,
    after: impl Fn() -> Result<()>,
) -> Result<()> {
    for failure in start_failures(init) {
        for failing_rank in [0, SIZE - 1] {
            let began = Instant::now();
            let outcome = if rank == failing_rank {
                let _fault = inject_faults(failure.fault)?;
                start((failure.config)(config()))
            } else {
                start(config())
            };
            assert!(began.elapsed() < DEADLINE, "it waited for its deadline");
            let error = outcome.unwrap_err();
            assert_fails::<()>(Err(error.clone()), failure.kind, failure.cause);
            assert_fails::<()>(Err(error), failure.kind, &format!("rank {failing_rank}"));
            after()?;
        }
    }
    assert_works(&start(config())?)
}

/// Gathers as many bytes as `from_comm` does. If a rank had skipped that all-gather, this one would
/// be matched with it and give wrong data.
fn assert_gathers(comm: &Comm) -> Result<()> {
    let stream = comm.device().new_stream()?;
    let own = stream.upload(&[comm.rank() as u8; 16])?;
    let mut all = stream.zeros::<u8>(16 * SIZE)?;
    comm.all_gather(&stream, &own, &mut all)?;
    assert_eq!(stream.download(&all)?, [[0; 16], [1; 16], [2; 16]].concat());
    Ok(())
}

const THREAD_INIT: &str = "fail call=LcalCommInitThread code=-3";
const PROCESS_INIT: &str = "fail call=LcalCommInitRankWithDomain code=-3";

#[test]
fn threads_beside_a_communicator_can_all_fall_back() {
    with_variables(&[], || {
        let ranks = hccl::spawn(SIZE, |comm| {
            let start = |config| Lccl::from_comm(&comm, &config);
            assert_same_verdicts(comm.rank(), THREAD_INIT, start, || assert_gathers(&comm))
        });
        ranks.unwrap();
    });
}

#[test]
fn processes_beside_a_communicator_can_all_fall_back() {
    processes(SIZE, &[], |rank| {
        let comm = Comm::from_env()?;
        let start = |config| Lccl::from_comm(&comm, &config);
        assert_same_verdicts(rank, PROCESS_INIT, start, || assert_gathers(&comm))
    });
}

#[test]
fn launched_processes_can_all_fall_back() {
    processes(SIZE, &[], |rank| {
        let start = |config| Lccl::from_env_with(&config);
        let fall_back = || assert_gathers(&Comm::from_env()?);
        assert_same_verdicts(rank, PROCESS_INIT, start, fall_back)
    });
}

#[test]
fn threads_of_a_domain_are_all_told() {
    with_variables(&[], || {
        threads(SIZE, |rank| {
            let start = |config: Config| {
                let config = config.with_domain(given_domain());
                Lccl::from_rank(rank, SIZE, device(rank), &config)
            };
            assert_same_verdicts(rank, THREAD_INIT, start, || Ok(())).unwrap();
        });
    });
}

#[test]
fn ranks_that_fail_differently_take_the_lowest_ranks_kind() {
    let config = config().with_domain(fresh_domain());
    let outcomes = threads(SIZE, |rank| {
        let _fault = inject_faults(["", "oom", ""][rank])?;
        let config = config.clone().with_buffer_mb([200, 200, 1][rank]);
        Lccl::from_rank(rank, SIZE, device(rank), &config)
    });
    for outcome in outcomes {
        assert_fails(outcome, OutOfMemory, "rank 1");
    }
}

/// Starts processes of which the last has `variable`, and requires this verdict of `from_env`.
fn assert_verdict_on(variable: (&'static str, &str), kind: ErrorKind, cause: &str) {
    let variables = |rank| Vec::from_iter((rank == 1).then(|| (variable.0, variable.1.into())));
    let outputs = start_processes(2, variables, |_| {
        let error = Lccl::from_env().unwrap_err();
        assert_fails::<()>(Err(error.clone()), kind, cause);
        assert_fails::<()>(Err(error), kind, "rank 1");
        Ok(())
    });
    outputs.iter().for_each(assert_finished);
}

#[test]
fn a_bad_variable_on_one_rank() {
    assert_verdict_on(("LCAL_COMM_ID", "nonsense"), InvalidInput, "LCAL_COMM_ID");
}

#[test]
fn an_unsupported_chip_on_one_rank() {
    assert_verdict_on(("HCCL_MOCK_SOC", "Ascend310P3"), Unsupported, "Ascend310P3");
}

#[test]
fn a_rank_that_cannot_reach_the_others_cannot_fall_back_alone() {
    let comms = Comm::from_devices(&[0, 1, 2].map(device), &hccl::Config::new()).unwrap();
    let fault = inject_faults("fail call=aclrtCreateStream; fail call=aclrtCreateStreamWithConfig");
    Lccl::from_comm(&comms[0], &config()).unwrap_err();
    drop(fault);
    assert_fails(assert_gathers(&comms[0]), Poisoned, "aclrtCreateStream");
}
