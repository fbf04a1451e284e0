//! The prefill worker, with no tensor parallelism. Its request's blocks hold a pattern.

use std::{net::SocketAddr, process, time::Duration};

use anyhow::{Context, Result, bail};
use hccl::{Device, Secret, bf16, link::Link};
use zeromq::{Endpoint, RouterSocket, Socket, SocketRecv, SocketSend};

use crate::{
    cache::{Cache, Model},
    protocol::{ACK, DONE, GET_METADATA, Group, Metadata, Request, TransferParams},
};

const BLOCKS: usize = 8;
const REQUEST_BLOCKS: [usize; 4] = [5, 6, 1, 3];
const REQUEST_ID: &str = "request-1";
/// How long the blocks are held for a decode worker that never comes.
const HOLD: Duration = Duration::from_secs(480);

/// Returns the checksum of the request's blocks, once decode has them.
pub async fn serve(device: Device, model: &Model, address: SocketAddr) -> Result<u64> {
    let cache = Cache::new(device, model, BLOCKS)?;
    let pattern = (0..cache.memory.len()).map(|i| bf16::from_bits((i % 32_003) as u16));
    cache
        .stream
        .upload_into(&Vec::from_iter(pattern), &mut cache.memory.view_mut())?;
    // Decode is not ordered after our streams, so the blocks must be complete before it is told.
    let checksum = cache.checksum(&REQUEST_BLOCKS)?;

    let builder = Link::builder(device).with_cache(&cache.paged);
    let server = builder.serve_hixl((address.ip(), 0), &Secret::waived())?;
    let session = server.announce((address.ip(), 0))?;
    let mut side_channel = RouterSocket::new();
    let Endpoint::Tcp(_, port) = side_channel.bind(&format!("tcp://{address}")).await? else {
        bail!("the side channel is not on TCP");
    };

    // Decode caches the metadata by this id, so each start needs a new one.
    let engine_id = format!("hccl-rs-{}-{}", process::id(), server.local_addr());
    let metadata =
        rmp_serde::to_vec_named(&metadata_of(&cache, model, &engine_id, session.port()))?;
    let params = TransferParams {
        do_remote_prefill: true,
        do_remote_decode: false,
        remote_block_ids: vec![REQUEST_BLOCKS.into()],
        remote_engine_id: engine_id,
        remote_request_id: REQUEST_ID.into(),
        remote_host: address.ip().to_string(),
        remote_port: port,
        remote_ptp_size: 1,
        remote_pcp_size: 1,
        remote_dcp_size: 1,
        remote_block_size: model.block_size,
        num_prompt_blocks: REQUEST_BLOCKS.len(),
        last_token_id: 0,
        remote_multi_nodes_meta_mapping: Default::default(),
    };
    println!("{}", serde_json::to_string(&params)?);

    let answering = tokio::time::timeout(HOLD, answer(&mut side_channel, port, &metadata));
    answering
        .await
        .context("no decode worker finished the request")??;
    side_channel.close().await;
    Ok(checksum)
}

/// Answers on the side channel until every reader of the request is done.
async fn answer(socket: &mut RouterSocket, port: u16, metadata: &[u8]) -> Result<()> {
    let mut done = 0;
    loop {
        // The frames are the sender's identity, an empty one, and the request.
        let mut message = socket.recv().await?;
        let body = message.split_off(message.len() - 1);
        let request = body
            .get(0)
            .map(|bytes| rmp_serde::from_slice::<Request>(bytes));
        let (reply, is_over) = match request {
            Some(Ok(request)) if request.kind == GET_METADATA => (metadata, false),
            Some(Ok(request)) if request.kind == DONE => {
                done += usize::from(request.request_id == REQUEST_ID);
                (
                    ACK,
                    done >= request.readers.get(&port).map_or(1, |it| it.num.max(1)),
                )
            }
            _ => {
                eprintln!("ignored a message that is not of vllm-ascend 0.23");
                continue;
            }
        };
        message.push_back(reply.to_vec().into());
        if let Err(error) = socket.send(message).await {
            eprintln!("a decode worker left before its answer: {error}");
        }
        if is_over {
            return Ok(());
        }
    }
}

fn metadata_of(cache: &Cache, model: &Model, engine_id: &str, te_rpc_port: u16) -> Metadata {
    let start = cache.memory.as_raw().addr();
    let address = |tensor| (start + tensor * cache.tensor_len * size_of::<bf16>()) as u64;
    let everywhere = |value| vec![vec![value; 2]; model.layers];
    let block_bytes = cache.block_len * size_of::<bf16>();
    let layers = 0..model.layers;
    let group = Group {
        layer_names: layers.clone().map(Model::layer_name).collect(),
        kv_cache_spec_type: "FullAttentionSpec".into(),
    };
    Metadata {
        engine_id: engine_id.into(),
        te_rpc_port,
        kv_group2layeridx: [(0, (group, layers.clone().collect()))].into(),
        block_size: model.block_size,
        num_blocks: BLOCKS,
        kv_caches_base_addr: layers
            .map(|it| vec![address(2 * it), address(2 * it + 1)])
            .collect(),
        block_size_scale: everywhere(1),
        block_lens: everywhere(block_bytes),
        block_strides: everywhere(block_bytes),
    }
}
