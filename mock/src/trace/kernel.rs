//! Records kernels, and the ranges that they turn out to use.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    is_on,
    observe::{Call, StreamArg},
};
use crate::stream::{Kernel, KernelAccess, Stream};

/// A call that launches a kernel.
pub(crate) struct KernelCall {
    call: Call,
    stream: StreamArg,
}

/// The launch or the replay that has queued a kernel, and the id of its stream.
#[derive(Clone, Copy)]
pub(crate) struct KernelOrigin(Call, u32);

fn fields(id: Option<u64>, accesses: &[KernelAccess]) -> Value {
    let ranges = |wanted: fn(&KernelAccess) -> bool| -> Value {
        let chosen = accesses.iter().filter(|access| wanted(access));
        chosen.map(|it| json!([it.address, it.bytes])).collect()
    };
    let mut fields = json!({"reads": ranges(|it| it.reads), "writes": ranges(|it| it.writes)});
    if let Some(id) = id {
        fields["kernel"] = id.into();
    }
    fields
}

impl KernelCall {
    /// `None` unless a trace is being recorded.
    pub(crate) fn begin(name: &'static str, stream: &Arc<Stream>) -> Option<Self> {
        is_on().then(|| Self {
            call: Call::begin(name),
            stream: StreamArg::new(stream.clone()),
        })
    }

    pub(crate) fn origin(&self) -> KernelOrigin {
        KernelOrigin(self.call, self.stream.id())
    }

    /// `id` is that of a captured kernel.
    pub(crate) fn end(self, kernel: &Kernel, id: Option<u64>) {
        let mut fields = fields(id, &kernel.accesses);
        fields["detail"] = kernel.name.as_str().into();
        self.call.at_entry("work", self.stream.add_to(fields));
    }
}

impl KernelOrigin {
    /// `None` unless a trace is being recorded.
    pub(crate) fn of_current_call(stream: &Stream) -> Option<Self> {
        is_on().then(|| Self(Call::current(), stream.id))
    }

    /// Records what the kernel has used. The record is dated before the call that queued it, so a
    /// reader who goes by time knows the ranges on meeting that call.
    pub(crate) fn touched(self, id: Option<u64>, accesses: &[KernelAccess]) {
        let mut fields = fields(id, accesses);
        fields["stream"] = self.1.into();
        self.0.just_before().at_entry("touched", fields);
    }
}
