//! Running the current test again in a process of its own, in another role.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Stdio},
    thread,
};

use hccl::{Comm, Config, Device, Result, RootInfo};

const ROLE: &str = "HCCL_TEST_ROLE";
/// Sets a report apart from the test harness's own output.
const MARK: &str = "report:";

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
    let mut child = Actor::start("alone", variables);
    assert_eq!(child.hear(), "done");
    child.finish();
}

/// Tells the parent one line.
pub fn report(line: impl std::fmt::Display) {
    println!("\n{MARK}{}", line.to_string().replace('\n', " "));
}

/// The parent's next line, unless it has gone.
pub fn order() -> Option<String> {
    std::io::stdin().lines().next().map(|line| line.unwrap())
}

pub fn encode(root: &RootInfo) -> String {
    serde_json::to_string(root.as_bytes()).unwrap()
}

/// Joins the group whose root info [`encode`] gave, on the device of the rank's number.
pub fn join(root: &str, rank: usize, size: usize, config: &Config) -> Result<Comm> {
    let root = RootInfo::from_bytes(&serde_json::from_str::<Vec<u8>>(root).unwrap())?;
    Comm::from_root_info(&root, rank, size, Device::new(rank)?, config)
}

/// A child process, which is killed when this is dropped. Its waits have the library's deadline.
pub struct Actor {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Actor {
    pub fn start(role: &str, variables: &[(&str, &str)]) -> Self {
        let mut child = crate::relaunch::this_program()
            .args(["--exact", "--nocapture", thread::current().name().unwrap()])
            .env(ROLE, role)
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self { child, output }
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Its next [`report`].
    #[track_caller]
    pub fn hear(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(|line| line.unwrap());
        let line = lines.find_map(|line| Some(line.strip_prefix(MARK)?.to_owned()));
        line.expect("the child ended without a report")
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)
            .unwrap();
    }

    /// Requires it to end well.
    #[track_caller]
    pub fn finish(mut self) {
        let status = self.child.wait().unwrap();
        assert!(status.success(), "the child ended with {status}");
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
