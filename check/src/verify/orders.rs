//! Pairs posts with waits, and checks each pairing that the schedule allows.
//!
//! Usually there is one. Where unordered queues share a signal, any of them may come first, and
//! the findings are those of all such orders.

use std::collections::{BTreeSet, HashSet};

use super::graph::{Channel, Graph, SignalKey};
use super::races::{self, OrderingInfo};
use super::run::{Policy, Run};
use super::search::Search;
use super::{result, signals};
use crate::Options;
use crate::error::Result;
use crate::report::{Findings, counted};
use crate::schedule::{Collective, Schedule};

/// How often the analysis may be repeated to tell parallel links apart.
const MAX_PAIRING_RETRIES: usize = 3;
/// How many queues that share signals are each tried as the slowest.
const MAX_SLOW_QUEUES: usize = 16;
/// Steps that the search through all orders may run.
const SEARCH_BUDGET: usize = 1 << 19;

pub(super) struct Analysis<'a> {
    pub graph: Graph<'a>,
    /// The run with the most findings.
    pub run: Run,
    ordering: OrderingInfo,
    pub findings: Findings,
    /// How many signals were paired by queue number.
    by_queue: usize,
    /// Shared channels whose orders were not all tried.
    unexplored: BTreeSet<u32>,
}

fn queues_of(graph: &Graph, steps: &[u32]) -> Vec<u32> {
    steps
        .iter()
        .map(|&step| graph.step(step).id.queue)
        .collect()
}

/// Whether the channel may stand for parallel links, which a classic dump prints alike. Each link
/// would have a queue of its own on both ranks, unordered with the others.
fn may_hide_links(graph: &Graph, channel: &Channel) -> bool {
    let sides = [&channel.posts, &channel.waits].map(|steps| queues_of(graph, steps));
    matches!(channel.key, SignalKey::Remote { topic: 0, .. })
        && sides.iter().all(|queues| queues.first() != queues.last())
}

/// Whether each queue posts on `channel` as often as the peer's queue of that number waits.
fn pairs_by_queue(graph: &Graph, channel: &Channel) -> bool {
    queues_of(graph, &channel.posts) == queues_of(graph, &channel.waits)
}

struct RunChecker<'a> {
    options: &'a Options,
    collective: Option<&'a Collective>,
}

impl RunChecker<'_> {
    fn check(&self, graph: &Graph, run: &Run) -> Result<(OrderingInfo, Findings)> {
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
        let checker = RunChecker {
            options,
            collective,
        };
        let mut by_queue = HashSet::new();
        let mut retries = 0;
        let mut analysis = loop {
            let graph = Graph::new(schedule, &by_queue);
            let run = Run::new(&graph, Policy::RoundRobin);
            let (ordering, findings) = checker.check(&graph, &run)?;
            let ambiguous = ordering
                .two_sided
                .iter()
                .map(|&it| &graph.channels[it as usize]);
            let parallel =
                ambiguous.filter(|it| may_hide_links(&graph, it) && pairs_by_queue(&graph, it));
            let before = by_queue.len();
            by_queue.extend(parallel.map(|channel| channel.key));
            if by_queue.len() == before || retries == MAX_PAIRING_RETRIES {
                let unexplored = ordering.ambiguous.clone();
                break Self {
                    graph,
                    run,
                    ordering,
                    findings,
                    by_queue: before,
                    unexplored,
                };
            }
            retries += 1;
        };
        analysis.try_other_orders(&checker)?;
        Ok(analysis)
    }

    /// The unexplored channels for which queues really compete, without those that may stand for
    /// parallel links.
    fn shared(&self) -> BTreeSet<u32> {
        let hides_links = |it: &u32| {
            self.ordering.two_sided.contains(it)
                && may_hide_links(&self.graph, &self.graph.channels[*it as usize])
        };
        self.unexplored
            .iter()
            .copied()
            .filter(|it| !hides_links(it))
            .collect()
    }

    fn try_other_orders(&mut self, checker: &RunChecker) -> Result<()> {
        let mut shared = self.shared();
        if shared.is_empty() {
            return Ok(());
        }
        let mut most_findings = self.findings.count();
        let mut merged = HashSet::new();
        let first = std::mem::take(&mut self.findings);
        self.findings.merge(first, &mut merged);
        let mut tried = HashSet::from([self.run.partners.clone()]);
        let mut consider = |this: &mut Self, run: Run| -> Result<()> {
            if tried.insert(run.partners.clone()) {
                let (ordering, findings) = checker.check(&this.graph, &run)?;
                this.unexplored.extend(&ordering.ambiguous);
                if findings.count() > most_findings {
                    most_findings = findings.count();
                    this.run = run;
                    this.ordering.late_access = ordering.late_access;
                }
                this.findings.merge(findings, &mut merged);
            }
            Ok(())
        };
        // First let each competing chain run last. These orders are far apart, so they find faults
        // even where the exhaustive search below runs out of budget.
        let channels = shared.iter().map(|&it| &self.graph.channels[it as usize]);
        let steps = channels.flat_map(|channel| channel.posts.iter().chain(&channel.waits));
        let contending: BTreeSet<u32> = steps.map(|&step| self.graph.step(step).chain).collect();
        for slow in contending.into_iter().take(MAX_SLOW_QUEUES) {
            let run = Run::new(&self.graph, Policy::RunLast(slow));
            consider(self, run)?;
        }
        let mut search = Search::new(&self.graph, &shared);
        let cost = self.graph.steps.len() * self.graph.chains.len().div_ceil(8);
        for _ in 0..SEARCH_BUDGET / cost {
            if let Some(run) = search.run(&self.graph) {
                consider(self, run)?;
            }
            if self.shared() != shared {
                shared = self.shared();
                search = Search::new(&self.graph, &shared);
            } else if !search.advance() {
                self.unexplored.retain(|channel| !shared.contains(channel));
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
        if let Some(&first) = self.unexplored.first() {
            let channel = &self.graph.channels[first as usize];
            if let Some(&example) = channel.posts.first().or(channel.waits.first()) {
                notes.push(format!(
                    "unordered queues share {}, and not every pairing was tried; give each its \
                     own topic (first: {})",
                    counted(self.unexplored.len(), "signal"),
                    self.graph.site(example),
                ));
            }
        }
        if !self.run.finished() {
            let stuck = counted(self.graph.steps.len() - self.run.order.len(), "step");
            notes.push(format!(
                "the deadlock holds up {stuck}; their races and the result were not checked"
            ));
        } else if let Some((step, rank, buffer)) = self.ordering.late_access {
            let site = self.graph.site(step);
            notes.push(format!(
                "the main queue of rank {rank} can end while its {buffer} is still in use by {site}"
            ));
        }
        notes
    }
}
