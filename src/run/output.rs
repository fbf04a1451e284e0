//! Copies a rank's output line by line, with the rank before each.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    thread::{self, JoinHandle},
};

/// A longer line is broken, which bounds the memory that a rank's output takes.
const MAX_LINE: u64 = 1 << 20;

/// Copies until either end closes. `to` must write each line whole, as stdout and stderr do.
pub(super) fn forward(
    rank: usize,
    from: impl Read + Send + 'static,
    mut to: impl Write + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().spawn(move || {
        let mut from = BufReader::new(from);
        let mut line = format!("[rank {rank}] ").into_bytes();
        let prefix = line.len();
        while let Ok(1..) = from.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            // Closing the pipe gives the rank the same EPIPE as if it wrote to our output itself.
            if to.write_all(&line).is_err() {
                break;
            }
            line.truncate(prefix);
        }
    })
}
