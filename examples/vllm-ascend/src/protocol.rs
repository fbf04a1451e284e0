//! vllm-ascend's own messages. They change with each of its releases.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

/// A request on the side channel is a MessagePack array that starts with one of these, as bytes.
pub const GET_METADATA: &[u8] = b"get_meta_msg";
pub const DONE: &[u8] = b"done_recving_msg";
/// The reply to [`DONE`]. It is not MessagePack.
pub const ACK: &[u8] = b"ACK";

/// What prefill's HTTP answer says of a request, and the proxy copies into decode's request.
#[derive(Serialize, Deserialize)]
pub struct TransferParams {
    pub do_remote_prefill: bool,
    pub do_remote_decode: bool,
    /// A list for each group of layers.
    pub remote_block_ids: Vec<Vec<usize>>,
    pub remote_engine_id: String,
    pub remote_request_id: String,
    pub remote_host: String,
    /// The side channel of worker 0. The others follow it.
    pub remote_port: u16,
    /// Prefill's tensor parallelism, and its two kinds of context parallelism.
    pub remote_ptp_size: u16,
    pub remote_pcp_size: usize,
    pub remote_dcp_size: usize,
    pub remote_block_size: usize,
    pub num_prompt_blocks: usize,
    pub last_token_id: u32,
    /// By worker, if they are on several hosts.
    #[serde(default)]
    pub remote_multi_nodes_meta_mapping: BTreeMap<String, Node>,
}

#[derive(Serialize, Deserialize)]
pub struct Node {
    pub host: String,
    pub engine_id: String,
}

/// The reply to [`GET_METADATA`]. Its nested lists go by layer, and then by tensor.
#[derive(Serialize, Deserialize)]
pub struct Metadata {
    pub engine_id: String,
    /// The port of Mooncake's handshake.
    pub te_rpc_port: u16,
    /// Each group's layers, and their indices in the lists.
    pub kv_group2layeridx: BTreeMap<usize, (Group, Vec<usize>)>,
    pub block_size: usize,
    pub num_blocks: usize,
    pub kv_caches_base_addr: Vec<Vec<u64>>,
    /// A tensor's blocks for each of the scheduler's.
    pub block_size_scale: Vec<Vec<usize>>,
    /// These two are in bytes.
    pub block_lens: Vec<Vec<usize>>,
    pub block_strides: Vec<Vec<usize>>,
}

#[derive(Serialize, Deserialize)]
pub struct Group {
    pub layer_names: Vec<String>,
    pub kv_cache_spec_type: String,
}

/// A request on the side channel.
#[derive(Deserialize)]
pub struct Request {
    pub kind: serde_bytes::ByteBuf,
    pub request_id: String,
    /// In [`DONE`], if several decode workers read from one of prefill: by port, how many.
    #[serde(default)]
    pub readers: BTreeMap<u16, Readers>,
}

#[derive(Deserialize)]
pub struct Readers {
    pub num: usize,
}

pub fn metadata_request() -> Vec<u8> {
    rmp_serde::to_vec(&(Bytes::new(GET_METADATA), "")).expect("it has only bytes and text")
}

pub fn done_request(request_id: &str) -> Vec<u8> {
    let request = (Bytes::new(DONE), request_id, BTreeMap::<u16, ()>::new());
    rmp_serde::to_vec(&request).expect("it has only bytes and text")
}
