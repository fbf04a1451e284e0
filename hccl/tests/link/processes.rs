//! One decode process and many prefill processes, which come and go.

use std::thread;

use hccl::{
    ErrorKind, Result,
    link::{Link, Listener, PagedCache, RemoteCache, Transfer},
};
use test_support::{assert_fails, assert_invalid, roles, roles::Process};

use crate::{fixture::*, paged::cache_of};

const PREFILLS: usize = 8;
const LAYERS: usize = 4;
const BLOCK: usize = 512;
/// Of each prefill process. Decode has as many for each of them.
const BLOCKS: usize = 3;
const BYTES: usize = LAYERS * 2 * BLOCKS * BLOCK;

/// Offers the pattern of `SEED`, and stays until decode closes the link.
#[test]
#[ignore = "a role that another test starts"]
fn role_prefill() -> Result<()> {
    let seed: usize = roles::setting("SEED").parse().unwrap();
    let end = End::new(1 + seed % 7, BYTES)?;
    end.write(&pattern(seed, BYTES))?;
    let builder = end.builder().with_cache(&cache_of(&end, LAYERS, BLOCK)?);
    let builder = builder.with_device_port(20_000 + seed as u16);
    let link = builder.connect(roles::setting("DECODE"), &secret())?;
    link.notify(&[seed as u8])?;
    assert_fails(
        link.notification(TIMEOUT),
        ErrorKind::Disconnected,
        &["closed the link"],
    );
    link.close()
}

fn start(listener: &Listener, seed: usize) -> Process {
    let address = listener.local_addr().to_string();
    let seed = seed.to_string();
    roles::start(
        "processes::role_prefill",
        &[("DECODE", &address), ("SEED", &seed)],
    )
}

struct Prefill {
    link: Link,
    cache: RemoteCache,
    seed: usize,
}

impl Prefill {
    fn accept(listener: &Listener) -> Result<Self> {
        let link = listener.accept(TIMEOUT)?;
        Ok(Self {
            seed: link.notification(TIMEOUT)?[0].into(),
            cache: link.remote_cache("cache")?,
            link,
        })
    }

    /// Pulls its blocks, in reverse order, into its share of `cache`.
    fn pull(&self, cache: &PagedCache) -> Result<Transfer> {
        let first = self.seed % PREFILLS * BLOCKS;
        let ours = [first + 2, first + 1, first];
        self.link.pull(cache, &ours, &self.cache, &[0, 1, 2])
    }
}

/// What decode holds after pulling from these seeds. `None` is a transfer that failed.
fn pulled(seeds: [Option<usize>; PREFILLS]) -> Vec<u8> {
    let caches = seeds.map(|seed| seed.map_or(vec![POISON; BYTES], |seed| pattern(seed, BYTES)));
    let mut bytes = Vec::new();
    for tensor in 0..2 * LAYERS {
        for cache in &caches {
            let blocks = cache.chunks(BLOCK).skip(tensor * BLOCKS).take(BLOCKS);
            bytes.extend(blocks.rev().flatten());
        }
    }
    bytes
}

#[test]
fn decode_pulls_from_eight_prefills_while_one_is_killed_and_restarted() -> Result<()> {
    const VICTIM: usize = 3;
    let end = End::new(0, PREFILLS * BYTES)?;
    let cache = cache_of(&end, LAYERS, BLOCK)?;
    let listener = listen(&end.builder());
    let mut processes = Vec::from_iter((0..PREFILLS).map(|seed| start(&listener, seed)));
    let mut prefills = thread::scope(|scope| {
        let accepting = [(); PREFILLS].map(|()| scope.spawn(|| Prefill::accept(&listener)));
        Result::<Vec<_>>::from_iter(accepting.map(|thread| thread.join().unwrap()))
    })?;
    prefills.sort_by_key(|prefill| prefill.seed);
    let pull_all = |prefills: &[Prefill]| {
        Result::<Vec<_>>::from_iter(prefills.iter().map(|prefill| prefill.pull(&cache)))
    };
    let mut seeds = std::array::from_fn(Some);
    pull_all(&prefills)?
        .into_iter()
        .try_for_each(Transfer::wait)?;
    assert!(end.read() == pulled(seeds));

    // The victim dies with a pull queued, and the others' are in flight.
    end.write(&vec![0; PREFILLS * BYTES])?;
    let gate = gate(&prefills[VICTIM].link)?;
    let mut transfers = pull_all(&prefills)?;
    drop(processes.remove(VICTIM));
    assert_fails(
        transfers.remove(VICTIM).wait(),
        ErrorKind::Disconnected,
        &["undefined"],
    );
    transfers.into_iter().try_for_each(Transfer::wait)?;
    let Prefill {
        link, cache: stale, ..
    } = prefills.remove(VICTIM);
    assert_fails(
        link.pull(&cache, &[0], &stale, &[0]),
        ErrorKind::Disconnected,
        &[],
    );
    drop((link, gate));
    seeds[VICTIM] = None;
    assert!(end.read() == pulled(seeds));

    processes.push(start(&listener, VICTIM + PREFILLS));
    let restarted = Prefill::accept(&listener)?;
    assert_invalid(
        restarted.link.pull(&cache, &[0], &stale, &[0]),
        &["another link", "restarts"],
    );
    prefills.push(restarted);
    end.write(&vec![0; PREFILLS * BYTES])?;
    pull_all(&prefills)?
        .into_iter()
        .try_for_each(Transfer::wait)?;
    seeds[VICTIM] = Some(VICTIM + PREFILLS);
    assert!(end.read() == pulled(seeds));

    prefills
        .into_iter()
        .try_for_each(|prefill| prefill.link.close())?;
    assert!(processes.into_iter().all(Process::succeeds));
    Ok(())
}
