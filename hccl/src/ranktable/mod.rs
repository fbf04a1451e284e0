//! Rank tables: the JSON files that tell HCCL where each rank's device is.
//!
//! ```
//! use hccl::{PhysicalId, ranktable::{Entry, Format, RankTable}};
//!
//! let entries = [4, 7].into_iter().enumerate().map(|(rank, card)| {
//!     Entry::new(rank, PhysicalId(card)).with_server_id("node_0")
//! });
//! let table = RankTable::build(Format::V1_0, entries)?;
//! let again: RankTable = table.to_json().parse()?;
//! assert_eq!(again.ranks()[1].physical_id(), PhysicalId(7));
//! # Ok::<(), hccl::Error>(())
//! ```

mod address;
mod backup;
mod build;
mod entry;
mod group_list;
mod object;
mod print;
mod rank_list;
mod rules;
mod server_list;
mod target;
#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    fmt,
    fs::{File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    str::FromStr,
    time::Duration,
};

use serde_json::Value;

use crate::{Error, ErrorKind, Result};
use acl::internal::{Deadline, prelude::*};
use address::Address;
pub use entry::{Entry, Level};
use object::Object;

/// Room for 65,536 ranks, the most that HCCL takes, at 2 KiB each.
const MAX_BYTES: usize = 128 << 20;
const REREAD_PAUSE: Duration = Duration::from_millis(100);

/// The layouts that a rank table can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Version 1.0, for Atlas A2: a `server_list`.
    V1_0,
    /// Version 1.2, for Atlas A3: 1.0 with super pods.
    V1_2,
    /// Version 2.0, for Ascend 950: a `rank_list`, and no servers.
    V2_0,
    /// The old form, with no version: a `group_list` of pods.
    GroupList,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V1_0 => "1.0",
            Self::V1_2 => "1.2",
            Self::V2_0 => "2.0",
            Self::GroupList => "group_list",
        })
    }
}

/// A complete and valid rank table.
///
/// Reading one fails with [`ErrorKind::NotReady`] while it is marked `initializing`, and with
/// [`ErrorKind::InvalidInput`], naming the server, device and field, if it is wrong. The rules
/// that depend on the chip or on HCCL's variables are checked when a communicator or link is made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankTable {
    format: Format,
    /// In rank order.
    entries: Vec<Entry>,
    document: Value,
}

