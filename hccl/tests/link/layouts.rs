//! Transfers between caches of unlike layouts, against a copy that goes element by element.

use std::ops::Range;

use hccl::{ErrorKind, Result, link::Link, testing::inject_faults};
use proptest::{collection::vec, prelude::*, sample::select};
use test_support::{assert_fails, assert_invalid};

use crate::{fixture::*, shards::*, transfers::runner};

const MEMORY: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Pull,
    Push,
    PullRequest,
    PushRequest,
    Offload,
    Restore,
}

#[derive(Clone, Debug)]
struct Case {
    call: Call,
    has_little_staging: bool,
    /// The local shard, and then the peer's or the host's.
    shards: [Shard; 2],
    blocks: [Vec<usize>; 2],
    /// Those that a request moves.
    tokens: Range<usize>,
}

fn range_around(at: usize) -> impl Strategy<Value = Range<usize>> {
    (0..=at, 1..3usize).prop_map(move |(start, more)| start..at + more)
}

/// A shard that has layer 1 and head 2, and its blocks for a sequence of `tokens`.
fn shard(roles: Vec<Role>, tokens: usize) -> impl Strategy<Value = (Shard, Vec<usize>)> {
    let order = prop_oneof![
        3 => Just(TOKENS_FIRST),
        1 => Just([Tensor, Block, Head, Token]),
        1 => Just([Block, Tensor, Token, Head]),
        2 => Just(TOKENS_FIRST).prop_shuffle(),
    ];
    let padding = prop_oneof![2 => Just([0; 4]), 1 => prop::array::uniform4(select(&[0, 0, 1, 4]))];
    let sizes = select(&[1, 3, 4, 8, 8, 16, 16, 32]);
    let shape = (range_around(1), range_around(2), sizes, order, padding);
    shape.prop_flat_map(move |(layers, heads, block_tokens, order, padding)| {
        let used = tokens.div_ceil(block_tokens);
        let shard = Shard {
            roles: roles.clone(),
            layers,
            heads,
            blocks: used + 2,
            block_tokens,
            order,
            padding,
        };
        let all = Vec::from_iter(0..shard.blocks);
        let blocks = prop_oneof![Just(all.clone()), Just(all).prop_shuffle()];
        blocks.prop_map(move |blocks| (shard.clone(), blocks[1..=used].to_vec()))
    })
}

fn cases() -> impl Strategy<Value = Case> {
    let kind = (select(&[1, 3, 4, 4, 8, 32]), prop::bool::weighted(0.2));
    let kinds = prop_oneof![kind.clone().prop_map(|it| vec![it; 2]), vec(kind, 1..=3)];
    let calls = select(&[
        Call::Pull,
        Call::Push,
        Call::PullRequest,
        Call::PushRequest,
        Call::PushRequest,
        Call::Offload,
        Call::Restore,
    ]);
    (kinds, 0..70usize, calls, any::<bool>()).prop_flat_map(|(kinds, tokens, call, is_little)| {
        let role = |(name, (head_len, is_replicated))| Role {
            name,
            head_len,
            is_replicated,
        };
        let roles = Vec::from_iter(["keys", "values", "index"].into_iter().zip(kinds).map(role));
        let first = prop_oneof![Just(0), 0..=tokens];
        (shard(roles.clone(), tokens), shard(roles, tokens), first).prop_map(
            move |(ours, theirs, first)| Case {
                call,
                has_little_staging: is_little,
                shards: [ours.0, theirs.0],
                blocks: [ours.1, theirs.1],
                tokens: first..tokens,
            },
        )
    })
}

