//! An operation of a communicator, as a task of a stream.

use std::{
    fmt, slice,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
    thread,
    time::{Duration, Instant},
};

use cann_sys::{ACL_ERROR_RT_SUSPECT_REMOTE_ERROR, ACL_ERROR_RT_VECTOR_CORE_TIMEOUT};

use super::{Comm, Plan, Transfer, pending_connects::Hold, steps::Steps, transfer::ChainHeads};
use crate::{
    error::{Fail, Result, cold},
    memory::Access,
    settings::settings,
    stream::Task,
};

/// With a CPU each, ranks poll this often before they yield.
const SPINS: u32 = 300;
/// How long they then yield before they sleep.
const YIELDING: Duration = Duration::from_micros(500);
/// With more ranks per CPU than this, yielding is slower than sleeping.
const MAX_RANKS_PER_CPU_TO_YIELD: u32 = 32;

#[derive(Clone)]
pub(crate) enum Action {
    Collective(Steps),
    Transfer(Box<Transfer>),
    /// Sends and receives that do not block each other.
    Batch(Vec<Transfer>),
}

impl From<Arc<Plan>> for Action {
    #[inline]
    fn from(plan: Arc<Plan>) -> Self {
        Self::Collective(Steps::of(plan))
    }
}

#[derive(Clone)]
pub(crate) struct Op {
    pub(crate) comm: Arc<Comm>,
    pub(crate) action: Action,
    /// An injected failure, which takes effect when the operation starts.
    pub(super) injected_failure: Option<Fail>,
    pub(super) hold: Option<Hold>,
    pub(super) sequence: u64,
    started: bool,
    /// Whether the cause of its failure is on its own device, where hardware would notice it too.
    failed_here: bool,
    heads: ChainHeads,
    /// When it was first found to be stuck.
    pub(super) stuck_since: Option<Instant>,
}

impl Op {
    #[inline(always)]
    pub(super) fn new(comm: Arc<Comm>, mut action: Action) -> Self {
        let heads = match &mut action {
            Action::Batch(batch) => Transfer::chain(batch, comm.size),
            _ => ChainHeads::new(),
        };
        Self {
            comm,
            action,
            injected_failure: None,
            hold: None,
            sequence: 0,
            started: false,
            failed_here: false,
            heads,
            stuck_since: None,
        }
    }

    /// Assigns the operation's ticket, its position in the communicator's order, as it is enqueued.
    #[inline]
    pub(crate) fn issue(&mut self) {
        self.sequence = self.comm.issued_ops.fetch_add(1, Relaxed);
    }

    /// Its sends and receives.
    pub(crate) fn transfers(&self) -> &[Transfer] {
        match &self.action {
            Action::Collective(_) => &[],
            Action::Transfer(transfer) => slice::from_ref(&**transfer),
            Action::Batch(batch) => batch,
        }
    }

    pub(super) fn involves(&self, peer: u32) -> bool {
        let is_collective = matches!(self.action, Action::Collective(_));
        (is_collective && peer < self.comm.size)
            || self.transfers().iter().any(|item| item.call.root == peer)
    }

    pub(crate) fn accesses(&self, visit: impl FnMut(Access)) {
        match &self.action {
            Action::Collective(collective) => collective.accesses(visit),
            _ => self
                .transfers()
                .iter()
                .map(Transfer::access)
                .for_each(visit),
        }
    }

