//! Overlapping compute with communication, on stand-in kernels, which need the mock.
//!
//! `cargo run --example pipeline`

mod matmul;
mod moe;

use hccl::{Error, Result};

fn main() {
    if let Err(error) = run() {
        eprintln!("Error: {error}");
        // After a failed start, a normal exit would wait for HCCL for minutes.
        signal_hook::low_level::exit(1);
    }
}

fn run() -> Result<()> {
    matmul::run()?;
    moe::run()
}

/// Small whole numbers, so that every product and sum is exact in f32.
fn numbers(seed: usize, len: usize) -> Vec<f32> {
    let number = |index: usize| ((index * index + 3 * index + 5 * seed) % 7) as f32 - 3.0;
    (0..len).map(number).collect()
}

/// `a` times `b`, both row by row, where `b` has `columns`.
fn multiply(a: &[f32], b: &[f32], columns: usize) -> Vec<f32> {
    let cell = |row: &[f32], column: usize| -> f32 {
        let column = b[column..].iter().step_by(columns);
        row.iter().zip(column).map(|(a, b)| a * b).sum()
    };
    let rows = a.chunks(b.len() / columns);
    rows.flat_map(|row| (0..columns).map(move |column| cell(row, column)))
        .collect()
}

fn verify(what: &str, got: &[f32], expected: &[f32]) -> Result<()> {
    if got == expected {
        Ok(())
    } else {
        Err(Error::other(format!("{what} is wrong")))
    }
}
