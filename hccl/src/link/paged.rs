//! Paged KV caches: tensors of equal blocks, layer by layer.

use std::{
    fmt,
    ops::{Range, RangeBounds},
    sync::Arc,
};

use acl::{AnyView, DataType, Device, internal::prelude::*};
use serde::{Deserialize, Serialize};

use super::{
    Extent, Link, Region, Transfer,
    catalog::{LinkId, MemoryRanges, resolve_range},
    plan::{self, Direction},
    region::check_name,
};
use crate::{Error, Result};

/// Where a cache's blocks are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    data_type: String,
    block_bytes: usize,
    /// In each tensor.
    blocks: usize,
    tensors_per_layer: usize,
    /// The first address of each, layer by layer.
    tensors: Vec<usize>,
}

impl Layout {
    pub(super) fn lies_in(&self, ranges: &MemoryRanges) -> bool {
        let len = self.block_bytes.checked_mul(self.blocks);
        let holds = |&start: &usize| {
            let end = len
                .filter(|&len| len > 0)
                .and_then(|len| start.checked_add(len));
            end.is_some_and(|end| ranges.containing(&(start..end)).is_some())
        };
        !self.tensors.is_empty()
            && self.tensors.len().is_multiple_of(self.tensors_per_layer)
            && self.tensors.iter().all(holds)
    }
}

/// Some layers of a named layout.
#[derive(Clone)]
struct Layers {
    name: Arc<str>,
    layout: Arc<Layout>,
    range: Range<usize>,
}

impl Layers {
    fn new(name: &str, layout: Layout) -> Self {
        Self {
            name: name.into(),
            range: 0..layout.tensors.len() / layout.tensors_per_layer,
            layout: Arc::new(layout),
        }
    }

    fn narrow(&mut self, layers: impl RangeBounds<usize>) -> Result<()> {
        let part = resolve_range(layers, self.range.len(), "layers")?;
        self.range = self.range.start + part.start..self.range.start + part.end;
        Ok(())
    }

    fn tensors(&self) -> &[usize] {
        let each = self.layout.tensors_per_layer;
        &self.layout.tensors[self.range.start * each..self.range.end * each]
    }

    fn tensor_bytes(&self) -> impl Iterator<Item = Range<usize>> {
        let len = self.layout.blocks * self.layout.block_bytes;
        self.tensors().iter().map(move |&start| start..start + len)
    }

    /// What the two ends of a transfer must agree on.
    fn shape(&self) -> impl PartialEq {
        let layout = &*self.layout;
        let block = (&layout.data_type, layout.block_bytes);
        (self.range.len(), layout.tensors_per_layer, block)
    }

    fn block<B>(&self, end: &str, index: usize, id: B) -> Result<usize>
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
}

impl fmt::Debug for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = &*self.layout;
        write!(
            f,
            "{:?}: {} layers of {} tensors, each {} blocks of {} bytes of {}",
            self.name,
            self.range.len(),
            layout.tensors_per_layer,
            layout.blocks,
            layout.block_bytes,
            layout.data_type
        )
    }
}

/// A paged cache in registered memory: layers of tensors, such as keys and values, that are each a
/// row of equal blocks. One block id means the same place in every tensor.
///
/// Where tensors differ in their block size, as those of MLA do, make a cache for each size.
#[derive(Clone, Debug)]
pub struct PagedCache {
    layers: Layers,
    regions: Arc<[Region]>,
}

