//! The numbers of calls, and the flags in which a kernel waits for its number.
//!
//! Each kernel has its flags where others put data, and none clears them. So data that equals a
//! later call's number ends that call's wait early. The mock keeps the start of each staging half
//! to find that. They are in the buffer itself, where a caller may overwrite them.

use std::{ptr, slice, sync::Arc};

use parking_lot::Mutex;

use super::{
    hazards::CallName,
    kernels::{FLAG_STEP, Flags, Layout},
    object::COUNTERS_OFFSET,
};
use crate::{
    engine::{Call, KernelHooks},
    error::{Fail, Result},
    memory::Span,
};

/// The bytes of each half that the mock keeps. Every kernel has flags there.
const KEPT_BYTES: usize = 4096;
/// Calls alternate between two halves of this size.
const HALF_BYTES: usize = 102 << 20;

/// A rank's staging buffer, and what its kernels know of the communicator.
pub(super) struct Staging {
    rank: usize,
    size: usize,
    /// The communicator's `extraFlag`.
    flags: u32,
    /// With `isEnableAutoMagicNum`, the `i32` to which each kernel adds 1 to get its number.
    counter: Option<Span>,
    buffer: Span,
    /// The half that the last kernel used.
    last_half: Mutex<Option<usize>>,
}

impl Staging {
    /// `arguments` is the start of `CommArgs`.
    pub(super) fn new(arguments: [u32; 5], buffer: Span, counter: Option<Span>) -> Arc<Self> {
        let [rank, _, size, _, flags] = arguments;
        Arc::new(Self {
            rank: rank as usize,
            size: size as usize,
            flags,
            counter,
            buffer,
            last_half: Mutex::new(None),
        })
    }

    /// The new staging buffer at `address`, with zeros in what the mock keeps.
    pub(super) fn buffer(address: usize, device: u32) -> Result<Span> {
        let buffer = Span::on_device(ptr::without_provenance(address), 2 * HALF_BYTES, device)?;
        for half in 0..2 {
            // SAFETY: the span is mapped, and holds both halves.
            unsafe {
                buffer
                    .host
                    .add(half * HALF_BYTES)
                    .write_bytes(0, KEPT_BYTES)
            };
        }
        Ok(buffer)
    }

    /// Calls `work` on what the mock keeps of `half`.
    #[inline]
    fn with_half<R>(&self, half: usize, work: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        self.buffer.check_live()?;
        // SAFETY: the span is live and holds both halves, and a communicator runs one call at a time.
        Ok(work(unsafe {
            slice::from_raw_parts_mut(self.buffer.host.add(half * HALF_BYTES), KEPT_BYTES)
        }))
    }

    /// The counter of a group of `size` in the `CommArgs` at `arguments`, if there are any.
    pub(super) fn counter(arguments: usize, size: u32, device: u32) -> Option<Span> {
        let offset = COUNTERS_OFFSET + 4 * (size as usize - 1);
        Span::on_device(ptr::without_provenance(arguments + offset), 4, device).ok()
    }

    fn layout<'a>(&self, call: &'a Call, cores: u32) -> Layout<'a> {
        Layout::new(call, self.rank, self.size, cores as usize, self.flags)
    }

    fn number(&self, given: i64) -> Result<i64> {
        let Some(counter) = &self.counter else {
            return Ok(given);
        };
        counter.check_live()?;
        let counter = counter.host.cast::<i32>();
        // SAFETY: the span is live, and a communicator runs one call at a time.
        unsafe {
            counter.write_unaligned(counter.read_unaligned().wrapping_add(1));
            Ok(counter.read_unaligned().into())
        }
    }

    fn run(&self, layout: &Layout<'_>, given: i64, send: &[u8]) -> Result<i64> {
        let number = self.number(given)?;
        if number < 0 {
            return Err(Fail::invalid(
                "its call counter has overflowed, so the kernel uses memory outside its buffer",
            ));
        }
        let half = number as usize % 2;
        if self.last_half.lock().replace(half) == Some(half) && self.size > 1 {
            return Err(Fail::invalid(
                "a refused call has used up a number, so the kernel overwrites the half of the \
                 staging buffer that peers may still read",
            ));
        }
        let was_set = self.with_half(half, |half| {
            let was_set = layout.flags().map(|flags| set(half, &flags, number));
            layout.store_input(half, send);
            was_set
        })?;
        if was_set.contains(&true) {
            return Err(Fail::invalid(format!(
                "it is call {number}, and takes that value for a flag where an earlier call left \
                 it, so it does not wait for its peers"
            )));
        }
        Ok(number)
    }
}

impl KernelHooks for Staging {
    #[inline]
    fn start(&self, call: &Call, cores: u32, number: i64, send: &Span) -> Result<i64> {
        // SAFETY: the span is live, and the stream's earlier work has finished.
        let send = unsafe { bytes_of(send) };
        self.run(&self.layout(call, cores), number, send)
            .map_err(|hazard| CallName::of_call(self.rank, self.size, call).report(&hazard))
    }

    #[inline]
    fn finish(&self, call: &Call, cores: u32, recv: &Span) {
        if let Some(half) = *self.last_half.lock() {
            // SAFETY: the span is live, and all ranks have finished writing it.
            let recv = unsafe { bytes_of(recv) };
            // Nobody reads the buffer of a communicator that has been destroyed.
            let _ = self.with_half(half, |half| {
                self.layout(call, cores).store_result(half, recv)
            });
        }
    }
}

/// # Safety
/// The span must be mapped, and nobody may be writing it.
unsafe fn bytes_of(span: &Span) -> &[u8] {
    match span.bytes {
        0 => &[],
        // SAFETY: the caller vouches for the span.
        bytes => unsafe { slice::from_raw_parts(span.host, bytes) },
    }
}

/// Sets those of `flags` that are kept. Returns whether one of them looked set already.
#[inline]
fn set(half: &mut [u8], flags: &Flags, number: i64) -> bool {
    let (mask, value) = flags.encoding.mask_and_value(number);
    let kept = half.get_mut(flags.offset..).unwrap_or_default();
    let slots = kept.chunks_mut(FLAG_STEP).take(flags.count);
    let mut was_set = false;
    for flag in slots.filter_map(<[u8]>::first_chunk_mut) {
        was_set |= i64::from_le_bytes(*flag) & mask == value;
        *flag = value.to_le_bytes();
    }
    was_set
}
