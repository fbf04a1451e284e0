//! Which tensors and heads two caches have in common, and which peer to take each from.

use std::{collections::BTreeSet, ops::Range};

use acl::internal::prelude::*;

use super::{
    PagedCache, RemoteCache,
    layout::{Layout, TensorLayout, intersect},
    paged::Layers,
};
use crate::{Error, Result};

/// Two tensors of one layer and role, and the heads that both hold.
pub(super) struct Pair<'a> {
    pub(super) local: &'a TensorLayout,
    pub(super) remote: &'a TensorLayout,
    pub(super) heads: Range<usize>,
}

fn mismatch(local: &Layers, remote: &Layers, why: &str) -> Error {
    Error::invalid(format!(
        "the local cache {:?} does not match the other, {:?}: {why}",
        local.name, remote.name
    ))
}

/// Refuses two opaque caches that differ in more than their number of blocks.
pub(super) fn require_same_grid(local: &Layers, remote: &Layers) -> Result<()> {
    fn shape(cache: &Layers) -> impl PartialEq {
        let first = &cache.layout.tensors[0];
        let counts = (cache.layer_count(), cache.tensors().len());
        (counts, &first.data_type, first.head_bytes)
    }
    if shape(local) == shape(remote) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "caches from `PagedCache::new` may differ only in their number of blocks, but the local \
         one is {local:?}, and the other {remote:?}"
    )))
}

/// All that the two have in common. It fails if that is nothing, unless one has no layers.
pub(super) fn pair_up<'a>(local: &'a Layers, remote: &'a Layers) -> Result<Vec<Pair<'a>>> {
    if local.layout.is_opaque && remote.layout.is_opaque {
        require_same_grid(local, remote)?;
        let pair = |(local, remote)| Pair {
            local,
            remote,
            heads: 0..1,
        };
        return Ok((local.tensors().iter().zip(remote.tensors()).map(pair)).collect());
    }
    let mut pairs = same_roles(local, remote)?;
    let why = match pairs.first() {
        None if local.tensors().is_empty() || remote.tensors().is_empty() => return Ok(pairs),
        None => format!(
            "they have no layer in common, but {} and {}",
            local.describe_layers(),
            remote.describe_layers()
        ),
        Some(first) if pairs.iter().all(|pair| pair.heads.is_empty()) => format!(
            "they have no head in common; {} has the heads {:?} here, and {:?} there",
            first.local, first.local.heads, first.remote.heads
        ),
        Some(_) => {
            pairs.retain(|pair| !pair.heads.is_empty());
            return Ok(pairs);
        }
    };
    Err(mismatch(local, remote, &why))
}

/// The tensors of the common layers, also those with no common head.
fn same_roles<'a>(local: &'a Layers, remote: &'a Layers) -> Result<Vec<Pair<'a>>> {
    let refuse = |why: String| Err(mismatch(local, remote, &why));
    if local.layout.is_opaque || remote.layout.is_opaque {
        return refuse(
            "a cache from `PagedCache::new` does not tell its tokens and heads; make both with \
             `PagedCache::from_tensors`"
                .into(),
        );
    }
    let roles = |layer: &'a [TensorLayout]| BTreeSet::from_iter(layer.iter().map(|it| &it.role));
    let mut pairs = Vec::new();
    for ours in local.by_layer() {
        let layer = ours[0].layer;
        let theirs = remote.tensors();
        let theirs = &theirs[theirs.partition_point(|it| it.layer < layer)..];
        let theirs = &theirs[..theirs.partition_point(|it| it.layer == layer)];
        if !theirs.is_empty() && roles(ours) != roles(theirs) {
            return refuse(format!(
                "layer {layer} has the tensors {:?} here, and {:?} there",
                roles(ours),
                roles(theirs)
            ));
        }
        for local in ours {
            for remote in theirs.iter().filter(|it| it.role == local.role) {
                if local.data_type != remote.data_type {
                    return refuse(format!(
                        "{local} holds {} here, and {} there",
                        local.data_type, remote.data_type
                    ));
                }
                if local.head_bytes != remote.head_bytes {
                    return refuse(format!(
                        "{local} has heads of {} bytes here, and of {} there",
                        local.head_bytes, remote.head_bytes
                    ));
                }
                let heads = intersect(&local.heads, &remote.heads);
                pairs.push(Pair {
                    local,
                    remote,
                    heads,
                });
            }
        }
    }
    Ok(pairs)
}

impl PagedCache {
    /// Chooses where to pull each head of each layer from, among the caches of a peer group's
    /// ranks. It gives the index of each one that is needed, and that cache, narrowed to its part.
    ///
    /// A head that several hold, as with MLA, comes from the first of them. To spread the load,
    /// let each rank start its list elsewhere.
    ///
    /// # Errors
    /// `InvalidInput` if none of them has some head of this cache, or one does not match it.
    pub fn choose_sources(&self, candidates: &[RemoteCache]) -> Result<Vec<(usize, RemoteCache)>> {
        let ours = self.layers.tensors();
        let mut missing = Vec::from_iter(ours.iter().map(|it| (it, it.heads.clone())));
        missing.retain(|(_, heads)| !heads.is_empty());
        let mut sources = Vec::new();
        for (index, candidate) in candidates.iter().enumerate() {
            let mut chosen = Vec::new();
            let mut roles = Vec::new();
            for pair in same_roles(&self.layers, &candidate.layers)? {
                let before = chosen.len();
                let mut rest = Vec::new();
                missing.retain(|(tensor, heads)| {
                    let common = intersect(heads, &pair.heads);
                    let is_found = std::ptr::eq(*tensor, pair.local) && !common.is_empty();
                    if is_found {
                        chosen.push(pair.remote.narrowed(&common));
                        rest.push((*tensor, heads.start..common.start));
                        rest.push((*tensor, common.end..heads.end));
                    }
                    !is_found
                });
                missing.extend(rest.into_iter().filter(|(_, heads)| !heads.is_empty()));
                if chosen.len() == before {
                    // It stays with no heads, so that the layer still has the same roles as ours.
                    roles.push(pair.remote.narrowed(&(0..0)));
                }
            }
            if !chosen.is_empty() {
                chosen.append(&mut roles);
                let whole = &candidate.layers.layout;
                let layout = Layout::new(whole.blocks, whole.block_tokens, chosen);
                let part = RemoteCache::new(candidate.link, candidate.name(), layout);
                sources.push((index, part));
            }
        }
        match missing.first() {
            None => Ok(sources),
            Some((tensor, heads)) => Err(Error::invalid(format!(
                "none of the {} caches has the heads {heads:?} of {tensor}, which the cache {:?} \
                 needs; give the caches of all ranks of the other group",
                candidates.len(),
                self.name()
            ))),
        }
    }
}
