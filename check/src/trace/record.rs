//! The lines of a trace file.

use std::{
    ops::{Deref, Range},
    sync::Arc,
};

use serde::Deserialize;

use crate::error::{Error, Result, bail};

pub(super) const FORMAT: &str = "hccl-mock-trace";
pub(super) const NEWEST_VERSION: u64 = 2;
const MAX_RANKS: u32 = 1 << 16;

/// The first line, as far as every version agrees on it.
#[derive(Deserialize)]
pub(super) struct Signature {
    pub format: Option<String>,
    pub version: Option<serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Header {
    pub version: u64,
    pub pid: u32,
    pub program: String,
    pub t: u64,
    /// The mock overwrites the 0 when it cannot write a record.
    #[serde(default)]
    pub lost: u8,
}

/// An address and a size in bytes.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "(u64, u64)")]
pub(super) struct Span(u64, u64);

impl TryFrom<(u64, u64)> for Span {
    type Error = Error;

    fn try_from((start, size): (u64, u64)) -> Result<Self> {
        match start.checked_add(size) {
            Some(end) => Ok(Self(start, end)),
            None => bail!("{size} bytes at {start:#x} run past the end of the address space"),
        }
    }
}

impl Span {
    pub fn range(self) -> Range<u64> {
        self.0..self.1
    }
}

/// A rank of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "(u64, u32, u32)")]
pub(super) struct Member {
    pub comm: u64,
    pub rank: u32,
    pub ranks: u32,
}

impl TryFrom<(u64, u32, u32)> for Member {
    type Error = Error;

