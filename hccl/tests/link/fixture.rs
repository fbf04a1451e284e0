//! Devices with a region, links between them, and a kernel that blocks a link's work.

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use hccl::{
    Device, Event, Result, Secret, SharedBuffer, Stream,
    link::{Extent, Link, LinkBuilder, Listener, Region},
    testing,
};

pub const TIMEOUT: Duration = Duration::from_secs(60);
/// What the mock leaves in the destination of a failed transfer.
pub const POISON: u8 = 0xff;

pub fn secret() -> Secret {
    Secret::new("known to both ends").unwrap()
}

/// Bytes that depend on `seed` and on their place, and are never [`POISON`].
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251)
        .map(|i| ((i * 7 + seed * 31) % 251) as u8)
        .collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub fn whole(len: usize) -> [Extent; 1] {
    [Extent::new(0, 0, len)]
}

/// A device with a region named "kv", which holds the pattern of the device's number.
pub struct End {
    pub stream: Stream,
    pub memory: SharedBuffer<u8>,
    pub region: Region,
}

impl End {
    pub fn new(device: usize, len: usize) -> Result<Self> {
        let stream = Device::new(device)?.new_stream()?;
        let memory = stream.device().alloc_aligned(len)?;
        let end = Self {
            region: Region::register("kv", &memory)?,
            stream,
            memory,
        };
        end.write(&pattern(device, len)).map(|()| end)
    }

    pub fn builder(&self) -> LinkBuilder {
        let builder = Link::builder(self.stream.device()).with_region(&self.region);
        builder.with_timeout(TIMEOUT).with_peer_timeout(TIMEOUT)
    }

    /// Overwrites its first bytes.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.stream
            .upload_into(bytes, &mut self.memory.slice_mut(..bytes.len())?)?;
        self.stream.synchronize()
    }

    pub fn read(&self) -> Vec<u8> {
        self.stream.download(&self.memory).unwrap()
    }
}

pub fn listen(builder: &LinkBuilder) -> Listener {
    builder.listen("127.0.0.1:0", &secret()).unwrap()
}

/// Runs `dial` on this thread, which keeps its injected faults, while `listener` accepts.
pub fn connect_to(
    listener: &Listener,
    dial: impl FnOnce() -> Result<Link>,
) -> Result<(Link, Link)> {
    thread::scope(|scope| {
        let accepting = scope.spawn(|| listener.accept(TIMEOUT));
        Ok((dial()?, accepting.join().unwrap()?))
    })
}

pub fn link(caller: &LinkBuilder, host: &LinkBuilder) -> Result<(Link, Link)> {
    let listener = listen(host);
    connect_to(&listener, || {
        caller.connect(listener.local_addr(), &secret())
    })
}

/// Devices 0 and 1, and the link at each.
pub fn pair(len: usize) -> Result<([End; 2], Link, Link)> {
    let ends = [End::new(0, len)?, End::new(1, len)?];
    let (near, far) = link(&ends[0].builder(), &ends[1].builder())?;
    Ok((ends, near, far))
}

/// Holds up a link's later work until it is dropped.
pub struct Gate {
    _opener: mpsc::Sender<()>,
    _stream: Stream,
}

pub fn gate(link: &Link) -> Result<Gate> {
    let (gate, event) = closed_gate(link.device())?;
    link.wait_event(&event).map(|()| gate)
}

/// A gate, and an event that completes when it is dropped.
pub fn closed_gate(device: Device) -> Result<(Gate, Event)> {
    let stream = device.new_stream()?;
    let (opener, opened) = mpsc::channel();
    testing::kernel(&stream, "gate", &[], move |_| {
        let _ = opened.recv_timeout(TIMEOUT);
        Ok(())
    })?;
    let event = stream.record()?;
    let gate = Gate {
        _opener: opener,
        _stream: stream,
    };
    Ok((gate, event))
}

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "the condition never held");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Asserts that the link still moves `peer`'s bytes to `end`.
#[track_caller]
pub fn assert_works(link: &Link, end: &End, peer: &End) {
    let len = end.memory.len();
    end.write(&vec![0; len]).unwrap();
    let remote = link.remote_region("kv").unwrap();
    let transfer = link.get(&mut end.memory.view_mut(), &remote, whole(len));
    transfer.unwrap().wait().unwrap();
    assert_eq!(end.read(), peer.read());
}
