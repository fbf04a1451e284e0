//! Finding what unfinished calls wait for.
//!
//! A rank knows that a call has finished only once it has waited for it. So the calls are first run
//! in a simulation, in which each finishes as soon as its peers have reached theirs. Those that are
//! then first in line are the ones that are really stuck. They are the nodes of a wait-for graph.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    Batch, Channel, Finding, FindingKind, Record, Site, Source,
    table::{Table, last_call, last_reported_call, name_ranks},
};

/// The most missing ranks that a finding describes, and the most steps of a cycle.
const MAX_DESCRIBED: usize = 4;
const MAX_STEPS: usize = 8;

/// An unfinished call: one entry, or the entries of a batch.
struct Call {
    sites: Vec<Site>,
    /// The calls that must finish first: the previous one of its communicator, and of its stream.
    after: [Option<usize>; 2],
    is_done: bool,
}

/// How far a peer is from the call that meets another rank's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Peer {
    Ready,
    /// It has made this call, which is queued behind another.
    Queued(usize),
    /// It has not made the call.
    Late,
    /// There is no current record of it.
    Absent,
}

/// A stuck call. The ranks that are stuck in one collective share a node.
struct Node {
    site: Site,
    waiting: Vec<usize>,
    /// The ranks that it waits for, each with the stuck call that holds that rank up.
    awaited: Vec<(usize, Peer, Option<usize>)>,
}

struct Simulation<'a> {
    table: &'a Table<'a>,
    calls: Vec<Call>,
    by_number: HashMap<(usize, Channel, u64), usize>,
    /// Groups whose calls are known never to finish.
    explained: HashSet<u64>,
}

pub(crate) fn find(table: &Table<'_>, certain: &[Finding]) -> Vec<Finding> {
    let explained = certain.iter().filter(|it| it.kind != FindingKind::Left);
    let explained = explained.flat_map(|finding| finding.affected.first());
    let mut simulation = Simulation::new(table, explained.map(|&(group, _)| group).collect());
    simulation.run();
    let (nodes, node_of) = simulation.stuck();
    let mut findings = Vec::new();
    let mut in_cycle = HashSet::new();
    for cycle in cycles(&nodes, &node_of) {
        in_cycle.extend(cycle.iter().map(|call| node_of[call]));
        findings.push(simulation.describe_cycle(&cycle, &nodes, &node_of));
    }
    for (index, node) in nodes.iter().enumerate() {
        let has_idle_rank = node.awaited.iter().any(|(.., stuck)| stuck.is_none());
        if has_idle_rank || !in_cycle.contains(&index) {
            findings.extend(simulation.describe_wait(node));
        }
    }
    findings
}

impl<'a> Simulation<'a> {
    fn new(table: &'a Table<'a>, explained: HashSet<u64>) -> Self {
        let mut calls: Vec<Call> = Vec::new();
        let mut by_number = HashMap::new();
        for &index in table.groups.values().flat_map(BTreeMap::values) {
            let record = &table.records[index];
            // A rank that has left is stuck in nothing, unless files show it after the event.
            let has_left = record.is_closed && table.source != Source::Files;
            if record.is_stale || has_left {
                continue;
            }
            let mut previous = None;
            for (site, entry) in table.entries(index).filter(|(_, it)| !it.is_finished) {
                if previous.is_none() || entry.batch != Some(Batch::Next) {
                    calls.push(Call {
                        sites: Vec::new(),
                        after: [previous, None],
                        is_done: false,
                    });
                }
                let call = calls.len() - 1;
                previous = Some(call);
                calls[call].sites.push(site);
                by_number.insert((index, record.channel_of(entry), entry.sequence), call);
            }
        }
        let mut in_order = Vec::from_iter(0..calls.len());
        in_order.sort_by_key(|&call| table.at(calls[call].sites[0]).1.order);
        let mut last_on_stream = HashMap::new();
        for call in in_order {
            let (record, entry) = table.at(calls[call].sites[0]);
            calls[call].after[1] = last_on_stream.insert((record.process, entry.stream), call);
        }
        Self {
            table,
            calls,
            by_number,
            explained,
        }
    }

