//! Which kernel runs a call, and where in a half of the staging buffer it has its flags and data.

use std::ops::Range;

use super::{MIB, flag};
use crate::engine::{Call, Kind};

/// Flags are this many bytes apart.
pub(super) const FLAG_STEP: usize = 32;
/// The cores of the kernels that Atlas A3 runs on a ring, or in stages.
const RING_ALL_REDUCE_CORES: usize = 34;
const RING_SCATTER_CORES: usize = 36;
const STAGED_CORES: usize = 32;
/// The cards on each board of an Ascend 910B2C.
const BOARD_RANKS: usize = 8;

/// How a flag holds the number of its call.
#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Plain,
    /// Shifted left by so many bits. The lowest 10 count the kernel's progress.
    Shifted(u32),
    /// Its lower 32 bits are the flag's upper half.
    UpperHalf,
}

impl Encoding {
    /// The bits of a flag that a kernel compares, and the value that it waits for.
    pub(super) fn mask_and_value(self, number: i64) -> (i64, i64) {
        match self {
            Self::Plain => (!0, number),
            Self::Shifted(bits) => (!0 << 10, number << bits),
            Self::UpperHalf => (!0 << 32, number << 32),
        }
    }
}

/// Flags that a kernel waits for.
pub(super) struct Flags {
    /// The offset of the first, in bytes.
    pub(super) offset: usize,
    pub(super) count: usize,
    pub(super) encoding: Encoding,
}

/// "Pair" kernels are for two ranks, and "board" ones for 16 Ascend 910B2C.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kernel {
    AllReduceTwoShot,
    AllReduceLarge,
    AllReducePairRead,
    AllReducePairWrite,
    AllReducePairLarge,
    AllReduceOrdered,
    AllReduceOrderedLarge,
    AllReduceBoard,
    AllReduceBoardLarge,
    AllReduceRing,
    QuantizedOneShot,
    QuantizedTwoShot,
    QuantizedLarge,
    Scatter,
    ScatterLarge,
    ScatterPair,
    ScatterPcie,
    ScatterRing,
    ScatterWide,
    ScatterFourStep,
    Gather,
    GatherLarge,
    GatherPair,
    GatherPairLarge,
    GatherBoard,
    GatherBoardLarge,
    GatherRing,
    Broadcast,
    BroadcastPcie,
    AllToAll,
    AllToAllStaged,
    Strided,
}

impl Kernel {
    fn of(call: &Call, size: usize, cores: usize, flags: u32) -> Self {
        use Kernel::*;
        let has = |flag| flags & flag != 0;
        let is_below = |mebibytes| (call.bytes() as u64) < mebibytes * MIB;
        let is_board = has(flag::ASCEND_910B2C) && size > BOARD_RANKS;
        let is_small = cores == size;
        match call.kind {
            Kind::AllReduceQuantized if call.count <= 16 << 10 => QuantizedOneShot,
            Kind::AllReduceQuantized if is_small => QuantizedTwoShot,
            Kind::AllReduceQuantized => QuantizedLarge,
            Kind::AllReduce => match () {
                _ if has(flag::PCIE) && is_below(8) => AllReducePairWrite,
                _ if has(flag::PCIE) => AllReducePairLarge,
                _ if is_board && is_small => AllReduceBoard,
                _ if is_board => AllReduceBoardLarge,
                _ if cores == RING_ALL_REDUCE_CORES => AllReduceRing,
                _ if has(flag::DETERMINISTIC) && cores == 2 * size => AllReduceOrdered,
                _ if has(flag::DETERMINISTIC) => AllReduceOrderedLarge,
                _ if is_small => AllReduceTwoShot,
                _ if has(flag::A3) && size == 2 => AllReducePairLarge,
                _ if is_below(2) => AllReducePairRead,
                _ => AllReduceLarge,
            },
            Kind::ReduceScatter => match size {
                _ if has(flag::PCIE) => ScatterPcie,
                _ if cores == RING_SCATTER_CORES => ScatterRing,
                9.. if is_small => ScatterWide,
                9.. => ScatterFourStep,
                2 if is_below(8) => ScatterPair,
                _ if is_small => Scatter,
                _ => ScatterLarge,
            },
            Kind::AllGather => match size {
                _ if is_board && is_below(2) => GatherBoard,
                _ if is_board => GatherBoardLarge,
                _ if is_small => Gather,
                _ if cores == STAGED_CORES => GatherRing,
                2 if is_below(8) && !has(flag::PCIE) => GatherPair,
                2 => GatherPairLarge,
                _ => GatherLarge,
            },
            Kind::Broadcast if has(flag::PCIE) => BroadcastPcie,
            Kind::Broadcast => Broadcast,
            Kind::AlltoAllStrided => Strided,
            _ if cores == STAGED_CORES && size <= 8 => AllToAllStaged,
            _ => AllToAll,
        }
    }
}

