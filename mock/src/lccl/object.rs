//! The memory behind an `LcalCommPtr`.
//!
//! It is laid out as the vendor's `LcalComm` where a caller may look: the call counter has no
//! accessor, so the `lccl` crate finds it by its place.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU32},
    },
};

use cann_sys::LcalCommPtr;
use parking_lot::RwLock;

use super::{LcclCommunicator, init::MAX_RANKS};

/// The size of `CommArgs`, on the host and on the device.
pub(super) const ARGUMENTS_BYTES: usize = 133_048;
/// The offset in `CommArgs` of the call counters for `isEnableAutoMagicNum`: an `i32` for each size
/// of group.
pub(super) const COUNTERS_OFFSET: usize = 132_528;
/// How many destroyed communicators keep their address, so that a stale handle is an error.
const KEPT_AFTER_DESTROY: usize = 64;

#[repr(C)]
pub(super) struct LcalComm {
    rank: u32,
    size: u32,
    local_comm_size: u32,
    local_rank: u32,
    local_size: u32,
    device: u32,
    /// The number of the next call.
    pub(super) counter: AtomicI64,
    is_initialised: u64,
    /// The start of `CommArgs`: rank, local rank, size, local size and flags.
    pub(super) arguments: [AtomicU32; 5],
    /// The address of each rank's staging buffer. The mock gives only the rank's own.
    buffers: [usize; MAX_RANKS as usize],
    other_arguments: [u8; ARGUMENTS_BYTES - size_of::<([u32; 5], [usize; MAX_RANKS as usize])>()],
    /// The address of the device's copy of `CommArgs`, or 0.
    pub(super) device_arguments: usize,
}

impl LcalComm {
    pub(super) fn new(arguments: [u32; 5], [staging, device_arguments]: [usize; 2]) -> Arc<Self> {
        // SAFETY: all its fields are integers. It is too large to build on a C caller's stack.
        let mut shared = unsafe { Arc::<Self>::new_zeroed().assume_init() };
        let object = Arc::get_mut(&mut shared).expect("it is new");
        [
            object.rank,
            object.local_rank,
            object.size,
            object.local_size,
            _,
        ] = arguments;
        object.is_initialised = u64::from(object.size > 0);
        object.counter = AtomicI64::new(1);
        object.arguments = arguments.map(AtomicU32::new);
        object.buffers[object.rank as usize] = staging;
        object.device_arguments = device_arguments;
        shared
    }
}

/// The communicators, by the address of their object.
struct Table {
    live: BTreeMap<usize, Arc<LcclCommunicator>>,
    destroyed: VecDeque<Arc<LcalComm>>,
}

static TABLE: RwLock<Table> = RwLock::new(Table {
    live: BTreeMap::new(),
    destroyed: VecDeque::new(),
});

pub(super) fn insert(communicator: LcclCommunicator) -> LcalCommPtr {
    let handle = Arc::as_ptr(&communicator.object).cast_mut();
    let communicator = Arc::new(communicator);
    TABLE.write().live.insert(handle.addr(), communicator);
    handle.cast()
}

#[inline]
pub(super) fn get(handle: LcalCommPtr) -> Option<Arc<LcclCommunicator>> {
    TABLE.read().live.get(&handle.addr()).cloned()
}

/// Whether it was live.
pub(super) fn remove(handle: LcalCommPtr) -> bool {
    let mut table = TABLE.write();
    let Some(communicator) = table.live.remove(&handle.addr()) else {
        return false;
    };
    table.destroyed.push_front(communicator.object.clone());
    table.destroyed.truncate(KEPT_AFTER_DESTROY);
    true
}