    /// Roughly how many bytes it moves.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        match &self.action {
            Action::Collective(collective) => collective.bytes(),
            _ => self.transfers().iter().map(|item| item.span.bytes).sum(),
        }
    }

    /// Ranks per CPU.
    #[inline]
    pub(crate) fn ranks_per_cpu(&self) -> u32 {
        self.comm.ranks_per_cpu
    }

    #[inline]
    pub(super) fn is_next(&self) -> bool {
        self.comm.finished_ops.load(Acquire) == self.sequence
            && self.hold.as_ref().is_none_or(Hold::is_released)
    }

    /// Makes progress without blocking. Returns whether the operation has finished.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<bool> {
        self.step().map_err(|cause| self.fail(cause))
    }

    #[inline]
    fn step(&mut self) -> Result<bool> {
        let comm = &*self.comm;
        if !self.started {
            comm.check()?;
            if !self.is_next() {
                return Ok(false);
            }
            if let Some(cause) = self.injected_failure.take() {
                self.failed_here = !comm.options.stops_stream;
                return Err(cause);
            }
            self.check_not_destroyed()?;
            self.started = true;
        }
        let mut advance = || match &mut self.action {
            Action::Collective(collective) => collective.poll(comm),
            Action::Transfer(transfer) => transfer.poll(comm),
            Action::Batch(batch) => Transfer::poll_batch(batch, &mut self.heads, comm),
        };
        // The operation still succeeds if the peers did their part before the group failed.
        let failed = comm.check();
        if !advance()? {
            return failed.map(|()| false);
        }
        comm.finished_ops.store(self.sequence + 1, Release);
        Ok(true)
    }

    #[inline]
    pub(super) fn check_not_destroyed(&self) -> Result {
        if self
            .comm
            .region
            .rank_state(self.comm.rank)
            .left
            .load(Relaxed)
        {
            return Err(cold(|| {
                let rank = self.comm.rank;
                let message =
                    format!("rank {rank} destroyed its communicator before {self} had run");
                Fail::new(ACL_ERROR_RT_SUSPECT_REMOTE_ERROR, message)
            }));
        }
        Ok(())
    }

    /// Fails the group, and returns its first cause once this rank's buffers are safe to reuse.
    #[cold]
    pub(crate) fn fail(&self, cause: Fail) -> Fail {
        let first = self.comm.fail(cause);
        if self.started {
            let mut guards = Vec::new();
            self.accesses(|access| guards.extend(access.span.reuse_guard()));
            self.comm.quiesce(guards);
        }
        first
    }

    /// The task that hangs in place of this failed one, unless hardware would notice the failure.
    pub(crate) fn hang_on_hardware(&self) -> Option<Task> {
        let options = &self.comm.options;
        let start = self.stuck_since.unwrap_or_else(Instant::now);
        let end = options.timeout.map(|timeout| start + timeout);
        let code = if options.stops_stream {
            ACL_ERROR_RT_VECTOR_CORE_TIMEOUT
        } else {
            settings().chip.peer_timeout_code()
        };
        (!self.failed_here).then_some(Task::Hang(end, code))
    }

    /// Cancels the operation, so that its peers do not wait for it.
    pub(crate) fn cancel(&self, cause: &Fail) {
        let message = format!(
            "rank {} gave up {self}: {}",
            self.comm.rank,
            cause.message()
        );
        self.fail(Fail::new(ACL_ERROR_RT_SUSPECT_REMOTE_ERROR, message));
    }

    /// Busy-polls for as long as that is likely to be faster than sleeping.
    #[inline(never)]
    pub(crate) fn spin(&mut self) -> Result<bool> {
        for _ in 0..if self.comm.ranks_per_cpu == 1 {
            SPINS
        } else {
            0
        } {
            std::hint::spin_loop();
            if self.poll()? {
                return Ok(true);
            }
        }
        let start = Instant::now();
        while self.comm.ranks_per_cpu <= MAX_RANKS_PER_CPU_TO_YIELD && start.elapsed() < YIELDING {
            thread::yield_now();
            if self.poll()? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Sleeps until notified, for at most `timeout`. Returns whether the operation has finished.
    pub(crate) fn sleep(&mut self, timeout: Duration) -> Result<bool> {
        let comm = self.comm.clone();
        let notifier = match self.action {
            Action::Collective(_) => &comm.region.header().notifier,
            _ => &comm.region.rank_state(comm.rank).notifier,
        };
        let epoch = notifier.prepare_wait();
        if self.poll()? {
            return Ok(true);
        }
        // No notification comes when the previous operation ends on another stream. That is rare,
        // so this polls.
        notifier.sleep(
            epoch,
            if self.started {
                timeout
            } else {
                timeout.min(Duration::from_micros(200))
            },
        );
        self.poll()
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.action {
            Action::Collective(steps) if steps.number == 0 => write!(f, "{}", steps.call)?,
            Action::Collective(steps) => {
                write!(f, "collective #{}, {},", steps.number, steps.call)?
            }
            Action::Transfer(transfer) => write!(f, "{}", transfer.call)?,
            Action::Batch(batch) => {
                let calls: Vec<_> = batch
                    .iter()
                    .take(4)
                    .map(|item| item.call.to_string())
                    .collect();
                let more = if batch.len() > 4 { ", ..." } else { "" };
                write!(f, "BatchSendRecv[{}{more}]", calls.join(", "))?;
            }
        }
        write!(f, " of {}", self.comm)
    }
}
