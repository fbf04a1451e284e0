//! Running the command from a shell, as an operator does.

use std::{fs, process::Command};

use tempfile::TempDir;

/// `until_true COMMAND...` repeats a command until it succeeds.
const PRELUDE: &str = r#"until_true() { until "$@"; do sleep 0.02; done; }; export -f until_true"#;

/// A script that has finished, and the folder that it ran in.
#[derive(Debug)]
pub struct Shell {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    folder: TempDir,
}

impl Shell {
    /// Runs `script` in bash, in an empty folder, with the command in `$HCCL`.
    pub fn run(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let output = Command::new("timeout")
            .args([
                "--signal=KILL",
                "100",
                "env",
                "--default-signal",
                "bash",
                "-c",
            ])
            .arg(format!("{PRELUDE}\n{script}"))
            .env("HCCL", env!("CARGO_BIN_EXE_hccl-rs"))
            .env("HCCL_RS_BACKEND", "mock")
            .env("LC_ALL", "C")
            .current_dir(&folder)
            .output()
            .unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
            folder,
        }
    }

    #[track_caller]
    pub fn file(&self, name: &str) -> String {
        let text = fs::read_to_string(self.folder.path().join(name));
        text.unwrap_or_else(|error| panic!("{name}: {error}, after {self:?}"))
    }

    /// Requires this exit code, and this phrase on standard error.
    #[track_caller]
    pub fn expect(&self, code: i32, phrase: &str) -> &Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(phrase),
            "{self:?}"
        );
        self
    }
}
