//! For the tests of every crate that need a second process.

use std::{
    env::{self, consts::ARCH},
    path::Path,
    process::Command,
};

/// This test program, under the emulator if Cargo runs it under one.
pub fn this_program() -> Command {
    let arch = ARCH.to_uppercase();
    let runner = env::var(format!("CARGO_TARGET_{arch}_UNKNOWN_LINUX_GNU_RUNNER"));
    let (runner, program) = (runner.unwrap_or_default(), env::current_exe().unwrap());
    let mut words = runner.split_whitespace().map(Path::new).chain([&*program]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}
