//! The bilateral view: each transfer also appears on the rank whose memory it touches.

use std::collections::{HashMap, HashSet};

use super::graph::Graph;
use super::run::Run;
use crate::Options;
use crate::error::{Result, refuse};
use crate::schedule::{Place, Schedule, Shadow, Task, Transfer};

/// A transfer by `rank`, as its target sees it.
fn mirrored(task: &Task, rank: u32) -> Option<Task> {
    let ends = task.transfer()?;
    let seen = Transfer::new(rank, ends.link, ends.remote, ends.local);
    Some(match *task {
        Task::Read(_) => Task::BeingRead(seen),
        Task::ReadReduce(_, reduction) => Task::BeingReadReduce(seen, reduction),
        Task::WriteReduce(_, reduction) => Task::BeingWrittenReduce(seen, reduction),
        _ => Task::BeingWritten(seen),
    })
}

/// For each transfer, the target's post that it starts after, and its wait that it ends before.
fn brackets(graph: &Graph, run: &Run) -> [HashMap<u32, u32>; 2] {
    let (mut starts, mut ends) = (HashMap::new(), HashMap::new());
    for lane in &graph.lanes {
        // For each peer, the wait since the last transfer, and the transfer since the last post.
        let (mut waited, mut moved) = (HashMap::new(), HashMap::new());
        for step in lane.clone() {
            match graph.task(step) {
                Some(Task::Wait(signal)) => drop(waited.insert(signal.peer, run.partner(step))),
                Some(Task::Post(signal)) => {
                    ends.extend(moved.remove(&signal.peer).zip(run.partner(step)))
                }
                Some(task) => {
                    if let Some(&Transfer { peer, .. }) = task.transfer() {
                        starts.extend(waited.remove(&peer).flatten().map(|post| (step, post)));
                        moved.insert(peer, step);
                    }
                }
                None => {}
            }
        }
    }
    [starts, ends]
}

/// What stands before a task, in its place, and after it.
type Slot = [Vec<Task>; 3];

struct View<'a> {
    original: &'a Schedule,
    slots: HashMap<Place, Slot>,
    /// Each rank's shadow queues, by the peer that they stand for.
    shadows: Vec<Vec<(u32, Vec<Task>)>>,
    /// The position among those of a rank's queue for a peer, incoming or outgoing.
    positions: HashMap<(u32, u32, bool), usize>,
}

impl View<'_> {
    /// The number and the tasks of a shadow queue.
    fn shadow(&mut self, rank: u32, peer: u32, outgoing: bool) -> (u32, &mut Vec<Task>) {
        let queues = &mut self.shadows[rank as usize];
        let position = *self
            .positions
            .entry((rank, peer, outgoing))
            .or_insert(queues.len());
        let number = self.original.queues(rank).max(1) + position as u32;
        if position == queues.len() {
            queues.push((
                peer,
                vec![Task::LocalWaitFromShadow(Shadow::new(peer, number, 0))],
            ));
        }
        (number, &mut queues[position].1)
    }

    fn slot(&mut self, place: Place) -> &mut Slot {
        let unchanged = || {
            [
                Vec::new(),
                vec![self.original.task(place).clone()],
                Vec::new(),
            ]
        };
        self.slots.entry(place).or_insert_with(unchanged)
    }

    /// Makes the shadow queue wait until the task at `place` has been issued.
    fn fork(&mut self, place: Place, peer: u32, outgoing: bool) {
        let (number, tasks) = self.shadow(place.rank, peer, outgoing);
        tasks.push(Task::LocalWaitFromShadow(Shadow::new(
            peer,
            number,
            place.queue,
        )));
        self.slot(place)[2].push(Task::LocalPostToShadow(Shadow::new(
            peer,
            place.queue,
            number,
        )));
    }

    /// Makes the task at `place` wait for what the shadow queue holds so far.
    fn join(&mut self, place: Place, peer: u32, outgoing: bool) {
        let (number, tasks) = self.shadow(place.rank, peer, outgoing);
        tasks.push(Task::LocalPostToShadow(Shadow::new(
            peer,
            number,
            place.queue,
        )));
        self.slot(place)[0].push(Task::LocalWaitFromShadow(Shadow::new(
            peer,
            place.queue,
            number,
        )));
    }

    fn finish(mut self) -> Result<Schedule> {
        let original = self.original;
        let mut view = Schedule::new(original.ranks())?;
        view.name.clone_from(&original.name);
        for (rank, shadows) in (0..).zip(self.shadows) {
            for (number, (peer, tasks)) in (original.queues(rank).max(1)..).zip(shadows) {
                view.push(
                    rank,
                    0,
                    Task::LocalPostToShadow(Shadow::new(peer, 0, number)),
                )?;
                tasks
                    .into_iter()
                    .try_for_each(|task| view.push(rank, number, task))?;
            }
        }
        for (place, task) in original.all_places() {
            let tasks = self
                .slots
                .remove(&place)
                .map_or_else(|| vec![task.clone()], |slot| slot.concat());
            tasks
                .into_iter()
                .try_for_each(|task| view.push(place.rank, place.queue, task))?;
        }
        Ok(view)
    }
}

impl Schedule {
    /// The schedule as HCCL's checker rewrites it, so that each rank can be read alone.
    ///
    /// A rank gets a shadow queue for each peer that touches its memory, with a `Being` task for
    /// each such transfer. Shadow signals place that task after the post that lets the transfer
    /// start and before the wait that learns of its end. A rank's own RDMA transfers, and the RDMA
    /// posts behind them, move to a second shadow queue for that peer, which rejoins at the next
    /// wait on it.
    ///
    /// The view is for reading. [`check`](Self::check) needs none, and takes the original.
    ///
    /// # Errors
    /// If the schedule deadlocks, or already holds derived or opaque tasks.
    pub fn bilateral(&self) -> Result<Schedule> {
        self.refuse_unknown_effects()?;
        let super::Analysis { graph, run, .. } =
            super::Analysis::new(self, None, &Options::default())?;
        if !run.finished() {
            refuse!("the schedule deadlocks, so it has no bilateral view; check it to see where");
        }
        let [starts, ends] = brackets(&graph, &run);
        let mut view = View {
            original: self,
            slots: HashMap::new(),
            shadows: vec![Vec::new(); self.ranks() as usize],
            positions: HashMap::new(),
        };
        // The lanes and peers with RDMA work that has not been rejoined.
        let mut away = HashSet::new();
        for &number in &run.order {
            let (step, Some(task)) = (graph.step(number), graph.task(number)) else {
                continue;
            };
            let (place, Some(peer)) = (step.place, task.peer()) else {
                continue;
            };
            if let Some(being) = mirrored(task, place.rank) {
                if let Some(&post) = starts.get(&number) {
                    view.fork(graph.step(post).place, place.rank, false);
                }
                view.shadow(peer, place.rank, false).1.push(being);
                if let Some(&wait) = ends.get(&number) {
                    view.join(graph.step(wait).place, place.rank, false);
                }
            }
            let route = (step.lane, peer);
            if task.rdma_peer().is_some() && (task.transfer().is_some() || away.contains(&route)) {
                away.insert(route);
                view.slot(place)[1].clear();
                view.fork(place, peer, true);
                view.shadow(place.rank, peer, true).1.push(task.clone());
            } else if matches!(task, Task::Wait(_)) && away.remove(&route) {
                view.join(place, peer, true);
            }
        }
        view.finish()
    }
}
