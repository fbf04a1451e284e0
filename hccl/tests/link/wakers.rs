//! Wakers that drop their task at once, as those of an executor that has gone do.

use std::{
    pin::pin,
    sync::{Arc, Mutex, mpsc},
    task::{Context, Wake, Waker},
    time::Duration,
};

use hccl::{ErrorKind, Result};
use test_support::{assert_fails, process::alone};

use crate::{
    fixture::*,
    relay::Relay,
    requests::{get_bytes, wait_for_batches},
};

struct Task<T>(Mutex<Option<(T, mpsc::Sender<()>)>>);

impl<T> Wake for Task<T> {
    fn wake(self: Arc<Self>) {
        if let Some((owned, done)) = self.0.lock().unwrap().take() {
            drop(owned);
            done.send(()).unwrap();
        }
    }
}

/// Makes the waker of `future` drop `owned`. The result tells when that has returned.
fn drop_on_wake(future: impl Future, owned: impl Send + 'static) -> mpsc::Receiver<()> {
    let (done, dropped) = mpsc::channel();
    let waker = Waker::from(Arc::new(Task(Mutex::new(Some((owned, done))))));
    let polled = pin!(future).poll(&mut Context::from_waker(&waker));
    assert!(polled.is_pending());
    dropped
}

#[test]
fn the_fence_may_wake_a_task_that_drops_a_region() {
    alone(&[], || {
        let (a, b) = (End::new(0, 8)?, End::new(1, 8)?);
        let listener = listen(&a.builder().with_peer_timeout(Duration::from_secs(3)));
        let relay = Relay::new(listener.local_addr(), usize::MAX);
        let (_far, link) = connect_to(&listener, || b.builder().connect(relay.address, &secret()))?;
        let other = End::new(0, 8)?.region;
        let _gate = gate(&link)?;
        let request = get_bytes(&link, link.request(), &a, 1)?;
        wait_for_batches(&link, 1);
        relay.silence();
        let drained = request.drained();
        eventually(|| drained.needs_fence());

        let dropped = drop_on_wake(request.drained(), other);
        a.region.deregister()?;
        assert!(dropped.try_recv().is_ok() && drained.query());
        End::new(0, 8).map(drop)
    });
}

#[test]
fn a_request_may_wake_a_task_that_drops_its_link() -> Result<()> {
    let ([a, _b], link, far) = pair(8)?;
    let (gate, event) = closed_gate(link.device())?;
    let request = get_bytes(&link, link.request().after(&event), &a, 1)?;
    let dropped = drop_on_wake(&request, link);
    drop(gate);
    dropped.recv_timeout(TIMEOUT).unwrap();
    request.wait()?;
    let ended = far.notification(TIMEOUT);
    assert_fails(ended, ErrorKind::Disconnected, &[]);
    far.close()
}
