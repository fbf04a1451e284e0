//! Checks a schedule.
//!
//! The schedule becomes a [`Graph`] of lanes. One [`Run`] of it pairs waits with posts, which
//! fixes what happens before what, and shows any deadlock. Vector clocks over that run find the
//! races, and a replay of it finds the result.

mod bilateral;
mod contents;
mod graph;
mod races;
mod result;
mod run;
mod signals;
mod tasks;
mod timeline;

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use graph::{Channel, Graph, Key};
use races::Ordering;
use run::Run;

use crate::Options;
use crate::error::Result;
use crate::report::{Bytes, Findings, Report, counted};
use crate::schedule::{Buffer, Schedule, Task};

/// How often the analysis may be repeated to tell parallel links apart.
const MAX_REPAIRINGS: usize = 3;
/// How many other orders are tried where queues compete for one signal.
const MAX_ORDERS: usize = 16;

/// A range's name in a message, and its form in a finding.
fn bytes(rank: u32, buffer: Buffer, range: Range<u64>) -> (String, Option<Bytes>) {
    let name = format!("{buffer}[{range:?}] of rank {rank}");
    let bytes = Bytes {
        rank: Some(rank),
        buffer: buffer.to_string(),
        range,
    };
    (name, Some(bytes))
}

struct Analysis<'a> {
    graph: Graph<'a>,
    run: Run,
    ordering: Ordering,
    findings: Findings,
    /// How many signals were paired by queue number.
    by_queue: usize,
}

fn queues_of(graph: &Graph, steps: &[u32]) -> Vec<u32> {
    steps
        .iter()
        .map(|&step| graph.step(step).place.queue)
        .collect()
}

/// Whether the channel may stand for parallel links, which a classic dump prints alike. Each link
/// would have a queue of its own on both ranks.
fn may_hide_links(graph: &Graph, channel: &Channel) -> bool {
    let sides = [&channel.posts, &channel.waits].map(|steps| queues_of(graph, steps));
    matches!(channel.key, Key::Remote { topic: 0, .. })
        && sides.iter().all(|queues| queues.first() != queues.last())
}

/// Whether each queue posts on `channel` as often as the peer's queue of that number waits.
fn pairs_by_queue(graph: &Graph, channel: &Channel) -> bool {
    queues_of(graph, &channel.posts) == queues_of(graph, &channel.waits)
}

/// Pairs the signals, and adds the deadlocks and races to `known`.
fn analyse<'a>(schedule: &'a Schedule, options: &Options, known: &Findings) -> Analysis<'a> {
    let attempt = |graph: &Graph, slow| {
        let (run, mut findings) = (Run::new(graph, slow), known.clone());
        signals::check_signals(graph, &run, &mut findings);
        let ordering = races::check_races(graph, &run, options, &mut findings);
        (run, ordering, findings)
    };
    let mut by_queue = HashSet::new();
    let mut graph = Graph::new(schedule, &by_queue);
    let mut outcome = attempt(&graph, None);
    for _ in 0..MAX_REPAIRINGS {
        let before = by_queue.len();
        let ambiguous = outcome
            .1
            .ambiguous
            .iter()
            .map(|&number| &graph.channels[number as usize]);
        let parallel = ambiguous
            .filter(|channel| may_hide_links(&graph, channel) && pairs_by_queue(&graph, channel));
        by_queue.extend(parallel.map(|channel| channel.key));
        if by_queue.len() == before {
            break;
        }
        graph = Graph::new(schedule, &by_queue);
        outcome = attempt(&graph, None);
    }
    // Where queues really share a signal, any of them may come last, and each order must be sound.
    let ambiguous = outcome
        .1
        .ambiguous
        .iter()
        .map(|&number| &graph.channels[number as usize]);
    let shared = ambiguous.filter(|channel| !may_hide_links(&graph, channel));
    let steps = shared.flat_map(|channel| channel.posts.iter().chain(&channel.waits));
    let rivals: BTreeSet<u32> = steps.map(|&step| graph.step(step).lane).collect();
    for slow in rivals.into_iter().take(MAX_ORDERS) {
        let other = attempt(&graph, Some(slow));
        if other.2.count() > outcome.2.count() {
            outcome = other;
        }
    }
    let (run, ordering, findings) = outcome;
    Analysis {
        graph,
        run,
        ordering,
        findings,
        by_queue: by_queue.len(),
    }
}

