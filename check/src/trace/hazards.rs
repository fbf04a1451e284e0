//! Follows the steps with vector clocks, and judges each use of memory.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use rangemap::RangeSet;

use super::dag::{Run, Tie};
use super::record::{Action, Memory};
use super::steps::{Effect, Steps, Use};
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

/// A use, but for its place in a loop: its lane, function, allocation and effect.
type Likeness<'a> = (u32, &'a str, u32, Effect);

#[derive(Default)]
struct State {
    history: History,
    written: RangeSet<u64>,
    /// The use that freed it.
    freed: Option<u32>,
}

struct Judge<'a> {
    steps: &'a Steps<'a>,
    /// By allocation.
    states: Vec<State>,
    hazards: Vec<Hazard>,
    known: HashMap<(Option<Likeness<'a>>, Likeness<'a>), usize>,
}

impl<'a> Judge<'a> {
    fn used(&self, number: u32) -> &'a Use {
        &self.steps.uses[number as usize]
    }

    fn likeness(&self, number: u32) -> Likeness<'a> {
        let Use { touch, call, .. } = self.used(number);
        let call = self.steps.calls[*call as usize];
        (call.lane, &call.record.call, touch.allocation, touch.effect)
    }

    fn add(&mut self, earlier: Option<u32>, later: u32, range: Range<u64>) {
        let (a, b) = (earlier.map(|it| self.likeness(it)), self.likeness(later));
        let key = a.map_or((None, b), |a| (Some(a.min(b)), a.max(b)));
        let last_call = self.used(later).call;
        let position = *self.known.entry(key).or_insert(self.hazards.len());
        match self.hazards.get_mut(position) {
            Some(it) => {
                it.repeats +=
                    usize::from(std::mem::replace(&mut it.last_call, last_call) != last_call)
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

    /// Whether two uses by one call can clash. The items of a batch land in any order.
    fn clash_within(&self, a: &Use, b: &Use) -> bool {
        let action = &self.steps.calls[a.call as usize].record.action;
        matches!(action, Action::Work { peers: Some(_), .. })
            && [a, b].iter().all(|it| it.touch.effect == Effect::Write)
    }

    /// `aside` is what the process's threads know between them.
    fn apply(&mut self, number: u32, clock: &Clock, aside: Option<&Clock>) {
        let this = self.used(number);
        let (touch, epoch) = (&this.touch, this.epoch);
        let memory = self.steps.allocations[touch.allocation as usize].memory;
        let aside = aside.filter(|_| memory == Memory::Host && !touch.remote);
        let mode = if touch.effect == Effect::Read {
            Mode::Read
        } else {
            Mode::Write
        };
        let state = &self.states[touch.allocation as usize];
        if let Some(free) = state.freed {
            return self.add(Some(free), number, touch.range.clone());
        }
        let clashes = |access: &Access| {
            let other = self.used(access.step);
            let handed_over =
                !other.touch.remote && aside.is_some_and(|it| it.has_seen(access.epoch));
            !handed_over && (other.call != this.call || self.clash_within(other, this))
        };
        let unordered: Vec<_> = state
            .history
            .unordered(&touch.range, mode, clock)
            .filter(clashes)
            .collect();
        let gap = (mode == Mode::Read && memory == Memory::Device)
            .then(|| state.written.gaps(&touch.range).next());
        if let Some(gap) = gap.flatten() {
            self.add(None, number, gap);
        }
        for access in unordered {
            self.add(Some(access.step), number, access.range);
        }
        let state = &mut self.states[touch.allocation as usize];
        let range = touch.range.clone();
        match touch.effect {
            Effect::Free => {
                return *state = State {
                    freed: Some(number),
                    ..State::default()
                };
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

    fn on_host(&self, it: &Use) -> bool {
        self.steps.lane_of(it.call).stream.is_none()
    }

    /// The kind of fault, and the remedy.
    fn diagnose(&self, uses: &[&Use]) -> (FindingKind, &'static str) {
        let any = |test: &dyn Fn(&Use) -> bool| uses.iter().any(|it| test(it));
        let remedy = if any(&|it| it.touch.remote) {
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
            _ if any(&|it| it.touch.effect == Effect::Free) => (FindingKind::EarlyFree, remedy),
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
            .map(|&it| self.used(it))
            .collect();
        let (kind, remedy) = self.diagnose(&uses);
        findings.add(kind, || {
            let allocation = &steps.allocations[uses[0].touch.allocation as usize];
            let (Range { start, end }, range) = (&allocation.addresses, hazard.range.clone());
            let memory = if allocation.memory == Memory::Host {
                "host"
            } else {
                "device"
            };
            let buffer = format!("{memory} buffer {start:#x}");
            let owner = steps.owner(allocation.seat);
            let place = format!(
                "bytes {range:?} of the {}-byte {buffer} of {owner}",
                end - start
            );
            let deed = |it: &Use| {
                let verb = match it.touch.effect {
                    Effect::Read => "reads",
                    Effect::Write => "writes",
                    Effect::Free => "frees",
                };
                format!("{} {verb}", steps.calls[it.call as usize].record.call)
            };
            let fault = match uses[..] {
                [a, b] if a.touch.effect == Effect::Free => format!("and {} them even so", deed(b)),
                [_, b] => format!("{} them, and nothing orders the two", deed(b)),
                _ => "which nothing has written".to_owned(),
            };
            let mut message = format!("{} {place}, {fault}; {remedy}", deed(uses[0]));
            if hazard.repeats > 0 {
                message += &format!(" ({} like it)", counted(hazard.repeats, "more call"));
            }
            let rank = steps.ranks.get(&allocation.seat).copied();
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

pub(super) fn check(steps: &Steps, run: &Run, findings: &mut Findings) {
    let mut judge = Judge {
        steps,
        states: steps.allocations.iter().map(|_| State::default()).collect(),
        hazards: Vec::new(),
        known: HashMap::new(),
    };
    // Each node's clock, and how many nodes have yet to look at it.
    let mut clocks: Vec<Option<(Clock, usize)>> = vec![None; steps.dag.len()];
    for &node in &run.order {
        let (mut clock, mut aside) = (Clock::new(steps.clock_lanes as usize), None);
        for &(earlier, tie) in run.before.of(node) {
            let slot = &mut clocks[earlier as usize];
            let (known, readers) = slot.as_mut().expect("it ran earlier");
            match tie {
                Tie::Order => clock.join(known),
                Tie::Aside => aside = Some(known.clone()),
                Tie::Delay => {}
            }
            *readers -= 1;
            slot.take_if(|(_, readers)| *readers == 0);
        }
        let step = &steps.steps[node as usize];
        step.uses
            .clone()
            .for_each(|number| judge.apply(number, &clock, aside.as_ref()));
        step.epoch
            .into_iter()
            .for_each(|epoch| clock.observe(epoch));
        let readers = run.after.of(node).len();
        clocks[node as usize] = (readers > 0).then_some((clock, readers));
    }
    // A read that races with the write that it lacks has one fault, not two.
    let pairs = judge
        .hazards
        .iter()
        .filter_map(|it| Some([it.earlier?, it.later]));
    let pairs = pairs.filter(|pair| {
        pair.iter()
            .any(|&it| judge.used(it).touch.effect == Effect::Write)
    });
    let racing: HashSet<u32> = pairs.flatten().collect();
    for hazard in &judge.hazards {
        if hazard.earlier.is_some() || !racing.contains(&hazard.later) {
            judge.report(hazard, findings);
        }
    }
}
