//! Lays a trace out for drawing.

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

pub(super) fn timeline(steps: &Steps) -> Timeline {
    let drawing = steps.dag.drawing.as_ref().expect("the graph was kept");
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
    let position = |call: usize| {
        let call = &steps.calls[call];
        (rows[call.lane as usize], call.index)
    };
    // The first column after each node, and the latest call that the node comes after.
    let mut after: Vec<(u32, Option<usize>)> = vec![(0, None); steps.dag.len()];
    for &number in drawing.order.iter().chain(steps.dag.waiting.keys()) {
        let (node, before) = &drawing.nodes[number];
        let step = &node.state().step;
        let causes: Vec<_> = before.iter().map(|&earlier| after[earlier]).collect();
        after[number] = causes.iter().copied().max().unwrap_or_default();
        let Some(call) = step.starts.as_ref().or(step.ends.as_ref()) else {
            continue;
        };
        let call = call.number;
        let (row, index) = position(call);
        let mark = &mut timeline.lanes[row as usize].marks[index as usize];
        if step.starts.is_some() {
            mark.column = after[number].0;
            after[number].0 += 1;
        }
        mark.ran = node.is_reached();
        after[number].1 = Some(call);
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
