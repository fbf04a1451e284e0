//! The fallback from LCCL to HCCL, when only some processes of a job find `liblcal.so`.

use std::{env, process, thread, time::Duration};

use hccl::{Comm, Device, ErrorKind, Result};
use lccl::{Config, Lccl};

use crate::{Install, program, succeeds};

const WITHOUT_ATB: &str = "TEST_RANK_WITHOUT_ATB";

fn run_rank(without_atb: &str) -> Result<()> {
    let comm = Comm::from_env()?;
    let config = Config::new().with_timeout(Duration::from_secs(60));
    let domain = env::var("TEST_DOMAIN").unwrap().parse().unwrap();
    let rank = comm.rank();
    let in_domain = config.clone().with_domain(domain);
    let starts: [&dyn Fn() -> Result<Lccl>; 3] = [
        &|| Lccl::from_comm(&comm, &config),
        &|| Lccl::from_env_with(&config),
        &|| Lccl::from_rank(rank, 2, Device::new(rank)?, &in_domain),
    ];
    for start in starts {
        let error = start().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        for clue in [&format!("rank {without_atb}"), "cannot load LCCL"] {
            assert!(error.to_string().contains(clue), "no {clue:?} in: {error}");
        }
        for group in [&comm, &Comm::from_env()?] {
            let stream = group.device().new_stream()?;
            let token = stream.upload(&[5i64, 6])?;
            let mut all = stream.zeros::<i64>(4)?;
            group.all_gather(&stream, &token, &mut all)?;
            assert_eq!(stream.download(&all)?, [5, 6, 5, 6]);
        }
    }
    Ok(())
}

#[test]
fn all_ranks_fall_back_if_one_lacks_the_library() {
    if let Ok(without_atb) = env::var(WITHOUT_ATB) {
        return run_rank(&without_atb).unwrap();
    }
    let install = Install::new(None);
    let test = thread::current().name().unwrap().to_owned();
    let run = |rank: usize, without_atb: usize| {
        let mut command = program(env::current_exe().unwrap());
        command.args(["--exact", &test, "--nocapture"]);
        command.env_remove("LD_LIBRARY_PATH");
        command.env("HCCL_RS_BACKEND", "real");
        command.env("ASCEND_HOME_PATH", &install.root);
        command.env("HCCL_RS_JOB", format!("{test} {}", process::id()));
        command.envs(["HCCL_RS_RANK", "HCCL_RS_LOCAL_RANK"].map(|name| (name, rank.to_string())));
        command.envs(["HCCL_RS_SIZE", "HCCL_RS_LOCAL_SIZE"].map(|name| (name, "2")));
        command.env("TEST_DOMAIN", (10_000 + process::id() % 10_000).to_string());
        command.env(WITHOUT_ATB, without_atb.to_string());
        if rank != without_atb {
            command.env("ATB_HOME_PATH", &install.root);
        }
        assert!(succeeds(&mut command).contains("1 passed"));
    };
    for without_atb in [0, 1] {
        thread::scope(|scope| {
            scope.spawn(|| run(1, without_atb));
            run(0, without_atb);
        });
    }
}
