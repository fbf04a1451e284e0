//! One rank's end of a group.

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*},
    },
    thread,
    time::{Duration, Instant},
};

use cann_sys::ACL_ERROR_RT_SUSPECT_REMOTE_ERROR;
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::{
    Action, Collective, ConnectOptions, Op, Plan,
    connect::{Connect, Connected},
    region::Region,
};
use crate::{
    caller,
    context::Context,
    error::{Fail, Result},
    faults::{self, Faults},
    memory::{Peer, ReuseGuard, keep_while},
    os::{self, ProcessId},
    settings::as_hardware,
    stream::{Stream, Task},
    trace,
};

/// How long a failing rank waits for its peers to stop using its buffers.
const QUIESCE_TIMEOUT: Duration = Duration::from_secs(1);

/// The options with which a rank joins a group.
pub(crate) struct CommOptions {
    /// The name that error messages use.
    pub(crate) name: String,
    /// The device's logical id.
    pub(crate) device: u32,
    /// How long an operation waits for its peers. `None` is for ever.
    pub(crate) timeout: Option<Duration>,
    /// Whether a failed operation blocks all later work, as a kernel that never ends would.
    pub(crate) stops_stream: bool,
    /// Whether the AI CPU runs its operations. HCCL then sets stop mode.
    pub(crate) on_ai_cpu: bool,
    /// `None` if its calls never connect, as LCCL's do not.
    pub(crate) connect: Option<ConnectOptions>,
}

pub(crate) struct Comm {
    pub(crate) options: CommOptions,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// The same on every rank, and different for every group.
    pub(crate) id: u64,
    pub(crate) faults: Option<Arc<Faults>>,
    /// The context of its first operation.
    pub(crate) context: OnceCell<Context>,
    pub(crate) is_suspended: AtomicBool,
    pub(super) region: Region,
    pub(super) connected: Connected,
    pub(super) processes: Box<[ProcessId]>,
    peers: Box<[OnceCell<Arc<Peer>>]>,
    /// Ranks per CPU, rounded up. All ranks have the same figure.
    pub(super) ranks_per_cpu: u32,
    /// Operations run in the order of their tickets, whichever streams they are on.
    pub(super) issued_ops: AtomicU64,
    pub(super) finished_ops: AtomicU64,
    /// How many collectives have started. Like `messages`, only the operation that holds the
    /// current ticket writes it.
    pub(super) collectives: AtomicU64,
    /// By peer, how many sends and how many receives have started.
    pub(super) messages: Box<[[AtomicU64; 2]]>,
    /// The id of the stream that was used last.
    pub(super) last_stream: AtomicU32,
    /// How often each sub-group has been made.
    pub(super) splits: Mutex<HashMap<u64, u64>>,
}

impl Comm {
    pub(super) fn new(
        region: Region,
        rank: u32,
        processes: Box<[ProcessId]>,
        ranks_per_cpu: u32,
        options: CommOptions,
    ) -> Arc<Self> {
        let inode = rustix::fs::fstat(&region.file).map_or(0, |file| file.st_ino);
        let comm = Arc::new(Self {
            options,
            rank,
            size: region.size,
            id: super::join::digest(
                [inode, region.offset]
                    .into_iter()
                    .flat_map(u64::to_le_bytes),
            ),
            faults: faults::current(),
            context: OnceCell::new(),
            is_suspended: AtomicBool::new(false),
            peers: processes.iter().map(|_| OnceCell::new()).collect(),
            messages: processes.iter().map(|_| Default::default()).collect(),
            connected: Connected::new(region.size),
            region,
            processes,
            ranks_per_cpu,
            issued_ops: AtomicU64::new(0),
            finished_ops: AtomicU64::new(0),
            collectives: AtomicU64::new(0),
            last_stream: AtomicU32::new(0),
            splits: Mutex::default(),
        });
        trace::joined(&comm);
        comm
    }

    /// Enqueues an operation whose arguments have been checked. Only a call that has to connect
    /// waits for a peer.
    #[inline(always)]
    pub(crate) fn submit(self: Arc<Self>, stream: &Arc<Stream>, action: Action) -> Result {
        self.last_stream.store(stream.id, Relaxed);
        if let Action::Collective(steps) = &action
            && self.has_connected_for(steps)
            && !(stream.is_capturing() || faults::are_set() || trace::is_on())
            && !as_hardware()
        {
            steps.prefetch_slot(&self);
            return stream.submit_with(
                #[inline(always)]
                move || Task::Comm(Op::new(self, action)),
            );
        }
        self.prepare_and_enqueue(stream, action)
    }

