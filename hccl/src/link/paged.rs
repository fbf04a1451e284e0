//! The user's handles on paged KV caches, and the constructor for caches of equal, opaque blocks.

use std::{
    fmt,
    ops::{Range, RangeBounds},
    sync::Arc,
};

use acl::{AnyView, DataType, Device, internal::prelude::*};

use super::{
    BlockLayout, Region,
    buffers::{Buffer, Buffers},
    catalog::{LinkId, resolve_range},
    layout::{Layout, TensorLayout},
    region::check_name,
};
use crate::{Error, Result};

/// Some layers of a named layout, which has been checked.
#[derive(Clone)]
pub(super) struct Layers {
    pub(super) name: Arc<str>,
    pub(super) layout: Arc<Layout>,
    /// Indices of the layout's tensors.
    range: Range<usize>,
}

impl Layers {
    pub(super) fn new(name: &str, layout: Layout) -> Self {
        Self {
            name: name.into(),
            range: 0..layout.tensors.len(),
            layout: Arc::new(layout),
        }
    }

    pub(super) fn tensors(&self) -> &[TensorLayout] {
        &self.layout.tensors[self.range.clone()]
    }

    pub(super) fn by_layer(&self) -> impl Iterator<Item = &[TensorLayout]> {
        self.tensors().chunk_by(|a, b| a.layer == b.layer)
    }

    pub(super) fn layer_count(&self) -> usize {
        self.by_layer().count()
    }

    /// A layout of only these layers.
    pub(super) fn to_layout(&self) -> Layout {
        Layout {
            tensors: self.tensors().to_vec(),
            ..*self.layout
        }
    }

    fn narrow(&mut self, layers: impl RangeBounds<usize>) -> Result<()> {
        let part = resolve_range(layers, self.layer_count(), "layers")?;
        let start_of = |layer| {
            let before = self.by_layer().take(layer);
            self.range.start + before.map(<[_]>::len).sum::<usize>()
        };
        self.range = start_of(part.start)..start_of(part.end);
        Ok(())
    }

    fn narrow_heads(&mut self, heads: &Range<usize>) -> Result<()> {
        if self.layout.is_opaque {
            return Err(Error::invalid(
                "a cache from `PagedCache::new` does not tell its heads; use \
                 `PagedCache::from_tensors`",
            ));
        }
        let tensors = self.layout.tensors.iter().map(|it| it.narrowed(heads));
        let Layout {
            blocks,
            block_tokens,
            ..
        } = *self.layout;
        self.layout = Arc::new(Layout::new(blocks, block_tokens, tensors.collect()));
        Ok(())
    }

    fn block_byte_len(&self) -> usize {
        let first = self.tensors().first().unwrap_or(&self.layout.tensors[0]);
        self.layout.block_tokens * first.heads.len() * first.head_bytes
    }

    pub(super) fn block<B>(&self, end: &str, index: usize, id: B) -> Result<usize>
    where
        B: Copy + TryInto<usize> + fmt::Display,
    {
        let blocks = self.layout.blocks;
        let block = id.try_into().ok().filter(|&block| block < blocks);
        block.ok_or_else(|| {
            Error::invalid(format!(
                "entry {index} of the {end} list is block {id}, but that cache has {blocks} \
                 blocks, numbered from 0"
            ))
        })
    }

    /// The model's numbers of the first and the last layer.
    pub(super) fn describe_layers(&self) -> String {
        match self.tensors().first().zip(self.tensors().last()) {
            Some((first, last)) => format!("the layers {}..={}", first.layer, last.layer),
            None => "no layers".into(),
        }
    }
}

impl fmt::Debug for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = &*self.layout;
        let first = &layout.tensors[0];
        if !layout.is_opaque {
            return write!(
                f,
                "{:?}: {} tensors of {}, each {} blocks of {} tokens",
                self.name,
                self.range.len(),
                self.describe_layers(),
                layout.blocks,
                layout.block_tokens
            );
        }
        write!(
            f,
            "{:?}: {} layers of {} tensors, each {} blocks of {} bytes of {}",
            self.name,
            self.layer_count(),
            self.by_layer().next().map_or(0, <[_]>::len),
            layout.blocks,
            first.head_bytes,
            first.data_type
        )
    }
}

