//! The async forms of connecting, accepting and closing, on an executor of one thread.

use std::{net::TcpListener, time::Duration};

use hccl::{ErrorKind, Result};
use test_support::assert_fails;

use crate::fixture::*;

#[tokio::test]
async fn one_thread_connects_accepts_and_closes_both_ends() -> Result<()> {
    let (a, b) = (End::new(0, 8)?, End::new(1, 8)?);
    let listener = listen(&b.builder());
    let nobody = listener.accept_async(Duration::from_millis(10)).await;
    assert_fails(nobody, ErrorKind::Timeout, &["nobody connected"]);
    let connecting = a.builder().connect_async(listener.local_addr(), &secret());
    let (link, far) = tokio::try_join!(connecting, listener.accept_async(TIMEOUT))?;

    let (gate, event) = closed_gate(link.device())?;
    let request = link.request().after(&event);
    let request = request.put(&a.memory, &link.remote_region("kv")?, whole(8))?;
    // It cannot end before the gate opens, which this thread must be free to do.
    let closing = tokio::spawn(link.close_async());
    tokio::task::yield_now().await;
    drop(gate);
    request.await?;
    closing.await.unwrap()?;
    assert_eq!(b.read(), pattern(0, 8));
    far.close_async().await
}

#[tokio::test]
async fn a_dropped_accept_loses_no_link() -> Result<()> {
    let (a, b) = (End::new(0, 8)?, End::new(1, 8)?);
    let listener = listen(&b.builder());
    drop(listener.accept_async(TIMEOUT));
    let unpolled = listener.accept_async(TIMEOUT);
    let link = a.builder().connect_async(listener.local_addr(), &secret());
    let link = link.await?;
    link.notify(b"first")?;
    drop(unpolled);
    let far = listener.accept_async(TIMEOUT).await?;
    assert_eq!(far.notification_async(TIMEOUT).await?, b"first");
    Ok(())
}

#[test]
fn a_dropped_connect_gives_up() -> Result<()> {
    let a = End::new(0, 8)?;
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let builder = a.builder().with_timeout(Duration::MAX);
    let connecting = builder.connect_async(mute.local_addr().unwrap(), &secret());
    let (mut caller, _) = mute.accept().unwrap();
    drop(connecting);
    caller.set_read_timeout(Some(TIMEOUT)).unwrap();
    std::io::copy(&mut caller, &mut std::io::sink()).expect("the caller closes its socket");
    Ok(())
}
