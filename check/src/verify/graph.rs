//! A schedule as chains of steps that post and wait on channels.
//!
//! A *chain* is a queue, or one of its loop bodies that run in parallel. A *channel* is a counting
//! semaphore: all posts and waits with the same [`SignalKey`].

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::clock::Epoch;
use crate::schedule::{Link, Notify, Schedule, Signal, Task, TaskId};

/// What a post and its wait have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum SignalKey {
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
    /// The fork (`false`) or the join (`true`) of the loop that starts at this task.
    Loop(TaskId, bool),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Work,
    Post(u32),
    Wait(u32),
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    pub id: TaskId,
    pub role: Role,
    pub chain: u32,
    /// Whether it is the task `id` itself, and not the fork or join of the loop that starts there.
    pub is_task: bool,
}

pub(super) struct Channel {
    pub key: SignalKey,
    pub posts: Vec<u32>,
    pub waits: Vec<u32>,
}

pub(super) struct Graph<'a> {
    pub schedule: &'a Schedule,
    /// Chain by chain.
    pub steps: Vec<Step>,
    /// The steps of each queue, and of each of its parallel loop bodies.
    pub chains: Vec<Range<u32>>,
    pub channels: Vec<Channel>,
}

/// The key of a task that posts (`true`) or waits (`false`).
fn signal_of(id: TaskId, task: &Task, by_queue: &HashSet<SignalKey>) -> Option<(SignalKey, bool)> {
    let rank = id.rank;
    let remote = |from, to, signal: &Signal| {
        let key = |queue| SignalKey::Remote {
            from,
            to,
            link: signal.link,
            notify: signal.notify,
            topic: signal.topic,
            queue,
        };
        key(by_queue.contains(&key(None)).then_some(id.queue))
    };
    Some(match *task {
        Task::LocalPostTo { topic } => (SignalKey::Local { rank, topic }, true),
        Task::LocalWaitFrom { topic } => (SignalKey::Local { rank, topic }, false),
        Task::Post(ref signal) => (remote(rank, signal.peer, signal), true),
        Task::Wait(ref signal) => (remote(signal.peer, rank, signal), false),
        _ => return None,
    })
}

/// A step whose chain and channel have no numbers yet: its task, the result of [`signal_of`], and
/// [`Step::is_task`].
type PendingStep = (TaskId, Option<(SignalKey, bool)>, bool);

/// Splits a queue into its own chain, which comes first, and chains for the bodies of its loops.
/// A group ends before the next begins, so groups can share those chains.
fn chains_of(
    schedule: &Schedule,
    rank: u32,
    queue: u32,
    by_queue: &HashSet<SignalKey>,
) -> Vec<Vec<PendingStep>> {
    let mut chains = vec![Vec::new()];
    // The starts of the loops that have not been joined, their group, and whether the last is open.
    let mut running = Vec::new();
    let mut running_group = 0;
    let mut inside = false;
    let join = |chains: &mut Vec<Vec<PendingStep>>, running: &mut Vec<TaskId>| {
        for (chain, start) in (1..).zip(running.drain(..)) {
            chains[chain].push((start, Some((SignalKey::Loop(start, true), true)), false));
            chains[0].push((start, Some((SignalKey::Loop(start, true), false)), false));
        }
    };
    for (id, task) in schedule.queue_tasks(rank, queue) {
        match *task {
            Task::LoopStart { group, .. } if !inside => {
                if group != running_group {
                    join(&mut chains, &mut running);
                }
                running.push(id);
                running_group = group;
                inside = true;
                if chains.len() == running.len() {
                    chains.push(Vec::new());
                }
                chains[0].push((id, Some((SignalKey::Loop(id, false), true)), false));
                chains[running.len()].push((id, Some((SignalKey::Loop(id, false), false)), false));
            }
            _ if !inside => join(&mut chains, &mut running),
            _ => {}
        }
        chains[running.len()].push((id, signal_of(id, task, by_queue), true));
        inside &= !matches!(task, Task::LoopEnd { .. });
    }
    join(&mut chains, &mut running);
    chains
}

impl<'a> Graph<'a> {
    /// Signals whose key is in `by_queue` pair only between queues with the same number.
    pub fn new(schedule: &'a Schedule, by_queue: &HashSet<SignalKey>) -> Self {
        let mut steps = Vec::with_capacity(schedule.task_count());
        let mut chains = Vec::new();
        let mut channels = Vec::new();
        let mut numbers = HashMap::new();
        let pending = schedule
            .all_queues()
            .flat_map(|(rank, queue)| chains_of(schedule, rank, queue, by_queue));
        for (chain, pending) in (0..).zip(pending.filter(|pending| !pending.is_empty())) {
            let start = steps.len() as u32;
            for (step, (id, signal, is_task)) in (start..).zip(pending) {
                let role = signal.map_or(Role::Work, |(key, posts)| {
                    let number = *numbers.entry(key).or_insert_with(|| {
                        channels.push(Channel {
                            key,
                            posts: Vec::new(),
                            waits: Vec::new(),
                        });
                        channels.len() as u32 - 1
                    });
                    let channel = &mut channels[number as usize];
                    let (list, role) = if posts {
                        (&mut channel.posts, Role::Post(number))
                    } else {
                        (&mut channel.waits, Role::Wait(number))
                    };
                    list.push(step);
                    role
                });
                steps.push(Step {
                    id,
                    role,
                    chain,
                    is_task,
                });
            }
            chains.push(start..steps.len() as u32);
        }
        Self {
            schedule,
            steps,
            chains,
            channels,
        }
    }

    pub fn step(&self, step: u32) -> Step {
        self.steps[step as usize]
    }

    pub fn task(&self, step: u32) -> Option<&'a Task> {
        let step = self.step(step);
        step.is_task.then(|| self.schedule.task(step.id))
    }

    pub fn site(&self, step: u32) -> crate::Site {
        self.schedule.site(self.step(step).id)
    }

    pub fn epoch(&self, step: u32) -> Epoch {
        Epoch {
            chain: self.step(step).chain,
            tick: step + 1,
        }
    }
}
