//! Two linked ends over the library that does nothing.

use std::{thread, time::Duration};

use hccl::{
    Device, Result, Secret, SharedBuffer,
    link::{Link, PagedCache, Region},
};

pub struct End {
    pub link: Link,
    pub memory: SharedBuffer<u8>,
    pub cache: PagedCache,
}

/// Each has a region and a cache named "kv", of `layers` with one tensor of `blocks` bytes.
pub fn ends(devices: [Device; 2], layers: usize, blocks: usize) -> Result<[End; 2]> {
    let side = |device: Device| -> Result<_> {
        let memory = device.alloc_aligned::<u8>(layers * blocks)?;
        let _region = Region::register("kv", &memory)?;
        let cache = PagedCache::new("kv", memory.view().chunks(blocks)?.map(|t| [t]), 1)?;
        let builder = Link::builder(memory.device()).with_cache(&cache);
        Ok((builder, move |link| End {
            link,
            memory,
            cache,
        }))
    };
    let (caller, near) = side(devices[0])?;
    let (host, far) = side(devices[1])?;
    let listener = host.listen("127.0.0.1:0", &Secret::waived())?;
    let address = listener.local_addr();
    let accepting = thread::spawn(move || listener.accept(Duration::from_secs(60)));
    let link = caller.connect(address, &Secret::waived())?;
    Ok([near(link), far(accepting.join().unwrap()?)])
}
