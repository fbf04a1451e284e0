//! `run --check`: runs a job with tracing on, and checks the trace.

use std::{
    env, fs,
    path::{self, Path},
    process::ExitCode,
};

use hccl::Result;
use hccl_check::Trace;

use super::Job;
use crate::{check::check_trace_folder, errors};

const VARIABLE: &str = "HCCL_MOCK_TRACE";

fn holds_a_trace(folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| Trace::is_named_like(&entry.path()))
}

pub(super) fn run(mut job: Job) -> Result<ExitCode> {
    let scratch;
    let folder = match env::var_os(VARIABLE).filter(|folder| !folder.is_empty()) {
        Some(folder) => path::absolute(folder).map_err(|error| errors::io(VARIABLE, error))?,
        None => {
            scratch = tempfile::tempdir()
                .map_err(|error| errors::io("making a folder for the trace", error))?;
            scratch.path().to_owned()
        }
    };
    if holds_a_trace(&folder) {
        return Err(errors::invalid(format!(
            "{} holds the trace of an earlier run; empty it, or set {VARIABLE} to another folder",
            folder.display()
        )));
    }
    job.variables.push((VARIABLE.into(), folder.clone().into()));
    let code = job.run()?;
    let verdict = if holds_a_trace(&folder) {
        check_trace_folder(&folder)
    } else {
        eprintln!(
            "hccl-rs: nothing was checked: no rank used the mock. Build the program with the \
             `mock` feature and set HCCL_RS_BACKEND=mock, or load the libraries of `mock/install`"
        );
        ExitCode::from(2)
    };
    Ok(if code == 0 { verdict } else { code.into() })
}
