//! Descriptions of caches that are wrong, and caches that cannot match.

use hccl::{
    DataType, Device, Result,
    link::{BlockLayout, CacheTensor, PagedCache, RemoteTensor},
};
use test_support::assert_invalid;

use crate::{fixture::*, layouts::*, paged::cache_of, shards::*};

#[test]
fn caches_that_cannot_match_are_refused_with_the_difference() -> Result<()> {
    let theirs = Shard::dense(2..4, 4..8, 4);
    let (a, b) = (End::new(0, 1 << 16)?, end_with(1, &theirs)?);
    let (link, _far) = link_shards((&a, &theirs), (&b, &theirs))?;
    let remote = link.remote_cache("cache")?;
    assert_eq!((remote.layer_count(), remote.block_tokens()), (2, Some(16)));
    assert_eq!(remote.block_byte_len(), 16 * 4 * 4 * 2);
    let pull = |cache: &PagedCache| link.pull(cache, &[0], &remote, &[0]);
    let changed = |change: fn(&mut Shard)| {
        let mut ours = theirs.clone();
        change(&mut ours);
        pull(&ours.cache(&a.memory)?)
    };
    assert_invalid(
        changed(|it| it.layers = 0..2),
        &["no layer", "0..=1", "2..=3"],
    );
    assert_invalid(
        changed(|it| it.heads = 0..4),
        &["no head", "0..4 here", "4..8 there"],
    );
    assert_invalid(
        changed(|it| it.roles[1].head_len = 5),
        &["\"values\" of layer 2", "10 bytes here", "8 there"],
    );
    assert_invalid(
        changed(|it| it.roles[0].name = "latent"),
        &["layer 2", "\"latent\"", "\"keys\""],
    );
    let layout = BlockLayout::tokens_first(16, 4..8, 8);
    let tensors = [("keys", 0), ("values", 512)];
    let tensors = tensors.map(|(role, at)| CacheTensor::new(3, role, &a.memory, at, &layout));
    let bytes = PagedCache::from_tensors("bytes", 1, tensors)?;
    assert_invalid(
        pull(&bytes),
        &["\"keys\" of layer 3", "u8 here", "u16 there"],
    );
    assert_invalid(pull(&cache_of(&a, 2, 512)?), &["PagedCache::from_tensors"]);

    let cache = theirs.cache(&a.memory)?;
    assert_invalid(pull(&cache.heads(0..4)?), &["no head"]);
    assert_invalid(
        link.pull(&cache, &[0, 1], &remote, &[0]),
        &["2 local", "1 remote"],
    );
    assert_invalid(
        link.pull(&cache, &[3, 3], &remote, &[0, 1]),
        &["local block 3", "twice"],
    );
    assert_invalid(
        link.push(&cache, &[0], &remote, &[8]),
        &["remote list is block 8"],
    );
    assert!(a.read() == pattern(0, 1 << 16));
    link.check()
}

#[test]
fn a_wrong_description_is_refused() -> Result<()> {
    let ([a, b], link, _far) = pair(256)?;
    let dense = BlockLayout::tokens_first(2, 0..2, 4);
    let new = |blocks, tensors: &[(&str, usize, &BlockLayout)]| {
        let tensor =
            |&(role, at, layout): &(_, _, _)| CacheTensor::new(7, role, &a.memory, at, layout);
        PagedCache::from_tensors("c", blocks, tensors.iter().map(tensor))
    };
    let one = |layout: BlockLayout| new(2, &[("k", 0, &layout)]);
    assert_invalid(new(2, &[]), &["no tensor"]);
    assert_invalid(new(0, &[("k", 0, &dense)]), &["at least one block"]);
    assert_invalid(new(2, &[("", 0, &dense)]), &["layer 7", "name"]);
    assert_invalid(new(16, &[("k", 1, &dense)]), &["257 elements", "has 256"]);
    assert_invalid(
        new(usize::MAX, &[("k", 0, &dense)]),
        &["exceeds any memory"],
    );
    assert_invalid(
        new(2, &[("k", usize::MAX, &dense)]),
        &["exceeds any memory"],
    );
    assert_invalid(one(BlockLayout::tokens_first(0, 0..2, 4)), &["one token"]);
    assert_invalid(one(BlockLayout::tokens_first(2, 2..2, 4)), &["no heads"]);
    assert_invalid(one(BlockLayout::heads_first(2, 0..2, 0)), &["no elements"]);
    assert_invalid(
        one(dense.clone().with_block_stride(15)),
        &["overlaps itself"],
    );
    assert_invalid(new(2, &[("k", 0, &dense), ("k", 32, &dense)]), &["twice"]);
    let longer = BlockLayout::tokens_first(4, 0..2, 4);
    assert_invalid(
        new(2, &[("k", 0, &dense), ("v", 32, &longer)]),
        &["4 tokens", "has 2"],
    );
    let apart = dense.clone().with_block_stride(32);
    new(4, &[("k", 0, &apart), ("v", 16, &apart)])?;
    assert_invalid(
        new(4, &[("k", 0, &apart), ("v", 17, &apart)]),
        &["\"k\" of layer 7 overlaps the tensor \"v\""],
    );
    let endless = (0..).map(|layer| CacheTensor::new(layer, "k", &a.memory, 0, &dense));
    assert_invalid(
        PagedCache::from_tensors("c", 1, endless),
        &["more than 4096"],
    );
    let ends = [(0, &a), (1, &b)].map(|(n, end)| CacheTensor::new(n, "k", &end.memory, 0, &dense));
    assert_invalid(PagedCache::from_tensors("c", 1, ends), &["each device"]);

    let loose = Device::new(0)?.alloc::<u8>(16)?.into_shared();
    let loose = PagedCache::from_tensors("c", 1, [CacheTensor::new(7, "k", &loose, 0, &dense)])?;
    let listening = a
        .builder()
        .with_cache(&loose)
        .listen("127.0.0.1:0", &secret());
    assert_invalid(listening, &["Region::register"]);
    let remote = |offset| {
        let address = b.memory.as_raw().addr() as u64 + offset;
        let tensor = RemoteTensor::new(7, "k", DataType::U8, address, &dense);
        link.describe_remote_cache("c", 16, [tensor])
    };
    assert_invalid(remote(1), &["none of the peer's regions"]);
    assert_invalid(
        link.pull(&loose, &[0], &remote(0)?, &[0]),
        &["no region of this link"],
    );
    Ok(())
}
