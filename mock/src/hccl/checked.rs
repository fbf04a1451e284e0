//! The collectives whose arguments this thread has checked lately, each with its plan.
//!
//! A model repeats a few calls. The checks of a call's numbers and buffers give the same answer for
//! as long as its communicator lives and no memory is freed. All other checks run at every call.

use std::{
    cell::RefCell,
    ffi::c_void,
    sync::{Arc, Weak},
};

use cann_sys::HcclComm;

use super::COMMUNICATORS;
use crate::engine::{Call, Comm, Plan};

const REMEMBERED: usize = 256;

/// All of a call's arguments but its stream.
#[derive(PartialEq, Eq)]
pub(super) struct Arguments {
    call: Call,
    send: *const c_void,
    recv: *const c_void,
    comm: HcclComm,
}

impl Arguments {
    #[inline]
    pub(super) fn new(
        call: &Call,
        send: *const c_void,
        recv: *const c_void,
        comm: HcclComm,
    ) -> Self {
        Self {
            call: *call,
            send,
            recv,
            comm,
        }
    }

    #[inline]
    fn index(&self) -> usize {
        let Call { kind, count, .. } = self.call;
        let mixed = (self.send.addr() ^ self.comm.addr())
            ^ self.recv.addr().rotate_left(17)
            ^ (count as usize).rotate_left(34)
            ^ (kind as usize) << 28;
        mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - REMEMBERED.ilog2())
    }
}

struct Checked {
    arguments: Arguments,
    /// It must not keep a destroyed communicator's memory.
    comm: Weak<Comm>,
    plan: Arc<Plan>,
}

thread_local! {
    static RECENT: RefCell<Vec<Option<Checked>>> = const { RefCell::new(Vec::new()) };
}

#[inline(always)]
pub(super) fn find(arguments: &Arguments) -> Option<(Arc<Comm>, Arc<Plan>)> {
    let find = |recent: &RefCell<Vec<Option<Checked>>>| {
        let recent = recent.borrow();
        let checked = recent.get(arguments.index())?.as_ref()?;
        let holds = checked.arguments == *arguments
            && checked.plan.is_surely_live()
            && COMMUNICATORS.contains(arguments.comm);
        if !holds {
            return None;
        }
        Some((checked.comm.upgrade()?, checked.plan.clone()))
    };
    RECENT.try_with(find).ok()?
}

pub(super) fn remember(arguments: Arguments, comm: &Arc<Comm>, plan: Arc<Plan>) {
    let _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        recent.resize_with(REMEMBERED, || None);
        let index = arguments.index();
        recent[index] = Some(Checked {
            arguments,
            comm: Arc::downgrade(comm),
            plan,
        });
    });
}
