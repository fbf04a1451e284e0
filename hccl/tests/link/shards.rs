//! One rank's share of a model's cache, in any layout, and a copy between two such shares that
//! goes element by element.

use std::ops::Range;

use hccl::{
    DataType, Result, SharedBuffer, SharedHostBuffer,
    link::{BlockLayout, CacheTensor, Link, PagedCache, RemoteCache, RemoteTensor},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    Tensor,
    Block,
    Token,
    Head,
}

pub use Axis::*;

pub const TOKENS_FIRST: [Axis; 4] = [Tensor, Block, Token, Head];

/// A tensor that each layer has.
#[derive(Clone, Debug)]
pub struct Role {
    pub name: &'static str,
    pub head_len: usize,
    /// Whether it has one head that every rank holds, as with MLA.
    pub is_replicated: bool,
}

#[derive(Clone, Debug)]
pub struct Shard {
    pub roles: Vec<Role>,
    pub layers: Range<usize>,
    pub heads: Range<usize>,
    pub blocks: usize,
    pub block_tokens: usize,
    /// From the outermost to the innermost.
    pub order: [Axis; 4],
    /// The unused elements after each step of those axes.
    pub padding: [usize; 4],
}

pub struct Tensor {
    pub layer: usize,
    pub role: Role,
    pub heads: Range<usize>,
    offset: usize,
    /// By `Axis`.
    strides: [usize; 4],
}

impl Tensor {
    /// The elements of one head of one token.
    pub fn elements(&self, block: usize, token: usize, head: usize) -> Range<usize> {
        let [_, blocks, tokens, heads] = self.strides;
        let start =
            self.offset + block * blocks + token * tokens + (head - self.heads.start) * heads;
        start..start + self.role.head_len
    }
}

impl Shard {
    /// Keys and values, with no padding.
    pub fn dense(layers: Range<usize>, heads: Range<usize>, head_len: usize) -> Self {
        let role = |name| Role {
            name,
            head_len,
            is_replicated: false,
        };
        Self {
            roles: vec![role("keys"), role("values")],
            layers,
            heads,
            blocks: 8,
            block_tokens: 16,
            order: TOKENS_FIRST,
            padding: [0; 4],
        }
    }

    /// Its tensors, and the elements that they take together.
    pub fn tensors(&self) -> (Vec<Tensor>, usize) {
        let tensor = |layer, role: &Role| Tensor {
            layer,
            role: role.clone(),
            heads: if role.is_replicated {
                0..1
            } else {
                self.heads.clone()
            },
            offset: 0,
            strides: [0; 4],
        };
        let layer = |layer| self.roles.iter().map(move |role| tensor(layer, role));
        let mut tensors = Vec::from_iter(self.layers.clone().flat_map(layer));
        let mut lens = Vec::from_iter(tensors.iter().map(|it| it.role.head_len));
        let mut are_joined = false;
        for (axis, padding) in self.order.into_iter().zip(self.padding).rev() {
            if axis == Tensor {
                let mut end = 0;
                for (tensor, len) in tensors.iter_mut().zip(&lens) {
                    tensor.offset = end;
                    end += len + padding;
                }
                lens.fill(end);
                are_joined = true;
                continue;
            }
            for (tensor, len) in tensors.iter_mut().zip(&mut lens) {
                let heads = if are_joined {
                    &self.heads
                } else {
                    &tensor.heads
                };
                let count = [0, self.blocks, self.block_tokens, heads.len()][axis as usize];
                tensor.strides[axis as usize] = *len + padding;
                *len = count * (*len + padding);
            }
        }
        (tensors, lens[0])
    }

    pub fn len(&self) -> usize {
        self.tensors().1
    }

    fn describe<T>(&self, make: impl Fn(usize, &str, usize, &BlockLayout) -> T) -> Vec<T> {
        let describe = |it: &Tensor| {
            let [_, block, token, head] = it.strides;
            let layout =
                BlockLayout::tokens_first(self.block_tokens, it.heads.clone(), it.role.head_len);
            make(
                it.layer,
                it.role.name,
                it.offset,
                &layout.with_strides(block, token, head),
            )
        };
        self.tensors().0.iter().map(describe).collect()
    }

    pub fn cache(&self, memory: &SharedBuffer<u8>) -> Result<PagedCache> {
        let memory = memory.clone().cast::<u16>()?;
        let tensors = self
            .describe(|layer, role, at, layout| CacheTensor::new(layer, role, &memory, at, layout));
        PagedCache::from_tensors("cache", self.blocks, tensors)
    }

    pub fn on_host(&self, memory: &SharedHostBuffer<u8>) -> Result<PagedCache> {
        let memory = memory.clone().cast::<u16>()?;
        let tensors = self.describe(|layer, role, at, layout| {
            CacheTensor::on_host(layer, role, &memory, at, layout)
        });
        PagedCache::from_tensors("host", self.blocks, tensors)
    }

    /// As the cache of the peer of `link`, whose memory is `memory`.
    pub fn remote(&self, link: &Link, memory: &SharedBuffer<u8>) -> Result<RemoteCache> {
        let tensors = self.describe(|layer, role, at, layout| {
            let address = memory.as_raw().addr() + 2 * at;
            RemoteTensor::new(layer, role, DataType::U16, address as u64, layout)
        });
        link.describe_remote_cache("cache", self.blocks, tensors)
    }
}

/// The reference: copies `tokens` of a sequence, for every layer and head that both shards have.
pub fn copy_elements(
    (from, from_blocks, source): (&Shard, &[usize], &[u8]),
    (to, to_blocks, target): (&Shard, &[usize], &mut [u8]),
    tokens: Range<usize>,
) {
    let sources = from.tensors().0;
    for written in to.tensors().0 {
        let is_same = |it: &&Tensor| (it.layer, it.role.name) == (written.layer, written.role.name);
        let Some(read) = sources.iter().find(is_same) else {
            continue;
        };
        for head in written.heads.clone().filter(|it| read.heads.contains(it)) {
            for token in tokens.clone() {
                let elements = |tensor: &Tensor, blocks: &[usize], size| {
                    tensor.elements(blocks[token / size], token % size, head)
                };
                let sources = elements(read, from_blocks, from.block_tokens);
                for (from, to) in sources.zip(elements(&written, to_blocks, to.block_tokens)) {
                    target[2 * to] = source[2 * from];
                    target[2 * to + 1] = source[2 * from + 1];
                }
            }
        }
    }
}

/// Bytes with no short period, so that a piece from a wrong place shows.
pub fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mut bytes = Vec::with_capacity(len + 8);
    while bytes.len() < len {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}
