//! Finds deadlocks among the nodes that cannot be reached.
//!
//! A call without its counterpart is a deadlock only if the counterpart could not have come later.
//! Otherwise the trace has merely ended, as it does when a healthy job is killed.

use std::collections::{HashMap, HashSet};

use super::dag::Node;
use super::steps::{Steps, UnmatchedCall};
use crate::error::Result;
use crate::memory;
use crate::report::{FindingKind, Findings, counted};

/// The most unmatched calls that get a note each.
const MAX_NOTES: usize = 4;
/// What the search for cycles needs for each waiting node.
const BYTES_PER_NODE: usize = 80;

/// Whether `node` is the end of an operation with peers that has started.
fn is_blocked_operation(node: &Node) -> bool {
    let state = node.state();
    let start = state.step.peer_op_start.as_ref();
    start.is_some_and(Node::is_reached)
}

/// The cycles of the wait-for graph, in which each blocked operation points to what blocks it.
fn cycles<'a>(steps: &'a Steps) -> Vec<Vec<&'a Node>> {
    let waiting = &steps.dag.waiting;
    let blocked = waiting.values().filter(|node| is_blocked_operation(node));
    let mut first_blocked = HashMap::new();
    for end in blocked.clone() {
        let call = end.state().step.ends.clone();
        let device_key = call.map(|call| steps.lane_of(&call).device_key);
        first_blocked.entry(device_key).or_insert(end);
    }
    let mut causes = HashMap::new();
    for earlier in waiting.values() {
        for (later, _) in &earlier.state().after {
            causes.entry(later.number()).or_insert(earlier);
        }
    }
    // A rank that has not made the matching call is blocked by its own first blocked operation.
    for unmatched in &steps.unmatched_calls {
        if let Some(blocker) = first_blocked.get(&unmatched.device_key) {
            causes.entry(unmatched.node.number()).or_insert(blocker);
        }
    }
    let mut visited = HashSet::new();
    let mut cycles = Vec::new();
    for end in blocked {
        let mut next = Some(end);
        let mut path = Vec::new();
        while let Some(node) = next.filter(|node| visited.insert(node.number())) {
            path.push(node);
            next = causes.get(&node.number()).copied();
        }
        let next = next.map(Node::number);
        let entry = path.iter().position(|node| Some(node.number()) == next);
        cycles.extend(entry.map(|entry| path.split_off(entry)));
    }
    cycles
}

/// Adds the deadlocks to `findings`, and returns notes.
pub(super) fn check(steps: &Steps, findings: &mut Findings) -> Result<Vec<String>> {
    memory::require(steps.dag.waiting.len() * BYTES_PER_NODE)?;
    let cycles = cycles(steps);
    for cycle in &cycles {
        findings.add(FindingKind::Deadlock, || {
            let waits = cycle.iter().filter(|node| is_blocked_operation(node));
            let waits: Vec<_> = waits
                .filter_map(|end| end.state().step.ends.clone())
                .collect();
            let message = format!(
                "a cycle of {}, each waiting for a peer's call that is held up by the next; \
                 a collective may wait for all ranks, and a send for its receive",
                counted(waits.len(), "call"),
            );
            (
                message,
                waits.iter().map(|call| steps.site(call)).collect(),
                None,
            )
        });
    }
    let explained: HashSet<_> = cycles.into_iter().flatten().map(Node::number).collect();
    let is_cause =
        |it: &&UnmatchedCall| it.start.is_reached() && !explained.contains(&it.node.number());
    let mut notes = Vec::new();
    for unmatched in steps.unmatched_calls.iter().filter(is_cause) {
        let peer = unmatched.peer;
        match unmatched.proof {
            Some(proof) => findings.add(FindingKind::Deadlock, || {
                let call = &unmatched.call.record.call;
                let message = format!(
                    "{call} waits for rank {peer} of its communicator, which never makes the \
                     matching call: {proof}"
                );
                (message, vec![steps.site(&unmatched.call)], None)
            }),
            None if notes.len() < MAX_NOTES => {
                let cause = unmatched.device_key.map_or("is missing", |_| "ends");
                let site = steps.site(&unmatched.call);
                notes.push(format!(
                    "the trace of rank {peer} {cause} while it is awaited by {site}"
                ));
            }
            None => {}
        }
    }
    let waiting = steps.dag.waiting.values();
    let unreached = waiting.filter(|node| node.state().step.starts.is_some());
    match unreached.count() {
        0 => {}
        count => notes.push(format!(
            "not checked: {} behind a wait that does not end",
            counted(count, "call")
        )),
    }
    Ok(notes)
}
