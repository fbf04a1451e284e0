//! Lays a schedule out for drawing.

use std::collections::HashMap;

use super::graph::{Graph, Role};
use super::run::Run;
use crate::report::{Arrow, Mark, Row, Shape, Timeline};
use crate::schedule::Task;

fn shape(task: &Task) -> Shape {
    match task {
        _ if task.reduction().is_some() => Shape::Reduce,
        Task::LocalCopy { .. } => Shape::Copy,
        Task::Read(_) | Task::Write(_) => Shape::Transfer,
        Task::Post(_) | Task::LocalPostTo { .. } => Shape::Post,
        Task::Wait(_) | Task::LocalWaitFrom { .. } => Shape::Wait,
        _ => Shape::Other,
    }
}

pub(super) fn timeline(graph: &Graph, run: &Run) -> Timeline {
    let schedule = graph.schedule;
    let mut timeline = Timeline::default();
    let mut rows = HashMap::new();
    for (row, (rank, queue)) in (0..).zip(schedule.all_queues()) {
        rows.insert((rank, queue), row);
        let marks = schedule.tasks(rank, queue).iter();
        timeline.lanes.push(Row {
            name: format!("rank {rank} queue {queue}"),
            marks: marks
                .map(|task| Mark::new(shape(task), task.summary()))
                .collect(),
        });
    }
    let position = |step| {
        let id = graph.step(step).id;
        (rows[&(id.rank, id.queue)], id.index)
    };
    // The first column after each step, and after each chain's steps so far.
    let mut after = vec![0; graph.steps.len()];
    let mut free = vec![0; graph.chains.len()];
    let stuck = (0..graph.steps.len() as u32).filter(|&step| !run.ran(graph, step));
    for number in run.order.iter().copied().chain(stuck) {
        let step = graph.step(number);
        let post = run
            .partner(number)
            .filter(|_| matches!(step.role, Role::Wait(_)));
        let column = free[step.chain as usize].max(post.map_or(0, |post| after[post as usize]));
        after[number as usize] = column + u32::from(step.is_task);
        free[step.chain as usize] = after[number as usize];
        if step.is_task {
            let (row, index) = position(number);
            let mark = &mut timeline.lanes[row as usize].marks[index as usize];
            mark.column = column;
            mark.ran = run.ran(graph, number);
            timeline
                .arrows
                .extend(post.map(|post| Arrow(position(post), (row, index))));
        }
    }
    timeline
}
