//! One-sided transfer, between ranks 0 and 1.

use hccl::{
    Comm, Result, Stream,
    link::{Link, PagedCache, Region},
};

use super::{
    Case,
    case::{PART, data, input_at, need_peer},
    expect,
};
use crate::pair_link;

pub const CASES: &[Case] = &[Case::on_ranks("one-sided/push-and-pull", push_and_pull)];

/// Rank 0 pushes its block 0 to the peer's block 2, and pulls the peer's block 0 to its block 1.
fn push_and_pull(comm: &Comm, stream: &Stream) -> Result<()> {
    need_peer(comm.size())?;
    let rank = comm.rank();
    let memory = comm.device().alloc_aligned::<f32>(3 * PART)?;
    // On every rank, so that all of them learn if it is unsupported.
    let _region = Region::register("selftest", &memory)?;
    if rank > 1 {
        return Ok(());
    }
    stream.upload_into(&data(rank, 3 * PART), &mut memory.view_mut())?;
    stream.synchronize()?;
    let cache = PagedCache::new("cache", [[memory.view()]], PART)?;
    let link = pair_link::link(comm, &Link::builder(comm.device()).with_cache(&cache))?;
    if rank == 0 {
        let remote = link.remote_cache("cache")?;
        let pushed = link.push(&cache, &[0], &remote, &[2])?;
        let pulled = link.pull(&cache, &[1], &remote, &[0])?;
        pushed.wait().and(pulled.wait())?;
        link.notify(b"landed")?;
    } else {
        let notification = link.notification(stream.timeout())?;
        expect("the notification", &notification, *b"landed")?;
    }
    let blocks = [[(0, 0), (1, 0), (0, 2)], [(1, 0), (1, 1), (0, 0)]][rank];
    let block = |(owner, block)| (0..PART).map(move |index| input_at(owner, block * PART + index));
    let got = stream.download(&memory)?;
    expect("the cache", &got, blocks.into_iter().flat_map(block))?;
    link.close()
}
