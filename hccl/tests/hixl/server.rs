//! Our server, with the independent peer or our own client.

use std::time::Duration;

use hccl::{
    Device, ErrorKind, Result,
    link::{Link, Region},
};
use serde_json::json;
use test_support::{
    assert_fails, assert_invalid,
    process::{alone, next_line, report, role},
};

use crate::{fixture::*, peer::*, wire::*};

const NAME: &str = "127.0.0.1";

/// The peer on `card` reads and writes the region on `device`, again and again under one name.
fn serve_both_dialects(variables: &[(&str, &str)], device: usize, card: usize) -> Result<()> {
    let theirs = || {
        let peer = Peer::new(card);
        let address = next_address();
        for (round, dialect) in [V9_0, V8_5, V9_0].into_iter().enumerate() {
            let mut link = peer.connect(dialect, NAME, address);
            assert_eq!(peer.get(&link), pattern(device + round));
            link.wire.send(LINKED, 1, &json!({ "msg": 72 }));
            peer.put(&link, &pattern(device + round + 1));
            link.notify(u64::MAX, "round", &round.to_string());
            next_line();
            peer.disconnect(link, dialect, NAME);
        }
    };
    with_peer(variables, theirs, |client| {
        let memory = Memory::new(device);
        let server = memory.serve();
        client.send_line(&server.local_addr().to_string());
        for round in 0..3 {
            let note = pollster::block_on(server.notification_async(TIMEOUT))?;
            assert_eq!(
                [note.client, note.name, note.message],
                [NAME, "round", &round.to_string()]
            );
            assert_eq!(memory.read(), pattern(device + round + 1));
            assert_eq!(server.clients(), [NAME]);
            client.send_line("go on");
        }
        eventually(|| server.clients().is_empty());
        assert!(server.last_refusal().is_none());
        server.close()
    })
}

#[test]
fn it_serves_both_dialects() -> Result<()> {
    serve_both_dialects(&[], 1, 0)
}

fn serve_card_9_from_card_10(chip: &str) -> Result<()> {
    let variables = [("HCCL_MOCK_SOC", chip), ("HCCL_MOCK_DEVICES", "16")];
    let body = || serve_both_dialects(&variables, 10, 9);
    if role().as_deref() == Some("peer") {
        return body();
    }
    alone(&variables, body);
    Ok(())
}

#[test]
fn card_10_is_rank_0_beside_card_9_on_a3() -> Result<()> {
    serve_card_9_from_card_10("Ascend910_9391")
}

#[test]
fn card_10_is_rank_0_beside_card_9_on_a2() -> Result<()> {
    serve_card_9_from_card_10("Ascend910B3")
}

#[test]
fn a_client_that_restarts_replaces_its_link() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(0);
        let address = next_address();
        let first = peer.connect(V9_0, NAME, address);
        // The socket stays open, as that of a host which has lost power does.
        let mut stale = Wire(first.wire.0.try_clone().unwrap());
        peer.destroy(first);
        let second = peer.connect(V9_0, NAME, address);
        assert_eq!(stale.rest(), b"");
        assert_eq!(peer.get(&second), pattern(1));
        report("replaced");
    };
    with_peer(&[], theirs, |client| {
        let server = Memory::new(1).serve();
        client.send_line(&server.local_addr().to_string());
        assert_eq!(client.next_report(), "replaced");
        // It exits without a disconnect.
        eventually(|| server.clients().is_empty());
        server.close()
    })
}

#[test]
fn closing_fails_while_a_client_may_still_write() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(0);
        let address = next_address();
        let mut link = peer.connect(V9_0, NAME, address);
        link.notify(1, "", "linked");
        let request = link.wire.expect(LINKED, 6);
        assert_eq!(request["channel_id"], address.to_string());
        let decline = json!({
            "can_disconnect": true, "channel_id": request["channel_id"], "disconnected": false,
            "error_code": 503_900, "error_message": "Disconnect callback not set",
            "req_id": request["req_id"],
        });
        link.wire.send(LINKED, 7, &decline);
        next_line();
    };
    with_peer(&[], theirs, |client| {
        let memory = Memory::new(1);
        let region = memory.region();
        let server = memory.serve();
        client.send_line(&server.local_addr().to_string());
        server.notification(TIMEOUT)?;
        assert_fails(
            server.close(),
            ErrorKind::Timeout,
            &[NAME, "declined", "Region::deregister"],
        );
        client.send_line("exit");
        region.deregister()
    })
}

