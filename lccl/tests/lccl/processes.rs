//! Groups with a process for each rank.

use std::{net::TcpListener, process, thread, time::Instant};

use hccl::{
    Comm,
    ErrorKind::{Disconnected, InvalidInput, Poisoned, Unavailable, Unsupported},
    ReduceOp::Sum,
    f16,
};
use lccl::{Kernel, Lccl};
use test_support::assert_fails;

use crate::fixture::*;

fn megabytes_used(device: hccl::Device) -> usize {
    let memory = device.memory_info().unwrap();
    (memory.total - memory.free) / MIB
}

#[test]
fn a_launcher_an_hccl_communicator_or_a_domain_brings_them_together() {
    processes(3, &[], |rank| {
        let launched = Lccl::from_env()?;
        assert_eq!(
            (launched.rank(), launched.size(), launched.device()),
            (rank, 3, device(rank))
        );
        let beside = Lccl::from_comm(&Comm::from_env()?, &config())?;
        let config = config().with_domain(given_domain()).with_buffer_mb(300);
        let before = megabytes_used(device(7 - rank));
        let by_domain = Lccl::from_rank(rank, 3, device(7 - rank), &config)?;
        assert_eq!(megabytes_used(by_domain.device()) - before, 304);
        [launched, beside, by_domain]
            .into_iter()
            .try_for_each(|lccl| {
                assert_works(&lccl)?;
                lccl.close()
            })
    });
}

#[test]
fn the_cxx_methods_reach_other_processes() {
    processes(2, &[], |rank| {
        let lccl = Lccl::from_env()?;
        let stream = stream_of(&lccl);
        let x = stream.upload(&[[1i8, 2, 3, 4], [5, 6, 7, 8]][rank])?;
        let mut bands = stream.zeros(4)?;
        let mut sum = stream.zeros(4)?;
        lccl.all_to_all_strided(&stream, &x, &mut bands, 2)?;
        assert_eq!(stream.download(&bands)?, [[1, 3, 5, 7], [2, 4, 6, 8]][rank]);
        let halve = lccl.quantization(&stream, &f16s([0.5]), f16::ONE)?;
        lccl.all_reduce_quantized(&stream, &x, &mut sum, &halve)?;
        assert_eq!(stream.download(&sum)?, f16s([4.0, 5.0, 6.0, 7.0]));
        Ok(())
    });
}

#[test]
fn a_prefill_and_a_decode_job_start_at_once_without_naming_a_domain() {
    let job = |process: usize| {
        let name = ["prefill", "decode"][process / 2];
        let rank = (process % 2).to_string();
        vec![
            ("HCCL_RS_JOB", format!("{name} {}", process::id())),
            ("HCCL_RS_RANK", rank.clone()),
            ("HCCL_RS_LOCAL_RANK", rank),
            ("HCCL_RS_SIZE", "2".into()),
            ("HCCL_RS_LOCAL_SIZE", "2".into()),
        ]
    };
    let body = |_| (0..3).try_for_each(|_| assert_works(&Lccl::from_env()?));
    start_processes(4, job, body)
        .iter()
        .for_each(assert_finished);
}

#[test]
fn a_graph_replays_on_new_data() {
    processes(2, &[], |rank| {
        let lccl = Lccl::from_env_with(&config().with_graphs(true))?;
        let stream = stream_of(&lccl);
        let mut x = stream.zeros::<i32>(1)?;
        let mut y = stream.zeros(1)?;
        let graph = stream.capture(|stream| lccl.all_reduce(stream, &x, &mut y, Sum))?;
        for step in 0..3 {
            stream.upload_into(&[10 * step + rank as i32], &mut x)?;
            graph.replay(&stream)?;
            assert_eq!(stream.download(&y)?, [20 * step + 1]);
        }
        assert_eq!(lccl.block_count(Kernel::AllReduce, 4, lccl.topology())?, 2);
        // SAFETY: `lccl` outlives it, and makes no call meanwhile.
        let borrowed = unsafe { Lccl::from_raw(lccl.device(), lccl.as_raw(), ()) }?;
        for group in [&lccl, &borrowed] {
            let outcome = group.quantization(&stream, &[f16::ONE], f16::ZERO);
            assert_fails(outcome, Unsupported, "resets the call counter");
        }
        assert_fails(
            Lccl::from_env(),
            Unsupported,
            "first LCCL group had `with_graphs(true)`",
        );
        Ok(())
    });
}

