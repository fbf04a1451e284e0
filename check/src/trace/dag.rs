//! The happens-before graph of a trace, which is walked while it is built.
//!
//! A node is *reached* once all nodes before it are. It then hands its clocks to the nodes after
//! it, and lives only for as long as a stream, event, thread or token refers to it.

use std::cell::{Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::mem;
use std::rc::{Rc, Weak};

use super::steps::Step;
use crate::clock::{Clock, Epoch};

/// What an edge guarantees to its later node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Edge {
    /// The earlier node happens before it.
    Order,
    /// As `Order`, but only a query has shown it, and only the querying thread has the answer.
    Queried,
    /// It may block on the earlier node, but is not guaranteed to. Such an edge can be part of a
    /// deadlock, and prevents no race.
    MayWait,
    /// As `Order`, but only for the node's own accesses to pinned host memory.
    HostOnly,
    /// A library has waited for the earlier node, unknown to the program. That orders only the
    /// node's own frees.
    Internal,
    /// From a communicator's previous operation. It is `MayWait`, and also `Order` if the library
    /// has waited for that operation, because the library then leaves out the event between them.
    Previous,
}

/// What is known to have happened.
#[derive(Clone, Default)]
pub(super) struct Clocks {
    pub all: Clock,
    /// Without what only the queries of other threads have shown. `None` if that is `all`.
    certain: Option<Clock>,
}

impl Clocks {
    pub fn certain(&self) -> &Clock {
        self.certain.as_ref().unwrap_or(&self.all)
    }

    pub fn rests_on_queries(&self) -> bool {
        self.certain.is_some()
    }

    fn join(&mut self, other: &Clocks) {
        if self.rests_on_queries() || other.rests_on_queries() {
            let certain = self.certain.get_or_insert_with(|| self.all.clone());
            certain.join(other.certain());
        }
        self.all.join(&other.all);
    }

    fn join_queried(&mut self, other: &Clocks) {
        self.certain.get_or_insert_with(|| self.all.clone());
        self.all.join(&other.all);
    }

    fn observe(&mut self, epoch: Epoch) {
        self.all.observe(epoch);
        self.certain.iter_mut().for_each(|it| it.observe(epoch));
    }
}

/// What a node knows and does not pass on, by the kind of edge that brought it.
#[derive(Default)]
pub(super) struct LocalClocks {
    pub host: Clocks,
    pub internal: Clock,
    previous: Option<(Epoch, Clocks)>,
}

#[derive(Default)]
pub(super) struct State {
    pub step: Step,
    pub clocks: Clocks,
    pub local: LocalClocks,
    /// Its edges from nodes that are not reached, and its holds.
    unmet: u32,
    is_reached: bool,
    /// The later nodes, until this one is reached.
    pub after: Vec<(Node, Edge)>,
}

impl State {
    fn receive(&mut self, earlier: &State, edge: Edge) {
        let clocks = &earlier.clocks;
        match edge {
            Edge::Order => self.clocks.join(clocks),
            Edge::Queried => self.clocks.join_queried(clocks),
            Edge::MayWait => {}
            Edge::HostOnly => self.local.host.join(clocks),
            Edge::Internal => self.local.internal.join(&clocks.all),
            Edge::Previous => {
                self.local.previous = earlier.step.epoch.map(|epoch| (epoch, clocks.clone()));
            }
        }
    }
}

struct Shared {
    number: usize,
    state: RefCell<State>,
}

#[derive(Clone)]
pub(super) struct Node(Rc<Shared>);

impl Node {
    /// Nodes are numbered from 0, in the order in which they were added.
    pub fn number(&self) -> usize {
        self.0.number
    }

    pub fn state(&self) -> Ref<'_, State> {
        self.0.state.borrow()
    }

    pub fn step(&self) -> RefMut<'_, Step> {
        RefMut::map(self.0.state.borrow_mut(), |state| &mut state.step)
    }

    pub fn is_reached(&self) -> bool {
        self.state().is_reached
    }
}

/// The whole graph, which is kept only to be drawn.
#[derive(Default)]
pub(super) struct Drawing {
    /// By number, each with the numbers of the nodes before it.
    pub nodes: Vec<(Node, Vec<usize>)>,
    /// The reached nodes, in topological order.
    pub order: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Dag {
    node_count: usize,
    /// The nodes that may have become ready since the last walk.
    touched: Vec<Node>,
    /// The nodes that are not reached, by number, except those in `touched`.
    pub waiting: BTreeMap<usize, Node>,
    /// The reached nodes that were in use when they were last looked at.
    reached: Vec<Weak<Shared>>,
    /// The length of `reached` at which the unused nodes are removed from it.
    prune_at: usize,
    pub drawing: Option<Drawing>,
}

impl Dag {
    pub fn len(&self) -> usize {
        self.node_count
    }

