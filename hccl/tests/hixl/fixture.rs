//! Memory with known contents, and our own two ends.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use hccl::{
    Device, Result, Secret, SharedBuffer, Stream,
    link::{Extent, Link, LinkBuilder, Region, hixl::Server},
};

pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const LEN: usize = 1000;
pub const WHOLE: [Extent; 1] = [Extent::new(0, 0, LEN)];

pub fn pattern(seed: usize) -> Vec<u8> {
    (0..LEN)
        .map(|i| ((i * 7 + seed * 31) % 251) as u8)
        .collect()
}

/// It starts with the pattern of its device's number.
pub struct Memory {
    pub stream: Stream,
    pub buffer: SharedBuffer<u8>,
}

impl Memory {
    pub fn new(device: usize) -> Self {
        let stream = Device::new(device).unwrap().new_stream().unwrap();
        let buffer = stream.device().alloc_aligned(LEN).unwrap();
        let this = Self { stream, buffer };
        this.write(&pattern(device));
        this
    }

    pub fn write(&self, bytes: &[u8]) {
        self.stream
            .upload_into(bytes, &mut self.buffer.view_mut())
            .unwrap();
        self.stream.synchronize().unwrap();
    }

    pub fn read(&self) -> Vec<u8> {
        self.stream.download(&self.buffer).unwrap()
    }

    pub fn region(&self) -> Region {
        Region::register("kv", &self.buffer).unwrap()
    }

    pub fn builder(&self) -> LinkBuilder {
        let builder = Link::builder(self.stream.device()).with_region(&self.region());
        builder.with_timeout(TIMEOUT).with_peer_timeout(TIMEOUT)
    }

    pub fn serve(&self) -> Server {
        serve(&self.builder())
    }

    pub fn connect(&self, address: SocketAddr) -> Result<Link> {
        self.builder().connect_hixl(address, &Secret::waived())
    }

    /// All of the server's first region.
    pub fn get(&self, link: &Link) -> Result<Vec<u8>> {
        self.write(&[0; LEN]);
        let remote = link.remote_regions().next().unwrap();
        link.get(&mut self.buffer.view_mut(), &remote, WHOLE)?
            .wait()?;
        Ok(self.read())
    }
}

pub fn serve(builder: &LinkBuilder) -> Server {
    builder
        .serve_hixl("127.0.0.1:0", &Secret::waived())
        .unwrap()
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}
