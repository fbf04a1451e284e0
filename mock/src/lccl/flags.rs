//! The numbers of calls, and the flags in which a kernel waits for its number.
//!
//! Each kernel has its flags where others put data, and none clears them. So data that equals a
//! later call's number ends that call's wait early. The mock keeps the start of each staging half
//! to find that, for the kernels of [`Layout`]. It forgets what any other kernel may have left.

use std::{
    ops::Range,
    slice,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::{
    Joined, LcclCommunicator,
    calls::{Form, Request},
    flag, hazards,
    object::COUNTERS_OFFSET,
};
use crate::{
    engine::Prologue,
    error::{Fail, Result},
    memory::Span,
};

/// The bytes of each half that the mock keeps.
const KEPT_BYTES: usize = 4096;
/// Flags are this many bytes apart.
const FLAG_STEP: usize = 32;
/// The flags that every ring reduce-scatter waits for.
const RING_FLAGS: [Range<usize>; 2] = [12..24, 60..72];
const RING_CORES: u32 = 36;

/// A rank's staging buffer. Calls alternate between its halves.
pub(super) struct Staging {
    /// The start of each.
    halves: [[u8; KEPT_BYTES]; 2],
    /// Which of them the last kernel used.
    last_half: Option<usize>,
}

impl Staging {
    pub(super) fn new() -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            halves: [[0; KEPT_BYTES]; 2],
            last_half: None,
        }))
    }
}

/// How a kernel uses its own rank's half. Offsets are in bytes.
#[derive(Clone, Copy)]
enum Layout {
    /// Flags up to `flags_end`, and the rank's input at `input`.
    Input {
        flags_end: usize,
        input: usize,
    },
    /// The small all-reduce: flags and partial results up to `data_end`, and then a gap and one
    /// more flag for each core.
    TwoShot {
        data_end: usize,
        cores: usize,
    },
    /// The reduce-scatter of 4 or 8 Atlas A3 ranks. The number is in the upper half of its flags.
    Ring,
    Unknown,
}

impl Layout {
    fn of(communicator: &LcclCommunicator, request: &Request, bytes: usize, cores: u32) -> Self {
        let rank = communicator.rank() as usize;
        let size = communicator.size();
        let flags_end = 2 * FLAG_STEP * cores as usize;
        let is_fixed_order = communicator.has(flag::DETERMINISTIC);
        match request.form {
            Form::ReduceScatter(_) if cores == RING_CORES => Self::Ring,
            _ if cores != size || size > 8 || communicator.has(flag::PCIE) => Self::Unknown,
            Form::AllGather => Self::Input {
                flags_end,
                input: flags_end + rank * bytes,
            },
            Form::Broadcast(root) if root as usize == rank => Self::Input {
                flags_end,
                input: flags_end,
            },
            Form::AllReduce { .. } if !is_fixed_order && !request.is_quantized() => Self::TwoShot {
                data_end: flags_end + bytes,
                cores: cores as usize,
            },
            _ => Self::Unknown,
        }
    }

    /// Leaves in `half` what the kernel leaves. Returns whether it has found a flag set already.
    fn run(self, half: &mut [u8], number: i64, send: &[u8]) -> bool {
        match self {
            Self::Input { flags_end, input } => {
                half[..flags_end].fill(0);
                let place = half.get_mut(input..).unwrap_or_default();
                let bytes = place.len().min(send.len());
                place[..bytes].copy_from_slice(&send[..bytes]);
                false
            }
            Self::TwoShot { data_end, cores } => {
                half[..data_end.min(KEPT_BYTES)].fill(0);
                let flags = (1..=cores).map(|core| data_end + core * FLAG_STEP);
                set_flags(half, flags, &number.to_le_bytes())
            }
            Self::Ring => {
                let flags = RING_FLAGS.into_iter().flatten();
                let upper_halves = flags.map(|index| index * FLAG_STEP + 4);
                set_flags(half, upper_halves, &(number as i32).to_le_bytes())
            }
            Self::Unknown => {
                half.fill(0);
                false
            }
        }
    }
}

/// Writes `value` at each offset that is kept. Returns whether one of them held it already.
fn set_flags(half: &mut [u8], offsets: impl Iterator<Item = usize>, value: &[u8]) -> bool {
    let mut was_set = false;
    for offset in offsets {
        if let Some(place) = half.get_mut(offset..offset + value.len()) {
            was_set |= place == value;
            place.copy_from_slice(value);
        }
    }
    was_set
}

/// Where a kernel gets its number.
#[derive(Clone, Copy)]
pub(super) enum Number {
    /// From the host, when it is launched.
    Given(i64),
    /// It adds 1 to this `i32` when it runs.
    Counted(Span),
}

impl Number {
    /// Numbers the next call. LCCL counts a call even if it then refuses to launch it.
    #[inline]
    pub(super) fn next(communicator: &LcclCommunicator, joined: &Joined) -> Result<Self> {
        let given = communicator.object.counter.fetch_add(1, Relaxed);
        if !communicator.auto_magic || joined.memory[1] == 0 {
            return Ok(Self::Given(given));
        }
        let offset = COUNTERS_OFFSET + 4 * (communicator.size() as usize - 1);
        let address = std::ptr::without_provenance(joined.memory[1] + offset);
        Span::on_device(address, 4, joined.comm.options.device).map(Self::Counted)
    }
}

/// What a kernel does with its number and its flags.
pub(super) struct FlagCheck {
    staging: Arc<Mutex<Staging>>,
    has_peers: bool,
    layout: Layout,
    number: Number,
    name: hazards::CallName,
}

impl FlagCheck {
    #[inline]
    pub(super) fn new(
        communicator: &LcclCommunicator,
        joined: &Joined,
        request: &Request,
        bytes: usize,
        cores: u32,
        number: Number,
    ) -> Arc<Self> {
        Arc::new(Self {
            staging: joined.staging.clone(),
            has_peers: communicator.size() > 1,
            layout: Layout::of(communicator, request, bytes, cores),
            number,
            name: hazards::CallName::of(joined, request),
        })
    }

    fn check(&self, send: &Span) -> Result {
        let number = match self.number {
            Number::Given(number) => number,
            Number::Counted(counter) => {
                counter.check_live()?;
                let counter = counter.host.cast::<i32>();
                // SAFETY: the span is live, and a communicator runs one call at a time.
                unsafe {
                    counter.write_unaligned(counter.read_unaligned().wrapping_add(1));
                    counter.read_unaligned().into()
                }
            }
        };
        if number < 0 {
            return Err(Fail::invalid(
                "its call counter has overflowed, so the kernel uses memory outside its buffer",
            ));
        }
        let send = match send.bytes {
            0 => &[],
            // SAFETY: the span is live, and the stream's earlier work has finished.
            bytes => unsafe { slice::from_raw_parts(send.host, bytes.min(KEPT_BYTES)) },
        };
        let half = number as usize % 2;
        let mut staging = self.staging.lock();
        if staging.last_half.replace(half) == Some(half) && self.has_peers {
            return Err(Fail::invalid(
                "a refused call has used up a number, so the kernel overwrites the half of the \
                 staging buffer that peers may still read",
            ));
        }
        if self.layout.run(&mut staging.halves[half], number, send) {
            return Err(Fail::invalid(format!(
                "it is call {number}, and takes that value for a flag where an earlier call left \
                 it as data, so it does not wait for its peers"
            )));
        }
        Ok(())
    }
}

impl Prologue for FlagCheck {
    #[inline]
    fn run(&self, send: &Span) -> Result {
        self.check(send).map_err(|hazard| self.name.report(&hazard))
    }
}
