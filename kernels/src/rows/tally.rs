//! Counts the memory that buffers without values would take.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What some buffers hold, that were all made from one.
#[derive(Debug, Default)]
struct Tally {
    /// Those of the first buffer.
    rows: usize,
    /// Of the buffers that have so many rows.
    columns: Count,
    /// Of all others.
    values: Count,
}

#[derive(Debug, Default)]
struct Count {
    held: AtomicU64,
    peak: AtomicU64,
}

/// One buffer's part in a tally, for as long as it lives. A clone counts too, since a write would copy it.
#[derive(Debug)]
pub(super) struct Claim {
    tally: Arc<Tally>,
    columns: u64,
    values: u64,
}

impl Claim {
    /// Starts a tally with a buffer of this shape.
    pub(super) fn first(rows: usize, width: usize) -> Self {
        let tally = Arc::new(Tally { rows, ..Tally::default() });
        Self { tally, columns: 0, values: 0 }.another(rows, width)
    }

    /// That of another buffer in the same tally.
    pub(super) fn another(&self, rows: usize, width: usize) -> Self {
        if rows == self.tally.rows {
            self.counting(width as u64, 0)
        } else {
            self.counting(0, (rows as u64).saturating_mul(width as u64))
        }
    }

    pub(super) fn most_columns(&self) -> usize {
        self.tally.columns.peak.load(Relaxed) as usize
    }

    pub(super) fn most_other_values(&self) -> u64 {
        self.tally.values.peak.load(Relaxed)
    }

    fn counting(&self, columns: u64, values: u64) -> Self {
        self.tally.columns.add(columns);
        self.tally.values.add(values);
        Self { tally: self.tally.clone(), columns, values }
    }
}

impl Count {
    fn add(&self, amount: u64) {
        let held = self.held.fetch_add(amount, Relaxed).saturating_add(amount);
        self.peak.fetch_max(held, Relaxed);
    }
}

impl Clone for Claim {
    fn clone(&self) -> Self {
        self.counting(self.columns, self.values)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.tally.columns.held.fetch_sub(self.columns, Relaxed);
        self.tally.values.held.fetch_sub(self.values, Relaxed);
    }
}
