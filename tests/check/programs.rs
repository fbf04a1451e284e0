//! Programs that get the right result by luck, and still have a fault.

use std::{env, process::Command, ptr, thread, time::Duration};

use hccl::{Comm, Device, Operand, ReduceOp, Result, SendRecv, Splits, testing};

use crate::{COMMAND, VARIANT, expect, text, this_test, witness};

/// Long enough for the mock to have finished, as a rule. The verdict does not depend on it.
fn let_the_mock_finish() {
    thread::sleep(Duration::from_millis(20));
}

/// Reduces on one stream, and reads the result on another.
fn two_streams(comm: &Comm, variant: &str) -> Result<()> {
    let first = comm.device().new_stream()?;
    let second = comm.device().new_stream()?;
    let mut x = first.upload(&[1f32; 8])?;
    let mut y = comm.device().alloc(8)?;
    comm.all_reduce_in_place(&first, &mut x, ReduceOp::Sum)?;
    let_the_mock_finish();
    match variant {
        "event" => second.wait_event(&first.record()?)?,
        "synchronize" => first.synchronize()?,
        "query" => while !first.query()? {},
        _ if comm.rank() == 0 => first.synchronize()?,
        _ => {}
    }
    second.copy(&x, &mut y)?;
    if variant == "crash" {
        std::process::abort();
    }
    second.synchronize()
}

#[test]
fn a_buffer_on_two_streams_needs_an_event() {
    let cases = [
        ("nothing", &["memory-conflict"][..]),
        ("event", &[]),
        ("synchronize", &[]),
        ("query", &[]),
    ];
    let program = |variant: &str| hccl::spawn(2, |comm| two_streams(&comm, variant)).map(drop);
    if let Some(reports) = expect(&cases, program) {
        assert_eq!(reports[0]["findings"].as_array().unwrap().len(), 1);
        assert_eq!(
            witness(&reports[0]),
            [(Some(1), "HcclAllReduce"), (Some(1), "aclrtMemcpyAsync")]
        );
    }
}

#[test]
fn run_check_checks_ranks_that_are_processes() {
    if let Ok(variant) = env::var(VARIANT) {
        return two_streams(&Comm::from_env().unwrap(), &variant).unwrap();
    }
    for (variant, code, line) in [
        ("event", 0, "no findings"),
        (
            "nothing",
            1,
            "memory-conflict: HcclAllReduce writes bytes 0..32 of",
        ),
        ("crash", 134, "trace of 2 processes"),
    ] {
        let mut command = Command::new(COMMAND);
        command
            .args(["run", "--check", "-n", "2", "--"])
            .args(this_test());
        let output = command
            .env(VARIANT, variant)
            .env_remove("HCCL_MOCK_TRACE")
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        assert!(text(&output.stdout).contains(line), "{output:?}");
    }
}

#[test]
fn a_download_waits_only_for_its_own_stream() {
    let cases = [
        ("other", &["early-copy"][..]),
        ("crash", &["early-copy"]),
        ("own", &[]),
    ];
    expect(&cases, |variant| {
        let own = Device::new(0)?.new_stream()?;
        let other = Device::new(0)?.new_stream()?;
        let x = own.zeros::<u8>(16)?;
        let_the_mock_finish();
        if variant == "own" { &own } else { &other }.download(&x)?;
        match variant {
            "crash" => std::process::abort(),
            _ => Ok(()),
        }
    });
}

#[test]
fn a_free_through_the_c_api_does_not_wait() {
    expect(
        &[("sleep", &["early-free"]), ("synchronize", &[])],
        |variant| {
            let device = Device::new(0)?;
            let mut address = ptr::null_mut();
            let api = hccl::Runtime::get()?.api();
            // SAFETY: the address is an allocation of 64 bytes, which the mock never unmaps, and a
            // null stream is the context's default one.
            device.with_context(|| unsafe {
                assert_eq!(
                    api.aclrtMalloc.unwrap()(&mut address, 64, cann_sys::aclrtMemMallocPolicy(0)),
                    0
                );
                assert_eq!(
                    api.aclrtMemsetAsync.unwrap()(address, 64, 0, 64, ptr::null_mut()),
                    0
                );
                match variant {
                    "sleep" => let_the_mock_finish(),
                    _ => assert_eq!(api.aclrtSynchronizeDevice.unwrap()(), 0),
                }
                assert_eq!(api.aclrtFree.unwrap()(address), 0);
                Ok(())
            })
        },
    );
}

