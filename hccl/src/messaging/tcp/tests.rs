//! A peer that knows the secret, and then breaks the protocol.

use std::{net::Ipv4Addr, thread, time::Duration};

use super::{
    door::{self, Hello},
    wire::{self, Offer, Outbox},
};
use crate::{
    ErrorKind, Result, Secret,
    messaging::{Config, Envelope, Listener, payload::Label, transport::Tag},
    net::Deadline,
};

const LONG: Duration = Duration::from_secs(60);
const LIMIT: usize = 100_000;

fn label(id: u64, len: usize) -> Label {
    Label::new(Tag(0), Envelope::of(&vec![0u8; len], id))
}

fn offer(frames: &mut Outbox, id: u64, len: usize) {
    let (label, place) = (label(id, len), [0; 2]);
    frames.push(wire::OFFER, &Offer { label, place }, &[]);
}

fn assert_refused(words: &str, write: fn(&mut Outbox)) -> Result<()> {
    let (secret, deadline) = (Secret::new("open sesame")?, Deadline::after(LONG));
    let mut listener = Listener::bind((Ipv4Addr::LOCALHOST, 0), &secret)?;
    let address = listener.local_addr().into();
    let peer = thread::spawn(move || -> Result<()> {
        let hello = Hello {
            rank: 1,
            size: 2,
            max_message: usize::MAX,
            link: None,
        };
        let mut channel = door::call(&[address], &secret, hello, deadline)?.channel;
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
                &label(id, wire::MAX_INLINE),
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
        frames.push(wire::INLINE, &label(1, 2), &[0; 3])
    })?;
    assert_refused("contradicts", |frames| {
        (0..2).for_each(|_| offer(frames, 1, 8))
    })
}
