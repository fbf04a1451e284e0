//! Writing records to the directory in `HCCL_RS_DUMP`.

use std::path::{Path, PathBuf};

use hccl_records::Record;

use crate::{
    Device, Error, Result, Runtime,
    internal::{Member, log_failure, prelude::*},
};

fn directory() -> Option<PathBuf> {
    let value = std::env::var_os("HCCL_RS_DUMP")?;
    (!value.as_encoded_bytes().trim_ascii().is_empty()).then(|| value.into())
}

fn write(record: &Record, directory: &Path) -> Result<PathBuf> {
    record.write_to(directory).map_err(|error| {
        let what = format!("writing a record to {}", directory.display());
        Error::io(what, error).with_hint("name a directory that this process may write to")
    })
}

/// Writes one record, if the variable is set.
pub fn record(record: &Record) {
    if let Some(directory) = directory() {
        log_failure("HCCL_RS_DUMP", write(record, &directory).map(drop));
    }
}

/// Writes the records of all groups of `device`, if the variable is set. A hang in one group may
/// have its cause in another.
pub fn device(device: Device) {
    if directory().is_some() {
        Member::all_on(device)
            .iter()
            .filter_map(Member::record)
            .for_each(|it| record(&it));
    }
}

impl Runtime {
    /// Writes the recent operations of every communicator, LCCL group and link of this process to
    /// the directory in `HCCL_RS_DUMP`, for `hccl-rs check`. It returns the files.
    ///
    /// Any thread can call it, also while others hang.
    ///
    /// # Errors
    /// `InvalidInput` if the variable is not set, and `Io` if a file cannot be written.
    pub fn dump_records(&'static self) -> Result<Vec<PathBuf>> {
        let directory = directory().ok_or_else(|| {
            Error::invalid(
                "HCCL_RS_DUMP is not set; set it to a directory, or use `dump_records_to`",
            )
        })?;
        self.dump_records_to(directory)
    }

    /// Like [`dump_records`](Self::dump_records), to a directory of your choice.
    pub fn dump_records_to(&'static self, directory: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let members = self.devices()?.into_iter().flat_map(Member::all_on);
        let records = members.filter_map(|member| member.record());
        records.map(|it| write(&it, directory.as_ref())).collect()
    }
}
