//! Writing into peers' windows.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, OnceLock, atomic::Ordering},
};

use super::{
    Handle, Pipeline, Windows,
    kind::{AllToAllVWrite, Barrier, BatchWrite},
    layout::require_no_overlap,
    op::{Op, Puts, capture_error},
    require_rank,
    task::State,
    window::{no_windows_error, window_size_error},
};
use crate::{
    Comm, DataType, Error, Result, SharedBuffer, Splits, Stream,
    comm::{Batch, Kind},
    link::Extent,
};
use acl::internal::prelude::*;

/// One copy of a [`batch_write`](Pipeline::batch_write).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    source: Range<usize>,
    rank: usize,
    offset: usize,
}

impl Write {
    /// Copies the bytes `source` of this rank's out window to `rank`'s in window, from `offset` on.
    pub fn new(source: Range<usize>, rank: usize, offset: usize) -> Self {
        Self {
            source,
            rank,
            offset,
        }
    }

    fn target(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.source.len())
    }

    fn local_copy(&self, windows: &Windows) -> Result<Op> {
        let from = windows.outbound().share(self.source.clone())?;
        let to = windows.inbound().share(self.target())?;
        Ok(Op::Copy(from.into_dyn(), to.into_dyn()))
    }
}

impl<C> Pipeline<C> {
    /// The windows from [`Builder::with_windows`](super::Builder::with_windows).
    pub fn windows(&self) -> Result<&Windows> {
        self.core
            .settings
            .windows
            .as_ref()
            .ok_or_else(no_windows_error)
    }

    /// Prepares copies into the ranks' in windows, as one turn, and commits it behind the work on
    /// `stream` so far. No byte may be written twice.
    ///
    /// With [links](super::Builder::with_link) it is one-sided: the peers make no call, and are not
    /// told. A [`barrier`](Self::barrier) tells them. That form cannot be captured in a graph.
    ///
    /// Without links, every rank must call it, if only with no writes, and its turn ends once this
    /// rank's window is written too. The ranks swap their lists once, when all earlier tasks have
    /// been committed. The call that brings this about blocks until those have run. Two ranks that
    /// write the same byte fail the pipeline on all ranks.
    #[doc(alias = "BatchWrite")]
    pub fn batch_write(
        &self,
        stream: &Stream,
        queue: usize,
        writes: &[Write],
    ) -> Result<Handle<BatchWrite>> {
        self.prepare_and_commit("batch_write", stream, BatchWrite, || {
            let windows = self.windows()?.clone();
            require_queue(queue, self.queue_count().max(1))?;
            for (index, write) in writes.iter().enumerate() {
                require_rank(write.rank, self.size())
                    .and_then(|()| require_within("out", &write.source, &windows))
                    .and_then(|()| require_within("in", &write.target(), &windows))
                    .map_err(|error| error.with_hint(format!("this is write {index}")))?;
            }
            require_disjoint(writes.iter().map(|w| (w.rank, w.target(), self.rank())))?;
            let state = if self.core.settings.links.is_empty() {
                self.core.comm.check_type(Kind::Directed, DataType::U8)?;
                let writes = writes.to_vec();
                State::planned_jointly(Box::new(move |comm, stream| {
                    plan_send_recv(comm, stream, &windows, &writes)
                }))
            } else {
                if stream.capture_id()?.is_some() {
                    return Err(capture_error());
                }
                State::new([self.one_sided(&windows, writes)])?
            };
            self.core
                .used_queues
                .fetch_or(self.queue_count() > 0, Ordering::Relaxed);
            Ok(state)
        })
    }

    /// Holds `queue` until the batches so far on all queues are done. It does not block.
    ///
    /// All queues share the pipeline's stream, whose order already ensures this, so nothing is
    /// queued for it. It needs [queues](super::Builder::with_queues).
    #[doc(alias = "QueueBarrier")]
    pub fn queue_barrier(&self, queue: usize) -> Result<()> {
        self.core
            .method("queue_barrier", || require_queue(queue, self.queue_count()))
    }

