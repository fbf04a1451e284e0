//! Finds races, early frees and reads of unwritten memory, with vector clocks over the graph.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use rangemap::RangeSet;

use super::dag::{Edge, Traversal};
use super::record::{Action, Memory};
use super::steps::{Effect, MemoryUse, Steps};
use crate::clock::Clock;
use crate::history::{Access, History, Mode};
use crate::report::{Bytes, FindingKind, Findings, counted};

/// A fault, and how often a loop has repeated it.
struct Hazard {
    /// The use that came first in this run, unless the fault needs only one.
    earlier: Option<u32>,
    later: u32,
    range: Range<u64>,
    /// The last call that repeated it.
    last_call: u32,
    repeats: usize,
}

/// What stays the same when a loop repeats a use: its lane, function, allocation and effect.
type DedupKey<'a> = (u32, &'a str, u32, Effect);

#[derive(Default)]
struct AllocationState {
    history: History,
    written: RangeSet<u64>,
    /// The use that freed it.
    freed: Option<u32>,
}

struct RaceDetector<'a> {
    steps: &'a Steps<'a>,
    /// By allocation.
    states: Vec<AllocationState>,
    hazards: Vec<Hazard>,
    known: HashMap<(Option<DedupKey<'a>>, DedupKey<'a>), usize>,
}