#[test]
fn frames_of_one_client_touch_no_memory_and_harm_no_other() -> Result<()> {
    let theirs = || {
        let peer = Peer::new(0);
        let address = next_address();
        let mut link = peer.connect(V9_0, NAME, address);
        let start = link.hello["addrs"][0]["start_addr"].as_u64().unwrap();
        for transfer_type in 1..=8 {
            let staged = json!({
                "buffer_addr": start + 1, "buffer_lens": [500], "dst_addrs": [start], "req_id": 1,
                "src_addrs": [start + 2], "timeout": 1000, "total_buffer_len": 500,
                "transfer_type": transfer_type,
            });
            link.wire.send(LINKED, 2, &staged);
        }
        link.wire
            .write(&frame(LINKED, 99, b"a type of a later release"));
        (0..4096).for_each(|id| link.notify(id, "", "unread"));
        link.wire.send(
            LINKED,
            4,
            &json!({ "name": "", "notify_msg": "one more", "req_id": 0 }),
        );
        link.wire.write(b"GET / HTTP/1.1\r\n");
        assert_eq!(link.wire.rest(), b"", "the last note was acknowledged");
        let long = json!({ "name": "x".repeat(1025), "notify_msg": "", "req_id": 1 }).to_string();
        let oversized = [LINKED, &((4u64 << 20) + 1).to_le_bytes()].concat();
        for junk in [
            frame(LINKED, 4, b"{"),
            frame(LINKED, 4, long.as_bytes()),
            oversized,
        ] {
            peer.destroy(link);
            link = peer.connect(V9_0, NAME, address);
            link.wire.write(&junk);
            assert_eq!(link.wire.rest(), b"");
        }
        report("dropped");
    };
    with_peer(&[], theirs, |client| {
        let server = Memory::new(1).serve();
        let memory = Memory::new(2);
        let other = memory.connect(server.local_addr())?;
        client.send_line(&server.local_addr().to_string());
        assert_eq!(client.next_report(), "dropped");
        assert_eq!(memory.get(&other)?, pattern(1));
        other.notify(b"read")?;
        for _ in 0..4096 {
            assert_eq!(server.notification(TIMEOUT)?.message, "unread");
        }
        assert_eq!(server.notification(TIMEOUT)?.message, "read");
        other.close()
    })
}

#[test]
fn closing_lets_our_own_clients_finish() -> Result<()> {
    let served = Memory::new(1);
    let server = served.serve();
    let memory = Memory::new(0);
    let links = [
        memory.connect(server.local_addr())?,
        memory.connect(server.local_addr())?,
    ];
    assert_eq!(server.clients().len(), 2);
    let wait = Duration::from_millis(20);
    let nothing = pollster::block_on(server.notification_async(wait));
    assert_fails(nothing, ErrorKind::Timeout, &["no notification"]);
    let transfer = links[0].put(&memory.buffer, &links[0].remote_region("0")?, WHOLE)?;
    server.close()?;
    assert_eq!(served.read(), pattern(0));
    transfer.wait()?;
    for link in links {
        assert_fails(
            link.notification(TIMEOUT),
            ErrorKind::Disconnected,
            &["closed the link"],
        );
        link.close()?;
    }
    Ok(())
}

#[test]
fn deregistering_a_region_ends_the_servers_links() -> Result<()> {
    let served = Memory::new(1);
    let region = served.region();
    let server = served.serve();
    let memory = Memory::new(0);
    let link = memory.connect(server.local_addr())?;
    region.deregister()?;
    assert_invalid(server.notification(TIMEOUT), &["has been deregistered"]);
    assert_fails(
        link.notification(TIMEOUT),
        ErrorKind::Disconnected,
        &["closed the link"],
    );
    assert_fails(
        memory.connect(server.local_addr()),
        ErrorKind::Vendor,
        &["has been deregistered"],
    );
    server.close()
}

#[test]
fn regions_keep_the_servers_order() -> Result<()> {
    let device = Device::new(1)?;
    let mut builder = Link::builder(device);
    let mut expected = Vec::new();
    // Their names run against their addresses, and two digits would sort before one.
    for (index, name) in ('a'..='l').rev().enumerate() {
        let buffer = device.alloc_aligned::<u8>(index + 1)?;
        builder = builder.with_region(&Region::register(&name.to_string(), &buffer)?);
        builder = builder.with_region(&Region::register(&format!("same as {name}"), &buffer)?);
        expected.insert(0, (buffer.as_raw().addr(), index + 1, false));
    }
    let host = device.alloc_shared_host::<u8>(99)?;
    let server = serve(&builder.with_region(&Region::register_host("z", &host)?));
    expected.push((host.as_raw().addr(), 99, true));
    let link = Memory::new(0).connect(server.local_addr())?;
    let regions = link
        .remote_regions()
        .map(|it| (it.address(), it.byte_len(), it.is_host()));
    assert_eq!(Vec::from_iter(regions), expected);
    link.close()
}
