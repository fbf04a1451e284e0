//! Models of the stream's queue and of the notifier, run on their real source.
//!
//! parking_lot's mutex and condition variable, and the kernel's futex, are replaced by the
//! stand-ins in `sync.rs`, so the models do not check those.
//!
//! Here a timed wait never times out by itself, so a lost wake-up is a deadlock that loom reports.
#![allow(dead_code)]

#[path = "../../src/os/notifier.rs"]
mod notifier;
#[path = "../../src/stream/queue.rs"]
mod queue;
mod sync;

use std::time::Duration;

use loom::{
    cell::UnsafeCell,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::*},
    },
    thread,
};

use crate::{notifier::Notifier, queue::Queue, sync::TICK};

const FOREVER: Duration = Duration::MAX;

fn model(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(test);
}

/// A queue of numbers, and those that have run. loom checks that no two threads run at once.
struct Stream {
    queue: Queue<u64>,
    ran: UnsafeCell<Vec<u64>>,
}

impl Stream {
    /// Runs `host` beside a worker, and checks that tasks 1 to `tasks` ran once each, in order.
    fn check(tasks: u64, host: impl Fn(&Arc<Self>) + Send + Sync + 'static) {
        model(move || {
            let stream = Arc::new(Self {
                queue: Queue::new(),
                ran: UnsafeCell::default(),
            });
            let served = stream.clone();
            let worker = thread::spawn(move || {
                while served.queue.wait_for_work(|| TICK) {
                    served.drain(u64::MAX, true);
                }
            });
            host(&stream);
            stream.queue.close();
            worker.join().unwrap();
            // SAFETY: every other thread has ended.
            stream
                .ran
                .with(|ran| assert_eq!(unsafe { &*ran }, &Vec::from_iter(1..=tasks)));
        });
    }

    fn drain(&self, target: u64, accepts: bool) {
        while let Some(task) = self.queue.take(target, |_| accepts) {
            // SAFETY: only the thread that has taken a task gets here, which is what loom checks.
            self.ran.with_mut(|ran| unsafe { (*ran).push(task) });
            self.queue.finish();
        }
    }

    fn wait(&self, target: u64, helps: bool) {
        loop {
            self.drain(target, helps);
            if self.queue.completed() >= target {
                return;
            }
            self.queue.sleep(target, FOREVER);
        }
    }
}

#[test]
fn a_synchronize_and_the_worker_share_the_tasks() {
    Stream::check(2, |stream| {
        for task in 1..=2 {
            stream.wait(stream.queue.push(|| task).unwrap(), true);
        }
    });
}

#[test]
fn work_that_nobody_waits_for_runs_even_if_the_worker_had_parked() {
    Stream::check(1, |stream| {
        stream.queue.push(|| 1).unwrap();
        while stream.queue.completed() < 1 {
            thread::yield_now();
        }
    });
}

#[test]
fn a_task_that_is_put_back_reaches_the_worker() {
    Stream::check(1, |stream| {
        stream.queue.push(|| 1).unwrap();
        if let Some(task) = stream.queue.take(1, |_| true) {
            stream.queue.put_back(task);
        }
        stream.wait(1, false);
    });
}

#[test]
fn a_thread_that_stops_at_its_own_target_leaves_no_other_waiting() {
    Stream::check(2, |stream| {
        (1..=2).for_each(|task| assert_eq!(stream.queue.push(|| task), Ok(task)));
        let other = stream.clone();
        let other = thread::spawn(move || other.wait(2, false));
        stream.wait(1, true);
        other.join().unwrap();
    });
}

#[test]
fn the_last_rank_to_post_wakes_the_waiting_ranks() {
    model(|| {
        let group = Arc::new((
            Notifier::default(),
            [(); 3].map(|()| AtomicBool::new(false)),
        ));
        let rank = move |rank: usize| {
            let (notifier, posts) = &*group;
            let all_posted = || posts.iter().all(|post| post.load(Acquire));
            posts[rank].store(true, Release);
            notifier.notify_if(all_posted);
            if rank != 0 {
                return;
            }
            loop {
                let epoch = notifier.prepare_wait();
                if all_posted() {
                    break;
                }
                notifier.sleep(epoch, FOREVER);
            }
        };
        let others = [1, 2].map(|index| {
            let rank = rank.clone();
            thread::spawn(move || rank(index))
        });
        rank(0);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}
