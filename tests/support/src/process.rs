//! Running the current test again in a process of its own, in another role.

use std::{
    env::{self, consts::ARCH},
    ffi::{c_int, c_void},
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, ChildStdout, Command, Stdio},
    ptr, thread,
};

use acl::Result;
use rustix::process::{Pid, Signal, kill_process};

const ROLE: &str = "HCCL_TEST_ROLE";
/// Sets a report apart from the test harness's own output.
const MARK: &str = "report:";

/// This test program, under the emulator if Cargo runs it under one.
pub fn this_program() -> Command {
    let arch = ARCH.to_uppercase();
    let runner = env::var(format!("CARGO_TARGET_{arch}_UNKNOWN_LINUX_GNU_RUNNER"));
    let runner = runner.unwrap_or_default();
    let program = env::current_exe().unwrap();
    let mut words = runner.split_whitespace().map(Path::new).chain([&*program]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// The role of this process, unless it is the one that cargo started.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Runs `body` in a fresh process with these variables.
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce() -> Result<()>) {
    if role().is_some() {
        body().unwrap();
        return report("done");
    }
    let mut child = TestProcess::start("alone", variables);
    assert_eq!(child.next_report(), "done");
    child.finish();
}

/// Runs `body` in a fresh process for each of the mock's modes, with these variables.
pub fn in_both_modes_with(variables: &[(&str, &str)], body: impl FnOnce() -> Result<()>) {
    if role().is_some() {
        let mode = env::var("HCCL_MOCK_MODE").unwrap();
        body().unwrap_or_else(|error| panic!("in {mode} mode: {error:?}"));
        return report("done");
    }
    let children = ["default", "hardware"].map(|mode| {
        let own = [("HCCL_MOCK_MODE", mode), ("HCCL_RS_TIMEOUT_MS", "30000")];
        let child = TestProcess::start("alone", &[&own, variables].concat());
        (mode, child)
    });
    for (mode, mut child) in children {
        println!("waiting for the run in {mode} mode");
        assert_eq!(child.next_report(), "done");
        child.finish();
    }
}

/// Runs `body` in a fresh process for each of the mock's modes, with deadlines of 30 s.
pub fn in_both_modes(body: impl FnOnce() -> Result<()>) {
    in_both_modes_with(&[], body);
}

/// Whether this is the run of [`in_both_modes`] in which the mock fails as hardware does.
pub fn is_hardware() -> bool {
    env::var("HCCL_MOCK_MODE").is_ok_and(|mode| mode == "hardware")
}

/// Makes this process skip the exit handlers that it has so far. In hardware mode, the mock's waits
/// for minutes after a failed init.
pub fn skip_exit_handlers() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        safe fn _exit(code: c_int) -> !;
    }
    extern "C" fn exit_now(code: c_int, _: *mut c_void) {
        _exit(code);
    }
    // SAFETY: the handler ignores its argument. Handlers run in reverse order, so it runs first.
    unsafe { on_exit(exit_now, ptr::null_mut()) };
}

/// Sends the parent one line, and calls [`skip_exit_handlers`].
pub fn report(line: impl std::fmt::Display) {
    skip_exit_handlers();
    println!("\n{MARK}{}", line.to_string().replace('\n', " "));
}

/// The parent's next line, unless it has gone.
pub fn next_line() -> Option<String> {
    std::io::stdin().lines().next().map(|line| line.unwrap())
}

/// A child process, which is killed when this is dropped. Its waits have the library's deadline.
#[derive(Debug)]
pub struct TestProcess {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl TestProcess {
    /// Runs the calling test again, where [`role`] gives `role`.
    pub fn start(role: &str, variables: &[(&str, &str)]) -> Self {
        // With the mock chosen, the many children do not each say that they fell back to it.
        let backend = env::var_os("HCCL_RS_BACKEND").unwrap_or("mock".into());
        let mut child = this_program()
            .env("HCCL_RS_BACKEND", backend)
            .args(["--exact", "--include-ignored", "--nocapture"])
            .arg(thread::current().name().unwrap())
            .env(ROLE, role)
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self { child, output }
    }

    /// Gives it a line, which it reads with [`next_line`].
    pub fn send_line(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Its next [`report`].
    #[track_caller]
    pub fn next_report(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(|line| line.unwrap());
        let line = lines.find_map(|line| Some(line.strip_prefix(MARK)?.to_owned()));
        line.expect("the child ended without a report")
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for it, and requires it to succeed.
    #[track_caller]
    pub fn finish(mut self) {
        let status = self.child.wait().unwrap();
        assert!(status.success(), "the child ended with {status}");
    }
}

impl Drop for TestProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
