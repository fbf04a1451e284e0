//! The happens-before analysis: which tasks are unordered and use the same bytes.
//!
//! RDMA work is asynchronous: its queue goes on at once, and it finishes later, in the order in
//! which it was issued for that peer. So each chain has an *RDMA chain* per peer, with the same
//! ticks as itself. Tick `t` of the chain means that its work up to `t` was issued. Tick `t` of the
//! RDMA chain means that this work has finished. Only later RDMA work for the same peer is ordered
//! after that without a signal.

use std::collections::{BTreeSet, HashMap};

use super::bytes;
use super::graph::{Graph, Role, Step};
use super::run::Run;
use crate::Options;
use crate::clock::{Clock, Epoch};
use crate::history::{Access, History, Mode};
use crate::report::{FindingKind, Findings};
use crate::schedule::{Buffer, Movement};

/// What the analysis learns besides its findings.
pub(super) struct OrderingInfo {
    /// Channels with unordered posts or unordered waits, which could have paired otherwise.
    pub ambiguous: BTreeSet<u32>,
    /// Channels with both unordered posts and unordered waits.
    pub two_sided: BTreeSet<u32>,
    /// A step that can still be using a rank's input or output when the rank's main queue ends,
    /// with that rank and buffer.
    pub late_access: Option<(u32, u32, Buffer)>,
}

/// For each rank and RDMA peer: the chains that issue work, each with its RDMA chain.
type RdmaChains = HashMap<(u32, u32), Vec<(u32, u32)>>;

/// Numbers the RDMA chains after the graph's own. Also returns the number of all chains.
fn rdma_chains(graph: &Graph) -> (RdmaChains, usize) {
    let mut rdma = RdmaChains::new();
    let mut count = graph.chains.len();
    for (number, step) in (0..).zip(&graph.steps) {
        if let Some(peer) = graph.task(number).and_then(|task| task.rdma_peer()) {
            let chains = rdma.entry((step.id.rank, peer)).or_default();
            if chains
                .last()
                .is_none_or(|(issuer, _)| *issuer != step.chain)
            {
                chains.push((step.chain, count as u32));
                count += 1;
            }
        }
    }
    (rdma, count)
}

struct Histories<'a> {
    graph: &'a Graph<'a>,
    strict_reduce: bool,
    buffers: HashMap<(u32, Buffer), History>,
}

impl Histories<'_> {
    fn apply(
        &mut self,
        step: u32,
        epoch: Epoch,
        movement: &Movement,
        clock: &Clock,
        findings: &mut Findings,
    ) {
        let change = match movement.reduction {
            Some(reduction) if !self.strict_reduce => Mode::Reduce(reduction),
            _ => Mode::Write,
        };
        let mut conflicts = Vec::new();
        for (src, dst) in movement.pairs() {
            for (rank, slice, mode) in [
                (movement.src_rank, src, Mode::Read),
                (movement.dst_rank, dst, change),
            ] {
                let history = self.buffers.entry((rank, slice.buffer)).or_default();
                let range = slice.range();
                let unordered = history.unordered(&range, mode, clock);
                conflicts.extend(unordered.map(|earlier| (earlier, mode, rank, slice.buffer)));
                history.record(&Access {
                    step,
                    epoch,
                    mode,
                    range,
                });
            }
        }
        conflicts.sort_by_key(|(earlier, ..)| earlier.step);
        conflicts.dedup_by_key(|(earlier, ..)| earlier.step);
        for (earlier, mode, rank, buffer) in conflicts {
            findings.add(FindingKind::MemoryConflict, || {
                let (name, bytes) = bytes(rank, buffer, earlier.range);
                let first = earlier.mode.verb();
                let second = mode.verb();
                let mut message = format!(
                    "one task {first} {name} and another {second} it, and nothing orders them"
                );
                if earlier.epoch.chain as usize >= self.graph.chains.len() {
                    message += "; an RDMA transfer goes on until its peer takes a later RDMA post";
                }
                (
                    message,
                    vec![self.graph.site(earlier.step), self.graph.site(step)],
                    bytes,
                )
            });
        }
    }

    /// An access to the input or output of `rank` that `clock` has not seen.
    fn unfinished(&self, rank: u32, clock: &Clock) -> Option<(u32, u32, Buffer)> {
        [Buffer::Output, Buffer::Input]
            .into_iter()
            .find_map(|buffer| {
                let history = self.buffers.get(&(rank, buffer))?;
                let access = history
                    .unordered(&(0..u64::MAX), Mode::Write, clock)
                    .next()?;
                Some((access.step, rank, buffer))
            })
    }
}

