//! A prefill process hands a 32-layer paged KV cache to a decode process, which checks every byte.
//!
//! One request is pushed layer by layer, while later layers are still being computed. Another is
//! pulled whole. Run it with no arguments: it is the decode process, and starts the other.

use std::{
    env,
    process::Command,
    time::{Duration, Instant},
};

use hccl::{
    Device, Error, Result, Secret, SharedBuffer,
    link::{Link, PagedCache, Region},
};

const LAYERS: usize = 32;
/// Elements in a block: 16 tokens of 4 heads of 64.
const BLOCK: usize = 16 * 4 * 64;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The two sides need not have the same number of blocks.
const PREFILL_BLOCKS: usize = 12;
const DECODE_BLOCKS: usize = 20;
/// Each request's blocks on the prefill side, and on the decode side.
const PUSHED: ([usize; 5], [usize; 5]) = ([3, 4, 5, 9, 0], [10, 11, 12, 2, 19]);
const PULLED: ([usize; 4], [usize; 4]) = ([11, 1, 2, 7], [0, 6, 7, 15]);

fn main() {
    if let Err(error) = run() {
        eprintln!("Error: {error}");
        // After a failed start, a normal exit would wait for HCCL for minutes.
        signal_hook::low_level::exit(1);
    }
}

fn run() -> Result<()> {
    match env::args().nth(1) {
        None => decode(),
        Some(address) => prefill(&address),
    }
}

/// Keys and values for every layer, all cut from one registered buffer.
fn new_cache(device: Device, blocks: usize) -> Result<(SharedBuffer<u16>, PagedCache)> {
    let memory = device.alloc_aligned::<u16>(LAYERS * 2 * blocks * BLOCK)?;
    let _region = Region::register("kv", &memory)?;
    let tensors: Vec<_> = memory.view().chunks(blocks * BLOCK)?.collect();
    let layers = tensors
        .chunks(2)
        .map(|keys_and_values| keys_and_values.iter().copied());
    let cache = PagedCache::new("kv", layers, BLOCK)?;
    Ok((memory, cache))
}

/// What prefill computes for one block of one tensor. It is never 0.
fn computed(tensor: usize, block: usize) -> impl Iterator<Item = u16> {
    let first = (tensor * PREFILL_BLOCKS + block) * BLOCK;
    (first..first + BLOCK).map(|index| (index % 65_521 + 1) as u16)
}

fn prefill(address: &str) -> Result<()> {
    let device = Device::new(1)?;
    let stream = device.new_stream()?;
    let (memory, cache) = new_cache(device, PREFILL_BLOCKS)?;
    let link = Link::builder(device)
        .with_cache(&cache)
        .connect(address, &Secret::from_env()?)?;
    let remote = link.remote_cache("kv")?;

    let mut transfers = Vec::new();
    for layer in 0..LAYERS {
        // This stands in for the layer's attention kernel.
        for tensor in [2 * layer, 2 * layer + 1] {
            let values = (0..PREFILL_BLOCKS).flat_map(|block| computed(tensor, block));
            let values = stream.upload(&values.collect::<Vec<_>>())?;
            let start = tensor * values.len();
            stream.copy(&values, &mut memory.slice_mut(start..start + values.len())?)?;
        }
        link.wait_event(&stream.record()?)?;
        let ours = cache.layer(layer)?;
        let theirs = remote.layer(layer)?;
        transfers.push(link.push(&ours, &PUSHED.0, &theirs, &PUSHED.1)?);
    }
    link.notify(b"one request has landed, and the other can be pulled")?;
    transfers
        .into_iter()
        .try_for_each(|transfer| transfer.wait())?;

    // The blocks stay as they are until decode has read them.
    link.notification(TIMEOUT)?;
    link.close()
}

fn decode() -> Result<()> {
    let device = Device::new(0)?;
    let stream = device.new_stream()?;
    let (memory, cache) = new_cache(device, DECODE_BLOCKS)?;
    stream.fill(&mut memory.view_mut(), 0)?;
    stream.synchronize()?;

    let random = || getrandom::u64().map_err(|error| Error::other(error.to_string()));
    let secret = format!("{:016x}{:016x}", random()?, random()?);
    let builder = Link::builder(device).with_cache(&cache);
    let listener = builder.listen("127.0.0.1:0", &Secret::new(&secret)?)?;
    let mut prefill = Command::new(env::current_exe().map_err(Error::other)?)
        .arg(listener.local_addr().to_string())
        .env("HCCL_RS_SECRET", secret)
        .spawn()
        .map_err(Error::other)?;

    let link = listener.accept(TIMEOUT)?;
    let notification = link.notification(TIMEOUT)?;
    println!("prefill says: {}", notification.escape_ascii());
    let remote = link.remote_cache("kv")?;
    let start = Instant::now();
    link.pull(&cache, &PULLED.1, &remote, &PULLED.0)?.wait()?;
    println!("pulled over {} in {:.1?}", link.path(), start.elapsed());
    link.notify(b"pulled")?;
    link.close()?;

    check(&stream.download(&memory)?)?;
    println!(
        "all {} bytes of {LAYERS} layers are right",
        memory.byte_len()
    );
    match prefill.wait().map_err(Error::other)? {
        status if status.success() => Ok(()),
        status => Err(Error::other(format!("prefill ended with {status}"))),
    }
}

/// The requests' blocks hold what prefill computed, and all others are still zero.
fn check(cache: &[u16]) -> Result<()> {
    let moves = || {
        PUSHED
            .0
            .iter()
            .zip(PUSHED.1)
            .chain(PULLED.0.iter().zip(PULLED.1))
    };
    for (index, got) in cache.chunks(BLOCK).enumerate() {
        let tensor = index / DECODE_BLOCKS;
        let block = index % DECODE_BLOCKS;
        let is_right = match moves().find(|&(_, to)| to == block) {
            Some((&from, _)) => got.iter().copied().eq(computed(tensor, from)),
            None => got.iter().all(|&value| value == 0),
        };
        if !is_right {
            return Err(Error::other(format!(
                "block {block} of tensor {tensor} is wrong"
            )));
        }
    }
    Ok(())
}
