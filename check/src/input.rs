//! Finds the files of an input, and turns each, compressed or not, into text.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, Result, bail};
use crate::memory;

/// The most that is held in memory of one file: about seven million tasks of a dump.
const MAX_BYTES: u64 = 1 << 30;
const MAX_LINE_BYTES: u64 = 1 << 26;
/// How much is read between two looks at the free memory.
const CHUNK_BYTES: u64 = 1 << 24;

/// The files of the folder `path` that are `wanted`, in order, or else the file `path`.
pub(crate) fn files_at(path: &Path, wanted: fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(Error::new)?;
    files.retain(|file| wanted(file) && !file.is_dir());
    files.sort();
    Ok(files)
}

pub(crate) fn name_of(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Whether `file` is not hidden, and its name ends in `suffix`, or in that and `.gz`.
pub(crate) fn has_suffix(file: &Path, suffix: &str) -> bool {
    let name = name_of(file).to_ascii_lowercase();
    !name.starts_with('.') && name.trim_end_matches(".gz").ends_with(suffix)
}

struct Gzip<R>(MultiGzDecoder<R>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot unpack the gzip data: {error}"),
            )
        })
    }
}

fn read_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfMemory => memory::exhausted(),
        _ => Error::new(error),
    }
}

/// Unpacks `reader`, and turns UTF-16 into UTF-8.
fn decoded<'a>(mut reader: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    let mut start = reader.by_ref().take(2);
    start.read_to_end(&mut magic).map_err(read_error)?;
    let is_gzip = magic == [0x1f, 0x8b];
    let whole = io::Cursor::new(magic).chain(reader);
    let unpacked: Box<dyn Read> = if is_gzip {
        Box::new(Gzip(MultiGzDecoder::new(BufReader::new(whole))))
    } else {
        Box::new(whole)
    };
    let mut builder = DecodeReaderBytesBuilder::new();
    Ok(Box::new(builder.strip_bom(true).build(unpacked)))
}

/// All bytes of `reader`, as they are.
pub(crate) fn read_all(mut reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let mut chunk = reader.by_ref().take(CHUNK_BYTES);
        chunk.read_to_end(&mut bytes).map_err(read_error)?;
        if bytes.len() as u64 > MAX_BYTES {
            bail!("it holds more than 1 GiB, which is the limit; check a part of it");
        }
        if chunk.limit() > 0 {
            return Ok(bytes);
        }
        memory::require(CHUNK_BYTES as usize)?;
        // With no byte to spare, `read_to_end` would grow the vector in a way that can abort.
        let reserved = bytes.try_reserve_exact(CHUNK_BYTES as usize + 1);
        reserved.map_err(|_| memory::exhausted())?;
    }
}

/// Gives `parse` the text that `reader` holds.
pub(crate) fn with_text<T>(reader: impl Read, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    parse(&String::from_utf8_lossy(&read_all(decoded(reader)?)?))
}

/// Reads text a line at a time.
pub(crate) struct Lines<'a> {
    reader: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    /// The number of the last line that was read, from 1.
    pub number: usize,
}

impl<'a> Lines<'a> {
    pub fn new(reader: impl Read + 'a) -> Result<Self> {
        Ok(Self {
            reader: BufReader::with_capacity(1 << 16, decoded(reader)?),
            line: Vec::new(),
            number: 0,
        })
    }

    /// The next line that is not blank, without the space around it.
    pub fn next(&mut self) -> Result<Option<&[u8]>> {
        loop {
            self.line.clear();
            self.number += 1;
            let mut limited = self.reader.by_ref().take(MAX_LINE_BYTES);
            let read = limited.read_until(b'\n', &mut self.line);
            if read.map_err(read_error)? == 0 {
                return Ok(None);
            }
            if limited.limit() == 0 {
                return Err(Error::new("the line is past the limit of 64 MiB").at(self.number));
            }
            // A file system that lost power leaves zeros where the last writes would have been.
            while self.line.pop_if(|byte| *byte == 0).is_some() {}
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some(self.line.trim_ascii()));
            }
        }
    }
}
