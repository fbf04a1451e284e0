//! Mooncake's handshake, in both directions.

use std::{net::SocketAddr, thread};

use hccl::{ErrorKind, Result, link::hixl::find_engines};
use serde_json::{Value, json};
use test_support::assert_fails;

use crate::{fixture::*, wire::*};

fn mooncake_frame(kind: u8, message: &Value) -> Vec<u8> {
    let body = format!("{message}\n");
    [
        &(body.len() as u64 + 1).to_le_bytes()[..],
        &[kind],
        body.as_bytes(),
    ]
    .concat()
}

fn recv_metadata(wire: &mut Wire) -> Value {
    let length = wire.read_length();
    let content = wire.read(length);
    assert_eq!(content[0], 1);
    serde_json::from_slice(&content[1..]).unwrap()
}

fn segment(protocol: &str, endpoints: &[&str]) -> Value {
    json!({
        "buffers": [{ "addr": 1u64 << 60, "device_id": 1, "length": 4096, "name": "*" }],
        "devices": [],
        "name": "127.0.0.1:15001",
        "protocol": protocol,
        "rank_info": { "deviceIp": "", "endpoints": endpoints, "rankId": u32::MAX },
        "tcp_data_port": 0,
    })
}

fn find_in(reply: Vec<u8>) -> Result<Vec<SocketAddr>> {
    let (listener, address) = listen();
    let mooncake = thread::spawn(move || {
        let mut wire = Wire::accept(&listener);
        assert!(recv_metadata(&mut wire).is_object());
        wire.write(&reply);
    });
    let engines = find_engines(address, TIMEOUT);
    mooncake.join().unwrap();
    engines
}

#[test]
fn engines_are_found() -> Result<()> {
    let names = ["127.0.0.1:20001", "[::1]:20101"];
    let engines = find_in(mooncake_frame(1, &segment("ascend", &names)))?;
    assert_eq!(engines, names.map(|name| name.parse().unwrap()));
    for (reply, clue) in [
        (mooncake_frame(1, &segment("rdma", &names)), "\"rdma\""),
        (mooncake_frame(1, &segment("ascend", &[])), "no HIXL engine"),
        (mooncake_frame(1, &segment("ascend", &["node"])), "\"node\""),
        (mooncake_frame(1, &json!(7)), "malformed"),
        (mooncake_frame(0, &json!({})), "type 0"),
        (u64::MAX.to_le_bytes().to_vec(), "te_rpc_port"),
        (Vec::new(), "te_rpc_port"),
    ] {
        assert_fails(find_in(reply), ErrorKind::Refused, &[clue]);
    }
    Ok(())
}

#[test]
fn a_server_is_announced() -> Result<()> {
    let memory = Memory::new(1);
    let server = memory.serve();
    let session = server.announce("127.0.0.1:0")?;
    let _stalled = Wire::dial(session);
    for junk in [
        mooncake_frame(2, &json!({})),
        0u64.to_le_bytes().into(),
        [0xff; 8].into(),
    ] {
        let mut wire = Wire::dial(session);
        wire.write(&junk);
        assert_eq!(wire.rest(), b"");
    }
    let mut wire = Wire::dial(session);
    wire.write(&mooncake_frame(1, &segment("ascend", &["127.0.0.1:20001"])));
    let expected = json!({
        "buffers": [{ "addr": memory.buffer.as_raw().addr(), "device_id": 0, "length": LEN, "name": "*" }],
        "name": session.to_string(),
        "protocol": "ascend",
        "rank_info": { "endpoints": [server.local_addr().to_string()] },
    });
    assert_eq!(recv_metadata(&mut wire), expected);
    assert_eq!(find_engines(session, TIMEOUT)?, [server.local_addr()]);
    server.close()
}
