//! Puts an observer in front of a C function.
//!
//! `observers.aclrtFree(|call, address: Address| ...)` runs the closure after each call that
//! succeeds. Its parameters are made before the call, while the handles are still valid.

use std::{cell::Cell, ffi::*, sync::Arc};

use cann_sys::*;
use serde_json::{Value, json};

use super::{RECORDER, Recorder, file::now};
use crate::{
    context::Context,
    entry::{Arg, zst},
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

/// A stream, and how many tasks it had been given before the call.
#[derive(Clone)]
pub(super) struct Queue(Arc<Stream>, u64);

impl Arg<aclrtStream> for Queue {
    fn from_c(raw: aclrtStream) -> Option<Self> {
        Stream::get(raw).ok().map(Self::new)
    }
}

impl Queue {
    pub(super) fn new(stream: Arc<Stream>) -> Self {
        let issued = stream.issued();
        Self(stream, issued)
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.0.capture().is_some()
    }

    pub(super) fn id(&self) -> u32 {
        self.0.id
    }

    /// `fields`, and those that say which stream and which of its tasks are meant.
    pub(super) fn with(&self, mut fields: Value) -> Value {
        (fields["stream"], fields["device"]) = (self.0.id.into(), self.0.device().into());
        if self.0.issued() > self.1 {
            fields["task"] = self.0.issued().into();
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

    fn write(&self, mut record: Value, kind: &str, fields: Value) {
        // The failure of a task is recorded where the task runs, whoever asked.
        let is_answer = kind == "sync" || (kind == "failure" && self.name != "task");
        if is_answer && super::MUTED.get() {
            return;
        }
        record["thread"] = crate::caller::thread_id().into();
        if let Ok(context) = Context::selected() {
            record["device"] = context.device.into();
        }
        record["call"] = self.name.into();
        record["kind"] = kind.into();
        if let (Some(record), Value::Object(fields)) = (record.as_object_mut(), fields) {
            record.extend(fields);
        }
        recorder().folder.write(&record);
    }

    /// Records what may take effect at once, so that it precedes all that it can cause.
    pub(super) fn at_entry(&self, kind: &str, fields: Value) {
        self.write(json!({"t": self.entered}), kind, fields);
    }

    /// Records what holds only now, so that it follows all that has caused it.
    pub(super) fn at_return(&self, kind: &str, fields: Value) {
        self.write(json!({"t": now(), "since": self.entered}), kind, fields);
    }
}

/// A C result that is a code.
pub(super) trait Outcome: Copy {
    fn is_success(self) -> bool;
}

impl Outcome for i32 {
    fn is_success(self) -> bool {
        self == 0
    }
}

impl Outcome for HcclResult {
    fn is_success(self) -> bool {
        self == Self::HCCL_SUCCESS
    }
}

pub(super) struct Observers<'a>(&'a mut Api);

/// Runs `body` as the thread's current call.
fn within<R>(call: Call, body: impl FnOnce() -> R) -> R {
    let outer = CURRENT.replace(Some(call));
    let result = body();
    CURRENT.set(outer);
    result
}

macro_rules! observers {
    ($([$library:ident] $name:ident = $symbol:literal ($($p:ident: $t:ty),*) -> $ret:ty;)*) => {
        #[allow(non_snake_case, non_camel_case_types, dead_code)]
        impl<'t> Observers<'t> {
            /// Has each function of HCCL and LCCL leave its name for the engine's reports.
            pub(super) fn new(api: &'t mut Api) -> Self {
                $(if matches!(Library::$library, Library::Hccl | Library::Hcomm | Library::Lcal) {
                    unsafe extern "C" fn shim($($p: $t),*) -> $ret {
                        let inner = recorder().inner.$name.expect("only what exists is wrapped");
                        // SAFETY: the caller has the same contract with the inner function.
                        within(Call::begin(stringify!($name)), || unsafe { inner($($p),*) })
                    }
                    api.$name = api.$name.and(Some(shim));
                })*
                Self(api)
            }

            $(pub(super) fn $name<F, $($p: Arg<$t>),*>(&mut self, _: F)
            where
                F: Fn(&Call, $($p),*) + Copy,
                for<'a> $ret: Outcome,
            {
                unsafe extern "C" fn shim<F, $($p: Arg<$t>),*>($($p: $t),*) -> $ret
                where
                    F: Fn(&Call, $($p),*) + Copy,
                    for<'a> $ret: Outcome,
                {
                    let call = Call::begin(stringify!($name));
                    let parameters = ($(<$p as Arg<$t>>::from_c($p),)*);
                    let inner = recorder().inner.$name.expect("only what exists is wrapped");
                    // SAFETY: the caller has the same contract with the inner function.
                    let code = within(call, || unsafe { inner($($p),*) });
                    // SAFETY: this shim is installed only by a call that was given an `F`.
                    let observer = unsafe { zst::<F>() };
                    match (code.is_success(), parameters) {
                        (true, ($(Some($p),)*)) => observer(&call, $($p),*),
                        _ if call.name.contains("Synchronize") => call.at_return("failure", json!({})),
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
