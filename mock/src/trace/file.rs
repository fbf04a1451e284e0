//! The file of this process's records.
//!
//! Each record is written whole and at once, so a crash loses nothing and needs no handler.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    path::{self, Path, PathBuf},
    process,
};

use parking_lot::Mutex;
use rustix::{
    fs::Access,
    time::{ClockId, clock_gettime},
};
use serde_json::{Value, json};

/// Nanoseconds of the clock that all processes of the host share.
pub(super) fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub(super) struct Folder {
    path: PathBuf,
    /// The process that opened the file, so that a forked child makes its own. No file after a
    /// failure, because a trace with a gap would show races that are not there.
    file: Mutex<Option<(u32, Option<File>)>>,
}

impl Folder {
    pub(super) fn new(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        rustix::fs::access(path, Access::WRITE_OK)?;
        Ok(Self {
            path: path::absolute(path)?,
            file: Mutex::new(None),
        })
    }

    fn create(&self, pid: u32) -> io::Result<File> {
        let time = now();
        let named = |name: String| File::create_new(self.path.join(name));
        let mut file =
            named(format!("{pid}.jsonl")).or_else(|_| named(format!("{pid}-{time}.jsonl")))?;
        let program = env::current_exe().unwrap_or_default();
        let program = program.file_name().unwrap_or_default().to_string_lossy();
        let program = json!(program);
        // Written as text, since `json!` would sort the keys and the manual shows this order.
        let header = format!(
            r#"{{"format":"hccl-mock-trace","version":1,"pid":{pid},"program":{program},"t":{time}}}"#
        );
        file.write_all(format!("{header}\n").as_bytes())?;
        Ok(file)
    }

    pub(super) fn write(&self, record: &Value) {
        let (line, pid) = (format!("{record}\n"), process::id());
        let complain = |error: io::Error| {
            let path = self.path.display();
            let _ = writeln!(
                io::stderr(),
                "hccl-mock: the trace in {path} ends here: {error}"
            );
        };
        let mut state = self.file.lock();
        state.take_if(|(owner, _)| *owner != pid);
        let (_, file) = state.get_or_insert_with(|| (pid, self.create(pid).map_err(complain).ok()));
        file.take_if(|file| file.write_all(line.as_bytes()).map_err(complain).is_err());
    }
}
