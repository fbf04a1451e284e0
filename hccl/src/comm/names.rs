//! The communicator names that this process has in use, and the order of their inits and destroys.
//!
//! From CANN 8.5, HCCL keeps one dispatcher context for each communicator name in a process, across
//! all devices, with no reference count. An init looks the context up by name, or makes it. A
//! destroy checks whether the name has a context, and if so frees the pointer that it got at its
//! own init. That is a double free if another destroy has freed that pointer, and a later init has
//! given the name a new context. In this file, "context" never means an ACL context.
//!
//! Two rules prevent the crashes:
//!
//! 1. A destroy never runs at the same time as an init of the same name, which may be using the
//!    context. The destroy waits for an init that ends soon. An init that may wait long for its
//!    ranks holds a share of the other groups' communicators of that name, which delays their
//!    destroys without blocking anyone.
//! 2. If a communicator's context was freed and the name has a newer one, we free the newer one
//!    before the destroy, so that HCCL finds none and frees nothing. That does the newer context's
//!    users no more harm than the destroy of any one of them would.
//!
//! The lock on the records is never held during a call of HCCL, or while a communicator is dropped.

use std::{
    ffi::{CStr, CString},
    ptr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use acl::{
    call,
    internal::{CancelToken, CommState, Deadline, prelude::*},
};
use parking_lot::Mutex;

use crate::{Device, Error, ErrorKind, Result};

/// Nothing signals that a communicator has lost an owner, so waits poll.
const PAUSE: Duration = Duration::from_millis(2);
/// How long another thread may take to drop the stream or graph of a dropped `Comm`.
const GRACE: Duration = Duration::from_secs(1);

static RECORDS: Mutex<Records> = Mutex::new(Records(Vec::new()));

/// How a communicator is made. Ranks of one group have equal values.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Source {
    /// The init takes the context only once every rank has called it.
    RootInfo { digest: u64 },
    /// The init takes the context at once, and may then wait for the other ranks.
    RankTable { digest: u64 },
    /// The init waits for no other rank: that of a sub-group or a link.
    Local,
}

/// What an init is about to make.
pub(crate) struct Request {
    /// The communicator's name. If HCCL will choose it, this is a substitute that is equal for two
    /// communicators whenever HCCL's names are.
    pub(crate) name: String,
    pub(crate) source: Source,
    /// Other devices of this process that the group is known to need.
    pub(crate) neighbours: Vec<Device>,
}

impl Request {
    pub(crate) fn new(name: String, source: Source) -> Self {
        Self {
            name,
            source,
            neighbours: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// [`Name::claim`] has not yet let the init start.
    Waiting,
    /// The init may be in HCCL.
    Starting,
    /// The init has succeeded.
    Live,
    /// The destroy may be in HCCL.
    Ending,
}

/// What has become of a communicator's dispatcher context. It only moves to a later variant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DispatcherState {
    Current,
    Freed,
    /// It was freed, and the name may have another.
    Replaced,
}

struct Record {
    id: u64,
    device: Device,
    request: Request,
    stage: Stage,
    context: DispatcherState,
    /// Whether another rank of its group was destroyed. A new init from the same rank table then
    /// starts a new group, and must not take this communicator for a peer.
    is_superseded: bool,
    /// Who keeps the communicator alive. It is `None` during the init, and for a link.
    owners: Option<Owners>,
}

struct Owners {
    /// Dangling once the `Comm` is dropped.
    comm: Weak<()>,
    state: Weak<CommState>,
    /// A share that delays the destroy until another group's init has ended.
    kept: Option<Arc<CommState>>,
}

impl Record {
    fn is_table(&self) -> bool {
        matches!(self.request.source, Source::RankTable { .. })
    }

    fn has_name_of(&self, other: &Self) -> bool {
        self.id != other.id && self.request.name == other.request.name
    }

    fn is_peer_of(&self, other: &Self) -> bool {
        self.request.source == other.request.source && self.has_name_of(other)
    }

