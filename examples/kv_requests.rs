//! Two prefill ranks push their heads, layer by layer, to one decode rank that holds all of them in
//! larger blocks. Decode cancels a request of its own, and offloads the sequence to host memory.
//!
//! Each rank is a thread here, which needs CANN 9.0 or later.

use std::{net::SocketAddr, ops::Range, thread, time::Duration};

use hccl::{
    Device, Error, ErrorKind, Result, Secret, SharedBuffer,
    link::{BlockLayout, CacheTensor, Link, PagedCache, Region},
};

const LAYERS: usize = 4;
const HEADS: usize = 4;
const HEAD_LEN: usize = 16;
const TOKENS: usize = 256;
const ROLES: [&str; 2] = ["keys", "values"];
const TIMEOUT: Duration = Duration::from_secs(60);
/// The sequence's blocks: of 64 tokens at prefill, and of 128 at decode.
const PREFILL_BLOCKS: [usize; 4] = [0, 1, 2, 3];
const DECODE_BLOCKS: [usize; 2] = [3, 1];

fn main() -> Result<()> {
    let random = || getrandom::u64().map_err(|error| Error::other(error.to_string()));
    let secret = Secret::new(format!("{:016x}{:016x}", random()?, random()?))?;
    let device = Device::new(0)?;
    let (memory, cache) = new_cache(device, 128, 0..HEADS)?;
    let builder = Link::builder(device).with_cache(&cache);
    let listener = builder.listen("127.0.0.1:0", &secret)?;
    let address = listener.local_addr();
    thread::scope(|scope| {
        let secret = &secret;
        let ranks = [0, 1].map(|rank| scope.spawn(move || prefill(rank, address, secret)));
        let links = [listener.accept(TIMEOUT)?, listener.accept(TIMEOUT)?];
        decode(links, &memory, &cache)?;
        (ranks.into_iter()).try_for_each(|rank| rank.join().expect("a rank panicked"))
    })
}

/// Keys and values for every layer, of four blocks each, all cut from one registered buffer.
fn new_cache(
    device: Device,
    block_tokens: usize,
    heads: Range<usize>,
) -> Result<(SharedBuffer<u32>, PagedCache)> {
    let layout = BlockLayout::tokens_first(block_tokens, heads, HEAD_LEN);
    let len = 4 * layout.block_stride();
    let memory = device.alloc_aligned::<u32>(2 * LAYERS * len)?;
    let _region = Region::register("kv", &memory)?;
    let tensor = |n| CacheTensor::new(n / 2, ROLES[n % 2], &memory, n * len, &layout);
    let cache = PagedCache::from_tensors("kv", 4, (0..2 * LAYERS).map(tensor))?;
    Ok((memory, cache))
}

/// What prefill computes for some heads of a tensor, token by token.
fn computed(tensor: usize, heads: Range<usize>) -> impl Iterator<Item = u32> {
    (0..TOKENS).flat_map(move |token| {
        let first = (tensor * TOKENS + token) * HEADS;
        ((first + heads.start) * HEAD_LEN..(first + heads.end) * HEAD_LEN).map(|n| n as u32)
    })
}

fn prefill(rank: usize, decode: SocketAddr, secret: &Secret) -> Result<()> {
    let device = Device::new(1 + rank)?;
    let stream = device.new_stream()?;
    let heads = 2 * rank..2 * rank + 2;
    let (memory, cache) = new_cache(device, 64, heads.clone())?;
    let builder = Link::builder(device).with_cache(&cache);
    let link = builder.connect(decode, secret)?;
    let remote = link.remote_cache("kv")?;

    let layers = (0..LAYERS).map(|layer| {
        let tensors = [2 * layer, 2 * layer + 1].map(|tensor| computed(tensor, heads.clone()));
        stream.upload(&Vec::from_iter(tensors.into_iter().flatten()))
    });
    let mut requests = Vec::new();
    for (layer, values) in Result::<Vec<_>>::from_iter(layers)?.iter().enumerate() {
        // This stands in for the layer's attention kernel.
        let place = layer * values.len()..(layer + 1) * values.len();
        stream.copy(values, &mut memory.slice_mut(place)?)?;
        let request = link.request().after(&stream.record()?);
        let request = request.with_notification(&[layer as u8]);
        requests.push(request.push(
            &cache.layer(layer)?,
            &PREFILL_BLOCKS,
            &remote,
            &DECODE_BLOCKS,
        )?);
    }
    // An error ends this rank. To reuse the blocks, it would first wait for each `drained()`.
    requests.iter().try_for_each(|request| request.wait())?;
    // Decode still reads from this cache, until it says that it is done.
    link.notification(TIMEOUT)?;
    link.close()
}

fn decode(links: [Link; 2], memory: &SharedBuffer<u32>, cache: &PagedCache) -> Result<()> {
    for link in &links {
        for _layer in 0..LAYERS {
            link.notification(TIMEOUT)?;
        }
    }

    // A client asks for a copy of the sequence, and leaves before that has landed.
    let remote = links[0].remote_cache("kv")?;
    let request = links[0]
        .request()
        .pull(cache, &[0, 2], &remote, &PREFILL_BLOCKS)?;
    request.cancel();
    match request.wait() {
        Err(error) if error.kind() == ErrorKind::Cancelled => println!("{error}"),
        outcome => outcome?,
    }
    request.drained().wait(TIMEOUT)?;
    for link in links {
        link.notify(b"done")?;
        link.close()?;
    }

    // On the host, the whole sequence is one block.
    let stream = memory.device().new_stream()?;
    let layout = BlockLayout::tokens_first(TOKENS, 0..HEADS, HEAD_LEN);
    let len = layout.block_stride();
    let host = memory.device().alloc_shared_host::<u32>(2 * LAYERS * len)?;
    let tensor = |n| CacheTensor::on_host(n / 2, ROLES[n % 2], &host, n * len, &layout);
    let on_host = PagedCache::from_tensors("host", 1, (0..2 * LAYERS).map(tensor))?;
    cache.offload(&stream, &DECODE_BLOCKS, &on_host, &[0])?;
    stream.synchronize()?;

    let expected = (0..2 * LAYERS).flat_map(|tensor| computed(tensor, 0..HEADS));
    if !host.to_vec()?.into_iter().eq(expected) {
        return Err(Error::other("the sequence is wrong"));
    }
    println!("all {TOKENS} tokens of {HEADS} heads and {LAYERS} layers are right");
    Ok(())
}
