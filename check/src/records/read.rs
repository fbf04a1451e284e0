//! Finds the files of records, and reads them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::path::Path;

use hccl_records::{FILE_SUFFIX, Record, VERSION};
use serde::Deserialize;

use super::Records;
use crate::error::{Error, Result, bail};
use crate::input::{self, name_of};
use crate::memory;

/// Several times the record of a rank that has exchanged messages with the most peers.
const MAX_FILE_BYTES: u64 = 1 << 26;
/// The most ranks of all groups together. A comparison takes memory also for those with no file.
const MAX_RANKS: usize = 1 << 22;

/// What every version of the format has.
#[derive(Deserialize)]
#[serde(expecting = "a record, which is an object with a `version`")]
struct Versioned {
    version: u64,
}

/// The record in `text`, or `None` if the text is empty or cut short.
fn parse(text: &str) -> Result<Option<Record>> {
    // A file system that lost power leaves zeros where the last writes would have been.
    let text = text.trim_end_matches('\0');
    let Versioned { version } = match serde_json::from_str(text) {
        Err(error) if error.is_eof() => return Ok(None),
        outcome => outcome?,
    };
    if version != u64::from(VERSION) {
        bail!(
            "it is a record of version {version}, and this release reads version {VERSION}; check \
             it with the release that wrote it"
        );
    }
    let record: Record = serde_json::from_str(text)?;
    record.validate().map_err(Error::new)?;
    Ok(Some(record))
}

fn read(path: &Path) -> Result<Option<Record>> {
    let file = File::open(path).map_err(Error::new)?;
    if file.metadata().map_err(Error::new)?.len() > MAX_FILE_BYTES {
        bail!("it holds more than 64 MiB, which no record does; move it out of the folder");
    }
    input::with_text(file, parse)
}

/// Of two records of one rank, the greater is the one to keep.
fn recency(record: &Record) -> (bool, u64, u64, bool) {
    let has_failed = record.failure.is_some();
    (
        !record.is_stale,
        record.time_ms,
        record.collectives,
        has_failed,
    )
}

/// `files` are the records with their files' names, in order of group.
fn check_groups(files: &[(String, Record)]) -> Result<()> {
    let mut ranks = 0;
    for group in files.chunk_by(|(_, a), (_, b)| a.group == b.group) {
        let (first_name, first) = &group[0];
        let differs = |(_, other): &&(String, Record)| {
            other.size != first.size || other.library != first.library
        };
        if let Some((name, _)) = group.iter().find(differs) {
            bail!(
                "{first_name} and {name} are of one group, but differ in its size or library; keep \
                 only the files of one run"
            );
        }
        ranks += first.size;
    }
    if ranks > MAX_RANKS {
        bail!("its groups have {ranks} ranks in all, and the limit is {MAX_RANKS}; check fewer");
    }
    Ok(())
}

impl Records {
    /// Reads a folder that `HCCL_RS_DUMP` named, or a single file of one. Of several records of one
    /// rank and group, the newest counts. A file that is empty or cut short makes the report
    /// incomplete.
    ///
    /// # Errors
    /// If there is no whole record, or a file is malformed, of another version or above 64 MiB.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let files = input::files_at(path.as_ref(), Self::is_named_like)?;
        if files.is_empty() {
            bail!(
                "the folder holds no record (*{FILE_SUFFIX}); run the job with HCCL_RS_DUMP set \
                 to it"
            );
        }
        let mut newest = BTreeMap::new();
        let mut gaps = Vec::new();
        let mut input_notes = Vec::new();
        let mut entries = 0;
        for file in files {
            let name = name_of(&file);
            let Some(record) = read(&file).map_err(|error| error.in_file(&name))? else {
                gaps.push(format!(
                    "{name} is empty or cut short, so its record is lost; copy it again"
                ));
                continue;
            };
            entries += record.entries.len();
            memory::require_margin(entries)?;
            let key = (record.group, record.rank);
            let mut new = (name, record);
            match newest.entry(key) {
                Entry::Vacant(vacant) => _ = vacant.insert(new),
                Entry::Occupied(mut occupied) => {
                    let kept = occupied.get_mut();
                    if recency(&new.1) > recency(&kept.1) {
                        std::mem::swap(kept, &mut new);
                    }
                    input_notes.push(format!(
                        "{} was left out, since {} is of the same rank and group, and no older",
                        new.0, kept.0
                    ));
                }
            }
        }
        if newest.is_empty() {
            bail!("{}", gaps[0]);
        }
        let files = Vec::from_iter(newest.into_values());
        check_groups(&files)?;
        Ok(Self {
            records: files.into_iter().map(|(_, record)| record).collect(),
            gaps,
            input_notes,
        })
    }

    /// Whether `file` is named as a record is: `*.hccl-record.json`, and then `.gz` once it is
    /// compressed. Hidden files are not.
    pub fn is_named_like(file: &Path) -> bool {
        input::has_suffix(file, FILE_SUFFIX)
    }
}
