//! Nodes that wait for each other, and one order in which they can all happen.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub(super) type Node = u32;

/// What a node gains from one that it waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tie {
    /// It is sure to come later.
    Order,
    /// It may have to wait, but cannot count on that.
    Delay,
    /// The order holds only for its own use of host memory.
    Aside,
}

#[derive(Default)]
pub(super) struct Dag {
    /// For each node, whether it also waits for something that is not in the trace.
    starved: Vec<bool>,
    /// Later node, earlier node.
    edges: Vec<(Node, Node, Tie)>,
}

/// Edges grouped by their first node.
pub(super) struct Edges {
    starts: Vec<u32>,
    ends: Vec<(Node, Tie)>,
}

impl Edges {
    fn new(nodes: usize, edges: impl Iterator<Item = (Node, Node, Tie)> + Clone) -> Self {
        let mut starts = vec![0; nodes + 1];
        edges
            .clone()
            .for_each(|(node, ..)| starts[node as usize] += 1);
        for node in 0..nodes {
            starts[node + 1] += starts[node];
        }
        let mut ends = vec![(0, Tie::Order); starts[nodes] as usize];
        for (node, other, tie) in edges {
            starts[node as usize] -= 1;
            ends[starts[node as usize] as usize] = (other, tie);
        }
        Self { starts, ends }
    }

    pub fn of(&self, node: Node) -> &[(Node, Tie)] {
        &self.ends[self.starts[node as usize] as usize..self.starts[node as usize + 1] as usize]
    }
}

pub(super) struct Run {
    /// The nodes that can happen, as near to the order of their numbers as the edges allow.
    pub order: Vec<Node>,
    pub ran: Vec<bool>,
    pub before: Edges,
    pub after: Edges,
}

impl Dag {
    pub fn len(&self) -> usize {
        self.starved.len()
    }

    pub fn edge_count(&self) -> usize {
        self.edges.len()
    }

    /// A new node that is sure to come after `earlier`.
    pub fn add(&mut self, earlier: impl IntoIterator<Item = Node>) -> Node {
        let node = self.len() as Node;
        self.starved.push(false);
        self.edges
            .extend(earlier.into_iter().map(|it| (node, it, Tie::Order)));
        node
    }

    pub fn tie(&mut self, earlier: Node, later: Node, tie: Tie) {
        self.edges.push((later, earlier, tie));
    }

    pub fn starve(&mut self, node: Node) {
        self.starved[node as usize] = true;
    }

    pub fn run(&self) -> Run {
        let before = Edges::new(self.len(), self.edges.iter().copied());
        let after = Edges::new(
            self.len(),
            self.edges.iter().map(|&(a, b, tie)| (b, a, tie)),
        );
        let nodes = 0..self.len() as Node;
        let unmet = |node| before.of(node).len() + usize::from(self.starved[node as usize]);
        let mut unmet: Vec<_> = nodes.clone().map(unmet).collect();
        let free = nodes.filter(|&node| unmet[node as usize] == 0);
        let mut ready: BinaryHeap<_> = free.map(Reverse).collect();
        let mut order = Vec::with_capacity(self.len());
        while let Some(Reverse(node)) = ready.pop() {
            order.push(node);
            for &(later, _) in after.of(node) {
                unmet[later as usize] -= 1;
                ready.extend((unmet[later as usize] == 0).then_some(Reverse(later)));
            }
        }
        let ran = unmet.iter().map(|&count| count == 0).collect();
        Run {
            order,
            ran,
            before,
            after,
        }
    }
}
