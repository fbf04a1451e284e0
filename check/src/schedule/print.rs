//! Prints tasks and schedules as HCCL's checker does.

use std::fmt::{self, Display, Formatter};

use super::Schedule;
use super::fields::{Fields, Kind};
use super::task::Task;
use super::values::{Link, Notify, Slice};

named! {
    /// The two layouts of HCCL's task dump.
    pub enum DumpFormat as "dump format" {
        /// As the checker in the hcomm repository prints it.
        Classic = "classic",
        /// As the checker in the hccl repository prints it.
        Newer = "newer",
    }
}

fn slice_text(slice: &Slice, format: DumpFormat) -> String {
    let Slice {
        buffer,
        offset,
        size,
    } = slice;
    let range = match format {
        DumpFormat::Classic => format!("offset={offset}, size={size}"),
        DumpFormat::Newer => format!("offset={offset:#X}, size={size:#X}"),
    };
    format!("DataSlice[BufferType::{buffer}, {range}]")
}

fn write_task(out: &mut Formatter<'_>, task: &Task, format: DumpFormat) -> fmt::Result {
    if let Task::Opaque(text) = task {
        return out.write_str(text);
    }
    let f = Fields::from(task);
    let newer = format == DumpFormat::Newer;
    let mut parts = Vec::new();
    let mut put = |name: &str, value: Option<String>| {
        parts.extend(value.map(|value| format!("{name}={value}")));
    };
    let number = |value: Option<u32>| value.map(|value| value.to_string());
    let slice = |slice: Option<Slice>| slice.map(|slice| slice_text(&slice, format));
    let link = f
        .link
        .map(|link| format!("link prototyp=LinkProtoStub::{link}"));
    let topic = f.topic.unwrap_or(0).to_string();

    match f.kind {
        Kind::Post | Kind::Wait => {
            let ccu = !newer && f.link == Some(Link::Ccu) && f.notify == Some(Notify::Ccu);
            put("remoteRank", number(f.peer));
            // The vendor's classic format has no field for a topic, so one that is set is printed
            // under the newer format's name.
            let named = newer || f.topic.is_some() && !ccu;
            put("notifyId", named.then(|| topic.clone()));
            put("link", link);
            if ccu {
                put("topicId", Some(topic));
            } else {
                put(
                    "notifyType",
                    f.notify.map(|it| format!("NotifyTypeStub::{it}")),
                );
            }
            put("originated tag", Some(f.tag.unwrap_or_default()));
        }
        Kind::LocalPostToShadow | Kind::LocalWaitFromShadow => {
            let posts = f.kind == Kind::LocalPostToShadow;
            put("neighborRank", number(f.peer));
            put(if posts { "postQid" } else { "waitQid" }, number(f.queue));
            put("topicId", Some(topic));
        }
        _ => {
            put("remoteRank", number(f.peer));
            put("link", link);
            put("topicId", f.topic.and(Some(topic)));
            put("dataType", number(f.dtype.map(|dtype| dtype as u32)));
            put("reduceOp", number(f.reduce.map(|op| op as u32)));
            let list = f.srcs.map(|srcs| {
                let texts: Vec<_> = srcs.iter().map(|src| slice_text(src, format)).collect();
                format!("[{}]", texts.join(","))
            });
            put("srcSlice", slice(f.src).or(list));
            put("dstSlice", slice(f.dst));
            put("localSlice", slice(f.local));
            put("remoteSlice", slice(f.remote));
            put("loopGroupIdx", number(f.group));
            put("loopIdx", number(f.index));
        }
    }
    match format {
        DumpFormat::Classic => write!(out, "{}[{}]", f.kind, parts.join(", ")),
        DumpFormat::Newer => write!(out, "[{}]:[{}]", f.kind, parts.join(", ")),
    }
}

impl Display for Task {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write_task(out, self, DumpFormat::Classic)
    }
}

impl Display for Slice {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.write_str(&slice_text(self, DumpFormat::Classic))
    }
}

impl Task {
    /// A short form for witnesses, such as `Read INPUT[0..64] of rank 1 -> OUTPUT[64..128]`.
    pub(crate) fn summary(&self) -> String {
        let kind = self.kind();
        if let Some(movement) = self.movement(u32::MAX) {
            let slice_name = |slice: &Slice, rank| match rank {
                u32::MAX => format!("{}[{:?}]", slice.buffer, slice.range()),
                rank => format!("{}[{:?}] of rank {rank}", slice.buffer, slice.range()),
            };
            let srcs = movement
                .srcs
                .iter()
                .map(|src| slice_name(src, movement.src_rank));
            let srcs = srcs.collect::<Vec<_>>().join(", ");
            let mut text = format!(
                "{kind} {srcs} -> {}",
                slice_name(&movement.dst, movement.dst_rank)
            );
            if let Some(reduction) = movement.reduction {
                text += &format!(", {} {}", reduction.dtype, reduction.op);
            }
            if let Some(ends) = self.transfer() {
                text += &format!(" ({})", ends.link);
            }
            return text;
        }
        match self {
            Task::Post(signal) | Task::Wait(signal) => {
                let way = if kind == Kind::Post { "to" } else { "from" };
                let mut text = format!("{kind} {} {way} rank {}", signal.notify, signal.peer);
                if signal.topic != 0 {
                    text += &format!(", topic {}", signal.topic);
                }
                match signal.tag.as_str() {
                    "" => format!("{text} ({})", signal.link),
                    tag => format!("{text} ({}, {tag})", signal.link),
                }
            }
            Task::LocalPostTo { topic } | Task::LocalWaitFrom { topic } => {
                format!("{kind} topic {topic}")
            }
            _ => self.to_string(),
        }
    }
}

impl Schedule {
    /// The schedule as a task dump. A dump holds neither the collective nor the buffers' sizes.
    pub fn to_dump(&self, format: DumpFormat) -> String {
        fmt::from_fn(|out| self.write_dump(out, format)).to_string()
    }

    fn write_dump(&self, out: &mut Formatter<'_>, format: DumpFormat) -> fmt::Result {
        let heavy = "=".repeat(55);
        let light = "-".repeat(55);
        let classic = format == DumpFormat::Classic;
        for (r, rank) in self.ranks.iter().enumerate() {
            if classic {
                writeln!(out, "{heavy}\nrank id is {r}")?;
            } else {
                writeln!(out, "{heavy}\nrankId is : {r} ")?;
            }
            for (q, queue) in rank.queues.iter().enumerate() {
                let count = queue.tasks.len();
                if classic {
                    writeln!(out, "{light}\nstream/queue id is {q}")?;
                } else {
                    writeln!(out, "threadIdx : {q}, taskNum : {count} \n{light}")?;
                }
                for (i, task) in queue.tasks.iter().enumerate() {
                    if classic {
                        write!(out, "[rankId:{r}, queueId:{q}, index:{i}] ")?;
                    } else {
                        write!(out, "rankIdx:{r}, threadIdx:{q}, ")?;
                    }
                    write_task(out, task, format)?;
                    writeln!(out)?;
                }
            }
        }
        Ok(())
    }
}
