//! Kernels: the user's stand-ins, and the mock's own operators.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{Job, Stream, Task};
use crate::{
    error::Result,
    memory::Span,
    trace::{KernelCall, KernelOrigin},
};

/// A range of addresses, and how a kernel uses it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KernelAccess {
    pub(crate) reads: bool,
    pub(crate) writes: bool,
    pub(crate) address: usize,
    pub(crate) bytes: usize,
}

/// What a kernel does.
pub(crate) trait Body: Send + Sync {
    /// Runs while the kernel's spans are mapped. If it has used other ranges than it declared, it
    /// replaces those in `accesses`.
    fn run(&self, kernel: &Kernel, accesses: &mut Vec<KernelAccess>) -> Result;
}

pub(crate) struct Kernel {
    /// An update may replace a kernel only by one of the same name.
    pub(crate) name: String,
    pub(crate) spans: Vec<Span>,
    /// The parts of `spans` that it declares.
    pub(crate) accesses: Vec<KernelAccess>,
    /// Whether it runs the user's code.
    pub(crate) may_block: bool,
    pub(crate) body: Box<dyn Body>,
}

/// The place of a kernel in a stream or a graph. An update puts another kernel there.
pub(super) struct Slot {
    /// Its number in traces, if it was captured.
    id: Option<u64>,
    /// What the trace says of it.
    declared: Vec<KernelAccess>,
    pub(super) kernel: Mutex<Arc<Kernel>>,
}

/// One run of a slot's kernel.
pub(crate) struct Launch {
    pub(super) slot: Arc<Slot>,
    origin: Option<KernelOrigin>,
}

impl Kernel {
    /// Queues it, captures it, or makes it the next kernel of the group that `stream` is updating.
    pub(crate) fn launch(self, call: &'static str, stream: &Arc<Stream>) -> Result {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let kernel = Arc::new(self);
        if let Some(update) = stream.updates.rewrite_next(&kernel)? {
            return stream.submit(update);
        }
        let traced = KernelCall::begin(call, stream);
        let id = stream.capture().map(|_| LAST_ID.fetch_add(1, Relaxed) + 1);
        let slot = Arc::new(Slot {
            id,
            declared: kernel.accesses.clone(),
            kernel: Mutex::new(kernel.clone()),
        });
        let origin = traced.as_ref().map(KernelCall::origin);
        stream.submit(Task::Job(Arc::new(Launch { slot, origin })))?;
        if let Some(traced) = traced {
            traced.end(&kernel, id);
        }
        Ok(())
    }
}

impl Launch {
    /// The task for a replay on `stream`, if a trace must tell it from other replays.
    pub(super) fn traced_again(&self, stream: &Stream) -> Option<Task> {
        Some(Task::Job(Arc::new(Self {
            origin: Some(KernelOrigin::of_current_call(stream)?),
            slot: self.slot.clone(),
        })))
    }
}

impl Job for Launch {
    fn name(&self) -> String {
        format!("the kernel {:?}", self.slot.kernel.lock().name)
    }

    /// An update may change them, so `run` checks them.
    fn spans(&self) -> &[Span] {
        &[]
    }

    fn may_block(&self) -> bool {
        self.slot.kernel.lock().may_block
    }

    fn run(&self) -> Result {
        let kernel = self.slot.kernel.lock().clone();
        let guards = kernel.spans.iter().map(Span::reuse_guard);
        let _guards = guards.collect::<Result<Vec<_>>>()?;
        let mut accesses = kernel.accesses.clone();
        let outcome = kernel.body.run(&kernel, &mut accesses);
        if let Some(origin) = self.origin.filter(|_| accesses != self.slot.declared) {
            origin.touched(self.slot.id, &accesses);
        }
        outcome
    }
}
