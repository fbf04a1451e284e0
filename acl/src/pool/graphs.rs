//! The memory that captures allocate. A graph uses the same addresses at each replay, so nothing
//! but other graphs can have them while it lives.

use std::{
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::{Timeline, TimelineGuard, arena::Arena, blocks::Segment, timeline::LastUse};
use crate::{
    CaptureId, Device, Error, Event, Result, Stream,
    hccl_threads::lock,
    internal::prelude::*,
    memory::{Allocation, Kind},
    stream::{Core, KeepAlive, LockedQueue},
};

/// Memory that several graphs share, such as one model's graphs for each batch size.
///
/// What [`Stream::alloc`] gives during one [`Stream::capture_in`], and is dropped, serves the later
/// captures too. So the graphs' replays run one after another, on whichever streams. The memory is
/// freed with the last of the pool's handles, graphs and buffers.
///
/// **A buffer from such a capture keeps its values only until another graph of the pool is
/// replayed.** A call that is given one which may have been overwritten fails.
///
/// ```
/// # let stream = acl::Device::new(0)?.new_stream()?;
/// let pool = acl::GraphPool::new(stream.device());
/// let mut graphs = Vec::new();
/// for batch in [8, 4, 2] {
///     graphs.push(stream.capture_in(&pool, |stream| {
///         stream.fill_bytes(&mut stream.alloc::<f32>(batch << 20)?, 0)
///     })?);
/// }
/// assert!(pool.reserved() < 36 << 20);
/// # Ok::<(), acl::Error>(())
/// ```
#[derive(Clone)]
pub struct GraphPool(Arc<Shared>);

struct Shared {
    device: Device,
    arena: Arc<Arena>,
    is_capturing: AtomicBool,
    /// How many captures and graphs use it. It is held while the pool is trimmed.
    users: Mutex<usize>,
    /// The last replay on each stream, held while one is queued. The very last would not do: if it
    /// is aborted, those that it waited for may still run.
    last_replays: Mutex<Vec<LastUse>>,
    /// Each capture's [`CaptureMemory::is_overwritten`], the earliest first.
    captures: Mutex<Vec<Weak<AtomicBool>>>,
}

impl GraphPool {
    /// An empty pool for graphs of `device`.
    pub fn new(device: Device) -> Self {
        let shared = Arc::new(Shared {
            device,
            arena: Arc::default(),
            is_capturing: AtomicBool::new(false),
            users: Mutex::new(0),
            last_replays: Mutex::default(),
            captures: Mutex::default(),
        });
        let mut pools = device.0.pool.graph_pools.0.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&shared));
        Self(shared)
    }

    /// The device that the memory is on.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The bytes that it has taken from the device.
    pub fn reserved(&self) -> usize {
        self.0.arena.stats().reserved
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool")
            .field("device", &self.device())
            .field("reserved", &self.reserved())
            .finish_non_exhaustive()
    }
}

/// The graph pools of one device.
#[derive(Default)]
pub(super) struct GraphPools(Mutex<Vec<Weak<Shared>>>);

impl GraphPools {
    /// Frees what is cached in the pools that have no graph left, and gives its size.
    pub(super) fn trim(&self) -> usize {
        let pools: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        let trim = |pool: &Arc<Shared>| {
            let users = pool.users.lock();
            if *users == 0 { pool.arena.trim() } else { 0 }
        };
        pools.iter().map(trim).sum()
    }
}

/// One capture's share in a pool. The graph keeps it.
pub(crate) struct CaptureMemory {
    pool: GraphPool,
    /// Whether another library began the capture, and so replays the graph.
    pub(super) is_foreign: bool,
    has_allocated: AtomicBool,
    /// Whether a graph that was captured earlier has been replayed since this one was.
    is_overwritten: Arc<AtomicBool>,
    /// `None` once the capture has ended.
    open: Mutex<Option<OpenCapture>>,
}

