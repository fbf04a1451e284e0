//! Vector clocks.
//!
//! A clock has one counter for each *chain*: a sequence of steps that happen one after another,
//! such as a queue or a stream. The counters are the leaves of a persistent tree. So a copy costs
//! one pointer, counters that are still 0 take no memory, and a join skips the subtrees that both
//! sides share.

use std::array;
use std::rc::Rc;

const LEAF_BITS: u32 = 5;
const BRANCH_BITS: u32 = 4;

/// A point on a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch {
    pub chain: u32,
    /// Counted from 1, so that a new clock has seen nothing.
    pub tick: u32,
}

#[derive(Clone)]
enum Node {
    Leaf([u32; 1 << LEAF_BITS]),
    Branch([Tree; 1 << BRANCH_BITS]),
}

type Tree = Option<Rc<Node>>;

/// For each chain, the last tick that is known to have happened.
#[derive(Clone, Default)]
pub(crate) struct Clock {
    root: Tree,
    /// Levels of branches above the leaves.
    height: u32,
}

fn child(chain: u32, level: u32) -> usize {
    (chain >> (LEAF_BITS + BRANCH_BITS * (level - 1))) as usize % (1 << BRANCH_BITS)
}

impl Clock {
    /// A clock that need not grow for this many chains.
    pub fn new(chains: usize) -> Self {
        let bits = chains.next_power_of_two().ilog2();
        Self {
            root: None,
            height: bits.saturating_sub(LEAF_BITS).div_ceil(BRANCH_BITS),
        }
    }

    fn has_room_for(&self, chain: u32) -> bool {
        u64::from(chain) >> (LEAF_BITS + BRANCH_BITS * self.height) == 0
    }

    /// Adds a level above the root.
    fn grow(&mut self) {
        self.height += 1;
        self.root = self.root.take().map(|root| {
            let mut children: [Tree; 1 << BRANCH_BITS] = Default::default();
            children[0] = Some(root);
            Rc::new(Node::Branch(children))
        });
    }

    pub fn get(&self, chain: u32) -> u32 {
        if !self.has_room_for(chain) {
            return 0;
        }
        let mut tree = &self.root;
        let mut level = self.height;
        loop {
            match tree.as_deref() {
                None => return 0,
                Some(Node::Leaf(ticks)) => return ticks[chain as usize % ticks.len()],
                Some(Node::Branch(children)) => tree = &children[child(chain, level)],
            }
            level -= 1;
        }
    }

    pub fn has_seen(&self, epoch: Epoch) -> bool {
        self.get(epoch.chain) >= epoch.tick
    }

    pub fn observe(&mut self, epoch: Epoch) {
        if self.has_seen(epoch) {
            return;
        }
        while !self.has_room_for(epoch.chain) {
            self.grow();
        }
        let mut tree = &mut self.root;
        let mut level = self.height;
        loop {
            let node = tree.get_or_insert_with(|| {
                Rc::new(match level {
                    0 => Node::Leaf(Default::default()),
                    _ => Node::Branch(Default::default()),
                })
            });
            match Rc::make_mut(node) {
                Node::Leaf(ticks) => {
                    ticks[epoch.chain as usize % ticks.len()] = epoch.tick;
                    return;
                }
                Node::Branch(children) => tree = &mut children[child(epoch.chain, level)],
            }
            level -= 1;
        }
    }

    pub fn join(&mut self, other: &Clock) {
        let mut other = other.clone();
        while self.height < other.height {
            self.grow();
        }
        while other.height < self.height {
            other.grow();
        }
        self.root = joined(&self.root, &other.root);
    }
}

fn same(a: &Tree, b: &Tree) -> bool {
    a.as_ref().map(Rc::as_ptr) == b.as_ref().map(Rc::as_ptr)
}

/// The element-wise maximum. If it equals one of the two trees, that tree is shared, not copied.
fn joined(a: &Tree, b: &Tree) -> Tree {
    let (node, is_a, is_b) = match (a.as_deref(), b.as_deref()) {
        (Some(Node::Leaf(x)), Some(Node::Leaf(y))) if !same(a, b) => {
            let ticks = array::from_fn(|i| x[i].max(y[i]));
            (Node::Leaf(ticks), ticks == *x, ticks == *y)
        }
        (Some(Node::Branch(x)), Some(Node::Branch(y))) if !same(a, b) => {
            let children = array::from_fn(|i| joined(&x[i], &y[i]));
            let is = |side: &[Tree]| children.iter().zip(side).all(|(new, old)| same(new, old));
            let is_a = is(x);
            let is_b = is(y);
            (Node::Branch(children), is_a, is_b)
        }
        (None, _) => return b.clone(),
        _ => return a.clone(),
    };
    match (is_a, is_b) {
        (_, true) => b.clone(),
        (true, _) => a.clone(),
        _ => Some(Rc::new(node)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn agrees_with_plain_vectors(
            chains in prop::sample::select(vec![1usize, 32, 33, 512, 513, 9000]),
            steps in prop::collection::vec((0..4usize, 0..4usize, any::<u32>(), 1..50u32), 0..80),
        ) {
            let mut clocks = vec![Clock::default(); 4];
            clocks[0] = Clock::new(chains);
            let mut plain = vec![vec![0; chains]; 4];
            for (to, from, chain, tick) in steps {
                let chain = chain % chains as u32;
                clocks[from].observe(Epoch { chain, tick });
                plain[from][chain as usize] = plain[from][chain as usize].max(tick);
                let other = clocks[from].clone();
                clocks[to].join(&other);
                plain[to] = plain[to].iter().zip(&plain[from]).map(|(a, b)| *a.max(b)).collect();
            }
            for (clock, plain) in clocks.iter().zip(plain) {
                let ticks: Vec<_> = (0..chains as u32).map(|chain| clock.get(chain)).collect();
                prop_assert_eq!(ticks, plain);
            }
        }
    }
}
