//! Futures that are dropped, as in a `select!`, lose, repeat and reorder nothing.

use std::thread;

use hccl::{
    ErrorKind, Result,
    messaging::{Config, Endpoint},
};

use crate::fixture::*;

on_both_transports!(
    a_cancelled_receive_leaves_its_message_first,
    a_message_that_has_arrived_outlasts_its_sender,
    closing_reports_a_message_that_no_call_took,
    a_probe_takes_the_message_of_a_cancelled_receive,
    cancelled_sends_keep_their_places,
    cancelled_sends_are_bounded,
    sends_that_wait_for_room_fail_with_their_peer,
);

/// Above the size that is sent inline, so the receiver must ask for the bytes.
const LARGE: usize = 400_000;

/// Sends a message, and cancels a receive of it. It returns once the send has finished.
fn cancel_a_receive(from: &Endpoint, to: &Endpoint, seed: usize) -> Result<()> {
    let mut send = from.isend(pattern(seed, LARGE), to.rank(), 0)?;
    wait_for_announcement(to, from.rank(), 0);
    assert!(cancel_after(1, to.recv_async::<u8>(from.rank(), 0, LONG)).is_none());
    Ok(send.wait(LONG).map(drop)?)
}

fn a_cancelled_receive_leaves_its_message_first(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    cancel_a_receive(&a, &b, 0)?;
    let later = [(1, 5), (2, LARGE)];
    for (seed, len) in later {
        drop(a.isend(pattern(seed, len), 1, 0)?);
    }
    let mistyped = b.recv::<i8>(0, 0, LONG).unwrap_err();
    assert_error(mistyped, ErrorKind::InvalidInput, "can still be received");
    for (seed, len) in [(0, LARGE)].into_iter().chain(later) {
        assert!(b.recv::<u8>(0, 0, LONG)? == pattern(seed, len));
    }
    a.close()?;
    b.close()
}

fn a_message_that_has_arrived_outlasts_its_sender(transport: &Transport) -> Result<()> {
    for probes in [false, true] {
        let [a, b] = transport.pair();
        cancel_a_receive(&a, &b, 3)?;
        a.close()?;
        eventually(|| b.check(0).err());
        let received = if probes {
            b.probe(0, 0, LONG)?.recv(vec![0u8; LARGE])?.wait(LONG)?
        } else {
            b.recv(0, 0, LONG)?
        };
        assert!(received == pattern(3, LARGE));
        let lost = b.try_recv::<u8>(0, 0).unwrap_err();
        assert_error(lost, ErrorKind::Disconnected, "rank 0");
        b.close()?;
    }
    Ok(())
}

fn closing_reports_a_message_that_no_call_took(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    cancel_a_receive(&a, &b, 0)?;
    let words =
        "1 message(s) that a `recv` began and no call took, the oldest from rank 0 on tag 0";
    assert_error(b.close().unwrap_err(), ErrorKind::Disconnected, words);
    Ok(())
}

fn a_probe_takes_the_message_of_a_cancelled_receive(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    cancel_a_receive(&a, &b, 1)?;
    let short = b.probe(0, 0, LONG)?.recv(vec![0u8; 1]).unwrap_err();
    let (message, _) = short.value;
    let received = message.recv(vec![0xee_u8; LARGE + 1])?.wait(LONG)?;
    assert!(received[..LARGE] == pattern(1, LARGE) && received[LARGE] == 0xee);

    cancel_a_receive(&a, &b, 2)?;
    drop(b.probe(0, 0, LONG)?);
    assert_eq!(b.try_recv::<u8>(0, 0)?, None);
    b.close()
}

fn cancelled_sends_keep_their_places(transport: &Transport) -> Result<()> {
    let [a, b] = transport.group(&Config::new().with_max_pending(3));
    for index in 0..3u8 {
        assert!(cancel_after(1, a.send_async(vec![index], 1, 0, LONG)).is_none());
    }
    // These wait for room, and are dropped newest first.
    let mut waiting = [3u8, 4].map(|index| Box::pin(a.send_async(vec![index], 1, 0, LONG)));
    for send in &mut waiting {
        assert!(cancel_after(1, send).is_none());
    }
    waiting.into_iter().rev().for_each(drop);
    let late = pollster::block_on(a.send_async(vec![9u8], 1, 0, SHORT)).unwrap_err();
    assert_eq!(late.buffer, Some(vec![9]));
    assert_error(late, ErrorKind::Timeout, "no room");

    let closing = thread::spawn(move || a.close());
    for index in 0..5 {
        assert_eq!(b.recv::<u8>(0, 0, LONG)?, [index]);
    }
    closing.join().unwrap()
}

fn cancelled_sends_are_bounded(transport: &Transport) -> Result<()> {
    let by_count = Config::new().with_max_pending(2);
    let by_bytes = Config::new().with_max_pending_bytes(8);
    for config in [by_count, by_bytes] {
        let [a, b] = transport.group(&config);
        for index in 0..4u32 {
            assert!(cancel_after(1, a.send_async(vec![index], 1, 0, LONG)).is_none());
        }
        let refused = cancel_after(1, a.send_async(vec![4u32], 1, 0, LONG));
        let refused = refused.unwrap().unwrap_err();
        assert_eq!(refused.buffer, Some(vec![4]));
        assert_error(refused, ErrorKind::NotReady, "2 cancelled sends wait");
        for index in 0..4 {
            assert_eq!(b.recv::<u32>(0, 0, LONG)?, [index]);
        }
        a.close()?;
    }
    Ok(())
}

fn sends_that_wait_for_room_fail_with_their_peer(transport: &Transport) -> Result<()> {
    let [a, b] = transport.group(&Config::new().with_max_pending(1));
    let _first = a.isend(vec![0u8], 1, 0)?;
    let mut waiting = Box::pin(a.send_async(vec![2u8], 1, 0, LONG));
    assert!(cancel_after(1, &mut waiting).is_none());
    assert!(cancel_after(1, a.send_async(vec![3u8], 1, 0, LONG)).is_none());
    b.close()?;
    let failed = pollster::block_on(waiting).unwrap_err();
    assert_eq!(failed.buffer, Some(vec![2]));
    assert_error(failed, ErrorKind::Disconnected, "rank 1");
    assert_error(a.close().unwrap_err(), ErrorKind::Disconnected, "dropped");
    Ok(())
}
