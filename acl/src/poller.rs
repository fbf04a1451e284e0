//! The thread of each device that watches the events of pending futures.
//!
//! A host callback would block its stream and may not call the runtime, so events are polled. The
//! thread drops nothing that the work held, and sleeps while there is nothing to watch.

use std::{
    sync::{
        Weak,
        mpsc::{self, Receiver, Sender},
    },
    time::Duration,
};

use once_cell::sync::OnceCell;

use crate::{
    Device, Error, Event, Result,
    completion::Waiter,
    internal::{spawn_named, trace_hooks},
    stream::Release,
    unseen::quietly,
};

const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// The way to a device's polling thread, which starts on first use.
#[derive(Default)]
pub(crate) struct Poller(OnceCell<Sender<Watched>>);

enum Watched {
    Future(Weak<Waiter>),
    /// An event that a stream recorded only to release what its work holds.
    Checkpoint(Event),
}

impl Watched {
    fn is_pending(&self) -> bool {
        match self {
            Self::Future(waiter) => waiter.upgrade().is_some_and(|waiter| !waiter.poll()),
            Self::Checkpoint(event) => {
                let is_pending = matches!(event.poll(Release::Background), Ok(false));
                if !is_pending {
                    event.stream().end_checkpoint();
                }
                is_pending
            }
        }
    }
}

pub(crate) fn watch_future(device: Device, waiter: Weak<Waiter>) -> Result<()> {
    watch(device, Watched::Future(waiter))
}

pub(crate) fn watch_checkpoint(event: Event) -> Result<()> {
    watch(event.device(), Watched::Checkpoint(event))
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
    let mut watched = Vec::new();
    let mut pause = SHORTEST_PAUSE;
    loop {
        let arrival = if watched.is_empty() {
            arrivals.recv().ok()
        } else {
            arrivals.recv_timeout(pause).ok()
        };
        let before = watched.len();
        let has_arrived = arrival.is_some();
        watched.extend(arrival.into_iter().chain(arrivals.try_iter()));
        watched.retain(Watched::is_pending);
        pause = if has_arrived || watched.len() < before {
            SHORTEST_PAUSE
        } else {
            LONGEST_PAUSE.min(pause * 2)
        };
    }
}
