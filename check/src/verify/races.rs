//! The happens-before analysis: which tasks are unordered and use the same bytes.
//!
//! RDMA work leaves its queue at once and finishes later, in the order in which it was issued for
//! that peer. So each lane has a side lane per RDMA peer, with the same ticks as itself. Seeing
//! tick `t` of the lane means that its work up to `t` was issued; seeing tick `t` of the side lane
//! means that this work has finished. Only later RDMA work for that peer sees the second for free.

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
pub(super) struct Ordering {
    /// Channels with unordered posts or unordered waits, which could have paired otherwise.
    pub ambiguous: BTreeSet<u32>,
    /// Those of them that have both.
    pub two_sided: BTreeSet<u32>,
    /// A step that can still be using a rank's input or output when its main queue ends.
    pub straggler: Option<(u32, u32, Buffer)>,
}

/// For each rank and RDMA peer, the lanes that issue work and their side lanes; and the number of
/// all lanes.
type SideLanes = HashMap<(u32, u32), Vec<(u32, u32)>>;

fn side_lanes(graph: &Graph) -> (SideLanes, usize) {
    let mut sides = SideLanes::new();
    let mut count = graph.lanes.len();
    for (number, step) in (0..).zip(&graph.steps) {
        if let Some(peer) = graph.task(number).and_then(|task| task.rdma_peer()) {
            let lanes = sides.entry((step.place.rank, peer)).or_default();
            if lanes.last().is_none_or(|(home, _)| *home != step.lane) {
                lanes.push((step.lane, count as u32));
                count += 1;
            }
        }
    }
    (sides, count)
}

struct Memory<'a> {
    graph: &'a Graph<'a>,
    strict_reduce: bool,
    buffers: HashMap<(u32, Buffer), History>,
}

impl Memory<'_> {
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
        let mut clashes = Vec::new();
        for (src, dst) in movement.pairs() {
            for (rank, slice, mode) in [
                (movement.src_rank, src, Mode::Read),
                (movement.dst_rank, dst, change),
            ] {
                let history = self.buffers.entry((rank, slice.buffer)).or_default();
                let range = slice.range();
                let unordered = history.unordered(&range, mode, clock);
                clashes.extend(unordered.map(|earlier| (earlier, mode, rank, slice.buffer)));
                history.record(&Access {
                    step,
                    epoch,
                    mode,
                    range,
                });
            }
        }
        clashes.sort_by_key(|(earlier, ..)| earlier.step);
        clashes.dedup_by_key(|(earlier, ..)| earlier.step);
        for (earlier, mode, rank, buffer) in clashes {
            findings.add(FindingKind::MemoryConflict, || {
                let (name, bytes) = bytes(rank, buffer, earlier.range);
                let (first, second) = (earlier.mode.verb(), mode.verb());
                let mut message = format!(
                    "one task {first} {name} and another {second} it, and nothing orders them"
                );
                if earlier.epoch.lane as usize >= self.graph.lanes.len() {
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
) -> Ordering {
    let (sides, lanes) = side_lanes(graph);
    let mut clocks = vec![Clock::new(lanes); graph.lanes.len()];
    // What each post knew, until its wait takes it.
    let mut in_flight: Vec<Option<Clock>> = vec![None; graph.steps.len()];
    // The last post and the last wait of each channel.
    let mut latest = vec![[None::<Epoch>; 2]; graph.channels.len()];
    let mut unordered = [BTreeSet::new(), BTreeSet::new()];
    let mut memory = Memory {
        graph,
        strict_reduce: options.strict_reduce,
        buffers: HashMap::new(),
    };
    for &number in &run.order {
        let (step, task) = (graph.step(number), graph.task(number));
        let mut epoch = graph.epoch(number);
        let clock = &mut clocks[step.lane as usize];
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
        let mut view = clock.clone();
        if let Some(peer) = task.and_then(|task| task.rdma_peer()) {
            for &(home, lane) in &sides[&(step.place.rank, peer)] {
                let tick = view.get(home);
                view.observe(Epoch { lane, tick });
                if home == step.lane {
                    epoch.lane = lane;
                }
            }
        }
        if let Some(movement) = task.and_then(|task| task.movement(step.place.rank)) {
            memory.apply(number, epoch, &movement, &view, findings);
        } else if matches!(step.role, Role::Post(_)) && run.partner(number).is_some() {
            in_flight[number as usize] = Some(view);
        }
    }
    // A wait that is stuck might have taken the post that went to another.
    for (lane, clock) in (0..).zip(&clocks) {
        if let Some(Role::Wait(channel)) =
            run.stuck_at(graph, lane).map(|wait| graph.step(wait).role)
            && latest[channel as usize][1].is_some_and(|winner| !clock.has_seen(winner))
        {
            unordered[1].insert(channel);
        }
    }
    // A rank's first lane is its main queue.
    let mut mains: Vec<_> = graph
        .lanes
        .iter()
        .map(|lane| graph.step(lane.start))
        .collect();
    mains.dedup_by_key(|step| step.place.rank);
    let unfinished = |main: &Step| memory.unfinished(main.place.rank, &clocks[main.lane as usize]);
    Ordering {
        ambiguous: &unordered[0] | &unordered[1],
        two_sided: &unordered[0] & &unordered[1],
        straggler: mains.iter().find_map(unfinished),
    }
}
