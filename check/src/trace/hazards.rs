//! Finds races, early frees and reads of unwritten memory, with vector clocks over the graph.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::ops::Range;
use std::rc::Rc;

use rangemap::RangeSet;

use super::dag::{Dag, State};
use super::record::{Action, Memory};
use super::steps::{Allocation, Call, Effect, Region, Steps};
use crate::clock::{Clock, Epoch};
use crate::history::{Access, History, Mode};
use crate::report::{Bytes, FindingKind, Findings, counted};

/// A history with fewer ranges is never merged, so that its findings name the exact calls.
const MIN_RANGES_TO_MERGE: usize = 512;
/// The most pairs of calls that get a note for being ordered only by a query.
const MAX_QUERY_NOTES: usize = 4;

/// One call's use of a range.
#[derive(Clone)]
struct MemoryUse {
    number: u64,
    call: Rc<Call>,
    effect: Effect,
    /// Whether a peer's put or get does it.
    remote: bool,
}

impl PartialEq for MemoryUse {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for MemoryUse {}

/// What stays the same when a loop repeats a use: its lane, function and effect.
type DedupKey = (u32, String, Effect);

impl MemoryUse {
    fn dedup_key(&self) -> DedupKey {
        (self.call.lane, self.call.record.call.clone(), self.effect)
    }

    /// Whether it can conflict with `other`. Within one call only the items of a batch can, since
    /// they are written in any order.
    fn can_conflict_with(&self, other: &Self) -> bool {
        let is_batch = matches!(self.call.record.action, Action::Work { peers: Some(_), .. });
        let both_write = self.effect == Effect::Write && other.effect == Effect::Write;
        self.call.number != other.call.number || (is_batch && both_write)
    }
}

/// A fault, and how often a loop has repeated it.
struct Hazard {
    allocation: Rc<Allocation>,
    /// The use that came first in this run, unless the fault needs only one.
    earlier: Option<MemoryUse>,
    later: MemoryUse,
    range: Range<u64>,
    /// The last call that repeated it.
    last_call: usize,
    repeats: usize,
}

#[derive(Default)]
pub(super) struct AllocationState {
    history: History<MemoryUse>,
    /// The number of ranges that the last merge of the history left.
    merged_len: usize,
    awaits_merge: bool,
    written: RangeSet<u64>,
    /// The use that freed it.
    freed: Option<MemoryUse>,
}

impl AllocationState {
    /// The first bytes of `range` that are wrong to read. A kernel is given whole buffers, such as
    /// a cache, and reads only their filled part. So any written byte is enough for a kernel.
    /// In PyTorch's memory it is enough for any call, since objects are sent with an unwritten tail.
    fn unwritten(&self, region: &Region, call: &Call) -> Option<Range<u64>> {
        let gap = self.written.gaps(&region.range).next()?;
        let needs_all = !call.record.is_kernel() && !region.allocation.is_torch;
        (gap == region.range || needs_all).then_some(gap)
    }
}

/// What a call does with unwritten tensors of PyTorch's.
///
/// Its collectives pad, join and convert their outputs before they fill them. So a copy within the
/// device may read such a tensor, and the fault is found where its result is used.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unwritten {
    Reported,
    Copied,
    /// It is copied, and the call reads nothing else, so its output counts as unwritten too.
    PassedOn,
}

impl Unwritten {
    fn of(call: &Call, regions: &[Region]) -> Self {
        let with = |effect| regions.iter().filter(move |it| it.effect == effect);
        let is_on_device = |it: &Region| it.allocation.memory == Memory::Device;
        if !call.record.is_copy() || !with(Effect::Write).any(is_on_device) {
            return Self::Reported;
        }
        let is_unwritten = |it: &Region| {
            it.allocation.is_torch && !it.allocation.state.borrow().written.overlaps(&it.range)
        };
        if with(Effect::Read).next().is_some() && with(Effect::Read).all(is_unwritten) {
            Self::PassedOn
        } else {
            Self::Copied
        }
    }
}

#[derive(Default)]
pub(super) struct RaceDetector {
    use_count: u64,
    hazards: Vec<Hazard>,
    /// Positions in `hazards`, by the allocation's number and the two uses.
    known: HashMap<(usize, Option<DedupKey>, DedupKey), usize>,
    /// The uses in races with a write.
    racing: HashSet<u64>,
    /// Pairs of uses that would race but for another thread's query.
    ordered_by_query: Vec<[MemoryUse; 2]>,
    /// The allocations whose histories have doubled since they were last merged.
    to_merge: Vec<Rc<Allocation>>,
    /// The `use_count` at the last merge.
    merged_at: u64,
}

