//! Writes this process's records to its file.
//!
//! Each record is written whole and at once, so a crash loses nothing and needs no handler. If a
//! write fails, the file's first line is marked, so that the checker does not pass the rest.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{self, Path, PathBuf},
    process,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::{
    process::{Resource, getrlimit},
    time::{ClockId, clock_gettime},
};
use serde_json::{Value, json};

/// The first line, up to the digit that says whether records were lost.
const HEADER_START: &str = r#"{"format":"hccl-mock-trace","version":2,"lost":"#;
/// The format allows this many ids. They are all given anew when they run out.
const MAX_BODIES: usize = 1 << 16;
/// How long the record of an exit waits for other threads' records.
const EXIT_LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Nanoseconds of the clock that all processes of the host share.
pub(super) fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub(super) struct Record {
    /// When the call took effect.
    pub(super) time: u64,
    /// When it began.
    pub(super) since: u64,
    pub(super) task: Option<u64>,
    /// The other keys, as a JSON object. They stay the same when a loop repeats the call.
    pub(super) body: String,
}

struct TraceFile {
    path: PathBuf,
    file: File,
    /// How much more `ulimit -f` allows. A write beyond that would kill the process.
    bytes_left: u64,
    record_count: u64,
    /// The id of each body that has been written.
    ids: HashMap<String, usize>,
}

impl TraceFile {
    fn create(folder: &Path) -> io::Result<Self> {
        let pid = process::id();
        let time = now();
        let create = |name: String| {
            let path = folder.join(name);
            File::create_new(&path).map(|file| (path, file))
        };
        let (path, file) =
            create(format!("{pid}.jsonl")).or_else(|_| create(format!("{pid}-{time}.jsonl")))?;
        let mut trace = Self {
            path,
            file,
            bytes_left: getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX),
            record_count: 0,
            ids: HashMap::new(),
        };
        let program = env::current_exe().unwrap_or_default();
        let program = json!(program.file_name().unwrap_or_default().to_string_lossy());
        trace.write_line(format!(
            r#"{HEADER_START}0,"pid":{pid},"program":{program},"t":{time}}}"#
        ))?;
        Ok(trace)
    }

    fn write_line(&mut self, line: String) -> io::Result<()> {
        let line = line + "\n";
        let bytes_left = self.bytes_left.checked_sub(line.len() as u64);
        self.bytes_left = bytes_left.ok_or(io::ErrorKind::FileTooLarge)?;
        self.file.write_all(line.as_bytes())
    }

    fn write(&mut self, record: Record) -> io::Result<()> {
        let Record {
            time,
            since,
            task,
            body,
        } = record;
        self.record_count += 1;
        let n = self.record_count;
        if let Some(id) = self.ids.get(&body) {
            let duration = time - since;
            return self.write_line(format!(
                "[{n},{id},{time},{duration},{}]",
                Value::from(task)
            ));
        }
        if self.ids.len() == MAX_BODIES {
            self.ids.clear();
        }
        let id = self.ids.len();
        let mut line = format!(r#"{{"n":{n},"id":{id},"t":{time},"#);
        if since != time {
            line += &format!(r#""since":{since},"#);
        }
        if let Some(task) = task {
            line += &format!(r#""task":{task},"#);
        }
        line += &body[1..];
        self.ids.insert(body, id);
        self.write_line(line)
    }

    /// Overwrites a byte, which needs no room on most file systems. Where it fails too, the file is
    /// emptied, and the checker does not pass an empty file either.
    fn mark_lost(&self) -> io::Result<()> {
        let marked = self.file.write_all_at(b"1", HEADER_START.len() as u64);
        marked.or_else(|_| fs::write(&self.path, ""))
    }
}

struct State {
    /// The process that made the file. A forked child makes its own.
    pid: u32,
    file: TraceFile,
    /// Nothing is written after a failure, because a gap would show races that are not there.
    has_failed: bool,
}

pub(super) struct TraceWriter {
    folder: PathBuf,
    state: Mutex<State>,
}

impl TraceWriter {
    /// The file is made now, while a failure can still stop the program.
    pub(super) fn new(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let folder = path::absolute(folder)?;
        let state = Mutex::new(State {
            pid: process::id(),
            file: TraceFile::create(&folder)?,
            has_failed: false,
        });
        Ok(Self { folder, state })
    }

    pub(super) fn write(&self, record: Record) {
        self.write_locked(&mut self.state.lock(), record);
    }

    /// A forked child that has made no call has no file, and may have inherited the lock held.
    pub(super) fn write_at_exit(&self, record: Record) {
        if let Some(mut state) = self.state.try_lock_for(EXIT_LOCK_TIMEOUT)
            && state.pid == process::id()
        {
            self.write_locked(&mut state, record);
        }
    }

    fn write_locked(&self, state: &mut State, record: Record) {
        if state.has_failed {
            return;
        }
        // If a child cannot make its own file, its parent's is marked.
        let write = || {
            if state.pid != process::id() {
                state.file = TraceFile::create(&self.folder)?;
                state.pid = process::id();
            }
            state.file.write(record)
        };
        let Err(error) = write() else {
            return;
        };
        state.has_failed = true;
        let folder = self.folder.display();
        let mut stderr = io::stderr();
        let _ = writeln!(
            stderr,
            "hccl-mock: the trace in {folder} is incomplete: {error}"
        );
        if let Err(error) = state.file.mark_lost() {
            // Only a failed run can now keep the trace from passing for a whole one.
            let _ = writeln!(
                stderr,
                "hccl-mock: stopping, as it cannot be marked so: {error}"
            );
            process::abort();
        }
    }
}
