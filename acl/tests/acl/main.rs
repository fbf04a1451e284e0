//! Devices, streams and buffers, through the safe API.

mod buffers;
mod copies;
mod costs;
mod futures;
mod graphs;
mod interruptions;
mod lifetimes;
mod operators;
mod order;
mod pool;
mod staging;

use std::{sync::mpsc, time::Duration};

use acl::{Device, Error, Result, Stream, testing};

fn stream() -> Result<Stream> {
    Device::new(0)?.new_stream()
}

/// Holds up `stream` until the result is dropped.
fn hold(stream: &Stream) -> Result<mpsc::Sender<()>> {
    let (gate, opened) = mpsc::channel();
    let (start, started) = mpsc::channel();
    testing::kernel(stream, "gate", &[], move |_| {
        start.send(()).map_err(Error::other)?;
        match opened.recv_timeout(Duration::from_secs(60)) {
            Err(mpsc::RecvTimeoutError::Disconnected) => Ok(()),
            _ => Err(Error::other("the gate was never opened")),
        }
    })?;
    // The stream's own thread is now in the kernel, so no wait of the test will run it.
    started
        .recv_timeout(Duration::from_secs(60))
        .map_err(Error::other)?;
    Ok(gate)
}

#[test]
fn handles_are_send_and_sync() {
    fn moves_and_shares<T: Send + Sync>(value: T) -> T {
        std::thread::scope(|scope| scope.spawn(|| value).join().unwrap())
    }
    let stream = moves_and_shares(stream().unwrap());
    let buffer = moves_and_shares(stream.upload(&[3u16]).unwrap());
    let event = moves_and_shares(stream.record().unwrap());
    moves_and_shares(event.into_future()).wait().unwrap();
    assert_eq!(
        stream.download(&moves_and_shares(buffer.view())).unwrap(),
        [3]
    );
}