#[derive(Default)]
struct OpenCapture {
    /// One for each stream that has allocated.
    timelines: Vec<TimelineGuard>,
    /// By the addresses of two streams: the last epoch of the second that the first has waited for.
    waits: FxHashMap<[usize; 2], u64>,
    /// A captured stream records no event, so this one tells when its cached memory can be freed.
    earlier_work: Option<Event>,
}

fn addresses(consumer: &Arc<Core>, producer: &Arc<Core>) -> [usize; 2] {
    [consumer, producer].map(|stream| Arc::as_ptr(stream).addr())
}

impl CaptureMemory {
    /// For a capture of ours on `device`.
    pub(crate) fn begin(pool: &GraphPool, device: Device) -> Result<Arc<Self>> {
        let problem = if pool.device() != device {
            let owner = pool.device().logical_id();
            format!("the graph pool is of device {owner}; make one for the stream's device")
        } else if pool.0.is_capturing.swap(true, Relaxed) {
            "another capture is using this graph pool; capture its graphs one at a time".into()
        } else {
            return Ok(Self::new(pool.clone(), false));
        };
        Err(device.tag_error(Error::invalid(problem).in_call("capture_in")))
    }

    pub(crate) fn foreign(device: Device) -> Arc<Self> {
        Self::new(GraphPool::new(device), true)
    }

    fn new(pool: GraphPool, is_foreign: bool) -> Arc<Self> {
        let is_overwritten = Arc::new(AtomicBool::new(true));
        let mut captures = pool.0.captures.lock();
        captures.retain(|capture| capture.strong_count() > 0);
        captures.push(Arc::downgrade(&is_overwritten));
        drop(captures);
        *pool.0.users.lock() += 1;
        Arc::new(Self {
            pool,
            is_foreign,
            has_allocated: AtomicBool::new(false),
            is_overwritten,
            open: Mutex::new(Some(OpenCapture::default())),
        })
    }

    /// Lets later captures have the blocks that this one has dropped.
    pub(crate) fn end(&self) {
        let open = self.open.lock().take();
        if open.is_some() {
            self.pool.0.is_capturing.store(false, Relaxed);
        }
    }

    pub(super) fn allocate(
        &self,
        stream: &Arc<Core>,
        capture: CaptureId,
        bytes: usize,
    ) -> Result<Arc<Allocation>> {
        let timeline = self.timeline_of(stream, capture)?;
        self.has_allocated.store(true, Relaxed);
        let is_overwritten = |segment: &Segment| {
            // The timelines of earlier captures have ended.
            let is_older = segment.origin.has_released(u64::MAX);
            is_older.then(|| self.is_overwritten.clone())
        };
        let arena = &self.pool.0.arena;
        arena.allocate(stream.device, &timeline, bytes, is_overwritten)
    }

    fn timeline_of(&self, stream: &Arc<Core>, capture: CaptureId) -> Result<Arc<Timeline>> {
        let mut open = self.open.lock();
        let Some(OpenCapture { timelines, .. }) = &mut *open else {
            return Err(Error::invalid(
                "the stream's capture ended during the call; end it after all threads have made \
                 theirs",
            ));
        };
        let mut known = timelines.iter().map(TimelineGuard::timeline);
        if let Some(timeline) = known.find(|timeline| timeline.is_of(stream)) {
            return Ok(timeline.clone());
        }
        let guard = TimelineGuard::new(Arc::downgrade(stream), Some(capture));
        let timeline = guard.timeline().clone();
        timelines.push(guard);
        Ok(timeline)
    }

    /// Notes that, in the graph, `consumer` goes on after `epoch` of `producer`.
    pub(crate) fn note_wait(&self, consumer: &Arc<Core>, producer: &Arc<Core>, epoch: u64) {
        if let Some(open) = &mut *self.open.lock() {
            let last = open.waits.entry(addresses(consumer, producer)).or_default();
            *last = epoch.max(*last);
        }
    }