/// A peer's [`PagedCache`], from [`Link::remote_cache`].
///
/// Only that link takes it. After the peer has restarted, ask the new link for a new one.
#[derive(Clone, Debug)]
pub struct RemoteCache {
    layers: Layers,
    link: LinkId,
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
                self.layers.range.len()
            }

            /// The number of blocks in each tensor.
            pub fn block_count(&self) -> usize {
                self.layers.layout.blocks
            }

            /// The number of bytes in one block of one tensor.
            pub fn block_byte_len(&self) -> usize {
                self.layers.layout.block_bytes
            }

            /// Some of the layers, numbered from 0 again. Fails if `layers` is out of bounds.
            pub fn layers(&self, layers: impl RangeBounds<usize>) -> Result<Self> {
                let mut part = self.clone();
                part.layers.narrow(layers).map(|()| part)
            }

            /// One layer, to move it while the next is computed.
            pub fn layer(&self, layer: usize) -> Result<Self> {
                self.layers(layer..=layer)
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
        let cache = layout_of(&layers, block_len).and_then(|layout| {
            Ok(Self {
                regions: regions_of(&layers)?.into(),
                layers: Layers::new(name, layout),
            })
        });
        cache.map_err(|why| Error::invalid(format!("the cache {name:?}: {why}")))
    }

    /// [Deregisters](Region::deregister) the regions that it lies in, which ends all their links.
    pub fn deregister(&self) -> Result<()> {
        self.regions().iter().try_for_each(Region::deregister)
    }

    pub(super) fn regions(&self) -> &[Region] {
        &self.regions
    }

    pub(super) fn layout(&self) -> Layout {
        Layout {
            tensors: self.layers.tensors().to_vec(),
            ..Layout::clone(&self.layers.layout)
        }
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
                "a tensor of layer {index} holds {other}, and the first {}; make a cache for each \
                 kind",
                kind(first)
            ));
        }
    }
    Ok(Layout {
        data_type: first.data_type.to_string(),
        block_bytes: block_len * first.data_type.size(),
        blocks: len(first) / block_len,
        tensors_per_layer,
        tensors: layers.iter().flatten().map(|t| t.bytes.start).collect(),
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

impl Link {
    /// Writes block `local_blocks[i]` over the peer's block `remote_blocks[i]`, in every tensor.
    ///
    /// The caches must agree in all but their number of blocks, and no block may be written twice.
    /// It does not block, and queues nothing unless all of it is valid.
    ///
    /// # Errors
    /// - `InvalidInput`: the caches or the lengths of the lists differ, a block is out of range or
    ///   would be written twice, or a cache is not this link's. The link stays usable.
    /// - Any other kind: as for [`put`](Self::put).
    pub fn push<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Transfer> {
        self.move_blocks(Direction::Put, local, local_blocks, remote, remote_blocks)
            .map_err(|error| self.fail_call("push", error))
    }

    /// Like [`push`](Self::push) the other way: the peer's blocks overwrite the local ones.
    ///
    /// # Errors
    /// As for [`push`](Self::push).
    pub fn pull<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Transfer> {
        self.move_blocks(Direction::Get, local, local_blocks, remote, remote_blocks)
            .map_err(|error| self.fail_call("pull", error))
    }

    fn move_blocks<B: Copy + TryInto<usize> + fmt::Display>(
        &self,
        direction: Direction,
        local: &PagedCache,
        local_blocks: &[B],
        remote: &RemoteCache,
        remote_blocks: &[B],
    ) -> Result<Transfer> {
        self.require_own(remote.link, remote.name())?;
        let local = &local.layers;
        let remote = &remote.layers;
        if local.shape() != remote.shape() {
            return Err(Error::invalid(format!(
                "the caches may differ only in their number of blocks, but the local one is \
                 {local:?}, and the peer's {remote:?}"
            )));
        }
        if local_blocks.len() != remote_blocks.len() {
            return Err(Error::invalid(format!(
                "{} local blocks cannot be paired with {} remote ones",
                local_blocks.len(),
                remote_blocks.len()
            )));
        }
        for (ours, theirs) in local.tensor_bytes().zip(remote.tensor_bytes()) {
            self.require_reachable(&ours, &theirs, &remote.name)?;
        }
        self.with_plan(|runs| {
            for (index, (&ours, &theirs)) in local_blocks.iter().zip(remote_blocks).enumerate() {
                let ours = local.block("local", index, ours)?;
                runs.push(Extent::new(ours, remote.block("remote", index, theirs)?, 1));
            }
            plan::merge(runs, direction).map_err(|block| {
                let end = direction.destination_name();
                Error::invalid(format!("{end} block {block} would be written twice"))
            })?;
            let runs = &*runs;
            let size = local.layout.block_bytes;
            let in_tensor = |(&ours, &theirs): (&usize, &usize)| {
                runs.iter().map(move |run| {
                    Extent::new(
                        ours + run.local * size,
                        theirs + run.remote * size,
                        run.len * size,
                    )
                })
            };
            let tensors = local.tensors().iter().zip(remote.tensors());
            // SAFETY: each run lies within both tensors, which lie in regions of this link.
            unsafe { self.start(direction, tensors.flat_map(in_tensor)) }
        })
    }
}