    /// Whether HCCL would refuse `next` on this record's device.
    fn excludes(&self, next: &Self) -> bool {
        self.stage != Stage::Waiting
            && (self.has_name_of(next) || self.id != next.id && self.is_table() && next.is_table())
    }

    fn is_ending(&self) -> bool {
        let has_no_owner = |owners: &Owners| owners.state.strong_count() == 0;
        self.stage == Stage::Ending || self.owners.as_ref().is_some_and(has_no_owner)
    }

    /// Whether the user still has its `Comm` or link.
    fn is_in_use(&self) -> bool {
        let has_comm = |owners: &Owners| owners.comm.strong_count() > 0;
        self.stage == Stage::Live && self.owners.as_ref().is_none_or(has_comm)
    }

    /// Whether its `Comm` is dropped, and something else of the user's keeps it alive.
    fn is_held(&self) -> bool {
        let has_other =
            |owners: &Owners| owners.state.strong_count() > usize::from(owners.kept.is_some());
        !self.is_in_use() && self.owners.as_ref().is_some_and(has_other)
    }

    /// Why an init cannot start while this record exists.
    fn obstacle(&self) -> Error {
        let name = &self.request.name;
        let device = self.device.logical_id();
        let from = if self.is_table() {
            " from a rank table"
        } else {
            ""
        };
        let it = format!("the communicator {name:?}{from} on device {device}");
        if self.is_held() {
            let message = format!(
                "{it} was dropped, but a live graph, queued work or a sub-group still holds that \
                 name; drop its graphs, streams and sub-groups first. A first call that timed out \
                 holds it until HCCL_CONNECT_TIMEOUT has passed; a group with another name, made \
                 from root info, need not wait for that"
            );
            let error = Error::new(ErrorKind::Unavailable, message);
            return match CancelToken::current() {
                Some(_) => error.with_hint("one that `spawn` made lasts until the body returns"),
                None => error,
            };
        }
        let message = if self.is_in_use() {
            format!("{it} is still in use, and the new group needs that device; drop it first")
        } else if self.stage == Stage::Starting {
            format!("{it} is still being made; set groups up in the same order on all devices")
        } else if self.stage == Stage::Ending {
            format!("HCCL is still destroying {it}; try again, or use another name")
        } else {
            format!(
                "HCCL cannot destroy {it} while another group of that name waits for its ranks in \
                 this process; let that group form, or give each its own `Config::with_name`"
            )
        };
        Error::new(ErrorKind::Timeout, message)
    }
}

struct Records(Vec<Record>);

impl Records {
    /// Makes a change, and then destroys the communicators that it has stopped keeping alive.
    fn update<R>(change: impl FnOnce(&mut Self) -> R) -> R {
        let mut records = RECORDS.lock();
        let result = change(&mut records);
        let released = records.keep_alive();
        drop(records);
        drop(released);
        result
    }

    fn index(&self, id: u64) -> usize {
        let found = self.0.iter().position(|record| record.id == id);
        found.expect("a name has its record until it is dropped")
    }

    /// The inits that may be using their name's context. One from root info is not, while a rank of
    /// its group still waits here. That rank may be waiting for a destroy, which must be able to
    /// run.
    fn running(&self) -> impl Iterator<Item = &Record> {
        let in_stage = |stage| self.0.iter().filter(move |record| record.stage == stage);
        let waiting = Vec::from_iter(in_stage(Stage::Waiting));
        in_stage(Stage::Starting).filter(move |init| {
            let meets_first = matches!(init.request.source, Source::RootInfo { .. });
            !(meets_first && waiting.iter().any(|rank| rank.is_peer_of(init)))
        })
    }

