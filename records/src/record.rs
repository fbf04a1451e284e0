//! One rank's record of one group. Its JSON form is a stored format.

use std::{borrow::Cow, fmt};

use serde::{Deserialize, Serialize};

/// The version of the JSON form.
pub const VERSION: u32 = 1;
/// How the name of a file with one record ends.
pub const FILE_SUFFIX: &str = ".hccl-record.json";
/// The most ranks that a record's group may have.
const MAX_SIZE: usize = 1 << 18;

/// One rank's recent calls on one communicator, LCCL group or link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// [`VERSION`].
    pub version: u32,
    /// The same for a group and its sub-groups.
    pub job: u64,
    /// The same on all ranks of the group, and different for every group.
    pub group: u64,
    /// The group's name.
    pub name: String,
    /// What runs its calls.
    pub library: Library,
    /// This rank's number in the group.
    pub rank: usize,
    /// The group's number of ranks.
    pub size: usize,
    /// For a sub-group, each rank's number in the job.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub job_ranks: Vec<usize>,
    /// A random number for the rank's process. With `device`, it tells which records are one
    /// rank's.
    pub process: u64,
    /// The process's id, and the name of its host.
    pub pid: u32,
    /// See `pid`.
    pub host: String,
    /// The logical id of the rank's device.
    pub device: usize,
    /// When it was taken, in milliseconds since 1970.
    pub time_ms: u64,
    /// Whether the rank has left the group, and so will make no more calls.
    pub is_closed: bool,
    /// Whether the rank may have made calls that it could not record, as through a raw handle.
    pub is_incomplete: bool,
    /// Whether this is only what another rank last heard of this one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stale: bool,
    /// Why the communicator has failed on this rank.
    pub failure: Option<String>,
    /// The ranks of the group whose processes are known to have died.
    pub dead: Vec<usize>,
    /// How many collectives the rank has called.
    pub collectives: u64,
    /// How many sends and receives it has called, for the peers with any.
    pub messages: Vec<Messages>,
    /// Its recent calls, the oldest first. Some may be left out.
    pub entries: Vec<Entry>,
}

/// What runs a group's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Library {
    /// An HCCL communicator.
    #[default]
    Hccl,
    /// An LCCL group.
    Lccl,
    /// A one-sided link, whose calls need no call of the peer's.
    Link,
}

/// How many messages a rank has exchanged with one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Messages {
    /// The other rank.
    pub peer: usize,
    /// The sends to it.
    pub sent: u64,
    /// The receives from it.
    pub received: u64,
}

/// One call, or one item of a batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Its number on its [`Channel`], from 1.
    pub sequence: u64,
    /// What was called.
    pub operation: Operation,
    /// The elements in one rank's part. For uneven parts, those of all.
    pub count: u64,
    /// The elements' type, such as `f32`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_type: Option<Cow<'static, str>>,
    /// How they are combined.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reduction: Option<Reduction>,
    /// The root, or the other rank of a transfer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<usize>,
    /// Its place in a batch of sends and receives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<Batch>,
    /// A hash of all that the ranks must agree on, in this and every earlier call of its channel.
    pub digest: u64,
    /// The stream's number in its process.
    pub stream: u32,
    /// It rises with each call on its stream, whatever the group. Across streams it follows the
    /// time.
    pub order: u64,
    /// When it was called, in milliseconds since 1970.
    pub time_ms: u64,
    /// Whether a graph has replayed it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_replay: bool,
    /// Whether the call has not returned, since it is connecting to its peers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_connecting: bool,
    /// Whether it is known to have finished.
    pub is_finished: bool,
}

macro_rules! operations {
    ($($variant:ident = $name:literal,)*) => {
        /// An operation, by the name of its method.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Operation {
            $(#[doc = concat!("`", $name, "`")] #[serde(rename = $name)] $variant,)*
        }

        impl Operation {
            /// All of them, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The method's name.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

operations! {
    AllReduce = "all_reduce",
    AllReduceQuantized = "all_reduce_quantized",
    Reduce = "reduce",
    ReduceScatter = "reduce_scatter",
    ReduceScatterV = "reduce_scatter_v",
    Broadcast = "broadcast",
    Scatter = "scatter",
    AllGather = "all_gather",
    AllGatherV = "all_gather_v",
    AllToAll = "all_to_all",
    AllToAllStrided = "all_to_all_strided",
    AllToAllV = "all_to_all_v",
    AllToAllVc = "all_to_all_vc",
    Barrier = "barrier",
    Send = "send",
    Recv = "recv",
    Put = "put",
    Get = "get",
}

/// The operator of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
}

impl Reduction {
    /// All of them, in order.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        ["sum", "prod", "max", "min"][self as usize]
    }
}

/// Where an item stands in its batch. The items of one batch do not wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Batch {
    /// It begins a batch.
    First,
    /// It is of the same batch as the entry before it.
    Next,
}

