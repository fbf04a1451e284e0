//! The host's time to check, sort, merge and queue 100,000 blocks, against a library that does
//! nothing.

#[path = "../tests/overhead/idle.rs"]
mod idle;
#[path = "../tests/overhead/linked.rs"]
mod linked;

use std::time::Instant;

use hccl::{Result, link::Extent};

const BLOCKS: usize = 100_000;

/// The blocks in an order that depends only on `seed`.
fn shuffled(mut seed: u64) -> Vec<usize> {
    let mut blocks = Vec::from_iter(0..BLOCKS);
    for last in (1..BLOCKS).rev() {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        blocks.swap(last, (seed >> 33) as usize % (last + 1));
    }
    blocks
}

fn report(what: &str, mut call: impl FnMut() -> Result<()>) -> Result<()> {
    let mut times = Vec::new();
    for _ in 0..51 {
        let start = Instant::now();
        call()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    println!("{what:<44}{:6.2} ms", times[times.len() / 2]);
    Ok(())
}

fn main() -> Result<()> {
    idle::load(&[]);
    let [end, _peer] = linked::ends([hccl::Device::new(0)?, hccl::Device::new(1)?], 1, BLOCKS)?;
    let link = &end.link;
    let cache = &end.cache;
    let region = link.remote_region("kv")?;
    let remote = link.remote_cache("kv")?;
    let from = shuffled(1);
    let to = shuffled(2);
    report("push, blocks in random order", || {
        link.push(cache, &from, &remote, &to)?.wait()
    })?;
    report("push, blocks that merge into one run", || {
        link.push(cache, &from, &remote, &from)?.wait()
    })?;
    report("put, extents in random order", || {
        let extents = from
            .iter()
            .zip(&to)
            .map(|(&from, &to)| Extent::new(from, to, 1));
        link.put(&end.memory, &region, extents)?.wait()
    })?;
    report("for scale: sorting as many integers", || {
        std::hint::black_box(to.clone()).sort_unstable();
        Ok(())
    })
}
