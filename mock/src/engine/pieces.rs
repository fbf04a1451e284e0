//! A collective's work on the ranks' own buffers, cut into one piece per rank.
//!
//! With a CPU each, every rank does its own piece. When ranks outnumber CPUs, whoever is running
//! takes all the pieces that are left, so that nobody waits for a rank to be scheduled.
//! `ranks_per_cpu` comes from the group's header, so all ranks make the same choice.
//!
//! A piece may touch any rank's buffers, so a rank's collective succeeds only once every piece is
//! done. If the group fails first, `Comm::quiesce` protects the buffers instead.
//!
//! No two pieces write the same bytes. In an all-reduce, a reduce or a broadcast, piece `i` is
//! slice `i` of the buffers. In the other collectives it is the whole output of rank `i`.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use cann_sys::ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
use smallvec::SmallVec;

use super::{
    Call, Comm, Kind, Part, Route, Scaling, collective::mismatch, copy::StoreMode,
    region::MAX_RANKS, scaling,
};
use crate::{
    error::{Fail, Result},
    reduce::{self, Combine},
};

type Addresses = SmallVec<[*mut u8; 16]>;

#[inline]
pub(super) fn kernel(call: &Call) -> Result<Combine> {
    let missing = || {
        Fail::new(
            ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            format!("the mock cannot run {call}"),
        )
    };
    reduce::kernel(call.data_type, call.op).ok_or_else(missing)
}

#[inline]
pub(super) fn is_done(comm: &Comm, piece: u32, number: u64) -> bool {
    comm.region.slot(piece, number).done.load(Acquire) >= number
}

/// A collective that every rank has posted, with all their buffers mapped.
pub(super) struct Pieces<'a> {
    comm: &'a Comm,
    call: &'a Call,
    scaling: Option<&'a Scaling>,
    number: u64,
    sends: Addresses,
    recvs: Addresses,
}

impl<'a> Pieces<'a> {
    /// Does this rank's share. If a rank's heap cannot be reached yet, returns that rank instead.
    pub(super) fn work(
        comm: &'a Comm,
        call: &'a Call,
        scaling: Option<&'a Scaling>,
        number: u64,
    ) -> Result<Option<u32>> {
        let region = &comm.region;
        let shares = comm.ranks_per_cpu > 1;
        let is_claimed = |claim: u64| claim / u64::from(MAX_RANKS) >= number;
        let claim_of = |piece: u32| &region.rank_state(piece).claimed.0;
        if shares && (0..comm.size).all(|piece| is_claimed(claim_of(piece).load(Relaxed))) {
            return Ok(None);
        }
        let mut pieces = Self {
            comm,
            call,
            scaling,
            number,
            sends: SmallVec::new(),
            recvs: SmallVec::new(),
        };
        for rank in 0..comm.size {
            if !pieces.map(rank)? {
                return Ok(Some(rank));
            }
        }
        let claim = |old| {
            (!is_claimed(old)).then_some(number * u64::from(MAX_RANKS) + u64::from(comm.rank))
        };
        for piece in
            (comm.rank..comm.size)
                .chain(0..comm.rank)
                .take(if shares { usize::MAX } else { 1 })
        {
            if !shares || claim_of(piece).fetch_update(AcqRel, Relaxed, claim).is_ok() {
                pieces.run(piece)?;
                region.slot(piece, number).done.store(number, Release);
            }
        }
        region
            .header()
            .notifier
            .notify_if(|| (0..comm.size).all(|piece| is_done(comm, piece, number)));
        Ok(None)
    }

    fn route(&self, rank: u32, peer: u32) -> Route {
        let routes = self
            .comm
            .region
            .payload(self.comm.region.slot(rank, self.number));
        // SAFETY: in an uneven collective, each rank has posted a route per rank.
        unsafe { routes.cast::<Route>().add(peer as usize).read() }
    }

