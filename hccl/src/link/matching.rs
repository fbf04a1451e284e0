//! Which tensors and heads two caches have in common, and which peer to take each from.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    ptr,
};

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

/// The tensors of the common layers, in order. A role with no common head has one pair, of no heads.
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
        let by_role = |layer: &'a [TensorLayout]| layer.chunk_by(|a, b| a.role == b.role);
        for (ours, theirs) in by_role(ours).zip(by_role(theirs)) {
            let with_their_first = ours.iter().map(|local| (local, &theirs[0]));
            let with_our_first = theirs.iter().map(|remote| (&ours[0], remote));
            if let Some(why) = with_their_first.chain(with_our_first).find_map(difference) {
                return refuse(why);
            }
            pair_heads(ours, theirs, &mut pairs);
        }
    }
    Ok(pairs)
}

fn difference((local, remote): (&TensorLayout, &TensorLayout)) -> Option<String> {
    if local.data_type != remote.data_type {
        return Some(format!(
            "{local} holds {} here, and {} there",
            local.data_type, remote.data_type
        ));
    }
    (local.head_bytes != remote.head_bytes).then(|| {
        format!(
            "{local} has heads of {} bytes here, and of {} there",
            local.head_bytes, remote.head_bytes
        )
    })
}

/// Appends the pairs of one role. Each list is in order of heads and has none twice, so one pass
/// finds them, and they are no more than the tensors.
fn pair_heads<'a>(ours: &'a [TensorLayout], theirs: &'a [TensorLayout], pairs: &mut Vec<Pair<'a>>) {
    let pair = |local: &'a TensorLayout, remote: &'a TensorLayout| Pair {
        local,
        remote,
        heads: intersect(&local.heads, &remote.heads),
    };
    let before = pairs.len();
    let [mut locals, mut remotes] =
        [ours, theirs].map(|all| all.iter().filter(|it| !it.heads.is_empty()).peekable());
    while let (Some(&local), Some(&remote)) = (locals.peek(), remotes.peek()) {
        pairs.extend(Some(pair(local, remote)).filter(|it| !it.heads.is_empty()));
        if local.heads.end <= remote.heads.end {
            locals.next();
        } else {
            remotes.next();
        }
    }
    if pairs.len() == before {
        pairs.push(pair(&ours[0], &theirs[0]));
    }
}

/// The heads of a cache that have no source yet. Each range is listed by the place of its tensor,
/// and its end.
struct MissingHeads<'a>(BTreeMap<(*const TensorLayout, usize), (&'a TensorLayout, Range<usize>)>);

impl<'a> MissingHeads<'a> {
    fn add(&mut self, tensor: &'a TensorLayout, heads: Range<usize>) {
        if !heads.is_empty() {
            let key = (ptr::from_ref(tensor), heads.end);
            self.0.insert(key, (tensor, heads));
        }
    }

    /// Removes the first range of them that `pair` has.
    fn take(&mut self, pair: &Pair<'_>) -> Option<Range<usize>> {
        let place = ptr::from_ref(pair.local);
        let mut later = self.0.range((place, pair.heads.start.checked_add(1)?)..);
        let (&key, (_, heads)) = later.next().filter(|(key, _)| key.0 == place)?;
        let common = Some(intersect(heads, &pair.heads)).filter(|it| !it.is_empty())?;
        let (tensor, heads) = self.0.remove(&key)?;
        self.add(tensor, heads.start..common.start);
        self.add(tensor, common.end..heads.end);
        Some(common)
    }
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
        let mut missing = MissingHeads(BTreeMap::new());
        for tensor in self.layers.tensors() {
            missing.add(tensor, tensor.heads.clone());
        }
        let is_one_role = |a: &Pair<'_>, b: &Pair<'_>| {
            (a.local.layer, &a.local.role) == (b.local.layer, &b.local.role)
        };
        let mut sources = Vec::new();
        for (index, candidate) in candidates.iter().enumerate() {
            let mut chosen = Vec::new();
            let mut roles = Vec::new();
            for role in same_roles(&self.layers, &candidate.layers)?.chunk_by(is_one_role) {
                let before = chosen.len();
                for pair in role {
                    while let Some(heads) = missing.take(pair) {
                        chosen.push(pair.remote.narrowed(&heads));
                    }
                }
                if chosen.len() == before {
                    // It stays with no heads, so that the layer still has the same roles as ours.
                    roles.push(role[0].remote.narrowed(&(0..0)));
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
        match missing.0.values().next() {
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
