//! Many threads share a few links and a pool of blocks, while requests are cancelled and a peer is
//! killed.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use hccl::{
    ErrorKind, Result, Stream,
    link::{Link, LinkBuilder, PagedCache, Request},
    testing::inject_faults,
};
use test_support::roles;

use crate::{fixture::*, layouts::end_with, shards::*};

const REQUESTS: usize = 1000;
/// The requests before the victim is killed.
const EARLY: usize = 320;
const THREADS: usize = 8;
const BLOCKS: usize = 3 * THREADS;
const TOKENS: usize = 32;
/// What a free block holds. A late write would change it.
const FREE: u8 = 0x5a;
const VICTIM: usize = 3;

fn prefill(heads: Range<usize>) -> Shard {
    Shard::dense(0..4, heads, 4)
}

/// It is block-major, so that each block is one range.
fn decode(blocks: usize) -> Shard {
    Shard {
        blocks,
        order: [Block, Tensor, Token, Head],
        ..prefill(0..4)
    }
}

/// With so little staging, a request takes several steps.
fn builder(end: &End, cache: &PagedCache) -> LinkBuilder {
    end.builder().with_cache(cache).with_staging(1024)
}

#[test]
#[ignore = "a role that another test starts"]
fn role_victim() -> Result<()> {
    let shard = prefill(2..4);
    let end = end_with(VICTIM, &shard)?;
    let builder = builder(&end, &shard.cache(&end.memory)?);
    let link = builder.connect(roles::setting("DECODE"), &secret())?;
    link.notification(10 * TIMEOUT).map(drop)
}

/// A prefill rank, as decode sees it.
struct Source {
    link: Link,
    shard: Shard,
    data: Vec<u8>,
    /// Its own end, if that is in this process.
    far: Option<(Link, PagedCache)>,
}

struct Server {
    end: End,
    cache: PagedCache,
    /// One has the first two heads. The second and the victim have the others.
    sources: [Source; 3],
    free: Mutex<VecDeque<usize>>,
    started: AtomicUsize,
    /// The later requests wait for this.
    is_victim_held: AtomicBool,
    /// Of the requests that landed, were cancelled, timed out, and lost their peer.
    outcomes: [AtomicUsize; 4],
}

impl Server {
    fn bytes_of(block: usize) -> Range<usize> {
        let len = 2 * decode(1).len();
        block * len..(block + 1) * len
    }

    fn read(&self, stream: &Stream, blocks: &[usize]) -> Result<Vec<u8>> {
        let read = |&block| stream.download(&self.end.memory.slice(Self::bytes_of(block))?);
        Result::<Vec<_>>::from_iter(blocks.iter().map(read)).map(|blocks| blocks.concat())
    }

    fn start(&self, source: &Source, from: &[usize], to: &[usize], dice: u8) -> Result<Request> {
        let timeout = if dice % 16 == 1 {
            Duration::from_micros(4) * dice.into()
        } else {
            TIMEOUT
        };
        match source.far.as_ref().filter(|_| dice >= 160) {
            Some((far, cache)) => {
                let request = far.request().with_timeout(timeout);
                request.push(cache, from, &far.remote_cache("cache")?, to)
            }
            None => {
                let request = source.link.request().with_timeout(timeout);
                request.pull(&self.cache, to, &source.link.remote_cache("cache")?, from)
            }
        }
    }

