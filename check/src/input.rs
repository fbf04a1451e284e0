//! Turns a file, compressed or not, into text.

use std::io::Read;

use crate::error::{Error, Result, bail};

/// The most that one file may hold once unpacked: about seven million tasks of a dump.
const MAX_BYTES: u64 = 1 << 30;

fn read_limited(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut limited = reader.take(MAX_BYTES + 1);
    limited.read_to_end(&mut bytes).map_err(Error::new)?;
    if limited.limit() == 0 {
        bail!("it holds more than 1 GiB, which is the limit; check a part of it");
    }
    Ok(bytes)
}

/// Gives `parse` the text that `reader` holds.
pub(crate) fn with_text<T>(reader: impl Read, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let mut bytes = read_limited(reader)?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        bytes = read_limited(flate2::bufread::MultiGzDecoder::new(&bytes[..]))
            .map_err(|error| Error::new(format!("cannot unpack the gzip data: {error}")))?;
    }
    parse(&encoding_rs::UTF_8.decode(&bytes).0)
}