    /// Returns whether the rank's heap could be reached.
    #[inline]
    fn map(&mut self, rank: u32) -> Result<bool> {
        let comm = self.comm;
        let slot = self.comm.region.slot(rank, self.number);
        let (send, recv) = if self.call.kind.is_uneven() {
            // The owner has checked its routes against its buffers. So only the first byte of each
            // buffer is looked up here, to get its address. An offset of 0 means no buffer.
            (
                usize::from(slot.send.load(Relaxed) != 0),
                usize::from(slot.recv.load(Relaxed) != 0),
            )
        } else {
            self.call.extents(rank, comm.size)
        };
        for (offset, bytes, addresses) in [
            (&slot.send, send, &mut self.sends),
            (&slot.recv, recv, &mut self.recvs),
        ] {
            match bytes {
                0 => addresses.push(std::ptr::dangling_mut()),
                _ => match comm.peer(rank)?.at(offset.load(Relaxed), bytes)? {
                    Some(address) => addresses.push(address),
                    None => return Ok(false),
                },
            }
        }
        Ok(true)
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
        let region = &self.comm.region;
        let payload = |rank| region.payload(region.slot(rank, self.number)).cast::<u64>();
        // SAFETY: in a quantized all-reduce, each rank has posted the digest of its scaling.
        let digest = |rank| unsafe { payload(rank).read_unaligned() };
        match (1..self.comm.size).find(|&rank| digest(rank) != digest(0)) {
            None => Ok(()),
            Some(rank) => {
                let how = format!("ranks 0 and {rank} have different scales or offsets");
                Err(mismatch(self.comm, self.number, &how))
            }
        }
    }

    fn run(&self, piece: u32) -> Result {
        let call = self.call;
        let bytes = self.call.bytes();
        let index = piece as usize;
        let (sent, received) = call.extents(call.root, self.comm.size);
        let stores = StoreMode::for_total((sent + received) * self.comm.size as usize);
        let root = call.root as usize;
        let own = self.recvs[index];
        let from = |buffers: &[*mut u8], start| {
            buffers
                .iter()
                .map(|buffer| buffer.wrapping_add(start))
                .collect::<Addresses>()
        };
        let reduce = |inputs: &[*mut u8], outputs: &[*mut u8], bytes| {
            // SAFETY: each caller below passes ranges within the mapped buffers.
            kernel(call).map(|kernel| unsafe {
                stores.reduce(kernel, call.element(), inputs, outputs, bytes)
            })
        };
        // SAFETY: as above.
        let copy = |from: *mut u8, to: *mut u8, bytes| unsafe { stores.copy(from, to, bytes) };
        match call.kind {
            Kind::AllReduce | Kind::Reduce => {
                let Part { start, bytes } = self.slice(piece);
                let mut outputs = from(&self.recvs, start);
                outputs.swap(
                    0,
                    if call.kind == Kind::Reduce {
                        root
                    } else {
                        self.comm.rank as usize
                    },
                );
                outputs.truncate(if call.kind == Kind::Reduce {
                    1
                } else {
                    usize::MAX
                });
                reduce(&from(&self.sends, start), &outputs, bytes)?;
            }
            Kind::ReduceScatter => reduce(&from(&self.sends, index * bytes), &[own], bytes)?,
            Kind::Broadcast => {
                let Part { start, bytes } = self.slice(piece);
                let mut outputs = from(&self.recvs, start);
                outputs.swap_remove(root);
                // SAFETY: the slice lies within every rank's buffer.
                unsafe {
                    stores.copy_to_all(self.sends[root].wrapping_add(start), &outputs, bytes)
                };
            }
            Kind::Scatter => copy(self.sends[root].wrapping_add(index * bytes), own, bytes),
            Kind::AllGather | Kind::AlltoAll => {
                let start = if call.kind == Kind::AlltoAll {
                    index * bytes
                } else {
                    0
                };
                for (rank, send) in self.sends.iter().enumerate() {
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
                let mut inputs = self.sends.clone();
                inputs.rotate_left(index);
                // SAFETY: every rank's buffers hold that many elements.
                unsafe { scaling::sum(self.scaling, &inputs, &[own], 0..bytes) };
            }
            Kind::AllReduceQuantized => {
                self.compare_scalings()?;
                let Part { start, bytes } = self.slice(piece);
                // SAFETY: the slice lies within every rank's buffers.
                unsafe {
                    scaling::sum(self.scaling, &self.sends, &self.recvs, start..start + bytes)
                };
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
                        return Err(mismatch(self.comm, self.number, &how));
                    }
                    let input = self.sends[rank as usize].wrapping_add(sent.start);
                    if call.kind.reduces() {
                        inputs.push(input)
                    } else {
                        copy(input, own.wrapping_add(wanted.start), sent.bytes)
                    }
                }
                if call.kind.reduces() {
                    reduce(&inputs, &[own], self.route(piece, piece).recv.bytes)?;
                }
            }
        }
        Ok(())
    }
}
