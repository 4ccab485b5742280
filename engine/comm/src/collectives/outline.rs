//! What a plan needs to see of the calls that a strategy makes.

use std::hash::{DefaultHasher, Hash, Hasher};

use manynode_base::Key;
use manynode_kernels::{Mask, Rows};

use crate::Exchange;

/// Random masks are drawn until the steps times the width reach this, and then count by their mean size.
const DRAWN_POSITIONS: u64 = 1 << 24;

/// The collectives of one step of a plan, without their random draws. Equal outlines cost about the same.
#[derive(Debug)]
pub struct Outline {
    step: u64,
    key: Key,
    hasher: DefaultHasher,
}

impl Outline {
    /// Of step number `step`, which has made no call yet. `key` rounds the sizes of masks.
    pub fn new(step: u64, key: Key) -> Self {
        Self { step, key: key.at(step), hasher: DefaultHasher::new() }
    }

    /// A hash of the calls so far.
    pub fn hash(&self) -> u64 {
        self.hasher.finish()
    }

    pub(super) fn note(&mut self, operation: &str, width: usize, exchange: &Exchange) {
        operation.hash(&mut self.hasher);
        width.hash(&mut self.hasher);
        exchange.hash_outline(width, &mut self.hasher);
    }

    pub(super) fn note_messages(&mut self, hears: &[Vec<usize>]) {
        hears.iter().map(Vec::len).sum::<usize>().hash(&mut self.hasher);
    }

    /// The positions that `mask` stands for, if it would take too long to draw.
    pub(super) fn mask_size(&self, mask: &Mask, rows: &Rows) -> Option<usize> {
        let is_costly = self.step.saturating_mul(rows.width() as u64) > DRAWN_POSITIONS;
        // Rounding up now and then keeps a mean that is no whole number.
        let size = || (mask.mean_count(rows.width()) + self.key.uniform()) as usize;
        (is_costly && mask.is_random() && !rows.has_values()).then(size)
    }
}
