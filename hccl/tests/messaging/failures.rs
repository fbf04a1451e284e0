//! Peers that close, die or freeze.

use std::{pin::pin, sync::mpsc, thread, time::Duration};

use hccl::{
    ErrorKind, Result,
    messaging::{Channel, Config, EventKind},
    testing,
};
use rustix::process::Signal;
use test_support::poll_with_panicking_waker;

use crate::{fixture::*, victim::Victim};

on_both_transports!(
    a_killed_peer_fails_its_requests,
    a_frozen_peer_fails_its_requests,
    a_lost_peer_leaves_idle_ones_alone,
    dropping_delivers_what_was_sent,
    closing_reports_what_was_never_received,
    a_receive_that_has_started_survives_both_ends_closing,
);

fn short_timeouts() -> Config {
    Config::new().with_peer_timeout(Duration::from_millis(1500))
}

fn lose_victim(transport: &Transport, signal: Signal, words: &str) -> Result<()> {
    let (endpoint, victim) = Victim::meet(transport, &short_timeouts(), |endpoint| {
        endpoint.send(pattern(1, 1 << 20), 0, 0, LONG)?;
        panic!("the victim's message was received");
    })?;
    let message = endpoint.probe(1, 0, LONG)?;
    let mut channel: Channel<Vec<u8>> = endpoint.channel(1, "idle", 1)?;
    victim.freeze();
    let receive = message.recv(vec![0u8; 1 << 20])?;
    let send = endpoint.isend(vec![5u8; 3], 1, 0)?;
    victim.signal(signal);

    assert_error(
        endpoint.probe(1, 1, LONG).unwrap_err(),
        ErrorKind::Disconnected,
        words,
    );
    // The lost peer, and the probe.
    assert_eq!(endpoint.counters().failures, 2);
    for (mut request, len) in [(receive, 1 << 20), (send, 3)] {
        let failed = request.wait(LONG).unwrap_err();
        // libhccd cannot cancel a request, so its network card may still touch the buffer.
        let returned = matches!(transport, Transport::Tcp).then_some(len);
        assert_eq!(failed.buffer.as_ref().map(Vec::len), returned);
        assert_error(failed, ErrorKind::Disconnected, "rank 1");
    }
    assert_eq!(endpoint.next_event(LONG)?.kind, EventKind::MessageWaiting);
    assert_error(
        channel.incoming().unwrap_err(),
        ErrorKind::Disconnected,
        "rank 1",
    );
    assert_error(
        channel.send(vec![], ()).unwrap_err(),
        ErrorKind::Disconnected,
        "rank 1",
    );
    Ok(())
}

fn a_killed_peer_fails_its_requests(transport: &Transport) -> Result<()> {
    lose_victim(transport, Signal::KILL, "rank 1")
}

fn a_frozen_peer_fails_its_requests(transport: &Transport) -> Result<()> {
    lose_victim(transport, Signal::STOP, "silent for 1.5s")
}

fn a_lost_peer_leaves_idle_ones_alone(transport: &Transport) -> Result<()> {
    let [a, b, c] = transport.group(&short_timeouts());
    let clone = c.clone();
    c.close()?;
    thread::sleep(Duration::from_secs(2));
    assert_error(
        clone.try_probe(0, 0).unwrap_err(),
        ErrorKind::Poisoned,
        "closed",
    );
    assert_error(
        a.probe(2, 0, LONG).unwrap_err(),
        ErrorKind::Disconnected,
        "closed its endpoint",
    );
    assert_error(a.check(2).unwrap_err(), ErrorKind::Disconnected, "rank 2");
    drop(a.isend(vec![1u8], 1, 0)?);
    assert_eq!(b.recv::<u8>(0, 0, LONG)?, [1]);
    Ok(())
}

fn dropping_delivers_what_was_sent(transport: &Transport) -> Result<()> {
    let [a, b] = transport.group(&Config::new().with_peer_timeout(LONG));
    for len in [1, 1 << 20] {
        drop(a.isend(pattern(2, len), 1, 0)?);
    }
    let dropping = thread::spawn(move || drop(a));
    thread::sleep(SHORT);
    for len in [1, 1 << 20] {
        assert!(b.recv::<u8>(0, 0, LONG)? == pattern(2, len));
    }
    dropping.join().unwrap();
    Ok(())
}

fn closing_reports_what_was_never_received(transport: &Transport) -> Result<()> {
    let [a, b] = transport.group(&short_timeouts());
    let mut send = a.isend(vec![1u8; 4], 1, 6)?;
    let error = a.close().unwrap_err();
    assert_error(
        error,
        ErrorKind::Timeout,
        "rank 1 has not received the 4 bytes sent on tag 6",
    );
    assert_error(send.wait(LONG).unwrap_err(), ErrorKind::Poisoned, "closed");
    drop((send, b));

    // Neither waits out its timeout for the other.
    let both = transport.pair();
    thread::scope(|scope| {
        for endpoint in both {
            drop(endpoint.isend(vec![1u8], 1 - endpoint.rank(), 0)?);
            let close = move || endpoint.close().unwrap_err();
            scope.spawn(|| assert_error(close(), ErrorKind::Disconnected, "rank"));
        }
        Ok(())
    })
}

fn a_receive_that_has_started_survives_both_ends_closing(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    let len = 32 << 20;
    drop(a.isend(pattern(4, len), 1, 0)?);
    let closing = thread::spawn(move || a.close());
    let mut receive = b.probe(0, 0, LONG)?.recv(vec![0u8; len])?;
    b.close()?;
    assert!(receive.wait(LONG)? == pattern(4, len));
    closing.join().unwrap()
}

#[test]
fn libhccd_keeps_the_buffer_of_a_receive_that_failed_to_start() -> Result<()> {
    let transport = Transport::hccd();
    let [a, b] = transport.group(&short_timeouts());
    let _send = a.isend(vec![1u8; 4], 1, 0)?;
    let message = b.probe(0, 0, LONG)?;
    let faults = testing::inject_faults("fail call=HcclImrecv")?;
    let mut receive = message.recv(vec![0u8; 4])?;
    drop(faults);
    let failed = receive.wait(LONG).unwrap_err();
    assert_eq!(failed.buffer, None);
    assert_error(failed, ErrorKind::Vendor, "HcclImrecv");
    Ok(())
}

#[test]
fn a_waker_that_panics_leaves_the_endpoint_working() -> Result<()> {
    let [a, b] = Transport::Tcp.pair();
    let mut probe = pin!(b.probe_async(0, 0, LONG));
    let woken = poll_with_panicking_waker(probe.as_mut());
    let _first = a.isend(vec![1u8], 1, 0)?;
    woken.recv_timeout(LONG).unwrap();
    let _second = a.isend(vec![2u8], 1, 1)?;
    let (done, outcome) = mpsc::channel();
    let receiver = b.clone();
    thread::spawn(move || done.send(pollster::block_on(receiver.recv_async::<u8>(0, 1, LONG))));
    assert_eq!(outcome.recv_timeout(LONG).unwrap()?, [2]);
    assert_eq!(pollster::block_on(probe)?.len(), 1);
    Ok(())
}