    /// Adds a node that happens after each of `earlier`. It takes more edges until the next walk,
    /// or for as long as it is held.
    pub fn add<'a>(&mut self, earlier: impl IntoIterator<Item = &'a Node>) -> Node {
        let node = Node(Rc::new(Shared {
            number: self.node_count,
            state: RefCell::default(),
        }));
        self.node_count += 1;
        if let Some(drawing) = &mut self.drawing {
            drawing.nodes.push((node.clone(), Vec::new()));
        }
        for earlier in earlier {
            self.add_edge(earlier, &node, Edge::Order);
        }
        self.touched.push(node.clone());
        node
    }

    /// Replaces `last` by a node that happens after both it and `node`.
    pub fn extend(&mut self, last: &mut Option<Node>, node: &Node) {
        *last = Some(self.add(last.iter().chain([node])));
    }

    pub fn add_edge(&mut self, earlier: &Node, later: &Node, edge: Edge) {
        if let Some(drawing) = &mut self.drawing
            && !matches!(edge, Edge::HostOnly | Edge::Internal)
        {
            drawing.nodes[later.number()].1.push(earlier.number());
        }
        let mut from = earlier.0.state.borrow_mut();
        let mut to = later.0.state.borrow_mut();
        if from.is_reached {
            to.receive(&from, edge);
        } else {
            from.after.push((later.clone(), edge));
            to.unmet += 1;
        }
    }

    /// Makes `node` wait for a call of a peer that has not been read yet.
    pub fn hold(&mut self, node: &Node) {
        node.0.state.borrow_mut().unmet += 1;
    }

    pub fn release(&mut self, node: &Node) {
        node.0.state.borrow_mut().unmet -= 1;
        self.touched.push(node.clone());
    }

    /// Reaches every node that can be, and shows each to `visit` before its own epoch is observed.
    pub fn walk(&mut self, mut visit: impl FnMut(&State)) {
        let mut next = 0;
        while let Some(node) = self.touched.get(next).cloned() {
            next += 1;
            let state = &mut *node.0.state.borrow_mut();
            if state.is_reached || state.unmet > 0 {
                continue;
            }
            if let Some((epoch, clocks)) = &state.local.previous
                && state.local.internal.has_seen(*epoch)
            {
                state.clocks.join(clocks);
            }
            visit(state);
            if let Some(epoch) = state.step.epoch {
                state.clocks.observe(epoch);
            }
            state.is_reached = true;
            state.local = LocalClocks::default();
            state.step.forget(self.drawing.is_some());
            for (later, edge) in mem::take(&mut state.after) {
                let mut to = later.0.state.borrow_mut();
                to.receive(state, edge);
                to.unmet -= 1;
                if to.unmet == 0 {
                    self.touched.push(later.clone());
                }
            }
            self.waiting.remove(&node.number());
            self.reached.push(Rc::downgrade(&node.0));
            if let Some(drawing) = &mut self.drawing {
                drawing.order.push(node.number());
            }
        }
        for node in self.touched.drain(..).filter(|node| !node.is_reached()) {
            self.waiting.insert(node.number(), node);
        }
        if self.reached.len() > self.prune_at {
            self.reached.retain(|node| node.strong_count() > 0);
            self.prune_at = 2 * self.reached.len() + 256;
        }
    }

    /// An upper bound on the nodes in use.
    pub fn live_count(&self) -> usize {
        self.reached.len() + self.waiting.len()
    }

    /// Every clock from which those of later nodes can still be made. Call it after a walk.
    pub fn live_clocks(&self) -> Vec<Clock> {
        let reached = self.reached.iter().filter_map(Weak::upgrade).map(Node);
        let mut clocks = Vec::new();
        for node in reached.chain(self.waiting.values().cloned()) {
            let state = node.state();
            let previous = state.local.previous.iter().map(|(_, clocks)| clocks);
            for known in previous.chain([&state.clocks, &state.local.host]) {
                clocks.push(known.all.clone());
                clocks.extend(known.certain.clone());
            }
            clocks.push(state.local.internal.clone());
        }
        clocks
    }
}

impl Drop for Dag {
    /// Waiting nodes may form cycles, and chains too long to be dropped by recursion.
    fn drop(&mut self) {
        for node in self.waiting.values().chain(&self.touched) {
            *node.0.state.borrow_mut() = State::default();
        }
    }
}
