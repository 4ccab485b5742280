//! Seeded choices for tests of properties.

use std::cell::Cell;

use manynode::Key;

/// A stream of random choices.
pub(crate) struct Dice(Cell<Key>);

impl Dice {
    pub(crate) fn new(purpose: &str, case: u64) -> Self {
        Self(Cell::new(Key::new(case).with(purpose)))
    }

    pub(crate) fn below(&self, bound: u64) -> u64 {
        self.0.set(self.0.get().at(0));
        self.0.get().at(1).bits() % bound
    }

    pub(crate) fn one_in(&self, count: u64) -> bool {
        self.below(count) == 0
    }

    pub(crate) fn pick<T: Copy>(&self, options: &[T]) -> T {
        options[self.below(options.len() as u64) as usize]
    }

    /// One value for all nodes, or one for each.
    pub(crate) fn per_node(&self, nodes: usize, options: &[f64]) -> Vec<f64> {
        (0..self.pick(&[1, nodes])).map(|_| self.pick(options)).collect()
    }
}
