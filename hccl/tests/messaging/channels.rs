//! The event style.

use std::{collections::HashSet, thread};

use hccl::{
    ErrorKind, Result,
    messaging::{Channel, ChannelEvent, Config, Endpoint, EventKind},
};

use crate::fixture::*;

on_both_transports!(
    each_event_comes_once_until_it_is_rearmed,
    names_are_apart_and_can_be_reopened,
    an_event_loop_streams_blocking,
    an_event_loop_streams_polling,
    an_event_loop_streams_async,
);

type Bytes = Channel<Vec<u8>, usize>;

fn each_event_comes_once_until_it_is_rearmed(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    let (mut from, mut to): (Bytes, Bytes) = (a.channel(1, "x", 2)?, b.channel(0, "x", 1)?);
    assert_error(
        to.recv(vec![0], 0).unwrap_err(),
        ErrorKind::NotReady,
        "no message",
    );
    from.send(vec![1], 10)?;
    from.send(vec![2, 2], 20)?;
    let refused = from.send(vec![3], 30).unwrap_err();
    assert_eq!(
        (refused.error.kind(), refused.value),
        (ErrorKind::NotReady, (vec![3], 30))
    );
    assert!(a.try_next_event()?.is_none() && from.finished_send().is_none());

    let event = b.next_event(LONG)?;
    assert_eq!(
        (event.channel, event.peer, event.kind),
        (to.id(), 0, EventKind::MessageWaiting)
    );
    assert_eq!(to.incoming()?.unwrap().len(), 1);
    assert_error(
        to.recv(vec![], 0).unwrap_err(),
        ErrorKind::InvalidInput,
        "can still be",
    );
    to.recv(vec![0; 2], 11)?;
    assert_eq!(b.next_event(LONG)?.kind, EventKind::RecvDone);
    let done = to.finished_recv().unwrap();
    assert_eq!((done.user, done.len, done.result?), (11, 1, vec![1, 0]));

    let kinds = HashSet::from([a.next_event(LONG)?.kind, a.next_event(LONG)?.kind]);
    assert_eq!(
        kinds,
        [EventKind::SendDone, EventKind::CongestionRelieved].into()
    );
    assert_eq!(from.finished_send().unwrap().user, 10);

    assert_error(
        b.next_event(SHORT).unwrap_err(),
        ErrorKind::Timeout,
        "no armed event",
    );
    to.rearm(EventKind::MessageWaiting);
    assert_eq!(b.next_event(LONG)?.kind, EventKind::MessageWaiting);
    assert!(to.skip());
    from.rearm(EventKind::SendDone);
    assert_eq!(a.next_event(LONG)?.kind, EventKind::SendDone);
    assert_eq!(from.finished_send().unwrap().result?, [2, 2]);
    Ok(())
}

fn names_are_apart_and_can_be_reopened(transport: &Transport) -> Result<()> {
    let [a, b] = transport.pair();
    let open = |endpoint: &Endpoint, name, credits| -> Result<Bytes> {
        endpoint.channel(1 - endpoint.rank(), name, credits)
    };
    assert_error(
        open(&a, "0", 0).unwrap_err(),
        ErrorKind::InvalidInput,
        "one credit",
    );
    let mut zero = open(&a, "0", 1)?;
    let mut one = open(&a, "1", 1)?;
    assert_error(
        open(&a, "0", 1).unwrap_err(),
        ErrorKind::Unavailable,
        "channel \"0\"",
    );
    zero.send(vec![0], 0)?;
    one.send(vec![1, 1], 0)?;
    drop((zero, one));
    for (name, len, is_last) in [("1", 2, false), ("0", 1, true), ("1", 2, true)] {
        let mut channel = open(&b, name, 1)?;
        assert_eq!(b.next_event(LONG)?.channel, channel.id());
        assert_eq!(channel.incoming()?.unwrap().len(), len);
        assert!(!is_last || channel.skip());
    }
    assert!(b.try_probe(0, 0)?.is_none());
    a.close()
}

/// Two ranks send to each other at once, through fewer credits than messages.
fn stream(transport: &Transport, next: fn(&Endpoint) -> Result<ChannelEvent>) -> Result<()> {
    const COUNT: usize = 100;
    let message = |rank: usize, index: usize| pattern(rank + index, index * index * 9);
    let run = |endpoint: Endpoint| -> Result<()> {
        let rank = endpoint.rank();
        let peer = 1 - endpoint.rank();
        let mut channel: Bytes = endpoint.channel(peer, "stream", 3)?;
        let mut started = 0;
        let mut sent = 0;
        let mut posted = 0;
        let mut received = 0;
        let mut kind = EventKind::CongestionRelieved;
        loop {
            match kind {
                EventKind::CongestionRelieved => {
                    while started < COUNT && channel.send(message(rank, started), started).is_ok() {
                        started += 1;
                    }
                }
                EventKind::SendDone => {
                    let done = channel.finished_send().unwrap();
                    assert!(done.user == sent && done.result? == message(rank, sent));
                    sent += 1;
                }
                EventKind::MessageWaiting if posted < COUNT => {
                    channel.recv(vec![0; channel.incoming()?.unwrap().len()], posted)?;
                    posted += 1;
                }
                EventKind::RecvDone => {
                    let done = channel.finished_recv().unwrap();
                    assert!(done.user == received && done.result? == message(peer, received));
                    received += 1;
                }
                _ => {}
            }
            if (sent, received) == (COUNT, COUNT) {
                return Ok(());
            }
            channel.rearm(kind);
            kind = next(&endpoint)?.kind;
        }
    };
    let [a, b] = transport.group(&Config::new());
    thread::scope(|scope| {
        let other = scope.spawn(|| run(b));
        run(a).and(other.join().unwrap())
    })
}

fn an_event_loop_streams_blocking(transport: &Transport) -> Result<()> {
    stream(transport, |endpoint| endpoint.next_event(LONG))
}

fn an_event_loop_streams_polling(transport: &Transport) -> Result<()> {
    stream(transport, |endpoint| {
        let start = std::time::Instant::now();
        loop {
            if let Some(event) = endpoint.try_next_event()? {
                return Ok(event);
            }
            assert!(start.elapsed() < LONG);
            thread::sleep(SHORT / 200);
        }
    })
}

fn an_event_loop_streams_async(transport: &Transport) -> Result<()> {
    stream(transport, |endpoint| {
        pollster::block_on(endpoint.next_event_async(LONG))
    })
}
