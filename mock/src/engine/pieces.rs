//! A collective's work on the ranks' own buffers, cut into one piece per rank.
//!
//! With a CPU each, every rank does its own piece. When ranks outnumber CPUs, whoever is running
//! takes all the pieces that are left, so that nobody waits for a rank to be scheduled. It starts
//! with those of the ranks that last ran on its CPU, whose buffers that CPU's cache holds.
//! `ranks_per_cpu` comes from the group's header, so all ranks make the same choice.
//!
//! A piece may touch any rank's buffers, so a rank's collective succeeds only once every piece is
//! done. If the group fails first, `Comm::quiesce` protects the buffers instead.
//!
//! No two pieces write the same bytes. In an all-reduce, a reduce or a broadcast, piece `i` is
//! slice `i` of the buffers. In the other collectives it is the output of rank `i`, but for what
//! [`Plan::copy_own_part`] has written.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use cann_sys::ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
use smallvec::SmallVec;

use super::{
    Call, Comm, Kind, Part, Plan, Route,
    region::{MAX_RANKS, Slots},
    scaling,
    steps::mismatch,
};
use crate::error::{Fail, Result};

type Addresses = SmallVec<[*mut u8; 16]>;

#[cold]
pub(super) fn no_kernel(call: &Call) -> Fail {
    Fail::new(
        ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
        format!("the mock cannot run {call}"),
    )
}

#[inline]
pub(super) fn is_done(slots: Slots<'_>, piece: u32) -> bool {
    slots.post(piece).done.load(Acquire) >= slots.number
}

/// A collective that every rank has posted, with all their buffers mapped.
pub(super) struct Pieces<'a> {
    comm: &'a Comm,
    plan: &'a Plan,
    call: &'a Call,
    slots: Slots<'a>,
    sends: &'a [*mut u8],
    recvs: &'a [*mut u8],
}

