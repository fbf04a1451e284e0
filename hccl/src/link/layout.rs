//! The description of a cache: where each head of each token lies.

use std::{fmt, ops::Range};

use acl::DataType;
use serde::{Deserialize, Serialize};

use super::{catalog::MemoryRanges, wire_layout::WireLayout};

/// Addresses and strides stay below this, so that a plan's arithmetic cannot overflow.
const ADDRESS_LIMIT: usize = 1 << 60;
/// The most tensors of a cache that describes its heads. Some checks compare every two.
pub(super) const MAX_TENSORS: usize = 4096;

/// How the blocks of one tensor of a cache are laid out. Lengths and strides count elements.
///
/// `heads` are those that this rank holds, **as the whole model numbers them**. With more ranks than
/// heads, several ranks give the same range. MLA has one head, `0..1`, on every rank. Blocks that
/// cannot be cut, such as those in FRACTAL_NZ, are one token of one head.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct BlockLayout {
    pub(super) tokens: usize,
    heads: Range<usize>,
    head_len: usize,
    block_stride: usize,
    token_stride: usize,
    head_stride: usize,
}

impl BlockLayout {
    /// The shape `[blocks, tokens, heads, head_len]`, with no gaps.
    pub fn tokens_first(tokens: usize, heads: Range<usize>, head_len: usize) -> Self {
        let token_stride = heads.len().saturating_mul(head_len);
        Self {
            tokens,
            heads,
            head_len,
            block_stride: tokens.saturating_mul(token_stride),
            token_stride,
            head_stride: head_len,
        }
    }

    /// The shape `[blocks, heads, tokens, head_len]`, with no gaps.
    pub fn heads_first(tokens: usize, heads: Range<usize>, head_len: usize) -> Self {
        Self {
            token_stride: head_len,
            head_stride: tokens.saturating_mul(head_len),
            ..Self::tokens_first(tokens, heads, head_len)
        }
    }

    /// Sets the distance from the start of a block to the start of the next, for blocks that are
    /// padded, or have other tensors' blocks between them.
    pub fn with_block_stride(mut self, stride: usize) -> Self {
        self.block_stride = stride;
        self
    }

    /// Sets all three strides. The elements of one head of one token are always neighbours.
    pub fn with_strides(mut self, block: usize, token: usize, head: usize) -> Self {
        self.token_stride = token;
        self.head_stride = head;
        self.with_block_stride(block)
    }

    /// The distance from the start of a block to the start of the next.
    pub fn block_stride(&self) -> usize {
        self.block_stride
    }

    pub(super) fn place(
        &self,
        layer: usize,
        role: &str,
        data_type: DataType,
        address: usize,
    ) -> TensorLayout {
        let bytes = |len: usize| len.saturating_mul(data_type.size());
        TensorLayout {
            layer,
            role: role.into(),
            data_type: data_type.to_string(),
            address,
            heads: self.heads.clone(),
            head_bytes: bytes(self.head_len),
            strides: Strides {
                block: bytes(self.block_stride),
                token: bytes(self.token_stride),
                head: bytes(self.head_stride),
            },
        }
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Strides {
    pub(super) block: usize,
    pub(super) token: usize,
    pub(super) head: usize,
}

/// One tensor of a cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct TensorLayout {
    pub(super) layer: usize,
    pub(super) role: String,
    pub(super) data_type: String,
    /// That of its first head, in the first token of block 0.
    pub(super) address: usize,
    /// It is empty if the cache has been narrowed to other heads.
    pub(super) heads: Range<usize>,
    pub(super) head_bytes: usize,
    pub(super) strides: Strides,
}

impl TensorLayout {
    /// Those of its heads that are among `heads`.
    pub(super) fn narrowed(&self, heads: &Range<usize>) -> Self {
        let mut part = self.clone();
        part.heads = intersect(&self.heads, heads);
        if !part.heads.is_empty() {
            part.address = self.address_of(part.heads.start);
        }
        part
    }

    pub(super) fn address_of(&self, head: usize) -> usize {
        self.address + (head - self.heads.start) * self.strides.head
    }

    fn order(&self) -> impl Ord {
        (self.layer, &self.role, self.heads.start)
    }
}

impl fmt::Display for TensorLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the tensor {:?} of layer {}", self.role, self.layer)
    }
}

