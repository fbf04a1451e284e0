//! A schedule as lanes of steps that post and wait on channels.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::clock::Epoch;
use crate::schedule::{Link, Notify, Place, Schedule, Signal, Task};

/// What a post and its wait have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Local {
        rank: u32,
        topic: u64,
    },
    Remote {
        from: u32,
        to: u32,
        link: Link,
        notify: Notify,
        topic: u64,
        /// The queue on both ranks, where that is taken to identify one of several parallel links.
        queue: Option<u32>,
    },
    /// The start of a loop's body, or its end.
    Loop(Place, bool),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Work,
    Post(u32),
    Wait(u32),
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub place: Place,
    pub role: Role,
    pub lane: u32,
    /// Whether it is the task at `place`, and not the fork or join of the loop there.
    pub is_task: bool,
}

pub(super) struct Channel {
    pub key: Key,
    pub posts: Vec<u32>,
    pub waits: Vec<u32>,
}

pub(super) struct Graph<'a> {
    pub schedule: &'a Schedule,
    /// Lane by lane.
    pub steps: Vec<Step>,
    /// The steps of each queue, and of each of its parallel loop bodies.
    pub lanes: Vec<Range<u32>>,
    pub channels: Vec<Channel>,
}

/// The key of a task that posts (`true`) or waits (`false`).
fn signal_of(place: Place, task: &Task, by_queue: &HashSet<Key>) -> Option<(Key, bool)> {
    let rank = place.rank;
    let remote = |from, to, signal: &Signal| {
        let key = |queue| Key::Remote {
            from,
            to,
            link: signal.link,
            notify: signal.notify,
            topic: signal.topic,
            queue,
        };
        key(by_queue.contains(&key(None)).then_some(place.queue))
    };
    Some(match *task {
        Task::LocalPostTo { topic } => (Key::Local { rank, topic }, true),
        Task::LocalWaitFrom { topic } => (Key::Local { rank, topic }, false),
        Task::Post(ref signal) => (remote(rank, signal.peer, signal), true),
        Task::Wait(ref signal) => (remote(signal.peer, rank, signal), false),
        _ => return None,
    })
}

/// A step before its lane and channel have numbers.
type Draft = (Place, Option<(Key, bool)>, bool);

/// Splits a queue into its own lane, which comes first, and lanes for the bodies of its loops.
/// A group ends before the next begins, so groups can share those lanes.
fn lanes_of(
    schedule: &Schedule,
    rank: u32,
    queue: u32,
    by_queue: &HashSet<Key>,
) -> Vec<Vec<Draft>> {
    let mut lanes = vec![Vec::new()];
    // The starts of the loops that have not been joined, their group, and whether the last is open.
    let (mut running, mut running_group, mut inside) = (Vec::new(), 0, false);
    let join = |lanes: &mut Vec<Vec<Draft>>, running: &mut Vec<Place>| {
        for (lane, start) in (1..).zip(running.drain(..)) {
            lanes[lane].push((start, Some((Key::Loop(start, true), true)), false));
            lanes[0].push((start, Some((Key::Loop(start, true), false)), false));
        }
    };
    for (place, task) in schedule.places(rank, queue) {
        match *task {
            Task::LoopStart { group, .. } if !inside => {
                if group != running_group {
                    join(&mut lanes, &mut running);
                }
                running.push(place);
                (running_group, inside) = (group, true);
                if lanes.len() == running.len() {
                    lanes.push(Vec::new());
                }
                lanes[0].push((place, Some((Key::Loop(place, false), true)), false));
                lanes[running.len()].push((place, Some((Key::Loop(place, false), false)), false));
            }
            _ if !inside => join(&mut lanes, &mut running),
            _ => {}
        }
        lanes[running.len()].push((place, signal_of(place, task, by_queue), true));
        inside &= !matches!(task, Task::LoopEnd { .. });
    }
    join(&mut lanes, &mut running);
    lanes
}

impl<'a> Graph<'a> {
    /// Signals whose key is in `by_queue` pair only between queues with the same number.
    pub fn new(schedule: &'a Schedule, by_queue: &HashSet<Key>) -> Self {
        let mut steps = Vec::with_capacity(schedule.task_count());
        let (mut lanes, mut channels) = (Vec::new(), Vec::new());
        let mut numbers = HashMap::new();
        let drafts = schedule
            .all_queues()
            .flat_map(|(rank, queue)| lanes_of(schedule, rank, queue, by_queue));
        for (lane, drafts) in (0..).zip(drafts.filter(|drafts| !drafts.is_empty())) {
            let start = steps.len() as u32;
            for (step, (place, signal, is_task)) in (start..).zip(drafts) {
                let role = signal.map_or(Role::Work, |(key, posts)| {
                    let number = *numbers.entry(key).or_insert_with(|| {
                        let (posts, waits) = Default::default();
                        channels.push(Channel { key, posts, waits });
                        channels.len() as u32 - 1
                    });
                    let channel = &mut channels[number as usize];
                    let (list, role) = match posts {
                        true => (&mut channel.posts, Role::Post(number)),
                        false => (&mut channel.waits, Role::Wait(number)),
                    };
                    list.push(step);
                    role
                });
                steps.push(Step {
                    place,
                    role,
                    lane,
                    is_task,
                });
            }
            lanes.push(start..steps.len() as u32);
        }
        Self {
            schedule,
            steps,
            lanes,
            channels,
        }
    }

    pub fn step(&self, step: u32) -> Step {
        self.steps[step as usize]
    }

    pub fn task(&self, step: u32) -> Option<&'a Task> {
        let step = self.step(step);
        step.is_task.then(|| self.schedule.task(step.place))
    }

    pub fn site(&self, step: u32) -> crate::Site {
        self.schedule.site(self.step(step).place)
    }

    pub fn epoch(&self, step: u32) -> Epoch {
        Epoch {
            lane: self.step(step).lane,
            tick: step + 1,
        }
    }
}
