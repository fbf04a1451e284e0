//! A healthy run writes no errors to CANN's log.

use std::{
    io::Read,
    process::{Command, Stdio},
    ptr,
};

const PRINT_LOG: (&str, &str) = ("ASCEND_SLOG_PRINT_TO_STDOUT", "1");

fn errors(output: &str) -> Vec<&str> {
    output
        .lines()
        .filter(|line| line.contains("[ERROR]"))
        .collect()
}

#[test]
fn the_selftests_cases_log_no_error() {
    let mut worker = Command::new(env!("CARGO_BIN_EXE_hccl-rs"))
        .args(["doctor", "--selftest", "--npus=2", "--worker-from=0"])
        .envs([PRINT_LOG])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = String::new();
    worker
        .stdout
        .take()
        .unwrap()
        .read_to_string(&mut output)
        .unwrap();
    assert!(worker.wait().unwrap().success(), "{output}");
    // A wait that is long under load is cut into parts, and CANN logs the end of each.
    let mut errors = errors(&output);
    errors.retain(|line| !line.contains("WithTimeout"));
    assert_eq!(errors, [""; 0]);
}

#[test]
#[ignore = "a role"]
fn starts_after_another_library() {
    let acl = hccl_mock::api().unwrap();
    // SAFETY: a null path stands for no configuration file.
    assert_eq!(unsafe { acl.aclInit.unwrap()(ptr::null()) }, 0);
    hccl::Device::new(0).unwrap().new_stream().unwrap();
}

#[test]
fn an_acl_that_is_already_initialised_logs_no_error() {
    let mut command = test_support::this_program();
    command.args(["log::starts_after_another_library", "--exact", "--ignored"]);
    let output = command
        .envs([PRINT_LOG, ("HCCL_RS_BACKEND", "mock")])
        .output()
        .unwrap();
    let output = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.contains("ok. 1 passed") && errors(&output).is_empty(),
        "{output}"
    );
}