/// A paged cache: layers of tensors, such as keys and values, that are each a row of blocks. One
/// block id means the same place in every tensor.
///
/// [`from_tensors`](Self::from_tensors) describes any layout. [`new`](Self::new) is shorter, for
/// two ends whose caches are alike.
#[derive(Clone, Debug)]
pub struct PagedCache {
    pub(super) layers: Layers,
    regions: Arc<[Region]>,
    pub(super) buffers: Arc<Buffers>,
}

/// A peer's [`PagedCache`], from [`Link::remote_cache`](super::Link::remote_cache).
///
/// Only that link takes it. After the peer has restarted, ask the new link for a new one.
#[derive(Clone, Debug)]
pub struct RemoteCache {
    pub(super) layers: Layers,
    pub(super) link: LinkId,
}

/// The methods that a local and a remote cache share.
macro_rules! paged {
    ($cache:ident) => {
        impl $cache {
            /// The name by which peers know it.
            pub fn name(&self) -> &str {
                &self.layers.name
            }

            /// The number of layers.
            pub fn layer_count(&self) -> usize {
                self.layers.layer_count()
            }

            /// The number of blocks in each tensor.
            pub fn block_count(&self) -> usize {
                self.layers.layout.blocks
            }

            /// The number of bytes in one block of its first tensor, without padding.
            pub fn block_byte_len(&self) -> usize {
                self.layers.block_byte_len()
            }

            /// The number of tokens in a block, unless it is from [`PagedCache::new`].
            pub fn block_tokens(&self) -> Option<usize> {
                let layout = &self.layers.layout;
                (!layout.is_opaque).then_some(layout.block_tokens)
            }

            /// Some of the layers, counted from its first. Fails if `layers` is out of bounds.
            ///
            /// Those of [`PagedCache::new`] are then numbered from 0 again. Others keep their
            /// numbers in the model.
            pub fn layers(&self, layers: impl RangeBounds<usize>) -> Result<Self> {
                let mut part = self.clone();
                part.layers.narrow(layers).map(|()| part)
            }

            /// One layer, to move it while the next is computed.
            pub fn layer(&self, layer: usize) -> Result<Self> {
                self.layers(layer..=layer)
            }

            /// Those of its heads that are among `heads`, as the model numbers them. Fails if it
            /// is from [`PagedCache::new`].
            pub fn heads(&self, heads: Range<usize>) -> Result<Self> {
                let mut part = self.clone();
                part.layers.narrow_heads(&heads).map(|()| part)
            }
        }
    };
}

paged!(PagedCache);
paged!(RemoteCache);

/// One tensor, as it was given.
struct Tensor {
    bytes: Range<usize>,
    data_type: DataType,
    device: Device,
}

impl PagedCache {
    /// Describes `layers`, each of which lists its tensors, with blocks of `block_len` elements.
    ///
    /// All tensors have one type and length, and each lies in a [`Region`], which the cache keeps.
    /// It pairs only with a cache from this constructor that differs in its number of blocks alone.
    ///
    /// # Errors
    /// `InvalidInput` if the tensors differ in type, length or device, overlap, are no whole number
    /// of blocks, or lie in no region.
    pub fn new<V: AnyView>(
        name: &str,
        layers: impl IntoIterator<Item = impl IntoIterator<Item = V>>,
        block_len: usize,
    ) -> Result<Self> {
        check_name(name)?;
        let tensor = |view: V| {
            let view = view.as_dyn();
            let start = view.as_raw().expose_provenance();
            Tensor {
                bytes: start..start + view.byte_len(),
                data_type: view.data_type(),
                device: view.device(),
            }
        };
        let layers = layers
            .into_iter()
            .map(|layer| layer.into_iter().map(tensor));
        let layers: Vec<Vec<_>> = layers.map(Iterator::collect).collect();
        let cache = layout_of(&layers, block_len)
            .and_then(|layout| Ok(Self::of(name, layout, regions_of(&layers)?, Vec::new())));
        cache.map_err(|why| Error::invalid(format!("the cache {name:?}: {why}")))
    }

