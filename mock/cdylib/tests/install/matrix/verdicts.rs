//! The table of HCCL's API reference, written apart from the wrappers' rules and the mock's.

use hccl::{DataType, ReduceOp};

use super::{Cell, Chip, Release};

const MOVES: &str = "i8 i16 i32 i64 u8 u16 u32 u64 f16 f32 f64 bf16";
const MOVES_310P: &str = "i8 i16 i32 i64 u8 u16 u32 u64 f16 f32 f64";
const MOVES_950: &str = "i8 i16 i32 i64 u8 u16 u32 u64 f16 f32 f64 bf16 f8e4m3 f8e5m2 f8e8m0 hif8";
const SUMS: &str = "i8 i16 i32 i64 f16 f32 bf16";
const SUMS_950: &str = "i8 i16 i32 i64 f16 f32 bf16 u64 f64";

/// Calls, and their types on 310P, A2, A3 and 950.
const TYPES: [(&str, [&str; 4]); 5] = [
    (
        "all_gather all_gather_v all_to_all all_to_all_v",
        [MOVES_310P, MOVES, MOVES, MOVES_950],
    ),
    (
        "broadcast scatter gather all_to_all_vc send send_recv",
        ["", MOVES, MOVES, MOVES_950],
    ),
    (
        "all_reduce reduce_scatter",
        ["i8 i16 i32 f16 f32", SUMS, SUMS, SUMS_950],
    ),
    ("reduce", ["", SUMS, SUMS, SUMS_950]),
    (
        "reduce_scatter_v",
        ["i16 f16 f32", "i8 i16 i32 f16 f32 bf16", SUMS, SUMS],
    ),
];

fn lists(words: &str, word: &str) -> bool {
    words.split(' ').any(|listed| listed == word)
}

pub fn works(cell: Cell, call: &str, data_type: DataType, op: ReduceOp) -> bool {
    // The mock gives an unknown chip the types of the latest.
    let column = (cell.chip as usize).min(Chip::A950 as usize);
    let (_, types) = TYPES.iter().find(|(calls, _)| lists(calls, call)).unwrap();
    let data_type = data_type.to_string();
    let is_scatter_v = call == "reduce_scatter_v";
    let has_op = match (op, cell.chip) {
        (ReduceOp::Sum, _) => true,
        (_, Chip::P310) if is_scatter_v || data_type == "i16" => false,
        (ReduceOp::Prod, Chip::A2 | Chip::A3) if is_scatter_v => false,
        (ReduceOp::Prod, _) => !lists("i16 bf16", &data_type),
        _ => true,
    };
    lists(types[column], &data_type) && has_op && !is_absent(cell, call)
}

pub fn is_absent(cell: Cell, call: &str) -> bool {
    call == "all_to_all_vc" && cell.release == Release::V8_1
}
