//! The checks that need no order: the shape of queues, and each task's slices.

use std::collections::BTreeSet;

use super::bytes;
use crate::history::overlap;
use crate::report::{FindingKind, Findings};
use crate::schedule::{Buffer, Schedule, Task, TaskId};

pub(super) fn check_shapes(schedule: &Schedule, findings: &mut Findings) {
    for (rank, queue) in schedule.all_queues() {
        let mut fault = |index: usize, message: &str| {
            let index = index as u32;
            findings.add(FindingKind::QueueShape, || {
                let message = format!("rank {rank} queue {queue} {message}");
                (
                    message,
                    vec![schedule.site(TaskId { rank, queue, index })],
                    None,
                )
            });
        };
        let tasks = schedule.tasks(rank, queue);
        let padding = |task: &Task| matches!(task, Task::LocalCopy { src, .. } if src.size == 0);
        if let Some(last) = tasks
            .iter()
            .rposition(|task| !padding(task))
            .filter(|_| queue > 0)
        {
            if !matches!(tasks[0], Task::LocalWaitFrom { .. }) {
                fault(
                    0,
                    "does not start with a LocalWaitFrom, so it can run before the collective begins",
                );
            }
            if !matches!(tasks[last], Task::LocalPostTo { .. }) {
                fault(
                    last,
                    "does not end with a LocalPostTo, so the main queue can finish before it",
                );
            }
        }
        let mut open = None;
        for (at, task) in tasks.iter().enumerate() {
            match (task, open) {
                (&Task::LoopStart { group, index }, None) => open = Some((at, (group, index))),
                (Task::LoopStart { .. }, Some(_)) => fault(at, "starts a loop inside a loop"),
                (&Task::LoopEnd { group, index }, _) => {
                    let started = open.take().map(|(_, name)| name);
                    if started != Some((group, index)) {
                        fault(at, "ends a loop that it has not started");
                    }
                }
                _ => {}
            }
        }
        if let Some((at, _)) = open {
            fault(at, "starts a loop that it never ends");
        }
    }
}

/// Returns the buffers in use whose size is not known.
pub(super) fn check_slices(schedule: &Schedule, findings: &mut Findings) -> BTreeSet<Buffer> {
    let mut without_size = BTreeSet::new();
    for (id, task) in schedule.all_tasks() {
        let Some(movement) = task.movement(id.rank) else {
            continue;
        };
        let witness = || vec![schedule.site(id)];
        let dst = movement.dst;
        let dst_rank = movement.dst_rank;
        let srcs = movement.srcs.iter().map(|src| (*src, movement.src_rank));
        for (slice, rank) in srcs.chain([(dst, dst_rank)]) {
            match schedule.buffer_size(rank, slice.buffer) {
                None => {
                    without_size.insert(slice.buffer);
                }
                Some(size) if slice.range().end <= size => {}
                Some(size) => findings.add(FindingKind::OutOfBounds, || {
                    let (name, bytes) = bytes(rank, slice.buffer, slice.range());
                    (
                        format!("{name} is outside the buffer's {size} bytes"),
                        witness(),
                        bytes,
                    )
                }),
            }
        }
        for (src, target) in movement.pairs() {
            if src.size > dst.size {
                findings.add(FindingKind::SizeMismatch, || {
                    let (name, bytes) = bytes(dst_rank, dst.buffer, dst.range());
                    let message = format!(
                        "{} bytes are moved into {name}, which holds {}",
                        src.size, dst.size
                    );
                    (message, witness(), bytes)
                });
            }
            let shared = overlap(&src.range(), &target.range());
            if (movement.src_rank, src.buffer) == (dst_rank, dst.buffer) && !shared.is_empty() {
                findings.add(FindingKind::MemoryConflict, || {
                    let (name, bytes) = bytes(dst_rank, dst.buffer, shared);
                    (
                        format!("{name} is both a task's source and its destination"),
                        witness(),
                        bytes,
                    )
                });
            }
        }
    }
    without_size
}
