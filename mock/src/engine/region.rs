//! The memory that a group's ranks share: a header, each rank's state, the slots for collectives,
//! the channels for sends and receives, and the counters of connects.
//!
//! All of it is valid as zeroes, so nobody has to set it up. Only the pages in use cost memory.

use std::{
    marker::PhantomData,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU32, AtomicU64, Ordering::*},
    },
};

use super::{
    call::{Call, Route},
    connect::{COLLECTIVE_COUNTERS, ConnectCounter, PEER_COUNTERS, SharedOptions},
};
use crate::{
    error::{Fail, Result, cold},
    os,
    os::{Mapping, Notifier, SharedText},
    stream::SharedStall,
};
use cann_sys::HcclResult;

/// Regions start on multiples of this, which every page size divides.
pub(super) const REGION_ALIGN: usize = 64 << 10;
pub(super) const MAX_RANKS: u32 = 1024;
/// A collective's input of at most this many bytes travels in its slot.
pub(super) const SLOT_BYTES: usize = 4096;

#[repr(C, align(128))]
pub(super) struct GroupHeader {
    /// Notified when a collective, or the forming of the group, can make progress.
    pub(super) notifier: Notifier,
    /// 0, then 1 while the first failure is being written, then 2.
    failure_state: AtomicU32,
    code: AtomicI32,
    pub(super) size: AtomicU32,
    pub(super) joined: AtomicU32,
    /// All have joined, and none had failed.
    pub(super) formed: AtomicBool,
    /// How many ranks no longer touch the region.
    pub(super) detached: AtomicU32,
    /// The group failed to form, and a rank wants its name for another attempt.
    pub(super) abandoned: AtomicBool,
    /// The CPUs that any rank may run on.
    pub(super) cpus: [AtomicU64; 16],
    cause: SharedText<4096>,
}

#[repr(C, align(128))]
pub(super) struct RankState {
    /// Notified when one of this rank's sends or receives can make progress.
    pub(super) notifier: Notifier,
    /// A `ProcessId`, or 0 until a process has claimed this rank.
    pub(super) process: AtomicU64,
    pub(super) pid: AtomicU32,
    /// The rank has destroyed its communicator.
    pub(super) left: AtomicBool,
    /// The logical id that the rank joined with, in its own process, and the card behind it.
    pub(super) device: AtomicU32,
    pub(super) card: AtomicU32,
    /// The stall that holds up the rank's current or next operation in this group.
    pub(super) blocked_by: SharedStall,
    /// The latest stall of the stream that the rank last used in this group.
    pub(super) last_stream_stall: SharedStall,
    /// What its peers compare with their own when they connect.
    pub(super) options: SharedOptions,
    /// The rank is reading or writing its peers' buffers.
    pub(super) working: CacheAligned<AtomicBool>,
    /// The last claim of this rank's piece: the collective's number times `MAX_RANKS`, plus the
    /// rank that made the claim.
    pub(super) claimed: CacheAligned<AtomicU64>,
}

#[repr(C, align(64))]
pub(super) struct CacheAligned<T>(pub(super) T);

/// A rank's announcement of a call. A payload follows it, except on a channel's receiving side.
///
/// Posts are double-buffered. Call `n + 2` cannot be posted before every reader has posted `n + 1`,
/// so it overwrites nothing that is still being read.
#[repr(C, align(64))]
pub(super) struct Post {
    /// The number of the call, from 1. It is stored last.
    number: AtomicU64,
    call: [AtomicU64; 2],
    /// Heap offsets of the buffers.
    pub(super) send: AtomicU64,
    pub(super) recv: AtomicU64,
    /// The number of the call, once this rank's share of the copying is done. In a collective,
    /// another rank may do that piece and store this.
    pub(super) done: AtomicU64,
    /// The number that LCCL gives the call.
    pub(super) kernel_number: AtomicI64,
    /// The CPU on which it was posted, if the ranks share CPUs.
    pub(super) cpu: AtomicU32,
}

