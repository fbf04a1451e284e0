//! Failures that no real transport gives on demand, scripted with mockall.

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use super::{
    payload::AnyBuffer,
    poller::Poller,
    transport::{Id, MockTransport, Notice, Route, Tag},
    *,
};
use crate::{Error, ErrorKind, Result};
use parking_lot::Mutex;

const LONG: Duration = Duration::from_secs(60);

/// What the transport will report.
#[derive(Clone, Default)]
struct Notices(Arc<Mutex<VecDeque<Notice>>>);

impl Notices {
    fn push(&self, notice: Notice) {
        self.0.lock().push_back(notice);
    }

    fn arrive(&self, route: Route, id: u64) {
        self.push(Notice::Arrived(route, Envelope::of(&vec![0u8; 4], id)));
    }
}

/// Rank 0 of 3, on a transport that does what `script` expects, and otherwise idles.
fn scripted(script: impl FnOnce(&mut MockTransport, Notices)) -> (Endpoint, Notices) {
    let mut transport = MockTransport::new();
    let notices = Notices::default();
    script(&mut transport, notices.clone());
    let queue = notices.clone();
    transport
        .expect_next_notice()
        .returning(move || queue.0.lock().pop_front());
    transport.expect_check_buffer().returning(|_, _| Ok(()));
    transport
        .expect_poll_interval()
        .return_const(Duration::from_millis(1));
    transport.expect_watch().return_const(());
    transport.expect_flush().return_const(());
    transport.expect_progress().return_const(());
    transport.expect_leave().once().return_const(());
    transport
        .expect_close()
        .once()
        .returning(|_| Box::new(|| ()));
    let poller = Arc::new(Poller::new().unwrap());
    let endpoint = Endpoint::start(transport, poller, 0, &[1024; 3], &Config::new());
    (endpoint.unwrap(), notices)
}

fn broken() -> Error {
    Error::new(ErrorKind::Disconnected, "the cable is cut")
}

#[test]
fn a_failed_send_returns_its_buffer_only_if_the_transport_does() -> Result<()> {
    let (endpoint, _) = scripted(|transport, notices| {
        let fail = move |route: Route, envelope: Envelope, buffer: AnyBuffer| {
            let buffer = (route.peer == 1).then_some(buffer);
            notices.push(Notice::Failed(envelope.id, broken(), buffer));
        };
        transport.expect_send().times(2).returning(fail);
    });
    for (peer, buffer) in [(1, Some(vec![7u8])), (2, None)] {
        let failed = endpoint.send(vec![7u8], peer, 0, LONG).unwrap_err();
        assert_eq!(failed.to_string(), "rank 0: the cable is cut");
        assert_eq!(failed.buffer, buffer);
    }
    endpoint.close()
}

#[test]
fn the_failure_of_a_dropped_request_is_reported_by_close() -> Result<()> {
    let (endpoint, _) = scripted(|transport, notices| {
        transport
            .expect_send()
            .once()
            .returning(move |_, envelope, buffer| {
                notices.push(Notice::Failed(envelope.id, broken(), Some(buffer)));
            });
    });
    let buffer: Arc<[u8]> = Arc::from([1, 2]);
    drop(endpoint.isend(Arc::clone(&buffer), 1, 0)?);
    assert_eq!(Arc::strong_count(&buffer), 1);
    let error = endpoint.close().unwrap_err().to_string();
    assert!(
        error.contains("the cable is cut; its request had been dropped"),
        "{error}"
    );
    Ok(())
}