#[test]
fn deterministic_sums_need_two_buffers() {
    processes(2, &[("LCCL_DETERMINISTIC", "true")], |_| {
        let lccl = Lccl::from_env()?;
        let stream = stream_of(&lccl);
        assert!(lccl.topology().is_deterministic());
        let outcome = lccl.all_reduce_in_place(&stream, &mut stream.zeros::<f32>(1)?, Sum);
        assert_fails(outcome, Unsupported, "without LCCL_DETERMINISTIC");
        assert_works(&lccl)
    });
}

#[test]
fn a_variable_that_only_some_ranks_have() {
    let variables = |rank: usize| vec![("LCCL_PARALLEL", rank.to_string())];
    let outputs = start_processes(2, variables, |_| {
        let words = "LCCL_PARALLEL is false on rank 0, but true on rank 1";
        assert_fails(Lccl::from_env(), InvalidInput, words);
        Ok(())
    });
    outputs.iter().for_each(assert_finished);
}

#[test]
fn some_ranks_in_one_process_and_one_in_another() {
    processes(2, &[], |process| {
        let config = config().with_domain(given_domain());
        let rank = |thread| 2 * process + thread;
        for outcome in threads(2 - process, |t| {
            Lccl::from_rank(rank(t), 3, device(rank(t)), &config)
        }) {
            assert_fails(outcome, Unsupported, "ranks 0 and 1 share a process");
        }
        Ok(())
    });
}

#[test]
fn a_port_that_is_taken_is_named_on_every_rank() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = holder.local_addr().unwrap().to_string();
    processes(2, &[("LCAL_COMM_ID", &address)], |_| {
        let address = std::env::var("LCAL_COMM_ID").unwrap();
        let words = format!(
            "cannot listen on port {} of domain 0",
            &address["127.0.0.1:".len()..]
        );
        assert_fails(
            Lccl::from_env_with(&config().with_domain(0)),
            Unavailable,
            &*words,
        );
        Ok(())
    });
}

#[test]
fn four_processes_over_pcie_switch_to_hccl() {
    processes(4, &[("HCCL_MOCK_FAULT", "pcie")], |_| {
        assert_fails(Lccl::from_env(), Unsupported, "use HCCL");
        assert_eq!(Comm::from_env()?.size(), 4);
        Ok(())
    });
}

#[test]
fn the_survivor_of_a_dead_rank_gets_an_error_and_its_memory_back() {
    let outputs = start_processes(
        2,
        |_| Vec::new(),
        |rank| {
            let lccl = Lccl::from_env()?;
            assert_works(&lccl)?;
            if rank == 1 {
                process::exit(9);
            }
            assert_fails(assert_works(&lccl), Disconnected, "rank 1 died");
            drop(lccl);
            wait_until(|| megabytes_used(device(0)) == 0);
            assert_works(&Lccl::from_rank(
                0,
                1,
                device(0),
                &config().with_domain(given_domain()),
            )?)
        },
    );
    assert_finished(&outputs[0]);
    assert_eq!(outputs[1].status.code(), Some(9));
}

#[test]
fn a_check_tells_a_dead_rank_from_one_that_has_left() {
    let outputs = start_processes(
        3,
        |_| Vec::new(),
        |rank| {
            let left = Lccl::from_env()?;
            let died = Lccl::from_env()?;
            died.check()?;
            assert_works(&died)?;
            if rank == 1 {
                left.abort()?;
                drop(left);
                process::exit(9);
            }
            wait_until(|| died.check().is_err());
            assert_fails(assert_works(&died), Poisoned, "rank 1 died");
            left.check()
        },
    );
    [&outputs[0], &outputs[2]]
        .into_iter()
        .for_each(assert_finished);
}

fn wait_until(done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < DEADLINE);
        thread::sleep(SHORT / 20);
    }
}

#[test]
fn no_process_frees_its_buffer_before_all_have_drained() {
    processes(2, &[], |rank| {
        let signal = Lccl::from_env()?;
        let own = device(2 + rank);
        let lccl = Lccl::from_rank(rank, 2, own, &config().with_domain(given_domain()))?;
        if rank == 0 {
            drop(lccl);
            assert_eq!(megabytes_used(own), 204);
            assert_works(&signal)?;
        } else {
            assert_works(&signal)?;
            lccl.close()?;
        }
        wait_until(|| megabytes_used(own) == 0);
        Ok(())
    });
}
