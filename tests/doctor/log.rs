//! A healthy run writes no errors to CANN's log.

use std::{
    io::Read,
    process::{Command, Stdio},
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
