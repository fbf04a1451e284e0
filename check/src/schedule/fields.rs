//! A task as a kind and named fields: the form that dumps and JSON both store.

use serde::{Deserialize, Serialize};

use super::task::{Shadow, Signal, Task, Transfer};
use super::values::{DataType, Link, Notify, ReduceOp, Reduction, Slice};
use crate::error::{Error, Result, bail};

named! {
    pub(crate) enum Kind as "task kind" {
        LocalCopy = "LocalCopy",
        LocalReduce = "LocalReduce",
        LocalBatchReduce = "LocalBatchReduce",
        LocalPostTo = "LocalPostTo",
        LocalWaitFrom = "LocalWaitFrom",
        Post = "Post",
        Wait = "Wait",
        Read = "Read",
        ReadReduce = "ReadReduce",
        Write = "Write",
        WriteReduce = "WriteReduce",
        LocalPostToShadow = "LocalPostToShadow",
        LocalWaitFromShadow = "LocalWaitFromShadow",
        BeingRead = "BeingRead",
        BeingReadReduce = "BeingReadReduce",
        BeingWritten = "BeingWritten",
        BeingWrittenReduce = "BeingWrittenReduce",
        LoopStart = "LoopStart",
        LoopEnd = "LoopEnd",
        Opaque = "Opaque",
    }
}

macro_rules! fields {
    ($($name:ident: $type:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a task, as an object with a `kind`")]
        pub(super) struct Fields {
            pub kind: Kind,
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $name: Option<$type>,)*
        }

        impl Fields {
            pub fn new(kind: Kind) -> Self {
                Self { kind, $($name: None,)* }
            }

            fn leftover(&self) -> Option<&'static str> {
                None$(.or(self.$name.as_ref().map(|_| stringify!($name))))*
            }
        }
    };
}

fields! {
    peer: u32,
    link: Link,
    notify: Notify,
    queue: u32,
    topic: u64,
    tag: String,
    dtype: DataType,
    reduce: ReduceOp,
    src: Slice,
    srcs: Vec<Slice>,
    dst: Slice,
    local: Slice,
    remote: Slice,
    group: u32,
    index: u32,
}

/// Takes a field that the kind must have.
macro_rules! need {
    ($fields:ident.$name:ident) => {
        match $fields.$name.take() {
            Some(value) => value,
            None => bail!("{} lacks its `{}`", $fields.kind, stringify!($name)),
        }
    };
}

impl Fields {
    fn reduction(&mut self) -> Result<Reduction> {
        Ok(Reduction::new(need!(self.dtype), need!(self.reduce)))
    }

    fn transfer(&mut self) -> Result<Transfer> {
        let link = self.link.take().unwrap_or(Link::Sdma);
        let local = need!(self.local);
        let remote = need!(self.remote);
        Ok(Transfer::new(need!(self.peer), link, local, remote))
    }

    fn signal(&mut self) -> Result<Signal> {
        let link = self.link.take().unwrap_or(Link::Sdma);
        let usual = match link {
            Link::Ccu => Notify::Ccu,
            _ => Notify::Ready,
        };
        Ok(Signal {
            peer: need!(self.peer),
            link,
            notify: self.notify.take().unwrap_or(usual),
            topic: self.topic.take().unwrap_or(0),
            tag: self.tag.take().unwrap_or_default(),
        })
    }

    fn shadow(&mut self) -> Result<Shadow> {
        let Ok(other_queue) = need!(self.topic).try_into() else {
            bail!("the topic of {} must be a queue's number", self.kind);
        };
        Ok(Shadow::new(
            need!(self.peer),
            need!(self.queue),
            other_queue,
        ))
    }
}

impl TryFrom<Fields> for Task {
    type Error = Error;