    pub(super) fn has_waited(
        &self,
        consumer: &Arc<Core>,
        producer: &Arc<Core>,
        epoch: u64,
    ) -> bool {
        let open = self.open.lock();
        let waits = open.as_ref().map(|open| &open.waits);
        waits
            .and_then(|waits| waits.get(&addresses(consumer, producer)))
            .is_some_and(|&last| last >= epoch)
    }

    /// The pieces from outside the capture that each replay must [prepare](Stream::prepare_memory).
    pub(crate) fn pieces_to_prepare(&self, kept: &[KeepAlive]) -> Vec<Arc<Allocation>> {
        let needs_it = |allocation: &Arc<Allocation>| {
            let Kind::Pooled(piece) = &allocation.kind else {
                return false;
            };
            match &piece.is_overwritten {
                Some(flag) => !Arc::ptr_eq(flag, &self.is_overwritten),
                None => {
                    let last_use = &piece.block.last_use;
                    last_use.timeline.capture.is_none() && !last_use.is_over()
                }
            }
        };
        let allocations = kept.iter().filter_map(|keep| keep.clone().downcast().ok());
        allocations.filter(needs_it).collect()
    }

    /// Shows the flags of the pool's later captures, whose buffers this graph may overwrite.
    fn for_later_captures(&self, visit: impl FnMut(Arc<AtomicBool>)) {
        let own = Arc::as_ptr(&self.is_overwritten);
        let captures = self.pool.0.captures.lock();
        let later = captures.iter().rev().take_while(|it| it.as_ptr() != own);
        later.filter_map(Weak::upgrade).for_each(visit);
    }

    /// Whether `allocation` may lie in the memory that this graph uses for its temporaries.
    pub(crate) fn may_overwrite(&self, allocation: &Allocation) -> bool {
        let mut is_later = false;
        if let Kind::Pooled(piece) = &allocation.kind
            && let Some(flag) = &piece.is_overwritten
            && self.has_allocated.load(Relaxed)
        {
            self.for_later_captures(|later| is_later |= Arc::ptr_eq(&later, flag));
        }
        is_later
    }

    /// Keeps an event behind the work that was queued before the capture, until that ends.
    pub(crate) fn set_earlier_work(&self, event: Option<Event>) {
        if let Some(open) = &mut *self.open.lock() {
            open.earlier_work = event;
        }
    }

    pub(crate) fn earlier_work(&self) -> Option<Event> {
        self.open.lock().as_ref()?.earlier_work.clone()
    }

    /// Orders `stream` behind the replays that have used the pool, if this graph uses it.
    pub(crate) fn begin_replay(&self, stream: &Stream) -> Result<Option<Replay<'_>>> {
        if !self.has_allocated.load(Relaxed) {
            return Ok(None);
        }
        let last = lock(
            &self.pool.0.last_replays,
            stream.timeout(),
            "this graph's pool",
        )?;
        for last in last.iter().rev() {
            stream.wait_for_last_use(last)?;
        }
        Ok(Some(Replay { memory: self, last }))
    }
}

impl Drop for CaptureMemory {
    fn drop(&mut self) {
        *self.pool.0.users.lock() -= 1;
    }
}

/// The right to queue a pool's next replay.
pub(crate) struct Replay<'a> {
    memory: &'a CaptureMemory,
    last: MutexGuard<'a, Vec<LastUse>>,
}

impl Replay<'_> {
    /// Makes the work that joins `queue` the pool's last replay.
    pub(crate) fn commit(&mut self, queue: &mut LockedQueue<'_>) {
        queue.keep_timeline();
        let timeline = queue.core().timeline.clone();
        self.last.retain(|last| !last.precedes(&timeline));
        let epoch = queue.epoch();
        self.last.push(LastUse { timeline, epoch });
        self.memory
            .for_later_captures(|is_overwritten| is_overwritten.store(true, Relaxed));
    }

    /// Notes that the launch has succeeded, so that the graph's outputs have their values again.
    pub(crate) fn end(&self) {
        self.memory.is_overwritten.store(false, Relaxed);
    }
}