impl<'a> RaceDetector<'a> {
    fn use_at(&self, number: u32) -> &'a MemoryUse {
        &self.steps.uses[number as usize]
    }

    fn dedup_key(&self, number: u32) -> DedupKey<'a> {
        let MemoryUse { region, call, .. } = self.use_at(number);
        let call = self.steps.calls[*call as usize];
        (
            call.lane,
            &call.record.call,
            region.allocation,
            region.effect,
        )
    }

    fn add(&mut self, earlier: Option<u32>, later: u32, range: Range<u64>) {
        let a = earlier.map(|it| self.dedup_key(it));
        let b = self.dedup_key(later);
        let key = a.map_or((None, b), |a| (Some(a.min(b)), a.max(b)));
        let last_call = self.use_at(later).call;
        let position = *self.known.entry(key).or_insert(self.hazards.len());
        match self.hazards.get_mut(position) {
            Some(hazard) => {
                if hazard.last_call != last_call {
                    hazard.last_call = last_call;
                    hazard.repeats += 1;
                }
            }
            None => self.hazards.push(Hazard {
                earlier,
                later,
                range,
                last_call,
                repeats: 0,
            }),
        }
    }

    /// Whether two uses by one call conflict. The items of a batch are written in any order.
    fn conflict_within_call(&self, a: &MemoryUse, b: &MemoryUse) -> bool {
        let action = &self.steps.calls[a.call as usize].record.action;
        matches!(action, Action::Work { peers: Some(_), .. })
            && [a, b].iter().all(|it| it.region.effect == Effect::Write)
    }

    /// Checks one use, and records it. `host_clock` is what all threads of the process together
    /// have waited for; it orders only accesses to pinned host memory.
    fn apply(&mut self, number: u32, clock: &Clock, host_clock: Option<&Clock>) {
        let this = self.use_at(number);
        let region = &this.region;
        let epoch = this.epoch;
        let memory = self.steps.allocations[region.allocation as usize].memory;
        let host_clock = host_clock.filter(|_| memory == Memory::Host && !region.remote);
        let mode = if region.effect == Effect::Read {
            Mode::Read
        } else {
            Mode::Write
        };
        let state = &self.states[region.allocation as usize];
        if let Some(free) = state.freed {
            return self.add(Some(free), number, region.range.clone());
        }
        let conflicts = |access: &Access| {
            let other = self.use_at(access.step);
            let handed_over =
                !other.region.remote && host_clock.is_some_and(|it| it.has_seen(access.epoch));
            !handed_over && (other.call != this.call || self.conflict_within_call(other, this))
        };
        let unordered: Vec<_> = state
            .history
            .unordered(&region.range, mode, clock)
            .filter(conflicts)
            .collect();
        let gap = (mode == Mode::Read && memory == Memory::Device)
            .then(|| state.written.gaps(&region.range).next());
        if let Some(gap) = gap.flatten() {
            self.add(None, number, gap);
        }
        for access in unordered {
            self.add(Some(access.step), number, access.range);
        }
        let state = &mut self.states[region.allocation as usize];
        let range = region.range.clone();
        match region.effect {
            Effect::Free => {
                *state = AllocationState {
                    freed: Some(number),
                    ..AllocationState::default()
                };
                return;
            }
            Effect::Write => state.written.insert(range.clone()),
            Effect::Read => {}
        }
        state.history.record(&Access {
            step: number,
            epoch,
            mode,
            range,
        });
    }

    fn on_host(&self, it: &MemoryUse) -> bool {
        self.steps.lane_of(it.call).stream.is_none()
    }

    /// The kind of fault, and the remedy.
    fn diagnose(&self, uses: &[&MemoryUse]) -> (FindingKind, &'static str) {
        let any = |test: &dyn Fn(&MemoryUse) -> bool| uses.iter().any(|it| test(it));
        let remedy = if any(&|it| it.region.remote) {
            "a put or get tells nobody, so let one side wait for its stream and then notify the other"
        } else if any(&|it| self.on_host(it)) {
            "the host's call does not wait for streams, so synchronize first"
        } else {
            "record an event on one stream and wait for it on the other"
        };
        match uses {
            [_] => (
                FindingKind::UnwrittenRead,
                "fresh device memory holds rubbish, so fill it first",
            ),
            [a, b] if a.call == b.call => (
                FindingKind::MemoryConflict,
                "the parts of one call land in any order",
            ),
            _ if any(&|it| it.region.effect == Effect::Free) => (FindingKind::EarlyFree, remedy),
            _ if any(&|it| self.on_host(it)) => (FindingKind::EarlyCopy, remedy),
            _ => (FindingKind::MemoryConflict, remedy),
        }
    }

    fn report(&self, hazard: &Hazard, findings: &mut Findings) {
        let steps = self.steps;
        let uses: Vec<_> = hazard
            .earlier
            .iter()
            .chain([&hazard.later])
            .map(|&it| self.use_at(it))
            .collect();
        let (kind, remedy) = self.diagnose(&uses);
        findings.add(kind, || {
            let allocation = &steps.allocations[uses[0].region.allocation as usize];
            let Range { start, end } = &allocation.addresses;
            let range = hazard.range.clone();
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
                let verb = match it.region.effect {
                    Effect::Read => "reads",
                    Effect::Write => "writes",
                    Effect::Free => "frees",
                };
                format!("{} {verb}", steps.calls[it.call as usize].record.call)
            };
            let fault = match uses[..] {
                [a, b] if a.region.effect == Effect::Free => {
                    format!("and {} them even so", describe(b))
                }
                [_, b] => format!("{} them, and nothing orders the two", describe(b)),
                _ => "which nothing has written".to_owned(),
            };
            let mut message = format!("{} {location}, {fault}; {remedy}", describe(uses[0]));
            if hazard.repeats > 0 {
                message += &format!(" ({} like it)", counted(hazard.repeats, "more call"));
            }
            let rank = steps.ranks.get(&allocation.device_key).copied();
            let witness = uses.iter().map(|it| steps.site(it.call)).collect();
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

pub(super) fn check(steps: &Steps, traversal: &Traversal, findings: &mut Findings) {
    let mut detector = RaceDetector {
        steps,
        states: steps
            .allocations
            .iter()
            .map(|_| AllocationState::default())
            .collect(),
        hazards: Vec::new(),
        known: HashMap::new(),
    };
    // Each node's clock, and how many nodes have yet to look at it.
    let mut clocks: Vec<Option<(Clock, usize)>> = vec![None; steps.dag.len()];
    for &node in &traversal.order {
        let mut clock = Clock::new(steps.chain_count as usize);
        let mut host_clock = None;
        for &(earlier, edge) in traversal.before.of(node) {
            let slot = &mut clocks[earlier as usize];
            let (known, readers) = slot.as_mut().expect("it ran earlier");
            match edge {
                Edge::Order => clock.join(known),
                Edge::HostOnly => host_clock = Some(known.clone()),
                Edge::MayWait => {}
            }
            *readers -= 1;
            slot.take_if(|(_, readers)| *readers == 0);
        }
        let step = &steps.steps[node as usize];
        step.uses
            .clone()
            .for_each(|number| detector.apply(number, &clock, host_clock.as_ref()));
        step.epoch
            .into_iter()
            .for_each(|epoch| clock.observe(epoch));
        let readers = traversal.after.of(node).len();
        clocks[node as usize] = (readers > 0).then_some((clock, readers));
    }
    // A read that races with a write is reported as a race, and not also as an unwritten read.
    let pairs = detector
        .hazards
        .iter()
        .filter_map(|it| Some([it.earlier?, it.later]));
    let pairs = pairs.filter(|pair| {
        pair.iter()
            .any(|&it| detector.use_at(it).region.effect == Effect::Write)
    });
    let racing: HashSet<u32> = pairs.flatten().collect();
    for hazard in &detector.hazards {
        if hazard.earlier.is_some() || !racing.contains(&hazard.later) {
            detector.report(hazard, findings);
        }
    }
}