#[test]
fn nothing_refused_reaches_the_transport() -> Result<()> {
    let (endpoint, notices) = scripted(|transport, _| {
        let unreachable = || Error::new(ErrorKind::Unsupported, "out of reach");
        let is_three_bytes = |_: &usize, buffer: &AnyBuffer| buffer.bytes().len() == 3;
        transport
            .expect_check_buffer()
            .withf(is_three_bytes)
            .returning(move |_, _| Err(unreachable()));
        transport
            .expect_register()
            .once()
            .returning(move |_, _| Err(unreachable()));
        transport.expect_discard().once().return_const(());
    });
    let refusal = |len| {
        endpoint
            .isend(vec![0u8; len], 1, 0)
            .unwrap_err()
            .error
            .kind()
    };
    assert_eq!(refusal(3), ErrorKind::Unsupported);
    assert_eq!(refusal(1025), ErrorKind::InvalidInput);
    assert_eq!(
        endpoint.pool::<u8>(1, 1).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    notices.arrive(Route::new(1, 0), 1);
    let short = endpoint.probe(1, 0, LONG)?.recv(vec![0u8; 2]).unwrap_err();
    assert_eq!(short.error.kind(), ErrorKind::InvalidInput);
    drop(short);
    endpoint.close()
}

#[test]
fn the_transport_is_not_asked_about_a_lost_peer() -> Result<()> {
    let (endpoint, notices) = scripted(|transport, _| {
        let is_alive = |route: &Route, _: &Envelope| route.peer == 2;
        transport
            .expect_discard()
            .withf(is_alive)
            .once()
            .return_const(());
    });
    for (peer, id) in [(1, 1), (1, 2), (1, 3), (2, 4)] {
        notices.arrive(Route::new(peer, 0), id);
    }
    let first = endpoint.probe(1, 0, LONG)?;
    let second = endpoint.probe(1, 0, LONG)?;
    notices.push(Notice::Lost(1, broken()));
    let error = pollster::block_on(endpoint.probe_async(1, 9, LONG)).unwrap_err();
    assert_eq!(error.to_string(), "probe on rank 0: the cable is cut");
    assert_eq!(
        first.recv(vec![0u8; 4]).unwrap_err().error.kind(),
        ErrorKind::Disconnected
    );
    drop(second);
    assert!(endpoint.try_probe(1, 0).is_err() && endpoint.isend(vec![0u8], 1, 0).is_err());
    drop(endpoint.probe(2, 0, LONG)?);
    endpoint.close()
}

#[test]
fn a_channel_keeps_its_order_when_a_later_receive_ends_first() -> Result<()> {
    let (endpoint, notices) = scripted(|transport, notices| {
        let mut first = None;
        transport
            .expect_recv()
            .times(2)
            .returning(move |id, _, _, buffer| match first.take() {
                None => first = Some((id, buffer)),
                Some((earlier, its_buffer)) => {
                    notices.push(Notice::Finished(id, buffer));
                    notices.push(Notice::Failed(earlier, broken(), Some(its_buffer)));
                }
            });
    });
    let mut channel = endpoint.channel(1, "tokens", 1)?;
    let tag = Tag::named("tokens");
    for id in [1, 2] {
        notices.arrive(Route { peer: 1, tag }, id);
        assert_eq!(endpoint.next_event(LONG)?.kind, EventKind::MessageWaiting);
        channel.recv(vec![0u8; 4], id)?;
        channel.rearm(EventKind::MessageWaiting);
    }
    let ends =
        std::iter::from_fn(|| channel.finished_recv()).map(|end| (end.user, end.result.is_ok()));
    assert_eq!(Vec::from_iter(ends), [(1, false), (2, true)]);
    Ok(())
}

/// The receives that the transport has been given.
type Fetches = mpsc::Receiver<(Id, AnyBuffer)>;

/// An endpoint on which a receive has given up. The transport has its fetch of message 1.
fn with_unfinished_fetch() -> Result<(Endpoint, Notices, Fetches)> {
    let (started, fetches) = mpsc::channel();
    let (endpoint, notices) = scripted(|transport, _| {
        let keep = move |id, _, _, buffer| started.send((id, buffer)).unwrap();
        transport.expect_recv().returning(keep);
    });
    notices.arrive(Route::new(1, 0), 1);
    drop(endpoint.recv::<i8>(1, 0, LONG).unwrap_err());
    assert_eq!(endpoint.try_recv::<u8>(1, 0)?, None);
    Ok((endpoint, notices, fetches))
}

#[test]
fn a_probe_takes_over_an_unfinished_fetch_and_other_calls_move_on() -> Result<()> {
    let (endpoint, notices, fetches) = with_unfinished_fetch()?;
    let land = |byte| {
        let (id, mut buffer) = fetches.recv_timeout(LONG).unwrap();
        buffer.bytes_mut().fill(byte);
        Notice::Finished(id, buffer)
    };
    let first = land(1);
    notices.arrive(Route::new(1, 0), 2);
    thread::scope(|scope| {
        let other = scope.spawn(|| pollster::block_on(endpoint.recv_async::<u8>(1, 0, LONG)));
        thread::sleep(Duration::from_millis(20));
        let mut request = endpoint.probe(1, 0, LONG)?.recv(vec![9u8; 5])?;
        notices.push(land(2));
        assert_eq!(other.join().unwrap()?, [2; 4]);
        assert!(request.query().is_none());
        notices.push(first);
        assert_eq!(request.wait(LONG)?, [1, 1, 1, 1, 9]);
        Ok::<_, Error>(())
    })?;
    endpoint.close()
}

#[test]
fn a_failed_fetch_fails_the_call_that_wants_it() -> Result<()> {
    for probes in [false, true] {
        let (endpoint, notices, fetches) = with_unfinished_fetch()?;
        let mut request = None;
        if probes {
            request = Some(endpoint.probe(1, 0, LONG)?.recv(vec![9u8; 5])?);
        }
        let (id, buffer) = fetches.recv_timeout(LONG).unwrap();
        notices.push(Notice::Failed(id, broken(), Some(buffer)));
        notices.push(Notice::Lost(1, broken()));
        if let Some(mut request) = request {
            assert_eq!(request.wait(LONG).unwrap_err().buffer, Some(vec![9; 5]));
        }
        let error = endpoint.recv::<u8>(1, 0, LONG).unwrap_err();
        assert_eq!(error.to_string(), "recv on rank 0: the cable is cut");
        endpoint.close()?;
    }
    Ok(())
}