impl RaceDetector {
    fn add(
        &mut self,
        allocation: &Rc<Allocation>,
        earlier: Option<MemoryUse>,
        later: &MemoryUse,
        range: Range<u64>,
    ) {
        let key = match (
            earlier.as_ref().map(MemoryUse::dedup_key),
            later.dedup_key(),
        ) {
            (Some(a), b) if a > b => (allocation.number, Some(b), a),
            (a, b) => (allocation.number, a, b),
        };
        let last_call = later.call.number;
        let position = *self.known.entry(key).or_insert(self.hazards.len());
        if let Some(hazard) = self.hazards.get_mut(position) {
            hazard.repeats += usize::from(hazard.last_call != last_call);
            hazard.last_call = last_call;
            return;
        }
        if let Some(earlier) = &earlier
            && [earlier.effect, later.effect].contains(&Effect::Write)
        {
            self.racing.extend([earlier.number, later.number]);
        }
        self.hazards.push(Hazard {
            allocation: allocation.clone(),
            earlier,
            later: later.clone(),
            range,
            last_call,
            repeats: 0,
        });
    }

    pub fn hazard_count(&self) -> usize {
        self.hazards.len()
    }

    fn add_ordered_by_query(&mut self, pair: [MemoryUse; 2]) {
        let keys = |pair: &[MemoryUse; 2]| pair.each_ref().map(MemoryUse::dedup_key);
        let known = &mut self.ordered_by_query;
        if known.len() < MAX_QUERY_NOTES && known.iter().all(|it| keys(it) != keys(&pair)) {
            known.push(pair);
        }
    }

    /// Checks the uses of a node that has just been reached, and records them.
    pub fn visit(&mut self, node: &State) {
        if let (Some(call), Some((epoch, regions))) = (&node.step.starts, &node.step.uses) {
            let unwritten = Unwritten::of(call, regions);
            for region in regions.iter() {
                self.use_count += 1;
                let this = MemoryUse {
                    number: self.use_count,
                    call: call.clone(),
                    effect: region.effect,
                    remote: region.remote,
                };
                self.apply(this, region, unwritten, *epoch, node);
            }
        }
    }

    fn apply(
        &mut self,
        this: MemoryUse,
        region: &Region,
        unwritten: Unwritten,
        epoch: Epoch,
        node: &State,
    ) {
        let Region {
            allocation, range, ..
        } = region;
        let state = &mut *allocation.state.borrow_mut();
        if let Some(free) = &state.freed {
            return self.add(allocation, Some(free.clone()), &this, range.clone());
        }
        let mode = match this.effect {
            Effect::Read => Mode::Read,
            Effect::Write | Effect::Free => Mode::Write,
        };
        if mode == Mode::Read
            && allocation.memory == Memory::Device
            && (unwritten == Unwritten::Reported || !allocation.is_torch)
            && let Some(gap) = state.unwritten(region, &this.call)
        {
            self.add(allocation, None, &this, gap);
        }
        let is_free = this.effect == Effect::Free;
        let is_pinned = allocation.memory == Memory::Host && !this.remote;
        // What any thread of the process has waited for orders accesses to pinned host memory.
        let races = |access: &Access<MemoryUse>, host: &Clock| {
            let handed_over = is_pinned && !access.step.remote && host.has_seen(access.epoch);
            let released = is_free && node.local.internal.has_seen(access.epoch);
            !handed_over && !released && this.can_conflict_with(&access.step)
        };
        let host = &node.local.host;
        for access in state.history.unordered(range, mode, node.clocks.certain()) {
            if !node.clocks.all.has_seen(access.epoch) && races(&access, &host.all) {
                self.add(allocation, Some(access.step), &this, access.range);
            } else if !is_free && races(&access, host.certain()) {
                // A free gets no note: whichever thread drops the last reference makes it.
                self.add_ordered_by_query([access.step, this.clone()]);
            }
        }
        match this.effect {
            Effect::Free => {
                *state = AllocationState::default();
                state.freed = Some(this);
                return;
            }
            Effect::Write if unwritten == Unwritten::PassedOn => {
                state.written.remove(range.clone());
            }
            Effect::Write => state.written.insert(range.clone()),
            Effect::Read => {}
        }
        state.history.record(&Access {
            step: this,
            epoch,
            mode,
            range: range.clone(),
        });
        if state.history.len() > MIN_RANGES_TO_MERGE.max(2 * state.merged_len)
            && !mem::replace(&mut state.awaits_merge, true)
        {
            self.to_merge.push(allocation.clone());
        }
    }