#[expect(clippy::len_without_is_empty, reason = "a table is never empty")]
impl RankTable {
    /// Reads and checks a file of up to 128 MiB.
    ///
    /// # Errors
    /// `Io` if it cannot be read, `NotReady` while it is `initializing`, and `InvalidInput` if it
    /// is wrong.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::try_read(path.as_ref()).map_err(|failure| failure.error)
    }

    /// Like [`read`](Self::read), but waits while the file is missing, half written or still
    /// `initializing`.
    ///
    /// # Errors
    /// `Timeout` if that lasts for `timeout`, and otherwise those of `read`.
    pub fn wait_for(path: impl AsRef<Path>, timeout: Duration) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        let mut announced = false;
        loop {
            let error = match Self::try_read(path.as_ref()) {
                Err(failure) if failure.is_transient => failure.error,
                outcome => return outcome.map_err(|failure| failure.error),
            };
            if !std::mem::replace(&mut announced, true) {
                tracing::warn!("waiting up to {timeout:?}: {error}");
            }
            if !deadline.pause(REREAD_PAUSE) {
                let hint = format!("gave up waiting for it after {timeout:?}");
                return Err(error.with_kind(ErrorKind::Timeout).with_hint(hint));
            }
        }
    }

    /// Builds a table from one entry per rank, in any order, and checks it as if it were read.
    ///
    /// Every format but 2.0 needs server ids. Fields that the format lacks are left out.
    ///
    /// # Errors
    /// `InvalidInput`, naming the entry and the field, if the entries break a rule of the format.
    pub fn build(format: Format, entries: impl IntoIterator<Item = Entry>) -> Result<Self> {
        let mut entries: Vec<_> = entries.into_iter().collect();
        entries.sort_by_key(Entry::rank);
        let table = Self::from_document(build::document(format, &entries), "the new rank table")?;
        let moved = |(given, got): &(&Entry, &Entry)| {
            (given.rank, given.physical_id, &given.server_id)
                != (got.rank, got.physical_id, &got.server_id)
        };
        match entries.iter().zip(&table.entries).find(moved) {
            Some((given, _)) if format == Format::GroupList => Err(Error::invalid(format!(
                "{} cannot be rank {} of a group_list, whose ranks follow from sorting by \
                 server_id and then device_id; use format 1.0",
                given.location(),
                given.rank
            ))),
            _ => Ok(table),
        }
    }

    /// The table in its own format, with every value of the type that HCCL demands. Fields that
    /// this crate does not know are kept, and follow the known ones.
    pub fn to_json(&self) -> String {
        print::pretty(&self.document)
    }

    /// Writes [`to_json`](Self::to_json) to a file, in one step, so that no reader sees half of it.
    ///
    /// # Errors
    /// `Io` if the file's folder is missing or cannot be written.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let write = || {
            let mut file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(path.parent().unwrap_or(path))?;
            file.write_all(self.to_json().as_bytes())?;
            file.persist(path)?;
            Ok(())
        };
        write().map_err(|error| Error::io(format!("writing {}", path.display()), error))
    }

    /// The table of just two of its ranks, which keep their order.
    pub(crate) fn pair(&self, a: usize, b: usize) -> Result<Self> {
        let format = match self.format {
            Format::GroupList => Format::V1_0,
            format => format,
        };
        let renumber = |(rank, old): (usize, usize)| Entry {
            rank,
            ..self.entries[old].clone()
        };
        Self::build(
            format,
            [a.min(b), a.max(b)].into_iter().enumerate().map(renumber),
        )
    }

    /// The table's layout.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The number of ranks, which is at least 1.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// The number of servers. Format 2.0 has none.
    pub fn server_count(&self) -> Option<usize> {
        let servers: Option<HashSet<_>> = self.entries.iter().map(Entry::server_id).collect();
        servers.map(|servers| servers.len())
    }

    /// The entry of one rank, if the table is that large.
    pub fn rank(&self, rank: usize) -> Option<&Entry> {
        self.entries.get(rank)
    }

    /// All entries, in rank order.
    pub fn ranks(&self) -> &[Entry] {
        &self.entries
    }

    fn try_read(path: &Path) -> Result<Self, Failure> {
        let name = format!("rank table {}", path.display());
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Failure {
                is_transient: error.kind() == io::ErrorKind::NotFound,
                error: Error::io(&name, error),
            })?;
        Self::from_bytes(&bytes, &name)
    }

    fn from_bytes(bytes: &[u8], name: &str) -> Result<Self, Failure> {
        if bytes.len() > MAX_BYTES {
            let limit = MAX_BYTES >> 20;
            return Err(Error::invalid(format!("{name} is above the limit of {limit} MiB")).into());
        }
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let document = serde_json::from_str(&text).map_err(|error| Failure {
            is_transient: error.is_eof(),
            error: Error::invalid(format!("{name} is not JSON: {error}")).with_hint(
                if error.is_eof() {
                    "it is empty or cut short"
                } else {
                    "save it as UTF-8, with no comments and no trailing commas"
                },
            ),
        })?;
        Ok(Self::from_document(document, name)?)
    }

    fn from_document(mut document: Value, name: &str) -> Result<Self> {
        let mut root = Object::new(&mut document, name.to_owned())?;
        let status = root.text("status")?;
        if status.as_deref() == Some("initializing") {
            let message = format!("{name} is not ready: its status is \"initializing\"");
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        let format = format_of(&mut root)?;
        match status.as_deref() {
            Some("completed") => {}
            // HCCL does not read it in this format.
            _ if format == Format::V2_0 => root.drop_blank("status")?,
            _ => return Err(root.wrong("status", "\"completed\"")),
        }
        let mut entries = match format {
            Format::V1_0 | Format::V1_2 => server_list::read(&mut root, format),
            Format::V2_0 => rank_list::read(&mut root),
            Format::GroupList => group_list::read(&mut root),
        }?;
        entries.sort_by_key(Entry::rank);
        rules::check(format, &entries).map_err(|problem| root.problem(problem))?;
        Ok(Self {
            format,
            entries,
            document,
        })
    }
}

impl FromStr for RankTable {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        Self::from_bytes(json.as_bytes(), "rank table").map_err(|failure| failure.error)
    }
}

fn format_of(root: &mut Object<'_>) -> Result<Format> {
    let format = match root.text("version")?.as_deref() {
        None | Some("Standard") if root.has("group_list") => return Ok(Format::GroupList),
        // A tool that takes the bare number 1.0 for a number saves it as 1.
        Some("1.0" | "1") => Format::V1_0,
        Some("1.2") => Format::V1_2,
        Some("2.0" | "2") => Format::V2_0,
        _ => return Err(root.wrong("version", "\"1.0\", \"1.2\" or \"2.0\"")),
    };
    root.set("version", format.to_string());
    Ok(format)
}

/// A failed reading, and whether a later one may succeed because the file is still being written.
struct Failure {
    error: Error,
    is_transient: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let is_transient = error.kind() == ErrorKind::NotReady;
        Self {
            error,
            is_transient,
        }
    }
}
