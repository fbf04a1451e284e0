//! Reads the files of a trace.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::record::{FORMAT, Header, Record, Signature, VERSION};
use super::{Process, Trace};
use crate::error::{Error, Result, bail};

/// Over all files.
const MAX_RECORDS: usize = 1 << 24;

/// The line's value, or `None` if it is the file's last and was cut short.
fn parse<T: DeserializeOwned>(line: &str, number: usize, last: bool) -> Result<Option<T>> {
    match serde_json::from_str(line) {
        Ok(value) => Ok(Some(value)),
        Err(error) if last && error.is_eof() => Ok(None),
        Err(error) => Err(Error::from(error).at(number)),
    }
}

fn header(line: &str, number: usize, last: bool) -> Result<Option<Header>> {
    match parse::<Signature>(line, number, last) {
        Ok(None) => Ok(None),
        Ok(Some(Signature { format, version })) if format.as_deref() == Some(FORMAT) => {
            match version.unwrap_or_default() {
                version if version == VERSION => parse(line, number, last),
                version => bail!(
                    "the trace has version {version}, and this release reads the number {VERSION}"
                ),
            }
        }
        _ => Err(Error::new(format!(
            "this is not a trace as the mock writes it, with `\"format\":\"{FORMAT}\"` in a first line of its own"
        ))
        .at(number)),
    }
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(Error::new)?;
    files.retain(|file| Trace::is_named_like(file) && file.is_file());
    files.sort();
    Ok(files)
}

fn name_of(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

impl Trace {
    /// Reads a folder that `HCCL_MOCK_TRACE` named, or a single file of one.
    ///
    /// # Errors
    /// If the folder holds no trace, or a file cannot be [added](Self::add).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let files = match path.as_ref() {
            folder if folder.is_dir() => files_in(folder)?,
            file => vec![file.to_owned()],
        };
        if files.is_empty() {
            bail!(
                "the folder holds no trace (*.jsonl); run the program on the mock with HCCL_MOCK_TRACE set to it"
            );
        }
        let mut trace = Self::default();
        for file in files {
            let name = name_of(&file);
            let input = File::open(file).map_err(|error| Error::new(error).in_file(&name))?;
            trace.add(&name, input)?;
        }
        if trace.processes.is_empty() {
            bail!("the trace is empty; was the disk full when the program ran?");
        }
        Ok(trace)
    }

    /// Whether `file` is named as the mock names a process's trace: `*.jsonl`, or `*.jsonl.gz` once
    /// it is compressed. Hidden files are not.
    pub fn is_named_like(file: &Path) -> bool {
        let name = name_of(file).to_ascii_lowercase();
        !name.starts_with('.') && name.trim_end_matches(".gz").ends_with(".jsonl")
    }

    /// Adds the trace of one process, which may be compressed with gzip. Messages call it `name`.
    /// A last line that was cut short is left out, with a note in the report.
    ///
    /// # Errors
    /// If a line is malformed, which is named; if the process was added before; or if all processes
    /// together have more than 16,777,216 records.
    pub fn add(&mut self, name: &str, input: impl Read) -> Result<()> {
        crate::input::with_text(input, |text| self.add_text(name, text))
            .map_err(|error| error.in_file(name))
    }

    fn add_text(&mut self, name: &str, text: &str) -> Result<()> {
        // A file system that lost power leaves zeros where the last writes would have been.
        let lines = (1..).zip(text.trim_end_matches('\0').lines());
        let mut lines = lines.filter(|(_, line)| !line.trim().is_empty()).peekable();
        let header = match lines.next() {
            Some((number, line)) => header(line, number, lines.peek().is_none())?,
            None => None,
        };
        let Some(header) = header else {
            self.input_notes
                .push(format!("{name} ends before its first call"));
            return Ok(());
        };
        if let Some(duplicate) = self.processes.iter().find(|it| it.header == header) {
            bail!("it is a copy of {}; remove one of them", duplicate.name);
        }
        let mut records = Vec::new();
        while let Some((number, line)) = lines.next() {
            if self.record_count + records.len() == MAX_RECORDS {
                bail!("the trace is past the limit of {MAX_RECORDS} records; record a shorter run");
            }
            match parse::<Record>(line, number, lines.peek().is_none())? {
                Some(record) => {
                    record.validate().map_err(|error| error.at(number))?;
                    records.push(Record {
                        line: number,
                        ..record
                    });
                }
                None => self
                    .input_notes
                    .push(format!("{name} is cut short in line {number}")),
            }
        }
        self.record_count += records.len();
        let name = name.to_owned();
        self.processes.push(Process {
            name,
            header,
            records,
        });
        Ok(())
    }
}
