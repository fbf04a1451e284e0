//! Finds the files of a trace, and reads each for the first time.

use std::fs::File;
use std::io::Read;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use super::merge::Watermark;
use super::parse::Parser;
use super::record::{Action, Header};
use super::{Process, Trace};
use crate::error::{Error, Result, bail};
use crate::{input, memory};

/// Where a process's records can be read again.
#[derive(Clone, Debug)]
pub(super) enum Source {
    File(PathBuf),
    Bytes(Arc<Vec<u8>>),
}

impl Source {
    pub fn parser(&self) -> Result<(Parser<'_>, Option<Header>)> {
        match self {
            Self::File(path) => Parser::new(File::open(path).map_err(Error::new)?),
            Self::Bytes(bytes) => Parser::new(&bytes[..]),
        }
    }
}

impl Trace {
    /// Reads a folder that `HCCL_MOCK_TRACE` named, or a single file of one. The records are not
    /// kept in memory, so the files must stay until the trace has been checked.
    ///
    /// # Errors
    /// If the folder holds no trace, or a file cannot be [added](Self::add).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let files = input::files_at(path.as_ref(), Self::is_named_like)?;
        if files.is_empty() {
            bail!(
                "the folder holds no trace (*.jsonl); run the program on the mock with \
                 HCCL_MOCK_TRACE set to it"
            );
        }
        let mut trace = Self::default();
        for file in files {
            let name = input::name_of(&file);
            let added = trace.add_file(&name, &file);
            added.map_err(|error| error.in_file(&name))?;
        }
        if trace.processes.is_empty() {
            bail!("the trace is empty; was the disk full, or did the program make no call?");
        }
        Ok(trace)
    }

    /// Whether `file` is named as the mock names a process's trace: `*.jsonl`, or `*.jsonl.gz` once
    /// it is compressed. Hidden files are not.
    pub fn is_named_like(file: &Path) -> bool {
        input::has_suffix(file, ".jsonl")
    }

    /// Adds the trace of one process, which may be compressed with gzip. Messages call it `name`.
    /// A last line that was cut short is left out, with a note in the report. The input is kept in
    /// memory, so give a long trace to [`open`](Self::open) instead.
    ///
    /// # Errors
    /// If a line is malformed or out of sequence, which is named; if the process was added before;
    /// or if the input has more than 1 GiB.
    pub fn add(&mut self, name: &str, input: impl Read) -> Result<()> {
        self.add_bytes(name, input)
            .map_err(|error| error.in_file(name))
    }

    fn add_bytes(&mut self, name: &str, input: impl Read) -> Result<()> {
        self.add_source(name, Source::Bytes(Arc::new(input::read_all(input)?)))
    }

    fn add_file(&mut self, name: &str, path: &Path) -> Result<()> {
        if path.is_file() {
            let path = path::absolute(path).map_err(Error::new)?;
            self.add_source(name, Source::File(path))
        } else {
            // A pipe can be read only once.
            self.add_bytes(name, File::open(path).map_err(Error::new)?)
        }
    }

    fn add_source(&mut self, name: &str, source: Source) -> Result<()> {
        let (mut parser, header) = source.parser()?;
        let Some(header) = header else {
            self.gaps.push(format!(
                "{name} lacks even its first line, so all calls of a process are lost; make room \
                 on the disk, and record again"
            ));
            return Ok(());
        };
        if let Some(duplicate) = self.processes.iter().find(|it| it.header == header) {
            bail!("it is a copy of {}; remove one of them", duplicate.name);
        }
        let mut watermark = Watermark::default();
        let mut late_records = Vec::new();
        let mut first_call = u64::MAX;
        let mut last_time = header.t;
        let mut has_exited = false;
        let mut has_calls = false;
        while let Some(record) = parser.next()? {
            first_call = first_call.min(record.began);
            last_time = last_time.max(record.t);
            let is_exit = matches!(record.action, Action::Exit);
            has_exited |= is_exit;
            has_calls |= !is_exit;
            if watermark.is_late(&record) {
                let reserved = late_records.try_reserve(1);
                reserved.map_err(|_| memory::exhausted())?;
                late_records.push(record);
                if late_records.len().is_multiple_of(memory::INTERVAL) {
                    memory::require_margin(late_records.len())?;
                }
            }
        }
        if header.lost != 0 {
            self.gaps.push(format!(
                "the mock could not write all records of {name}, and said why on the program's \
                 stderr; make room for the trace, and record again"
            ));
        } else if let Some(line) = parser.cut_line {
            self.input_notes
                .push(format!("{name} is cut short in line {line}"));
        } else if header.version > 1 && !has_exited {
            self.input_notes.push(format!(
                "{name} ends before its process exits: it crashed, was killed or still runs"
            ));
        }
        drop(parser);
        if has_calls {
            self.processes.push(Process {
                name: name.to_owned(),
                header,
                source,
                record_count: watermark.count,
                first_call,
                last_time,
                late_records,
            });
        }
        Ok(())
    }
}