impl Pieces<'_> {
    /// Does this rank's share. If a rank's heap cannot be reached yet, returns that rank instead.
    pub(super) fn work(comm: &Comm, plan: &Plan, slots: Slots<'_>) -> Result<Option<u32>> {
        let region = &comm.region;
        let number = slots.number;
        let shares = comm.ranks_per_cpu > 1;
        let is_claimed = |claim: u64| claim / u64::from(MAX_RANKS) >= number;
        let claim_of = |piece: u32| &region.rank_state(piece).claimed.0;
        if shares && (0..comm.size).all(|piece| is_claimed(claim_of(piece).load(Relaxed))) {
            return Ok(None);
        }
        let mut sends = Addresses::new();
        let mut recvs = Addresses::new();
        for rank in 0..comm.size {
            let Some([send, recv]) = buffers_of(rank, comm, plan, slots)? else {
                return Ok(Some(rank));
            };
            sends.push(send);
            recvs.push(recv);
        }
        let pieces = Pieces {
            comm,
            plan,
            call: &plan.call,
            slots,
            sends: &sends,
            recvs: &recvs,
        };
        let run = |piece| {
            pieces.run(piece)?;
            slots.post(piece).done.store(number, Release);
            Ok(())
        };
        if shares {
            let claim = |old| {
                (!is_claimed(old)).then_some(number * u64::from(MAX_RANKS) + u64::from(comm.rank))
            };
            let cpu = rustix::thread::sched_getcpu() as u32;
            let is_near = |piece: &u32| slots.post(*piece).cpu.load(Relaxed) == cpu;
            let near = (0..comm.size).filter(is_near);
            for piece in near.chain(comm.rank..comm.size).chain(0..comm.rank) {
                if claim_of(piece).fetch_update(AcqRel, Relaxed, claim).is_ok() {
                    run(piece)?;
                }
            }
        } else {
            run(comm.rank)?;
        }
        let notifier = &region.header().notifier;
        notifier.notify_if(|| (0..comm.size).all(|piece| is_done(slots, piece)));
        Ok(None)
    }

    fn route(&self, rank: u32, peer: u32) -> Route {
        let routes = self.slots.payload(rank);
        // SAFETY: in an uneven collective, each rank has posted a route per rank.
        unsafe { routes.cast::<Route>().add(peer as usize).read() }
    }

    /// One of `size` nearly equal parts of the buffer, cut between cache lines.
    fn slice(&self, piece: u32) -> Part {
        let bytes = self.call.bytes();
        let length = bytes.div_ceil(self.comm.size as usize).next_multiple_of(64);
        let start = bytes.min(piece as usize * length);
        Part {
            start,
            bytes: length.min(bytes - start),
        }
    }

    fn compare_scalings(&self) -> Result {
        let payload = |rank| self.slots.payload(rank).cast::<u64>();
        // SAFETY: in a quantized all-reduce, each rank has posted the digest of its scaling.
        let digest = |rank| unsafe { payload(rank).read_unaligned() };
        match (1..self.comm.size).find(|&rank| digest(rank) != digest(0)) {
            None => Ok(()),
            Some(rank) => {
                let how = format!("ranks 0 and {rank} have different scales or offsets");
                Err(mismatch(self.comm, self.slots.number, &how))
            }
        }
    }

    fn run(&self, piece: u32) -> Result {
        let call = self.call;
        let bytes = self.call.bytes();
        let index = piece as usize;
        let stores = self.plan.stores;
        let scaling = self.plan.scaling.as_deref();
        let root = call.root as usize;
        let own = self.recvs[index];
        let reduce = |inputs: &[*mut u8], outputs: &[*mut u8], from, to, bytes| {
            let combine = self.plan.combine()?;
            // SAFETY: each caller below passes ranges within the mapped buffers.
            unsafe {
                stores.reduce(
                    combine,
                    call.element(),
                    (inputs, from),
                    (outputs, to),
                    bytes,
                )
            };
            Ok(())
        };
        // SAFETY: as above.
        let copy = |from: *mut u8, to: *mut u8, bytes| unsafe { stores.copy(from, to, bytes) };
        match call.kind {
            Kind::AllReduce => {
                let Part { start, bytes } = self.slice(piece);
                let mut outputs = Addresses::from_slice(self.recvs);
                outputs.swap(0, self.comm.rank as usize);
                reduce(self.sends, &outputs, start, start, bytes)?;
            }
            Kind::Reduce => {
                let Part { start, bytes } = self.slice(piece);
                reduce(self.sends, &[self.recvs[root]], start, start, bytes)?;
            }
            Kind::ReduceScatter => reduce(self.sends, &[own], index * bytes, 0, bytes)?,
            Kind::Broadcast => {
                let Part { start, bytes } = self.slice(piece);
                let mut outputs = Addresses::from_slice(self.recvs);
                outputs.swap_remove(root);
                let input = self.sends[root].wrapping_add(start);
                // SAFETY: the slice lies within every rank's buffer.
                unsafe { stores.copy_to_all(input, (&outputs, start), bytes) };
            }
            Kind::Scatter => copy(self.sends[root].wrapping_add(index * bytes), own, bytes),
            Kind::AllGather | Kind::AlltoAll => {
                let start = if call.kind == Kind::AlltoAll {
                    index * bytes
                } else {
                    0
                };
                let sends = self.sends.iter().enumerate();
                for (rank, send) in sends.filter(|(rank, _)| *rank != index) {
                    copy(
                        send.wrapping_add(start),
                        own.wrapping_add(rank * bytes),
                        bytes,
                    );
                }
            }
            Kind::AlltoAllStrided => {
                let row = call.root as usize * call.element();
                let band = row / self.sends.len();
                for (rank, send) in self.sends.iter().enumerate() {
                    for at in 0..bytes / band {
                        let from = send.wrapping_add(at * row + index * band);
                        copy(from, own.wrapping_add(rank * bytes + at * band), band);
                    }
                }
            }
            Kind::AllReduceQuantized if bytes <= scaling::ONE_SHOT_COUNT => {
                self.compare_scalings()?;
                let mut inputs = Addresses::from_slice(self.sends);
                inputs.rotate_left(index);
                // SAFETY: every rank's buffers hold that many elements.
                unsafe { scaling::sum(scaling, &inputs, &[own], 0..bytes) };
            }
            Kind::AllReduceQuantized => {
                self.compare_scalings()?;
                let Part { start, bytes } = self.slice(piece);
                // SAFETY: the slice lies within every rank's buffers.
                unsafe { scaling::sum(scaling, self.sends, self.recvs, start..start + bytes) };
            }
            // The uneven collectives.
            _ => {
                let mut inputs = Addresses::new();
                for rank in 0..self.comm.size {
                    let sent = self.route(rank, piece).send;
                    let wanted = self.route(piece, rank).recv;
                    if sent.bytes != wanted.bytes {
                        let [sent, wanted] = [sent, wanted].map(|part| part.bytes / call.element());
                        let how = format!(
                            "in {call}, rank {rank} sends {sent} elements to rank {piece}, which \
                             expects {wanted}"
                        );
                        return Err(mismatch(self.comm, self.slots.number, &how));
                    }
                    let input = self.sends[rank as usize].wrapping_add(sent.start);
                    if call.kind.reduces() {
                        inputs.push(input)
                    } else {
                        copy(input, own.wrapping_add(wanted.start), sent.bytes)
                    }
                }
                if call.kind.reduces() {
                    reduce(&inputs, &[own], 0, 0, self.route(piece, piece).recv.bytes)?;
                }
            }
        }
        Ok(())
    }
}

/// Where this process reaches the input and the output of `rank`. `None` if its heap cannot be
/// reached yet.
#[inline]
fn buffers_of(
    rank: u32,
    comm: &Comm,
    plan: &Plan,
    slots: Slots<'_>,
) -> Result<Option<[*mut u8; 2]>> {
    if rank == comm.rank {
        return Ok(Some([plan.send.host, plan.recv.host]));
    }
    let post = slots.post(rank);
    let [send, recv] = [post.send.load(Relaxed), post.recv.load(Relaxed)];
    let (sent, received) = if plan.call.kind.is_uneven() {
        // The owner has checked its routes against its buffers. So only the first byte of each
        // buffer is looked up here, to get its address. An offset of 0 means no buffer.
        (usize::from(send != 0), usize::from(recv != 0))
    } else {
        plan.call.extents(rank, comm.size)
    };
    let peer = comm.peer(rank)?;
    let at = |offset, bytes| match bytes {
        0 => Ok(Some(std::ptr::dangling_mut())),
        _ => peer.at(offset, bytes),
    };
    let Some(send) = at(send, sent)? else {
        return Ok(None);
    };
    Ok(at(recv, received)?.map(|recv| [send, recv]))
}