    /// The unfinished call that `call` is queued behind.
    fn blocker(&self, call: usize) -> Option<usize> {
        let mut after = self.calls[call].after.into_iter().flatten();
        after.find(|&earlier| !self.calls[earlier].is_done)
    }

    fn is_first_in_line(&self, call: usize) -> bool {
        !self.calls[call].is_done && self.blocker(call).is_none()
    }

    /// The ranks whose calls meet the entry at `site`.
    fn peers(&self, site: Site) -> impl Iterator<Item = (usize, Peer)> {
        let (record, entry) = self.table.at(site);
        let channel = record.channel_of(entry);
        let ranks = match entry.peer.filter(|_| entry.is_message()) {
            Some(peer) => peer..peer + 1,
            None => 0..record.size,
        };
        ranks.map(move |rank| (rank, self.peer(record, rank, channel, entry.sequence)))
    }

    fn peer(&self, own: &Record, rank: usize, channel: Channel, sequence: u64) -> Peer {
        let index = self.table.index_of(own.group, rank);
        let Some(index) = index.filter(|&index| !self.table.records[index].is_stale) else {
            let was_asked = match self.table.source {
                Source::Live { job } => own.job == job,
                Source::Files => true,
            };
            return if was_asked { Peer::Absent } else { Peer::Ready };
        };
        match self.by_number.get(&(index, channel, sequence)) {
            Some(&call) if self.blocker(call).is_some() => Peer::Queued(call),
            None if self.table.records[index].calls_on(channel) < sequence => Peer::Late,
            _ => Peer::Ready,
        }
    }

    fn is_explained(&self, call: usize) -> bool {
        let record = &self.table.records[self.calls[call].sites[0].record];
        self.explained.contains(&record.group)
    }

    fn run(&mut self) {
        let mut successors = vec![Vec::new(); self.calls.len()];
        for (call, Call { after, .. }) in self.calls.iter().enumerate() {
            for &earlier in after.iter().flatten() {
                successors[earlier].push(call);
            }
        }
        let mut line =
            Vec::from_iter((0..self.calls.len()).filter(|&it| self.is_first_in_line(it)));
        loop {
            // One rank's answer for a collective holds for all.
            let mut can_finish = HashMap::new();
            let mut is_met = |&site: &Site| {
                let key = self.node_key(site);
                let all_ready = || self.peers(site).all(|(_, peer)| peer == Peer::Ready);
                *can_finish.entry(key).or_insert_with(all_ready)
            };
            let finishes = |&call: &usize| {
                !self.is_explained(call) && self.calls[call].sites.iter().all(&mut is_met)
            };
            let finished;
            (finished, line) = line.into_iter().partition::<Vec<_>, _>(finishes);
            if finished.is_empty() {
                return;
            }
            for &call in &finished {
                self.calls[call].is_done = true;
            }
            let next = finished.iter().flat_map(|&call| &successors[call]);
            line.extend(next.filter(|&&call| self.is_first_in_line(call)));
            line.sort_unstable();
            line.dedup();
        }
    }

    /// The same for all ranks' entries of one collective, and different for all others.
    fn node_key(&self, site: Site) -> (u64, u64, Option<(usize, usize)>) {
        let (record, entry) = self.table.at(site);
        let message = entry.is_message().then_some((site.record, site.entry));
        (record.group, entry.sequence, message)
    }

