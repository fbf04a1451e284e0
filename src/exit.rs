//! Ending a process that has used CANN.

use std::io::{self, Write};

/// Flushes standard output, and ends the process without running exit handlers.
///
/// After a failed start, HCCL's exit handler waits for minutes for ranks that will never come.
pub fn immediately(code: u8) -> ! {
    let _ = io::stdout().flush();
    signal_hook::low_level::exit(code.into())
}
