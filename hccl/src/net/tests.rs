use std::{
    future::poll_fn,
    io::Write,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    sync::mpsc,
    thread,
    time::Duration,
};

use super::*;
use crate::{ErrorKind, Result};
use acl::internal::Deadline;

const PROTOCOL: Protocol = Protocol {
    name: "test",
    version: 1,
    max_message: 1 << 20,
};

fn soon() -> Deadline {
    Deadline::after(Duration::from_secs(20))
}

fn secret() -> Secret {
    Secret::new("open sesame").unwrap()
}

fn listen() -> (Listener, [Address; 1]) {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into();
    let listener = Listener::bind(&address, PROTOCOL, &secret()).unwrap();
    let address = listener.address().clone();
    (listener, [address])
}

/// Runs `intrude` against a listener, and then requires a good client to be the one accepted.
fn pair_after<T: Send>(intrude: impl FnOnce(&[Address; 1]) -> T + Send) -> (Channel, Channel) {
    let (mut listener, address) = listen();
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            let intruders = intrude(&address);
            (
                connect(&address, PROTOCOL, &secret(), &7, soon()).unwrap(),
                intruders,
            )
        });
        let (accepted, request) = listener.accept::<u32>(soon()).unwrap();
        assert_eq!(request, 7);
        (accepted, client.join().unwrap().0)
    })
}

fn raw([address]: &[Address; 1], bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address.to_string()).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

#[test]
fn foreign_silent_and_truncated_clients_do_not_keep_out_a_good_one() {
    pair_after(|address| {
        let mut intruders: Vec<_> = (0..150).map(|_| raw(address, b"")).collect();
        intruders.push(raw(address, b"GET / HTTP/1.1\r\n\r\n"));
        intruders.push(raw(address, b"hccl-rs\x01te"));
        drop(raw(address, b"hccl"));
        intruders
    });
}

#[test]
fn clients_that_know_the_secret_but_send_no_valid_request_are_skipped() {
    pair_after(|[address]| {
        let oversized = Header {
            kind: 1,
            len: u32::MAX,
        }
        .to_bytes();
        [
            &b""[..],
            &oversized,
            b"\x01\x02\0\0\0{]",
            b"\x01\x09\0\0\0 8",
        ]
        .map(|bytes| {
            let socket = Socket::dial(address, soon()).unwrap();
            handshake::as_client(&socket, PROTOCOL, &secret(), soon()).unwrap();
            socket.write_all(bytes, soon()).unwrap();
            socket
        })
    });
}

#[test]
fn a_client_is_told_why_it_is_refused() {
    pair_after(|address| {
        let newer = Protocol {
            version: 2,
            ..PROTOCOL
        };
        for (protocol, secret, why) in [
            (
                PROTOCOL,
                Secret::new("guess").unwrap(),
                "another shared secret",
            ),
            (PROTOCOL, Secret::waived(), "this end has none"),
            (newer, secret(), "speaks test 1.1, and this end test 1.2"),
        ] {
            let error = connect(address, protocol, &secret, &8, soon()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Refused);
            assert!(error.to_string().contains(why), "{error}");
        }
    });
}

#[test]
fn a_listener_that_echoes_the_clients_proof_is_refused() {
    let impostor = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = [impostor.local_addr().unwrap().into()];
    thread::spawn(move || {
        let (stream, _) = impostor.accept().unwrap();
        std::io::copy(&mut &stream, &mut &stream)
    });
    let error = connect(&address, PROTOCOL, &secret(), &7, soon()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
}

#[test]
fn a_secret_is_never_empty_or_printed() {
    assert_eq!(
        Secret::new(" \n").unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert!(!format!("{:?}", secret()).contains("sesame"));
}

#[test]
fn messages_sent_before_a_close_arrive_in_order() -> Result<()> {
    let (near, far) = pair_after(|_| ());
    let near = Connection::<String>::start(Framed::new(near, Duration::MAX), |_| Ok(true), |_| ())?;
    let far = Connection::<String>::start(Framed::new(far, Duration::MAX), |_| Ok(true), |_| ())?;
    let error = far.send(&"x".repeat(1 << 20)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    far.send(&"x".repeat(900_000))?;
    assert_eq!(near.recv(soon())?.unwrap().len(), 900_000);
    far.send(&"last".into())?;
    drop(far);
    assert_eq!(
        pollster::block_on(poll_fn(|cx| near.poll_recv(cx, soon())))?.unwrap(),
        "last"
    );
    assert_eq!(
        near.recv(soon()).unwrap_err().kind(),
        ErrorKind::Disconnected
    );
    Ok(())
}

#[test]
fn a_frozen_peer_is_found_and_an_idle_one_is_not() -> Result<()> {
    let timeout = Duration::from_secs(2);
    let (near, far) = pair_after(|_| ());
    let idle = Connection::<u8>::start(Framed::new(near, timeout), |_| Ok(true), |_| ())?;
    let _beating = Connection::<u8>::start(Framed::new(far, timeout), |_| Ok(true), |_| ())?;

    let (near, _frozen) = pair_after(|_| ());
    let (report, reported) = mpsc::channel();
    let on_failure = move |error: &crate::Error| report.send(error.clone()).unwrap();
    let watching = Connection::<u8>::start(
        Framed::new(near, timeout + Heartbeat::INTERVAL),
        |_| Ok(true),
        on_failure,
    )?;
    let error = reported.recv_timeout(soon().remaining()).unwrap();
    assert!(error.to_string().contains("silent"), "{error}");
    assert_eq!(
        watching.send(&1).unwrap_err().kind(),
        ErrorKind::Disconnected
    );
    idle.check()
}