impl Post {
    #[inline]
    pub(super) fn publish(&self, number: u64, [what, count]: [u64; 2], send: u64, recv: u64) {
        self.call[0].store(what, Relaxed);
        self.call[1].store(count, Relaxed);
        self.send.store(send, Relaxed);
        self.recv.store(recv, Relaxed);
        self.number.store(number, Release);
    }

    #[inline]
    pub(super) fn number(&self) -> u64 {
        self.number.load(Acquire)
    }

    #[inline]
    pub(super) fn packed(&self) -> [u64; 2] {
        [self.call[0].load(Relaxed), self.call[1].load(Relaxed)]
    }

    pub(super) fn call(&self) -> Call {
        Call::unpack(self.packed())
    }
}

/// Each rank's slot for one collective: a post, and its payload.
#[derive(Clone, Copy)]
pub(super) struct Slots<'a> {
    pub(super) number: u64,
    pub(super) size: u32,
    first: *mut u8,
    stride: usize,
    region: PhantomData<&'a Region>,
}

impl<'a> Slots<'a> {
    #[inline]
    fn start(self, rank: u32) -> *mut u8 {
        self.first.wrapping_add(rank as usize * self.stride)
    }

    #[inline]
    pub(super) fn post(self, rank: u32) -> &'a Post {
        assert!(rank < self.size);
        // SAFETY: the region maps an aligned slot for each rank, and a post is atomics.
        unsafe { &*self.start(rank).cast() }
    }

    #[inline]
    pub(super) fn payload(self, rank: u32) -> *mut u8 {
        self.start(rank).wrapping_add(size_of::<Post>())
    }

    /// The first rank, from `from` on, that has not posted yet.
    #[inline]
    pub(super) fn first_absent(self, from: u32) -> Option<u32> {
        (from..self.size).find(|&rank| self.post(rank).number() < self.number)
    }
}

/// Where the parts lie, in bytes, for a group of some size.
#[derive(Clone, Copy)]
struct Layout {
    slots: usize,
    slot: usize,
    channels: usize,
    /// One send post with its payload, and one receive post.
    channel: usize,
    connect_counters: usize,
    counters_per_rank: usize,
    end: usize,
}

impl Layout {
    fn new(size: usize) -> Self {
        let slots = size_of::<GroupHeader>() + size * size_of::<RankState>();
        let slot =
            (size_of::<Post>() + SLOT_BYTES.max(size * size_of::<Route>())).next_multiple_of(128);
        let channels = slots + 2 * size * slot;
        let channel = if size <= 32 { 2048 } else { 0 } + 256;
        let connect_counters = channels + 2 * size * size * channel;
        let counters_per_rank = COLLECTIVE_COUNTERS + PEER_COUNTERS * size;
        let counter_bytes = size * counters_per_rank * size_of::<ConnectCounter>();
        let end = (connect_counters + counter_bytes).next_multiple_of(REGION_ALIGN);
        Self {
            slots,
            slot,
            channels,
            channel,
            connect_counters,
            counters_per_rank,
            end,
        }
    }
}

pub(super) struct Region {
    /// It also holds the regions of sub-groups.
    pub(super) file: Arc<OwnedFd>,
    pub(super) offset: u64,
    pub(super) size: u32,
    layout: Layout,
    mapping: Mapping,
}

impl Region {
    pub(super) fn bytes(size: u32) -> usize {
        Layout::new(size as usize).end
    }

    pub(super) fn map(file: Arc<OwnedFd>, offset: u64, size: u32) -> Result<Self> {
        let layout = Layout::new(size as usize);
        let file_bytes = os::file_bytes(&file)?;
        if offset + layout.end as u64 > file_bytes {
            let message = os::file_too_short(format_args!("a group of {size}"), file_bytes);
            return Err(Fail::hccl(HcclResult::HCCL_E_SYSCALL, message));
        }
        let mapping = Mapping::new(&file, offset, layout.end)?;
        Ok(Self {
            file,
            offset,
            size,
            layout,
            mapping,
        })
    }

