//! Dividing a quantized all-reduce into calls that LCCL's kernels can run.
//!
//! The input is a matrix with one scale for each column. The kernel for large inputs gives each
//! rank an equal number of rows, and the last rank also the remainder. It moves them in blocks of
//! whole rows, and has three faults:
//! - It hangs if the last rank has two blocks more than the others.
//! - It divides by zero if no row fits in a block.
//! - With one rank, it does not apply the scales.

use std::{iter, ops::Range};

/// Up to this many elements, LCCL runs other kernels, which have none of the faults.
const SMALL_CALL: usize = 512 << 10;
/// The elements in one block of each rank together: a quarter of 100 MiB, in f16.
const BLOCK_ELEMENTS: usize = (100 << 20) / 4 / 2;
/// The most columns times ranks for the usual path of the large kernel. Above it, what the kernel
/// does depends on the release.
const MAX_COLUMNS_TIMES_RANKS: usize = 12 << 20;

/// One call.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Piece {
    /// Its range of the buffers: whole rows, or a part of one row.
    pub(super) elements: Range<usize>,
    /// Its range of the scales.
    pub(super) scales: Range<usize>,
}

/// The calls for `count` elements in whole rows of `columns`, on `ranks` ranks.
pub(super) fn pieces(ranks: usize, columns: usize, count: usize) -> impl Iterator<Item = Piece> {
    let max_columns = match ranks {
        1 => SMALL_CALL,
        _ => MAX_COLUMNS_TIMES_RANKS / ranks,
    };
    let mut start = 0;
    iter::from_fn(move || {
        if start == count {
            return None;
        }
        let (len, scales) = if columns > max_columns {
            let column = start % columns;
            let len = SMALL_CALL.min(columns - column);
            (len, column..column + len)
        } else {
            let rows = rows_of_next_call(ranks, columns, (count - start) / columns);
            (rows * columns, 0..columns)
        };
        let elements = start..start + len;
        start += len;
        Some(Piece { elements, scales })
    })
}

fn rows_of_next_call(ranks: usize, columns: usize, rows_left: usize) -> usize {
    if ranks == 1 {
        return rows_left.min(SMALL_CALL / columns);
    }
    let block_rows = BLOCK_ELEMENTS / ranks / columns;
    let remainder = rows_left % ranks;
    // A remainder of up to one block gives the last rank at most one block more.
    if remainder <= block_rows {
        rows_left
    } else if rows_left > remainder {
        rows_left - remainder
    } else {
        block_rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Follows the kernel's own arithmetic, in elements.
    fn kernel_can_run(ranks: usize, scales: usize, count: usize) -> bool {
        if count <= 524_288 {
            return true;
        }
        let block = 104_857_600 / ranks / 4 / 2 / scales * scales;
        let share = count / ranks / scales * scales;
        let last = count - (ranks - 1) * share;
        ranks > 1 && block > 0 && last.div_ceil(block) < share.div_ceil(block) + 2
    }

    #[test]
    fn the_pieces_cover_the_input_and_the_kernel_can_run_each() {
        let widths = [
            1,
            16,
            54_624,
            65_536,
            262_144,
            524_304,
            786_448,
            819_216,
            1 << 22,
        ];
        for ranks in 1..=16 {
            for columns in widths {
                for rows in (0..70).chain([600_001 / columns]) {
                    let mut covered = 0;
                    for Piece { elements, scales } in pieces(ranks, columns, rows * columns) {
                        let case = format!("{ranks} ranks, {rows} x {columns}: {elements:?}");
                        assert_eq!(elements.start, covered, "{case}");
                        assert_eq!(scales.start, covered % columns, "{case}");
                        assert!(scales.end <= columns, "{case}");
                        assert!(columns == 1 || scales.len() % 16 == 0, "{case}");
                        let is_whole_rows =
                            scales.len() == columns && elements.len() % columns == 0;
                        assert!(is_whole_rows || elements.len() == scales.len(), "{case}");
                        assert!(
                            kernel_can_run(ranks, scales.len(), elements.len()),
                            "{case}"
                        );
                        covered = elements.end;
                    }
                    assert_eq!(covered, rows * columns);
                }
            }
        }
    }

    #[test]
    fn a_model_of_usual_width_takes_one_call() {
        for ranks in 2..=16 {
            for rows in 1..200 {
                assert_eq!(pieces(ranks, 16_384, rows * 16_384).count(), 1);
            }
        }
    }
}