#[test]
fn random_layouts_and_block_lists_match_a_copy_of_each_element() -> Result<()> {
    let [a, b] = [End::new(0, MEMORY)?, End::new(1, MEMORY)?];
    let staged = |len| {
        link(
            &a.builder().with_staging(len),
            &b.builder().with_staging(len),
        )
    };
    let links = [staged(MEMORY)?, staged(1000)?];
    let host = a.stream.device().alloc_shared_host::<u8>(MEMORY)?;
    let outcome = runner(600).run(&cases(), |case| {
        let Case { call, shards, .. } = &case;
        let [ours, theirs] = &case.blocks;
        let link = &links[usize::from(case.has_little_staging)].0;
        let is_on_host = matches!(call, Call::Offload | Call::Restore);
        // The bytes behind a cache must stay as they are too.
        let mut expected = [0, 1].map(|end| noise(end, 2 * shards[end].len() + 64));
        let lens = [expected[0].len(), expected[1].len()];
        a.write(&expected[0])?;
        b.write(&expected[1])?;
        host.write(0, &expected[1])?;

        let cache = shards[0].cache(&a.memory)?;
        let remote = shards[1].remote(link, &b.memory)?;
        let on_host = shards[1].on_host(&host)?;
        let held = [0, 1].map(|end| case.blocks[end].len() * shards[end].block_tokens);
        let tokens = match call {
            Call::PullRequest | Call::PushRequest => case.tokens.clone(),
            _ => 0..held[0].min(held[1]),
        };
        let request = link.request().with_tokens(tokens.clone());
        match call {
            Call::Pull => link.pull(&cache, ours, &remote, theirs)?.wait()?,
            Call::Push => link.push(&cache, ours, &remote, theirs)?.wait()?,
            Call::PullRequest => request.pull(&cache, ours, &remote, theirs)?.wait()?,
            Call::PushRequest => request.push(&cache, ours, &remote, theirs)?.wait()?,
            Call::Offload => cache.offload(&a.stream, ours, &on_host, theirs)?,
            Call::Restore => cache.restore(&a.stream, ours, &on_host, theirs)?,
        }

        let [local, other] = &mut expected;
        if matches!(call, Call::Push | Call::PushRequest | Call::Offload) {
            copy_elements(
                (&shards[0], ours, local),
                (&shards[1], theirs, other),
                tokens,
            );
        } else {
            copy_elements(
                (&shards[1], theirs, other),
                (&shards[0], ours, local),
                tokens,
            );
        }
        prop_assert!(a.stream.download(&a.memory.slice(..lens[0])?)? == expected[0]);
        let mut found = b.stream.download(&b.memory.slice(..lens[1])?)?;
        if is_on_host {
            host.read(0, &mut found)?;
        }
        prop_assert!(found == expected[1]);
        Ok(())
    });
    outcome.unwrap();
    // The far ends have made no call, so these are pushes that they carried out.
    let pulled = links.each_ref().map(|(_, far)| far.counters().operations);
    assert!(pulled.iter().all(|&batches| batches > 0), "{pulled:?}");
    Ok(())
}

/// A device whose region holds just `shard`, filled with the noise of its number.
pub fn end_with(device: usize, shard: &Shard) -> Result<End> {
    let end = End::new(device, 2 * shard.len())?;
    end.write(&noise(device, end.memory.len())).map(|()| end)
}

/// Links two ends, which tell each other of their caches.
pub fn link_shards(ours: (&End, &Shard), theirs: (&End, &Shard)) -> Result<(Link, Link)> {
    let builder = |(end, shard): (&End, &Shard)| {
        let cache = shard.cache(&end.memory);
        cache.map(|cache| end.builder().with_cache(&cache))
    };
    link(&builder(ours)?, &builder(theirs)?)
}

/// Pulls from a group of `shards`, and gives the ranks that were chosen.
fn pull_from_group(ours: &Shard, shards: &[Shard]) -> Result<Vec<usize>> {
    let end = end_with(0, ours)?;
    let cache = ours.cache(&end.memory)?;
    let peers = shards.iter().zip(1..).map(|(shard, device)| {
        let peer = end_with(device, shard)?;
        link_shards((&end, ours), (&peer, shard)).map(|links| (peer, links))
    });
    let peers = Result::<Vec<_>>::from_iter(peers)?;
    let remotes = peers
        .iter()
        .map(|(_, (link, _))| link.remote_cache("cache"));
    let sources = cache.choose_sources(&Result::<Vec<_>>::from_iter(remotes)?)?;
    let (to, from) = ([5, 0, 1], [2, 3, 7]);
    let mut expected = end.read();
    // The first rank that has a head is its source, so that one is copied last.
    for (shard, (peer, _)) in shards.iter().zip(&peers).rev() {
        copy_elements(
            (shard, &from, &peer.read()),
            (ours, &to, &mut expected),
            0..48,
        );
    }
    let pulls = sources
        .iter()
        .map(|(rank, source)| peers[*rank].1.0.pull(&cache, &to, source, &from));
    for pull in Result::<Vec<_>>::from_iter(pulls)? {
        pull.wait()?;
    }
    assert!(end.read() == expected);
    Ok(sources.iter().map(|(rank, _)| *rank).collect())
}