    /// # Safety
    /// `T` must consist of atomics, and `offset` must be aligned for it.
    #[inline]
    unsafe fn at<T>(&self, offset: usize) -> &T {
        assert!(offset + size_of::<T>() <= self.layout.end);
        // SAFETY: the range is mapped. By the contract it is aligned, and any bytes are a valid
        // `T`.
        unsafe { &*self.mapping.start().add(offset).cast() }
    }

    #[inline]
    pub(super) fn header(&self) -> &GroupHeader {
        // SAFETY: the header is atomics, and the mapping starts on a page.
        unsafe { self.at(0) }
    }

    #[inline]
    pub(super) fn rank_state(&self, rank: u32) -> &RankState {
        // SAFETY: a state is atomics, and the states are an aligned array after the header.
        unsafe { self.at(size_of::<GroupHeader>() + rank as usize * size_of::<RankState>()) }
    }

    /// Where the ranks post the collective of this number.
    #[inline]
    pub(super) fn slots(&self, number: u64) -> Slots<'_> {
        let Layout { slots, slot, .. } = self.layout;
        let offset = slots + (number % 2) as usize * self.size as usize * slot;
        Slots {
            number,
            size: self.size,
            first: self.mapping.start().wrapping_add(offset),
            stride: slot,
            region: PhantomData,
        }
    }

    /// The sender's and the receiver's post for a message of this number.
    #[inline]
    pub(super) fn channel(&self, from: u32, to: u32, number: u64) -> [&Post; 2] {
        let index = 2 * (from as usize * self.size as usize + to as usize) + (number % 2) as usize;
        let start = self.layout.channels + index * self.layout.channel;
        // SAFETY: a post is atomics, and the layout aligns both posts of every channel.
        unsafe { [self.at(start + 128), self.at(start)] }
    }

    pub(super) fn connect_counter(&self, rank: u32, counter: usize) -> &ConnectCounter {
        let index = rank as usize * self.layout.counters_per_rank + counter;
        // SAFETY: a counter is atomics, and the counters are an aligned array after the channels.
        unsafe { self.at(self.layout.connect_counters + index * size_of::<ConnectCounter>()) }
    }

    /// A message of at most this many bytes travels in its channel.
    #[inline]
    pub(super) fn channel_bytes(&self) -> usize {
        self.layout.channel - 128 - size_of::<Post>()
    }

    /// The payload of a sender's post.
    #[inline]
    pub(super) fn payload(&self, post: &Post) -> *mut u8 {
        self.mapping
            .start()
            .with_addr(std::ptr::from_ref(post).addr() + size_of::<Post>())
    }

    /// Fails if the group has failed.
    #[inline]
    pub(super) fn check(&self) -> Result {
        let header = self.header();
        match header.failure_state.load(SeqCst) {
            2 => Err(cold(|| {
                Fail::new(header.code.load(Relaxed), header.cause.get())
            })),
            _ => Ok(()),
        }
    }

    /// Fails the group permanently, and wakes its ranks. Returns the first cause, which may be
    /// `cause`.
    #[cold]
    pub(super) fn fail(&self, cause: Fail) -> Fail {
        let header = self.header();
        if header
            .failure_state
            .compare_exchange(0, 1, SeqCst, SeqCst)
            .is_err()
        {
            // The writer may have died, so the wait for it is bounded.
            let start = std::time::Instant::now();
            while self.check().is_ok() && start.elapsed().as_millis() < 500 {
                std::thread::yield_now();
            }
        }
        if self.check().is_ok() {
            header.code.store(cause.code(), Relaxed);
            header.cause.set(cause.message());
            header.failure_state.store(2, SeqCst);
            header.notifier.notify();
            (0..self.size).for_each(|rank| self.rank_state(rank).notifier.notify());
        }
        self.check().err().unwrap_or(cause)
    }
}
