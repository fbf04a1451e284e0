//! Our client, with the independent peer as its server.

use std::{net::SocketAddr, time::Duration};

use hccl::{ErrorKind, Result, Secret, link::Extent};
use serde_json::json;
use test_support::{
    assert_fails, assert_invalid,
    process::{TestProcess, next_line, report},
};

use crate::{fixture::*, peer::*, wire::*};

fn address_of(server: &mut TestProcess) -> SocketAddr {
    server.next_report().parse().unwrap()
}

/// The peer's side of a new link, and its listener.
fn accept_one(peer: &Peer, dialect: Prefix) -> (PeerLink, std::net::TcpListener) {
    let (listener, address) = listen();
    report(address);
    (peer.accept(dialect, &listener), listener)
}

#[test]
fn it_moves_data_and_notifies_in_both_dialects() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(1);
        for dialect in [V9_0, V8_5] {
            peer.memory.write(&pattern(1));
            let (mut link, listener) = accept_one(&peer, dialect);
            assert_eq!(link.wire.expect(LINKED, 1), json!({ "msg": 72 }));
            report("heartbeat");
            link.wire
                .send(LINKED, 99, &json!("a type of a later release"));
            for (name, message) in [("", "\"landed\""), ("réq", "17")] {
                let note = link.wire.expect(LINKED, 4);
                let id = &note["req_id"];
                assert_eq!(
                    note,
                    json!({ "name": name, "notify_msg": message, "req_id": id })
                );
                assert_eq!(peer.memory.read(), pattern(5));
                link.wire.send(LINKED, 5, &json!({ "req_id": id }));
            }
            peer.accept_disconnect(link, dialect, &listener);
        }
    };
    with_peer(&[], theirs, |server| {
        // The client is rank 0 of the first link, and rank 1 of the second.
        for device in [0, 2] {
            let memory = Memory::new(device);
            let link = memory.connect(address_of(server))?;
            assert_eq!(server.next_report(), "heartbeat");
            assert_eq!(memory.get(&link)?, pattern(1));
            let remote = link.remote_region("0")?;
            let outside = [Extent::new(0, 1, LEN)];
            assert_invalid(link.put(&memory.buffer, &remote, outside), &["1000"]);
            memory.write(&pattern(5));
            drop(link.put(&memory.buffer, &remote, WHOLE)?);
            for unfit in [&[0xff][..], b"a\0b\0c", &[b'x'; 1025]] {
                assert_invalid(link.notify(unfit), &["UTF-8 of up to 1024 bytes"]);
            }
            link.notify(b"\"landed\"")?;
            link.notify(["réq", "17"].join("\0").as_bytes())?;
            link.close()?;
        }
        Ok(())
    })
}

#[test]
fn it_leaves_when_the_server_asks() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(1);
        let (mut link, listener) = accept_one(&peer, V9_0);
        let name = listener.local_addr().unwrap().to_string();
        let request = json!({ "channel_id": name, "req_id": 3, "timeout": 1000 });
        link.wire.send(LINKED, 6, &request);
        peer.accept_disconnect(link, V9_0, &listener);
    };
    with_peer(&[], theirs, |server| {
        let link = Memory::new(0).connect(address_of(server))?;
        assert_fails(
            link.notification(TIMEOUT),
            ErrorKind::Disconnected,
            &["closed the link"],
        );
        link.close()
    })
}

#[test]
fn an_abort_disconnects_so_that_no_fence_is_needed() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(1);
        let (link, listener) = accept_one(&peer, V9_0);
        peer.accept_disconnect(link, V9_0, &listener);
        next_line();
    };
    with_peer(&[], theirs, |server| {
        let link = Memory::new(0).connect(address_of(server))?;
        link.abort();
        let error = link.close().unwrap_err().to_string();
        assert!(
            error.contains("aborted") && !error.contains("deregister"),
            "{error}"
        );
        server.send_line("exit");
        Ok(())
    })
}

#[test]
fn a_note_that_is_not_acknowledged_fails_the_link_and_the_server_is_told() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(1);
        let (mut link, listener) = accept_one(&peer, V9_0);
        let id = link.wire.expect(LINKED, 4)["req_id"].as_u64().unwrap();
        link.wire.send(LINKED, 5, &json!({ "req_id": id + 1 }));
        peer.accept_disconnect(link, V9_0, &listener);
    };
    with_peer(&[], theirs, |server| {
        let builder = Memory::new(0)
            .builder()
            .with_peer_timeout(Duration::from_secs(1));
        let link = builder.connect_hixl(address_of(server), &Secret::waived())?;
        link.notify(b"unread")?;
        assert_fails(
            link.notification(TIMEOUT),
            ErrorKind::Disconnected,
            &["did not acknowledge"],
        );
        Ok(())
    })
}

#[test]
fn a_slow_acknowledgement_holds_up_no_other_request() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(1);
        let (mut link, listener) = accept_one(&peer, V9_0);
        let id = link.wire.expect(LINKED, 4)["req_id"].as_u64().unwrap();
        report("noted");
        next_line();
        link.wire.send(LINKED, 5, &json!({ "req_id": id }));
        peer.accept_disconnect(link, V9_0, &listener);
    };
    with_peer(&[], theirs, |server| {
        let memory = Memory::new(0);
        let link = memory.connect(address_of(server))?;
        let remote = link.remote_regions().next().unwrap();
        let get = |request: hccl::link::RequestBuilder<'_>| {
            request.get(&mut memory.buffer.view_mut(), &remote, WHOLE)
        };
        let slow = get(link.request().with_notification(b"slow"))?;
        assert_eq!(server.next_report(), "noted");
        get(link.request())?.wait()?;
        let hasty = link.request().with_timeout(Duration::from_millis(200));
        let hasty = get(hasty.with_notification(b"withheld"))?;
        assert_fails(pollster::block_on(&hasty), ErrorKind::Timeout, &[]);
        hasty.drained().wait(TIMEOUT)?;
        assert!(!slow.query()?);
        server.send_line("acknowledge");
        slow.wait()?;
        link.close()
    })
}

#[test]
fn a_server_that_dies_or_sends_junk_fails_its_link() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(1);
        let (mut first, _listener) = accept_one(&peer, V9_0);
        first
            .wire
            .write(&[LINKED, &u64::MAX.to_le_bytes()].concat());
        let _second = accept_one(&peer, V9_0);
        next_line();
    };
    with_peer(&[], theirs, |server| {
        let memory = Memory::new(0);
        let first = memory.connect(address_of(server))?;
        let second = memory.connect(address_of(server))?;
        assert_fails(
            first.notification(TIMEOUT),
            ErrorKind::Refused,
            &["announced a frame"],
        );
        assert_eq!(memory.get(&second)?, pattern(1));
        server.send_line("exit");
        assert_fails(
            second.notification(TIMEOUT),
            ErrorKind::Disconnected,
            &["lost the peer"],
        );
        Ok(())
    })
}
