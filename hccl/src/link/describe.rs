//! Caches that are described tensor by tensor, at this end and at the peer.

use acl::{DataType, ElementOrDyn, SharedBuffer, SharedHostBuffer, internal::prelude::*};

use super::{
    BlockLayout, Link, PagedCache, Region, RemoteCache,
    buffers::Buffer,
    layout::{Layout, MAX_TENSORS, TensorLayout},
    overlap,
    region::check_name,
};
use crate::{Error, Result};

/// One tensor of a [`PagedCache`]: the keys of a layer, say.
#[derive(Clone, Debug)]
pub struct CacheTensor {
    description: Description,
    buffer: Buffer,
}

/// One tensor of a peer's cache, for [`Link::describe_remote_cache`].
#[derive(Clone, Debug)]
pub struct RemoteTensor(Description);

#[derive(Clone, Debug)]
struct Description {
    layout: TensorLayout,
    block_tokens: usize,
}

impl CacheTensor {
    /// A tensor whose first block starts `offset` elements into `buffer`. It has the buffer's type.
    ///
    /// `layer` is its number in the whole model. `role`, such as "keys" or "latent", tells it from
    /// the layer's other tensors, and both ends of a transfer use the same names.
    pub fn new<T: ElementOrDyn>(
        layer: usize,
        role: &str,
        buffer: &SharedBuffer<T>,
        offset: usize,
        layout: &BlockLayout,
    ) -> Self {
        let buffer = Buffer::Device(buffer.clone().into_dyn());
        Self::in_buffer(layer, role, buffer, offset, layout)
    }

    /// Like [`new`](Self::new), in pinned host memory.
    pub fn on_host<T: ElementOrDyn>(
        layer: usize,
        role: &str,
        buffer: &SharedHostBuffer<T>,
        offset: usize,
        layout: &BlockLayout,
    ) -> Self {
        let buffer = Buffer::Host(buffer.clone().into_dyn());
        Self::in_buffer(layer, role, buffer, offset, layout)
    }

    fn in_buffer(
        layer: usize,
        role: &str,
        buffer: Buffer,
        offset: usize,
        layout: &BlockLayout,
    ) -> Self {
        let data_type = buffer.view_mut().data_type();
        let offset = offset.saturating_mul(data_type.size());
        let address = buffer.bytes().start.saturating_add(offset);
        let description = RemoteTensor::new(layer, role, data_type, address as u64, layout).0;
        Self {
            description,
            buffer,
        }
    }
}

impl RemoteTensor {
    /// A tensor whose first block starts at `address`, in the peer's own address space. `layer` and
    /// `role` are as for [`CacheTensor::new`].
    pub fn new(
        layer: usize,
        role: &str,
        data_type: DataType,
        address: u64,
        layout: &BlockLayout,
    ) -> Self {
        Self(Description {
            layout: layout.place(layer, role, data_type, address as usize),
            block_tokens: layout.tokens,
        })
    }
}

fn layout_of<'a>(
    blocks: usize,
    tensors: impl Iterator<Item = &'a Description> + Clone,
) -> Result<Layout, String> {
    let first = tensors.clone().next().ok_or("it has no tensor")?;
    for Description {
        layout: tensor,
        block_tokens,
    } in tensors.clone()
    {
        check_name(&tensor.role).map_err(|error| format!("in layer {}, {error}", tensor.layer))?;
        if tensor.heads.is_empty() {
            return Err(format!("{tensor} has no heads: {:?}", tensor.heads));
        }
        if *block_tokens != first.block_tokens {
            return Err(format!(
                "{tensor} has {block_tokens} tokens in a block, and {} has {}; one block list \
                 serves all tensors, so make a cache for each size",
                first.layout, first.block_tokens
            ));
        }
    }
    let tensors = tensors.map(|it| it.layout.clone()).collect();
    let layout = Layout::new(blocks, first.block_tokens, tensors);
    layout.check().map(|()| layout)
}

fn require_disjoint(layout: &Layout) -> Result<(), String> {
    overlap::find(layout).map_or(Ok(()), |[a, b]| Err(format!("{a} overlaps {b}")))
}

