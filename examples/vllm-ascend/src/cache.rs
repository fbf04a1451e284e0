//! The model's shape, which no message of vllm-ascend describes, and a cache of that shape.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use clap::Args;
use hccl::{
    Device, SharedBuffer, Stream, bf16,
    link::{BlockLayout, CacheTensor, PagedCache, Region},
};

/// A layer's tensors, in vllm-ascend's order.
pub const ROLES: [&str; 2] = ["keys", "values"];

/// A model with full attention and a cache of bf16. Both ends must be given the same.
#[derive(Args)]
pub struct Model {
    #[arg(long, global = true, default_value_t = 4)]
    pub layers: usize,
    /// The key and value heads of the whole model.
    #[arg(long, global = true, default_value_t = 4)]
    pub heads: usize,
    /// The elements of a head.
    #[arg(long, global = true, default_value_t = 128)]
    pub head_len: usize,
    /// The tokens of a block.
    #[arg(long, global = true, default_value_t = 128)]
    pub block_size: usize,
}

impl Model {
    pub fn layer_name(layer: usize) -> String {
        format!("model.layers.{layer}.self_attn.attn")
    }

    /// A worker's tensors have the shape `[blocks, tokens, heads, head_len]`.
    pub fn layout(&self, heads: Range<usize>) -> BlockLayout {
        BlockLayout::tokens_first(self.block_size, heads, self.head_len)
    }

    /// The heads of one of `workers`. With more workers than heads, neighbours have the same.
    pub fn heads_of(&self, worker: usize, workers: usize) -> Result<Range<usize>> {
        ensure!(
            self.heads.is_multiple_of(workers) || workers.is_multiple_of(self.heads),
            "{workers} workers cannot share {} heads; check --heads",
            self.heads
        );
        let first = worker * self.heads / workers;
        Ok(first..first + (self.heads / workers).max(1))
    }
}

/// All heads of all layers, in one region.
pub struct Cache {
    pub stream: Stream,
    pub memory: SharedBuffer<bf16>,
    pub paged: PagedCache,
    /// The elements of a block, and of a tensor.
    pub block_len: usize,
    pub tensor_len: usize,
}

impl Cache {
    pub fn new(device: Device, model: &Model, blocks: usize) -> Result<Self> {
        let Model {
            layers,
            heads,
            head_len,
            block_size,
        } = *model;
        let len = [layers, ROLES.len(), blocks, block_size, heads, head_len]
            .into_iter()
            .try_fold(1, usize::checked_mul)
            .filter(|&len| len > 0)
            .context("a cache of this shape is empty or too large")?;
        let layout = model.layout(0..heads);
        let block_len = layout.block_stride();
        let tensor_len = blocks * block_len;
        let memory = device.alloc_aligned(len)?;
        let _region = Region::register("kv", &memory)?;
        let tensors = (0..layers * 2)
            .map(|n| CacheTensor::new(n / 2, ROLES[n % 2], &memory, n * tensor_len, &layout));
        Ok(Self {
            stream: device.new_stream()?,
            paged: PagedCache::from_tensors("kv", blocks, tensors)?,
            memory,
            block_len,
            tensor_len,
        })
    }

    /// The sum of each element's bits times its place from 1, over `blocks` of each tensor in turn.
    pub fn checksum(&self, blocks: &[usize]) -> Result<u64> {
        let elements = self.stream.download(&self.memory)?;
        let chosen = elements.chunks(self.tensor_len).flat_map(|tensor| {
            blocks
                .iter()
                .flat_map(|block| &tensor[block * self.block_len..][..self.block_len])
        });
        let terms = chosen
            .zip(1u64..)
            .map(|(it, place)| place.wrapping_mul(it.to_bits().into()));
        Ok(terms.fold(0, u64::wrapping_add))
    }
}
