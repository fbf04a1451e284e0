//! `HCCL_MOCK_TRACE`: records the calls that `hccl-rs check` judges. `docs/traces.md` has the format.
//!
//! The recorder stands in front of the finished table, and only if the variable is set. Otherwise
//! all that remains of it is a test of one flag for each task and each operation.

mod acl;
mod file;
mod observe;
mod ranks;

use std::{cell::Cell, env, ffi::c_char, sync::OnceLock};

use cann_sys::Api;
use serde_json::json;

pub(crate) use self::ranks::{Operation, joined, left, linked};
use self::{
    file::Folder,
    observe::{Call, Observers},
};
use crate::{
    entry::{Bind, In},
    error::Result,
};

struct Recorder {
    folder: Folder,
    /// The functions that do the work.
    inner: Api,
}

static RECORDER: OnceLock<Recorder> = OnceLock::new();

thread_local! {
    /// The stream and position of the task that this thread is running.
    static RUNNING: Cell<Option<(u32, u64)>> = const { Cell::new(None) };
    /// Whether this thread's waits and queries are left out.
    static MUTED: Cell<bool> = const { Cell::new(false) };
}

/// Puts the recorder in front of every function of `api`, if the environment asks for it.
pub(crate) fn wrap(api: &mut Api) -> std::result::Result<(), String> {
    api.hcclMockTraceSignal(|token| declare("hcclMockTraceSignal", "signal", token));
    api.hcclMockTraceAwait(|token| declare("hcclMockTraceAwait", "await", token));
    api.hcclMockTraceMute(|muted: u32| {
        MUTED.set(muted != 0);
        Ok(())
    });
    let Some(path) = env::var_os("HCCL_MOCK_TRACE").filter(|path| !path.is_empty()) else {
        return Ok(());
    };
    let folder = Folder::new(path.as_ref()).map_err(|error| {
        let path = path.display();
        format!("HCCL_MOCK_TRACE={path}: {error}; set it to a folder that can be written")
    })?;
    let inner = api.clone();
    RECORDER.get_or_init(|| Recorder { folder, inner });
    let mut observers = Observers::new(api);
    acl::install(&mut observers);
    ranks::install(&mut observers);
    Ok(())
}

#[inline]
fn is_on() -> bool {
    RECORDER.get().is_some()
}

fn declare(name: &'static str, kind: &str, token: In<c_char>) -> Result {
    if is_on() {
        let token = token.text();
        let mut fields = json!({"token": token, "detail": token});
        if let Some((stream, task)) = RUNNING.get() {
            (fields["stream"], fields["task"]) = (stream.into(), task.into());
        }
        Call::begin(name).at_entry(kind, fields);
    }
    Ok(())
}

/// A task that a stream is running.
pub(crate) struct Running(Call, Option<(u32, u64)>);

impl Running {
    /// `None` unless a trace is being recorded.
    #[inline]
    pub(crate) fn begin(stream: u32, position: u64) -> Option<Self> {
        is_on().then(|| {
            Self(
                Call::begin("task"),
                RUNNING.replace(Some((stream, position))),
            )
        })
    }

    /// Records the task's times if it is over, and why if it has failed.
    #[cold]
    pub(crate) fn end(self, device: u32, outcome: &Result<bool>) {
        if let Err(cause) = outcome {
            let detail = cause
                .message()
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            self.0
                .at_return("failure", json!({"device": device, "detail": detail}));
        }
        let is_over = !matches!(outcome, Ok(false));
        if let Some((stream, task)) = RUNNING.replace(self.1).filter(|_| is_over) {
            self.0
                .at_return("ran", json!({"stream": stream, "task": task}));
        }
    }
}
