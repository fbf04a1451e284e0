//! Callers and messages that are refused, while a live link goes on.

use std::{io::Write, net::TcpStream, thread, time::Duration};

use hccl::{ErrorKind, Result, Secret};
use test_support::{assert_fails, assert_invalid};

use crate::{
    fixture::*,
    relay::{HANDSHAKE, Relay},
};

fn frame(announced: usize, body: &str) -> Vec<u8> {
    [&[1][..], &(announced as u32).to_le_bytes(), body.as_bytes()].concat()
}

fn message(body: &str) -> Vec<u8> {
    frame(body.len(), body)
}

/// Bytes that are no message, and what the end that reads them says.
fn bad_frames() -> [(Vec<u8>, ErrorKind, &'static str); 5] {
    use ErrorKind::{Disconnected, Refused};
    [
        (b"GET / HTTP/1.1\r\n\r\n".into(), Refused, "unknown kind"),
        (message("\u{1}junk"), Refused, "malformed"),
        (message(r#"{"other": 1}"#), Refused, "malformed"),
        (frame(u32::MAX as usize, ""), Refused, "above the limit"),
        (frame(100, r#"{"Notif"#), Disconnected, ""),
    ]
}

#[test]
fn rejected_callers_harm_neither_links_nor_later_callers() -> Result<()> {
    let a = End::new(0, 64)?;
    let b = End::new(1, 64)?;
    let listener = listen(&b.builder());
    let caller = a.builder();
    let address = listener.local_addr();
    let (near, far) = connect_to(&listener, || caller.connect(address, &secret()))?;

    let (later, _far) = connect_to(&listener, || {
        let _silent = TcpStream::connect(address).unwrap();
        for junk in [&b"\x16\x03\x01 a TLS hello"[..], b"hccl-r", &[0; 100_000]] {
            let _ = TcpStream::connect(address).unwrap().write_all(junk);
        }
        let wrong = caller.connect(address, &Secret::new("a guess")?);
        assert_fails(wrong, ErrorKind::Refused, &["another shared secret"]);
        let waived = caller.connect(address, &Secret::waived());
        assert_fails(waived, ErrorKind::Refused, &["has a shared secret"]);

        // These know the secret, but their first message is spoiled.
        let hello = |catalog: &str| {
            let place = r#"{"card": 0, "forces_roce": false}"#;
            message(&format!(
                r#"{{"place": {place}, "catalog": {{{catalog}}}}}"#
            ))
        };
        let backwards = r#""regions": {"kv": {"bytes": {"start": 9, "end": 1}, "host": false}}"#;
        let out_of_range = r#""regions": {}, "caches": {"c": {"data_type": "u8", "block_bytes": 1,
            "blocks": 1, "tensors_per_layer": 0, "tensors": [18446744073709551615]}}"#;
        let catalogs = [
            hello(&format!(r#"{backwards}, "caches": {{}}"#)),
            hello(out_of_range),
        ];
        for bytes in bad_frames()
            .map(|(bytes, ..)| bytes)
            .into_iter()
            .chain(catalogs)
        {
            let relay = Relay::new(address, HANDSHAKE);
            let through = relay.address;
            thread::spawn(move || relay.end_with(&bytes));
            let error = caller.connect(through, &secret()).unwrap_err();
            assert_ne!(error.kind(), ErrorKind::Timeout, "{error}");
            assert_works(&near, &a, &b);
        }
        caller.connect(address, &secret())
    })?;
    assert_works(&later, &a, &b);
    assert_works(&far, &b, &a);
    Ok(())
}

#[test]
fn a_bad_message_ends_its_own_link_only() -> Result<()> {
    let a = End::new(0, 64)?;
    let b = End::new(1, 64)?;
    let listener = listen(&b.builder());
    let (_near, healthy) = connect_to(&listener, || {
        a.builder().connect(listener.local_addr(), &secret())
    })?;
    let long = format!(
        r#"{{"Notification": {{"token": 0, "bytes": {:?}}}}}"#,
        [0; 4097]
    );
    let long = (message(&long), ErrorKind::Refused, "4097 bytes");
    for (bytes, kind, clue) in bad_frames().into_iter().chain([long]) {
        let relay = Relay::new(listener.local_addr(), usize::MAX);
        let (near, far) = connect_to(&listener, || a.builder().connect(relay.address, &secret()))?;
        relay.silence();
        near.notify(b"lost")?;
        relay.end_with(&bytes);
        assert_fails(far.notification(TIMEOUT), kind, &[clue]);
        assert_works(&healthy, &b, &a);
    }
    Ok(())
}

#[test]
fn waiting_for_nobody_ends_by_the_deadline() -> Result<()> {
    let end = End::new(0, 8)?;
    let moment = Duration::from_millis(50);
    let listener = listen(&end.builder());
    assert_fails(
        listener.accept(moment),
        ErrorKind::Timeout,
        &["nobody connected"],
    );
    let unanswered = end
        .builder()
        .with_timeout(moment)
        .connect(listener.local_addr(), &secret());
    assert_fails(unanswered, ErrorKind::Timeout, &[]);
    Ok(())
}

#[test]
fn two_ends_on_one_card_are_told_the_remedy() -> Result<()> {
    let a = End::new(2, 8)?;
    let b = End::new(2, 8)?;
    let listener = listen(&b.builder());
    thread::scope(|scope| {
        let accepting = scope.spawn(|| listener.accept(TIMEOUT));
        let called = a.builder().connect(listener.local_addr(), &secret());
        for outcome in [called, accepting.join().unwrap()] {
            assert_invalid(outcome, &["card 2", "another device"]);
        }
    });
    Ok(())
}
