//! `HcclGroupStart` and `HcclGroupEnd`: a communicator's sends and receives become one batch.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use cann_sys::Api;

use super::{runtime, submit, transfers, unsupported};
use crate::{
    engine::{Action, Comm},
    entry::Bind,
    error::Result,
    stream::Stream,
};

type Deferred = (Arc<Comm>, Arc<Stream>, Action);

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static DEFERRED: RefCell<Vec<Deferred>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn install(api: &mut Api) {
    api.HcclGroupStart(|| {
        DEPTH.set(DEPTH.get() + 1);
        Ok(())
    });
    api.HcclGroupEnd(end);
}

#[inline]
pub(super) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Real HCCL would run it with another operation, root and count.
pub(super) fn refuse_reduce() -> Result {
    match DEPTH.get() {
        0 => Ok(()),
        _ => Err(unsupported(
            "within a group, HCCL loses this call's operation, root and count; call it outside",
        )),
    }
}

/// Defers `action` until `HcclGroupEnd`.
#[inline(never)]
pub(super) fn defer(comm: Arc<Comm>, stream: &Arc<Stream>, action: Action) {
    DEFERRED.with_borrow_mut(|deferred| {
        let batch = deferred
            .iter_mut()
            .find_map(|(other, _, action)| match action {
                Action::Batch(batch) if Arc::ptr_eq(other, &comm) => Some(batch),
                _ => None,
            });
        match (action, batch) {
            (Action::Transfer(transfer), Some(batch)) => batch.push(*transfer),
            (Action::Transfer(transfer), None) => {
                deferred.push((comm, stream.clone(), Action::Batch(vec![*transfer])))
            }
            (action, _) => deferred.push((comm, stream.clone(), action)),
        }
    });
}

fn end() -> Result {
    let depth = DEPTH
        .get()
        .checked_sub(1)
        .ok_or_else(|| unsupported("no group has been started"))?;
    DEPTH.set(depth);
    let mut streams = Vec::new();
    for (comm, stream, action) in if depth == 0 {
        DEFERRED.take()
    } else {
        Vec::new()
    } {
        if let Action::Batch(batch) = &action {
            transfers::require_own_pairs(batch, comm.rank)?;
        }
        submit(comm, &stream, action)?;
        streams.push(stream);
    }
    streams
        .iter()
        .filter(|stream| !stream.is_capturing())
        .try_for_each(|stream| stream.synchronize(None).map_err(runtime))
}
