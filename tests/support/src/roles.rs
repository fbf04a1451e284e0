//! Starting an `#[ignore]`d test of this program as another process: a role.

use std::{
    env,
    process::{Child, Command, Stdio},
};

fn command(role: &str, settings: &[(&str, &str)]) -> Command {
    let mut command = crate::this_program();
    command.args([role, "--exact", "--ignored"]);
    command.envs(settings.iter().copied());
    command
}

/// A variable that the test gave this role.
pub fn setting(name: &str) -> String {
    env::var(name).expect("only the test that starts this role knows its settings")
}

/// Runs a role on the built-in mock, which follows the settings for release and chip.
#[track_caller]
pub fn run(role: &str, settings: &[(&str, &str)]) {
    let mut command = command(role, settings);
    let output = command.env("HCCL_RS_BACKEND", "mock").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{settings:?}: {report}");
}

/// A role that is running. Dropping this kills it.
#[derive(Debug)]
pub struct Process(Child);

/// Starts a role in the background.
pub fn start(role: &str, settings: &[(&str, &str)]) -> Process {
    let mut command = command(role, settings);
    Process(command.stdout(Stdio::null()).spawn().unwrap())
}

impl Process {
    /// Waits for it.
    pub fn succeeds(mut self) -> bool {
        self.0.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
