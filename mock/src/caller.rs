//! The thread for which a C call is made: the calling thread, or one that it acts for.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use cann_sys::Api;
use parking_lot::Mutex;

use crate::{
    engine::PendingConnects,
    entry::{Bind, Out},
    error::Fail,
    faults::{self, Faults},
};

/// By the kernel's thread id.
static CALLERS: Mutex<BTreeMap<u64, Weak<Caller>>> = Mutex::new(BTreeMap::new());

thread_local! {
    static OWN: Arc<Caller> = Arc::default();
    static ACTS_FOR: RefCell<Option<(u64, Arc<Caller>)>> = const { RefCell::new(None) };
}

#[derive(Default)]
struct Caller {
    /// Those that the thread had when it last asked for its number.
    faults: Mutex<Option<Arc<Faults>>>,
    connects: Arc<PendingConnects>,
}

pub(crate) fn install(api: &mut Api) {
    api.hcclMockGetCaller(|number: Out<u64>| {
        let caller = current();
        *caller.faults.lock() = faults::current();
        let mut callers = CALLERS.lock();
        callers.retain(|_, caller| caller.strong_count() > 0);
        callers.insert(thread_id(), Arc::downgrade(&caller));
        number.put(thread_id())
    });
    api.hcclMockActFor(|number: u64| {
        let caller = CALLERS.lock().get(&number).and_then(Weak::upgrade);
        if caller.is_none() && number != 0 {
            return Err(Fail::invalid(format!(
                "{number} did not come from hcclMockGetCaller, or its thread has ended"
            )));
        }
        faults::set_for_thread(caller.as_ref().and_then(|it| it.faults.lock().clone()));
        ACTS_FOR.set(caller.map(|caller| (number, caller)));
        Ok(())
    });
}

fn acts_for() -> Option<(u64, Arc<Caller>)> {
    ACTS_FOR.try_with(|it| it.borrow().clone()).ok()?
}

fn current() -> Arc<Caller> {
    match acts_for() {
        Some((_, caller)) => caller,
        None => OWN.try_with(Arc::clone).unwrap_or_default(),
    }
}

/// The kernel's id of the thread for which the call is made.
pub(crate) fn thread_id() -> u64 {
    let own = || rustix::thread::gettid().as_raw_nonzero().get() as u64;
    acts_for().map_or_else(own, |(id, _)| id)
}

/// That thread's first calls that have not yet connected.
pub(crate) fn pending_connects() -> Arc<PendingConnects> {
    current().connects.clone()
}
