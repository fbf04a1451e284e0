//! A peer process that is stopped by a signal, and later goes on.

use std::{
    env,
    time::{Duration, Instant},
};

use hccl::{ErrorKind, Result, link::Listener};
use rustix::process::Signal;
use test_support::{assert_fails, process, process::TestProcess};

use crate::{
    fixture::{TIMEOUT, in_both_modes},
    link_fixture::{End, assert_works, connect_to, listen, pattern, secret, whole},
};

const PEER: &str = "peer";

/// Runs `host` in both modes, and `peer` in the processes that it starts.
fn with_peer(peer: impl FnOnce(&str) -> Result<()>, host: impl FnOnce() -> Result<()>) {
    match process::role().as_deref() {
        Some(PEER) => peer(&env::var("HOST").unwrap()).unwrap(),
        _ => in_both_modes(host),
    }
}

fn start_peer(listener: &Listener, faults: &str) -> TestProcess {
    let address = listener.local_addr().to_string();
    TestProcess::start(PEER, &[("HOST", &address), ("HCCL_MOCK_FAULT", faults)])
}

#[test]
fn a_caller_that_freezes_while_it_connects_holds_up_no_accept() {
    let peer = |address: &str| {
        End::new(1, 16)?
            .builder()
            .connect(address, &secret())
            .map(drop)
    };
    with_peer(peer, || {
        let ends = [End::new(0, 16)?, End::new(2, 16)?];
        let listener = listen(&ends[0].builder());
        let frozen = start_peer(&listener, "delay call=HcclCommPrepare ms=60000");
        let accept = |timeout| {
            let start = Instant::now();
            let error = listener.accept(timeout).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout, "{error}");
            assert!(start.elapsed() < TIMEOUT / 3);
            error.to_string().contains("still connecting")
        };
        assert!((0..100).any(|_| accept(Duration::from_millis(300))));
        accept(Duration::from_millis(300));
        frozen.signal(Signal::STOP);
        assert!(accept(Duration::from_millis(300)));

        let dial = || ends[1].builder().connect(listener.local_addr(), &secret());
        let (caller, _accepted) = connect_to(&listener, dial)?;
        assert_works(&caller, &ends[1], &ends[0]);
        Ok(())
    });
}

/// The put lands or not, depending on when the process is stopped.
fn put_slowly(address: &str) -> Result<()> {
    let end = End::new(1, 16)?;
    let link = end.builder().connect(address, &secret())?;
    let transfer = link.put(&end.memory, &link.remote_region("kv")?, whole(16))?;
    process::report("queued");
    process::next_line();
    let _ = transfer.with_timeout(Duration::from_secs(1)).wait();
    Ok(())
}

fn fence_a_frozen_peer(closes_early: bool) -> Result<()> {
    let end = End::new(0, 16)?;
    let listener = listen(&end.builder().with_peer_timeout(Duration::from_secs(2)));
    let mut peer = start_peer(&listener, "link-delay ms=1500");
    let link = listener.accept(TIMEOUT)?;
    assert_eq!(peer.next_report(), "queued");
    // The put has then begun its delay, which runs out while the peer is stopped.
    std::thread::sleep(Duration::from_millis(200));
    peer.signal(Signal::STOP);
    if !closes_early {
        assert_fails(link.notification(TIMEOUT), ErrorKind::Disconnected, &[]);
    }
    let error = link.close().unwrap_err();
    assert!(error.to_string().contains("Region::deregister"), "{error}");

    end.region.deregister()?;
    end.write(&pattern(5, 16))?;
    peer.send_line("go on");
    peer.signal(Signal::CONT);
    peer.finish();
    assert_eq!(end.read(), pattern(5, 16));
    Ok(())
}

#[test]
fn close_fails_after_a_peer_fell_silent_and_the_fence_protects_the_blocks() {
    with_peer(put_slowly, || fence_a_frozen_peer(false));
}

#[test]
fn close_fails_before_a_peer_is_known_to_be_silent_and_the_fence_protects_the_blocks() {
    with_peer(put_slowly, || fence_a_frozen_peer(true));
}