    /// The nodes of the wait-for graph, and the node of each call that is first in line.
    fn stuck(&self) -> (Vec<Node>, HashMap<usize, usize>) {
        let mut stuck =
            Vec::from_iter((0..self.calls.len()).filter(|&it| self.is_first_in_line(it)));
        stuck.sort_by_key(|&call| self.table.at(self.calls[call].sites[0]).1.order);
        let location = |record: &Record| (record.process, record.device);
        let mut oldest = HashMap::new();
        for &call in &stuck {
            let record = &self.table.records[self.calls[call].sites[0].record];
            oldest.entry(location(record)).or_insert(call);
        }
        stuck.sort_unstable();

        let mut nodes: Vec<Node> = Vec::new();
        let mut by_key = HashMap::new();
        let mut node_of = HashMap::new();
        for call in stuck {
            let sites = &self.calls[call].sites;
            let record = &self.table.records[sites[0].record];
            let held_up_by = |rank, peer| match peer {
                Peer::Queued(call) => Some(self.first_in_line_before(call)),
                // Its thread may be waiting for that call, before it makes this one.
                Peer::Late => {
                    let late = &self.table.records[self.table.index_of(record.group, rank)?];
                    oldest.get(&location(late)).copied()
                }
                Peer::Ready | Peer::Absent => None,
            };
            let node = *by_key.entry(self.node_key(sites[0])).or_insert_with(|| {
                let unmet = |&site: &Site| {
                    let peers = self.peers(site).filter(|&(_, peer)| peer != Peer::Ready);
                    let awaited = peers.map(|(rank, peer)| (rank, peer, held_up_by(rank, peer)));
                    Some((site, Vec::from_iter(awaited))).filter(|(_, it)| !it.is_empty())
                };
                let unmet = sites
                    .iter()
                    .filter(|_| !self.is_explained(call))
                    .filter_map(unmet);
                // Of a batch, an item whose peer is idle says the most.
                let has_no_idle_rank = |(_, awaited): &(_, Vec<(_, _, Option<usize>)>)| {
                    awaited.iter().all(|(.., stuck)| stuck.is_some())
                };
                let (site, awaited) = unmet
                    .min_by_key(has_no_idle_rank)
                    .unwrap_or((sites[0], Vec::new()));
                nodes.push(Node {
                    site,
                    waiting: Vec::new(),
                    awaited,
                });
                nodes.len() - 1
            });
            nodes[node].waiting.push(record.rank);
            node_of.insert(call, node);
        }
        (nodes, node_of)
    }

    fn first_in_line_before(&self, mut call: usize) -> usize {
        // The bound matters only for records that contradict themselves.
        for _ in 0..self.calls.len() {
            match self.blocker(call) {
                Some(earlier) => call = earlier,
                None => break,
            }
        }
        call
    }

    /// `cycle` holds stuck calls, each of which waits for the rank of the next.
    fn describe_cycle(
        &self,
        cycle: &[usize],
        nodes: &[Node],
        node_of: &HashMap<usize, usize>,
    ) -> Finding {
        let site_of = |call: &usize| {
            let sites = &self.calls[*call].sites;
            let unmet = nodes[node_of[call]].site;
            if sites.contains(&unmet) {
                unmet
            } else {
                sites[0]
            }
        };
        let step = |site: &Site| {
            let (record, entry) = self.table.at(*site);
            format!(
                "{} in {}",
                record.name_rank(record.rank),
                record.name_call(entry)
            )
        };
        let sites = Vec::from_iter(cycle.iter().map(site_of));
        let mut steps = Vec::from_iter(sites.iter().take(MAX_STEPS).map(step));
        if let more @ 1.. = cycle.len().saturating_sub(MAX_STEPS) {
            steps.push(format!("{more} more ranks in turn, the last of"));
        }
        let affected = cycle
            .iter()
            .flat_map(|call| self.affected(&nodes[node_of[call]]));
        Finding {
            kind: FindingKind::Cycle,
            text: format!(
                "deadlock, in this cycle: {}, which waits for the first; make these calls in \
                 the same order on all ranks",
                steps.join(", which waits for ")
            ),
            affected: affected.collect(),
            sites,
        }
    }

    fn affected(&self, node: &Node) -> Vec<(u64, usize)> {
        let group = self.table.records[node.site.record].group;
        Vec::from_iter(node.waiting.iter().map(|&rank| (group, rank)))
    }