    fn try_from((comm, rank, ranks): (u64, u32, u32)) -> Result<Self> {
        if ranks > MAX_RANKS {
            bail!("a communicator of {ranks} ranks is past the limit of {MAX_RANKS}");
        }
        if rank >= ranks {
            bail!("there is no rank {rank} in a communicator of {ranks}");
        }
        Ok(Self { comm, rank, ranks })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Memory {
    Device,
    /// Pinned. The trace does not show the host's writes to it, so it counts as written.
    Host,
    /// Physical memory behind a mapping. It may have been written through another.
    Mapped,
}

/// Ranges of one process's memory.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Ranges {
    pub reads: Vec<Span>,
    pub writes: Vec<Span>,
}

/// A peer, and a description of the data on which both ends must agree.
pub(super) type Message = (u32, String);

/// How a stream's operation involves other ranks.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Peers {
    Collective {
        /// The arguments on which all ranks must agree.
        terms: String,
        /// The ranks whose data this one receives, unless it is all of them.
        from: Option<Vec<u32>>,
    },
    Messages {
        sends: Vec<Message>,
        recvs: Vec<Message>,
    },
    Remote {
        peer: u32,
        #[serde(flatten)]
        ranges: Ranges,
    },
}

impl Peers {
    pub fn is_single_send(&self) -> bool {
        matches!(self, Self::Messages { sends, recvs } if sends.len() == 1 && recvs.is_empty())
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum Action {
    Alloc {
        span: Span,
        memory: Memory,
        /// Whether it is a block from which PyTorch cuts its tensors.
        #[serde(default)]
        torch: bool,
    },
    Free {
        address: u64,
    },
    /// The host itself uses memory.
    Copy(Ranges),
    Work {
        stream: u32,
        #[serde(flatten)]
        ranges: Ranges,
        member: Option<Member>,
        peers: Option<Peers>,
        /// The number of a captured kernel.
        kernel: Option<u64>,
    },
    /// What a kernel that the stream's next call queues will use, in place of what it declares.
    Touched {
        stream: u32,
        kernel: Option<u64>,
        #[serde(flatten)]
        ranges: Ranges,
    },
    Record {
        stream: u32,
        event: u64,
    },
    Wait {
        stream: u32,
        event: u64,
    },
    /// The host has waited for the work that a stream, an event or else the device had at `since`.
    Sync {
        stream: Option<u32>,
        event: Option<u64>,
    },
    /// As `Sync`, and the stream is gone.
    EndStream {
        stream: u32,
    },
    /// A wait of the host, or a task, ended with an error.
    Failure,
    Join {
        member: Member,
    },
    Leave {
        member: Member,
    },
    /// With a `stream`, the `task` that it is running gives the signal.
    Signal {
        token: String,
        stream: Option<u32>,
    },
    Await {
        token: String,
    },
    Capture {
        stream: u32,
    },
    Graph {
        stream: u32,
        graph: u64,
    },
    Replay {
        stream: u32,
        graph: u64,
    },
    /// The stream ran `task` from `since` to `t`.
    Ran {
        stream: u32,
    },
    /// The process has called `exit`.
    Exit,
}

/// A line that is an object.
#[derive(Deserialize)]
pub(super) struct FullLine {
    /// Its number among the records, from 1. Version 1 has none.
    pub n: Option<u64>,
    /// The number by which later lines repeat its body.
    pub id: Option<u16>,
    t: u64,
    since: Option<u64>,
    task: Option<u64>,
    thread: u32,
    device: Option<u32>,
    #[serde(default)]
    call: String,
    #[serde(default)]
    detail: String,
    #[serde(default)]
    internal: bool,
    #[serde(flatten)]
    action: Action,
}

impl FullLine {
    pub fn into_record(self, line: usize) -> Result<Record> {
        if self.since > Some(self.t) {
            bail!("`since` is later than `t`");
        }
        let body = Body {
            thread: self.thread,
            device: self.device,
            call: self.call,
            detail: self.detail,
            internal: self.internal,
            action: self.action,
        };
        body.validate()?;
        Ok(Record {
            t: self.t,
            began: self.since.unwrap_or(self.t),
            task: self.task,
            line,
            body: Arc::new(body),
        })
    }
}

/// What stays the same when a loop repeats a call.
#[derive(Debug)]
pub(super) struct Body {
    pub thread: u32,
    /// The device of its stream, or else the thread's current one.
    pub device: Option<u32>,
    /// The C function.
    pub call: String,
    pub detail: String,
    /// Whether a library made this wait, signal, await or work for itself, unknown to the program.
    pub internal: bool,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub(super) struct Record {
    /// When the call took effect, in nanoseconds of the host's monotonic clock.
    pub t: u64,
    /// When the call began. It is earlier than `t` if the call waits.
    pub began: u64,
    /// The position on its stream of the last task that the call queued.
    pub task: Option<u64>,
    pub line: usize,
    pub body: Arc<Body>,
}

impl Deref for Record {
    type Target = Body;

    fn deref(&self) -> &Body {
        &self.body
    }
}

impl Record {
    /// When it first matters. A wait covers the work that was queued when it began.
    pub fn first_time(&self) -> u64 {
        if self.is_wait() { self.began } else { self.t }
    }
}

impl Body {
    pub fn is_wait(&self) -> bool {
        matches!(self.action, Action::Sync { .. } | Action::EndStream { .. })
    }

    pub fn is_query(&self) -> bool {
        matches!(&*self.call, "aclrtQueryEventStatus" | "aclrtStreamQuery")
    }

    pub fn is_one_sided(&self) -> bool {
        matches!(
            self.action,
            Action::Work {
                peers: Some(Peers::Remote { .. }),
                ..
            }
        )
    }

    pub fn is_kernel(&self) -> bool {
        matches!(
            &*self.call,
            "hcclMockLaunchKernel" | "hcclMockDeclareKernel"
        ) || self.call.starts_with("aclnn")
    }

    /// Whether it only moves or converts data within one rank.
    pub fn is_copy(&self) -> bool {
        let operator = self.call.strip_prefix("aclnn");
        self.call.starts_with("aclrtMemcpy")
            || matches!(
                operator,
                Some("Cast" | "Cat" | "ConstantPadNd" | "InplaceCopy")
            )
    }

    /// The call, in a line.
    pub fn text(&self) -> String {
        match self.detail.as_str() {
            "" => self.call.clone(),
            detail => format!("{}({detail})", self.call),
        }
    }

    fn validate(&self) -> Result<()> {
        let Action::Work {
            member,
            peers: Some(peers),
            ..
        } = &self.action
        else {
            return Ok(());
        };
        let Some(Member { ranks, .. }) = member else {
            bail!("`peers` needs `member`");
        };
        let highest = match peers {
            Peers::Collective { from, .. } => from.iter().flatten().max(),
            Peers::Messages { sends, recvs } => sends.iter().chain(recvs).map(|it| &it.0).max(),
            Peers::Remote { peer, .. } => Some(peer),
        };
        match highest.filter(|peer| *peer >= ranks) {
            Some(peer) => bail!("there is no rank {peer} in a communicator of {ranks}"),
            None => Ok(()),
        }
    }
}
