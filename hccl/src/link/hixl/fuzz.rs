//! The parsers of all that a peer sends, for the targets in `fuzz/`.

use super::{
    end::CommName,
    frame::{Dialect, Frame, Framing, Parsed},
    message::{Answer, Connect, Note, NoteAck, Request},
    mooncake::parse_engines,
    table::Description,
};

/// Two ends to merge a peer's description with: one in a super pod, and one not.
const ENDS: [&str; 2] = [
    r#"{"version":"1.0","server_list":[{"server_id":"127.0.0.1","device":[{"device_id":"1"}]}]}"#,
    r#"{"version":"1.2","server_list":[{"server_id":"127.0.0.1","device":[{"device_id":"1",
        "super_device_id":"1","device_ip":"192.0.2.1"}]}],
        "super_pod_list":[{"super_pod_id":"0","server_list":[{"server_id":"127.0.0.1"}]}]}"#,
];

/// Reads `bytes` as a frame of each framing.
pub fn frame(bytes: &[u8]) {
    for framing in [
        Framing::Setup(Dialect::of(bytes)),
        Framing::Established,
        Framing::Mooncake,
    ] {
        match framing.parse(bytes) {
            // Reading makes progress, and stops at the largest frame.
            Ok(Parsed::Needs(len)) => assert!(bytes.len() < len && len <= 16 + (4 << 20)),
            Ok(Parsed::Whole(frame)) => message(frame.kind, &frame.body),
            Err(_) => {}
        }
    }
}

/// Reads `body` as each message that has the type `kind`.
pub fn message(kind: i32, body: &[u8]) {
    let frame = Frame {
        kind,
        body: body.to_vec(),
    };
    if let Ok(Request::Connect(request)) = Request::parse(&frame) {
        connect(&request);
    }
    if let Ok(Answer::Status(status)) = Answer::parse(&frame) {
        let _ = status.check("link");
    }
    let _ = (
        Note::parse(&frame),
        frame.json::<NoteAck>(),
        Note::from_bytes(body, 0),
    );
    assert!(!parse_engines(&frame).is_ok_and(|engines| engines.is_empty()));
}

fn connect(message: &Connect) {
    let _ = CommName::new(Dialect::V9_0, &message.channel_id, "127.0.0.1:1");
    assert!(
        message
            .regions()
            .iter()
            .flatten()
            .all(|it| !it.bytes.is_empty())
    );
    description(&message.comm_res);
}

/// Reads `text` as a peer's device. Both ends must make the same table of it.
pub fn description(text: &str) {
    let Ok(peer) = Description::parse(text) else {
        return;
    };
    for end in ENDS.map(|end| Description::parse(end).expect("it is valid")) {
        match (end.merge(&peer), peer.merge(&end)) {
            (Ok(ours), Ok(theirs)) => {
                assert_eq!((&ours.text, ours.rank), (&theirs.text, 1 - theirs.rank));
                assert!(ours.table.len() == 2 && !ours.text.contains('\0'));
            }
            (ours, theirs) => assert!(ours.is_err() && theirs.is_err()),
        }
    }
}