    fn describe_wait(&self, node: &Node) -> Option<Finding> {
        let (record, entry) = self.table.at(node.site);
        let ranks = Vec::from_iter(node.awaited.iter().map(|&(rank, ..)| rank));
        let mut awaited = node.awaited.clone();
        awaited.sort_by_key(|(.., stuck)| stuck.is_some());
        let kind = match awaited.first()? {
            (.., None) => FindingKind::Missing,
            (.., Some(_)) => FindingKind::Behind,
        };
        let describe = |&(rank, _, stuck): &(usize, Peer, Option<usize>)| {
            format!(
                "{} {}",
                record.name_rank(rank),
                self.describe_peer(node.site, rank, stuck)
            )
        };
        let described = Vec::from_iter(awaited.iter().take(MAX_DESCRIBED).map(describe));
        Some(Finding {
            kind,
            text: format!(
                "{} waits for {}: {}",
                record.name_call(entry),
                name_ranks(record, &ranks),
                described.join("; ")
            ),
            affected: self.affected(node),
            sites: vec![node.site],
        })
    }

    /// The state of a rank that the entry at `site` waits for, as a predicate.
    fn describe_peer(&self, site: Site, rank: usize, stuck: Option<usize>) -> String {
        if let Some(call) = stuck {
            let (record, entry) = self.table.at(self.calls[call].sites[0]);
            return format!("is itself waiting in {}", record.name_call(entry));
        }
        let is_live = self.table.source != Source::Files;
        let peer = self.table.index_of(self.table.at(site).0.group, rank);
        let Some(peer) = peer.map(|index| &self.table.records[index]) else {
            let own = self.table.at(site).0;
            let in_job = self.table.index_of(own.job, own.job_rank(rank));
            return match in_job.map(|index| &self.table.records[index]) {
                Some(parent) if !parent.is_stale => {
                    format!("has not made this group; {}", last_call(parent))
                }
                _ if is_live => "does not answer".into(),
                _ => "left no record".into(),
            };
        };
        let who = format!("(process {} on {})", peer.pid, peer.host);
        let last = last_call(peer);
        if peer.is_stale {
            format!(
                "{who} does not answer, so it or its host is stopped or cut off; {}",
                last_reported_call(peer)
            )
        } else if peer.is_closed {
            format!("{who} has left without making the call; {last}")
        } else if is_live {
            format!("{who} still answers, but has not made the call; {last}")
        } else {
            format!("{who} had not made the call; {last}")
        }
    }
}

/// Cycles of the wait-for graph that share no node, each as its stuck calls.
fn cycles(nodes: &[Node], node_of: &HashMap<usize, usize>) -> Vec<Vec<usize>> {
    let mut found = Vec::new();
    let mut is_visited = vec![false; nodes.len()];
    for start in 0..nodes.len() {
        if std::mem::replace(&mut is_visited[start], true) {
            continue;
        }
        // Each step is a node, the call by which it was entered, and its next edge.
        let mut path = vec![(start, None, 0)];
        let mut depths = HashMap::from([(start, 0)]);
        while let Some((node, _, edge)) = path.last_mut() {
            let Some(&(.., stuck)) = nodes[*node].awaited.get(*edge) else {
                depths.remove(node);
                path.pop();
                continue;
            };
            *edge += 1;
            let Some((call, &next)) = stuck.and_then(|call| Some((call, node_of.get(&call)?)))
            else {
                continue;
            };
            if let Some(&depth) = depths.get(&next) {
                let later = path[depth + 1..].iter().filter_map(|&(_, call, _)| call);
                found.push(Vec::from_iter([call].into_iter().chain(later)));
                break;
            }
            if !std::mem::replace(&mut is_visited[next], true) {
                depths.insert(next, path.len());
                path.push((next, Some(call), 0));
            }
        }
    }
    found
}
