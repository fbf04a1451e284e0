//! The happens-before graph of a trace, and its topological order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub(super) type Node = u32;

/// What an edge guarantees to its later node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Edge {
    /// The earlier node happens before it.
    Order,
    /// It may block on the earlier node, but is not guaranteed to. Such an edge can be part of a
    /// deadlock, and prevents no race.
    MayWait,
    /// As `Order`, but only for the node's own accesses to pinned host memory.
    HostOnly,
}

#[derive(Default)]
pub(super) struct Dag {
    /// For each node, whether it also waits for something that is not in the trace.
    blocked: Vec<bool>,
    /// Later node, earlier node.
    edges: Vec<(Node, Node, Edge)>,
}

/// Edges grouped by their first node.
pub(super) struct Adjacency {
    starts: Vec<u32>,
    ends: Vec<(Node, Edge)>,
}

impl Adjacency {
    fn new(nodes: usize, edges: impl Iterator<Item = (Node, Node, Edge)> + Clone) -> Self {
        let mut starts = vec![0; nodes + 1];
        edges
            .clone()
            .for_each(|(node, ..)| starts[node as usize] += 1);
        for node in 0..nodes {
            starts[node + 1] += starts[node];
        }
        let mut ends = vec![(0, Edge::Order); starts[nodes] as usize];
        for (node, other, edge) in edges {
            starts[node as usize] -= 1;
            ends[starts[node as usize] as usize] = (other, edge);
        }
        Self { starts, ends }
    }

    pub fn of(&self, node: Node) -> &[(Node, Edge)] {
        &self.ends[self.starts[node as usize] as usize..self.starts[node as usize + 1] as usize]
    }
}

pub(super) struct Traversal {
    /// The reachable nodes in topological order. Among those that are ready, the lowest number
    /// comes first.
    pub order: Vec<Node>,
    /// For each node, whether it is in `order`.
    pub ran: Vec<bool>,
    /// Each node's predecessors.
    pub before: Adjacency,
    /// Each node's successors.
    pub after: Adjacency,
}

impl Dag {
    pub fn len(&self) -> usize {
        self.blocked.len()
    }

    pub fn edge_count(&self) -> usize {
        self.edges.len()
    }

    /// Adds a node that happens after each of `earlier`.
    pub fn add(&mut self, earlier: impl IntoIterator<Item = Node>) -> Node {
        let node = self.len() as Node;
        self.blocked.push(false);
        self.edges
            .extend(earlier.into_iter().map(|it| (node, it, Edge::Order)));
        node
    }

    pub fn add_edge(&mut self, earlier: Node, later: Node, edge: Edge) {
        self.edges.push((later, earlier, edge));
    }

    pub fn mark_blocked(&mut self, node: Node) {
        self.blocked[node as usize] = true;
    }

    pub fn traverse(&self) -> Traversal {
        let before = Adjacency::new(self.len(), self.edges.iter().copied());
        let after = Adjacency::new(
            self.len(),
            self.edges.iter().map(|&(a, b, edge)| (b, a, edge)),
        );
        let nodes = 0..self.len() as Node;
        let unmet = |node| before.of(node).len() + usize::from(self.blocked[node as usize]);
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
        Traversal {
            order,
            ran,
            before,
            after,
        }
    }
}