pub(super) fn check_races(
    graph: &Graph,
    run: &Run,
    options: &Options,
    findings: &mut Findings,
) -> OrderingInfo {
    let (rdma, chains) = rdma_chains(graph);
    let mut clocks = vec![Clock::new(chains); graph.chains.len()];
    // The clock of each post, until its wait takes it.
    let mut in_flight: Vec<Option<Clock>> = vec![None; graph.steps.len()];
    // The last post and the last wait of each channel.
    let mut latest = vec![[None::<Epoch>; 2]; graph.channels.len()];
    // The channels with unordered posts, and those with unordered waits.
    let mut unordered = [BTreeSet::new(), BTreeSet::new()];
    let mut memory = Histories {
        graph,
        strict_reduce: options.strict_reduce,
        buffers: HashMap::new(),
    };
    for &number in &run.order {
        let step = graph.step(number);
        let task = graph.task(number);
        let mut epoch = graph.epoch(number);
        let clock = &mut clocks[step.chain as usize];
        clock.observe(epoch);
        if let Role::Post(channel) | Role::Wait(channel) = step.role {
            let side = usize::from(step.role == Role::Wait(channel));
            let slot = &mut latest[channel as usize][side];
            if slot
                .replace(epoch)
                .is_some_and(|before| !clock.has_seen(before))
            {
                unordered[side].insert(channel);
            }
        }
        if let Some(posted) = run
            .partner(number)
            .and_then(|post| in_flight[post as usize].take())
        {
            clock.join(&posted);
        }
        // RDMA work runs after all RDMA work for that peer that was issued before it. The queue
        // does not wait for that, so only a copy of its clock is advanced.
        let mut view = clock.clone();
        if let Some(peer) = task.and_then(|task| task.rdma_peer()) {
            for &(issuer, chain) in &rdma[&(step.id.rank, peer)] {
                let tick = view.get(issuer);
                view.observe(Epoch { chain, tick });
                if issuer == step.chain {
                    epoch.chain = chain;
                }
            }
        }
        if let Some(movement) = task.and_then(|task| task.movement(step.id.rank)) {
            memory.apply(number, epoch, &movement, &view, findings);
        } else if matches!(step.role, Role::Post(_)) && run.partner(number).is_some() {
            in_flight[number as usize] = Some(view);
        }
    }
    // A wait that is stuck might have taken the post that went to another.
    for (chain, clock) in (0..).zip(&clocks) {
        if let Some(Role::Wait(channel)) =
            run.stuck_at(graph, chain).map(|wait| graph.step(wait).role)
            && latest[channel as usize][1].is_some_and(|winner| !clock.has_seen(winner))
        {
            unordered[1].insert(channel);
        }
    }
    // A rank's first chain is its main queue.
    let mut mains: Vec<_> = graph
        .chains
        .iter()
        .map(|chain| graph.step(chain.start))
        .collect();
    mains.dedup_by_key(|step| step.id.rank);
    let unfinished = |main: &Step| memory.unfinished(main.id.rank, &clocks[main.chain as usize]);
    OrderingInfo {
        ambiguous: &unordered[0] | &unordered[1],
        two_sided: &unordered[0] & &unordered[1],
        late_access: mains.iter().find_map(unfinished),
    }
}
