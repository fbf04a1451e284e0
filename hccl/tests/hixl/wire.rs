//! HIXL's frames and messages as its source writes them, with only `std` and untyped JSON.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
};

use serde_json::{Value, json};

use crate::fixture::TIMEOUT;

/// What precedes the length in each kind of frame.
pub type Prefix = &'static [u8];
pub const V9_0: Prefix = &[0xd1, 0xc2, 0xb3, 0xa4];
pub const V8_5: Prefix = &[];
/// HIXL leaves the padding after this magic number uninitialised.
pub const LINKED: Prefix = &[0xd4, 0xc3, 0xb2, 0xa1, 0x55, 0x7f, 0, 0];

pub fn frame(prefix: Prefix, kind: i32, body: &[u8]) -> Vec<u8> {
    let length = body.len() as u64 + 4;
    [prefix, &length.to_le_bytes(), &kind.to_le_bytes(), body].concat()
}

/// The `comm_res` of a card of this host, in a super pod or not.
pub fn description(card: usize, has_pod: bool) -> Value {
    let card = card.to_string();
    let mut table = json!({
        "server_count": "1",
        "server_list": [{ "device": [{ "device_id": card, "rank_id": "-1" }], "server_id": "127.0.0.1" }],
        "status": "completed",
        "version": "1.0",
    });
    if has_pod {
        table["version"] = json!("1.2");
        table["server_list"][0]["device"][0]["super_device_id"] = json!(card);
        table["super_pod_list"] =
            json!([{ "server_list": [{ "server_id": "127.0.0.1" }], "super_pod_id": "0" }]);
    }
    table
}

pub fn connect_message(name: &str, description: &Value, timeout: i64) -> Value {
    json!({
        "addrs": [],
        "channel_id": name,
        "comm_res": description.to_string(),
        "share_handles": [],
        "timeout": timeout,
    })
}

pub fn status(code: u32) -> Value {
    json!({ "error_code": code, "error_message": "" })
}

pub fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub struct Wire(pub TcpStream);

impl Wire {
    pub fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    pub fn dial(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    pub fn accept(listener: &TcpListener) -> Self {
        Self::new(listener.accept().unwrap().0)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    pub fn read(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn read_length(&mut self) -> usize {
        u64::from_le_bytes(self.read(8).try_into().unwrap()) as usize
    }

    pub fn send(&mut self, prefix: Prefix, kind: i32, message: &Value) {
        self.write(&frame(prefix, kind, message.to_string().as_bytes()));
    }

    /// The next frame, unless its header is not of this kind, which makes HIXL drop the socket.
    pub fn try_recv(&mut self, prefix: Prefix) -> Option<(i32, Value)> {
        let magic_len = prefix.len().min(4);
        if self.read(prefix.len())[..magic_len] != prefix[..magic_len] {
            return None;
        }
        let length = Some(self.read_length()).filter(|&length| length <= 1 << 20)?;
        let kind = i32::from_le_bytes(self.read(4).try_into().unwrap());
        Some((
            kind,
            serde_json::from_slice(&self.read(length - 4)).unwrap(),
        ))
    }

    /// The next frame, which must be of type `kind`. Heartbeats before it are checked and skipped.
    #[track_caller]
    pub fn expect(&mut self, prefix: Prefix, kind: i32) -> Value {
        loop {
            let (found, message) = self.try_recv(prefix).expect("a wrong header");
            if found == kind {
                return message;
            }
            assert_eq!((prefix, found, message), (LINKED, 1, json!({ "msg": 72 })));
        }
    }

    /// Waits for the other end to close, and gives what it sent before.
    #[track_caller]
    pub fn rest(&mut self) -> Vec<u8> {
        let mut rest = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut rest) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        rest
    }
}
