//! Pairs posts with waits, and judges each pairing that the schedule allows.
//!
//! Usually there is one. Where unordered queues share a signal, any of them may come first, and
//! the findings are those of all such orders.

use std::collections::{BTreeSet, HashSet};

use super::graph::{Channel, Graph, Key};
use super::races::{self, Ordering};
use super::run::{Run, Turns};
use super::search::Search;
use super::{result, signals};
use crate::Options;
use crate::error::Result;
use crate::report::{Findings, counted};
use crate::schedule::{Collective, Schedule};

/// How often the analysis may be repeated to tell parallel links apart.
const MAX_REPAIRINGS: usize = 3;
/// How many queues that share signals are each tried as the slowest.
const MAX_SLOW_QUEUES: usize = 16;
/// Steps that the search through all orders may run.
const SEARCH_BUDGET: usize = 1 << 19;

pub(super) struct Analysis<'a> {
    pub graph: Graph<'a>,
    /// The run with the most findings.
    pub run: Run,
    ordering: Ordering,
    pub findings: Findings,
    /// How many signals were paired by queue number.
    by_queue: usize,
    /// Shared channels whose orders were not all tried.
    unsettled: BTreeSet<u32>,
}

fn queues_of(graph: &Graph, steps: &[u32]) -> Vec<u32> {
    steps
        .iter()
        .map(|&step| graph.step(step).place.queue)
        .collect()
}

/// Whether the channel may stand for parallel links, which a classic dump prints alike. Each link
/// would have a queue of its own on both ranks, unordered with the others.
fn may_hide_links(graph: &Graph, channel: &Channel) -> bool {
    let sides = [&channel.posts, &channel.waits].map(|steps| queues_of(graph, steps));
    matches!(channel.key, Key::Remote { topic: 0, .. })
        && sides.iter().all(|queues| queues.first() != queues.last())
}

/// Whether each queue posts on `channel` as often as the peer's queue of that number waits.
fn pairs_by_queue(graph: &Graph, channel: &Channel) -> bool {
    queues_of(graph, &channel.posts) == queues_of(graph, &channel.waits)
}

struct Judge<'a> {
    options: &'a Options,
    collective: Option<&'a Collective>,
}

impl Judge<'_> {
    fn verdict(&self, graph: &Graph, run: &Run) -> Result<(Ordering, Findings)> {
        let mut findings = Findings::default();
        signals::check_signals(graph, run, &mut findings);
        let ordering = races::check_races(graph, run, self.options, &mut findings);
        if let Some(collective) = self.collective.filter(|_| run.finished()) {
            result::check_result(graph, run, collective, &mut findings)?;
        }
        Ok((ordering, findings))
    }
}

impl<'a> Analysis<'a> {
    /// Finds the deadlocks and races and, if there is a `collective`, checks the result.
    pub fn new(
        schedule: &'a Schedule,
        collective: Option<&Collective>,
        options: &Options,
    ) -> Result<Self> {
        let judge = Judge {
            options,
            collective,
        };
        let (mut by_queue, mut repairings) = (HashSet::new(), 0);
        let mut analysis = loop {
            let graph = Graph::new(schedule, &by_queue);
            let run = Run::new(&graph, Turns::Fair);
            let (ordering, findings) = judge.verdict(&graph, &run)?;
            let ambiguous = ordering
                .two_sided
                .iter()
                .map(|&it| &graph.channels[it as usize]);
            let parallel =
                ambiguous.filter(|it| may_hide_links(&graph, it) && pairs_by_queue(&graph, it));
            let before = by_queue.len();
            by_queue.extend(parallel.map(|channel| channel.key));
            if by_queue.len() == before || repairings == MAX_REPAIRINGS {
                let unsettled = ordering.ambiguous.clone();
                break Self {
                    graph,
                    run,
                    ordering,
                    findings,
                    by_queue: before,
                    unsettled,
                };
            }
            repairings += 1;
        };
        analysis.try_other_orders(&judge)?;
        Ok(analysis)
    }

    /// The unsettled channels for which queues really compete.
    fn shared(&self) -> BTreeSet<u32> {
        let hides_links = |it: &u32| {
            self.ordering.two_sided.contains(it)
                && may_hide_links(&self.graph, &self.graph.channels[*it as usize])
        };
        self.unsettled
            .iter()
            .copied()
            .filter(|it| !hides_links(it))
            .collect()
    }

    fn try_other_orders(&mut self, judge: &Judge) -> Result<()> {
        let mut shared = self.shared();
        if shared.is_empty() {
            return Ok(());
        }
        let (mut most, mut merged) = (self.findings.count(), HashSet::new());
        let first = std::mem::take(&mut self.findings);
        self.findings.merge(first, &mut merged);
        let mut tried = HashSet::from([self.run.partners.clone()]);
        let mut consider = |this: &mut Self, run: Run| -> Result<()> {
            if tried.insert(run.partners.clone()) {
                let (ordering, findings) = judge.verdict(&this.graph, &run)?;
                this.unsettled.extend(&ordering.ambiguous);
                if findings.count() > most {
                    (most, this.run) = (findings.count(), run);
                    this.ordering.straggler = ordering.straggler;
                }
                this.findings.merge(findings, &mut merged);
            }
            Ok(())
        };
        // These few orders differ widely, which counts where the search cannot finish.
        let channels = shared.iter().map(|&it| &self.graph.channels[it as usize]);
        let steps = channels.flat_map(|channel| channel.posts.iter().chain(&channel.waits));
        let rivals: BTreeSet<u32> = steps.map(|&step| self.graph.step(step).lane).collect();
        for slow in rivals.into_iter().take(MAX_SLOW_QUEUES) {
            let run = Run::new(&self.graph, Turns::Slow(slow));
            consider(self, run)?;
        }
        let mut search = Search::new(&self.graph, &shared);
        let cost = self.graph.steps.len() * self.graph.lanes.len().div_ceil(8);
        for _ in 0..SEARCH_BUDGET / cost {
            if let Some(run) = search.run(&self.graph) {
                consider(self, run)?;
            }
            if self.shared() != shared {
                shared = self.shared();
                search = Search::new(&self.graph, &shared);
            } else if !search.advance() {
                self.unsettled.retain(|channel| !shared.contains(channel));
                break;
            }
        }
        Ok(())
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.by_queue > 0 {
            notes.push(format!(
                "parallel links share {} in this schedule; posts were paired with the waits of the peer's queue of the same number",
                counted(self.by_queue, "signal"),
            ));
        }
        if let Some(&first) = self.unsettled.first() {
            let channel = &self.graph.channels[first as usize];
            let example = channel.posts.iter().chain(&channel.waits).take(1);
            notes.extend(example.map(|&step| format!(
                "unordered queues share {}, and not every pairing was tried; give each its own topic (first: {})",
                counted(self.unsettled.len(), "signal"),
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