#[test]
fn a_rank_takes_each_head_from_the_first_rank_of_a_group_that_has_it() -> Result<()> {
    let shard = |layers, heads| Shard::dense(layers, heads, 4);
    let three = [0..4, 4..8, 8..12].map(|heads| shard(0..2, heads));
    assert_eq!(pull_from_group(&shard(0..2, 6..12), &three)?, [1, 2]);
    let repeated = [0..1, 0..1, 1..2, 1..2].map(|heads| shard(0..2, heads));
    assert_eq!(pull_from_group(&shard(0..2, 0..2), &repeated)?, [0, 2]);
    let stages = [0..2, 2..4, 4..6].map(|layers| shard(layers, 0..2));
    assert_eq!(pull_from_group(&shard(3..6, 0..2), &stages)?, [1, 2]);
    let around = [1..2, 0..3].map(|heads| shard(0..2, heads));
    assert_eq!(pull_from_group(&shard(0..2, 0..3), &around)?, [0, 1]);

    let with_latent = |heads| {
        let mut shard = shard(0..2, heads);
        shard.roles[0].is_replicated = true;
        shard.roles[0].head_len = 16;
        shard
    };
    assert_eq!(
        pull_from_group(&with_latent(0..2), &[0..1, 1..2].map(with_latent))?,
        [0, 1]
    );
    let lacking = pull_from_group(&shard(0..2, 6..12), &three[..2]);
    assert_invalid(lacking, &["heads 8..12", "\"keys\" of layer 0"]);
    Ok(())
}

/// Piece by piece, the pull would take 64 batches.
#[test]
fn by_default_a_pull_of_some_heads_takes_one_batch() -> Result<()> {
    let shard = |heads| Shard {
        block_tokens: 128,
        ..Shard::dense(0..16, heads, 2)
    };
    let (ours, theirs) = (shard(0..4), shard(2..4));
    let (a, b) = (end_with(0, &ours)?, end_with(1, &theirs)?);
    let cache = ours.cache(&a.memory)?;
    let (to, from) = ([6, 0, 2, 4], [1, 7, 5, 3]);
    let mut expected = a.read();
    copy_elements(
        (&theirs, &from, &b.read()),
        (&ours, &to, &mut expected),
        0..512,
    );
    let pull = |link: &Link| {
        let _faults = inject_faults("fail call=HcclBatchGet nth=2")?;
        link.pull(&cache, &to, &theirs.remote(link, &b.memory)?, &from)?
            .wait()
    };
    pull(&link_shards((&a, &ours), (&b, &theirs))?.0)?;
    assert!(a.read() == expected);
    let unstaged = link(
        &a.builder().with_cache(&cache).with_staging(0),
        &b.builder(),
    )?;
    assert_fails(pull(&unstaged.0), ErrorKind::Vendor, &["HcclBatchGet"]);
    Ok(())
}

#[test]
fn a_captured_offload_rearranges_at_each_replay() -> Result<()> {
    let [ours, theirs] = [0..4, 1..3].map(|heads| Shard::dense(0..2, heads, 4));
    let a = end_with(0, &ours)?;
    let host = a.stream.device().alloc_shared_host(2 * theirs.len())?;
    let (cache, on_host) = (ours.cache(&a.memory)?, theirs.on_host(&host)?);
    let (from, to) = ([4, 1], [0, 6]);
    let graph = a
        .stream
        .capture(|stream| cache.offload(stream, &from, &on_host, &to))?;
    for seed in [7, 8] {
        let data = noise(seed, a.memory.len());
        a.write(&data)?;
        graph.replay(&a.stream)?;
        a.stream.synchronize()?;
        let mut expected = vec![0; host.len()];
        copy_elements((&ours, &from, &data), (&theirs, &to, &mut expected), 0..32);
        assert!(host.to_vec()? == expected);
    }
    Ok(())
}

#[test]
fn a_long_offload_comes_back_whole() -> Result<()> {
    let ours = Shard {
        blocks: 3000,
        block_tokens: 1,
        ..Shard::dense(0..1, 0..1, 4)
    };
    let a = end_with(0, &ours)?;
    let host = a.stream.device().alloc_shared_host(a.memory.len())?;
    let (cache, on_host) = (ours.cache(&a.memory)?, ours.on_host(&host)?);
    let blocks = Vec::from_iter(0..3000);
    let host_blocks = Vec::from_iter((0..3000).map(|block| block * 1237 % 3000));
    let before = a.read();
    cache.offload(&a.stream, &blocks, &on_host, &host_blocks)?;
    a.stream.fill(&mut a.memory.view_mut(), 0)?;
    cache.restore(&a.stream, &blocks, &on_host, &host_blocks)?;
    assert!(a.read() == before);
    assert_invalid(
        cache.offload(&a.stream, &[0], &cache, &[1]),
        &["not in host memory"],
    );
    assert_invalid(
        on_host.restore(&a.stream, &[0], &on_host, &[1]),
        &["device 0"],
    );
    Ok(())
}
