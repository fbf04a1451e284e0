//! LCCL's variables, as people type them.

use std::{env, net::TcpListener};

use hccl::ErrorKind::{InvalidInput, Unavailable};
use lccl::{Kernel, Lccl, Topology};
use test_support::assert_fails;

use crate::fixture::*;

/// Runs `body` in a process for each of `values`, with `variables` set to it. `body` gets its
/// index.
fn for_each_value(
    variables: &[&'static str],
    values: &[impl ToString],
    body: impl FnOnce(usize) -> hccl::Result<()>,
) {
    let set = |index: usize| {
        Vec::from_iter(
            variables
                .iter()
                .map(|&name| (name, values[index].to_string())),
        )
    };
    start_processes(values.len(), set, body)
        .iter()
        .for_each(assert_finished);
}

#[test]
fn only_1_and_true_turn_a_switch_on() {
    let values = ["1", "true", "0", "false", "False", "OFF", "", "0\r"];
    for_each_value(&["LCCL_DETERMINISTIC", "LCCL_PARALLEL"], &values, |index| {
        let is_on = index < 2;
        ranks(1, |lccl, _| {
            assert_eq!(lccl.topology().is_deterministic(), is_on);
            let cores = lccl.block_count(Kernel::AllGather, 2 * MIB, Topology::new(4))?;
            assert_eq!(cores, if is_on { 4 } else { 8 });
            Ok(())
        });
        Ok(())
    });
}

fn assert_refuses_other_spellings(variable: &'static str) {
    let values = ["True", "on", " 1", "1\r", "\"1\"", "2"];
    for_each_value(&[variable], &values, |index| {
        let words = format!("{variable} is {:?}, which LCCL takes as off", values[index]);
        assert_fails(lccl::spawn(2, Ok), InvalidInput, &words);
        Ok(())
    });
}

#[test]
fn a_spelling_of_deterministic_that_lccl_would_ignore() {
    assert_refuses_other_spellings("LCCL_DETERMINISTIC");
}

#[test]
fn a_spelling_of_parallel_that_lccl_would_ignore() {
    assert_refuses_other_spellings("LCCL_PARALLEL");
}

/// The port is taken, so the error shows which number was read.
#[test]
fn a_port_may_have_spaces_a_sign_and_leading_zeros() {
    let holders = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = holders
        .each_ref()
        .map(|holder| holder.local_addr().unwrap().port());
    let values = [
        format!("127.0.0.1: {}", ports[0]),
        format!("127.0.0.1:{}\r", ports[1]),
        format!("127.0.0.1:+0{}", ports[2]),
    ];
    for_each_value(&["LCAL_COMM_ID"], &values, |_| {
        let value = env::var("LCAL_COMM_ID").unwrap();
        let port = value["127.0.0.1:".len()..].trim().trim_start_matches("+0");
        let outcome = Lccl::from_rank(0, 1, device(0), &config());
        assert_fails(
            outcome,
            Unavailable,
            &format!("cannot listen on port {port} "),
        );
        Ok(())
    });
}

#[test]
fn an_address_that_lccl_would_ignore_or_fail_on() {
    let values = [
        "20000",
        "localhost:20000",
        " 127.0.0.1:20000",
        "127.0.0.1:70000",
        "127.0.0.1:",
    ];
    for_each_value(&["LCAL_COMM_ID"], &values, |index| {
        let config = config().with_domain(given_domain()).with_timeout(SHORT);
        let outcome = Lccl::from_rank(0, 1, device(0), &config);
        assert_fails(
            outcome,
            InvalidInput,
            &format!("LCAL_COMM_ID is {:?}", values[index]),
        );
        Ok(())
    });
}
