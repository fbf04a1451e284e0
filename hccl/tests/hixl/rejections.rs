//! Peers and options that are refused before a link exists.

use std::{net::TcpStream, thread, time::Duration};

use hccl::{ErrorKind, Result, Secret, link::Link};
use rustix::net::{self, AddressFamily, SocketType};
use serde_json::{Value, json};
use test_support::{assert_fails, assert_invalid, assert_mentions};

use crate::{fixture::*, wire::*};

const REMEDY: [&str; 2] = ["CS engine", r#"ASCEND_LOCAL_COMM_RES='{"version":"1.2"}'"#];

fn hello(name: &str, card: usize, timeout: i64) -> Value {
    connect_message(name, &description(card, true), timeout)
}

#[test]
fn it_takes_one_address_and_a_waiver() -> Result<()> {
    let builder = Memory::new(0).builder();
    let secret = Secret::new("it would protect nothing")?;
    let clues = &["no authentication", "Secret::waived()"];
    assert_invalid(builder.serve_hixl("127.0.0.1:0", &secret), clues);
    let server = serve(&builder);
    assert_invalid(builder.connect_hixl(server.local_addr(), &secret), clues);
    for everywhere in ["0.0.0.0:0", "[::]:0", "[::ffff:0.0.0.0]:0"] {
        assert_invalid(
            builder.serve_hixl(everywhere, &Secret::waived()),
            &["every address"],
        );
        assert_invalid(server.announce(everywhere), &["every address"]);
    }
    let taken = builder.serve_hixl(server.local_addr(), &Secret::waived());
    assert_fails(taken, ErrorKind::Unavailable, &["listening on"]);
    Ok(())
}

#[test]
fn a_wrong_request_is_refused_with_its_cause_and_learns_no_address() -> Result<()> {
    let server = Memory::new(1).serve();
    let memory = Memory::new(0);
    let link = memory.connect(server.local_addr())?;
    let with_description = |change: &dyn Fn(&mut Value)| {
        let mut description = description(0, false);
        change(&mut description);
        connect_message("client", &description, 1000).to_string()
    };
    let requests: [(i32, String, &[&str]); 12] = [
        (5, String::new(), &REMEDY),
        (6, String::new(), &REMEDY),
        (
            1,
            with_description(&|it| *it = json!({ "version": "1.3" })),
            &REMEDY,
        ),
        (77, "{}".into(), &["unknown type 77"]),
        (1, "[".repeat(100_000), &["malformed"]),
        (2, "{}".into(), &["channel_id"]),
        (
            1,
            hello("client", 1, 1000).to_string(),
            &["card 1", "another device"],
        ),
        (
            1,
            hello(&"x".repeat(120), 0, 1000).to_string(),
            &["too long"],
        ),
        (1, hello("a\0b", 0, 1000).to_string(), &["unprintable"]),
        (
            1,
            with_description(&|it| it["version"] = json!("7.0")),
            &["7.0", "1.0 and 1.2"],
        ),
        (
            1,
            with_description(&|it| it["server_list"] = json!([])),
            &["exactly one device"],
        ),
        (
            1,
            with_description(&|it| it["server_list"][0]["device"][0]["device_id"] = json!("x")),
            &["device_id"],
        ),
    ];
    for (kind, body, clues) in requests {
        let mut wire = Wire::dial(server.local_addr());
        wire.write(&frame(V9_0, kind, body.as_bytes()));
        let status = wire.expect(V9_0, 3);
        assert_eq!(status["error_code"], 103_900, "{status}");
        assert_mentions(&status["error_message"].as_str().unwrap(), clues);
        assert_mentions(&server.last_refusal().unwrap(), clues);
        assert_eq!(wire.rest(), b"");
    }
    assert_eq!(memory.get(&link)?, pattern(1));
    link.close()
}

#[test]
fn junk_and_stalled_callers_delay_no_other() -> Result<()> {
    let server = Memory::new(1).serve();
    let address = server.local_addr();
    let length = |length: u64| [V9_0, &length.to_le_bytes()].concat();
    for junk in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        length(3),
        length((1 << 20) + 1),
        length(u64::MAX),
    ] {
        let mut wire = Wire::dial(address);
        wire.write(&junk);
        assert_eq!(wire.rest(), b"");
        assert_mentions(&server.last_refusal().unwrap(), &["announced a frame"]);
    }
    // More than are kept: silent ones, and ones that stop within a frame.
    let _stalled = Vec::from_iter((0..150).map(|index| {
        let mut wire = Wire::dial(address);
        wire.write(&length(1 << 20)[..index % 13]);
        wire
    }));
    // This one gets an answer, and never connects its device.
    let mut preparing = Wire::dial(address);
    preparing.send(V9_0, 1, &hello("stalled", 2, i32::MAX.into()));
    preparing.expect(V9_0, 1);

    let memory = Memory::new(0);
    let link = memory.connect(address)?;
    assert_eq!(memory.get(&link)?, pattern(1));
    assert_eq!(server.clients().len(), 1);
    link.close()?;
    assert_fails(
        server.close(),
        ErrorKind::Timeout,
        &["stalled", "Region::deregister"],
    );
    Ok(())
}

#[test]
fn a_series_of_stalled_callers_does_not_put_off_the_fence() {
    let served = Memory::new(1);
    let region = served.region();
    let server = served.serve();
    let mut stalled = Wire::dial(server.local_addr());
    stalled.send(V9_0, 1, &hello("stalled", 2, 3000));
    stalled.expect(V9_0, 1);
    assert_fails(region.deregister(), ErrorKind::NotReady, &["connecting"]);

    let mut next = Wire::dial(server.local_addr());
    next.send(V9_0, 1, &hello("next", 3, 60_000));
    assert_ne!(next.expect(V9_0, 3)["error_code"], 0);
    eventually(|| region.deregister().is_ok());
}

