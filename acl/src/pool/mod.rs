//! The caching pool behind [`Stream::alloc`]. `docs/streams.md` has its invariants.

mod arena;
mod blocks;
mod graphs;
mod order;
mod piece;
mod timeline;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use arena::Arena;
pub(crate) use graphs::CaptureMemory;
pub use graphs::GraphPool;
use graphs::GraphPools;
pub(crate) use piece::Piece;
pub(crate) use timeline::{Timeline, TimelineGuard};

use crate::{
    DataType, Device, DeviceBuffer, Dyn, Element, Error, ErrorKind, Result, Stream,
    internal::prelude::*, memory::OwnedSpan,
};

/// The memory that a device's streams share.
#[derive(Default)]
pub(crate) struct DevicePool {
    arena: Arc<Arena>,
    graph_pools: GraphPools,
    /// The bytes of all the device's graph pools.
    in_graphs: AtomicUsize,
}

/// The state of a device's pool. Sizes are in bytes, with each buffer's rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// What the pool has taken from the device. All that is neither in use nor held is cached.
    pub reserved: usize,
    /// The buffers that the program has.
    pub in_use: usize,
    /// Dropped buffers that a graph, or another stream than their own, may still use.
    pub held: usize,
    /// The most that has ever been reserved.
    pub peak_reserved: usize,
    /// The most that has ever been in use.
    pub peak_in_use: usize,
    /// How often the pool has taken memory from the device. It stays the same in a warm loop.
    pub vendor_allocations: u64,
    /// What captures have taken from the device. The other fields do not count it.
    pub in_graphs: usize,
}

impl Stream {
    /// Takes `len` elements, whose values are unspecified, from the device's pool.
    ///
    /// Once the buffer is dropped, this stream can have its memory again at once, and other streams
    /// when its work has run. Any stream may use the buffer. One that is not yet ordered behind
    /// the memory's earlier work first waits for this stream, so allocate where the first use is.
    ///
    /// During a capture the memory comes from the graph's own pool. The buffer starts on a
    /// multiple of 64 bytes, and has the spare bytes that operators need behind it. It cannot be
    /// registered for one-sided transfer.
    ///
    /// ```
    /// # let stream = acl::Device::new(0)?.new_stream()?;
    /// for _layer in 0..400 {
    ///     let mut workspace = stream.alloc::<u8>(4096)?;
    ///     stream.fill_bytes(&mut workspace, 0)?;
    /// }
    /// assert_eq!(stream.device().pool_stats().vendor_allocations, 1);
    /// # Ok::<(), acl::Error>(())
    /// ```
    ///
    /// # Errors
    /// - `OutOfMemory`: there is no room even with the cache freed, and after up to 5 seconds of
    ///   waiting for work that holds dropped buffers.
    /// - `InvalidInput`: `len` elements exceed any memory.
    /// - The stream's failure, if it has failed.
    #[doc(alias = "aclrtMemPoolMallocAsync", alias = "cudaMallocAsync")]
    pub fn alloc<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.alloc_span(T::DATA_TYPE, len).map(DeviceBuffer::of)
    }

    /// Like [`alloc`](Self::alloc), of a type that is chosen at run time.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    pub fn alloc_dyn(&self, data_type: DataType, len: usize) -> Result<DeviceBuffer<Dyn>> {
        self.alloc_span(data_type, len).map(DeviceBuffer::of)
    }

    fn alloc_span(&self, data_type: DataType, len: usize) -> Result<OwnedSpan> {
        let device = self.device();
        let allocate = |bytes| {
            self.core.check()?;
            match self.current_capture()? {
                None => {
                    let arena = &device.0.pool.arena;
                    arena.allocate(device, &self.core.timeline, bytes, |_| None)
                }
                Some(capture) => {
                    let memory = device.capture_memory(capture);
                    memory.allocate(&self.core, capture, bytes)
                }
            }
        };
        OwnedSpan::allocate_with(data_type, len, allocate).map_err(|error| device.tag_error(error))
    }
}

impl Device {
    /// The state of the pool behind [`Stream::alloc`].
    pub fn pool_stats(self) -> PoolStats {
        let pool = &self.0.pool;
        PoolStats {
            in_graphs: pool.in_graphs.load(Relaxed),
            ..pool.arena.stats()
        }
    }

    /// Frees the pool's cached memory, for another library or process, and gives its size in bytes.
    ///
    /// It waits for nothing, so synchronize first to include what queued work has used. Memory is
    /// freed in the segments that the pool took it in, and one buffer keeps its whole segment.
    #[doc(alias = "empty_cache")]
    pub fn trim_pool(self) -> usize {
        let pool = &self.0.pool;
        pool.arena.trim() + pool.graph_pools.trim()
    }
}

/// Adds to the error of an allocation of `bytes`.
#[cold]
pub(crate) fn explain_shortage(device: Device, bytes: usize, error: Error) -> Error {
    let error = error.with_hint(format!("{bytes} bytes were asked for"));
    let stats = device.pool_stats();
    if error.kind() != ErrorKind::OutOfMemory || stats.reserved + stats.in_graphs == 0 {
        return error;
    }
    error.with_hint(format!(
        "the pool has {} bytes, of which {} are in buffers, and graphs have {}",
        stats.reserved, stats.in_use, stats.in_graphs
    ))
}
