//! Paged caches.

use hccl::{
    Device, Result, bf16, f16,
    link::{Link, PagedCache},
};
use proptest::{prelude::*, sample::subsequence};
use test_support::assert_invalid;

use crate::{fixture::*, transfers::runner};

const LAYERS: usize = 3;
const BLOCK: usize = 6;

/// Layers of keys and values that fill a region.
pub fn cache_of(end: &End, layers: usize, block: usize) -> Result<PagedCache> {
    let layers = end.memory.view().chunks(end.memory.len() / layers)?;
    let halves = layers.map(|layer| <[_; 2]>::from(layer.split_at(layer.len() / 2).unwrap()));
    PagedCache::new("cache", halves, block)
}

fn cached(device: usize, blocks: usize) -> Result<(End, PagedCache)> {
    let end = End::new(device, LAYERS * 2 * blocks * BLOCK)?;
    cache_of(&end, LAYERS, BLOCK).map(|cache| (end, cache))
}

fn linked(ours: &PagedCache, theirs: &PagedCache) -> Result<(Link, Link)> {
    let builder = |device, cache| Device::new(device).map(|d| Link::builder(d).with_cache(cache));
    link(&builder(0, ours)?, &builder(1, theirs)?)
}

#[test]
fn random_block_lists_match_a_plain_copy() -> Result<()> {
    const BLOCKS: [usize; 2] = [150, 97];
    let (a, cache) = cached(0, BLOCKS[0])?;
    let (b, theirs) = cached(1, BLOCKS[1])?;
    let (link, _far) = linked(&cache, &theirs)?;
    let remote = link.remote_cache("cache")?;
    let cases = any::<bool>().prop_flat_map(|pushes| {
        let sources = BLOCKS[usize::from(!pushes)];
        let targets = BLOCKS[usize::from(pushes)];
        // A shared shift makes runs that merge; a source may be read twice.
        let source = prop_oneof![3 => Just(None), 1 => (0..sources).prop_map(Some)];
        let written = subsequence(Vec::from_iter(0..targets), 0..=targets).prop_shuffle();
        let moves = (
            written,
            0..sources,
            proptest::collection::vec(source, targets),
        )
            .prop_map(move |(written, shift, picks)| {
                let from = |to: usize| picks[to].unwrap_or((to + shift) % sources);
                written.into_iter().map(|to| (from(to), to)).unzip()
            });
        (Just(pushes), moves, 0..=LAYERS, any::<bool>())
    });
    let outcome = runner(100).run(&cases, |(pushes, moves, layers, one_by_one)| {
        let (from, to): (Vec<_>, Vec<_>) = moves;
        a.write(&pattern(0, a.memory.len()))?;
        b.write(&pattern(1, b.memory.len()))?;
        let (source, target) = if pushes { (&a, &b) } else { (&b, &a) };
        let data = source.read();
        let mut expected = target.read();
        let tensor_lens = (data.len() / LAYERS / 2, expected.len() / LAYERS / 2);
        let tensors = data
            .chunks(tensor_lens.0)
            .zip(expected.chunks_mut(tensor_lens.1));
        for (read, written) in tensors.take(2 * layers) {
            for (from, to) in from.iter().zip(&to) {
                written[to * BLOCK..][..BLOCK].copy_from_slice(&read[from * BLOCK..][..BLOCK]);
            }
        }
        let parts = if one_by_one {
            Vec::from_iter((0..layers).map(|layer| layer..layer + 1))
        } else {
            Vec::from_iter(Some(0..layers))
        };
        for part in parts {
            let ours = cache.layers(part.clone())?;
            let theirs = remote.layers(part)?;
            if pushes {
                link.push(&ours, &from, &theirs, &to)?.wait()?
            } else {
                link.pull(&ours, &to, &theirs, &from)?.wait()?
            }
        }
        prop_assert!(target.read() == expected && source.read() == data);
        Ok(())
    });
    outcome.unwrap();
    Ok(())
}