#[test]
fn a_gap_in_an_uneven_exchange_is_never_written() {
    let reports = expect(&[("all", &["unwritten-read"]), ("parts", &[])], |variant| {
        let ranks = hccl::spawn(2, |comm| {
            let stream = comm.device().new_stream()?;
            let x = stream.upload(&[1i32; 4])?;
            let mut y = comm.device().alloc::<i32>(5)?;
            let packed = Splits::new([2, 2])?;
            let apart = Splits::from_ranges([0..2, 3..5])?;
            comm.all_to_all_v(&stream, &x, &packed, &mut y, &apart)?;
            stream.download(&y.slice(if variant == "all" { 0..5 } else { 3..5 })?)
        });
        ranks.map(drop)
    });
    if let Some(reports) = reports {
        let bytes = &reports[0]["findings"][0]["bytes"];
        assert_eq!([&bytes["start"], &bytes["end"]], [8, 12]);
    }
}

#[test]
fn every_collective_writes_what_the_next_one_reads() {
    expect(&[("", &[])], |_| {
        let ranks = hccl::spawn(3, |comm| {
            let stream = comm.device().new_stream()?;
            let rank = comm.rank();
            let fresh = |len| comm.device().alloc::<f32>(len);
            let mut a = fresh(6)?;
            let mut b = fresh(2)?;
            let mut c = fresh(6)?;
            let mut d = fresh(6)?;
            let mut e = fresh(rank + 1)?;
            let mut f = fresh(6)?;
            let mut g = fresh(6)?;
            if rank == 1 {
                stream.fill(&mut a, 1.5)?;
            }
            comm.broadcast(&stream, &mut a, 1)?;
            comm.reduce_scatter(&stream, &a, &mut b, ReduceOp::Sum)?;
            comm.all_gather(&stream, &b, &mut c)?;
            comm.all_to_all(&stream, &c, &mut d)?;
            let splits = Splits::new([1, 2, 3])?;
            comm.reduce_scatter_v(&stream, &d, &splits, &mut e, ReduceOp::Max)?;
            comm.all_gather_v(&stream, &e, &mut f, &splits)?;
            comm.send_recv(
                &stream,
                &[
                    SendRecv::send(&f, (rank + 1) % 3),
                    SendRecv::recv(&mut g, (rank + 2) % 3),
                ],
            )?;
            comm.barrier(&stream)?;
            if let Some(pair) = comm.sub_group(&[2, 0], &hccl::Config::new())? {
                pair.reduce_in_place(&stream, &mut g, ReduceOp::Min, 0)?;
            }
            stream.download(&g)
        });
        assert_eq!(ranks?, [[4.5; 6]; 3]);
        Ok(())
    });
}

#[test]
fn a_graph_is_ordered_by_the_stream_that_replays_it() {
    expect(
        &[("other", &["memory-conflict"]), ("own", &[])],
        |variant| {
            let own = Device::new(0)?.new_stream()?;
            let other = Device::new(0)?.new_stream()?;
            let mut x = own.upload(&[1u8; 4])?;
            let mut y = own.upload(&[0u8; 4])?;
            let graph = other.capture(|stream| stream.copy(&x, &mut y))?;
            testing::kernel(&own, "fill", &[Operand::output(&mut x)], |memory| {
                memory.write(0, &[2u8; 4])
            })?;
            graph.replay(if variant == "own" { &own } else { &other })
        },
    );
}

#[test]
fn a_run_that_failed_is_explained() {
    let reports = expect(
        &[("sends", &["deadlock"]), ("counts", &["call-mismatch"])],
        |variant| {
            let ranks = hccl::spawn(2, |comm| {
                let stream = comm.device().new_stream()?;
                let mut x = stream.zeros::<f32>(4 + comm.rank())?;
                match variant {
                    "sends" => comm.send(&stream, &x, 1 - comm.rank())?,
                    _ => comm.all_reduce_in_place(&stream, &mut x, ReduceOp::Sum)?,
                }
                stream.synchronize()
            });
            assert!(ranks.is_err());
            Ok(())
        },
    );
    if let Some(reports) = reports {
        assert_eq!(
            witness(&reports[0]),
            [(Some(0), "HcclSend"), (Some(1), "HcclSend")]
        );
    }
}