/// How one rank's call uses that rank's half.
pub(super) struct Layout<'a> {
    kernel: Kernel,
    call: &'a Call,
    rank: usize,
    size: usize,
    cores: usize,
}

impl<'a> Layout<'a> {
    /// `flags` is the communicator's `extraFlag`.
    #[inline]
    pub(super) fn new(call: &'a Call, rank: usize, size: usize, cores: usize, flags: u32) -> Self {
        Self {
            kernel: Kernel::of(call, size, cores, flags),
            call,
            rank,
            size,
            cores,
        }
    }

    /// Where most kernels start their data. Those that compare upper halves keep theirs 2 MiB on.
    fn data_offset(&self) -> usize {
        2 * FLAG_STEP * self.cores
    }

    #[inline]
    pub(super) fn flags(&self) -> [Flags; 2] {
        use {Encoding::*, Kernel::*};
        let (n, bytes) = (self.size, self.call.bytes());
        let at = |slots: Range<usize>, encoding| Flags {
            offset: slots.start * FLAG_STEP,
            count: slots.len(),
            encoding,
        };
        let two = |first, second, encoding| [at(first, encoding), at(second, encoding)];
        let one = |slots, encoding| two(slots, 0..0, encoding);
        // The cores of one rank wait for each other behind the data, and a gap.
        let behind = |data: usize| Flags {
            offset: self.data_offset() + data + FLAG_STEP,
            count: self.cores,
            encoding: Plain,
        };
        let own = 2 * n + self.rank;
        match self.kernel {
            AllReduceTwoShot => [at(0..2 * n, Plain), behind(bytes)],
            AllReduceLarge | AllReducePairLarge => two(0..n, 2 * n..3 * n, Shifted(20)),
            AllReducePairRead | Gather => one(0..n, Plain),
            AllReducePairWrite => two(0..n, 2 * n..3 * n, Plain),
            AllReduceOrdered if n < 4 => one(0..3 * n, Shifted(10)),
            AllReduceOrdered => one(0..4 * n, Shifted(10)),
            AllReduceOrderedLarge => two(0..3 * n, 5 * n..6 * n, Shifted(20)),
            AllReduceBoard => one(0..18, Plain),
            AllReduceBoardLarge => one(0..19, Shifted(20)),
            AllReduceRing => one(0..120, UpperHalf),
            QuantizedOneShot | ScatterWide => one(0..n, UpperHalf),
            QuantizedTwoShot | AllToAll => one(0..2 * n, UpperHalf),
            QuantizedLarge => two(0..2 * n, 3 * n..4 * n, UpperHalf),
            Scatter => [at(0..n, Plain), behind(n * bytes)],
            ScatterLarge => two(0..n, own..own + 1, Shifted(20)),
            ScatterPair | GatherPair | Strided => one(0..self.cores, Plain),
            ScatterPcie | GatherLarge | GatherPairLarge => one(0..n, Shifted(20)),
            ScatterRing => two(12..12 + 3 * n, 60..72, UpperHalf),
            ScatterFourStep => one(0..25, UpperHalf),
            GatherBoard => one(8..10, Plain),
            GatherBoardLarge => one(8..10, Shifted(20)),
            GatherRing => one(0..40, UpperHalf),
            Broadcast | BroadcastPcie => [at(0..n, Shifted(20)), at(n..2 * n, Shifted(10))],
            AllToAllStaged => one(0..16 + 8 * n, UpperHalf),
        }
    }

