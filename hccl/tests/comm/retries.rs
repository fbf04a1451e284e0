//! A constructor that fails on one rank, and is called again.

use std::{env, thread, time::Duration};

use hccl::{Comm, Config, ErrorKind, ReduceOp, Result, testing::inject_faults};
use test_support::{assert_fails, assert_mentions, process, process::TestProcess};

/// Each rank adds 1 in the first group and 100 in the second, so that crossed groups give 101.
fn sums(groups: &[Comm]) -> Result<Vec<i32>> {
    let queue = |(comm, value): (&Comm, i32)| {
        let stream = comm.device().new_stream()?;
        stream.set_timeout(Duration::from_secs(20));
        let mut x = stream.upload(&[value])?;
        comm.all_reduce_in_place(&stream, &mut x, ReduceOp::Sum)?;
        Ok((stream, x))
    };
    let queued = Result::<Vec<_>>::from_iter(groups.iter().zip([1, 100]).map(queue))?;
    let sum = |(stream, x): &(hccl::Stream, _)| Ok(stream.download::<i32>(x)?[0]);
    queued.iter().map(sum).collect()
}

#[test]
fn a_sub_group_that_is_tried_again_joins_the_right_group() -> Result<()> {
    let config = Config::new();
    let failures = [
        ("oom", &config),
        ("fail call=HcclCreateSubCommConfig", &config),
        ("jitter", &Config::new().with_buffer_mb(0)),
    ];
    for (fault, first_config) in failures {
        let results = hccl::spawn(2, |world| {
            let mut groups = Vec::new();
            for unlucky in [1, 0] {
                if world.rank() == unlucky {
                    let _fault = inject_faults(fault)?;
                    world.sub_group(&[0, 1], first_config).unwrap_err();
                }
                groups.extend(world.sub_group(&[0, 1], &config)?);
            }
            sums(&groups)
        })?;
        assert_eq!(results, [[2, 200]; 2], "{fault}");
    }
    Ok(())
}

/// Runs `body` as the two ranks of a launched job.
fn launched(body: impl FnOnce(usize) -> Result<()>) {
    if process::role().is_some() {
        body(env::var("HCCL_RS_RANK").unwrap().parse().unwrap()).unwrap();
        return process::report("done");
    }
    let job = format!("{:?} {}", thread::current().name(), std::process::id());
    let start = |rank| {
        let variables = [
            ("HCCL_RS_JOB", &*job),
            ("HCCL_RS_RANK", rank),
            ("HCCL_RS_LOCAL_RANK", rank),
            ("HCCL_RS_SIZE", "2"),
            ("HCCL_RS_LOCAL_SIZE", "2"),
        ];
        TestProcess::start("rank", &variables)
    };
    let mut ranks = ["0", "1"].map(start);
    // A barrier: each rank goes on only when both are ready.
    loop {
        let reports = ranks.each_mut().map(TestProcess::next_report);
        assert_eq!(reports[0], reports[1]);
        if reports[0] == "done" {
            return ranks.into_iter().for_each(TestProcess::finish);
        }
        ranks.iter_mut().for_each(|rank| rank.send_line("go on"));
    }
}

fn wait_for_the_other_rank() {
    process::report("ready");
    process::next_line().unwrap();
}

fn assert_two_groups_form() -> Result<()> {
    assert_eq!(sums(&[Comm::from_env()?, Comm::from_env()?])?, [2, 200]);
    Ok(())
}

#[test]
fn a_rank_that_timed_out_alone_meets_the_others_next_time() {
    launched(|rank| {
        for early in [1, 0] {
            if rank == early {
                let hasty = Config::new().with_timeout(Duration::from_millis(50));
                let error = Comm::from_env_with(&hasty).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
            }
            wait_for_the_other_rank();
            assert_two_groups_form()?;
            wait_for_the_other_rank();
        }
        Ok(())
    });
}

#[test]
fn a_launched_group_that_fails_on_one_rank_fails_on_all() {
    launched(|rank| {
        for unlucky in [1, 0] {
            let fault = (rank == unlucky).then(|| inject_faults("oom"));
            let error = Comm::from_env().unwrap_err();
            assert_mentions(&error, &[&format!("rank {unlucky}"), "aclrtMalloc"]);
            drop(fault);
            assert_two_groups_form()?;
        }
        Ok(())
    });
}

#[test]
fn ranks_that_start_different_things_are_told_so() {
    launched(|rank| {
        let outcome = match rank {
            0 => Comm::from_env().map(drop),
            _ => hccl::messaging::Endpoint::from_env().map(drop),
        };
        assert_fails(outcome, ErrorKind::InvalidInput, &["same order"]);
        assert_two_groups_form()
    });
}
