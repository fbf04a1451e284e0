//! Copies a rank's output line by line, with the rank before each.

use std::{
    fmt,
    io::{self, BufRead, BufReader, Read},
    os::fd::AsFd,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::fstat,
    io::Errno,
};

/// A longer line is broken, which bounds the memory that a rank's output takes.
const MAX_LINE: u64 = 1 << 20;

/// One of this process's two outputs.
#[derive(Clone, Copy)]
pub(super) enum Output {
    Stdout,
    Stderr,
}

impl Output {
    /// Whether both go to one file, pipe or terminal, as after `2>&1`.
    pub(super) fn are_merged() -> bool {
        match (fstat(io::stdout()), fstat(io::stderr())) {
            (Ok(out), Ok(err)) => out.st_dev == err.st_dev && out.st_ino == err.st_ino,
            _ => false,
        }
    }

    /// Writes all of `line` before another thread can write here.
    pub(super) fn write(self, line: &[u8]) -> io::Result<()> {
        match self {
            Self::Stdout => write_all(io::stdout().lock(), line),
            Self::Stderr => write_all(io::stderr().lock(), line),
        }
    }

    /// Copies `from` to its end, or up to a line that cannot be written.
    pub(super) fn forward(self, rank: usize, from: impl Read) -> io::Result<()> {
        let mut from = BufReader::new(from);
        let mut line = format!("[rank {rank}] ").into_bytes();
        let prefix = line.len();
        while from.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            self.write(&line)?;
            line.truncate(prefix);
        }
        Ok(())
    }
}

/// Waits for room even if another program has made the file non-blocking.
fn write_all(file: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&file, bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => {
                // If this fails, the next write reports why.
                let _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None);
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stdout => "standard output",
            Self::Stderr => "standard error",
        })
    }
}