    /// Shortens long histories, such as that of a cache which gets an entry for each token.
    ///
    /// Every later clock is a join of live ones. So if no live clock has seen just one of two
    /// accesses of a chain, no later clock will, and one access can stand for both.
    pub fn merge_histories(&mut self, dag: &Dag) {
        // Looking at the live clocks must not cost more than the uses since the last look.
        if self.to_merge.is_empty() || self.use_count - self.merged_at < dag.live_count() as u64 {
            return;
        }
        self.merged_at = self.use_count;
        let clocks = dag.live_clocks();
        let mut ticks_by_chain = HashMap::new();
        for allocation in mem::take(&mut self.to_merge) {
            let state = &mut *allocation.state.borrow_mut();
            state.history.merge(|Epoch { chain, tick }, it| {
                let ticks = ticks_by_chain.entry(chain).or_insert_with(|| {
                    let mut ticks: Vec<_> = clocks.iter().map(|it| it.get(chain)).collect();
                    ticks.sort_unstable();
                    ticks
                });
                let unaware_clocks = ticks.partition_point(|&seen| seen < tick);
                (unaware_clocks, it.dedup_key(), it.remote)
            });
            state.merged_len = state.history.len();
            state.awaits_merge = false;
        }
    }

    /// Adds the faults to `findings`, and returns notes.
    pub fn report(&self, steps: &Steps, findings: &mut Findings) -> Vec<String> {
        for hazard in &self.hazards {
            // A read that races with a write is reported as a race, and not also as unwritten.
            if hazard.earlier.is_some() || !self.racing.contains(&hazard.later.number) {
                hazard.report(steps, findings);
            }
        }
        let note = |[earlier, later]: &[MemoryUse; 2]| {
            format!(
                "only another thread's query orders {} after {}; unless that thread passes the \
                 answer on, they race. If it does, declare that with `signal` and `awaited`",
                steps.site(&later.call),
                steps.site(&earlier.call),
            )
        };
        self.ordered_by_query.iter().map(note).collect()
    }
}

impl Hazard {
    /// The kind of fault, and the remedy.
    fn diagnose(steps: &Steps, uses: &[&MemoryUse]) -> (FindingKind, &'static str) {
        let on_host = |it: &MemoryUse| steps.lane_of(&it.call).stream.is_none();
        let any = |test: &dyn Fn(&MemoryUse) -> bool| uses.iter().any(|it| test(it));
        let remedy = if any(&|it| it.remote) {
            "a put or get tells nobody, so let one side wait for its stream and then notify the \
             other"
        } else if any(&|it| it.call.record.is_one_sided()) {
            "a put or get uses its local memory until it is over, so wait for it first"
        } else if any(&on_host) {
            "the host's call does not wait for streams, so synchronize first"
        } else {
            "record an event on one stream and wait for it on the other"
        };
        match uses {
            [_] => (
                FindingKind::UnwrittenRead,
                "fresh device memory holds rubbish, so fill it first",
            ),
            [a, b] if a.call.number == b.call.number => (
                FindingKind::MemoryConflict,
                "the parts of one call land in any order",
            ),
            _ if any(&|it| it.effect == Effect::Free) => (FindingKind::EarlyFree, remedy),
            _ if any(&on_host) => (FindingKind::EarlyCopy, remedy),
            _ => (FindingKind::MemoryConflict, remedy),
        }
    }

    fn report(&self, steps: &Steps, findings: &mut Findings) {
        let uses: Vec<_> = self.earlier.iter().chain([&self.later]).collect();
        let (kind, remedy) = Self::diagnose(steps, &uses);
        findings.add(kind, || {
            let allocation = &self.allocation;
            let Range { start, end } = &allocation.addresses;
            let range = self.range.clone();
            let memory = if allocation.memory == Memory::Host {
                "host"
            } else {
                "device"
            };
            let buffer = format!("{memory} buffer {start:#x}");
            let owner = steps.owner(allocation.device_key);
            let location = format!(
                "bytes {range:?} of the {}-byte {buffer} of {owner}",
                end - start
            );
            let describe = |it: &MemoryUse| {
                let verb = match it.effect {
                    Effect::Read => "reads",
                    Effect::Write => "writes",
                    Effect::Free => "frees",
                };
                format!("{} {verb}", it.call.record.call)
            };
            let fault = match uses[..] {
                [a, b] if a.effect == Effect::Free => {
                    format!("and {} them even so", describe(b))
                }
                [_, b] => format!("{} them, and nothing orders the two", describe(b)),
                _ => "which nothing has written".to_owned(),
            };
            let mut message = format!("{} {location}, {fault}; {remedy}", describe(uses[0]));
            if self.repeats > 0 {
                message += &format!(" ({} like it)", counted(self.repeats, "more call"));
            }
            let rank = steps.ranks.get(&allocation.device_key).copied();
            let witness = uses.iter().map(|it| steps.site(&it.call)).collect();
            (
                message,
                witness,
                Some(Bytes {
                    rank,
                    buffer,
                    range,
                }),
            )
        });
    }
}
