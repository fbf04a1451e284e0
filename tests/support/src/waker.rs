//! An executor whose waker panics.

use std::{
    panic,
    pin::Pin,
    sync::{Arc, mpsc},
    task::{Context, Wake, Waker},
};

struct Panicking(mpsc::Sender<()>);

impl Wake for Panicking {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
        panic::resume_unwind(Box::new("the executor has gone"));
    }
}

/// Polls a future that is pending. The result gets a message when its waker is about to panic.
pub fn poll_with_panicking_waker(future: Pin<&mut impl Future>) -> mpsc::Receiver<()> {
    let (waking, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Panicking(waking)));
    assert!(future.poll(&mut Context::from_waker(&waker)).is_pending());
    woken
}
