//! The mock as an install, its clients in other languages, and the matrix of chips and releases.

mod clients;
mod fallback;
mod layout;
mod matrix;
mod operators;

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use tempfile::TempDir;

/// A command for a program of the tests' own architecture, free of the caller's choice of CANN.
fn program(path: impl AsRef<OsStr>) -> Command {
    let runner = env::var("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER").unwrap_or_default();
    let mut command = tool("timeout");
    command.arg("120").args(runner.split_whitespace()).arg(path);
    command
}

fn tool(name: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(name);
    let is_setting = |name: &str| {
        ["HCCL_MOCK", "ASCEND_", "ATB_"]
            .iter()
            .any(|s| name.starts_with(s))
    };
    for (name, _) in env::vars_os().filter(|(name, _)| is_setting(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    command
}

/// The C compiler for the tests' own architecture.
fn compiler() -> String {
    let cross = format!("CC_{}_unknown_linux_gnu", env::consts::ARCH);
    env::var(cross).unwrap_or_else(|_| "cc".into())
}

fn installer() -> Command {
    let mut command = program(env!("CARGO_BIN_EXE_hccl-mock-install"));
    command.env("CC", compiler());
    command
}

fn said(output: &Output) -> String {
    String::from_utf8_lossy(&[&*output.stdout, &output.stderr].concat()).into()
}

/// What a command that must succeed printed.
#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", said(&output));
    said(&output)
}

#[track_caller]
fn fails(command: &mut Command, clues: &[&str]) {
    let output = command.output().unwrap();
    let said = said(&output);
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{}: {said}",
        output.status
    );
    for clue in clues {
        assert!(said.contains(clue), "no {clue:?} in: {said}");
    }
}

struct Install {
    root: PathBuf,
    scratch: TempDir,
}

impl Install {
    fn new(release: Option<&str>) -> Self {
        let scratch = TempDir::new().unwrap();
        let root = scratch.path().join("Ada's CANN, 50% & 昇腾");
        let install = Self { root, scratch };
        install.again(release);
        install
    }

    fn again(&self, release: Option<&str>) {
        succeeds(
            installer()
                .arg(&self.root)
                .args(release.map(|r| format!("--release={r}"))),
        );
    }

    fn path(&self, file: impl AsRef<Path>) -> PathBuf {
        self.root.join(file)
    }
}
