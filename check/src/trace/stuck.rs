//! Explains the steps that cannot be reached.
//!
//! A call without its counterpart is a deadlock only if the counterpart could not have come later.
//! Otherwise the trace has merely ended, as it does when a healthy job is killed.

use std::collections::{HashMap, HashSet};

use super::dag::{Node, Run};
use super::steps::{Absence, Steps};
use crate::report::{FindingKind, Findings, counted};

/// The most loose ends that get a note each.
const MAX_NOTES: usize = 4;

/// Follows from each stuck operation to what holds it up, and returns the cycles on the way.
fn cycles(steps: &Steps, run: &Run) -> Vec<Vec<Node>> {
    let ran = |node: Node| run.ran[node as usize];
    let waiting = steps
        .meetings
        .iter()
        .filter(|&&(start, end)| ran(start) && !ran(end));
    let mut first_waiting = HashMap::new();
    for &(_, end) in waiting.clone() {
        let seat = steps.steps[end as usize]
            .ends
            .map(|call| steps.lane_of(call).seat);
        first_waiting.entry(seat).or_insert(end);
    }
    // A rank that has not made its call is held up by whatever it is stuck in.
    let stand_in = |it: &Absence| Some((it.node, *first_waiting.get(&it.seat)?));
    let stand_ins: HashMap<Node, Node> = steps.absences.iter().filter_map(stand_in).collect();
    let cause = |node: Node| {
        let earlier = run.before.of(node).iter().map(|&(earlier, _)| earlier);
        earlier
            .filter(|&it| !ran(it))
            .min()
            .or(stand_ins.get(&node).copied())
    };
    let (mut visited, mut cycles) = (HashSet::new(), Vec::new());
    for &(_, end) in waiting {
        let (mut next, mut path) = (Some(end), Vec::new());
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
pub(super) fn check(steps: &Steps, run: &Run, findings: &mut Findings) -> Vec<String> {
    let ran = |node: Node| run.ran[node as usize];
    let cycles = cycles(steps, run);
    let starts: HashMap<Node, Node> = match cycles.is_empty() {
        true => HashMap::new(),
        false => steps
            .meetings
            .iter()
            .map(|&(start, end)| (end, start))
            .collect(),
    };
    for cycle in &cycles {
        findings.add(FindingKind::Deadlock, || {
            let waits = cycle.iter().filter(|end| starts.get(end).is_some_and(|&start| ran(start)));
            let waits: Vec<_> = waits.filter_map(|&end| steps.steps[end as usize].ends).collect();
            let message = format!(
                "a cycle of {}, each waiting for a peer's call that is held up by the next; a collective may wait for all ranks, and a send for its receive",
                counted(waits.len(), "call"),
            );
            (message, waits.iter().map(|&call| steps.site(call)).collect(), None)
        });
    }
    let explained: HashSet<Node> = cycles.into_iter().flatten().collect();
    let mut notes = Vec::new();
    for absence in steps
        .absences
        .iter()
        .filter(|it| ran(it.start) && !explained.contains(&it.node))
    {
        let peer = absence.peer;
        match absence.proof {
            Some(proof) => findings.add(FindingKind::Deadlock, || {
                let call = &steps.calls[absence.call as usize].record.call;
                let message = format!("{call} waits for rank {peer} of its communicator, which never makes the matching call: {proof}");
                (message, vec![steps.site(absence.call)], None)
            }),
            None if notes.len() < MAX_NOTES => {
                let cause = absence.seat.map_or("is missing", |_| "ends");
                let site = steps.site(absence.call);
                notes.push(format!("the trace of rank {peer} {cause} while it is awaited by {site}"));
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
