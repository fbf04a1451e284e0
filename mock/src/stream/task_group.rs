//! Groups of captured kernels, and updates that replace them.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{Job, Kernel, Launch, Stream, Task, capture::not_capturing, kernel::Slot};
use crate::{
    error::{Fail, Result},
    handle::Handles,
    memory::Span,
    platform::Chip,
    settings::settings,
};

static GROUPS: Handles<Group> = Handles::new(6);

struct Group {
    slots: Vec<Arc<Slot>>,
    is_updating: AtomicBool,
}

/// A capture's groups.
#[derive(Default)]
pub(super) struct Groups {
    /// The id of the stream that has one open, and its kernels so far.
    open: Option<(u32, Vec<Arc<Slot>>)>,
    /// The first refusal of a task while one was open. No group can end well after it.
    failure: Option<Fail>,
    handles: Vec<usize>,
}

fn wrong_state(message: &str) -> Fail {
    Fail::new(ACL_ERROR_STREAM_TASK_GROUP_STATUS, message)
}

fn not_a_kernel() -> Fail {
    let message = "a task group and its updates hold only kernels";
    Fail::new(ACL_ERROR_RT_TASK_TYPE_NOT_SUPPORT, message)
}

impl Groups {
    /// Notes a task that `stream` captures. `None` is an event's recording or a wait for one.
    pub(super) fn add(&mut self, stream: &Stream, task: Option<&Task>) -> Result {
        let Some((owner, slots)) = &mut self.open else {
            return Ok(());
        };
        let failure = match task.and_then(Task::job::<Launch>) {
            _ if *owner != stream.id => Fail::new(
                ACL_ERROR_STREAM_TASK_GROUP_INTR,
                "another stream of the capture has a task group open",
            ),
            Some(launch) => {
                slots.push(launch.slot.clone());
                return Ok(());
            }
            None => not_a_kernel(),
        };
        self.failure.get_or_insert(failure.clone());
        Err(failure)
    }

    pub(super) fn require_closed(&self) -> Result {
        match self.open {
            None => Ok(()),
            Some(_) => Err(wrong_state("a task group is still open")),
        }
    }

    fn end(&mut self, stream: &Stream) -> Result<aclrtTaskGrp> {
        let open = self.open.take_if(|(owner, _)| *owner == stream.id);
        let (_, slots) = open.ok_or_else(no_group)?;
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let handle = GROUPS.insert(Arc::new(Group {
            slots,
            is_updating: AtomicBool::new(false),
        }));
        let exhausted = || Fail::new(ACL_ERROR_RT_MEMORY_ALLOCATION, "too many task groups");
        let handle = handle.ok_or_else(exhausted)?;
        self.handles.push(handle.addr());
        Ok(handle)
    }
}

fn no_group() -> Fail {
    wrong_state("the stream has no task group open")
}

impl Drop for Groups {
    fn drop(&mut self) {
        for &handle in &self.handles {
            GROUPS.remove(std::ptr::without_provenance_mut(handle));
        }
    }
}

/// The update that a stream is in.
#[derive(Default)]
pub(super) struct Updates {
    is_open: AtomicBool,
    open: Mutex<Option<Update>>,
}

struct Update {
    group: Arc<Group>,
    rewritten: usize,
}

impl Drop for Update {
    fn drop(&mut self) {
        self.group.is_updating.store(false, SeqCst);
    }
}

/// Puts a new kernel in a graph. As on the device, that happens in stream order.
struct Rewrite(Arc<Slot>, Arc<Kernel>);

impl Job for Rewrite {
    fn name(&self) -> String {
        format!("an update of the kernel {:?}", self.1.name)
    }

    fn spans(&self) -> &[Span] {
        &[]
    }

    /// It releases the old kernel's data, which runs the user's code.
    fn may_block(&self) -> bool {
        self.1.may_block
    }

    fn run(&self) -> Result {
        let old = std::mem::replace(&mut *self.0.kernel.lock(), self.1.clone());
        drop(old);
        Ok(())
    }
}

impl Updates {
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    pub(super) fn admit(&self, task: &Task) -> Result {
        if self.is_open() && task.job::<Rewrite>().is_none() {
            return Err(not_a_kernel());
        }
        Ok(())
    }

    /// During an update, the task that puts `kernel` in the group's next place.
    pub(super) fn rewrite_next(&self, kernel: &Arc<Kernel>) -> Result<Option<Task>> {
        let mut open = self.open.lock();
        let Some(Update { group, rewritten }) = &mut *open else {
            return Ok(None);
        };
        let mismatch = |message| Fail::new(ACL_ERROR_RT_INTERNAL_ERROR, message);
        let Some(slot) = group.slots.get(*rewritten) else {
            let message = format!("the update has more kernels than the group's {rewritten}");
            return Err(mismatch(message));
        };
        let old = slot.kernel.lock().name.clone();
        if old != kernel.name {
            let new = &kernel.name;
            return Err(mismatch(format!(
                "the group holds {old:?}, and the update needs other kernels: {new:?}"
            )));
        }
        *rewritten += 1;
        let rewrite = Rewrite(slot.clone(), kernel.clone());
        Ok(Some(Task::Job(Arc::new(rewrite))))
    }
}

impl Stream {
    pub(crate) fn begin_group(&self) -> Result {
        if settings().chip == Chip::A1 {
            let message = "this chip cannot update graphs";
            return Err(Fail::new(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, message));
        }
        if self.updates.is_open.load(SeqCst) {
            return Err(wrong_state("the stream is updating a task group"));
        }
        let capture = self.capture();
        let capture = capture.ok_or_else(|| not_capturing(self))?;
        capture.with_groups(|groups| {
            groups.require_closed()?;
            groups.open = Some((self.id, Vec::new()));
            Ok(())
        })
    }

    pub(crate) fn end_group(&self) -> Result<aclrtTaskGrp> {
        let capture = self.capture().ok_or_else(no_group)?;
        capture.with_groups(|groups| groups.end(self))
    }

    pub(crate) fn begin_update(&self, handle: aclrtTaskGrp) -> Result {
        self.refuse_if_capturing("given an update")?;
        let group = GROUPS.get(handle).ok_or_else(|| {
            Fail::invalid(format!(
                "{handle:p} is no task group, or its graph was destroyed"
            ))
        })?;
        let mut open = self.updates.open.lock();
        if open.is_some() || group.is_updating.swap(true, SeqCst) {
            return Err(wrong_state(
                "the stream or the group is already in an update",
            ));
        }
        *open = Some(Update {
            group,
            rewritten: 0,
        });
        self.updates.is_open.store(true, SeqCst);
        Ok(())
    }

    pub(crate) fn end_update(&self) -> Result {
        let update = self.updates.open.lock().take();
        let update = update.ok_or_else(|| wrong_state("the stream is in no update"))?;
        self.updates.is_open.store(false, SeqCst);
        let Update { group, rewritten } = &update;
        let total = group.slots.len();
        if *rewritten == total {
            return Ok(());
        }
        let message = format!("the update has {rewritten} of the group's {total} kernels");
        Err(Fail::new(ACL_ERROR_RT_INTERNAL_ERROR, message))
    }
}
