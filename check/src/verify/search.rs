//! A depth-first search through the orders in which queues can use the signals that they share.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::graph::Graph;
use super::run::{Policy, Run};

pub(super) struct Search {
    /// The posts that compete with another chain's, and the waits that do.
    contended: HashSet<u32>,
    /// The choices of the current run, each with its number of options.
    path: Vec<(usize, usize)>,
    /// Hashes of the states that have been reached. A state is the order of the contended posts,
    /// and of the contended waits, on each channel. The order between channels does not affect the
    /// pairing, so the hashes of the choices are combined by XOR.
    reached: HashSet<u64>,
}

impl Search {
    pub fn new(graph: &Graph, channels: &BTreeSet<u32>) -> Self {
        let channels = channels.iter().map(|&it| &graph.channels[it as usize]);
        let sides = channels.flat_map(|channel| [&channel.posts, &channel.waits]);
        let chain = |step: &u32| graph.step(*step).chain;
        let contested = sides.filter(|steps| steps.first().map(chain) != steps.last().map(chain));
        Self {
            contended: contested.flatten().copied().collect(),
            path: Vec::new(),
            reached: HashSet::new(),
        }
    }

    /// The current order's run, unless it leads to a state that an earlier order has reached.
    pub fn run(&mut self, graph: &Graph) -> Option<Run> {
        let mut depth = 0;
        let mut digest = 0;
        let mut is_new = true;
        let mut counts = HashMap::new();
        let mut choose = |options: &[u32]| {
            if depth == self.path.len() {
                is_new = self.reached.insert(digest);
                self.path
                    .extend((is_new && !options.is_empty()).then_some((0, options.len())));
            }
            let step = options[self.path.get(depth)?.0];
            let position = counts.entry(graph.step(step).role).or_insert(0);
            depth += 1;
            *position += 1;
            digest ^= BuildHasherDefault::<DefaultHasher>::new().hash_one((step, *position));
            Some(step)
        };
        let run = Run::new(graph, Policy::Controlled(&self.contended, &mut choose));
        is_new.then_some(run)
    }

    /// Moves on to the next order. Returns whether there is one.
    pub fn advance(&mut self) -> bool {
        let exhausted = |(choice, options): &mut (usize, usize)| *choice + 1 == *options;
        while self.path.pop_if(exhausted).is_some() {}
        self.path
            .last_mut()
            .map(|(choice, _)| *choice += 1)
            .is_some()
    }
}