    /// Takes a share of each communicator that must outlast another group's init, and returns the
    /// shares that are no longer needed.
    #[must_use]
    fn keep_alive(&mut self) -> Vec<Arc<CommState>> {
        let slow = |init: &&Record| init.request.source != Source::Local;
        let mut inits = Vec::from_iter(self.running().filter(slow));
        inits.dedup_by(|a, b| a.is_peer_of(b));
        let must_last = |record: &Record| {
            inits
                .iter()
                .any(|init| init.has_name_of(record) && !init.is_peer_of(record))
        };
        let needed = Vec::from_iter(self.0.iter().map(must_last));
        let mut released = Vec::new();
        for (record, is_needed) in self.0.iter_mut().zip(needed) {
            match &mut record.owners {
                Some(owners) if !is_needed => released.extend(owners.kept.take()),
                Some(owners) if owners.kept.is_none() => owners.kept = owners.state.upgrade(),
                _ => {}
            }
        }
        released
    }

    /// The record of a communicator that must be destroyed before the init at `index` starts.
    fn blocker(&self, index: usize) -> Option<&Record> {
        let next = &self.0[index];
        let rivals = || self.0.iter().filter(|record| record.excludes(next));
        let ending = || rivals().find(|record| record.has_name_of(next) && record.is_ending());
        match rivals().find(|record| record.device == next.device) {
            // The user still has that communicator, so HCCL refuses the init with its own error.
            Some(own) if own.is_in_use() => ending(),
            Some(own) => Some(own),
            // By rule 1, a running init delays the destroys of its name. Its peers in this process
            // cannot start until their old communicators are destroyed, so it waits for those.
            None if next.is_table() => ending().or_else(|| {
                rivals().find(|record| {
                    if record.is_peer_of(next) {
                        record.is_superseded
                    } else {
                        next.request.neighbours.contains(&record.device)
                    }
                })
            }),
            None => ending(),
        }
    }

    /// Moves the record to `Starting`, unless it has a blocker. The caller must drop `released`
    /// outside the lock, since that may destroy communicators.
    fn try_start(&mut self, id: u64, released: &mut Vec<Arc<CommState>>) -> Result<()> {
        let index = self.index(id);
        let device = self.0[index].device;
        let check = |records: &Self| match records.blocker(index) {
            None => Ok(()),
            Some(record) if record.device == device => Err(record.obstacle()),
            // The obstacle is on another rank's device, and that rank may yet drop it. So `retry`
            // waits until the deadline, and not only for `GRACE`.
            Some(record) => Err(record.obstacle().with_kind(ErrorKind::Timeout)),
        };
        check(self)?;
        self.0[index].stage = Stage::Starting;
        released.extend(self.keep_alive());
        // A communicator may have lost its last owner since the first check.
        check(self).inspect_err(|_| self.0[index].stage = Stage::Waiting)
    }
}

/// Repeats `attempt` until it succeeds, the caller's group fails or the time is up. A name that is
/// `Unavailable` is held by the caller's own objects, so that ends the wait after [`GRACE`].
fn retry(timeout: Duration, mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
    let deadline = Deadline::after(timeout);
    let mut grace = None;
    while let Err(error) = attempt() {
        CancelToken::check_current()?;
        let is_held = error.kind() == ErrorKind::Unavailable;
        grace = is_held.then(|| grace.unwrap_or(Deadline::after(GRACE)));
        if !grace.unwrap_or(deadline).min(deadline).pause(PAUSE) {
            return Err(error);
        }
    }
    Ok(())
}

/// Fails if a dropped communicator called `name` is kept alive on one of `devices`.
pub(crate) fn require_released(name: &str, devices: &[Device], timeout: Duration) -> Result<()> {
    let holds = |record: &&Record| {
        record.request.name == name && devices.contains(&record.device) && record.is_held()
    };
    retry(timeout, || {
        let obstacle = RECORDS.lock().0.iter().find(holds).map(Record::obstacle);
        obstacle.map_or(Ok(()), Err)
    })
}

/// One communicator's use of its name, from before its init until after its destroy.
pub(crate) struct Name {
    id: u64,
    device: Device,
    text: String,
}

impl Name {
    /// Waits until the init may start.
    pub(crate) fn claim(device: Device, request: Request, timeout: Duration) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let text = request.name.clone();
        RECORDS.lock().0.push(Record {
            id,
            device,
            request,
            stage: Stage::Waiting,
            context: DispatcherState::Current,
            is_superseded: false,
            owners: None,
        });
        let name = Self { id, device, text };
        retry(timeout, || {
            let mut released = Vec::new();
            Records::update(|records| records.try_start(id, &mut released))
        })?;
        Ok(name)
    }

