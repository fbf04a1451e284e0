//! The file from which HCCL reads a rank table.
//!
//! HCCL resolves the path and wants it to end in `.json`, so a file with no name will not do.

use std::{
    ffi::CString,
    fs,
    io::{self, Write},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
    time::Duration,
};

use acl::internal::spawn_named;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::inotify::{self, CreateFlags, WatchFlags},
    io::retry_on_intr,
};
use tempfile::TempPath;

/// From 8.5 on, HCCL opens the file once. This leaves time for an older one to open it again.
const REMOVAL_DELAY: Duration = Duration::from_millis(200);

/// Writes `text` to a file, which is removed when it has been read, or when the first result is
/// dropped. So a process that is killed while it waits for its peers leaves nothing behind.
pub(super) fn write(text: &str) -> io::Result<(TempPath, CString)> {
    let mut file = tempfile::NamedTempFile::with_suffix(".json")?;
    file.write_all(text.as_bytes())?;
    let path = file.into_temp_path();
    if let Err(error) = remove_once_read(&path) {
        tracing::debug!(%error, "the rank table's file stays until the init returns");
    }
    let c_path = CString::new(path.as_os_str().as_bytes())?;
    Ok((path, c_path))
}

fn remove_once_read(path: &Path) -> io::Result<()> {
    let events = inotify::init(CreateFlags::CLOEXEC)?;
    inotify::add_watch(
        &events,
        path,
        WatchFlags::CLOSE_NOWRITE | WatchFlags::DELETE_SELF,
    )?;
    let path = path.to_owned();
    let remove = move || wait_until_read(&events).and_then(|()| fs::remove_file(path));
    spawn_named("hccl-table", remove).map_err(io::Error::other)?;
    Ok(())
}

/// It also returns when the file has been removed.
fn wait_until_read(events: &OwnedFd) -> io::Result<()> {
    let delay = Timespec::try_from(REMOVAL_DELAY).map_err(io::Error::other)?;
    retry_on_intr(|| rustix::io::read(events, &mut [0u8; 256][..]))?;
    retry_on_intr(|| poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&delay)))?;
    Ok(())
}
