//! Finding the orders of first calls that cannot connect, in the default mode.
//!
//! On hardware a first call blocks its thread. Blocking here too would hide what the thread does
//! next, which is what explains the hang. So a call that does not connect soon returns, and a
//! background thread blocks in its place. That thread makes the caller's connects one by one, and
//! takes part in the search for cycles, as a stuck stream does.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use cann_sys::{ACL_ERROR_RT_AICPU_EXCEPTION, ACL_ERROR_RT_TASK_TIMEOUT};
use parking_lot::Mutex;

use super::connect::Connect;
use crate::{
    error::{Fail, Result},
    settings::settings,
    stream::WaitNode,
};

/// How long a first call blocks. A thread pool then gives the next rank's call to another thread,
/// as it would on hardware.
const BLOCKING_TIME: Duration = Duration::from_millis(100);
/// How often the background thread looks while it holds an operation back, and otherwise.
const SEARCH_INTERVAL: Duration = Duration::from_millis(2);
const IDLE_INTERVAL: Duration = Duration::from_millis(20);
/// How many searches an operation waits for, so that it cannot succeed before a cycle is found.
const SEARCHES: u32 = 50;

/// Keeps an operation from starting until its connect has begun, or is in no cycle.
#[derive(Clone)]
pub(super) struct Hold(Arc<AtomicU32>);

impl Hold {
    #[inline]
    pub(super) fn is_released(&self) -> bool {
        self.0.load(Relaxed) == 0
    }

    fn count_search(&self) {
        let left = self.0.load(Relaxed);
        self.0.store(left.saturating_sub(1), Relaxed);
    }
}

/// One thread's connects that are not complete, in the order of its calls. Only the first has
/// begun.
#[derive(Default)]
pub(crate) struct PendingConnects {
    pending: Mutex<VecDeque<(Connect, Hold)>>,
    /// How many have left `pending`. Like `has_thread`, it changes under that lock.
    finished: AtomicU32,
    has_thread: AtomicBool,
}

impl PendingConnects {
    /// Makes `connect`, or leaves it to the background thread. Its operation must obey the result.
    pub(super) fn add(self: Arc<Self>, mut connect: Connect) -> Result<Option<Hold>> {
        self.drop_finished(&mut self.pending.lock());
        if self.pending.lock().is_empty() {
            let waited = connect.wait(BLOCKING_TIME, Connect::is_hopeless);
            if waited.inspect_err(|cause| fail(&connect, cause.message()))? {
                return Ok(None);
            }
        }
        let hold = Hold(Arc::new(AtomicU32::new(SEARCHES)));
        let mut pending = self.pending.lock();
        if !self.has_thread.swap(true, Relaxed) {
            let this = self.clone();
            let started = thread::Builder::new().spawn(move || this.serve());
            if let Err(error) = started {
                self.has_thread.store(false, Relaxed);
                return Err(Fail::os("start a thread", error));
            }
        }
        pending.push_back((connect, hold.clone()));
        self.drop_finished(&mut pending);
        Ok(Some(hold))
    }

    /// Removes connects from the front until one has to wait, and begins that one.
    fn drop_finished(&self, pending: &mut VecDeque<(Connect, Hold)>) {
        while let Some((connect, hold)) = pending.front_mut() {
            connect.begin();
            let is_complete = connect.is_complete();
            if let Err(cause) = &is_complete {
                fail(connect, cause.message());
            }
            hold.0.store(0, Relaxed);
            if connect.is_overdue() {
                // With HCCL_MOCK_TIMEOUT_MS, the operation times out too, and says more.
                if settings().timeout.is_none() && matches!(is_complete, Ok(false)) {
                    let message = format!("HCCL_CONNECT_TIMEOUT has ended {connect}");
                    connect
                        .comm
                        .fail(Fail::new(ACL_ERROR_RT_TASK_TIMEOUT, message));
                }
            } else if matches!(is_complete, Ok(false)) && !connect.is_hopeless() {
                return;
            }
            pending.pop_front();
            self.finished.fetch_add(1, Relaxed);
        }
    }

    fn serve(&self) {
        // The node of the wait-for graph, and the value of `finished` for which it stands.
        let mut node: Option<(WaitNode, u32)> = None;
        let mut pause = SEARCH_INTERVAL;
        loop {
            thread::sleep(std::mem::replace(&mut pause, IDLE_INTERVAL));
            let mut pending = self.pending.lock();
            self.drop_finished(&mut pending);
            let finished = self.finished.load(Relaxed);
            node.take_if(|(_, made_at)| *made_at != finished);
            let Some((first, _)) = pending.front() else {
                return self.has_thread.store(false, Relaxed);
            };
            let Some((second, _)) = pending.get(1) else {
                continue;
            };
            if node.is_none() {
                let text = format!("{first}, and so holds back {}", second.call());
                node = WaitNode::new(&text).ok().map(|node| (node, finished));
            }
            let mut cycle = None;
            if let Some((node, _)) = &mut node {
                for (connect, _) in pending.iter().skip(1) {
                    connect.set_held_by(node.stall);
                }
                cycle = node.search(&first.stalls());
            }
            for (connect, hold) in pending.iter() {
                if let Some(cycle) = &cycle {
                    fail(connect, &format!("{cycle}\n{REMEDY}"));
                }
                hold.count_search();
                if !hold.is_released() {
                    pause = SEARCH_INTERVAL;
                }
            }
        }
    }
}

const REMEDY: &str = "on hardware, a first or captured call blocks its thread until its peers make \
                      theirs; give each rank its own thread, and make these calls in the same \
                      order on all ranks";

fn fail(connect: &Connect, message: &str) {
    let cause = Fail::new(ACL_ERROR_RT_AICPU_EXCEPTION, message);
    connect.comm.fail(cause);
}
