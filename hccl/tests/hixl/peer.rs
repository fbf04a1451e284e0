//! A HIXL engine made of sockets and HCCL's C calls. It runs in a process of its own, as HIXL would.

use std::{
    ffi::{CString, c_void},
    net::{SocketAddr, TcpListener},
    ptr,
};

use cann_sys::{
    HcclCommConfig, HcclDataType, HcclMem, HcclMemType, HcclOneSideOpDesc, HcclPrepareConfig,
    HcclResult,
};
use hccl::{Chip, Result, internal::prelude::*};
use serde_json::{Value, json};
use test_support::process::{TestProcess, next_line, report, role};

use crate::{fixture::*, wire::*};

/// Makes a C call of `$peer`'s device, which must succeed.
macro_rules! c {
    ($peer:expr, $name:ident($($argument:expr),*)) => {
        c!($peer, $name($($argument),*) == HcclResult::HCCL_SUCCESS)
    };
    ($peer:expr, $name:ident($($argument:expr),*) == $success:expr) => {{
        let device = $peer.memory.stream.device();
        let function = device.api().$name.unwrap();
        // SAFETY: each call below passes live handles, and pointers to values that outlast it.
        let code = device.with_context(|| Ok(unsafe { function($($argument),*) })).unwrap();
        assert_eq!(code, $success, stringify!($name));
    }};
}

/// Runs `ours` here and `theirs` in another process, which talk by lines.
pub fn with_peer(
    variables: &[(&str, &str)],
    theirs: impl FnOnce(),
    ours: impl FnOnce(&mut TestProcess) -> Result<()>,
) -> Result<()> {
    if role().as_deref() == Some("peer") {
        theirs();
        report("done");
        return Ok(());
    }
    let mut process = TestProcess::start("peer", variables);
    ours(&mut process)?;
    assert_eq!(process.next_report(), "done");
    process.finish();
    Ok(())
}

pub fn next_address() -> SocketAddr {
    next_line().unwrap().parse().unwrap()
}

pub struct Peer {
    pub memory: Memory,
    card: usize,
    handle: *mut c_void,
}

pub struct PeerLink {
    pub wire: Wire,
    /// The other end's connect message.
    pub hello: Value,
    comm: *mut c_void,
    other_rank: u32,
}

impl Peer {
    pub fn new(card: usize) -> Self {
        let memory = Memory::new(card);
        let mem = HcclMem {
            type_: HcclMemType::HCCL_MEM_TYPE_DEVICE,
            addr: memory.buffer.as_raw(),
            size: LEN as u64,
        };
        let mut this = Self {
            memory,
            card,
            handle: ptr::null_mut(),
        };
        c!(this, HcclRegisterGlobalMem(&mem, &mut this.handle));
        this
    }

    pub fn description(&self) -> Value {
        description(
            self.card,
            self.memory.stream.device().chip() == Some(Chip::A3),
        )
    }

    pub fn connect(&self, dialect: Prefix, name: &str, server: SocketAddr) -> PeerLink {
        let mut wire = Wire::dial(server);
        wire.send(
            dialect,
            1,
            &connect_message(name, &self.description(), 60_000),
        );
        let hello = wire.expect(dialect, 1);
        assert_eq!(hello["channel_id"], server.to_string());
        assert_eq!(hello["share_handles"], json!([]));
        let mut link = self.link(wire, hello, dialect, name, &server.to_string());
        assert_eq!(link.wire.expect(dialect, 3), status(0));
        link
    }

    /// Drops callers of the other dialect, and links the first of this one.
    pub fn accept(&self, dialect: Prefix, listener: &TcpListener) -> PeerLink {
        let (mut wire, hello) = loop {
            let mut wire = Wire::accept(listener);
            if let Some((kind, hello)) = wire.try_recv(dialect) {
                assert_eq!(kind, 1);
                break (wire, hello);
            }
        };
        assert_eq!(
            (&hello["addrs"], &hello["share_handles"]),
            (&json!([]), &json!([]))
        );
        assert!((1..=60_000).contains(&hello["timeout"].as_i64().unwrap()));
        let name = listener.local_addr().unwrap().to_string();
        let start = self.memory.buffer.as_raw().addr();
        let mut answer = connect_message(&name, &self.description(), 0);
        answer["addrs"] = json!([{ "start_addr": start, "end_addr": start + LEN, "mem_type": 0 }]);
        wire.send(dialect, 1, &answer);
        let client = hello["channel_id"].as_str().unwrap().to_owned();
        let mut link = self.link(wire, hello, dialect, &client, &name);
        link.wire.send(dialect, 3, &status(0));
        link
    }