#[test]
fn the_stalled_callers_of_one_host_leave_room_for_another() {
    let server = Memory::new(1).serve();
    let call = |mut wire: Wire, name| {
        wire.send(V9_0, 1, &hello(name, 2, 60_000));
        wire
    };
    let mut first = call(Wire::dial(server.local_addr()), "stalled");
    first.expect(V9_0, 1);
    // All but one of these wait for the first one's name.
    let _others = Vec::from_iter((0..32).map(|_| call(Wire::dial(server.local_addr()), "stalled")));
    eventually(|| server.last_refusal().is_some());
    assert_mentions(
        &server.last_refusal().unwrap(),
        &["32 of them from the host"],
    );

    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &std::net::SocketAddr::from(([127, 0, 0, 2], 0))).unwrap();
    net::connect(&socket, &server.local_addr()).unwrap();
    call(Wire::new(TcpStream::from(socket)), "other").expect(V9_0, 1);
}

#[test]
fn a_clients_timeout_is_capped() {
    let server = serve(
        &Memory::new(1)
            .builder()
            .with_timeout(Duration::from_secs(2)),
    );
    // To HCCL, -1 means for ever, and 0 two minutes.
    let callers = [i64::MAX, i32::MAX.into(), 0, -1].map(|timeout| {
        let mut wire = Wire::dial(server.local_addr());
        wire.send(V9_0, 1, &hello(&timeout.to_string(), 0, timeout));
        wire
    });
    for mut wire in callers {
        let status = match wire.try_recv(V9_0).unwrap() {
            (1, _) => wire.expect(V9_0, 3),
            // On a busy host, making the communicator may take all the time.
            (_, status) => status,
        };
        assert_eq!(status["error_code"], 103_901, "{status}");
    }
}

#[test]
fn another_host_cannot_end_a_clients_link() -> Result<()> {
    let server = Memory::new(1).serve();
    let memory = Memory::new(0);
    let link = memory.connect(server.local_addr())?;
    let name = &server.clients()[0];
    for (kind, request) in [
        (1, hello(name, 0, 1000)),
        (2, json!({ "channel_id": name })),
    ] {
        let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::bind(&socket, &std::net::SocketAddr::from(([127, 0, 0, 2], 0))).unwrap();
        net::connect(&socket, &server.local_addr()).unwrap();
        let mut wire = Wire::new(TcpStream::from(socket));
        wire.send(V9_0, kind, &request);
        assert_eq!(wire.expect(V9_0, 3)["error_code"], 103_903);
    }
    assert_eq!(memory.get(&link)?, pattern(1));
    link.close()
}

/// Connects to a server that answers with `bytes`.
fn connect_to_script(bytes: Vec<u8>) -> Result<Link> {
    let (listener, address) = listen();
    let server = thread::spawn(move || {
        let mut wire = Wire::accept(&listener);
        wire.expect(V9_0, 1);
        wire.write(&bytes);
        wire.rest();
    });
    let outcome = Memory::new(0).connect(address);
    server.join().unwrap();
    outcome
}

#[test]
fn a_wrong_answer_is_refused_with_its_cause() {
    let answer = |change: &dyn Fn(&mut Value)| {
        let mut answer = hello("server", 1, 0);
        change(&mut answer);
        frame(V9_0, 1, answer.to_string().as_bytes())
    };
    let region = |start, end, kind| {
        answer(&|it| {
            it["addrs"] = json!([{ "start_addr": start, "end_addr": end, "mem_type": kind }])
        })
    };
    let answers: [(Vec<u8>, &[&str]); 6] = [
        // The CS engine's `CreateChannelResp`.
        (frame(V9_0, 2, &503_900u32.to_le_bytes()), &REMEDY),
        (b"SSH-2.0-OpenSSH_9.2\r\n".to_vec(), &["no frame of HIXL"]),
        (
            [V9_0, &u64::MAX.to_le_bytes()].concat(),
            &["announced a frame"],
        ),
        (region(u64::MAX, 5, 0), &["region that cannot be"]),
        (region(5, 6, 2), &["region that cannot be"]),
        (
            answer(&|it| it["comm_res"] = json!(description(0, true).to_string())),
            &["card 0"],
        ),
    ];
    for (bytes, clues) in answers {
        assert_fails(connect_to_script(bytes), ErrorKind::Refused, clues);
    }
    // The failure ends the wait for the devices, which would time out only after a minute.
    let failure = frame(V9_0, 3, status(203_900).to_string().as_bytes());
    let outcome = connect_to_script([answer(&|_| ()), failure].concat());
    assert_fails(outcome, ErrorKind::Unavailable, &["203900", "server's log"]);
}

#[test]
fn a_server_that_stalls_or_hangs_up_ends_the_wait() {
    let builder = Memory::new(0).builder();
    let (listener, address) = listen();
    let hasty = builder.clone().with_timeout(Duration::from_secs(1));
    assert_fails(
        hasty.connect_hixl(address, &Secret::waived()),
        ErrorKind::Timeout,
        &["with_timeout"],
    );

    drop(listener);
    let (listener, address) = listen();
    let server = thread::spawn(move || listener.incoming().take(2).for_each(drop));
    let outcome = builder.connect_hixl(address, &Secret::waived());
    assert_fails(
        outcome,
        ErrorKind::Refused,
        &["both of HIXL's dialects", "find_engines"],
    );
    server.join().unwrap();
}
