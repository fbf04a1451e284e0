//! An executor whose waker panics.

use std::{
    panic,
    pin::Pin,
    sync::{Arc, mpsc},
    task::{Context, Wake, Waker},
};

struct Fragile(mpsc::Sender<()>);

impl Wake for Fragile {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
        panic::resume_unwind(Box::new("the executor has gone"));
    }
}

/// Polls a future that is pending. The result hears when its waker is about to panic.
pub fn poll_with_fragile_waker(future: Pin<&mut impl Future>) -> mpsc::Receiver<()> {
    let (waking, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Fragile(waking)));
    assert!(future.poll(&mut Context::from_waker(&waker)).is_pending());
    woken
}
