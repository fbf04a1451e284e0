//! What happens when a process exits, and what CANN's log gets.

use std::{
    os::unix::process::ExitStatusExt,
    process::Output,
    ptr,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use test_support::this_program;

use crate::{harness::*, onesided};

const SHORT_TIMEOUT: (&str, &str) = ("HCCL_MOCK_TIMEOUT_MS", "1500");

/// Runs a role to its normal exit.
fn run(role: &str, variables: &[(&str, &str)]) -> (Output, Duration) {
    let start = Instant::now();
    let mut command = this_program();
    command.args([&format!("exit::{role}"), "--exact", "--ignored"]);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    assert!(text(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    (output, start.elapsed())
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

#[test]
#[ignore = "a role"]
fn leaves_a_root_info_unused() {
    root_info();
}

#[test]
#[ignore = "a role"]
fn forms_a_group() {
    Rank::join(&root_info(), 0, 1).unwrap();
}

#[test]
fn an_unused_root_info_holds_up_exit_until_the_connect_timeout() {
    let (output, took) = run("leaves_a_root_info_unused", &[HARDWARE, SHORT_TIMEOUT]);
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    assert!(took >= Duration::from_millis(1500));
    let (output, took) = run("leaves_a_root_info_unused", &[DEFAULT]);
    assert!(
        text(&output.stderr).contains("this exit would take 1"),
        "{output:?}"
    );
    assert!(took < Duration::from_secs(120));
}

#[test]
fn a_root_info_that_was_used_does_not() {
    for mode in [DEFAULT, HARDWARE] {
        let (output, took) = run("forms_a_group", &[mode]);
        assert!(
            output.stderr.is_empty() && took < Duration::from_secs(120),
            "{output:?}"
        );
    }
}

#[test]
#[ignore = "a role"]
fn abandons_a_prepare() {
    let (sender, started) = mpsc::channel();
    thread::spawn(move || {
        let rank = onesided::init("abandoned", 0, 2, onesided::HOST_EXPANSION).unwrap();
        sender.send(()).unwrap();
        onesided::prepare(&rank, 60)
    });
    started.recv().unwrap();
    thread::sleep(Duration::from_millis(500));
}

#[test]
fn on_8_5_an_exit_beside_a_prepare_crashes() {
    let exit = |mode, release| {
        run(
            "abandons_a_prepare",
            &[mode, ("HCCL_MOCK_RELEASE", release)],
        )
        .0
    };
    assert_eq!(exit(HARDWARE, "8.5.0").status.signal(), Some(libc::SIGSEGV));
    assert!(text(&exit(DEFAULT, "8.5.0").stderr).contains("this exit would crash"));
    assert!(exit(HARDWARE, "9.0.0").status.success());
}

#[test]
#[ignore = "a role"]
fn abandons_a_first_call() {
    let root = root_info();
    let (sender, started) = mpsc::channel();
    thread::spawn(move || {
        let rank = Rank::join(&root, 0, 2).unwrap();
        let buffer = Buffer::of(&[1]);
        sender.send(()).unwrap();
        rank.sum(&buffer)
    });
    let silent = Rank::join(&root, 1, 2).unwrap();
    started.recv().unwrap();
    thread::sleep(Duration::from_secs(1));
    std::mem::forget(silent);
}

#[test]
fn an_exit_beside_a_first_call_aborts() {
    let status = run("abandons_a_first_call", &[HARDWARE]).0.status;
    assert_eq!(status.signal(), Some(libc::SIGABRT));
}

#[test]
#[ignore = "a role"]
fn asks_for_a_context_and_a_message() {
    let mut context = ptr::dangling_mut();
    let code = unsafe { API.aclrtGetCurrentContext.unwrap()(&mut context) };
    match std::env::var("HCCL_MOCK_RELEASE").as_deref() {
        Ok("8.5.0") => assert!(code == 0 && context.is_null()),
        _ => assert_eq!(code, 107002),
    }
    unsafe { API.aclGetRecentErrMsg.unwrap()() };
    ok!(aclrtSetDevice(0));
    unsafe { API.aclGetRecentErrMsg.unwrap()() };
    c!(aclrtSetDevice(99)).unwrap_err();
}

#[test]
fn a_thread_with_no_context_may_ask_for_that_but_not_for_a_message() {
    for release in ["8.5.0", "9.0.0"] {
        let variables = [
            ("ASCEND_SLOG_PRINT_TO_STDOUT", "1"),
            ("HCCL_MOCK_RELEASE", release),
        ];
        let output = text(&run("asks_for_a_context_and_a_message", &variables).0.stdout);
        let logged = output.split("[ERROR] MOCK: ").skip(1);
        let calls = logged.map(|line| line.split_once(':').unwrap().0);
        assert_eq!(
            Vec::from_iter(calls),
            ["aclGetRecentErrMsg", "aclrtSetDevice"]
        );
    }
}
