//! Caches of very many tensors.

use hccl::{
    Result,
    link::{BlockLayout, CacheTensor, PagedCache},
};

use crate::{fixture::*, paged::cache_of, shards::noise};

#[test]
fn a_peer_learns_of_100_000_opaque_tensors() -> Result<()> {
    const LAYERS: usize = 50_000;
    let (a, b) = (End::new(0, 2)?, End::new(1, 2 * LAYERS)?);
    let theirs = b.builder().with_cache(&cache_of(&b, LAYERS, 1)?);
    let (link, _far) = link(&a.builder(), &theirs)?;
    let remote = link.remote_cache("cache")?;
    assert_eq!(remote.layer_count(), LAYERS);
    let last = remote.layer(LAYERS - 1)?;
    link.pull(&cache_of(&a, 1, 1)?, &[0], &last, &[0])?.wait()?;
    assert_eq!(a.read(), b.read()[2 * LAYERS - 2..]);
    Ok(())
}

/// All pairs of these tensors would take 512 MiB.
#[test]
fn the_most_tensors_of_one_role_pair_up_by_their_heads() -> Result<()> {
    const TENSORS: usize = 4096;
    const HEADS: usize = 2 * TENSORS;
    let (a, b) = (End::new(0, HEADS + 1)?, End::new(1, HEADS + 1)?);
    b.write(&noise(1, HEADS + 1))?;
    // Head n is byte n. The peer's tensors start one head later, so each meets two of ours.
    let cache = |end: &End, first: usize| {
        let tensor = |n: usize| {
            let head = first + 2 * n;
            let layout = BlockLayout::tokens_first(1, head..head + 2, 1);
            CacheTensor::new(0, "keys", &end.memory, head, &layout)
        };
        PagedCache::from_tensors("cache", 1, (0..TENSORS).map(tensor))
    };
    let theirs = b.builder().with_cache(&cache(&b, 1)?);
    let (link, _far) = link(&a.builder(), &theirs)?;
    let (ours, remote) = (cache(&a, 0)?, link.remote_cache("cache")?);
    let mut expected = a.read();
    expected[1..HEADS].copy_from_slice(&b.read()[1..HEADS]);
    link.pull(&ours, &[0], &remote, &[0])?.wait()?;
    assert!(a.read() == expected);

    let candidates = [remote.heads(100..200)?, remote.clone(), remote];
    let sources = ours.heads(1..HEADS)?.choose_sources(&candidates)?;
    assert_eq!(Vec::from_iter(sources.iter().map(|it| it.0)), [0, 1]);
    a.write(&pattern(0, HEADS + 1))?;
    link.pull(&ours, &[0], &sources[1].1, &[0])?.wait()?;
    expected[100..200].copy_from_slice(&pattern(0, HEADS)[100..200]);
    assert!(a.read() == expected);
    Ok(())
}