    /// The name of its [`Request`].
    pub(crate) fn text(&self) -> String {
        self.text.clone()
    }

    /// Gives a closure that ends the init of a `Comm`, and records who owns it.
    pub(super) fn registration(&self) -> impl FnOnce(&Arc<()>, &Arc<CommState>) + use<> {
        let id = self.id;
        move |comm, state| {
            let owners = Owners {
                comm: Arc::downgrade(comm),
                state: Arc::downgrade(state),
                kept: None,
            };
            set_live(id, Some(owners));
        }
    }

    /// Ends the init of a link.
    pub(crate) fn made(self) -> Self {
        set_live(self.id, None);
        self
    }

    /// Runs `destroy` once that is safe. It waits without a deadline, so call it on a detached
    /// thread. `hccl_name` gives the name that HCCL knows, in the rare case that needs it.
    pub(crate) fn destroy(
        self,
        hccl_name: impl FnOnce(&str) -> Result<CString>,
        destroy: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let try_end = |records: &mut Records| {
            let index = records.index(self.id);
            if records
                .running()
                .any(|init| init.has_name_of(&records.0[index]))
            {
                return None;
            }
            let own = &mut records.0[index];
            own.stage = Stage::Ending;
            Some(own.context)
        };
        let context = loop {
            match Records::update(try_end) {
                Some(context) => break context,
                None => thread::sleep(PAUSE),
            }
        };
        if context == DispatcherState::Replaced {
            free_context(self.device, &hccl_name(&self.text)?)?;
        }
        destroy()
    }
}

fn set_live(id: u64, owners: Option<Owners>) {
    Records::update(|records| {
        let index = records.index(id);
        let mut own = records.0.swap_remove(index);
        for other in records.0.iter_mut().filter(|other| other.has_name_of(&own)) {
            if other.context == DispatcherState::Freed {
                other.context = DispatcherState::Replaced;
            }
        }
        own.stage = Stage::Live;
        own.owners = owners;
        records.0.push(own);
    });
}

impl Drop for Name {
    fn drop(&mut self) {
        // The record is dropped outside the lock.
        Records::update(|records| {
            let own = records.0.swap_remove(records.index(self.id));
            let context = match own.stage {
                Stage::Waiting => return own,
                // A failed init may have freed the context, with other inits running beside it.
                Stage::Starting => DispatcherState::Replaced,
                Stage::Live | Stage::Ending => DispatcherState::Freed,
            };
            // By rule 1, an init that runs during a destroy has not taken the context yet. So a
            // destroy affects only live communicators, and a failed init affects all.
            let has_context =
                |other: &Record| other.stage == Stage::Live || own.stage == Stage::Starting;
            for other in &mut records.0 {
                if other.has_name_of(&own) && has_context(other) {
                    other.context = other.context.max(context);
                    other.is_superseded |= own.stage != Stage::Starting && other.is_peer_of(&own);
                }
            }
            own
        });
    }
}

/// Frees the dispatcher context of `name`, if it has one.
fn free_context(device: Device, name: &CStr) -> Result<()> {
    let api = device.api();
    let mut context = ptr::null_mut();
    let Some(find) = api.FindDispatcherByCommId else {
        return Ok(());
    };
    // SAFETY: the name is a C string, and `context` is valid for a write.
    if !unsafe { find(&mut context, name.as_ptr()) } {
        return Ok(());
    }
    // SAFETY: no init of the name is using the context. HCCL makes this call with the same
    // arguments when any of the context's users is destroyed, and ignores one that is already
    // freed.
    unsafe { call!(api, DestroyDispatcherCtx(context, name.as_ptr())) }
}
