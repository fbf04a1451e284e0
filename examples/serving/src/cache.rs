//! One rank's paged KV cache, in registered device memory, with one sequence in it.

use std::ops::Range;

use anyhow::{Context, Result};
use hccl::{
    Device, SharedBuffer, Stream,
    link::{BlockLayout, CacheTensor, PagedCache, Region},
};
use ndarray::{Array2, ArrayView2};

use crate::weights::Shape;

const BLOCK_TOKENS: usize = 16;

pub struct Cache {
    stream: Stream,
    /// The keys and the values of each layer, all cut from one region.
    layers: Vec<[SharedBuffer<f32>; 2]>,
    paged: PagedCache,
    /// The elements of one token in one tensor.
    width: usize,
    free: Vec<usize>,
    /// The sequence's blocks, in order.
    blocks: Vec<usize>,
    len: usize,
}

impl Cache {
    /// Room for `sequences` of the longest length, for some of the model's `heads`.
    pub fn new(
        device: Device,
        shape: &Shape,
        heads: Range<usize>,
        sequences: usize,
    ) -> Result<Self> {
        let head_len = shape.n_embd / shape.n_head;
        let width = heads.len() * head_len;
        let count = sequences * shape.n_positions.div_ceil(BLOCK_TOKENS);
        let tensor_len = count * BLOCK_TOKENS * width;
        let memory = device.alloc_aligned(shape.n_layer * 2 * tensor_len)?;
        let stream = device.new_stream()?;
        stream.fill(&mut memory.view_mut(), 0.0)?;
        let _region = Region::register("kv", &memory)?;
        let tensor = |index: usize| memory.share(index * tensor_len..(index + 1) * tensor_len);
        let layer = |layer: usize| Ok([tensor(2 * layer)?, tensor(2 * layer + 1)?]);
        let layers = (0..shape.n_layer).map(layer).collect::<Result<Vec<_>>>()?;
        stream.synchronize()?;
        let layout = BlockLayout::tokens_first(BLOCK_TOKENS, heads, head_len);
        let tensors = layers
            .iter()
            .enumerate()
            .flat_map(|(layer, [keys, values])| {
                [("keys", keys), ("values", values)]
                    .map(|(role, tensor)| CacheTensor::new(layer, role, tensor, 0, &layout))
            });
        Ok(Self {
            paged: PagedCache::from_tensors("kv", count, tensors)?,
            stream,
            layers,
            width,
            free: (0..count).collect(),
            blocks: Vec::new(),
            len: 0,
        })
    }

    pub fn paged(&self) -> &PagedCache {
        &self.paged
    }

    pub fn blocks(&self) -> &[usize] {
        &self.blocks
    }

    /// Makes room for `tokens` more, and gives the position of the first.
    pub fn grow(&mut self, tokens: usize) -> Result<usize> {
        self.len += tokens;
        while self.blocks.len() * BLOCK_TOKENS < self.len {
            self.blocks
                .push(self.free.pop().context("the cache is full")?);
        }
        Ok(self.len - tokens)
    }

    /// Stores the keys and values of the last tokens, and gives those of the whole sequence.
    pub fn append(&self, layer: usize, new: [ArrayView2<f32>; 2]) -> Result<[Array2<f32>; 2]> {
        let [keys, values] = &self.layers[layer];
        Ok([self.extend(keys, new[0])?, self.extend(values, new[1])?])
    }

    fn extend(&self, tensor: &SharedBuffer<f32>, new: ArrayView2<f32>) -> Result<Array2<f32>> {
        let start = |position: usize| {
            (self.blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS)
                * self.width
        };
        for (row, position) in new.rows().into_iter().zip(self.len - new.nrows()..) {
            let range = start(position)..start(position) + self.width;
            self.stream
                .upload_into(&row.to_vec(), &mut tensor.slice_mut(range)?)?;
        }
        let mut all = vec![0.0; self.len * self.width];
        for (index, block) in all.chunks_mut(BLOCK_TOKENS * self.width).enumerate() {
            let start = start(index * BLOCK_TOKENS);
            self.stream
                .download_into(&tensor.slice(start..start + block.len())?, block)?;
        }
        Ok(Array2::from_shape_vec((self.len, self.width), all)?)
    }
}
