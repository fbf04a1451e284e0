//! The decode worker. It holds all heads, and gets each from the prefill worker that has it.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use hccl::{
    DataType, Device, Secret,
    link::{Link, RemoteTensor, hixl},
};
use zeromq::{ReqSocket, Socket, SocketRecv, SocketSend};

use crate::{
    cache::{Cache, Model, ROLES},
    protocol::{ACK, Metadata, TransferParams, done_request, metadata_request},
};

const TIMEOUT: Duration = Duration::from_secs(20);
const ELEMENT_SIZE: usize = size_of::<hccl::bf16>();

/// A prefill worker.
struct Worker<'a> {
    host: &'a str,
    port: u16,
    engine_id: &'a str,
}

impl<'a> Worker<'a> {
    fn of(params: &'a TransferParams, rank: u16) -> Result<Self> {
        let node = params
            .remote_multi_nodes_meta_mapping
            .get(&rank.to_string());
        Ok(Self {
            host: node.map_or(&params.remote_host, |node| &node.host),
            port: params
                .remote_port
                .checked_add(rank)
                .context("remote_port is too high")?,
            engine_id: node.map_or(&params.remote_engine_id, |node| &node.engine_id),
        })
    }

    /// One exchange on its side channel.
    async fn ask(&self, request: Vec<u8>) -> Result<Vec<u8>> {
        let Self { host, port, .. } = self;
        let endpoint = if host.contains(':') {
            format!("tcp://[{host}]:{port}")
        } else {
            format!("tcp://{host}:{port}")
        };
        let exchange = async {
            let mut socket = ReqSocket::new();
            socket.connect(&endpoint).await?;
            socket.send(request.into()).await?;
            let reply = socket.recv().await?;
            anyhow::Ok(reply.get(0).context("the reply is empty")?.to_vec())
        };
        let reply = tokio::time::timeout(TIMEOUT, exchange).await;
        let reply = reply.unwrap_or_else(|late| Err(late.into()));
        reply.with_context(|| format!("asking the prefill worker at {endpoint}"))
    }
}

/// Returns the checksum of the request's blocks.
pub async fn pull(device: Device, model: &Model, params: &TransferParams) -> Result<u64> {
    let workers = (0..params.remote_ptp_size).map(|rank| Worker::of(params, rank));
    let workers = workers.collect::<Result<Vec<_>>>()?;
    let mut outcome = read_blocks(device, model, params, &workers).await;
    // Also after a failure, or prefill holds the blocks until its own timeout.
    for worker in &workers {
        let released = worker.ask(done_request(&params.remote_request_id)).await;
        outcome = outcome.and_then(|checksum| {
            ensure!(
                released? == ACK,
                "a prefill worker did not acknowledge the request's end"
            );
            Ok(checksum)
        });
    }
    outcome
}

async fn read_blocks(
    device: Device,
    model: &Model,
    params: &TransferParams,
    workers: &[Worker<'_>],
) -> Result<u64> {
    let [remote_blocks] = &params.remote_block_ids[..] else {
        bail!("this example takes a model with one group of layers");
    };
    ensure!(
        !workers.is_empty() && (params.remote_pcp_size, params.remote_dcp_size) == (1, 1),
        "this example takes a prefill with tensor parallelism only"
    );
    let blocks = Vec::from_iter(0..remote_blocks.len());
    let cache = Cache::new(device, model, blocks.len())?;
    let builder = Link::builder(device)
        .with_cache(&cache.paged)
        .with_timeout(TIMEOUT);
    let mut next_head = 0;
    for (rank, worker) in workers.iter().enumerate() {
        let heads = model.heads_of(rank, workers.len())?;
        if heads.start < next_head {
            continue;
        }
        next_head = heads.end;
        let metadata: Metadata = rmp_serde::from_slice(&worker.ask(metadata_request()).await?)
            .context("the worker's metadata is not that of vllm-ascend 0.23")?;
        ensure!(
            metadata.engine_id == worker.engine_id,
            "the prefill worker has restarted since the request, whose blocks are lost"
        );
        let tensors = tensors_of(&metadata, model, heads)?;

        // A server would keep each link and its remote cache for later requests.
        let engine = hixl::find_engines((worker.host, metadata.te_rpc_port), TIMEOUT)?[0];
        let link = builder.connect_hixl(engine, &Secret::waived())?;
        let remote = link.describe_remote_cache("kv", metadata.num_blocks, tensors)?;
        link.pull(&cache.paged, &blocks, &remote, remote_blocks)?
            .await?;
        link.close()?;
    }
    cache.checksum(&blocks)
}

/// The tensors of a worker that has `heads`. vllm-ascend checks no shape, so this checks what it can.
fn tensors_of(
    metadata: &Metadata,
    model: &Model,
    heads: Range<usize>,
) -> Result<Vec<RemoteTensor>> {
    let layout = model.layout(heads);
    let block_bytes = layout.block_stride() * ELEMENT_SIZE;
    let groups = metadata.kv_group2layeridx.values();
    let layers = groups.flat_map(|(group, indices)| group.layer_names.iter().zip(indices));
    let layers = BTreeMap::from_iter(layers);
    ensure!(
        (layers.len(), metadata.block_size) == (model.layers, model.block_size),
        "the worker has {} layers and blocks of {} tokens; check --layers and --block-size",
        layers.len(),
        metadata.block_size
    );
    let mut tensors = Vec::new();
    for layer in 0..model.layers {
        let name = Model::layer_name(layer);
        let index = **layers
            .get(&name)
            .with_context(|| format!("the worker lacks {name}"))?;
        let addresses = pair(&metadata.kv_caches_base_addr, index)?;
        let strides = pair(&metadata.block_strides, index)?;
        let lens = pair(&metadata.block_lens, index)?;
        ensure!(
            lens == [block_bytes; 2] && pair(&metadata.block_size_scale, index)? == [1; 2],
            "the blocks of {name} have {lens:?} bytes or are subdivided, where the model's have \
             {block_bytes}; check --heads and --head-len"
        );
        for ((role, address), stride) in ROLES.into_iter().zip(addresses).zip(strides) {
            ensure!(
                stride.is_multiple_of(ELEMENT_SIZE),
                "{name} has a stride of {stride} bytes"
            );
            let layout = layout.clone().with_block_stride(stride / ELEMENT_SIZE);
            tensors.push(RemoteTensor::new(
                layer,
                role,
                DataType::Bf16,
                address,
                &layout,
            ));
        }
    }
    Ok(tensors)
}

/// A layer's values for its keys and its values.
fn pair<T: Copy>(by_layer: &[Vec<T>], index: usize) -> Result<[T; 2]> {
    let pair = by_layer.get(index).and_then(|it| it[..].try_into().ok());
    pair.with_context(|| format!("the worker's layer {index} does not have two tensors"))
}
