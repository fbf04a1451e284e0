//! `HCCL_MOCK_TRACE`: records calls for `hccl-rs check`. `docs/traces.md` has the format.
//!
//! The recorder wraps the functions of the table, and only if the variable is set. Otherwise it
//! costs one test of a flag for each task and each operation.

mod acl;
mod file;
mod kernel;
mod observe;
mod ranks;

use std::{cell::Cell, env, ffi::c_char, sync::OnceLock};

use cann_sys::Api;
use serde_json::json;

use self::{
    file::{Record, TraceWriter, now},
    observe::{Address, Call, Observers, thread_id},
};
pub(crate) use self::{
    kernel::{KernelCall, KernelOrigin},
    ranks::{Operation, joined, left, linked},
};
use crate::{
    entry::{Bind, In},
    error::Result,
};

struct Recorder {
    writer: TraceWriter,
    /// The functions that do the work.
    inner: Api,
}

/// Whose a thread's waits and queries are, as `hcclMockTraceMute` has last said.
#[derive(Clone, Copy, PartialEq)]
enum WaitMode {
    Program,
    /// A library's, which the program must not rely on. They are left out, as are streams' waits.
    Muted,
    /// A library's, which may free memory after them. They are marked as `internal`.
    Internal,
}

static RECORDER: OnceLock<Recorder> = OnceLock::new();

thread_local! {
    /// The stream and position of the task that this thread is running.
    static RUNNING: Cell<Option<(u32, u64)>> = const { Cell::new(None) };
    static WAIT_MODE: Cell<WaitMode> = const { Cell::new(WaitMode::Program) };
}

/// Wraps the functions of `api` in the recorder, if the environment asks for it.
pub(crate) fn wrap(api: &mut Api) -> std::result::Result<(), String> {
    api.hcclMockTraceSignal(|token| declare("hcclMockTraceSignal", "signal", token));
    api.hcclMockTraceAwait(|token| declare("hcclMockTraceAwait", "await", token));
    api.hcclMockTraceMute(|mode: u32| {
        WAIT_MODE.set(match mode {
            0 => WaitMode::Program,
            2 => WaitMode::Internal,
            _ => WaitMode::Muted,
        });
        Ok(())
    });
    api.hcclMockTraceWaited(|event: Address, is_query: u32| {
        if is_on() {
            let name = match is_query {
                0 => "aclrtSynchronizeEvent",
                _ => "aclrtQueryEventStatus",
            };
            acl::sync_event(&Call::begin(name), event);
        }
        Ok(())
    });
    api.hcclMockTraceAlloc(|device: i32, address: Address, bytes: usize| {
        if is_on() {
            let fields = json!({"span": [address.0, bytes], "memory": "device", "device": device});
            Call::begin("hcclMockTraceAlloc").at_return("alloc", fields);
        }
        Ok(())
    });
    // A second table of the process writes to the same file.
    if is_on() {
        install_observers(api);
        return Ok(());
    }
    let Some(path) = env::var_os("HCCL_MOCK_TRACE").filter(|path| !path.is_empty()) else {
        return Ok(());
    };
    let writer = TraceWriter::new(path.as_ref()).map_err(|error| {
        let path = path.display();
        format!("HCCL_MOCK_TRACE={path}: {error}; set it to a folder that can be written")
    })?;
    let inner = api.clone();
    RECORDER.get_or_init(|| Recorder { writer, inner });
    // SAFETY: the function takes no arguments, and the C library runs it before unloading us.
    unsafe { libc::atexit(record_exit) };
    install_observers(api);
    Ok(())
}

fn install_observers(api: &mut Api) {
    let mut observers = Observers::new(api);
    acl::install(&mut observers);
    ranks::install(&mut observers);
}

/// Lets the checker tell a whole trace from one that a crash has ended.
extern "C" fn record_exit() {
    if let Some(recorder) = RECORDER.get() {
        let time = now();
        recorder.writer.write_at_exit(Record {
            time,
            since: time,
            task: None,
            body: json!({"kind": "exit", "thread": thread_id()}).to_string(),
        });
    }
}

#[inline]
pub(crate) fn is_on() -> bool {
    RECORDER.get().is_some()
}

fn declare(name: &'static str, kind: &str, token: In<c_char>) -> Result {
    if is_on() {
        let token = token.text();
        let mut fields = json!({"token": token, "detail": token});
        if let Some((stream, task)) = RUNNING.get() {
            fields["stream"] = stream.into();
            fields["task"] = task.into();
        }
        Call::begin(name).at_entry(kind, fields);
    }
    Ok(())
}

/// A task that a stream is running.
pub(crate) struct Running {
    call: Call,
    /// The task that this thread was running before, and goes back to.
    outer: Option<(u32, u64)>,
}

impl Running {
    /// `None` unless a trace is being recorded.
    #[inline]
    pub(crate) fn begin(stream: u32, position: u64) -> Option<Self> {
        is_on().then(|| Self {
            call: Call::begin("task"),
            outer: RUNNING.replace(Some((stream, position))),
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
            self.call
                .at_return("failure", json!({"device": device, "detail": detail}));
        }
        let is_over = !matches!(outcome, Ok(false));
        if let Some((stream, task)) = RUNNING.replace(self.outer).filter(|_| is_over) {
            self.call
                .at_return("ran", json!({"stream": stream, "task": task}));
        }
    }
}
