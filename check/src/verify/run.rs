//! One execution of a graph, which pairs each wait with a post.

use std::collections::{HashSet, VecDeque};

use super::graph::{Graph, Role};

pub(super) struct Run {
    /// The steps that ran, in the order in which they did.
    pub order: Vec<u32>,
    /// For each post and wait, the step that it was paired with.
    pub partners: Vec<Option<u32>>,
    /// For each lane, its first step that did not run.
    next: Vec<u32>,
}

/// Who goes first where lanes compete for a signal.
pub(super) enum Turns<'a> {
    /// Whoever comes first.
    Fair,
    /// This lane moves only when no other can.
    Slow(u32),
    /// These steps are held until nothing else can move. Then the function chooses among those that
    /// could go, or ends the run.
    Chosen(&'a HashSet<u32>, &'a mut dyn FnMut(&[u32]) -> Option<u32>),
}

impl Run {
    /// Advances the lanes in turn, a step at a time, until none can move.
    pub fn new(graph: &Graph, mut turns: Turns) -> Self {
        let mut order = Vec::with_capacity(graph.steps.len());
        let mut partners = vec![None; graph.steps.len()];
        let mut next: Vec<u32> = graph.lanes.iter().map(|lane| lane.start).collect();
        // For each channel, either posts that no wait has taken or waits that no post has met.
        let mut unpaired = vec![VecDeque::<u32>::new(); graph.channels.len()];
        let mut ready: VecDeque<u32> = (0..graph.lanes.len() as u32).collect();
        let mut held: Vec<u32> = Vec::new();
        loop {
            let (lane, released) = match (ready.pop_front(), &mut turns) {
                (Some(lane), _) => (lane, false),
                (None, Turns::Chosen(_, choose)) => {
                    let can_go = |step: &u32| match graph.step(*step).role {
                        Role::Wait(channel) => unpaired[channel as usize]
                            .front()
                            .is_some_and(|&it| graph.step(it).role == Role::Post(channel)),
                        _ => true,
                    };
                    let Some(step) =
                        choose(&held.iter().copied().filter(can_go).collect::<Vec<_>>())
                    else {
                        break;
                    };
                    held.retain(|&other| other != step);
                    (graph.step(step).lane, true)
                }
                (None, _) => break,
            };
            if matches!(turns, Turns::Slow(slow) if slow == lane) && !ready.is_empty() {
                ready.push_back(lane);
                continue;
            }
            let step = next[lane as usize];
            if step == graph.lanes[lane as usize].end {
                continue;
            }
            let role = graph.step(step).role;
            if let (Role::Post(channel) | Role::Wait(channel), None) =
                (role, partners[step as usize])
            {
                if !released && matches!(turns, Turns::Chosen(shared, _) if shared.contains(&step))
                {
                    held.push(step);
                    continue;
                }
                let queue = &mut unpaired[channel as usize];
                let posts = role == Role::Post(channel);
                match queue.pop_front_if(|other| graph.step(*other).role != role) {
                    Some(other) => {
                        partners[step as usize] = Some(other);
                        partners[other as usize] = Some(step);
                        ready.extend(posts.then(|| graph.step(other).lane));
                    }
                    None => {
                        queue.push_back(step);
                        if !posts {
                            continue;
                        }
                    }
                }
            }
            order.push(step);
            next[lane as usize] += 1;
            ready.push_back(lane);
        }
        Self {
            order,
            partners,
            next,
        }
    }

    pub fn partner(&self, step: u32) -> Option<u32> {
        self.partners[step as usize]
    }

    pub fn finished(&self) -> bool {
        self.order.len() == self.partners.len()
    }

    pub fn ran(&self, graph: &Graph, step: u32) -> bool {
        step < self.next[graph.step(step).lane as usize]
    }

    /// The wait at which `lane` is stuck, if it is.
    pub fn stuck_at(&self, graph: &Graph, lane: u32) -> Option<u32> {
        let next = self.next[lane as usize];
        (next < graph.lanes[lane as usize].end).then_some(next)
    }
}