#[test]
fn a_pipeline_stage_pushes_its_layers_to_their_place() -> Result<()> {
    let (_a, cache) = cached(0, 1)?;
    let (b, theirs) = cached(1, 1)?;
    let (link, _far) = linked(&cache, &theirs.layers(1..)?)?;
    let remote = link.remote_cache("cache")?;
    assert_eq!(
        (
            remote.layer_count(),
            remote.block_count(),
            remote.block_byte_len()
        ),
        (2, 1, BLOCK)
    );
    link.push(&cache.layer(0)?, &[0], &remote.layer(1)?, &[0])?
        .wait()?;
    assert_eq!(
        b.read(),
        [pattern(1, 4 * BLOCK), pattern(0, 2 * BLOCK)].concat()
    );
    Ok(())
}

#[test]
fn wrong_block_lists_are_named_and_move_nothing() -> Result<()> {
    let (a, cache) = cached(0, 4)?;
    let (b, theirs) = cached(1, 8)?;
    let (link, _far) = linked(&cache, &theirs)?;
    let remote = link.remote_cache("cache")?;
    let push = |ours: &[i64], theirs: &[i64]| link.push(&cache, ours, &remote, theirs);
    assert_invalid(
        push(&[0, 4], &[0, 4]),
        &["entry 1 of the local list", "4 blocks"],
    );
    assert_invalid(push(&[0, 1], &[0, -1]), &["remote list is block -1"]);
    assert_invalid(push(&[0, 1], &[0]), &["2 local blocks", "1 remote"]);
    assert_invalid(push(&[0, 1, 2], &[6, 7, 7]), &["remote block 7", "twice"]);
    assert_invalid(
        link.pull(&cache, &[3, 3], &remote, &[0, 1]),
        &["local block 3"],
    );
    assert_invalid(
        link.push(&cache.layer(0)?, &[0], &remote, &[0]),
        &["1 layers", "3 layers"],
    );
    assert_invalid(
        link.push(&cache_of(&a, LAYERS, 3)?, &[0], &remote, &[0]),
        &["3 bytes"],
    );
    assert_invalid(
        link.push(&cached(0, 4)?.1, &[0], &remote, &[0]),
        &["no region of this link"],
    );
    assert_invalid(cache.layer(LAYERS), &["3 layers"]);
    assert_invalid(link.remote_cache("kv"), &["[\"cache\"]"]);
    push(&[], &[])?.wait()?;
    assert_eq!(b.read(), pattern(1, b.memory.len()));
    Ok(())
}

#[test]
fn caches_of_two_types_of_one_size_do_not_mix() -> Result<()> {
    let a = End::new(0, 64)?;
    let b = End::new(1, 64)?;
    let ours = PagedCache::new("cache", [[a.memory.view().cast::<f16>()?]], 8)?;
    let theirs = PagedCache::new("cache", [[b.memory.view().cast::<bf16>()?]], 8)?;
    let (link, _far) = linked(&ours, &theirs)?;
    let pushed = link.push(&ours, &[0], &link.remote_cache("cache")?, &[0]);
    assert_invalid(pushed, &["of f16", "of bf16"]);
    Ok(())
}

#[test]
fn a_cache_that_is_no_grid_of_registered_blocks_is_refused() -> Result<()> {
    let end = End::new(0, 64)?;
    let new = |layers: &[&[(usize, usize)]], block| {
        let view = |&(start, end_at): &(usize, usize)| end.memory.slice(start..end_at).unwrap();
        PagedCache::new(
            "c",
            layers.iter().map(|layer| layer.iter().map(view)),
            block,
        )
    };
    assert_invalid(new(&[], 4), &["no tensor"]);
    assert_invalid(new(&[&[(0, 8)]], 0), &["blocks of 0"]);
    assert_invalid(new(&[&[(0, 8)]], 3), &["8 elements", "blocks of 3"]);
    assert_invalid(new(&[&[(0, 8)], &[]], 4), &["layer 1 has 0 tensors"]);
    assert_invalid(new(&[&[(0, 8)], &[(8, 12)]], 4), &["layer 1 holds 4 of u8"]);
    assert_invalid(
        new(&[&[(0, 8)], &[(4, 12)]], 4),
        &["layer 0 overlaps one of layer 1"],
    );
    let loose = end.stream.zeros::<u8>(8)?;
    assert_invalid(
        PagedCache::new("c", [[loose.view()]], 4),
        &["Region::register"],
    );
    let cache = new(&[&[(0, 8)]], 4)?;
    let twice = end.builder().with_cache(&cache).with_cache(&cache);
    assert_invalid(
        twice.listen("127.0.0.1:0", &secret()),
        &["two caches are named \"c\""],
    );
    Ok(())
}