    /// Prepares and commits a turn that ends once every rank has come this far: its earlier tasks
    /// have run, its writes have landed, and its `stream` has done the work so far.
    pub fn barrier(&self, stream: &Stream) -> Result<Handle<Barrier>> {
        self.prepare_and_commit("barrier", stream, Barrier, || {
            State::new([Ok(vec![Op::Barrier])])
        })
    }

    /// Prepares one turn that writes part `p` of `send` into rank `p`'s in window, from
    /// `window_offset` on. Each rank needs an offset that keeps its parts clear of the others'.
    ///
    /// All ranks call it. They swap sizes and offsets once, when all earlier tasks have been
    /// committed, so no rank has to know what it receives. The call that brings this about blocks
    /// until those have run. Parts that overlap in a window fail the pipeline on all ranks.
    #[doc(alias = "AlltoAllvWrite")]
    pub fn all_to_all_v_write(
        &self,
        send: &SharedBuffer<u8>,
        splits: &Splits,
        window_offset: usize,
    ) -> Result<Handle<AllToAllVWrite>> {
        self.prepare("all_to_all_v_write", || {
            let windows = self.windows()?.clone();
            self.own_count(splits)?;
            let send = self.side(Kind::Exchange, "send", (send, splits.clone()), 1)?;
            require_no_overlap("send and the in window", &send.buffer, windows.inbound())?;
            let mut row = vec![window_offset];
            for len in (0..self.size()).map(|rank| send.range(0, rank).len()) {
                let target = window_offset..window_offset.saturating_add(len);
                require_within("in", &target, &windows)?;
                row.push(len);
            }
            let window = windows.inbound().clone();
            let received = Arc::new(OnceLock::new());
            let sent = send.splits(0, None)?;
            let agreed = received.clone();
            let state = State::planned_jointly(Box::new(move |comm, stream| {
                let rows = all_gather_rows(comm, stream, &windows, row)?;
                let part = |row: &[usize], to: usize| row[0]..row[0] + row[1 + to];
                require_disjoint(rows.iter().enumerate().flat_map(|(from, row)| {
                    (0..comm.size()).map(move |to| (to, part(row, to), from))
                }))?;
                let parts = Splits::from_ranges(rows.iter().map(|row| part(row, comm.rank())))?;
                let window = windows.inbound().clone();
                let parts = agreed.get_or_init(|| parts);
                let exchange = Op::AllToAllV(send.erased(), sent, window.into_dyn(), parts.clone());
                Ok(vec![exchange])
            }));
            Ok((AllToAllVWrite { window, received }, state))
        })
    }

    /// Prepares a task, and commits it.
    fn prepare_and_commit<K>(
        &self,
        name: &'static str,
        stream: &Stream,
        kind: K,
        plan: impl FnOnce() -> Result<State>,
    ) -> Result<Handle<K>> {
        self.prepare(name, || {
            self.core.require_stream(stream)?;
            let mut state = plan()?;
            state.commit(stream, state.len())?;
            Ok((kind, state))
        })
    }

    fn one_sided(&self, windows: &Windows, writes: &[Write]) -> Result<Vec<Op>> {
        let mut ops = Vec::new();
        let mut extents = BTreeMap::<_, Vec<_>>::new();
        for write in writes {
            let extent = Extent::new(write.source.start, write.offset, write.source.len());
            if write.rank == self.rank() {
                ops.push(write.local_copy(windows)?)
            } else {
                extents.entry(write.rank).or_default().push(extent)
            }
        }
        let mut puts = Puts::default();
        for (rank, extents) in extents {
            let link = self.core.settings.links.get(&rank).ok_or_else(|| {
                Error::invalid(format!(
                    "the pipeline has links, but none to rank {rank}; add one by `with_link`"
                ))
            })?;
            puts.add(link.clone(), extents);
        }
        ops.push(Op::Puts(puts));
        Ok(ops)
    }
}

