//! How one rank runs a collective. It is worked out once, and serves every repeat of the call.
//!
//! A small input is copied into the rank's slot in shared memory, and each rank then computes its
//! own result, so one exchange is enough. Larger inputs stay in the ranks' buffers (see `pieces`).
//!
//! A peer that reads a cache line takes it from this CPU. So a rank copies its own part of the
//! result first, while it would wait for its peers anyway, and does not read its own slot.

use std::{ops::Deref, sync::Arc};

use super::{
    Collective, Comm, Kind, Route, Scaling,
    connect::Connection,
    copy::{StoreMode, prefetch_to_write},
    pieces,
    region::{SLOT_BYTES, Slots},
};
use crate::{
    error::Result,
    reduce::{self, Combine},
};

/// The most of a slot that is fetched ahead. More would crowd out the CPU's other misses.
const PREFETCHED_BYTES: usize = 2048;

pub(crate) struct Plan {
    collective: Collective,
    /// The call, as the ranks post and compare it.
    pub(super) packed: [u64; 2],
    pub(super) connection: Connection,
    pub(super) fits_slot: bool,
    /// The bytes of the call's count.
    part_bytes: usize,
    /// Where this rank's part starts in each rank's input.
    part_start: usize,
    combine: Option<Combine>,
    /// Whether a reduction would overwrite this rank's input before it has read it.
    overwrites_input: bool,
    /// Where this rank's own part starts in its output, if it only copies it there.
    own_start: Option<usize>,
    pub(super) stores: StoreMode,
    prefetched_bytes: usize,
}

impl Plan {
    pub(crate) fn new(comm: &Comm, collective: Collective) -> Arc<Self> {
        let Collective {
            call, send, recv, ..
        } = &collective;
        let part_bytes = call.bytes();
        let own_start = comm.rank as usize * part_bytes;
        let part_start = match call.kind {
            Kind::ReduceScatter | Kind::Scatter | Kind::AlltoAll => own_start,
            _ => 0,
        };
        let is_gather = matches!(call.kind, Kind::AllGather | Kind::AlltoAll);
        let (sent, received) = call.extents(call.root, comm.size);
        let fits_slot = collective.routes.is_none()
            && !matches!(call.kind, Kind::AllReduceQuantized | Kind::AlltoAllStrided)
            && sent <= SLOT_BYTES;
        // The first step of a reduction may write over either of its two inputs.
        let is_harmless = match (send.offset + part_start as u64).abs_diff(recv.offset) {
            0 => comm.rank < 2,
            distance => distance >= part_bytes as u64,
        };
        let gains_by_prefetch = fits_slot
            && comm.size == 2
            && comm.ranks_per_cpu == 1
            && send.bytes <= PREFETCHED_BYTES;
        Arc::new(Self {
            packed: call.pack(),
            connection: Connection::of_collective(call, comm.size),
            fits_slot,
            part_bytes,
            part_start,
            combine: (call.kind.reduces())
                .then(|| reduce::kernel(call.data_type, call.op))
                .flatten(),
            overwrites_input: !is_harmless,
            own_start: is_gather.then_some(own_start),
            stores: StoreMode::for_total((sent + received) * comm.size as usize),
            prefetched_bytes: if gains_by_prefetch { send.bytes } else { 0 },
            collective,
        })
    }

    /// The kernel of a reduction.
    #[inline]
    pub(super) fn combine(&self) -> Result<Combine> {
        self.combine.ok_or_else(|| pieces::no_kernel(&self.call))
    }

    /// Takes the rank's next slot out of the peer's cache while the call is still being queued.
    #[inline]
    pub(super) fn prefetch_slot(&self, comm: &Comm) {
        if self.prefetched_bytes > 0 {
            let slots = comm.region.slots(comm.next_collective());
            prefetch_to_write(slots.payload(comm.rank), self.prefetched_bytes);
        }
    }

    /// Writes what the peers need besides the call.
    ///
    /// # Safety
    /// `payload` must be that of a slot that no rank is reading.
    #[inline]
    pub(super) unsafe fn write_payload(&self, payload: *mut u8) {
        // SAFETY: a slot's payload holds SLOT_BYTES, and a route per rank.
        unsafe {
            if self.fits_slot {
                payload.copy_from_nonoverlapping(self.send.host, self.send.bytes);
            } else if let Some(routes) = &self.routes {
                payload
                    .cast::<Route>()
                    .copy_from(routes.as_ptr(), routes.len());
            } else if self.call.kind == Kind::AllReduceQuantized {
                let digest = self.scaling.as_deref().map_or(0, Scaling::digest);
                payload.cast::<u64>().write_unaligned(digest);
            }
        }
    }

    /// In an all-gather or an all-to-all, copies the part that stays on this rank.
    #[inline]
    pub(super) fn copy_own_part(&self) {
        if let Some(own_start) = self.own_start {
            // SAFETY: by the call's extents, both buffers hold the part.
            unsafe {
                let from = self.send.host.add(self.part_start);
                let to = self.recv.host.add(own_start);
                self.stores.copy(from, to, self.part_bytes);
            }
        }
    }

    /// Computes the rest of this rank's result.
    ///
    /// # Safety
    /// The call must fit a slot, and every rank must have posted it in `slots`.
    #[inline]
    pub(super) unsafe fn read_slots(&self, comm: &Comm, slots: Slots<'_>) -> Result {
        let call = &self.call;
        let output = self.recv.host;
        let bytes = self.part_bytes;
        if self.recv.bytes == 0 {
            return Ok(());
        }
        let input = |rank| {
            let whole = if rank == comm.rank && !self.overwrites_input {
                self.send.host
            } else {
                slots.payload(rank)
            };
            whole.wrapping_add(self.part_start)
        };
        // SAFETY: the slots hold the call's inputs, and `recv` its output.
        unsafe {
            if call.kind.reduces() && comm.size > 1 {
                let combine = self.combine()?;
                let mut so_far = input(0);
                for rank in 1..comm.size {
                    combine(output, so_far, input(rank), call.count as usize);
                    so_far = output;
                }
            } else if self.own_start.is_none() {
                output.copy_from(input(call.root), bytes);
            } else {
                for rank in (0..comm.size).filter(|&rank| rank != comm.rank) {
                    let part = output.add(rank as usize * bytes);
                    part.copy_from_nonoverlapping(input(rank), bytes);
                }
            }
        }
        Ok(())
    }
}

impl Deref for Plan {
    type Target = Collective;

    #[inline]
    fn deref(&self) -> &Collective {
        &self.collective
    }
}
