//! The thread that sends the notifications of requests.
//!
//! Sending one waits for a HIXL server's acknowledgement, or for room in any peer's buffers. The
//! scheduler must meanwhile go on with the other requests.

use std::{
    sync::{
        Arc, OnceLock,
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
};

use acl::internal::{
    quietly, spawn_named,
    trace_hooks::{awaited, internal, signal},
};

use super::{
    outbox::{Notification, Outbox},
    progress::Progress,
    queue::Queue,
};
use crate::Result;

const THREAD_NAME: &str = "hccl-announcer";

/// The outcome of sending a notification. It stays empty if the request fails before its turn.
pub(super) type Announcement = Arc<OnceLock<Result<()>>>;

pub(super) struct Announcer {
    sender: Sender<(Arc<Progress>, Notification, Announcement)>,
    thread: JoinHandle<()>,
}

impl Announcer {
    pub(super) fn start(queue: Arc<Queue>, outbox: Outbox) -> Result<Self> {
        let (sender, inbox) = mpsc::channel::<(Arc<Progress>, Notification, Announcement)>();
        let run = move || {
            for (progress, notification, announcement) in inbox {
                if progress.land() {
                    awaited(notification.token);
                    let _ = announcement.set(outbox.send(&queue, &notification));
                }
            }
        };
        let thread = spawn_named(THREAD_NAME, move || internal(|| quietly(run)))?;
        Ok(Self { sender, thread })
    }

    pub(super) fn is_current_thread() -> bool {
        thread::current().name() == Some(THREAD_NAME)
    }

    /// Call it on the thread that has seen the request's data land.
    pub(super) fn send(&self, progress: Arc<Progress>, notification: Notification) -> Announcement {
        internal(|| signal(notification.token));
        let announcement = Announcement::default();
        // If the thread has panicked, the request ends at its deadline.
        let _ = (self.sender).send((progress, notification, announcement.clone()));
        announcement
    }

    pub(super) fn stop(self) {
        drop(self.sender);
        if self.thread.join().is_err() {
            tracing::error!("the thread that sends a link's notifications panicked");
        }
    }
}