impl Analysis<'_> {
    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.by_queue > 0 {
            notes.push(format!(
                "parallel links share {} in this schedule; posts were paired with the waits of the peer's queue of the same number",
                counted(self.by_queue, "signal"),
            ));
        }
        if let Some(&first) = self.ordering.ambiguous.first() {
            let channel = &self.graph.channels[first as usize];
            let example = channel.posts.iter().chain(&channel.waits).take(1);
            notes.extend(example.map(|&step| format!(
                "unordered queues share {}, and not every pairing was tried; give each its own topic (first: {})",
                counted(self.ordering.ambiguous.len(), "signal"),
                self.graph.site(step),
            )));
        }
        if !self.run.finished() {
            let stuck = counted(self.graph.steps.len() - self.run.order.len(), "step");
            notes.push(format!(
                "the deadlock holds up {stuck}; their races and the result were not checked"
            ));
        } else if let Some((step, rank, buffer)) = self.ordering.straggler {
            let site = self.graph.site(step);
            notes.push(format!(
                "the main queue of rank {rank} can end while its {buffer} is still in use by {site}"
            ));
        }
        notes
    }
}

impl Schedule {
    fn refuse_unknown_effects(&self) -> Result<()> {
        self.all_places().try_for_each(|(place, task)| match task {
            Task::Opaque(_) => Err(self.blame(
                place,
                "the dump omits this AIV or CCU subgraph, so it cannot be judged",
            )),
            _ if task.is_derived() => Err(self.blame(
                place,
                "this is a bilateral view; give the schedule that it was derived from",
            )),
            _ => Ok(()),
        })
    }

    /// Checks queue shapes, bounds, sizes, pairing, deadlock, memory conflicts and the result, and
    /// reports all that it finds. Bounds need the [buffers' sizes](Self::set_buffers) and the
    /// result needs the [collective](Self::collective); the report's notes say what was left out.
    ///
    /// # Errors
    /// If the collective's arguments do not fit the number of ranks, or the schedule holds derived
    /// or opaque tasks.
    pub fn check(&self, options: &Options) -> Result<Report> {
        self.refuse_unknown_effects()?;
        let mut subject = self
            .name
            .iter()
            .map(|name| format!("{name}: "))
            .collect::<String>();
        if let Some(collective) = &self.collective {
            collective.layout(self.ranks())?;
            subject += &format!("{collective}; ");
        }
        let queues = counted(self.all_queues().count(), "queue");
        let (ranks, tasks) = (
            counted(self.ranks() as usize, "rank"),
            counted(self.task_count(), "task"),
        );
        subject += &format!("{ranks}, {queues}, {tasks}");

        let mut findings = Findings::default();
        tasks::check_shapes(self, &mut findings);
        let without_size = tasks::check_slices(self, &mut findings);
        let mut analysis = analyse(self, options, &findings);
        let mut notes = [self.remarks.clone(), analysis.notes()].concat();
        if !without_size.is_empty() {
            let names: Vec<_> = without_size.iter().map(|buffer| buffer.name()).collect();
            notes.push(format!(
                "bounds were not checked in {}: no size was given (--buffers)",
                names.join(", ")
            ));
        }
        let (graph, run) = (&analysis.graph, &analysis.run);
        match &self.collective {
            None => {
                notes.push("the result was not checked: no collective was given (--op)".to_owned())
            }
            Some(collective) if run.finished() => {
                result::check_result(graph, run, collective, &mut analysis.findings)?
            }
            Some(_) => {}
        }
        let mut report = analysis.findings.into_report(subject, notes);
        report.timeline = options.timeline.then(|| timeline::timeline(graph, run));
        Ok(report)
    }
}
