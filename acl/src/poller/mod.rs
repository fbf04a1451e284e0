//! The thread of each device that watches the events of pending futures.
//!
//! A host callback would block its stream and may not call the runtime, and the vendor's own wait
//! spins on a core. So events are polled. The thread drops nothing that the work held, and sleeps
//! while there is nothing to watch.

mod pace;

use std::{
    num::NonZero,
    sync::{
        Weak,
        mpsc::{self, Receiver, Sender},
    },
    time::{Duration, Instant},
};

use once_cell::sync::OnceCell;

use self::pace::{LONGEST_PAUSE, Pace, SHORTEST_PAUSE};
use crate::{
    Device, Error, Event, Result,
    completion::Waiter,
    internal::{spawn_named, trace_hooks},
    stream::Release,
    unseen::quietly,
};

/// A pause is this many times as long as the polls before it, if they were many or slow.
const PAUSE_PER_WORK: u32 = 4;
/// By default Linux lets a sleep run 50 µs over, which is more than the shortest pause.
const TIMER_SLACK_NANOS: u64 = 1000;

/// The way to a device's polling thread, which starts on first use.
#[derive(Default)]
pub(crate) struct Poller(OnceCell<Sender<Watched>>);

/// Each has the time at which it was handed over.
enum Watched {
    Future(Weak<Waiter>, Instant),
    /// An event that a stream recorded only to release what its work holds.
    Checkpoint(Event, Instant),
}

impl Watched {
    /// Polls it. Gives the pause until it should be polled again, unless it is over.
    fn poll(&self, now: Instant, pace: &mut Pace) -> Option<Duration> {
        match self {
            Self::Future(waiter, start) => {
                let age = now - *start;
                if waiter.upgrade()?.poll() {
                    pace.note_end(age);
                    return None;
                }
                Some(pace.pause(age))
            }
            Self::Checkpoint(event, start) => {
                if matches!(event.poll(Release::Background), Ok(false)) {
                    return Some(SHORTEST_PAUSE.max(now - *start));
                }
                event.stream().end_checkpoint();
                None
            }
        }
    }
}

pub(crate) fn watch_future(device: Device, waiter: Weak<Waiter>) -> Result<()> {
    watch(device, Watched::Future(waiter, Instant::now()))
}

pub(crate) fn watch_checkpoint(event: Event) -> Result<()> {
    watch(event.device(), Watched::Checkpoint(event, Instant::now()))
}

fn watch(device: Device, watched: Watched) -> Result<()> {
    let sender = device.0.poller.0.get_or_try_init(|| {
        let (sender, arrivals) = mpsc::channel();
        let name = format!("hccl-futures-{}", device.logical_id());
        let poll = move || quietly(|| poll_for_ever(&arrivals));
        spawn_named(name, || trace_hooks::internal(poll))?;
        Ok::<_, Error>(sender)
    })?;
    // The thread never ends, so the channel stays open.
    let _ = sender.send(watched);
    Ok(())
}

fn poll_for_ever(arrivals: &Receiver<Watched>) {
    // If a sandbox refuses this, futures only resume later.
    let _ = rustix::thread::set_current_timer_slack(NonZero::new(TIMER_SLACK_NANOS));
    let mut watched = Vec::new();
    let mut pace = Pace::default();
    let mut pause = LONGEST_PAUSE;
    loop {
        let arrival = if watched.is_empty() {
            arrivals.recv().ok()
        } else {
            arrivals.recv_timeout(pause).ok()
        };
        watched.extend(arrival.into_iter().chain(arrivals.try_iter()));
        let now = Instant::now();
        pause = LONGEST_PAUSE;
        watched.retain(|it| {
            let wanted = it.poll(now, &mut pace);
            wanted.inspect(|&it| pause = pause.min(it)).is_some()
        });
        pause = pause.max(LONGEST_PAUSE.min(now.elapsed() * PAUSE_PER_WORK));
    }
}