    fn try_from(mut f: Fields) -> Result<Task> {
        let task = match f.kind {
            Kind::LocalCopy => Task::LocalCopy {
                src: need!(f.src),
                dst: need!(f.dst),
            },
            Kind::LocalReduce => Task::LocalReduce {
                src: need!(f.src),
                dst: need!(f.dst),
                reduction: f.reduction()?,
            },
            Kind::LocalBatchReduce => Task::LocalBatchReduce {
                srcs: need!(f.srcs),
                dst: need!(f.dst),
                reduction: f.reduction()?,
            },
            Kind::LocalPostTo => Task::LocalPostTo {
                topic: need!(f.topic),
            },
            Kind::LocalWaitFrom => Task::LocalWaitFrom {
                topic: need!(f.topic),
            },
            Kind::Post => Task::Post(f.signal()?),
            Kind::Wait => Task::Wait(f.signal()?),
            Kind::Read => Task::Read(f.transfer()?),
            Kind::ReadReduce => Task::ReadReduce(f.transfer()?, f.reduction()?),
            Kind::Write => Task::Write(f.transfer()?),
            Kind::WriteReduce => Task::WriteReduce(f.transfer()?, f.reduction()?),
            Kind::LocalPostToShadow => Task::LocalPostToShadow(f.shadow()?),
            Kind::LocalWaitFromShadow => Task::LocalWaitFromShadow(f.shadow()?),
            Kind::BeingRead => Task::BeingRead(f.transfer()?),
            Kind::BeingReadReduce => Task::BeingReadReduce(f.transfer()?, f.reduction()?),
            Kind::BeingWritten => Task::BeingWritten(f.transfer()?),
            Kind::BeingWrittenReduce => Task::BeingWrittenReduce(f.transfer()?, f.reduction()?),
            Kind::LoopStart => Task::LoopStart {
                group: need!(f.group),
                index: need!(f.index),
            },
            Kind::LoopEnd => Task::LoopEnd {
                group: need!(f.group),
                index: need!(f.index),
            },
            Kind::Opaque => Task::Opaque(need!(f.tag)),
        };
        if let Some(name) = f.leftover() {
            bail!("{} takes no `{name}`; remove it or change the kind", f.kind);
        }
        task.validate()?;
        Ok(task)
    }
}

impl Task {
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Task::LocalCopy { .. } => Kind::LocalCopy,
            Task::LocalReduce { .. } => Kind::LocalReduce,
            Task::LocalBatchReduce { .. } => Kind::LocalBatchReduce,
            Task::LocalPostTo { .. } => Kind::LocalPostTo,
            Task::LocalWaitFrom { .. } => Kind::LocalWaitFrom,
            Task::Post(_) => Kind::Post,
            Task::Wait(_) => Kind::Wait,
            Task::Read(_) => Kind::Read,
            Task::ReadReduce(..) => Kind::ReadReduce,
            Task::Write(_) => Kind::Write,
            Task::WriteReduce(..) => Kind::WriteReduce,
            Task::LocalPostToShadow(_) => Kind::LocalPostToShadow,
            Task::LocalWaitFromShadow(_) => Kind::LocalWaitFromShadow,
            Task::BeingRead(_) => Kind::BeingRead,
            Task::BeingReadReduce(..) => Kind::BeingReadReduce,
            Task::BeingWritten(_) => Kind::BeingWritten,
            Task::BeingWrittenReduce(..) => Kind::BeingWrittenReduce,
            Task::LoopStart { .. } => Kind::LoopStart,
            Task::LoopEnd { .. } => Kind::LoopEnd,
            Task::Opaque(_) => Kind::Opaque,
        }
    }
}

impl From<&Task> for Fields {
    fn from(task: &Task) -> Fields {
        let mut f = Fields::new(task.kind());
        f.peer = task.peer();
        if let Some(Reduction { dtype, op }) = task.reduction() {
            f.dtype = Some(dtype);
            f.reduce = Some(op);
        }
        if let Some(ends) = task.transfer() {
            f.link = Some(ends.link);
            f.local = Some(ends.local);
            f.remote = Some(ends.remote);
        }
        match task {
            Task::LocalCopy { src, dst } | Task::LocalReduce { src, dst, .. } => {
                f.src = Some(*src);
                f.dst = Some(*dst);
            }
            Task::LocalBatchReduce { srcs, dst, .. } => {
                f.srcs = Some(srcs.clone());
                f.dst = Some(*dst);
            }
            Task::LocalPostTo { topic } | Task::LocalWaitFrom { topic } => f.topic = Some(*topic),
            Task::Post(signal) | Task::Wait(signal) => {
                f.link = Some(signal.link);
                f.notify = Some(signal.notify);
                f.topic = (signal.topic != 0).then_some(signal.topic);
                f.tag = (!signal.tag.is_empty()).then(|| signal.tag.clone());
            }
            Task::LocalPostToShadow(edge) | Task::LocalWaitFromShadow(edge) => {
                f.queue = Some(edge.queue);
                f.topic = Some(edge.other_queue.into());
            }
            Task::LoopStart { group, index } | Task::LoopEnd { group, index } => {
                f.group = Some(*group);
                f.index = Some(*index);
            }
            Task::Opaque(text) => f.tag = Some(text.clone()),
            _ => {}
        }
        f
    }
}