/// A sequence of calls in which the nth of one rank meets the nth of the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Channel {
    /// The group's collectives. A link's transfers are numbered here too.
    Collectives,
    /// The sends of one rank to another, and the other's receives of them.
    Messages {
        /// The sender.
        from: usize,
        /// The receiver.
        to: usize,
    },
}

impl Record {
    /// Says what is wrong with a record that comes from outside the process.
    pub fn validate(&self) -> Result<(), String> {
        let size = self.size;
        if !(1..=MAX_SIZE).contains(&size) {
            return Err(format!("its size is {size}, but must be 1 to {MAX_SIZE}"));
        }
        if !self.job_ranks.is_empty() && self.job_ranks.len() != size {
            return Err(format!("its `job_ranks` are not {size}"));
        }
        let has_no_peer = |entry: &Entry| entry.is_message() && entry.peer.is_none();
        if self.entries.iter().any(has_no_peer) {
            return Err("a send or receive has no `peer`".into());
        }
        let peers = self.entries.iter().filter_map(|entry| entry.peer);
        let mut ranks = peers
            .chain(self.messages.iter().map(|messages| messages.peer))
            .chain(self.dead.iter().copied())
            .chain([self.rank]);
        match ranks.find(|&rank| rank >= size) {
            Some(rank) => Err(format!("it names rank {rank} of a group of {size}")),
            None => Ok(()),
        }
    }

    /// The channel of one of its entries.
    pub fn channel_of(&self, entry: &Entry) -> Channel {
        let peer = entry.peer.unwrap_or_default();
        let (from, to) = match entry.operation {
            Operation::Send => (self.rank, peer),
            Operation::Recv => (peer, self.rank),
            _ => return Channel::Collectives,
        };
        Channel::Messages { from, to }
    }

    /// How many calls the rank has made on `channel`.
    pub fn calls_on(&self, channel: Channel) -> u64 {
        let with = |peer| self.messages.iter().find(|messages| messages.peer == peer);
        match channel {
            Channel::Collectives => self.collectives,
            Channel::Messages { from, to } if from == self.rank => with(to).map_or(0, |it| it.sent),
            Channel::Messages { from, .. } => with(from).map_or(0, |it| it.received),
        }
    }

    /// The number in the job of a rank of its group.
    pub fn job_rank(&self, rank: usize) -> usize {
        self.job_ranks.get(rank).copied().unwrap_or(rank)
    }

    /// A rank of its group, for messages: "rank 1", or "rank 1 (rank 5 of the job)".
    pub fn name_rank(&self, rank: usize) -> String {
        match self.job_rank(rank) {
            same if same == rank => format!("rank {rank}"),
            in_job => format!("rank {rank} (rank {in_job} of the job)"),
        }
    }

    /// One of its entries, for messages: `collective #3, barrier(), of "tp"`.
    pub fn name_call(&self, entry: &Entry) -> String {
        let kind = match self.library {
            Library::Link => "transfer",
            _ if entry.is_message() => "message",
            _ => "collective",
        };
        format!("{kind} #{}, {entry}, of {:?}", entry.sequence, self.name)
    }
}

impl Entry {
    /// Whether it is a send or a receive.
    pub fn is_message(&self) -> bool {
        matches!(self.operation, Operation::Send | Operation::Recv)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let elements = |data_type| format!("{} x {data_type}", self.count);
        let peer = |peer| match self.operation {
            Operation::Send | Operation::Put => format!("to rank {peer}"),
            Operation::Recv | Operation::Get => format!("from rank {peer}"),
            _ => format!("root {peer}"),
        };
        let arguments = [
            self.data_type.as_ref().map(elements),
            self.reduction.map(|reduction| reduction.name().to_owned()),
            self.peer.map(peer),
            self.batch.map(|_| "in a batch".to_owned()),
        ];
        let arguments = Vec::from_iter(arguments.into_iter().flatten());
        write!(f, "{}({})", self.operation.name(), arguments.join(", "))
    }
}
