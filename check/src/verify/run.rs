//! One execution of a graph, which pairs each wait with a post.

use std::collections::{HashSet, VecDeque};

use super::graph::{Graph, Role};

pub(super) struct Run {
    /// The steps that ran, in the order in which they did.
    pub order: Vec<u32>,
    /// For each post and wait, the step that it was paired with.
    pub partners: Vec<Option<u32>>,
    /// For each chain, its first step that did not run.
    next: Vec<u32>,
}

/// The scheduling policy, which decides the pairing where chains compete for a signal.
pub(super) enum Policy<'a> {
    /// The chains take one step each, in turn.
    RoundRobin,
    /// This chain moves only when no other can.
    RunLast(u32),
    /// These steps are held back until nothing else can run. Then the function chooses one of those
    /// that are enabled, or returns `None` to end the run.
    Controlled(&'a HashSet<u32>, &'a mut dyn FnMut(&[u32]) -> Option<u32>),
}

impl Run {
    /// Advances the chains in turn, a step at a time, until none can move.
    pub fn new(graph: &Graph, mut policy: Policy) -> Self {
        let mut order = Vec::with_capacity(graph.steps.len());
        let mut partners = vec![None; graph.steps.len()];
        let mut next: Vec<u32> = graph.chains.iter().map(|chain| chain.start).collect();
        // For each channel, either posts that no wait has taken or waits that no post has met.
        let mut unpaired = vec![VecDeque::<u32>::new(); graph.channels.len()];
        let mut ready: VecDeque<u32> = (0..graph.chains.len() as u32).collect();
        let mut held: Vec<u32> = Vec::new();
        loop {
            let (chain, released) = match (ready.pop_front(), &mut policy) {
                (Some(chain), _) => (chain, false),
                (None, Policy::Controlled(_, choose)) => {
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
                    (graph.step(step).chain, true)
                }
                (None, _) => break,
            };
            if matches!(policy, Policy::RunLast(slow) if slow == chain) && !ready.is_empty() {
                ready.push_back(chain);
                continue;
            }
            let step = next[chain as usize];
            if step == graph.chains[chain as usize].end {
                continue;
            }
            let role = graph.step(step).role;
            if let (Role::Post(channel) | Role::Wait(channel), None) =
                (role, partners[step as usize])
            {
                if !released
                    && matches!(policy, Policy::Controlled(shared, _) if shared.contains(&step))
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
                        ready.extend(posts.then(|| graph.step(other).chain));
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
            next[chain as usize] += 1;
            ready.push_back(chain);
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
        step < self.next[graph.step(step).chain as usize]
    }

    /// The wait at which `chain` is stuck, if it is.
    pub fn stuck_at(&self, graph: &Graph, chain: u32) -> Option<u32> {
        let next = self.next[chain as usize];
        (next < graph.chains[chain as usize].end).then_some(next)
    }
}
