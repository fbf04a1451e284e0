//! The safe API on every chip and release. Each call gives the right result or a clear refusal.
//!
//! A cell is a test that runs itself again in a child process, with the mock's settings.

mod features;
mod operations;
mod verdicts;

use std::{env, fmt::Debug, thread};

use hccl::{Backend, ErrorKind, Result, Runtime};

use self::{Chip::*, Release::*};
use crate::{Install, program, succeeds};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Chip {
    P310,
    A2,
    A3,
    A950,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Release {
    V8_1,
    V8_5,
    V9_0,
    V9_1,
    Newer,
}

#[derive(Clone, Copy, Debug)]
struct Cell {
    chip: Chip,
    release: Release,
    installed: bool,
}

const CHILD: &str = "HCCL_TEST_CELL";
const DONE: &str = "the cell is done";

impl Cell {
    fn run(self) {
        let soc = match self.chip {
            P310 => "Ascend310P3",
            A2 => "Ascend910B3",
            A3 => "Ascend910_9391",
            A950 => "Ascend950PR_9599",
            Unknown => "Ascend990",
        };
        let release = ["8.1.RC1", "8.5.0", "9.0.0", "9.1.0", "10.2.0"][self.release as usize];
        if env::var_os(CHILD).is_some() {
            let runtime = Runtime::get().unwrap();
            assert_eq!(runtime.backend(), Backend::Mock);
            assert_eq!(
                (runtime.soc_name(), runtime.release()),
                (Some(soc), Some(release))
            );
            let libraries = if self.release == V8_1 { 2 } else { 3 };
            assert_eq!(
                runtime.paths().len(),
                libraries * usize::from(self.installed)
            );
            operations::check(self).unwrap();
            features::check(self).unwrap();
            return println!("{DONE}");
        }
        let mut child = program(env::current_exe().unwrap());
        child.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        child.env(CHILD, "").env("HCCL_MOCK_SOC", soc);
        // So that logical and physical ids differ.
        child.env("ASCEND_RT_VISIBLE_DEVICES", "2,3,4,5");
        let install = self.installed.then(|| Install::new(Some(release)));
        match &install {
            Some(Install { root, .. }) => child
                .env("HCCL_RS_BACKEND", "real")
                .envs([("ASCEND_HOME_PATH", root), ("ATB_HOME_PATH", root)]),
            None => child.envs([("HCCL_RS_BACKEND", "mock"), ("HCCL_MOCK_RELEASE", release)]),
        };
        assert!(succeeds(&mut child).contains(DONE));
    }

    /// Whether the wrappers have no rules for it, so that a refusal can only be the library's.
    fn vendor_decides(self) -> bool {
        self.chip == Unknown || self.release == Newer
    }
}

/// Requires `expected` if the call `works`, and else a clear refusal, which it returns.
#[track_caller]
fn verdict<T: Debug + PartialEq>(
    what: &str,
    works: bool,
    outcome: Result<T>,
    expected: T,
) -> Option<hccl::Error> {
    match outcome {
        Ok(actual) => {
            assert!(works, "{what} should be refused");
            assert_eq!(actual, expected, "{what}");
            None
        }
        Err(error) => {
            assert!(!works, "{what} should work: {error}");
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{what}: {error}");
            assert!(
                error.to_string().contains("unsupported on "),
                "{what}: {error}"
            );
            Some(error)
        }
    }
}

macro_rules! cells {
    ($module:ident, $installed:literal: $($name:ident = $chip:ident $release:ident),* $(,)?) => {
        mod $module {
            use super::*;
            $(#[test]
            fn $name() {
                Cell { chip: $chip, release: $release, installed: $installed }.run();
            })*
        }
    };
}

cells! { built_in, false:
    p310_8_1 = P310 V8_1, p310_8_5 = P310 V8_5, p310_9_0 = P310 V9_0, p310_newer = P310 Newer,
    a2_8_1 = A2 V8_1, a2_8_5 = A2 V8_5, a2_9_0 = A2 V9_0, a2_newer = A2 Newer,
    a3_8_1 = A3 V8_1, a3_8_5 = A3 V8_5, a3_9_0 = A3 V9_0, a3_newer = A3 Newer,
    a950_8_1 = A950 V8_1, a950_8_5 = A950 V8_5, a950_9_0 = A950 V9_0, a950_newer = A950 Newer,
    p310_9_1 = P310 V9_1, a2_9_1 = A2 V9_1, a950_9_1 = A950 V9_1,
    unknown_8_1 = Unknown V8_1, unknown_9_0 = Unknown V9_0, unknown_newer = Unknown Newer,
}

cells! { installed, true:
    a2_8_1 = A2 V8_1, p310_8_1 = P310 V8_1, a3_8_5 = A3 V8_5, a950_9_0 = A950 V9_0,
    a3_9_1 = A3 V9_1, a2_newer = A2 Newer,
}
