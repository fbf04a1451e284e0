//! Fills.
//!
//! `aclrtMemsetAsync` takes 64 MiB of host memory at each call. So a fill copies a seed, pinned
//! memory that holds the value, and copies on the device then double what is filled.

use std::sync::Arc;

use cann_sys::aclrtMemcpyKind as Direction;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{
    AnyViewMut, AsViewMut, DataType, Device, DeviceBuffer, Dyn, Element, Operand, PinnedBuffer,
    Result, Stream,
};

/// A multiple of every element's size.
const SEED_BYTES: usize = 64 << 10;
/// Once a device has this many seeds, it keeps only new ones of a single byte.
const MANY_SEEDS: usize = 32;

/// A device's seeds, by the bytes that they repeat. They are never changed or freed, so any stream
/// or graph, in any context, can read them at any time.
#[derive(Default)]
pub(crate) struct Seeds(Mutex<FxHashMap<Box<[u8]>, Seed>>);

type Seed = Arc<PinnedBuffer<u8>>;

impl Device {
    /// The lasting seed of `pattern`, unless there is no room for another.
    fn lasting_seed(self, pattern: &[u8]) -> Result<Option<Seed>> {
        let seeds = self.0.seeds.0.lock();
        if let Some(seed) = seeds.get(pattern) {
            return Ok(Some(seed.clone()));
        }
        if pattern.len() > 1 && seeds.len() >= MANY_SEEDS {
            return Ok(None);
        }
        drop(seeds);
        let seed = Arc::new(self.new_seed(pattern, SEED_BYTES)?);
        let mut seeds = self.0.seeds.0.lock();
        let kept = seeds.entry(pattern.into()).or_insert_with(|| seed.clone());
        Ok(Some(kept.clone()))
    }

    fn new_seed(self, pattern: &[u8], bytes: usize) -> Result<PinnedBuffer<u8>> {
        let mut seed = self.alloc_pinned(bytes)?;
        let repeated = pattern.repeat(bytes / pattern.len());
        seed.as_mut_slice()?.copy_from_slice(&repeated);
        Ok(seed)
    }
}

impl Stream {
    /// Queues setting every element of device memory to `value`.
    ///
    /// The first fill with a value pins 64 KiB of host memory, which the device keeps for later
    /// ones. Past 32 values, a new one whose bytes differ takes such an allocation at each call.
    #[doc(alias = "aclrtMemsetAsync")]
    pub fn fill<T: Element>(
        &self,
        destination: &mut (impl AsViewMut<T> + ?Sized),
        value: T,
    ) -> Result<()> {
        let bytes = bytemuck::bytes_of(&value);
        if bytes.iter().all(|&byte| byte == bytes[0]) {
            return self.fill_bytes(destination, bytes[0]);
        }
        self.fill_with(destination, bytes)
    }

    /// Queues setting every byte of device memory to `byte`.
    pub fn fill_bytes(&self, destination: &mut (impl AnyViewMut + ?Sized), byte: u8) -> Result<()> {
        self.fill_with(destination, &[byte])
    }

    /// `pattern` is one byte, or one element of `destination`.
    fn fill_with(
        &self,
        destination: &mut (impl AnyViewMut + ?Sized),
        pattern: &[u8],
    ) -> Result<()> {
        let span = destination.span();
        span.require_device("the destination")?;
        let to = span.as_ptr();
        let bytes = span.byte_len();
        let mut filled = bytes.min(SEED_BYTES);
        let passing_seed;
        let mut operands = SmallVec::<[_; 2]>::new();
        operands.push(Operand::output(destination));
        let from = match self.device().lasting_seed(pattern)? {
            Some(seed) => seed.as_raw(),
            None => {
                passing_seed = self.device().new_seed(pattern, filled)?;
                operands.push(Operand::input(&passing_seed));
                passing_seed.as_raw()
            }
        };
        self.enqueue_own(&operands, |_| {
            // SAFETY: both hold `filled` bytes. The stream keeps what the device does not.
            unsafe { self.queue_copy(to, from, filled, Direction::ACL_MEMCPY_HOST_TO_DEVICE) }?;
            while filled < bytes {
                let count = filled.min(bytes - filled);
                let rest = to.wrapping_byte_add(filled);
                // SAFETY: both ranges lie in the destination, on either side of `filled`.
                unsafe {
                    self.queue_copy(rest, to, count, Direction::ACL_MEMCPY_DEVICE_TO_DEVICE)
                }?;
                filled += count;
            }
            Ok(())
        })
    }

    /// Allocates `len` elements, and queues setting them to zero.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.zeros_dyn(T::DATA_TYPE, len)?.into_typed()
    }

    /// Like [`zeros`](Self::zeros), of a type that is chosen at run time.
    pub fn zeros_dyn(&self, data_type: DataType, len: usize) -> Result<DeviceBuffer<Dyn>> {
        let mut buffer = self.device().alloc_dyn(data_type, len)?;
        self.fill_bytes(&mut buffer, 0)?;
        Ok(buffer)
    }
}
