//! A model of how success is confirmed and failure spreads, run on the real source.
//!
//! The vendor here is as in `docs/streams.md`: discarded work reads as complete, and a wait for it
//! is skipped.
#![allow(dead_code)]

#[path = "../../src/stream/progress.rs"]
mod progress;

mod sync {
    pub use loom::sync::atomic::AtomicU64;

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

use std::sync::{Arc, OnceLock, Weak};

use loom::{
    sync::atomic::{AtomicBool, Ordering::*},
    thread,
};

use crate::progress::{Progress, Tracked, confirm, fail, follow};

/// A stream whose work all lies in epoch 1.
struct Stream {
    progress: Progress<Self>,
    device_streams: OnceLock<Vec<Weak<Self>>>,
    /// What a query to the vendor reports, and what really happened.
    reads_complete: AtomicBool,
    has_run: AtomicBool,
}

impl Tracked for Stream {
    type Cause = &'static str;
    type Event = ();
    /// Whether the communicator is poisoned.
    type User = Arc<AtomicBool>;

    fn progress(&self) -> &Progress<Self> {
        &self.progress
    }

    fn device_streams(&self) -> Vec<Arc<Self>> {
        let device_streams = self.device_streams.get().unwrap();
        device_streams.iter().filter_map(Weak::upgrade).collect()
    }

    fn confirm_finished(self: &Arc<Self>) {
        self.query();
    }

    fn on_failure(&self, _: &Self::Cause, users: &[Self::User]) {
        users.iter().for_each(|user| user.store(true, Release));
    }
}

impl Stream {
    /// Whether the program is told Ok.
    fn query(self: &Arc<Self>) -> bool {
        self.reads_complete.load(Acquire) && confirm(self, 1, &mut |_| {}).is_ok()
    }

    /// The device finishes the work, unless it was discarded.
    fn run(&self) {
        self.has_run.store(true, Relaxed);
        let finished = self
            .reads_complete
            .compare_exchange(false, true, AcqRel, Acquire);
        self.has_run.store(finished.is_ok(), Relaxed);
    }

    fn abort(self: &Arc<Self>, cause: &'static str) {
        fail(self, 0, &cause);
        self.reads_complete.swap(true, AcqRel);
    }

    /// Waits for `producer` and then launches a collective. Returns whether that got past the wait.
    fn send_after(&self, producer: &Arc<Self>) -> bool {
        let is_skipped =
            follow(self, 1, producer, 1, ()).is_ok() && producer.reads_complete.load(Acquire);
        is_skipped && self.progress.check_all().is_ok()
    }

    fn has_failed(&self) -> bool {
        self.progress.check(1).is_err()
    }
}

fn model<const N: usize>(test: impl Fn([Arc<Stream>; N]) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || {
        let streams = std::array::from_fn(|_| {
            Arc::new(Stream {
                progress: Progress::new(),
                device_streams: OnceLock::new(),
                reads_complete: AtomicBool::new(false),
                has_run: AtomicBool::new(false),
            })
        });
        for stream in &streams {
            stream
                .device_streams
                .get_or_init(|| streams.iter().map(Arc::downgrade).collect());
        }
        test(streams.clone());
        streams.iter().for_each(|stream| stream.progress.clear());
    });
}

fn abort_elsewhere(stream: &Arc<Stream>, cause: &'static str) -> thread::JoinHandle<()> {
    let stream = stream.clone();
    thread::spawn(move || stream.abort(cause))
}

#[test]
fn work_that_an_abort_discards_is_never_confirmed_and_an_outcome_never_changes() {
    model(|[stream]| {
        let aborting = abort_elsewhere(&stream, "aborted");
        let device = stream.clone();
        let running = thread::spawn(move || device.run());
        let was_ok = stream.query();
        aborting.join().unwrap();
        running.join().unwrap();
        let is_ok = stream.query();
        assert!(!is_ok || stream.has_run.load(Relaxed));
        assert!(!was_ok || is_ok);
        assert_ne!(is_ok, stream.has_failed());
    });
}

#[test]
fn nothing_is_launched_behind_a_wait_that_an_abort_made_the_vendor_skip() {
    model(|[producer, consumer]| {
        let aborting = abort_elsewhere(&producer, "aborted");
        assert!(!consumer.send_after(&producer));
        aborting.join().unwrap();
    });
}

#[test]
fn a_failure_reaches_every_wait_that_was_accepted() {
    model(|[first, second, third]| {
        follow(&*second, 1, &first, 1, ()).unwrap();
        let aborting = abort_elsewhere(&first, "aborted");
        let is_accepted = follow(&*third, 1, &second, 1, ()).is_ok();
        aborting.join().unwrap();
        assert!(second.has_failed());
        assert!(!is_accepted || third.has_failed());
    });
}

#[test]
fn an_abort_spreads_by_itself_while_another_failure_is_still_spreading() {
    model(|[first, second, third]| {
        follow(&*second, 1, &first, 1, ()).unwrap();
        let spreading = abort_elsewhere(&first, "first");
        let aborting = abort_elsewhere(&second, "second");
        assert!(!third.send_after(&second));
        spreading.join().unwrap();
        aborting.join().unwrap();
    });
}

#[test]
fn a_communicator_is_refused_or_poisoned() {
    model(|[stream]| {
        let aborting = abort_elsewhere(&stream, "aborted");
        let is_poisoned = Arc::new(AtomicBool::new(false));
        let is_accepted = stream.progress.add_user(1, is_poisoned.clone()).is_ok();
        aborting.join().unwrap();
        assert_eq!(is_accepted, is_poisoned.load(Acquire));
    });
}

#[test]
fn work_that_finished_before_the_abort_does_not_fail_its_waiters() {
    model(|[producer, consumer]| {
        follow(&*consumer, 1, &producer, 1, ()).unwrap();
        producer.run();
        let aborting = abort_elsewhere(&producer, "aborted");
        consumer.run();
        assert!(consumer.query());
        aborting.join().unwrap();
        assert!(producer.query() && producer.progress.check(2).is_err());
    });
}
