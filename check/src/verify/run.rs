//! One execution of a graph, which pairs each wait with a post.

use std::collections::VecDeque;

use super::graph::{Graph, Role};

pub(super) struct Run {
    /// The steps that ran, in the order in which they did.
    pub order: Vec<u32>,
    /// For each post and wait, the step that it was paired with.
    partners: Vec<Option<u32>>,
    /// For each lane, its first step that did not run.
    next: Vec<u32>,
}

impl Run {
    /// Advances the lanes in turn, a step at a time, until none can move. The lane `slow` moves
    /// only when no other can.
    pub fn new(graph: &Graph, slow: Option<u32>) -> Self {
        let mut order = Vec::with_capacity(graph.steps.len());
        let mut partners = vec![None; graph.steps.len()];
        let mut next: Vec<u32> = graph.lanes.iter().map(|lane| lane.start).collect();
        // For each channel, either posts that no wait has taken or waits that no post has met.
        let mut unpaired = vec![VecDeque::new(); graph.channels.len()];
        let mut ready: VecDeque<u32> = (0..graph.lanes.len() as u32).collect();
        while let Some(lane) = ready.pop_front() {
            if Some(lane) == slow && !ready.is_empty() {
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