    /// Each tensor lies in one of `regions`, or else in one of `buffers`.
    pub(super) fn of(
        name: &str,
        layout: Layout,
        regions: Vec<Region>,
        mut buffers: Vec<Buffer>,
    ) -> Self {
        buffers.extend(regions.iter().map(|it| it.registration().buffer.clone()));
        Self {
            layers: Layers::new(name, layout),
            regions: regions.into(),
            buffers: Arc::new(Buffers::new(buffers)),
        }
    }

    /// [Deregisters](Region::deregister) the regions that it lies in, which ends all their links.
    pub fn deregister(&self) -> Result<()> {
        self.regions().iter().try_for_each(Region::deregister)
    }

    pub(super) fn regions(&self) -> &[Region] {
        &self.regions
    }
}

fn layout_of(layers: &[Vec<Tensor>], block_len: usize) -> Result<Layout, String> {
    let first = layers
        .first()
        .and_then(|layer| layer.first())
        .ok_or("it has no tensor")?;
    let tensors_per_layer = layers[0].len();
    let len = |tensor: &Tensor| tensor.bytes.len() / tensor.data_type.size();
    if len(first) == 0 || !len(first).is_multiple_of(block_len) {
        let len = len(first);
        return Err(format!(
            "a tensor of {len} elements is no row of blocks of {block_len} elements"
        ));
    }
    let kind = |t: &Tensor| format!("{} of {} on {:?}", len(t), t.data_type, t.device);
    for (index, layer) in layers.iter().enumerate() {
        if layer.len() != tensors_per_layer {
            let count = layer.len();
            return Err(format!(
                "layer {index} has {count} tensors, and layer 0 has {tensors_per_layer}"
            ));
        }
        if let Some(other) = layer.iter().map(kind).find(|other| *other != kind(first)) {
            return Err(format!(
                "a tensor of layer {index} holds {other}, and the first {}; describe such a cache \
                 by `PagedCache::from_tensors`",
                kind(first)
            ));
        }
    }
    let block = BlockLayout::tokens_first(1, 0..1, block_len);
    let tensors = layers.iter().enumerate().flat_map(|(layer, tensors)| {
        let block = &block;
        (tensors.iter()).map(move |it| block.place(layer, "", it.data_type, it.bytes.start))
    });
    Ok(Layout {
        blocks: len(first) / block_len,
        block_tokens: 1,
        is_opaque: true,
        tensors: tensors.collect(),
    })
}

/// The regions that the tensors lie in, each once.
fn regions_of(layers: &[Vec<Tensor>]) -> Result<Vec<Region>, String> {
    let numbered = layers.iter().enumerate();
    let mut tensors: Vec<_> = numbered
        .flat_map(|(layer, tensors)| tensors.iter().map(move |tensor| (layer, tensor)))
        .collect();
    tensors.sort_by_key(|(_, tensor)| tensor.bytes.start);
    let overlap = |pair: &&[(usize, &Tensor)]| pair[0].1.bytes.end > pair[1].1.bytes.start;
    if let Some([(a, _), (b, _)]) = tensors.windows(2).find(overlap) {
        return Err(format!("a tensor of layer {a} overlaps one of layer {b}"));
    }
    let mut regions = Vec::<Region>::new();
    for (layer, tensor) in tensors {
        if regions
            .last()
            .is_none_or(|region| region.bytes().end < tensor.bytes.end)
        {
            regions.push(
                Region::containing(tensor.device, &tensor.bytes).ok_or(format!(
                    "a tensor of layer {layer} lies in no region; call `Region::register` on its \
                 buffer first, and keep the result"
                ))?,
            );
        }
    }
    Ok(regions)
}

impl RemoteCache {
    pub(super) fn new(link: LinkId, name: &str, layout: Layout) -> Self {
        let layers = Layers::new(name, layout);
        Self { layers, link }
    }
}
