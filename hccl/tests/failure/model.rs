//! What depends on what in a random program, and what each piece of its work computes.

/// A set of operations, by their numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Set(u128);

impl Set {
    pub fn of(operation: usize) -> Self {
        Self(1 << operation)
    }

    pub fn add(&mut self, other: Self) {
        self.0 |= other.0;
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// The work that comes before some point.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dependencies {
    /// What the program has ordered before it. It must fail if any of this is lost.
    pub required: Set,
    /// That, and what the library may order before it besides.
    pub possible: Set,
    /// Whether the loss is ordered before it on its own device, so that no deadline need tell of
    /// it.
    pub follows_local_loss: bool,
}

impl Dependencies {
    pub fn join(mut self, other: Self) -> Self {
        self.required.add(other.required);
        self.possible.add(other.possible);
        self.follows_local_loss |= other.follows_local_loss;
        self
    }

    /// The same work, as something that only may come before.
    pub fn optional(self) -> Self {
        Self {
            possible: self.possible,
            ..Self::default()
        }
    }
}

/// One element of a rank's memory. It is written once, so no program has a race.
#[derive(Clone, Copy, Debug)]
pub struct Cell {
    pub rank: usize,
    /// Its place in the memory, which is the number of the operation that writes it.
    pub index: usize,
    pub value: i32,
}

/// What the observers of some work may say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expected {
    /// It has nothing to do with the loss.
    Unrelated,
    /// It shares a communicator with lost work.
    Either,
    Lost,
}

#[derive(Default)]
pub struct Model {
    operations: usize,
    lost: Set,
    /// For each communicator, its operations and all that may come before them.
    communicators: [(Set, Set); 2],
    /// Each with the work up to its writer.
    pub cells: Vec<(Cell, Dependencies)>,
}

impl Model {
    /// Numbers an operation behind `past`, and gives the past that ends with it.
    pub fn operation(&mut self, past: Dependencies) -> (usize, Dependencies) {
        self.operations += 1;
        let own = Set::of(self.operations);
        let own = Dependencies {
            required: own,
            possible: own,
            follows_local_loss: false,
        };
        (self.operations, past.join(own))
    }

    pub fn lose(&mut self, operation: usize) {
        self.lost.add(Set::of(operation));
    }

    pub fn use_communicator(&mut self, communicator: usize, operation: usize, past: Dependencies) {
        let (operations, before) = &mut self.communicators[communicator];
        operations.add(Set::of(operation));
        before.add(past.possible);
    }

    /// The cells that work of `rank` behind `past` can read. Cell 0 is there from the start.
    pub fn readable(&self, rank: usize, past: Dependencies) -> Vec<Cell> {
        let cells = self.cells.iter().map(|(cell, _)| *cell);
        let is_written =
            |cell: &Cell| cell.rank == rank && past.required.meets(Set::of(cell.index));
        let mut readable = vec![Self::constant(rank)];
        readable.extend(cells.filter(is_written));
        readable
    }

    pub fn constant(rank: usize) -> Cell {
        Cell {
            rank,
            index: 0,
            value: 1 + rank as i32,
        }
    }

    pub fn expectation(&self, past: Dependencies) -> Expected {
        // A communicator with lost work is poisoned, and that may spread to the other one.
        let mut suspect = self.lost;
        for _ in 0..self.communicators.len() {
            for (operations, before) in self.communicators {
                if before.meets(suspect) {
                    suspect.add(operations);
                }
            }
        }
        if past.required.meets(self.lost) {
            Expected::Lost
        } else if past.possible.meets(suspect) {
            Expected::Either
        } else {
            Expected::Unrelated
        }
    }
}