    /// Puts into `half`, which may be only its start, what the kernel leaves there of `send`.
    #[inline]
    pub(super) fn store_input(&self, half: &mut [u8], send: &[u8]) {
        use Kernel::*;
        let (start, bytes) = (self.data_offset(), self.call.bytes());
        let peers = (0..self.size).filter(|&peer| peer != self.rank);
        let part = |rank: usize| &send[rank * bytes..][..bytes];
        match self.kernel {
            // Two ranks that write get each other's input. Each keeps its own here instead, which
            // finds the same flags on the other rank.
            AllReducePairWrite | AllReducePairLarge | ScatterPair => store(half, start, send),
            ScatterPcie => store(half, start + self.rank * bytes, part(1 - self.rank)),
            AllReduceTwoShot
            | AllReduceLarge
            | AllReducePairRead
            | AllReduceOrdered
            | AllReduceOrderedLarge
            | AllReduceBoard
            | AllReduceBoardLarge
            | ScatterLarge
            | GatherLarge
            | Broadcast => store(half, start, send),
            Scatter => peers.for_each(|peer| store(half, start + peer * bytes, part(peer))),
            Gather => store(half, start + self.rank * bytes, send),
            Strided => {
                let width = self.call.element();
                let row = self.call.root as usize * width;
                let band = row / self.size;
                for peer in peers {
                    let first = 128 * self.cores * width + peer * bytes;
                    let offsets = (first..half.len()).step_by(band);
                    for (offset, row) in offsets.zip(send.chunks(row)) {
                        store(half, offset, &row[peer * band..][..band]);
                    }
                }
            }
            _ => {}
        }
    }

    /// The same for what is in `recv` afterwards: sums, and the data of peers.
    #[inline]
    pub(super) fn store_result(&self, half: &mut [u8], recv: &[u8]) {
        use Kernel::*;
        let (start, bytes) = (self.data_offset(), self.call.bytes());
        let part = |rank: usize| &recv[rank * bytes..][..bytes];
        // The bytes that this rank reduces, if `ranks` share them in whole units.
        let share = |ranks: usize, unit: usize| {
            let (rank, len) = (self.rank % ranks, bytes / unit / ranks * unit);
            rank * len..if rank == ranks - 1 {
                bytes
            } else {
                (rank + 1) * len
            }
        };
        let width = self.call.element();
        let mut store_in_place =
            |share: Range<usize>| store(half, start + share.start, &recv[share]);
        match self.kernel {
            AllReduceTwoShot | AllReduceLarge => store_in_place(share(self.size, 32)),
            AllReduceBoard => store_in_place(share(BOARD_RANKS, width)),
            AllReduceOrdered | AllReduceOrderedLarge => {
                store(half, start + bytes, &recv[share(self.size, width)])
            }
            GatherPair | BroadcastPcie => store(half, start, recv),
            GatherPairLarge => store(half, start, part(1 - self.rank)),
            GatherBoard | GatherBoardLarge => {
                let position = self.rank % BOARD_RANKS;
                store(half, start, part(position));
                store(half, start + bytes, part(position + BOARD_RANKS));
            }
            // The first rank that is not the root passes the first block on.
            Broadcast if self.rank == usize::from(self.call.root == 0) => store(half, start, recv),
            _ => {}
        }
    }
}

/// Copies as much of `data` as fits.
#[inline]
fn store(half: &mut [u8], offset: usize, data: &[u8]) {
    let place = half.get_mut(offset..).unwrap_or_default();
    let bytes = place.len().min(data.len());
    place[..bytes].copy_from_slice(&data[..bytes]);
}