pub(super) fn intersect(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// Whether each of `axes`, a length and a stride, steps over all that those of shorter strides
/// reach. Then no two runs of `bytes` overlap.
pub(super) fn is_nested(bytes: usize, axes: &mut [(usize, usize)]) -> bool {
    axes.sort_unstable_by_key(|&(_, stride)| stride);
    let mut axes = axes.iter().filter(|(len, _)| *len > 1);
    let extend = |extent: usize, &(len, stride): &(usize, usize)| {
        (stride >= extent).then(|| extent + (len - 1) * stride)
    };
    axes.try_fold(bytes, extend).is_some()
}

/// Where a cache's blocks are.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "WireLayout", try_from = "WireLayout")]
pub(super) struct Layout {
    /// In each tensor.
    pub(super) blocks: usize,
    pub(super) block_tokens: usize,
    /// Whether it is from `PagedCache::new`, which knows no tokens, heads or layer numbers. Each
    /// block then counts as one token of one head, and tensors pair up by their position.
    pub(super) is_opaque: bool,
    /// In order of layer. Unless it is opaque, then in order of role and of heads.
    pub(super) tensors: Vec<TensorLayout>,
}

impl Layout {
    /// A layout that is not opaque.
    pub(super) fn new(blocks: usize, block_tokens: usize, mut tensors: Vec<TensorLayout>) -> Self {
        tensors.sort_by(|a, b| a.order().cmp(&b.order()));
        Self {
            blocks,
            block_tokens,
            is_opaque: false,
            tensors,
        }
    }

    /// The length and the stride of each axis of `tensor`.
    pub(super) fn axes(&self, tensor: &TensorLayout) -> [(usize, usize); 3] {
        [
            (self.blocks, tensor.strides.block),
            (self.block_tokens, tensor.strides.token),
            (tensor.heads.len(), tensor.strides.head),
        ]
    }

    /// From the first byte of `tensor` to its last. The end saturates.
    pub(super) fn bytes(&self, tensor: &TensorLayout) -> Range<usize> {
        let extend = |end: usize, (len, stride): (usize, usize)| {
            end.saturating_add(len.saturating_sub(1).saturating_mul(stride))
        };
        let first_end = tensor.address.saturating_add(tensor.head_bytes);
        tensor.address..self.axes(tensor).into_iter().fold(first_end, extend)
    }

    /// Checks all that planning relies on, but for where the tensors lie.
    pub(super) fn check(&self) -> Result<(), String> {
        if self.tensors.is_empty() {
            return Err("it has no tensor".into());
        }
        if self.blocks == 0 || self.block_tokens == 0 {
            return Err("it needs at least one block, of at least one token".into());
        }
        self.tensors.iter().try_for_each(|it| self.check_one(it))?;
        if self.is_opaque {
            return Ok(());
        }
        if self.tensors.len() > MAX_TENSORS {
            return Err(format!("it has more than {MAX_TENSORS} tensors"));
        }
        if !self.tensors.is_sorted_by_key(TensorLayout::order) {
            return Err("its tensors are out of order".into());
        }
        let tensors = self.tensors.iter().filter(|it| !it.heads.is_empty());
        for (a, b) in tensors.clone().zip(tensors.skip(1)) {
            if (a.layer, &a.role) == (b.layer, &b.role) && a.heads.end > b.heads.start {
                return Err(format!("{a} is given twice, for head {}", b.heads.start));
            }
        }
        Ok(())
    }

    fn check_one(&self, tensor: &TensorLayout) -> Result<(), String> {
        if tensor.head_bytes == 0 {
            return Err(format!("{tensor} has heads of no elements"));
        }
        let mut axes = self.axes(tensor);
        let strides = axes.iter().map(|&(_, stride)| stride);
        if strides.fold(self.bytes(tensor).end, usize::max) >= ADDRESS_LIMIT {
            return Err(format!("{tensor} exceeds any memory"));
        }
        if !is_nested(tensor.head_bytes, &mut axes) {
            let Strides { block, token, head } = tensor.strides;
            return Err(format!(
                "{tensor} overlaps itself: its blocks are {block} bytes apart, its tokens {token}, \
                 and its heads, of {} bytes, {head}; use longer strides",
                tensor.head_bytes
            ));
        }
        Ok(())
    }

    /// The first tensor that lies in none of `ranges`.
    pub(super) fn first_outside(&self, ranges: &MemoryRanges) -> Option<&TensorLayout> {
        let is_outside = |it: &&TensorLayout| ranges.containing(&self.bytes(it)).is_none();
        self.tensors.iter().find(is_outside)
    }

    /// Checks a layout that a peer has sent, whose regions are `ranges`.
    pub(super) fn check_within(&self, ranges: &MemoryRanges) -> Result<(), String> {
        self.check()?;
        match self.first_outside(ranges) {
            Some(tensor) => Err(format!("{tensor} does not lie in its regions")),
            None => Ok(()),
        }
    }
}
