//! Wraps a C function, so that an observer sees its calls.
//!
//! `observers.aclrtFree(|call, address: Address| ...)` runs the closure after each call that
//! succeeds. Its parameters are made before the call, while the handles are still valid.

use std::{cell::Cell, ffi::*, sync::Arc};

use cann_sys::*;
use serde_json::{Value, json};

use super::{
    RECORDER, Recorder, WAIT_MODE, WaitMode,
    file::{Record, now},
};
use crate::{
    context::Context,
    entry::{Arg, zst},
    os,
    stream::Stream,
};

fn recorder() -> &'static Recorder {
    RECORDER
        .get()
        .expect("`wrap` sets it before it installs an observer")
}

/// A pointer or handle, as a number.
#[derive(Clone, Copy)]
pub(super) struct Address(pub(super) u64);

impl<T> Arg<*mut T> for Address {
    fn from_c(raw: *mut T) -> Option<Self> {
        Some(Self(raw.addr() as u64))
    }
}

impl<T> Arg<*const T> for Address {
    fn from_c(raw: *const T) -> Option<Self> {
        Some(Self(raw.addr() as u64))
    }
}

/// The stream that a call names.
#[derive(Clone)]
pub(super) struct StreamArg {
    stream: Arc<Stream>,
    /// How many tasks it had been given before the call.
    issued: u64,
}

impl Arg<aclrtStream> for StreamArg {
    fn from_c(raw: aclrtStream) -> Option<Self> {
        Some(Self::new(Arc::clone(&*Stream::get(raw).ok()?)))
    }
}

impl StreamArg {
    pub(super) fn new(stream: Arc<Stream>) -> Self {
        let issued = stream.issued();
        Self { stream, issued }
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.stream.is_capturing()
    }

    pub(super) fn id(&self) -> u32 {
        self.stream.id
    }

    /// Adds the stream, its device and the last task that the call queued.
    pub(super) fn add_to(&self, mut fields: Value) -> Value {
        fields["stream"] = self.stream.id.into();
        fields["device"] = self.stream.device().into();
        if self.stream.issued() > self.issued {
            fields["task"] = self.stream.issued().into();
        }
        fields
    }
}

thread_local! {
    /// The call between ranks that this thread is in.
    static CURRENT: Cell<Option<Call>> = const { Cell::new(None) };
}

/// A call that is being recorded.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) name: &'static str,
    entered: u64,
}

impl Call {
    pub(super) fn begin(name: &'static str) -> Self {
        Self {
            name,
            entered: now(),
        }
    }

    /// The thread's call. One that the mock runs on a thread of its own has no name.
    pub(super) fn current() -> Self {
        CURRENT.get().unwrap_or_else(|| Self::begin("communicator"))
    }

    /// The same call, a moment before it was entered.
    pub(super) fn just_before(self) -> Self {
        Self {
            entered: self.entered - 1,
            ..self
        }
    }

    fn write(&self, time: u64, kind: &str, fields: Value) {
        let Value::Object(mut body) = fields else {
            unreachable!("the fields of a record are an object");
        };
        let mode = WAIT_MODE.get();
        // The failure of a task is recorded where the task runs, whoever asked.
        let is_wait_result = kind == "sync" || (kind == "failure" && self.name != "task");
        if (is_wait_result || kind == "wait") && mode == WaitMode::Muted {
            return;
        }
        let orders_host = matches!(kind, "sync" | "end_stream" | "leave" | "signal" | "await");
        if (orders_host || kind == "work") && mode == WaitMode::Internal {
            body.insert("internal".into(), true.into());
        }
        if let Ok(context) = Context::selected() {
            body.entry("device").or_insert(context.device.into());
        }
        body.insert("thread".into(), thread_id().into());
        body.insert("call".into(), self.name.into());
        body.insert("kind".into(), kind.into());
        recorder().writer.write(Record {
            time,
            since: self.entered,
            task: body.remove("task").and_then(|task| task.as_u64()),
            body: Value::Object(body).to_string(),
        });
    }

