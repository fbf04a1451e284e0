//! HCCL's dispatcher contexts: one for each communicator name in a process, with no reference
//! count.
//!
//! An init takes the context of its name, or makes one. A destroy that finds any context under the
//! name removes that entry and frees the communicator's own. So the first destroy frees it for all,
//! which is harmless until an init makes another: the next old communicator then frees the old one
//! again. CANN 8.5 introduced these contexts, and Ascend 950 has none.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_void},
    ptr,
};

use cann_sys::{Api, HcclComm, HcclResult};
use parking_lot::Mutex;

use crate::{
    engine::Comm,
    entry::{Bind, In},
    error::{Fail, Result},
    platform::{Chip, Release},
    settings::settings,
};

static TABLE: Mutex<DispatcherTable> = Mutex::new(DispatcherTable {
    by_name: BTreeMap::new(),
    users: BTreeMap::new(),
    made: 0,
});

/// Contexts are numbered from 1.
struct DispatcherTable {
    by_name: BTreeMap<String, usize>,
    /// By the communicator's handle.
    users: BTreeMap<usize, DispatcherUser>,
    made: usize,
}

struct DispatcherUser {
    name: String,
    context: usize,
    /// The group's id, if it formed from root info.
    group: Option<u64>,
}

impl DispatcherTable {
    fn free(&mut self, name: &str, context: usize) -> Result {
        match self.by_name.get(name) {
            Some(&current) if current != context => Err(Fail::hccl(
                HcclResult::HCCL_E_INTERNAL,
                format!(
                    "HCCL would crash with a double free: this process destroyed a communicator \
                     named {name:?}, which freed what all of that name share, and has made another \
                     since; destroy all of a name before making the next"
                ),
            )),
            _ => {
                self.by_name.remove(name);
                Ok(())
            }
        }
    }
}

/// The context that an init has taken. If the init fails, a new one is freed.
pub(crate) struct DispatcherContext {
    user: Option<DispatcherUser>,
    is_new: bool,
}

impl DispatcherContext {
    pub(crate) fn new(name: &str) -> Self {
        Self::in_group(name, None)
    }

    /// An init from root info takes its context once all ranks have met. Those of one process do so
    /// at the same moment here, so that no test depends on which thread wakes first.
    pub(super) fn after_rendezvous(comm: &Comm) -> Self {
        Self::in_group(&comm.options.name, Some(comm.id))
    }

    fn in_group(name: &str, group: Option<u64>) -> Self {
        if settings().release < Release::V8_5 || settings().chip == Chip::A950 {
            return Self {
                user: None,
                is_new: false,
            };
        }
        let mut table = TABLE.lock();
        let is_peer =
            |user: &&DispatcherUser| group.is_some() && user.group == group && user.name == name;
        let of_peer = table.users.values().find(is_peer).map(|user| user.context);
        let known = of_peer.or(table.by_name.get(name).copied());
        let context = known.unwrap_or(table.made + 1);
        if known.is_none() {
            table.made = context;
            table.by_name.insert(name.into(), context);
        }
        Self {
            user: Some(DispatcherUser {
                name: name.into(),
                context,
                group,
            }),
            is_new: known.is_none(),
        }
    }

    /// Hands it to the communicator that the init has made.
    pub(crate) fn give_to(mut self, handle: HcclComm) -> HcclComm {
        if let Some(user) = self.user.take() {
            TABLE.lock().users.insert(handle.addr(), user);
        }
        handle
    }
}

impl Drop for DispatcherContext {
    fn drop(&mut self) {
        if let Some(user) = self.user.take_if(|_| self.is_new) {
            // The init reports its own failure.
            let _ = TABLE.lock().free(&user.name, user.context);
        }
    }
}

/// The last step of destroying the communicator behind `handle`.
pub(super) fn release(handle: HcclComm) -> Result {
    let mut table = TABLE.lock();
    let user = table.users.remove(&handle.addr());
    user.map_or(Ok(()), |user| table.free(&user.name, user.context))
}

pub(super) fn install(api: &mut Api) {
    api.FindDispatcherByCommId = Some(find);
    api.DestroyDispatcherCtx(|context: In<c_void>, name: In<c_char>| {
        TABLE.lock().free(&name.text(), context.as_ptr().addr())
    });
}

unsafe extern "C" fn find(context: *mut *mut c_void, name: *const c_char) -> bool {
    if name.is_null() {
        return false;
    }
    // SAFETY: the C caller passed a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let found = TABLE.lock().by_name.get(&*name).copied();
    // SAFETY: the C caller passed this as an output. HCCL does not check it either.
    unsafe { context.write(ptr::without_provenance_mut(found.unwrap_or(0))) };
    found.is_some()
}