    #[inline(never)]
    fn prepare_and_enqueue(self: Arc<Self>, stream: &Arc<Stream>, action: Action) -> Result {
        // By default the context is left as it is, since other tests may share it.
        if self.options.on_ai_cpu && as_hardware() {
            stream.health.stops.store(true, SeqCst);
        }
        let mut op = Op::new(self, action);
        if let Some(faults) = faults::in_force(op.comm.faults.as_ref()) {
            op.injected_failure =
                faults.inject_at_operation(stream, op.comm.rank, |peer| op.involves(peer))?;
        }
        if let Some(connect) = Connect::needed_by(&op, stream.is_capturing())? {
            if as_hardware() {
                let _running = crate::exit::Running::connect();
                connect.block_as_hardware()?;
            } else {
                op.hold = caller::pending_connects().add(connect)?;
            }
        }
        Self::enqueue(op, stream)
    }

    /// Enqueues an operation that fails the group with `cause` when its turn comes.
    pub(crate) fn submit_failure(self: Arc<Self>, stream: &Arc<Stream>, cause: Fail) -> Result {
        let barrier = Plan::new(&self, Collective::barrier());
        let mut op = Op::new(self, barrier.into());
        op.injected_failure = Some(cause);
        Self::enqueue(op, stream)
    }

    #[inline]
    fn enqueue(op: Op, stream: &Arc<Stream>) -> Result {
        let traced = trace::Operation::begin(&op, stream);
        stream.submit(Task::Comm(op))?;
        traced.into_iter().for_each(|traced| traced.end());
        Ok(())
    }

    /// The number of the next collective to start.
    #[inline]
    pub(super) fn next_collective(&self) -> u64 {
        self.collectives.load(Relaxed) + 1
    }

    /// The process of `rank`, through which its memory is reached.
    #[inline]
    pub(crate) fn peer(&self, rank: u32) -> Result<&Arc<Peer>> {
        self.peers[rank as usize].get_or_try_init(|| Peer::of(self.processes[rank as usize]))
    }

    /// Fails with the first cause if the group has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result {
        self.region.check()
    }

    /// Fails the group on every rank. Returns the first cause, which may be `cause`.
    #[cold]
    pub(crate) fn fail(&self, cause: Fail) -> Fail {
        self.region.fail(cause)
    }

    /// Fails if `rank` has destroyed its communicator, or its process has ended.
    pub(crate) fn check_present(&self, rank: u32) -> Result {
        let rank_state = self.region.rank_state(rank);
        let process = self.processes[rank as usize];
        let what = if rank_state.left.load(SeqCst) {
            "destroyed its communicator".into()
        } else if process != self.processes[self.rank as usize] && !process.is_alive() {
            match rank_state.pid.load(Relaxed) {
                0 => "died".into(),
                pid => format!("died (process {pid})"),
            }
        } else {
            return Ok(());
        };
        Err(Fail::new(
            ACL_ERROR_RT_SUSPECT_REMOTE_ERROR,
            format!("rank {rank} {what}"),
        ))
    }

    /// Leaves the group without waiting. Ranks that wait for this one fail.
    pub(crate) fn leave(&self) {
        trace::left(self);
        self.region.rank_state(self.rank).left.store(true, SeqCst);
    }

    /// Runs `work`, which touches peers' buffers, unless the group has failed.
    #[inline]
    pub(super) fn working<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let working = &self.region.rank_state(self.rank).working.0;
        working.store(true, SeqCst);
        let outcome = self.check().and_then(|()| work());
        working.store(false, Release);
        outcome
    }

    /// After the group has failed, waits until no peer can still access this rank's buffers. If a
    /// peer is stopped in the middle of a copy, `guards` keep the memory from reuse until it has
    /// finished.
    pub(super) fn quiesce(self: &Arc<Self>, guards: Vec<ReuseGuard>) {
        let start = Instant::now();
        while self.has_working_peer() {
            if start.elapsed() >= QUIESCE_TIMEOUT {
                let comm = self.clone();
                return keep_while(guards, move || comm.has_working_peer());
            }
            thread::sleep(Duration::from_micros(200));
        }
    }

    fn has_working_peer(&self) -> bool {
        (0..self.size).any(|rank| {
            rank != self.rank
                && self.region.rank_state(rank).working.0.load(SeqCst)
                && self.processes[rank as usize].is_alive()
        })
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.leave();
        let region = &self.region;
        if region.header().detached.fetch_add(1, SeqCst) + 1 == self.size && self.is_sub_group() {
            os::discard(&region.file, region.offset, Region::bytes(self.size) as u64);
        }
    }
}

impl Comm {
    pub(crate) fn is_sub_group(&self) -> bool {
        self.region.offset != super::region::REGION_ALIGN as u64
    }
}

impl fmt::Display for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "communicator {:?}", self.options.name)
    }
}
