//! The inputs, and the answers that they must give, worked out on the host.
//!
//! Inputs repeat with a prime period, so that answers are cheap at any size and yet no misplaced
//! power-of-two block goes unseen. Those of reductions are small whole numbers, chosen so that
//! every partial result is exact in any order, for any number of ranks.

use hccl::DataType;

use super::{
    element::{Reduction, encode, exact_up_to},
    shape::{Piece, Source},
};

const PERIOD: usize = 1021;
/// What outputs hold before a call. No input and no answer consists of this byte.
pub const POISON: u8 = 0xff;

#[derive(Clone, Copy)]
pub struct Pattern {
    pub element: DataType,
    /// `None` if the data is only moved, so that any bits will do.
    pub reduction: Option<Reduction>,
    pub ranks: usize,
    pub seed: u64,
}

impl Pattern {
    /// The first `len` elements of a rank's input.
    pub fn input(&self, rank: usize, len: usize) -> Vec<u8> {
        let mut bytes = self.period(Source::Rank(rank)).repeat(len.div_ceil(PERIOD));
        bytes.truncate(len * self.element.size());
        bytes
    }

    /// Describes the first element of `output` that is not as `pieces` say.
    pub fn mismatch(&self, pieces: &[Piece], output: &[u8]) -> Option<String> {
        let size = self.element.size();
        let mut done = 0;
        for piece in pieces {
            let mut period = self.period(piece.source);
            period.rotate_left(piece.start % PERIOD * size);
            for chunk in output[done..done + piece.len * size].chunks(period.len()) {
                if *chunk != period[..chunk.len()] {
                    let mut pairs = chunk.chunks(size).zip(period.chunks(size)).enumerate();
                    let (index, (got, wanted)) = pairs.find(|(_, (got, wanted))| got != wanted)?;
                    let index = done / size + index;
                    return Some(format!(
                        "element {index} is {}, not {}",
                        bits(got),
                        bits(wanted)
                    ));
                }
                done += chunk.len();
            }
        }
        None
    }

    fn period(&self, source: Source) -> Vec<u8> {
        let size = self.element.size();
        let mut bytes = Vec::with_capacity(PERIOD * size);
        for index in 0..PERIOD {
            let value = match (self.reduction, source) {
                (Some(op), Source::Rank(rank)) => self.operand(op, rank, index),
                (Some(op), Source::Reduced) => {
                    let operands = (0..self.ranks).map(|rank| self.operand(op, rank, index));
                    operands.reduce(|a, b| op.apply(a, b)).unwrap_or_default()
                }
                (None, Source::Rank(rank)) => {
                    let hash = self.hash(rank, index).to_le_bytes();
                    bytes.extend(hash[..size].iter().map(|byte| byte % POISON));
                    continue;
                }
                (None, Source::Reduced) => unreachable!("only reductions have such pieces"),
            };
            encode(self.element, value, &mut bytes);
        }
        bytes
    }

    /// At each index, a window of ranks has a value from 1 to `top`, and the rest one that
    /// changes nothing. The window moves, so each rank decides some elements.
    fn operand(&self, op: Reduction, rank: usize, index: usize) -> u64 {
        let limit = exact_up_to(self.element).expect("the plan refuses to reduce other types");
        let window = self.ranks.min(if op == Reduction::Sum {
            limit as usize / 2
        } else {
            4
        });
        let (top, neutral) = match op {
            Reduction::Sum => (limit / window as u64, 0),
            Reduction::Prod => (3, 1),
            Reduction::Max => (limit, 0),
            Reduction::Min => (limit, limit),
        };
        if (rank + index * window) % self.ranks < window {
            1 + self.hash(rank, index) % top
        } else {
            neutral
        }
    }

    /// SplitMix64's finaliser.
    fn hash(&self, rank: usize, index: usize) -> u64 {
        let mut x = (self.seed << 48 | (rank as u64) << 16 | index as u64)
            .wrapping_add(0x9e37_79b9_7f4a_7c15);
        x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }
}

fn bits(element: &[u8]) -> String {
    let value = element
        .iter()
        .rev()
        .fold(0, |value, &byte| value << 8 | u64::from(byte));
    format!("{value:#0width$x}", width = 2 + 2 * element.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(element: DataType, reduction: Option<Reduction>, ranks: usize) -> Pattern {
        Pattern {
            element,
            reduction,
            ranks,
            seed: 0,
        }
    }

    /// i8 is the narrowest type. Checked arithmetic shows that nothing wraps.
    #[test]
    fn answers_are_exact_and_need_every_rank() {
        type Step = fn(i8, i8) -> Option<i8>;
        let ops: [(Reduction, Step); 4] = [
            (Reduction::Sum, i8::checked_add),
            (Reduction::Prod, i8::checked_mul),
            (Reduction::Max, |a, b| Some(a.max(b))),
            (Reduction::Min, |a, b| Some(a.min(b))),
        ];
        for (op, step) in ops {
            for ranks in [2, 7, 130] {
                let pattern = pattern(DataType::I8, Some(op), ranks);
                let inputs: Vec<_> = (0..ranks).map(|rank| pattern.input(rank, 1100)).collect();
                let reduce = |inputs: &[Vec<u8>]| -> Vec<u8> {
                    let column = |i: usize| inputs.iter().map(move |input| input[i] as i8);
                    (50..1100)
                        .map(|i| column(i).reduce(|a, b| step(a, b).unwrap()).unwrap() as u8)
                        .collect()
                };
                let pieces = [Piece {
                    source: Source::Reduced,
                    start: 50,
                    len: 1050,
                }];
                assert_eq!(pattern.mismatch(&pieces, &reduce(&inputs)), None);
                assert!(pattern.mismatch(&pieces, &reduce(&inputs[1..])).is_some());
                assert!(
                    pattern
                        .mismatch(&pieces, &reduce(&inputs[..ranks - 1]))
                        .is_some()
                );
            }
        }
    }

    #[test]
    fn a_wrong_bit_a_swapped_piece_and_stale_data_are_seen() {
        let pattern = pattern(DataType::F16, None, 2);
        let pieces = [0, 1].map(|rank| Piece {
            source: Source::Rank(rank),
            start: 0,
            len: 3000,
        });
        let first = pattern.input(0, 3000);
        let second = pattern.input(1, 3000);
        let mut output = [&first[..], &second].concat();
        assert_eq!(pattern.mismatch(&pieces, &output), None);
        assert!(
            Pattern { seed: 1, ..pattern }
                .mismatch(&pieces, &output)
                .is_some()
        );
        assert!(
            pattern
                .mismatch(&pieces, &[second, first].concat())
                .is_some()
        );
        output[11_999] ^= 1;
        assert!(
            pattern
                .mismatch(&pieces, &output)
                .unwrap()
                .starts_with("element 5999 is 0x")
        );
    }
}