    /// Both cards are of this host, so the merged table is ours with the other's card added.
    fn link(
        &self,
        wire: Wire,
        hello: Value,
        dialect: Prefix,
        client: &str,
        server: &str,
    ) -> PeerLink {
        let theirs: Value = hello["comm_res"].as_str().unwrap().parse().unwrap();
        let mut table = self.description();
        let other_card = theirs["server_list"][0]["device"][0]["device_id"]
            .as_str()
            .unwrap();
        assert_eq!(
            theirs,
            description(other_card.parse().unwrap(), table["version"] == "1.2")
        );
        let other_rank = u32::from(other_card > self.card.to_string().as_str());
        let cards = table["server_list"][0]["device"].as_array_mut().unwrap();
        cards.insert(
            other_rank as usize,
            theirs["server_list"][0]["device"][0].clone(),
        );
        cards[0]["rank_id"] = json!("0");
        cards[1]["rank_id"] = json!("1");
        let table = CString::new(table.to_string()).unwrap();
        let prefix = if dialect == V9_0 { "hixl_" } else { "" };
        let name = format!("{prefix}{client}_{server}");
        let mut config = HcclCommConfig::portable(u32::MAX);
        for (to, byte) in config.hcclCommName.iter_mut().zip(name.bytes()) {
            *to = byte as _;
        }
        let mut comm = ptr::null_mut();
        let rank = 1 - other_rank;
        c!(
            self,
            HcclCommInitClusterInfoMemConfig(table.as_ptr(), rank, &mut config, &mut comm)
        );
        c!(self, HcclCommBindMem(comm, self.handle));
        c!(
            self,
            HcclCommPrepare(comm, &HcclPrepareConfig::default(), 60)
        );
        PeerLink {
            wire,
            hello,
            comm,
            other_rank,
        }
    }

    fn descriptor(&self, link: &PeerLink) -> HcclOneSideOpDesc {
        let region = &link.hello["addrs"][0];
        let start = region["start_addr"].as_u64().unwrap() as usize;
        assert_eq!(
            *region,
            json!({ "start_addr": start, "end_addr": start + LEN, "mem_type": 0 })
        );
        HcclOneSideOpDesc {
            localAddr: self.memory.buffer.as_raw(),
            remoteAddr: ptr::without_provenance_mut(start),
            count: LEN as u64,
            dataType: HcclDataType::HCCL_DATA_TYPE_UINT8,
        }
    }

    /// All of the server's first region.
    pub fn get(&self, link: &PeerLink) -> Vec<u8> {
        let mut all = self.descriptor(link);
        let stream = self.memory.stream.as_raw();
        self.memory.write(&[0; LEN]);
        c!(
            self,
            HcclBatchGet(link.comm, link.other_rank, &mut all, 1, stream)
        );
        c!(self, aclrtSynchronizeStreamWithTimeout(stream, 60_000) == 0);
        self.memory.read()
    }

    pub fn put(&self, link: &PeerLink, bytes: &[u8]) {
        let mut all = self.descriptor(link);
        let stream = self.memory.stream.as_raw();
        self.memory.write(bytes);
        c!(
            self,
            HcclBatchPut(link.comm, link.other_rank, &mut all, 1, stream)
        );
        c!(self, aclrtSynchronizeStreamWithTimeout(stream, 60_000) == 0);
    }

    /// Destroys the communicator, and then closes the socket.
    pub fn destroy(&self, link: PeerLink) {
        c!(self, HcclCommUnbindMem(link.comm, self.handle));
        c!(self, HcclCommDestroy(link.comm));
    }

    /// The client's part of a disconnect.
    pub fn disconnect(&self, link: PeerLink, dialect: Prefix, name: &str) {
        let mut second = Wire::dial(link.wire.0.peer_addr().unwrap());
        second.send(dialect, 2, &json!({ "channel_id": name }));
        self.destroy(link);
        assert_eq!(second.expect(dialect, 3), status(0));
    }

    /// The server's part.
    pub fn accept_disconnect(&self, link: PeerLink, dialect: Prefix, listener: &TcpListener) {
        let mut second = Wire::accept(listener);
        let request = second.expect(dialect, 2);
        assert_eq!(request, json!({ "channel_id": link.hello["channel_id"] }));
        self.destroy(link);
        second.send(dialect, 3, &status(0));
    }
}

impl PeerLink {
    /// Sends a note, and waits for its acknowledgement.
    pub fn notify(&mut self, id: u64, name: &str, message: &str) {
        let note = json!({ "name": name, "notify_msg": message, "req_id": id });
        self.wire.send(LINKED, 4, &note);
        assert_eq!(self.wire.expect(LINKED, 5), json!({ "req_id": id }));
    }
}