/// Plans a batch without links, as sends and receives.
fn plan_send_recv(
    comm: &Comm,
    stream: &Stream,
    windows: &Windows,
    writes: &[Write],
) -> Result<Vec<Op>> {
    let counts = all_gather_rows(comm, stream, windows, vec![writes.len()])?;
    let longest = counts.iter().map(|row| row[0]).max().unwrap_or(0);
    let fields = |write: &Write| [write.rank, write.offset, write.source.len()];
    let mut row: Vec<_> = writes.iter().flat_map(fields).collect();
    // The padding reads as writes of no bytes.
    row.resize(3 * longest, 0);
    let rows = all_gather_rows(comm, stream, windows, row)?;
    let all = rows.iter().enumerate().flat_map(|(from, row)| {
        row.chunks(3)
            .map(move |write| (write[0], write[1]..write[1] + write[2], from))
    });
    require_disjoint(all.clone())?;

    let [from, to] = [windows.outbound(), windows.inbound()].map(|w| w.clone().into_dyn());
    let mut ops = Vec::new();
    let mut sends = Vec::new();
    for write in writes {
        if write.rank == comm.rank() {
            ops.push(write.local_copy(windows)?)
        } else {
            sends.push((write.source.clone(), write.rank))
        }
    }
    let recvs = all
        .filter(|(to, _, from)| *to == comm.rank() && from != to)
        .map(|(_, bytes, from)| (bytes, from));
    ops.push(Op::SendRecv(Batch::new(from, sends, to, recvs)?));
    Ok(ops)
}

/// Gathers every rank's `row`, all of one length. Each rank checks all rows, so all reach the same
/// verdict.
fn all_gather_rows(
    comm: &Comm,
    stream: &Stream,
    windows: &Windows,
    row: Vec<usize>,
) -> Result<Vec<Vec<usize>>> {
    let own = [windows.byte_len()].into_iter().chain(row);
    let own = stream.upload(&Vec::from_iter(own.map(|number| number as u64)))?;
    let mut all = comm.device().alloc(own.len() * comm.size())?;
    comm.all_gather(stream, &own, &mut all)?;
    let all = stream.download(&all)?;
    let row = |(rank, row): (usize, &[u64])| match row[0] as usize {
        len if len != windows.byte_len() => Err(window_size_error(rank, len, windows.byte_len())),
        _ => Ok(row[1..].iter().map(|&number| number as usize).collect()),
    };
    all.chunks(own.len()).enumerate().map(row).collect()
}

fn require_queue(queue: usize, count: usize) -> Result<()> {
    if queue < count {
        Ok(())
    } else {
        Err(Error::invalid(format!(
            "there is no queue {queue}, as the pipeline has {count}; build it `with_queues`"
        )))
    }
}

fn require_within(window: &str, bytes: &Range<usize>, windows: &Windows) -> Result<()> {
    if bytes.start <= bytes.end && bytes.end <= windows.byte_len() {
        Ok(())
    } else {
        Err(Error::invalid(format!(
            "the bytes {bytes:?} do not lie within the {window} window of {}",
            windows.byte_len()
        )))
    }
}

/// Refuses a byte that is written twice. Each write is its target rank, its bytes and its writer.
fn require_disjoint(writes: impl Iterator<Item = (usize, Range<usize>, usize)>) -> Result<()> {
    let mut writes: Vec<_> = writes.filter(|(_, bytes, _)| !bytes.is_empty()).collect();
    writes.sort_unstable_by_key(|(to, bytes, from)| (*to, bytes.start, *from));
    for pair in writes.windows(2) {
        let (to, first, a) = &pair[0];
        let (next_to, second, b) = &pair[1];
        if to == next_to && second.start < first.end {
            return Err(Error::invalid(format!(
                "in rank {to}'s window, the bytes {first:?} from rank {a} overlap the bytes \
                 {second:?} from rank {b}; give each write its own place"
            )));
        }
    }
    Ok(())
}
