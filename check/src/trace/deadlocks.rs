//! Finds deadlocks among the nodes that cannot be reached.
//!
//! A call without its counterpart is a deadlock only if the counterpart could not have come later.
//! Otherwise the trace has merely ended, as it does when a healthy job is killed.

use std::collections::{HashMap, HashSet};

use super::dag::{Node, Traversal};
use super::steps::{Steps, UnmatchedCall};
use crate::report::{FindingKind, Findings, counted};

/// The most unmatched calls that get a note each.
const MAX_NOTES: usize = 4;

/// The cycles of the wait-for graph, in which each blocked operation points to what blocks it.
fn cycles(steps: &Steps, traversal: &Traversal) -> Vec<Vec<Node>> {
    let ran = |node: Node| traversal.ran[node as usize];
    let waiting = steps
        .peer_ops
        .iter()
        .filter(|&&(start, end)| ran(start) && !ran(end));
    let mut first_waiting = HashMap::new();
    for &(_, end) in waiting.clone() {
        let device_key = steps.steps[end as usize]
            .ends
            .map(|call| steps.lane_of(call).device_key);
        first_waiting.entry(device_key).or_insert(end);
    }
    // A rank that has not made the matching call is blocked by its own first blocked operation.
    let blocker = |it: &UnmatchedCall| Some((it.node, *first_waiting.get(&it.device_key)?));
    let blockers: HashMap<Node, Node> = steps.unmatched_calls.iter().filter_map(blocker).collect();
    let cause = |node: Node| {
        let earlier = traversal
            .before
            .of(node)
            .iter()
            .map(|&(earlier, _)| earlier);
        earlier
            .filter(|&it| !ran(it))
            .min()
            .or(blockers.get(&node).copied())
    };
    let mut visited = HashSet::new();
    let mut cycles = Vec::new();
    for &(_, end) in waiting {
        let mut next = Some(end);
        let mut path = Vec::new();
        while let Some(node) = next.filter(|&node| visited.insert(node)) {
            path.push(node);
            next = cause(node);
        }
        let entry = path.iter().position(|&node| Some(node) == next);
        cycles.extend(entry.map(|entry| path.split_off(entry)));
    }
    cycles
}

/// Adds the deadlocks to `findings`, and returns notes.
pub(super) fn check(steps: &Steps, traversal: &Traversal, findings: &mut Findings) -> Vec<String> {
    let ran = |node: Node| traversal.ran[node as usize];
    let cycles = cycles(steps, traversal);
    let starts: HashMap<Node, Node> = if cycles.is_empty() {
        HashMap::new()
    } else {
        steps
            .peer_ops
            .iter()
            .map(|&(start, end)| (end, start))
            .collect()
    };
    for cycle in &cycles {
        findings.add(FindingKind::Deadlock, || {
            let waits = cycle
                .iter()
                .filter(|end| starts.get(end).is_some_and(|&start| ran(start)));
            let waits: Vec<_> = waits
                .filter_map(|&end| steps.steps[end as usize].ends)
                .collect();
            let message = format!(
                "a cycle of {}, each waiting for a peer's call that is held up by the next; \
                 a collective may wait for all ranks, and a send for its receive",
                counted(waits.len(), "call"),
            );
            (
                message,
                waits.iter().map(|&call| steps.site(call)).collect(),
                None,
            )
        });
    }
    let explained: HashSet<Node> = cycles.into_iter().flatten().collect();
    let mut notes = Vec::new();
    for unmatched in steps
        .unmatched_calls
        .iter()
        .filter(|it| ran(it.start) && !explained.contains(&it.node))
    {
        let peer = unmatched.peer;
        match unmatched.proof {
            Some(proof) => findings.add(FindingKind::Deadlock, || {
                let call = &steps.calls[unmatched.call as usize].record.call;
                let message = format!(
                    "{call} waits for rank {peer} of its communicator, which never makes the \
                     matching call: {proof}"
                );
                (message, vec![steps.site(unmatched.call)], None)
            }),
            None if notes.len() < MAX_NOTES => {
                let cause = unmatched.device_key.map_or("is missing", |_| "ends");
                let site = steps.site(unmatched.call);
                notes.push(format!(
                    "the trace of rank {peer} {cause} while it is awaited by {site}"
                ));
            }
            None => {}
        }
    }
    let unreached = (0..)
        .zip(&steps.steps)
        .filter(|(node, step)| step.starts.is_some() && !ran(*node));
    match unreached.count() {
        0 => {}
        count => notes.push(format!(
            "not checked: {} behind a wait that does not end",
            counted(count, "call")
        )),
    }
    notes
}