    /// Records what may take effect at once, so that it precedes all that it can cause.
    pub(super) fn at_entry(&self, kind: &str, fields: Value) {
        self.write(self.entered, kind, fields);
    }

    /// Records what holds only now, so that it follows all that has caused it.
    pub(super) fn at_return(&self, kind: &str, fields: Value) {
        self.write(now(), kind, fields);
    }
}

/// torch_npu launches work on one thread and runs the backward pass on another, both for the
/// program. They count as its main thread, since what a query tells one of the three orders all.
pub(super) fn thread_id() -> i32 {
    thread_local! {
        static IS_TORCH_WORKER: bool = rustix::thread::name().is_ok_and(|name| {
            let name = name.to_bytes();
            (name == b"acl_thread" || name.starts_with(b"pt_autograd_")) && os::has_torch_npu()
        });
    }
    if IS_TORCH_WORKER.with(|is_worker| *is_worker) {
        return std::process::id() as i32;
    }
    crate::caller::thread_id() as i32
}

/// A C result that is a code.
pub(super) trait ReturnCode: Copy {
    fn is_success(self) -> bool;
}

impl ReturnCode for i32 {
    fn is_success(self) -> bool {
        self == 0
    }
}

impl ReturnCode for HcclResult {
    fn is_success(self) -> bool {
        self == Self::HCCL_SUCCESS
    }
}

pub(super) struct Observers<'a>(&'a mut Api);

/// Runs `body` as the thread's current call.
fn as_current_call<R>(call: Call, body: impl FnOnce() -> R) -> R {
    let outer = CURRENT.replace(Some(call));
    let result = body();
    CURRENT.set(outer);
    result
}

macro_rules! observers {
    ($([$library:ident] $name:ident = $symbol:literal ($($p:ident: $t:ty),*) -> $ret:ty;)*) => {
        #[allow(non_snake_case, non_camel_case_types, dead_code)]
        impl<'t> Observers<'t> {
            /// Has each function of HCCL and LCCL set the thread's current call, for the engine.
            pub(super) fn new(api: &'t mut Api) -> Self {
                $(if matches!(Library::$library, Library::Hccl | Library::Hcomm | Library::Lcal) {
                    unsafe extern "C" fn shim($($p: $t),*) -> $ret {
                        let inner = recorder().inner.$name.expect("only what exists is wrapped");
                        let call = Call::begin(stringify!($name));
                        // SAFETY: the caller has the same contract with the inner function.
                        as_current_call(call, || unsafe { inner($($p),*) })
                    }
                    api.$name = api.$name.and(Some(shim));
                })*
                Self(api)
            }

            $(pub(super) fn $name<F, $($p: Arg<$t>),*>(&mut self, _: F)
            where
                F: Fn(&Call, $($p),*) + Copy,
                for<'a> $ret: ReturnCode,
            {
                unsafe extern "C" fn shim<F, $($p: Arg<$t>),*>($($p: $t),*) -> $ret
                where
                    F: Fn(&Call, $($p),*) + Copy,
                    for<'a> $ret: ReturnCode,
                {
                    let call = Call::begin(stringify!($name));
                    let parameters = ($(<$p as Arg<$t>>::from_c($p),)*);
                    let inner = recorder().inner.$name.expect("only what exists is wrapped");
                    // SAFETY: the caller has the same contract with the inner function.
                    let code = as_current_call(call, || unsafe { inner($($p),*) });
                    // SAFETY: this shim is installed only by a call that was given an `F`.
                    let observer = unsafe { zst::<F>() };
                    match (code.is_success(), parameters) {
                        (true, ($(Some($p),)*)) => observer(&call, $($p),*),
                        _ if call.name.contains("Synchronize") => {
                            call.at_return("failure", json!({}));
                        }
                        _ => {}
                    }
                    code
                }
                self.0.$name = self.0.$name.and(Some(shim::<F, $($p),*>));
            })*
        }
    };
}
cann_sys::for_each_function!(observers);
