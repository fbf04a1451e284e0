//! HCCL's rules for threads: one call at a time on a device, one init at a time, and one device
//! for each thread, since HCCL remembers the first that a thread used.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::mpsc::{self, Receiver, SyncSender},
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{
    Device, Error, ErrorKind, Result,
    context::Context,
    internal::{CANCEL_POLL_INTERVAL, Deadline, prelude::*, spawn_named, trace_hooks::Caller},
    unseen::quietly,
};

thread_local! {
    /// The device that HCCL takes this thread to serve.
    static BOUND: Cell<Option<Device>> = const { Cell::new(None) };
}

#[derive(Default)]
pub(crate) struct Threads {
    /// Held during every HCCL call that enqueues.
    calls: Mutex<Option<Proxy>>,
    initialising: Mutex<bool>,
    initialised: Condvar,
}

/// Locks `mutex`, which `what` names, by a deadline.
#[inline]
pub(crate) fn lock<'a, T>(
    mutex: &'a Mutex<T>,
    timeout: Duration,
    what: &str,
) -> Result<MutexGuard<'a, T>> {
    mutex
        .try_lock_for(timeout)
        .ok_or_else(|| held_too_long(what, timeout))
}

#[cold]
pub(crate) fn held_too_long(what: &str, timeout: Duration) -> Error {
    let message = format!(
        "another thread's call on {what} did not return within {timeout:?}; it may be waiting for \
         a peer to connect"
    );
    Error::new(ErrorKind::Timeout, message)
}

type Job = &'static mut (dyn FnMut() + Send);

/// The thread that makes a device's calls for threads that serve another device.
struct Proxy {
    jobs: SyncSender<Job>,
    done: Receiver<()>,
}

impl Proxy {
    fn start(device: Device) -> Result<Self> {
        let (jobs, inbox) = mpsc::sync_channel::<Job>(1);
        let (outbox, done) = mpsc::sync_channel(1);
        spawn_named(format!("hccl-device-{}", device.logical_id()), move || {
            for job in inbox {
                job();
                let _ = outbox.send(());
            }
        })?;
        Ok(Self { jobs, done })
    }

    fn run(&self, job: &mut (dyn FnMut() + Send)) {
        // SAFETY: only the lifetime changes. The thread is done with the job when it answers or
        // has ended, and this function waits for one of the two.
        let job = unsafe { std::mem::transmute::<&mut (dyn FnMut() + Send), Job>(job) };
        if self.jobs.send(job).is_ok() {
            let _ = self.done.recv();
        }
    }
}

/// The right to initialise a communicator on a device.
#[derive(Debug)]
pub struct InitGuard(Device);

impl Drop for InitGuard {
    fn drop(&mut self) {
        let threads = &self.0.0.threads;
        *threads.initialising.lock() = false;
        threads.initialised.notify_one();
    }
}

impl Device {
    /// Whether the calling thread may make this device's HCCL calls itself. Ask before selecting
    /// the device: a thread that has another one's context may have used HCCL without us.
    #[inline]
    pub(crate) fn claim_thread(self) -> bool {
        if BOUND.get().is_none() && self.is_current_or_none() {
            BOUND.set(Some(self));
        }
        BOUND.get() == Some(self)
    }

    /// Takes the device's lock for a call on another thread. The wait also ends when `check` fails.
    pub(crate) fn lock_calls(
        self,
        deadline: Deadline,
        check: impl Fn() -> Result<()>,
    ) -> Result<impl Sized> {
        loop {
            if let Some(guard) = self.0.threads.calls.try_lock_for(CANCEL_POLL_INTERVAL) {
                return Ok(guard);
            }
            check()?;
            if deadline.passed() {
                return Err(held_too_long("this device", deadline.timeout()));
            }
        }
    }

    /// Makes an HCCL call under the device's lock: `here`, where `context` is current, or else on
    /// its proxy thread.
    #[inline]
    pub(crate) fn exclusively<R: Send>(
        self,
        context: &Context,
        here: bool,
        timeout: Duration,
        call: impl FnOnce() -> Result<R> + Send,
    ) -> Result<R> {
        let mut proxy = lock(&self.0.threads.calls, timeout, "this device")?;
        if here {
            return call();
        }
        let proxy = match &mut *proxy {
            Some(proxy) => proxy,
            none => none.insert(Proxy::start(self)?),
        };
        let caller = Caller::current(self);
        let mut call = Some(|| caller.act_for(call));
        let mut outcome = None;
        proxy.run(&mut || {
            let run =
                |call| panic::catch_unwind(AssertUnwindSafe(|| quietly(|| context.enter(call))));
            outcome = call.take().map(run);
        });
        match outcome {
            Some(outcome) => outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)),
            None => Err(Error::other("the device's thread has ended")),
        }
    }
}

impl InitGuard {
    /// Waits until no other communicator is being initialised on `device`.
    pub fn acquire(device: Device, timeout: Duration) -> Result<Self> {
        let threads = &device.0.threads;
        let mut busy = threads.initialising.lock();
        threads
            .initialised
            .wait_while_for(&mut busy, |busy| *busy, timeout);
        if std::mem::replace(&mut *busy, true) {
            let message = format!(
                "another communicator was still being set up on this device after {timeout:?}; \
                 give each rank of a process its own device, and set groups up in the same order \
                 on all of them"
            );
            return Err(device.tag_error(Error::new(ErrorKind::Timeout, message)));
        }
        drop(busy);
        // An init allocates, and one that has run out of memory cannot be repeated on one rank.
        device.trim_pool();
        Ok(Self(device))
    }

    /// One for a rank on each of `devices`. The locks are taken in ascending order, so that two
    /// groups cannot deadlock, and returned in rank order.
    pub fn acquire_all(devices: &[Device], timeout: Duration) -> Result<Vec<Self>> {
        if devices.is_empty() {
            return Err(Error::invalid("a group needs at least one rank"));
        }
        let mut ranks: Vec<_> = (0..devices.len()).collect();
        ranks.sort_by_key(|&rank| devices[rank].logical_id());
        let shares_device = |pair: &&[usize]| devices[pair[0]] == devices[pair[1]];
        if let Some([a, b]) = ranks.windows(2).find(shares_device) {
            return Err(Error::invalid(format!(
                "ranks {a} and {b} are both on device {}; give each its own",
                devices[*a].logical_id()
            )));
        }
        let lock = |rank: usize| Ok((rank, Self::acquire(devices[rank], timeout)?));
        let mut guards = ranks.into_iter().map(lock).collect::<Result<Vec<_>>>()?;
        guards.sort_by_key(|&(rank, _)| rank);
        Ok(guards.into_iter().map(|(_, guard)| guard).collect())
    }
}
