//! One-sided transfer, between device 0 in this process and device 1 in another.

use std::net::{Ipv4Addr, SocketAddr};

use hccl::{
    Device, Result, Secret, SharedBuffer, Stream,
    link::{Link, LinkBuilder, PagedCache, Region},
};

use super::{
    Case,
    case::{PART, data, input_at, need_peer},
    expect,
    peer::{PeerRole, random_secret, with_peer},
};

pub const CASES: &[Case] = &[Case::once("one-sided/push-and-pull", push_and_pull)];

/// A device with a cache of three blocks, which holds that device's input.
struct End {
    stream: Stream,
    memory: SharedBuffer<f32>,
    cache: PagedCache,
}

impl End {
    fn new(index: usize) -> Result<Self> {
        let device = Device::new(index)?;
        let stream = device.new_stream()?;
        let memory = device.alloc_aligned::<f32>(3 * PART)?;
        let _region = Region::register("selftest", &memory)?;
        stream.upload_into(&data(index, 3 * PART), &mut memory.view_mut())?;
        stream.synchronize()?;
        let cache = PagedCache::new("cache", [[memory.view()]], PART)?;
        Ok(Self {
            stream,
            memory,
            cache,
        })
    }

    fn builder(&self) -> LinkBuilder {
        Link::builder(self.stream.device()).with_cache(&self.cache)
    }

    /// Each of `blocks` is the device whose input it must hold, and the block of that input.
    fn expect_blocks(&self, blocks: [(usize, usize); 3]) -> Result<()> {
        let block = |(owner, block)| (0..PART).map(move |at| input_at(owner, block * PART + at));
        let got = self.stream.download(&self.memory)?;
        expect("the cache", &got, blocks.into_iter().flat_map(block))
    }
}

/// Pushes block 0 to the peer's block 2, and pulls the peer's block 0 to block 1.
fn push_and_pull(devices: usize) -> Result<()> {
    need_peer(devices)?;
    let end = End::new(0)?;
    let secret = random_secret()?;
    let listener = end
        .builder()
        .listen((Ipv4Addr::LOCALHOST, 0), &Secret::new(&secret)?)?;
    with_peer(PeerRole::OneSided, listener.local_addr(), &secret, || {
        let link = listener.accept(end.stream.timeout())?;
        let remote = link.remote_cache("cache")?;
        let pushed = link.push(&end.cache, &[0], &remote, &[2])?;
        let pulled = link.pull(&end.cache, &[1], &remote, &[0])?;
        pushed.wait().and(pulled.wait())?;
        link.notify(b"landed")?;
        end.expect_blocks([(0, 0), (1, 0), (0, 2)])?;
        link.close()
    })
}

/// The other half of [`push_and_pull`].
pub fn peer(address: SocketAddr, secret: &Secret) -> Result<()> {
    let end = End::new(1)?;
    let link = end.builder().connect(address, secret)?;
    let notification = link.notification(end.stream.timeout())?;
    expect("the notification", &notification, *b"landed")?;
    end.expect_blocks([(1, 0), (1, 1), (0, 0)])?;
    link.close()
}
