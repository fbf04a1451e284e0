//! Lays a trace out for drawing.

use super::dag::{Edge, Node, Traversal};
use super::record::{Action, Peers};
use super::steps::Steps;
use crate::report::{Arrow, Mark, Row, Shape, Timeline};

fn shape(action: &Action) -> Shape {
    match action {
        Action::Work {
            peers: Some(Peers::Collective { .. }),
            ..
        } => Shape::Collective,
        Action::Work { peers: Some(_), .. } => Shape::Transfer,
        Action::Work { .. } | Action::Copy(_) => Shape::Copy,
        Action::Record { .. } | Action::Signal { .. } => Shape::Post,
        Action::Wait { .. }
        | Action::Sync { .. }
        | Action::EndStream { .. }
        | Action::Await { .. } => Shape::Wait,
        _ => Shape::Other,
    }
}

pub(super) fn timeline(steps: &Steps, traversal: &Traversal) -> Timeline {
    let mut sorted: Vec<_> = steps.lanes.iter().enumerate().collect();
    sorted.sort_by_key(|(_, lane)| (steps.ranks.get(&lane.device_key), **lane));
    let mut timeline = Timeline::default();
    let mut rows = vec![0; sorted.len()];
    for (row, (number, lane)) in (0..).zip(sorted) {
        rows[number] = row;
        timeline.lanes.push(Row {
            name: steps.lane_name(*lane),
            marks: Vec::new(),
        });
    }
    for call in &steps.calls {
        let mark = Mark::new(shape(&call.record.action), call.text());
        timeline.lanes[rows[call.lane as usize] as usize]
            .marks
            .push(mark);
    }
    let position = |call: u32| {
        let call = steps.calls[call as usize];
        (rows[call.lane as usize], call.index)
    };
    // The first column after each node, and the latest call that the node comes after.
    let mut after: Vec<(u32, Option<u32>)> = vec![(0, None); steps.dag.len()];
    let stuck = (0..steps.dag.len() as Node).filter(|&node| !traversal.ran[node as usize]);
    for node in traversal.order.iter().copied().chain(stuck) {
        let step = &steps.steps[node as usize];
        let causes = traversal
            .before
            .of(node)
            .iter()
            .filter(|(_, edge)| *edge != Edge::HostOnly);
        let causes: Vec<_> = causes
            .map(|&(earlier, _)| after[earlier as usize])
            .collect();
        after[node as usize] = causes.iter().copied().max().unwrap_or_default();
        let Some(call) = step.starts.or(step.ends) else {
            continue;
        };
        let (row, index) = position(call);
        let mark = &mut timeline.lanes[row as usize].marks[index as usize];
        if step.starts.is_some() {
            mark.column = after[node as usize].0;
            after[node as usize].0 += 1;
        }
        mark.ran = traversal.ran[node as usize];
        after[node as usize].1 = Some(call);
        if step.ends.is_some() && matches!(mark.shape, Shape::Wait | Shape::Transfer) {
            let others = causes
                .iter()
                .filter(|cause| cause.1.is_some_and(|it| position(it).0 != row));
            let source = others.max().and_then(|cause| cause.1);
            timeline
                .arrows
                .extend(source.map(|it| Arrow(position(it), (row, index))));
        }
    }
    timeline
}