impl PagedCache {
    /// A cache of `blocks` blocks in each of `tensors`, of which there are up to 4,096.
    ///
    /// It can exchange blocks with any such cache of the same model, whatever the layout, the block
    /// size, and the heads and layers that each holds. Tensors may differ in type and width, and
    /// may interleave. For links, register their buffers first: the cache then keeps the regions.
    ///
    /// ```
    /// use hccl::{Device, f16, link::{BlockLayout, CacheTensor, PagedCache, Region}};
    ///
    /// // Rank 1 of 4 holds two of a model's eight heads.
    /// let (layers, blocks) = (4, 10);
    /// let layout = BlockLayout::tokens_first(16, 2..4, 128);
    /// let len = blocks * layout.block_stride();
    /// let memory = Device::new(0)?.alloc_aligned::<f16>(layers * 2 * len)?;
    /// let _region = Region::register("kv", &memory)?;
    /// let tensors = (0..layers * 2).map(|n| {
    ///     CacheTensor::new(n / 2, ["keys", "values"][n % 2], &memory, n * len, &layout)
    /// });
    /// let cache = PagedCache::from_tensors("kv", blocks, tensors)?;
    /// assert_eq!(cache.layer_count(), 4);
    /// # Ok::<(), hccl::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if a tensor leaves its buffer, overlaps itself or another, or is given twice,
    /// or if the tensors differ in their device or in the tokens of a block.
    pub fn from_tensors(
        name: &str,
        blocks: usize,
        tensors: impl IntoIterator<Item = CacheTensor>,
    ) -> Result<Self> {
        check_name(name)?;
        let tensors = Vec::from_iter(tensors.into_iter().take(MAX_TENSORS + 1));
        let describe = || {
            let layout = layout_of(blocks, tensors.iter().map(|it| &it.description))?;
            let mut regions = Vec::<Region>::new();
            let mut unregistered = Vec::new();
            for CacheTensor {
                description,
                buffer,
            } in &tensors
            {
                let tensor = &description.layout;
                let bytes = layout.bytes(tensor);
                require_in_buffer(tensor, bytes.end, buffer, &tensors[0].buffer)?;
                match Region::containing(buffer.device(), &bytes) {
                    Some(new) if regions.iter().any(|it| it.bytes() == new.bytes()) => {}
                    Some(new) => regions.push(new),
                    None => unregistered.push(buffer.clone()),
                }
            }
            require_disjoint(&layout)?;
            Ok(Self::of(name, layout, regions, unregistered))
        };
        describe().map_err(|why: String| Error::invalid(format!("the cache {name:?}: {why}")))
    }
}

fn require_in_buffer(
    tensor: &TensorLayout,
    end: usize,
    buffer: &Buffer,
    first: &Buffer,
) -> Result<(), String> {
    let room = buffer.bytes();
    if end > room.end {
        let size = buffer.view_mut().data_type().size();
        return Err(format!(
            "{tensor} needs a buffer of {} elements, and its own has {}",
            (end - room.start) / size,
            room.len() / size
        ));
    }
    if (buffer.device(), buffer.is_host()) != (first.device(), first.is_host()) {
        return Err(format!(
            "{tensor} lies in {buffer:?}, and the first tensor in {first:?}; make a cache for \
             each device, and for the host"
        ));
    }
    Ok(())
}

impl Link {
    /// A cache of the peer's that it has not told this link of, from addresses and strides that came
    /// by another way. It pairs with caches from [`PagedCache::from_tensors`].
    ///
    /// # Errors
    /// `InvalidInput` if a tensor lies in none of the peer's regions, and as for `from_tensors`.
    pub fn describe_remote_cache(
        &self,
        name: &str,
        blocks: usize,
        tensors: impl IntoIterator<Item = RemoteTensor>,
    ) -> Result<RemoteCache> {
        check_name(name)?;
        let tensors = Vec::from_iter(tensors.into_iter().take(MAX_TENSORS + 1));
        let describe = || {
            let layout = layout_of(blocks, tensors.iter().map(|it| &it.0))?;
            if let Some(tensor) = layout.first_outside(&self.memory().remote) {
                return Err(format!(
                    "{tensor}, at {:#x?}, lies in none of the peer's regions; a peer's addresses \
                     change when it restarts",
                    layout.bytes(tensor)
                ));
            }
            require_disjoint(&layout)?;
            Ok(RemoteCache::new(self.id(), name, layout))
        };
        describe().map_err(|why| Error::invalid(format!("the peer's cache {name:?}: {why}")))
    }
}