    /// Fetches one sequence by two requests, checks it, and frees its blocks.
    fn serve(&self, stream: &Stream, seed: usize) -> Result<()> {
        let dice = noise(seed, 8);
        let to = Vec::from_iter(self.free.lock().unwrap().drain(..2));
        let mut expected = self.read(stream, &to)?;
        assert!(
            expected.iter().all(|&byte| byte == FREE),
            "{to:?} were written while free"
        );
        let from = [0, 3].map(|more| (usize::from(dice[0]) + more) % 8);
        let uses_victim = dice[1] < 128 && self.sources[2].link.check().is_ok();
        let sources = [0, 1 + usize::from(uses_victim)].map(|index| &self.sources[index]);
        let requests = [0, 1].map(|half| self.start(sources[half], &from, &to, dice[2 + half]));
        if dice[4] < 80 {
            thread::sleep(Duration::from_micros(20) * dice[5].into());
            requests
                .iter()
                .flatten()
                .for_each(|request| _ = request.cancel());
        }
        let mut has_landed = true;
        for (request, source) in requests.into_iter().zip(sources) {
            let outcome = request.and_then(|request| {
                let outcome = request.wait();
                request.drained().wait(TIMEOUT).unwrap();
                outcome
            });
            has_landed &= outcome.is_ok();
            let index = match outcome.map_err(|error| (error.kind(), error)) {
                Ok(()) => 0,
                Err((ErrorKind::Cancelled, _)) => 1,
                Err((ErrorKind::Timeout, _)) => 2,
                Err(_) if source.far.is_none() => 3,
                Err((_, error)) => return Err(error),
            };
            self.outcomes[index].fetch_add(1, SeqCst);
            let source = (&source.shard, &from[..], &source.data[..]);
            copy_elements(source, (&decode(2), &[0, 1], &mut expected), 0..TOKENS);
        }
        assert!(
            !has_landed || self.read(stream, &to)? == expected,
            "sequence {seed}"
        );
        for &block in &to {
            stream.fill(&mut self.end.memory.slice_mut(Self::bytes_of(block))?, FREE)?;
        }
        stream.synchronize()?;
        self.free.lock().unwrap().extend(to);
        Ok(())
    }

    fn work(&self) -> Result<()> {
        let stream = self.end.stream.device().new_stream()?;
        loop {
            match self.started.fetch_add(2, SeqCst) {
                REQUESTS.. => return Ok(()),
                seed => {
                    eventually(|| seed < EARLY || self.is_victim_held.load(SeqCst));
                    self.serve(&stream, seed)?
                }
            }
        }
    }
}

#[test]
fn a_thousand_requests_with_cancellations_and_a_killed_peer_corrupt_and_leak_no_block() -> Result<()>
{
    let _slow = inject_faults("link-delay ms=0.2")?;
    let end = End::new(0, 2 * decode(BLOCKS).len())?;
    end.write(&vec![FREE; end.memory.len()])?;
    let cache = decode(BLOCKS).cache(&end.memory)?;
    let ours = builder(&end, &cache);
    let in_process = |device, heads| {
        let shard = prefill(heads);
        let peer = end_with(device, &shard)?;
        let cache = shard.cache(&peer.memory)?;
        let (link, far) = link(&ours, &builder(&peer, &cache))?;
        Result::<_>::Ok(Source {
            link,
            shard,
            data: peer.read(),
            far: Some((far, cache)),
        })
    };
    let listener = listen(&ours);
    let address = listener.local_addr().to_string();
    let process = roles::start("sharing::role_victim", &[("DECODE", &address)]);
    let victim = Source {
        link: listener.accept(TIMEOUT)?,
        shard: prefill(2..4),
        data: noise(VICTIM, 2 * prefill(2..4).len()),
        far: None,
    };
    let server = Server {
        sources: [in_process(1, 0..2)?, in_process(2, 2..4)?, victim],
        end,
        cache,
        free: Mutex::new((0..BLOCKS).collect()),
        started: AtomicUsize::new(0),
        is_victim_held: AtomicBool::new(false),
        outcomes: Default::default(),
    };

    thread::scope(|scope| {
        let workers = [(); THREADS].map(|()| scope.spawn(|| server.work()));
        eventually(|| server.started.load(SeqCst) == EARLY + 2 * THREADS);
        // Behind the gate, the victim is sure to die with batches in flight.
        let link = &server.sources[2].link;
        let _gate = gate(link)?;
        let sent = link.counters().operations;
        server.is_victim_held.store(true, SeqCst);
        eventually(|| link.counters().operations >= sent + 4);
        drop(process);
        workers.into_iter().try_for_each(|it| it.join().unwrap())
    })?;

    let outcomes = server.outcomes.each_ref().map(|count| count.load(SeqCst));
    assert_eq!(outcomes.iter().sum::<usize>(), REQUESTS);
    assert!(outcomes[..3].iter().all(|&count| count > 0), "{outcomes:?}");
    assert!(server.sources[2].link.check().is_err());
    for source in server.sources.into_iter().take(2) {
        source.link.close()?;
    }
    let mut free = Vec::from(server.free.into_inner().unwrap());
    free.sort_unstable();
    assert_eq!(free, Vec::from_iter(0..BLOCKS));
    assert!(server.end.read().iter().all(|&byte| byte == FREE));
    Ok(())
}
