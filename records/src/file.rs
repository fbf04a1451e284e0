//! Writing a record to a file.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use crate::{FILE_SUFFIX, Record};

/// The most characters of a group's name that a file's name takes.
const MAX_NAME: usize = 40;

impl Record {
    /// Writes it into `directory`, in place of the rank's earlier record of the same group. A
    /// reader never finds half a file.
    pub fn write_to(&self, directory: &Path) -> io::Result<PathBuf> {
        let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
        let name = String::from_iter(self.name.chars().take(MAX_NAME).map(plain));
        let Self { group, rank, .. } = self;
        let path = directory.join(format!("{name}-{group:016x}-rank{rank}{FILE_SUFFIX}"));
        fs::create_dir_all(directory)?;
        // As `File::create` does, so that the user's umask decides who may read it.
        let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let mut file = tempfile::Builder::new()
            .permissions(permissions)
            .tempfile_in(directory)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.persist(&path)?;
        Ok(path)
    }
}
