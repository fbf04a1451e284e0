//! A peer that knows the secret, and then breaks the protocol or stops.

use std::{net::Ipv4Addr, os::fd::OwnedFd, thread, time::Duration};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

use super::{
    acceptor::{self, Acceptor, Hello},
    wire::{self, Offer, Outbox},
};
use crate::{
    ErrorKind, Result, Secret,
    messaging::{Config, Endpoint, Envelope, Listener, payload::WireEnvelope, transport::Tag},
    net::{self, Address},
};
use acl::internal::Deadline;

const LONG: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(20);
/// Longer than any test may take.
const FOREVER: Duration = Duration::from_secs(300);
const LIMIT: usize = 100_000;
const CLIENT: Hello = Hello {
    rank: 1,
    size: 2,
    max_message: usize::MAX,
    link: None,
};
const SERVER: Hello = Hello { rank: 0, ..CLIENT };

fn wire_envelope(id: u64, len: usize) -> WireEnvelope {
    WireEnvelope::new(Tag(0), Envelope::of(&vec![0u8; len], id))
}

fn offer(frames: &mut Outbox, id: u64, len: usize) {
    let wire_envelope = wire_envelope(id, len);
    let location = [0; 2];
    frames.push(
        wire::OFFER,
        &Offer {
            wire_envelope,
            location,
        },
        &[],
    );
}

fn assert_refused(words: &str, write: fn(&mut Outbox)) -> Result<()> {
    let secret = Secret::new("open sesame")?;
    let deadline = Deadline::after(LONG);
    let mut listener = Listener::bind((Ipv4Addr::LOCALHOST, 0), &secret)?;
    let address = listener.local_addr().into();
    let peer = thread::spawn(move || -> Result<()> {
        let mut channel = acceptor::call(&[address], &secret, CLIENT, deadline)?.channel;
        channel.send(&(), deadline)?;
        channel.recv::<()>(deadline)?;
        let mut frames = Outbox::default();
        write(&mut frames);
        while !frames.is_empty() && frames.write(channel.socket(), &[]).is_ok() {
            thread::yield_now();
        }
        channel.socket().skip_to_end(deadline);
        Ok(())
    });
    let config = Config::new()
        .with_max_message(LIMIT)
        .with_peer_timeout(LONG);
    let error = listener
        .accept(&config, LONG)?
        .probe(1, 1, LONG)
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::Refused && error.to_string().contains(words),
        "{error:?}"
    );
    peer.join().unwrap()
}

#[test]
fn an_announced_size_is_checked_before_anything_is_kept() -> Result<()> {
    assert_refused("above the limit of 100000", |frames| {
        offer(frames, 1, LIMIT + 1)
    })?;
    assert_refused("4294967295 bytes", |frames| {
        frames.begin(wire::INLINE, u32::MAX as usize)
    })?;
    assert_refused("more than may be waiting", |frames| {
        for id in 0..=(wire::INLINE_WINDOW / wire::MAX_INLINE) as u64 {
            frames.push(
                wire::INLINE,
                &wire_envelope(id, wire::MAX_INLINE),
                &[0; wire::MAX_INLINE],
            );
        }
    })
}

#[test]
fn frames_that_make_no_sense_end_the_connection() -> Result<()> {
    assert_refused("kind 99", |frames| frames.begin(99, 0))?;
    assert_refused("kind 5", |frames| frames.push(wire::CHUNK, &0u8, &[]))?;
    assert_refused("cannot have", |frames| frames.push(wire::TAKEN, &7u64, &[]))?;
    assert_refused("cannot have", |frames| frames.push(wire::PULL, &7u64, &[]))?;
    assert_refused("contradicts", |frames| {
        frames.push(wire::INLINE, &wire_envelope(1, 2), &[0; 3])
    })?;
    assert_refused("contradicts", |frames| {
        (0..2).for_each(|_| offer(frames, 1, 8))
    })
}

#[test]
fn a_client_that_stops_after_its_greeting_holds_up_neither_accept_nor_others() -> Result<()> {
    let secret = Secret::new("open sesame")?;
    let config = Config::new().with_timeout(LONG).with_peer_timeout(FOREVER);
    let deadline = Deadline::after(LONG);
    let mut listener = Listener::bind((Ipv4Addr::LOCALHOST, 0), &secret)?;
    let address = listener.local_addr();
    thread::scope(|scope| {
        let frozen = scope.spawn(|| acceptor::call(&[address.into()], &secret, CLIENT, deadline));
        while !frozen.is_finished() {
            let error = listener.accept(&config, SHORT).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout);
        }
        let _frozen = frozen.join().unwrap()?;
        let client = scope.spawn(|| Endpoint::connect(address, &secret, &config).map(drop));
        listener.accept(&config, LONG)?;
        assert!(!deadline.passed());
        client.join().unwrap()
    })
}

#[test]
fn connect_gives_up_on_a_server_that_stops_after_its_answer() -> Result<()> {
    let secret = Secret::new("open sesame")?;
    let hasty = Config::new()
        .with_timeout(Duration::from_secs(1))
        .with_peer_timeout(FOREVER);
    let deadline = Deadline::after(LONG);
    let anywhere = Address::Tcp((Ipv4Addr::LOCALHOST, 0).into());
    let listener = net::Listener::bind(&anywhere, wire::PROTOCOL, &secret)?;
    let address = listener.address().as_tcp().unwrap();
    let mut acceptor = Acceptor::new(listener);
    let client = thread::spawn(move || Endpoint::connect(address, &secret, &hasty));
    let mut answered = Vec::new();
    while !client.is_finished() {
        answered.extend(acceptor.answer(SERVER, Deadline::after(SHORT)));
        assert!(!deadline.passed());
    }
    let error = client.join().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    Ok(())
}

#[test]
fn a_local_call_gives_up_on_a_full_backlog_and_reaches_a_listener() -> Result<()> {
    let secret = Secret::new("open sesame")?;
    let address = [Address::unique_local()?];
    let listen_without_room = |name: &str| -> rustix::io::Result<OwnedFd> {
        let fd = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
        rustix::net::bind(&fd, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        rustix::net::listen(&fd, 0)?;
        Ok(fd)
    };
    let _frozen = listen_without_room(&address[0].to_string()[1..]).unwrap();
    // The first call fills the backlog.
    for _ in 0..3 {
        let error = acceptor::call(&address, &secret, CLIENT, Deadline::after(SHORT)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
    }

    let address = [Address::unique_local()?];
    let deadline = Deadline::after(LONG);
    let mut acceptor = Acceptor::new(net::Listener::bind(&address[0], wire::PROTOCOL, &secret)?);
    let client = thread::spawn(move || acceptor::call(&address, &secret, CLIENT, deadline));
    let _answered = acceptor.answer(SERVER, deadline)?;
    client.join().unwrap().map(drop)
}
